"""When a loss counts as far worse than the baseline, on made-up losses."""

import numpy as np
import pytest

from streamfit.engine.policies import baseline
from streamfit.store.watches import BaselineWatch


def watched(losses, per_batch, measured=(2.0, 0.0)):
    """Whether the alarm stands at the end, and the warnings on the way."""
    watch, warnings = None, []
    for start in range(0, len(losses), per_batch):
        steps = [(32 * loss, 32) for loss in losses[start : start + per_batch]]
        watch, warning = baseline.observe(watch, steps, measured, 50_000)
        watch = BaselineWatch.model_validate_json(watch.model_dump_json())
        warnings += filter(None, [warning])
    return watch.is_far_worse, warnings


@pytest.mark.parametrize(("per_batch", "count"), [(1, 3), (730, 3), (10**6, 1)])
def test_a_huge_loss_is_reported_at_doubling_intervals(per_batch, count):
    alarm, warnings = watched([1e13] * 5000, per_batch)

    assert (alarm, len(warnings)) == (True, count)
    assert "its loss is 1e+13, and the mean's is 2." in warnings[0]


@pytest.mark.parametrize("per_batch", [7, 10**6])
def test_neither_a_bad_start_nor_outliers_nor_a_merely_useless_model_raise_it(per_batch):
    losses = 2.5 + 1e6 * np.exp(-np.arange(5000) / 50)
    losses[::700] = 1e13

    assert watched(losses, per_batch) == (False, [])


def test_it_clears_when_the_model_recovers():
    assert not watched([1e13] * 2000 + [1.0] * 100, 50)[0]


@pytest.mark.parametrize(("loss", "alarm"), [(-39.0, False), (-30.0, True)])
def test_a_loss_below_zero_is_measured_from_its_floor(loss, alarm):
    assert watched([loss] * 1000, 100, measured=(-40.0, -41.0))[0] == alarm
