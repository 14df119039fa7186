"""Models of many forms train as in Keras, and their exports score the same. STREAMFIT_TEST_MODELS asks for more."""

import json
import os

import keras
import numpy as np
import pytest

from streamfit.serving.versions import CARD
from tests.learning.generated import Plan, unnest
from tests.learning.local import LocalJob, assert_same_model, predictions
from tests.learning.reference import built

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("seed", range(int(os.environ.get("STREAMFIT_TEST_MODELS", "8"))))
def test_a_generated_model_trains_as_in_keras_and_its_export_scores_the_same(seed, tmp_path):
    plan = Plan.of(seed)
    print(plan)
    records = plan.records()
    job, expected = LocalJob(plan.build, records, **plan.settings), built(plan.build)

    scores = job.train(records).scores

    steps = [expected.train_on_batch(*plan.arguments(half), return_dict=True) for half in (records[:4], records[4:])]
    assert_same_model(job.model, expected)
    flags = [name for name, kind in plan.outputs.items() if kind == "flag" and name != plan.unscored]
    assert [name.endswith("calibration") for name in scores.keys() ^ steps[0].keys()] == [True] * len(flags)
    for name in (name for name in steps[0] if not name.endswith("accuracy") or "steps" not in plan.outputs.values()):
        assert scores[name] == pytest.approx(np.mean([step[name] for step in steps]), rel=1e-4, abs=1e-6), name

    saved = job.export(tmp_path / "saved")
    served = json.loads((saved / CARD).read_text())["serving"]["outputs"]
    for record, found in zip(records, predictions(saved, records), strict=True):
        outputs = unnest(plan.output_form, list(plan.outputs), expected(plan.x([record])))
        for index, (name, output) in enumerate(zip(plan.outputs, outputs, strict=True)):
            field = {"dict": name, "nested": f"rest.{name}" if index else name}.get(plan.output_form, f"output_{index}")
            assert field in served
            np.testing.assert_allclose(found[field] if len(outputs) > 1 else found, np.ravel(output), atol=1e-5)

    if plan.style != "subclassed":
        assert_same_model(keras.saving.load_model(job.export(tmp_path / "model.keras")), expected)
