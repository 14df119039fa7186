"""A checkpoint of each format version must always open, whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import streamfit
from streamfit.config.settings import CheckpointSettings
from streamfit.store import repairs
from tests.fixtures.format_1 import model as format_1
from tests.fixtures.format_2 import model as format_2
from tests.fixtures.format_3 import model as format_3
from tests.integration.harness import await_rows, committed, rejects, store_at, weights


@pytest.mark.parametrize(
    ("model", "builder"), [(format_1, "build"), (format_2, "build"), (format_3, "reordered")], ids=["1", "2", "3"]
)
def test_a_format_gives_its_status_its_predictions_and_goes_on_from_its_place(
    model, builder, spark, make_trainer, checkpoint
):
    import tensorflow as tf

    fixture = Path(model.__file__).parent
    shutil.copytree(fixture / "checkpoint", checkpoint)
    expected = json.loads((fixture / "expected.json").read_text())
    trainer = make_trainer(getattr(model, builder), keep=1000, batch_size=8)
    expected["status"]["rows"]["waiting"] = 0
    assert expected["status"].items() <= trainer.status().items()
    assert len(rejects(checkpoint)) == 3

    trainer.attach(model.stream(spark), trigger="100ms")
    await_rows(trainer, 80)
    trainer.stop()
    head, arrays = committed(checkpoint)
    assert (head.rows.trained, head.rows.rejected) == (19 * head.batches, head.batches)
    assert arrays["(optimizer)/iteration"] == head.steps == 3 * head.batches
    assert (head.format_version, set(head.parts)) == (3, {"model", "training"})

    repairs.roll_back(store_at(checkpoint), CheckpointSettings(path="unused"), 3)
    trainer.export(checkpoint.with_name("old.keras"))
    exported = getattr(model, builder)()
    exported.load_weights(checkpoint.with_name("old.keras"))
    predictions = exported({"word": tf.constant(["even", "odd"]), "x": tf.constant([[1.0], [3.0]])})
    np.testing.assert_allclose(np.ravel(predictions), expected["predictions"], atol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("model", [format_1, format_2], ids=["1", "2"])
def test_a_released_format_is_migrated_once_it_has_been_with_the_unchanged_model(model, make_trainer, checkpoint):
    def frozen():
        built = model.build()
        built.layers[-1].trainable = False
        built.compile("adam", "mse")
        return built

    shutil.copytree(Path(model.__file__).parent / "checkpoint", checkpoint)
    old, before = store_at(checkpoint).head(), weights(checkpoint)
    with pytest.raises(streamfit.ConfigError, match="unchanged"):
        make_trainer(frozen).migrate()

    make_trainer(model.build).migrate()
    make_trainer(frozen).migrate()

    head, after = store_at(checkpoint).head(), weights(checkpoint)
    assert (head.sequence, head.position, head.rows) == (old.sequence + 2, old.position, old.rows)
    assert len(before) >= 3
    assert sorted(each.tobytes() for each in before) == sorted(each.tobytes() for each in after)
