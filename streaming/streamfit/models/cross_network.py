"""DCN-V2, the deep and cross network of Wang and others (2021)."""

from collections.abc import Mapping, Sequence

import keras

from streamfit import layers


def dcn(
    features: layers.Features,
    learning_rate: float = 0.05,
    hidden: Sequence[int] = (64,),
    embedding_dim: int = 8,
    crosses: int = 2,
    rank: int = 16,
    capacity: int | None = None,
    start: Mapping[str, Sequence[float]] | None = None,
) -> keras.Model:
    """Runs low-rank cross layers, which multiply features with each other, beside an ordinary network."""
    inputs = layers.inputs(features)
    vectors = keras.layers.Flatten()(layers.Ids(features, embedding_dim, capacity, bins=True)(inputs))
    base = crossed = deep = keras.ops.concatenate([layers.Numbers(features, start)(inputs), vectors], axis=1)

    for depth in range(crosses):
        reduced = keras.layers.Dense(rank, use_bias=False, name=f"reduce_{depth}")(crossed)
        crossed += base * keras.layers.Dense(base.shape[1], kernel_initializer="zeros", name=f"cross_{depth}")(reduced)
    for depth, units in enumerate(hidden):
        deep = keras.layers.Dense(units, "relu", name=f"hidden_{depth}")(deep)
    both = keras.ops.concatenate([crossed, deep], axis=1)

    outputs = {
        name: layers.Output(features, name, start)(keras.layers.Dense(label.size)(both))
        for name, label in features.labels.items()
    }
    return layers.compiled(features, inputs, outputs, layers.OnlineAdagrad(learning_rate))
