"""Calls the user's builder, and refuses what cannot be trained as promised."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from streamfit.config.settings import ModelSettings, Settings
from streamfit.config.validation import nearest
from streamfit.learning import keras_compat
from streamfit.learning.objective import has_own_step
from streamfit.learning.packing import blank_rows, model_data
from streamfit.protocol.errors import ConfigError, ModelError
from streamfit.protocol.features import Features
from streamfit.protocol.schema import Signature


def takes_features(builder: Callable[..., Any], settings: Settings) -> bool:
    """A parameter of that name with a default may mean something else, so it gets only features that the job sets."""
    parameter = inspect.signature(builder).parameters.get("features")
    if parameter is None or _call_fault(builder, {"features": None}, partly=True):  # a decorator may supply it
        return False
    return parameter.default is parameter.empty or bool(settings.features or settings.model.task)


def _call_fault(builder: Callable[..., Any], arguments: Mapping[str, Any], partly: bool = False) -> TypeError | None:
    signature = inspect.signature(builder, follow_wrapped=False)
    try:
        (signature.bind_partial if partly else signature.bind)(**arguments)
    except TypeError as error:
        return error
    return None


def check_arguments(builder: Callable[..., Any], settings: Settings) -> None:
    """Refuses options that the builder does not take, and features or a task that it would not be given."""
    signature, name = inspect.signature(builder), getattr(builder, "__name__", "the builder")
    options, is_given = settings.model.options, takes_features(builder, settings)
    if not (is_given or settings.is_inherited) and (settings.features or settings.model.task):
        key = "[features]" if settings.features else "`task`"
        raise ConfigError(
            f"`{name}` has no parameter `features`, so {key} would have no effect. Add one, or drop that."
        )
    known = [key for key in signature.parameters if not (is_given and key == "features")]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    if unknown := [key for key in options if key not in known and (key == "features" or not takes_any)]:
        hint = nearest(unknown[0], known) or f" It takes {', '.join(known) or 'none'}."
        raise ConfigError(f"model.options: `{name}` has no option `{unknown[0]}`.{hint}")
    if fault := _call_fault(builder, options | ({"features": None} if is_given else {})):
        raise ConfigError(f"`{name}` cannot be called: {fault}. [model.options] holds its arguments.")


def build_model(builder: Callable[..., Any], settings: ModelSettings, features: Features | None = None) -> keras.Model:
    """Gives the same model each time, as far as the builder takes its randomness from Keras."""
    keras_compat.allow_any_names()
    keras.utils.clear_session(free_memory=False)
    keras.utils.set_random_seed(settings.seed)
    model = builder(**copy.deepcopy(settings.options), **{} if features is None else {"features": features})
    name = getattr(builder, "__name__", "the builder")
    if not isinstance(model, keras.Model):
        raise ModelError(f"`{name}` returned {type(model).__name__}, not a Keras 3 model.")
    if not model.compiled or model.optimizer is None:
        raise ModelError(f"`{name}` returned an uncompiled model. Call model.compile(optimizer, loss) in it.")
    if model.run_eagerly:
        raise ConfigError("Steps run inside a graph, so the model cannot be compiled with run_eagerly=True.")
    return model


def refuse_own_step(model: keras.Model, workers: int, sync_every: int) -> None:
    if has_own_step(model) and workers > 1 and sync_every == 1:
        raise ConfigError(
            "The model has its own train_step, which applies gradients before they could be combined. "
            "Set workers = 1 or sync_every > 1, or override compute_loss instead."
        )


def create_variables(model: keras.Model, signature: Signature) -> None:
    """Creates the variables of the layers, the metrics and the optimizer, which Keras leaves to the first step."""
    data = model_data(model, signature, blank_rows(signature, 2))
    if has_own_step(model):
        # Its losses and metrics may be used in any way, so only a trace of the step itself builds them.
        tf.function(model.train_step, autograph=False).get_concrete_function(keras.utils.pack_x_y_sample_weight(*data))
    else:
        keras_compat.build_symbolically(model, keras.utils.pack_x_y_sample_weight(*data))
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    if not model.trainable_weights:
        raise ConfigError("The model has no trainable weights.")


def refuse_hidden_randomness(graph: Any) -> None:
    """Refuses TensorFlow's stateful generators. They cannot be saved, so a restart would draw other numbers."""
    definition = graph.get_concrete_function().graph.as_graph_def()
    bodies = [definition.node, *(function.node_def for function in definition.library.function)]
    kinds = {node.op for body in bodies for node in body}
    if found := sorted(kind for kind in kinds if kind.startswith(("Random", "Multinomial", "TruncatedNormal"))):
        raise ConfigError(
            f"With deterministic = true the model cannot use tf.random ({', '.join(found)}), whose state no "
            "checkpoint can hold. Use keras.random with a keras.random.SeedGenerator."
        )
