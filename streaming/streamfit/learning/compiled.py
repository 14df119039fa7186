"""Steps that XLA compiles. Whatever they cannot do, or refuse to, is left to the plain graph."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from streamfit.learning import Tensor, keras_compat
from streamfit.learning.allreduce import AllReduce, Contribution
from streamfit.learning.bounds import IndexWatch
from streamfit.learning.guard import SavedValues
from streamfit.learning.naming import seed_states
from streamfit.learning.objective import Share
from streamfit.learning.packing import Columns
from streamfit.learning.preprocessing import NotCompilableError, Preprocessing
from streamfit.learning.steps import Steps
from streamfit.protocol.arrays import Rows
from streamfit.protocol.schema import Signature

_CHUNK_BYTES = 16 << 20
_MOST_STEPS = 128
_ALIGNMENT = 64
_MISSING_KERNEL = re.compile(r"on XLA_\w+: (\w+)")


class CompiledSteps:
    """The XLA programs for minibatches of `sizes` rows. Their shapes are fixed, so each is compiled once.

    Creating it raises NotCompilableError, with the reason, if the model cannot take this path.
    """

    def __init__(
        self,
        model: keras.Model,
        signature: Signature,
        columns: Sequence[tf.TensorSpec],
        steps: Steps,
        sizes: Sequence[int],
        shared: AllReduce | None,
    ) -> None:
        self._model, self._steps = model, steps
        self._indices = IndexWatch(model)
        self._scratch = [*steps.scratch, *seed_states(model)]
        self.sizes = sizes
        try:
            self.preprocessing = Preprocessing(model, signature, columns, steps.forward)
            row_bytes = sum(each.shape[1:].num_elements() * each.dtype.size for each in self.preprocessing.specs)
            self.capacity = max(sizes) * min(max(_CHUNK_BYTES // (max(sizes) * row_bytes), 1), _MOST_STEPS)
            """The rows of a chunk, which is what `many_steps` takes."""
            if shared:
                self._compile_shared(shared)
            else:
                self._compile_local()
        except Exception as error:  # a user's layer may fail in any way, and the plain graph will show a real fault
            raise NotCompilableError(_reason(error)) from error

    def chunk(self, rows: Rows) -> list[Tensor]:
        """Preprocesses at most `capacity` rows, into memory that the next chunk takes over."""
        for buffer, values in zip(self._buffers, self.preprocessing.of_arrays(rows), strict=True):
            buffer[: len(values)] = values
        return self._lent()

    def _lent(self) -> list[Tensor]:
        """TensorFlow would copy an array, cast it and pad it in three passes over all of the chunk."""
        return [tf.experimental.dlpack.from_dlpack(each.__dlpack__()) for each in self._buffers]

    def _compile_local(self) -> None:
        self.many_steps = {size: self._many_steps(size) for size in self.sizes}
        """Each takes a chunk, its first row and a number of steps. It returns how many it made, and their losses."""
        self._buffers = [_aligned_zeros(each) for each in self.specs(self.capacity)]
        for program in self.many_steps.values():
            program(self._lent(), 0, 0)

    def _compile_shared(self, shared: AllReduce) -> None:
        contribute, share = partial(self._contribution, shared), Share(tf.TensorSpec([]), tf.TensorSpec([]))
        self.contribution = {size: _jit(contribute, self.specs(size), share) for size in self.sizes}
        """Each is `AllReduce.contribution` for preprocessed rows. One that is not `finite` has changed nothing."""
        for size, program in self.contribution.items():
            _require_one_program(program, self._zeros(size))
        self.update: Callable[..., Tensor] = shared.update
        if shared.is_dense:  # the nodes' sparse gradients together have no fixed length
            dense = shared.no_contribution().dense
            self.update = update = _jit(partial(shared.update, in_xla=True), tf.TensorSpec.from_tensor(dense), [])
            update.experimental_get_compiler_ir(dense, [])("hlo")

    def _many_steps(self, size: int) -> Any:
        tracker = keras_compat.loss_tracker(self._model)

        def run(chunk: list[Tensor], start: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
            def step(done: Tensor, _: Tensor, losses: Tensor, start: Tensor, chunk: list[Tensor]) -> list[Any]:
                before, tracked = SavedValues(self._scratch), loss_totals(tracker)
                with self._tracing([_rows_of(each, start, size) for each in chunk]) as (columns, indices_fit):
                    applied = self._steps.compiled_step(columns, indices_fit)
                before.restore_unless(applied)
                losses = tf.tensor_scatter_nd_update(losses, [[done]], [loss_totals(tracker) - tracked])
                # If a slice depended on what the loop leaves as it is, TensorFlow would compile anew for each value.
                return [
                    done + tf.cast(applied, tf.int32),
                    applied,
                    losses,
                    start + size,
                    [*map(tf.stop_gradient, chunk)],
                ]

            first = [0, True, tf.zeros([self.capacity // size, 2], tracker.total.dtype), start, chunk]
            done, _, losses, *_ = tf.while_loop(lambda done, applied, *_: applied & (done < count), step, first)
            return done, losses

        return _jit(run, self.specs(self.capacity), *[tf.TensorSpec([], tf.int32)] * 2)

    def _contribution(self, shared: AllReduce, rows: list[Tensor], share: Share) -> Contribution:
        before = SavedValues(self._scratch)
        with self._tracing(rows) as (columns, indices_fit):
            found = shared.contribution(columns, share)
            found = found._replace(finite=found.finite & indices_fit())
        before.restore_unless(found.finite)
        return found

    @contextmanager
    def _tracing(self, rows: list[Tensor]) -> Iterator[tuple[Columns, Callable[[], Tensor]]]:
        """Yields the columns for one step on these rows, and a way to tell whether its indices have fitted."""
        with self.preprocessing.played_back(rows) as columns, self._indices.tracing(rows[0].graph) as indices_fit:
            yield columns, indices_fit
        _require_fixed_slices(rows)

    def specs(self, rows: int) -> list[tf.TensorSpec]:
        return [tf.TensorSpec([rows, *each.shape[1:]], each.dtype) for each in self.preprocessing.specs]

    def _zeros(self, rows: int) -> list[Tensor]:
        return [tf.zeros(each.shape, each.dtype) for each in self.specs(rows)]


def loss_totals(tracker: keras.metrics.Mean) -> Tensor:
    """The loss so far in this micro-batch, summed over its rows, and those rows."""
    return tf.stack([tracker.total.value.read_value(), tracker.count.value.read_value()])


def _require_one_program(contribute: Any, rows: list[Tensor]) -> None:
    """Has XLA translate it within a loop, where it refuses a shape that depends on the rows' values.

    Elsewhere it would compile anew for each minibatch.
    """

    def step(_: Tensor, rows: list[Tensor]) -> list[Any]:
        return [contribute(rows, Share(tf.ones([]), tf.ones([]))).finite, [tf.reverse(each, [0]) for each in rows]]

    specs = [tf.TensorSpec.from_tensor(each) for each in rows]
    looped = _jit(lambda rows: tf.while_loop(lambda finite, _: finite, step, [True, rows])[0], specs)
    looped.experimental_get_compiler_ir(rows)("hlo")


def _require_fixed_slices(rows: list[Tensor]) -> None:
    """Refuses a slice whose place varies, as `RandomCrop`'s does. TensorFlow would compile anew for each call."""
    varying = {each.op for each in rows}
    for operation in rows[0].graph.get_operations():
        # Strings lead nowhere in these programs.
        is_slice = operation.type in ("Slice", "StridedSlice") and operation.inputs[0].dtype != tf.string
        if is_slice and any(each.op in varying for each in operation.inputs[1:]):
            raise NotCompilableError("it takes a slice at a place that varies, and XLA would compile again for each")
        is_fed = operation.type != "Shape" and any(each.op in varying for each in operation.inputs)
        if is_fed or operation.type == "ReadVariableOp":
            varying.add(operation)


def _aligned_zeros(spec: tf.TensorSpec) -> np.ndarray:
    size = spec.shape.num_elements() * spec.dtype.size
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(spec.dtype.as_numpy_dtype).reshape(spec.shape)


def _rows_of(tensor: Tensor, start: Tensor, count: int) -> Tensor:
    return tf.slice(tensor, [start, *[0] * (tensor.shape.rank - 1)], [count, *tensor.shape[1:]])


def _jit(function: Callable[..., Any], *specs: Any) -> Any:
    return tf.function(lambda *each: function(*each), input_signature=specs, autograph=False, jit_compile=True)


def _reason(error: Exception) -> str:
    if isinstance(error, NotCompilableError):  # Keras raises a layer's error again, with its arguments around it
        return _reason(error.__context__) if isinstance(error.__context__, NotCompilableError) else str(error)
    if missing := _MISSING_KERNEL.search(str(error)):
        return f"XLA lacks the operation {missing[1]}"
    return f"XLA could not compile it ({type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]})"
