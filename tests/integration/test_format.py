"""A checkpoint of format version 1 must always open, whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy

from tests.fixtures.format_1 import model
from tests.integration.harness import await_rows, rejects, store_at

FIXTURE = Path(model.__file__).parent


def test_format_1_gives_its_status_its_predictions_and_goes_on_from_its_place(spark, make_trainer, checkpoint):
    import keras
    import tensorflow as tf

    shutil.copytree(FIXTURE / "checkpoint", checkpoint)
    expected = json.loads((FIXTURE / "expected.json").read_text())
    trainer = make_trainer(model.build, batch_size=8)
    assert expected["status"].items() <= trainer.status().items()
    assert len(rejects(checkpoint)) == 3

    trainer.export(checkpoint.with_name("old.keras"))
    exported = keras.saving.load_model(checkpoint.with_name("old.keras"))
    predictions = exported({"word": tf.constant(["even", "odd"]), "x": tf.constant([[1.0], [3.0]])})
    np.testing.assert_allclose(np.ravel(predictions), expected["predictions"], atol=1e-5)

    trainer.attach(model.stream(spark), trigger="100ms")
    await_rows(trainer, 80)
    trainer.stop()
    head, parts = store_at(checkpoint).latest()
    assert (head.rows.trained, head.rows.rejected) == (19 * head.batches, head.batches)
    assert safetensors.numpy.load(parts["training"])["optimizer/00000"] == head.steps == 3 * head.batches
