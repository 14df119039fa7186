"""Logistic, softmax or linear regression."""

from collections.abc import Mapping, Sequence

import keras

from streamfit import layers


def linear(
    features: layers.Features,
    learning_rate: float = 0.05,
    capacity: int | None = None,
    start: Mapping[str, Sequence[float]] | None = None,
) -> keras.Model:
    """Adds up a weight for each id, word and part of a time, and a weighted sum of the scaled numbers."""
    inputs = layers.inputs(features)
    numbers = layers.Numbers(features, start)(inputs)
    sizes = [label.size for label in features.labels.values()]
    weights = keras.ops.sum(layers.Ids(features, sum(sizes), capacity)(inputs), axis=1)

    outputs, first = {}, 0
    for name, label in features.labels.items():
        # Adagrad moves a weight that every row shares slowly, and the factor makes up for that.
        weighted = 4 * keras.layers.Dense(label.size, kernel_initializer="zeros")(numbers)
        outputs[name] = layers.Output(features, name, start)(weighted + weights[:, first : first + label.size])
        first += label.size
    return layers.compiled(features, inputs, outputs, keras.optimizers.Adagrad(learning_rate, 1e-5))
