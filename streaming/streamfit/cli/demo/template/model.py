"""Predicts whether a flight will arrive 15 minutes late or more, from its schedule alone."""

from typing import Any

WORDS = ("carrier", "origin", "dest")
HOURS = ("departure_hour", "arrival_hour")


def prepare(flights: Any) -> Any:
    """Runs in Spark, on each micro-batch. A cancelled flight gets no label, so it is rejected."""
    return flights.withColumns(
        {
            "late": flights.arr_delay >= 15,
            "departure_hour": (flights.sched_dep_time / 100).cast("int"),
            "arrival_hour": (flights.sched_arr_time / 100).cast("int"),
        }
    )


def build(rate: float = 1.0, fast_rate: float = 8.0, fading: float = 0.25) -> Any:
    """Runs on each node. The inputs are named after the columns that they read."""
    import keras  # imported here, so that the driver need not load TensorFlow for `prepare`
    from keras import layers

    words = {name: keras.Input((), dtype="string", name=name) for name in WORDS}
    hours = {name: keras.Input((), dtype="int32", name=name) for name in HOURS}

    ids = [layers.Hashing(4096)(word) for word in words.values()]

    # A logistic regression. Each value has a slow weight, for what is usual.
    terms = [layers.Embedding(25, 1, "zeros")(hour) for hour in hours.values()]
    terms += [layers.Embedding(4096, 1, "zeros")(each) for each in ids]
    # Airlines and airports also have a fast one, for today's weather. Scaling a weight by c scales its learning rate
    # by c squared, and the penalty takes the share `fading` off it at each step.
    for each in ids:
        fast = layers.Embedding(4096, 1, "zeros", keras.regularizers.L2(fading / (2 * rate)))(each)
        terms.append(layers.Rescaling((fast_rate / rate) ** 0.5)(fast))
    late = layers.Activation("sigmoid")(layers.Add()(terms))

    model = keras.Model(words | hours, late)
    model.compile(keras.optimizers.SGD(rate), "binary_crossentropy", metrics=[keras.metrics.AUC(name="auc")])
    return model
