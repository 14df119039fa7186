"""Keras's private names are used in one module, and each is still where that module expects it."""

import ast
import importlib
import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import streamfit

PACKAGE = Path(streamfit.__file__).parent
COMPAT = PACKAGE / "learning" / "keras_compat.py"
PRIVATE = re.compile(r"_[a-z][a-z_]*")
OWNERS = {
    "model": "_flatten_layers _layers _trainable_variables _non_trainable_variables _seed_generators _inputs_struct "
    "_outputs_struct _nodes_by_depth _call_has_training_arg _symbolic_build _compute_loss _loss_tracker "
    "_compile_metrics _compile_loss _get_regularization_losses",
    "sequential": "_functional",
    "embedding": "_embeddings _outbound_nodes",
    "symbolic tensor": "_keras_history",
    "masked tensor": "_keras_mask",
    "compiled loss": "_user_loss _user_loss_weights _flat_losses _call_loss",
    "loss": "_fn_kwargs",
    "variable": "_value",
    "adam": "_momentums _velocities _trainable_variables _get_variable_index _iterations _learning_rate",
    "adagrad": "_accumulators",
    "name scope": "_tf_name_scope",
}


def private_names(file):
    """The private attributes that a file reaches on objects other than `self`, by a dot or by a string."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Attribute) and (file == COMPAT or getattr(node.value, "id", "") not in ("self", "cls")):
            name = node.attr
        else:
            name = node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
        if PRIVATE.fullmatch(name):
            yield name


def private_imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = (f"{getattr(node, 'module', '')}.{each.name}".lstrip(".") for each in node.names)
            yield from (path for path in paths if path.startswith("keras.src"))
        elif isinstance(node, ast.Attribute) and ast.unparse(node) == "keras.src":
            yield "keras.src"


@pytest.fixture(scope="module")
def objects():
    ids, embedding = keras.Input((2,), dtype="int32"), keras.layers.Embedding(3, 1, mask_zero=True)
    model, loss, adagrad = keras.Model(ids, embedding(ids)), keras.losses.Huber(), keras.optimizers.Adagrad()
    model.compile("adam", loss, metrics=["mae"], jit_compile=False)
    model.test_on_batch(np.ones((1, 2)), np.ones((1, 2, 1)))
    for optimizer in (model.optimizer, adagrad):
        optimizer.build(model.weights)
    return {
        "model": model,
        "sequential": keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]),
        "embedding": embedding,
        "symbolic tensor": ids,
        "masked tensor": embedding(tf.ones((1, 2), tf.int32)),
        "compiled loss": getattr(model, "_compile_loss", None),
        "loss": loss,
        "variable": model.weights[0],
        "adam": model.optimizer,
        "adagrad": adagrad,
        "name scope": keras.name_scope("scope"),
    }


def test_every_private_name_is_where_it_was(objects):
    moved = [
        f"{owner}.{name}" for owner in OWNERS for name in OWNERS[owner].split() if not hasattr(objects[owner], name)
    ]
    for path in private_imports(COMPAT):
        module, _, name = path.rpartition(".")
        try:
            getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError):
            moved.append(path)

    assert not moved, f"Keras {keras.__version__} has moved these. Follow them in {COMPAT.name}: {moved}"


def test_that_check_covers_every_name_in_use():
    assert set(private_names(COMPAT)) == {name for names in OWNERS.values() for name in names.split()}


def test_no_other_module_uses_a_private_name_of_keras():
    sources = Path(keras.__file__).parent.joinpath("src").rglob("*.py")
    of_keras = {name for file in sources for name in re.findall(r"(?:self\.|def )(_[a-z]\w*)", file.read_text())}
    found = {}
    for file in set(PACKAGE.rglob("*.py")) - {COMPAT}:
        # Elsewhere a private name may be Spark's or our own, and only happen to be one of Keras's too.
        handles_models = file.parent.name == "learning" or re.search(r"^\s*(import|from) keras", file.read_text(), re.M)
        names = set(private_names(file)) & (of_keras | {"_keras_mask", "_keras_history"}) if handles_models else ()
        if used := [*private_imports(file), *names]:
            found[str(file.relative_to(PACKAGE))] = used

    assert not found, f"Move these into {COMPAT.name}: {found}"
