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


def build() -> Any:
    """Runs on each node. The inputs are named after the columns that they read."""
    import keras  # imported here, so that the driver need not load TensorFlow for `prepare`
    from keras import layers

    words = {name: keras.Input((), dtype="string", name=name) for name in WORDS}
    hours = {name: keras.Input((), dtype="int32", name=name) for name in HOURS}

    # A logistic regression with a weight for each value, which plain SGD keeps quick to follow the weather.
    terms = [layers.Embedding(25, 1, "zeros")(hour) for hour in hours.values()]
    terms += [layers.Embedding(4096, 1, "zeros")(layers.Hashing(4096)(word)) for word in words.values()]
    late = layers.Activation("sigmoid")(layers.Add()(terms))

    model = keras.Model(words | hours, late)
    model.compile(keras.optimizers.SGD(2.0), "binary_crossentropy", metrics=[keras.metrics.AUC(name="auc")])
    return model
