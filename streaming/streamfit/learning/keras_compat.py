"""Every private name of Keras that streamfit uses. `tests/learning/test_keras_compat.py` names any that has moved."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.losses import LossFunctionWrapper
from keras.src.random.seed_generator import global_seed_generator
from keras.src.saving.saving_lib import load_weights_only, save_weights_only
from keras.src.utils.naming import to_snake_case

from streamfit.learning import Tensor

_INVALID_IN_SCOPE = re.compile(r"[^A-Za-z0-9_./>-]")
_BOOKKEEPING = ("_layers", "_trainable_variables", "_non_trainable_variables", "_seed_generators")
_SLOT_LISTS = {keras.optimizers.Adagrad: ("_accumulators",), keras.optimizers.Adam: ("_momentums", "_velocities")}


class Call(NamedTuple):
    """One use of a layer or an operation in a functional model."""

    operation: keras.Operation
    inputs: list[Tensor]
    outputs: list[Tensor]
    arguments: list[object]


@cache
def allow_any_names() -> None:
    """Lets layers and outputs have any name, such as "Unit Price", by respelling the scopes that Keras opens.

    Keras names those scopes after layers and losses, and TensorFlow accepts only a few ASCII characters in them.
    """
    initialize = keras.name_scope.__init__

    def respelled(self: Any, name: str, **options: Any) -> None:
        initialize(self, name, **options)
        spelling = _INVALID_IN_SCOPE.sub("_", name)
        self._tf_name_scope = tf.name_scope(f"scope{spelling}" if spelling.startswith(("_", "-", ">")) else spelling)

    keras.name_scope.__init__ = respelled


def _note_given_names() -> None:
    """Marks each layer that is given a name. Keras keeps no record of whether it chose `dense_1` or the user did."""
    initialize = keras.Operation.__init__

    @wraps(initialize)
    def noting(self: keras.Operation, name: str | None = None) -> None:
        initialize(self, name)
        vars(self)["streamfit_is_named"] = name is not None

    keras.Operation.__init__ = noting


_note_given_names()  # on import, as the user's module may make layers before its builder is called


def is_named(layer: keras.Layer) -> bool:
    return vars(layer).get("streamfit_is_named", False)


def forget_automatic_name(layer: keras.Layer) -> None:
    """For a layer from a file, in which all have names: one such as `dense_3` counts as Keras's own choice."""
    if re.fullmatch(rf"{re.escape(to_snake_case(type(layer).__name__))}(_\d+)?", layer.name):
        vars(layer)["streamfit_is_named"] = False


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The layer itself and those within it, at any depth."""
    return layer._flatten_layers()


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    direct = layer._flatten_layers(include_self=False, recursive=False)
    return [each for each in direct if each is not _functional(layer)]


def attributes(layer: keras.Layer) -> dict[str, object]:
    """The layer's attributes, without the lists in which Keras collects what they hold."""
    return {name: value for name, value in vars(layer).items() if name not in _BOOKKEEPING}


def input_structure(model: keras.Model) -> Any:
    """The model's `Input`s as it nests them, or None if it declares none."""
    return getattr(_functional(model), "_inputs_struct", None)


def output_structure(model: keras.Model) -> Any:
    return _functional(model)._outputs_struct


def calls(model: keras.Model) -> list[Call]:
    """The graph of a model that declares its inputs. Each call comes after those that feed it."""
    by_depth = _functional(model)._nodes_by_depth
    nodes = [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth] if not node.is_input]
    return [
        Call(node.operation, node.input_tensors, node.outputs, [*node.arguments.args, *node.arguments.kwargs.values()])
        for node in nodes
    ]


def consumers(tensor: Tensor) -> list[keras.Operation]:
    return [node.operation for node in tensor._keras_history.operation._outbound_nodes]


def _functional(model: keras.Model) -> Any:
    return model._functional if isinstance(model, keras.Sequential) else model


def mask_of(tensor: Tensor) -> Tensor | None:
    return getattr(tensor, "_keras_mask", None)


def set_mask(tensor: Tensor, mask: Tensor) -> None:
    tensor._keras_mask = mask


def predict(model: keras.Model, x: Any, training: bool) -> Any:
    return model(x, training=training) if model._call_has_training_arg else model(x)


def build_symbolically(model: keras.Model, data: Any) -> None:
    """Creates the variables of the layers, the losses and the metrics, and runs nothing."""
    model._symbolic_build(data_batch=data)


def training_loss(model: keras.Model, x: Any, y: Any, predicted: Any, weight: Any) -> Tensor:
    """Calls `compute_loss`, whether or not it takes `training`."""
    return model._compute_loss(x=x, y=y, y_pred=predicted, sample_weight=weight, training=True)


def loss_tracker(model: keras.Model) -> keras.metrics.Mean:
    return model._loss_tracker


def compiled_metrics(model: keras.Model) -> Any:
    """The container of the metrics given to `compile`, or None."""
    return model._compile_metrics


def compiled_loss(model: keras.Model) -> Any:
    """The container of the losses given to `compile`, or None."""
    return model._compile_loss


def loss_terms(model: keras.Model, outputs: Any = None) -> list[Any]:
    """The `path`, `loss` and `loss_weights` of each compiled loss. With `outputs`, those of a copy built for them."""
    if (compiled := model._compile_loss) is None:
        return []
    if outputs is not None:
        compiled = type(compiled)(compiled._user_loss, compiled._user_loss_weights, output_names=compiled.output_names)
        compiled.build(outputs, outputs)
    return compiled._flat_losses or []


