"""A model that is good from its first thousand rows, and follows drift."""

from collections.abc import Mapping, Sequence

import keras

from streamfit import layers
from streamfit.models import dcn


def auto(
    features: layers.Features,
    learning_rate: float = 0.05,
    hidden: Sequence[int] = (32,),
    embedding_dim: int = 4,
    capacity: int | None = None,
    start: Mapping[str, Sequence[float]] | None = None,
) -> keras.Model:
    """Stacks three views of a row: its numbers, the slow and fast effects of its ids, and a small network over both."""
    # A stack's cost grows with the classes, and with the square of its terms.
    if sum(label.size for label in features.labels.values()) > 16 or len(features) > 150:
        return dcn(features, learning_rate, capacity=capacity, start=start)

    inputs = layers.inputs(features)
    numbers = layers.Numbers(features, start, bends=(-1.5, 0, 1.5))(inputs)
    effects, vectors = layers.Effects(features, embedding_dim, capacity, bins=True, pairs=True)(inputs)

    network = keras.ops.concatenate([numbers, keras.layers.Flatten()(vectors)], axis=1)
    for depth, units in enumerate(hidden):
        network = keras.layers.Dense(units, "relu", name=f"hidden_{depth}")(network)

    outputs = {}
    for name, label in features.labels.items():
        opinion = keras.layers.Dense(label.size, kernel_initializer="random_normal")(network)
        # The last of very many numbers reach the stack only through the network.
        outputs[name] = layers.Stack(features, name, start)(numbers[:, :200], effects[name], opinion)
    return layers.compiled(features, inputs, outputs, layers.OnlineAdagrad(learning_rate))
