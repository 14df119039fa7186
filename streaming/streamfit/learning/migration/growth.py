"""Sets a model's new parts so that they add nothing to a prediction at first, and yet get gradients."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from streamfit.layers import Effects, IdEmbedding, Ids
from streamfit.layers.id_map import DEFAULT
from streamfit.learning.migration.alignment import Aligner, Alignment
from streamfit.learning.migration.anatomy import Anatomy
from streamfit.learning.migration.axes import Axes, Name
from streamfit.learning.migration.tracing import NORMALISING, USUAL, Origin, Trace, Use

_FAINT = 1e-7
"""Scales a part that is added to an old one. At exactly zero, a ReLU would never get a gradient."""
_PROBES = (USUAL, 8.0, -USUAL)
_ACROSS_UNITS = (keras.layers.LayerNormalization, keras.layers.GroupNormalization, keras.layers.RMSNormalization)


class Growth:
    """Acts on the new model's variables. `aligned` has an alignment for each axis of each weight that was saved."""

    def __init__(
        self,
        anatomy: Anatomy,
        saved: Axes,
        aligner: Aligner,
        aligned: Mapping[str, list[Alignment]],
        pairs: Mapping[str, str],
    ) -> None:
        assert anatomy.trace is not None
        self._anatomy, self._trace, self._saved = anatomy, anatomy.trace, saved
        self._aligner, self._aligned, self._pairs = aligner, aligned, pairs
        self._taken: Counter[int] = Counter()
        self._copies: dict[tuple[int, int], int] = {}
        """For a new layer and a place of its input, the unit that passes that on."""
        self._folded: list[tuple[Use, np.ndarray, np.ndarray, float]] = []
        self._probes: list[Trace] = []
        self.cautions: list[tuple[str, str]] = []
        """Each with a layer's key."""
        self.passing: set[str] = set()
        """The keys of the weights of new layers through which old values pass."""
        self._kernels = [(use, key) for use in anatomy.uses for key in self._input_weights(use)]
        self._old_places = [(use, ~aligned[key][-2].new) for use, key in self._kernels if key == self._kernel_key(use)]

    def bridge(self, read: Callable[[str], np.ndarray]) -> None:
        """Leads old values through the dense layers that were put in their way, before any weight is carried."""
        for use, key in self._kernels:
            if isinstance(use.layer, keras.layers.Dense) and len(self._aligned[key][0].lost):
                lost = self._aligned[key][0].lost
                names = self._saved.weights.get(self._pairs[key], [None])[0]
                if names and names.names and (found := self._chain(use, [names.names[each] for each in lost])):
                    self._lead_through(use, key, *found, read)

    def settle(self) -> None:
        """Comes after the weights are carried."""
        for use, key in self._kernels:
            self._shut_out_new_inputs(use, key)
        for use, rows, columns, gain in self._folded:
            _change(use.layer.kernel, (rows, np.tile(columns, 2)), np.repeat([gain, -gain], len(columns)))
        for use in self._anatomy.uses:
            if isinstance(use.layer, keras.layers.BatchNormalization) and self._is_new(use):
                _change(use.layer.moving_variance, ..., 1 - use.layer.epsilon)
            is_softmax = getattr(use.layer, "activation", None) is keras.activations.softmax and not self._is_new(use)
            if (isinstance(use.layer, _ACROSS_UNITS) or is_softmax) and self._new_units(use).any():
                self._caution(use, "it normalises over units of which some are new")
        self._silence_added_parts()

    def _input_weights(self, use: Use) -> Iterator[str]:
        for key in (self._anatomy.keys.get(id(each), "") for each in use.layer.weights):
            if key in self._aligned and any(axis.is_input for axis in self._anatomy.axes.weights.get(key, ())):
                yield key

    def _kernel_key(self, use: Use) -> str | None:
        return self._anatomy.keys.get(id(getattr(getattr(use.layer, "cell", use.layer), "kernel", None)))

    def _is_new(self, use: Use) -> bool:
        return self._anatomy.key_of(use) not in self._pairs

    def _caution(self, use: Use, text: str) -> None:
        self.cautions.append((self._anatomy.key_of(use), text))

    def _new_units(self, use: Use) -> np.ndarray:
        count = use.outputs[-1].shape[-1] if use.outputs else 0
        keys = (self._anatomy.keys.get(id(each), "") for each in use.layer.weights)
        last = (
            self._aligned[key][-1].new for key in keys if self._aligned.get(key) and key in self._anatomy.axes.weights
        )
        return next((each for each in last if len(each) == count), np.full(count, self._is_new(use)))

    def _chain(self, use: Use, wanted: list[list[Name]]) -> tuple[list[Use], np.ndarray] | None:
        """The new dense layers before this one, and where the first of them takes each of the wanted values."""
        origins = (origin.use for place in self._trace.origins(use.inputs[0]) for origin in place)
        for earlier in dict.fromkeys(map(self._before_normalising, origins)):
            if isinstance(earlier.layer, keras.layers.Dense) and self._is_new(earlier) and not earlier.repeat:
                places = self._aligner.places(wanted, self._anatomy.names_along(earlier.inputs[0]))
                if set(range(len(wanted))) <= set(places.tolist()):
                    return [earlier], np.array([np.argmax(places == each) for each in range(len(wanted))])
                if found := self._chain(earlier, wanted):
                    return [*found[0], earlier], found[1]
        return None

    def _before_normalising(self, use: Use) -> Use:
        while (
            isinstance(use.layer, NORMALISING)
            and self._is_new(use)
            and (first := self._trace.origins(use.inputs[0])[0])
        ):
            use = first[0].use
        return use

    def _lead_through(
        self, use: Use, key: str, chain: list[Use], places: np.ndarray, read: Callable[[str], np.ndarray]
    ) -> None:
        """Copies each value if there is room, and if it is never negative. Otherwise the chain takes over the layer's
        sums, each as a positive and a negative part.
        """
        rows, units = self._aligned[key]
        links = list(zip(chain, [*chain[1:], use], strict=True))
        responses = [self._seen(taker, self._places_of(giver, taker)[0]) for giver, taker in links]
        is_rectified = any(each[-1] == 0 for each in responses)
        is_exact = all(each[:2] == _PROBES[:2] and each[-1] in (0, _PROBES[-1]) for each in responses)
        room = min(each.layer.units - self._taken[id(each.layer)] for each in chain)
        uncopied = sum((id(chain[0].layer), place) not in self._copies for place in places.tolist())
        may_copy = not is_rectified or all(self._seen(chain[0], place)[-1] == 0 for place in places.tolist())
        kept = np.flatnonzero(~units.new)
        if may_copy and uncopied <= room:
            for giver, taker in links:
                places = self._places_of(giver, taker)[[self._copy(giver, place) for place in places.tolist()]]
            rows.earlier[places] = rows.lost
        elif 2 * len(kept) <= room:
            sums = read(self._pairs[key])[np.ix_(rows.lost, units.earlier[kept])].astype(np.float64)
            own = [self._new_unit(chain[0], places, each) for each in np.concatenate([sums, -sums], axis=1).T]
            places = self._places_of(*links[0])[own]
            for giver, taker in links[1:]:
                places = self._places_of(giver, taker)[[self._copy(giver, place) for place in places.tolist()]]
            self._folded.append((use, places, kept, 1.0 if is_rectified else 0.5))
        else:
            self._caution(
                chain[0], f"it has too few units to pass on what it is put before: that takes {2 * len(kept)}"
            )
            return
        rows.lost = rows.lost[:0]
        self.passing.update(self._anatomy.keys[id(weight)] for each in chain for weight in each.layer.weights)
        if not is_exact:
            self._caution(chain[0], "only a ReLU or no activation can pass values on unchanged")

    def _places_of(self, giver: Use, taker: Use) -> np.ndarray:
        """Where each unit of a layer comes in at the next."""
        places = {
            name: place for place, names in enumerate(self._anatomy.names_along(taker.inputs[0])) for name in names
        }
        return np.array([places.get((self._anatomy.key_of(giver), str(unit)), 0) for unit in range(giver.layer.units)])

    def _seen(self, use: Use, place: int) -> tuple[float, ...]:
        """What comes in at a place, when the layers before it give each of `_PROBES` to their activations."""
        if not self._probes:
            passing = {
                id(each.layer)
                for each in self._anatomy.uses
                if isinstance(each.layer, NORMALISING) and self._is_new(each)
            }
            self._probes = [
                self._trace.again(lambda layer, value=value: None if id(layer) in passing else value)
                for value in _PROBES
            ]
        inputs = (each.first_use(use.layer).inputs[0].numpy() for each in self._probes)
        return tuple(float(each.reshape(-1, each.shape[-1])[0, place]) for each in inputs)

    def _copy(self, use: Use, place: int) -> int:
        if (id(use.layer), place) not in self._copies:
            self._copies[id(use.layer), place] = self._new_unit(use, np.array([place]), np.ones(1))
        return self._copies[id(use.layer), place]

    def _new_unit(self, use: Use, places: np.ndarray, weights: np.ndarray) -> int:
        """Makes the layer's next free unit a sum of those places."""
        layer: Any = use.layer
        unit = self._taken[id(layer)]
        self._taken[id(layer)] += 1
        column = np.zeros(layer.kernel.shape[0])
        column[places] = weights
        layer.kernel.value[:, unit].assign(column.astype(layer.kernel.dtype))
        if layer.use_bias:
            _change(layer.bias, unit, 0)
        return unit

    def _shut_out_new_inputs(self, use: Use, key: str) -> None:
        """Zeroes the weights from new places to old units. Where only zeros come in, neither side would ever learn."""
        *_, rows, units = self._aligned[key]
        if not rows.new.any() or (
            rows.new.all() and len(rows.lost) and not any(each[0] is use for each in self._folded)
        ):
            return  # with nothing left of its input, a layer starts better from its initial weights
        is_shut = rows.new.copy()
        if key == self._kernel_key(use):
            origins = self._trace.origins(use.inputs[0])
            is_shut[is_shut] = [
                not (origins[at] and all(map(self._is_zero, origins[at]))) for at in np.flatnonzero(is_shut)
            ]
        weight = next(each for each in use.layer.weights if self._anatomy.keys.get(id(each)) == key)
        _change(weight, (..., *np.ix_(np.flatnonzero(is_shut), np.flatnonzero(~units.new))), 0)

    def _is_zero(self, origin: Origin) -> bool:
        """Whether the element is zero for every row, until the model learns."""
        layer, unit = origin.use.layer, origin.element[-1] if origin.element else 0
        if isinstance(layer, Ids):
            column = unit + (layer.first_vector_column if isinstance(layer, Effects) else 0)
            if not (table := layer.table_of(origin.element[0])):
                return True
            values = table.table.embeddings.value[:, column].numpy()
            return not (values[DEFAULT] if self._is_unseen(origin) else values.any())
        is_plain = isinstance(layer, keras.layers.Dense | keras.layers.Embedding | IdEmbedding)
        return is_plain and not any(each.value[..., unit].numpy().any() for each in layer.weights)

    def _is_unseen(self, origin: Origin) -> bool:
        """Whether it is a field whose ids no table has met."""
        layer: Any = origin.use.layer
        source, name = (
            self._aligner.saved_source(self._anatomy.key_of(origin.use)),
            layer.field_names[origin.element[0]],
        )
        return not layer.is_shared(origin.element[0]) and name not in self._saved.fields.get(source or "", ())

    def _silence_added_parts(self) -> None:
        """For new units that are added to old values, or multiplied with new ones to give an old value."""
        uses = {id(each.layer): each for each in self._anatomy.uses if each.outputs and each.layer.weights}
        new = {owner: self._new_units(use) for owner, use in uses.items()}
        for use in uses.values():
            if (
                isinstance(use.layer, NORMALISING)
                and self._is_new(use)
                and not self._is_new(self._before_normalising(use))
            ):
                new[id(use.layer)][:] = False  # it stands in the way of old values
        if not any(each.any() for each in new.values()):
            return
        silent: dict[int, np.ndarray] = {}
        reaching = self._reaching(self._trace, new)
        for owner, use in reversed(uses.items()):
            if owner not in reaching or not (units := reaching[owner] & new[owner]).any():
                continue
            quiet = silent | {owner: np.where(units, 0, USUAL)}
            after = self._reaching(self._trace.again(lambda layer, quiet=quiet: quiet.get(id(layer), USUAL)), new)
            is_gate = any(
                (each & ~new[key] & ~after.get(key, ~each)).any() for key, each in reaching.items() if key in new
            )
            if is_gate or not _silence(use.layer, units):
                self._caution(use, "its new units act on old values, and cannot be made to leave them as they are")
            else:
                silent, reaching = quiet, after

    def _reaching(self, trace: Trace, new: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
        """The units that move an old place of a layer's input, or a prediction that old units move too."""
        sinks = [(trace.first_use(use.layer).inputs[0], places) for use, places in self._old_places]
        sinks += zip(self._anatomy.heads_in(trace), self._old_predictions(new), strict=True)
        found: dict[int, np.ndarray] = {}
        for tensor, places in (each for each in sinks if each[1].any()):
            for owner, units in trace.units_reaching(tensor, places).items():
                if owner in new and len(units) == len(new[owner]):
                    found[owner] = found.get(owner, units) | units
        return found

    def _old_predictions(self, new: Mapping[int, np.ndarray]) -> Iterator[np.ndarray]:
        """For each head, the places that some old unit reaches."""
        for tensor in self._anatomy.heads_in(self._trace):
            places = np.zeros(tensor.shape[-1], bool)
            for (use, _), reached in self._trace.destinations(tensor).items():
                is_new = new.get(id(use.layer), np.zeros(1, bool))
                if len(is_new) in (1, *reached.shape[-1:]):
                    places[reached[(reached >= 0) & ~is_new]] = True
            yield places


def _silence(layer: Any, units: np.ndarray) -> bool:
    """Returns False for a layer whose output cannot be brought to zero by its weights."""
    weights = layer.weights
    if isinstance(layer, NORMALISING):
        weights = [each for each in weights if each.name in ("gamma", "beta")]
    elif not (
        isinstance(layer, keras.layers.Dense | keras.layers.Embedding | IdEmbedding | Ids) or hasattr(layer, "filters")
    ):
        return False
    activation = getattr(layer, "activation", None) or keras.activations.linear
    if not weights or any(each.shape[-1] != len(units) for each in weights) or activation(keras.ops.zeros((1, 1))) != 0:
        return False
    for weight in weights:
        weight.value.assign((weight.numpy() * np.where(units, _FAINT, 1)).astype(weight.dtype))
    return True


def _change(variable: keras.Variable, index: Any, value: Any) -> None:
    values = np.array(variable.numpy())
    values[index] = value
    variable.value.assign(values)
