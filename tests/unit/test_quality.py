"""The spike guard, the drift detector and the gate, on made-up losses."""

import numpy as np
import pytest

from streamfit import ConfigError
from streamfit.config.keywords import settings_from_keywords
from streamfit.config.settings import ModelSettings, PublishSettings
from streamfit.engine.policies import drift, spikes
from streamfit.protocol.training import TrainingReport
from streamfit.serving import gate
from streamfit.store.manifest import NOTHING, Manifest, Rows

GUARDED = ModelSettings(label="y", spike_factor=3, spike_patience=3)


def held(batches):
    """Takes each batch's loss and rows."""
    level, verdicts = None, []
    for loss, rows in batches:
        verdicts.append(spikes.judge(level, TrainingReport(step_losses=[[loss * rows, rows]]), GUARDED))
        level = verdicts[-1].level
    return [each.holds for each in verdicts]


def test_a_burst_is_held_back_and_does_not_move_the_level():
    losses = [1, 1, 9, 9, 1, 2.5, 9]

    assert held((loss, 1000) for loss in losses) == [loss == 9 for loss in losses]


def test_a_lasting_change_is_let_through_after_the_patience_and_becomes_the_level():
    assert held((loss, 1000) for loss in [1] + [9] * 6 + [90]) == [False] + [True] * 3 + [False] * 3 + [True]


def test_a_change_in_every_second_batch_is_let_through_too():
    assert not any(held((loss, 1000) for loss in [1, 9] * 20)[20:])


def test_single_rows_are_seldom_held_by_chance():
    losses = np.random.default_rng(0).exponential(size=5000)
    verdicts = held((loss, 1) for loss in losses)

    assert np.mean(losses > 3) > 0.04
    assert np.mean(verdicts[100:]) < 0.01


def test_with_no_factor_or_no_finite_minibatch_nothing_is_held():
    assert spikes.judge(None, TrainingReport(step_losses=[[1e9, 1]]), ModelSettings(label="y")) == (None, False, "")
    level = spikes.judge(None, TrainingReport(step_losses=[[1, 1]]), GUARDED).level
    assert spikes.judge(level, TrainingReport(step_losses=[[0, 0]]), GUARDED) == (level, False, "")


def watched(losses, rows=256, per_batch=10**9):
    """The head after these steps, each commit read back from its bytes."""
    head = NOTHING
    for start in range(0, len(losses), per_batch):
        steps = [(loss * rows, rows) for loss in losses[start : start + per_batch]]
        update = {"drift": drift.observe(head, steps, 15)[0], "rows": head.rows + Rows(trained=rows * len(steps))}
        head = Manifest.from_bytes(head.model_copy(update=update).to_bytes(), "here")
    return head


def noise(count, seed=0):
    return np.random.default_rng(seed).normal(0, 0.02, count)


def test_neither_noise_nor_learning_nor_one_outlier_is_drift():
    losses = 0.5 + 2 * np.exp(-np.arange(20_000) / 100) + noise(20_000)
    losses[5000] = 1e12

    assert watched(losses).drift.alarms == 0


@pytest.mark.parametrize(("rows", "per_batch"), [(256, 10**9), (256, 7), (32, 3)])
def test_a_rise_is_found_once_and_soon_however_the_stream_is_cut(rows, per_batch):
    losses = np.repeat(0.5 + noise(600) + 0.06 * (np.arange(600) >= 400), 256 // rows)

    found = watched(losses, rows, per_batch).drift

    assert found.alarms == 1
    assert found.rows_at_alarm == watched(losses[:: 256 // rows]).drift.rows_at_alarm
    assert 400 * 256 < found.rows_at_alarm < 415 * 256


@pytest.mark.parametrize(
    ("keys", "value", "objection"),
    [
        ({"metric": "auc"}, 0.70, ""),
        ({"metric": "auc"}, 0.69, "version 3 had 0.7"),
        ({"metric": "auc", "tolerance": 0.02}, 0.69, ""),
        ({"metric": "auc", "limit": 0.6}, 0.65, ""),
        ({"metric": "auc", "limit": 0.6, "tolerance": 0.2}, 0.55, "the `limit` is 0.6"),
        ({"metric": "auc", "better": "lower"}, 0.71, "version 3 had 0.7"),
        ({"metric": "auc", "holdout": "another file"}, 0.1, ""),
    ],
)
def test_the_gate_holds_a_candidate_against_its_limit_and_the_last_comparable_version(keys, value, objection):
    settings = PublishSettings(path="out", **keys)
    cards = [{"version": 4}, {"version": 3, "gate": {"metric": "auc", "holdout": None, "value": 0.7}}]

    found = gate.objection(settings, gate.reading(settings, {"auc": value}), cards)

    assert found.endswith(objection)
    assert bool(found) == bool(objection)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"publish_every": "1m"}, "publish: is required"),
        ({"publish": "out", "publish_limit": 1}, "needs a `metric`"),
        ({"publish": "out", "publish_metric": "lift"}, "`better`"),
        ({"spike_factor": 1}, "spike_factor: should be greater than 1"),
    ],
)
def test_a_gate_or_guard_that_makes_no_sense_is_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        settings_from_keywords({"label": "y", "checkpoint": "c"} | keys)
