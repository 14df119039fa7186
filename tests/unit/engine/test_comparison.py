"""The rule by which a challenger wins."""

import numpy as np
import pytest

from streamfit.config.settings import PromotionSettings
from streamfit.engine.policies.comparison import Steps, has_won, observe

SIZE, DEFAULTS = 256, PromotionSettings()


def steps(losses, size=SIZE):
    return Steps([(each * size, size) for each in losses], size)


def first_win(champion, challenger, margin=DEFAULTS.margin, window=50_000, every=1):
    """The number of steps after which the rule, asked after each `every`, first says yes."""
    compared = None
    for start in range(0, len(champion), every):
        sides = (steps(each[start : start + every]) for each in (champion, challenger))
        compared = observe(compared, *sides, every * SIZE, window, 1 - DEFAULTS.confidence)
        if has_won(compared, margin):
            return start + every
    return None


def networks_losses(count, length):
    """The progressive losses of that many equal networks with other seeds, which learn from one stream."""
    random = np.random.default_rng(0)
    first, second = random.normal(0, 0.4, (count, 6, 16)), random.normal(0, 0.25, (count, 16, 1))
    losses = []
    for _ in range(length):
        x = random.normal(size=(SIZE, 6))
        y = (random.logistic(size=SIZE) < x[:, 0] * x[:, 1] + x[:, 2] - x[:, 3])[:, None]
        hidden = np.maximum(x @ first, 0)
        chance = 1 / (1 + np.exp(-hidden @ second))
        losses.append(-np.log(np.where(y, chance, 1 - chance)).mean(axis=(1, 2)))
        error = (chance - y) / SIZE
        first -= x.T @ (error @ second.transpose(0, 2, 1) * (hidden > 0))
        second -= hidden.transpose(0, 2, 1) @ error
    return np.array(losses).T


def test_an_equal_network_with_another_seed_is_promoted_in_at_most_5_percent_of_200_trials():
    losses = networks_losses(400, 120)

    assert sum(first_win(*pair, every=5) is not None for pair in losses.reshape(200, 2, -1)) <= 10


def test_the_bound_holds_with_no_margin_however_often_it_is_looked_at():
    noise = np.random.default_rng(1).standard_t(5, (200, 240)) / 20

    assert sum(first_win(np.ones(240), 1 + each, margin=0, window=6000, every=8) is not None for each in noise) <= 10


def test_a_lead_wins_only_if_it_is_above_the_margin():
    noise = np.random.default_rng(2).normal(0, 0.01, 1500)

    assert first_win(np.ones(1500), 0.98 + noise, every=10) < 150
    assert first_win(np.ones(1500), 0.998 + noise, every=10) is None


def test_a_long_time_of_being_worse_is_forgotten():
    challenger = np.concatenate([np.full(5000, 1.5), np.full(1000, 0.95)])

    assert 5000 < first_win(np.ones(6000), challenger, every=50) <= 5800


def test_models_with_other_batch_sizes_are_compared_on_the_same_rows_and_dropped_steps_on_none():
    small = Steps([(0, 0), *[(100 * loss, 100) for loss in (9, 9, 1, 2, 3, 4, 4)], (200, 50)], 100)

    judged = observe(None, Steps([(300, 300), (300, 300), (250, 250)], 300), small, 850, 50_000, 0.05).judged

    assert (judged.blocks, judged.rows, judged.mean) == (1, 300, pytest.approx(1))
