"""Describes which column has which place in a model, for its fingerprint."""

from __future__ import annotations

from collections.abc import Iterator

import keras

from streamfit.learning import keras_compat
from streamfit.protocol.schema import Signature
from streamfit.store.fingerprint import INPUTS, LABELS, Fingerprint
from streamfit_connectors.records.names import sources


def column_roles(model: keras.Model, signature: Signature) -> Fingerprint:
    """Returns the inputs' and the labels' entries of [place, column, *classes]."""
    names = list(signature.inputs)
    if signature.packing == "declared":
        names = [names[index] for index in _order_of_use(model)]
    read = [signature.columns[signature.inputs[name].column] for name in names]
    inputs = [[name, *column.classes] for column in read for name in sources(column)]
    labels = []
    for count, (name, use) in enumerate(signature.labels.items()):
        place = f"label {(signature.outputs.index(name) if name in signature.outputs else count) + 1}"
        column = signature.columns[use.column]
        labels += [
            [f"{place}, column {number}" if column.parts else place, part, *column.classes]
            for number, part in enumerate(sources(column), 1)
        ]
    return {INPUTS: [[f"input {number}", *entry] for number, entry in enumerate(inputs, 1)], LABELS: labels}


def _order_of_use(model: keras.Model) -> Iterator[int]:
    """The inputs' indexes as the layers take them. That ties them to weights, as the order of listing does not."""
    indexes = {
        id(tensor): index for index, tensor in enumerate(keras.tree.flatten(keras_compat.input_structure(model)))
    }
    fed_by = {id(output): call.inputs for call in keras_compat.calls(model) for output in call.outputs}
    waiting, seen = list(reversed(model.outputs)), set()
    while waiting:
        if id(tensor := waiting.pop()) in seen:
            continue
        seen.add(id(tensor))
        if id(tensor) in indexes:
            yield indexes[id(tensor)]
        else:
            waiting += reversed(fed_by[id(tensor)])
