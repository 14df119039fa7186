"""The gate over a series of versions, of which only the last two stay on disk."""

import json

import pytest

from streamfit import ConfigError
from streamfit.config.settings import PublishSettings
from streamfit.serving import gate

HOUR, DAY = 3600, 86400


class Served:
    def __init__(self, **keys):
        self.settings = PublishSettings(path="out", **{"metric": "auc", "tolerance": 0.02} | keys)
        self.cards, self.now, self.rollbacks = [], 0, 0

    def offer(self, value, after=600):
        self.now += after
        reading = gate.reading(self.settings, {self.settings.metric: value})
        if gate.objection(self.settings, reading, self.cards, self.now):
            return False
        self._add({"gate": reading, gate.HISTORY: gate.history(self.settings, self.cards, self.now)})
        return True

    def roll_back(self, value):
        self.rollbacks += 1
        self._add({"gate": gate.reading(self.settings, {"auc": value})})

    def _add(self, card):
        version = self.cards[0]["version"] + 1 if self.cards else 1
        card |= {"version": version, "commit_time": self.now, "last_rollback": self.rollbacks}
        self.cards = [json.loads(json.dumps(card)), *self.cards[:1]]


@pytest.mark.parametrize(("metric", "step"), [("auc", -0.003), ("loss", 0.003)])
@pytest.mark.parametrize("every", [1, 600])
def test_small_steps_down_do_not_add_up(metric, step, every):
    served = Served(metric=metric)

    assert [served.offer(0.9 + step * number, every) for number in range(100)] == [True] * 7 + [False] * 93


def test_a_slow_decline_is_followed_at_the_tolerance_a_day_and_cards_stay_small():
    served = Served()

    assert all(served.offer(0.9 - 0.0001 * number) for number in range(1000))
    assert len(served.cards[0][gate.HISTORY]) <= 25


def test_a_lucky_reading_blocks_for_days_and_one_on_a_holdout_for_good():
    for holdout, expected in ((None, [False, False, True]), ("file", [False] * 3)):
        served = Served(holdout=holdout)
        served.offer(0.95)

        assert [served.offer(0.9, after=DAY + HOUR) for _ in range(3)] == expected


def test_after_a_rollback_the_restored_model_sets_the_standard():
    served = Served()
    served.offer(0.99)
    served.offer(0.98)

    served.roll_back(0.8)

    assert [served.offer(value) for value in (0.77, 0.79, 0.785, 0.775)] == [False, True, True, False]


def test_a_metric_that_is_not_finite_is_refused_and_one_that_is_misspelt_is_an_error():
    settings = PublishSettings(path="out", metric="auc")

    assert gate.objection(settings, gate.reading(settings, {"loss": 1}, ["auc", "loss"]), []) == "its auc is not finite"
    with pytest.raises(ConfigError, match="the model has loss, auc_1"):
        gate.reading(settings, {"loss": 1}, ["auc_1", "loss"])
