"""A click-through model. Each input is named after a field of the JSON events."""

import keras

BUCKETS = {"user_id": 2**14, "ad_id": 2**12, "site": 2**10, "device": 2**6}
"""Hashing needs no vocabulary, so ids that first appear months from now still get a row."""

SCALES = {"position": 5.0, "hour": 24.0, "seconds_on_page": 60.0}
"""Fixed, because a stream offers no whole data set to adapt a Normalization layer to."""


def build() -> keras.Model:
    inputs, features = {}, []
    for name, buckets in BUCKETS.items():
        inputs[name] = keras.Input(shape=(1,), dtype="string", name=name)
        bucket = keras.layers.Hashing(buckets)(inputs[name])
        features.append(keras.layers.Flatten()(keras.layers.Embedding(buckets, 8)(bucket)))
    for name, scale in SCALES.items():
        inputs[name] = keras.Input(shape=(1,), name=name)
        features.append(keras.layers.Rescaling(1 / scale)(inputs[name]))

    hidden = keras.layers.Dense(32, activation="relu")(keras.layers.Concatenate()(features))
    model = keras.Model(inputs, keras.layers.Dense(1, activation="sigmoid", name="clicked")(hidden))
    model.compile(
        optimizer=keras.optimizers.Adam(0.003),
        loss="binary_crossentropy",
        metrics=[keras.metrics.AUC(name="auc")],
    )
    return model