def wraps_function(loss: keras.Loss) -> bool:
    """Whether the loss only calls its `fn`."""
    return type(loss).call is LossFunctionWrapper.call and type(loss).__call__ is keras.Loss.__call__


def loss_options(loss: keras.Loss) -> dict[str, Any]:
    return dict(getattr(loss, "_fn_kwargs", {}))


def replacing_loss_calls(model: keras.Model, call: Callable[..., Tensor]) -> AbstractContextManager[None]:
    """Within the block, `call` gets each compiled loss with its label and its output, in the loss's stead."""
    return _overriding(model._compile_loss, "_call_loss", call)


def watching_loss_calls(model: keras.Model, watch: Callable[..., None]) -> AbstractContextManager[None]:
    """Within the block, `watch` gets the label, the output and the sample weights of each call of a compiled loss."""
    call = model._compile_loss._call_loss

    def watched(loss: keras.Loss, label: Tensor, output: Tensor, weight: Tensor, *rest: object) -> Tensor:
        watch(label, output, weight)
        return call(loss, label, output, weight, *rest)

    return replacing_loss_calls(model, watched)


def output_loss_trackers(model: keras.Model) -> list[keras.metrics.Mean | None]:
    """For each of `loss_terms`. A lone loss has none."""
    return model._compile_loss.metrics or [None]


@contextmanager
def counting_rows(model: keras.Model, rows: Tensor) -> Iterator[None]:
    """Within the block, each output's own loss is averaged by rows. Keras counts a step of open shape as one."""

    def update(own: Callable[..., None], value: Tensor, sample_weight: object = None) -> None:
        own(value, sample_weight=rows)

    with ExitStack() as stack:
        for metric in getattr(model._compile_loss, "metrics", ()):
            stack.enter_context(_overriding(metric, "update_state", partial(update, metric.update_state)))
        yield


def changing_weight_penalties(
    model: keras.Model, change: Callable[[list[Tensor]], list[Tensor]]
) -> AbstractContextManager[None]:
    """Within the block, the penalties of the model's weight regularisers pass through `change`."""
    penalties = model._get_regularization_losses
    return _overriding(model, "_get_regularization_losses", lambda: change(penalties()))


@contextmanager
def wrapping_calls(layers: Sequence[keras.Layer], wrapper: Callable[..., Tensor]) -> Iterator[None]:
    """Within the block, `wrapper` gets these layers' calls: the layer, a way to make the call, and its inputs."""

    def wrapped(layer: keras.Layer, call: Callable[..., Tensor], inputs: Any, *rest: Any, **options: Any) -> Tensor:
        return wrapper(layer, partial(call, inputs, *rest, **options), inputs)

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(_overriding(layer, "call", partial(wrapped, layer, layer.call)))
        yield


@contextmanager
def overriding_all(layers: Sequence[keras.Layer], method: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Within the block, `replacement` stands in for that method of these layers. It gets the layer first."""
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(_overriding(layer, method, partial(replacement, layer)))
        yield


@contextmanager
def _overriding(owner: object, method: str, replacement: Callable[..., Any]) -> Iterator[None]:
    earlier = {name: value for name, value in vars(owner).items() if name == method}
    vars(owner)[method] = replacement
    try:
        yield
    finally:
        del vars(owner)[method]
        vars(owner).update(earlier)


def embedding_weight(layer: keras.layers.Embedding) -> keras.Variable:
    return layer._embeddings


def uncast_value(variable: keras.Variable) -> tf.Variable:
    """The variable itself. Under mixed precision, `value` would be a cast of all of it."""
    return variable._value


def optimized_weights(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The weights that the optimizer was built for, in the order of its lists of slots."""
    return optimizer._trainable_variables


def slots_of(optimizer: keras.Optimizer, weight: keras.Variable) -> list[keras.Variable]:
    """Adagrad's accumulator or Adam's two moments. Plain SGD has none."""
    index = optimizer._get_variable_index(weight)
    return [getattr(optimizer, name)[index] for name in _SLOT_LISTS.get(type(optimizer), ())]


def count_step(optimizer: keras.Optimizer) -> None:
    optimizer._iterations.assign_add(1)


def rate_variable(optimizer: keras.Optimizer) -> keras.Variable | None:
    """The learning rate, unless it is a schedule."""
    return rate if isinstance(rate := optimizer._learning_rate, keras.Variable) else None


def global_seed_state() -> keras.Variable:
    """The state of the generator that random operations use if they are given no seed."""
    return global_seed_generator().state


def session() -> object:
    """Keras's global state, such as its random generator and its dtype policy. `clear_session` starts another."""
    return global_state.GLOBAL_STATE_TRACKER


def resume_session(earlier: object) -> None:
    global_state.GLOBAL_STATE_TRACKER = earlier


def save_weights(model: keras.Model, file: Path) -> None:
    """Writes a `.weights.h5` file without the optimizer."""
    save_weights_only(model, file, objects_to_skip=[model.optimizer])


def load_weights(model: keras.Model, file: Path) -> None:
    """Reads a `.keras` file's weights, and leaves the optimizer as it is."""
    load_weights_only(model, file, objects_to_skip=[model.optimizer])
