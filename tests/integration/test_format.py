"""A checkpoint of each format version must always open, whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.fixtures.format_1 import model as format_1
from tests.fixtures.format_2 import model as format_2
from tests.integration.harness import await_rows, committed, rejects


@pytest.mark.parametrize("model", [format_1, format_2], ids=["1", "2"])
def test_a_format_gives_its_status_its_predictions_and_goes_on_from_its_place(model, spark, make_trainer, checkpoint):
    import keras
    import tensorflow as tf

    fixture = Path(model.__file__).parent
    shutil.copytree(fixture / "checkpoint", checkpoint)
    expected = json.loads((fixture / "expected.json").read_text())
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
    head, arrays = committed(checkpoint)
    assert (head.rows.trained, head.rows.rejected) == (19 * head.batches, head.batches)
    assert arrays["(optimizer)/iteration"] == head.steps == 3 * head.batches
