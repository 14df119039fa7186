"""Exactly once, Keras's arithmetic, and an exact resume, through the whole service."""

from collections import Counter
from functools import partial

import numpy as np
import pytest

from streamfit import ConfigError
from tests import models
from tests.integration.harness import committed, drop, examples, id_csv, json_lines, store_at, tallies, weights


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_every_row_is_trained_once_whatever_the_sizes_of_the_batches(train_backlog, drops, checkpoint, workers):
    sizes = [1000, 7, 0, 1, 2, 0, 0, 0, 0, 33]
    start = 0
    for number, size in enumerate(sizes):
        drop(drops, f"{number}.csv", id_csv(range(start, start + size)), modified=1000 + number)
        start += size

    status = train_backlog(workers=workers, source={"max_files_per_batch": 3})

    assert tallies(checkpoint) == Counter(range(1043))
    assert status["rows"] == {"read": 1043, "trained": 1043, "rejected": 0, "skipped": 0, "waiting": 0}
    assert (status["batches"], status["steps"]) == (4, 32 + 1 + 0 + 2)


def test_weights_match_plain_keras_on_the_same_minibatches(train_backlog, drops, checkpoint):
    import keras

    files = [examples(count, seed) for seed, count in enumerate([70, 1, 30, 2])]
    for number, (x, y) in enumerate(files):
        drop(drops, f"{number}.json", json_lines(x, y), modified=1000 + number)

    status = train_backlog(models.network, {"format": "json", "max_files_per_batch": 3}, workers=2, seed=5, xla=True)

    keras.utils.set_random_seed(5)
    expected = models.network()
    losses = []
    for batch in (files[:3], files[3:]):
        x, y = (np.concatenate(each) for each in zip(*batch, strict=True))
        for start in range(0, len(x), 32):
            expected.reset_metrics()
            loss, _ = expected.train_on_batch(x[start : start + 32], y[start : start + 32])
            losses += [loss] * len(x[start : start + 32])
    for found, wanted in zip(weights(checkpoint), expected.get_weights(), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)
    assert status["overall_scores"]["loss"] == pytest.approx(np.mean(losses), rel=1e-4)
    assert status["scores"]["loss"] == pytest.approx(losses[-1], rel=1e-4)


def test_stopping_and_resuming_gives_the_bits_of_a_straight_run(train_backlog, drops, tmp_path):
    def train(name):
        return train_backlog(
            partial(models.network, dropout=0.3),
            {"format": "json", "max_files_per_batch": 1},
            checkpoint=tmp_path / name,
            deterministic=True,
            xla="auto",
        )

    def drop_files(numbers):
        for number in numbers:
            drop(drops, f"{number}.json", json_lines(*examples(150, number)), modified=1000 + number)

    drop_files(range(10))
    halfway = train("resumed")
    drop_files(range(10, 20))
    resumed, straight = train("resumed"), train("straight")

    assert resumed["batches"] == 20
    assert halfway["weights_sha256"] != resumed["weights_sha256"] == straight["weights_sha256"]
    parts = [
        [part.sha256 for part in store_at(tmp_path / name).latest().parts.values()] for name in ("resumed", "straight")
    ]
    assert parts[0] == parts[1]


def test_a_batch_that_spark_replays_is_skipped_and_the_worker_count_may_change(train_backlog, drops, checkpoint):
    drop(drops, "a.csv", id_csv(range(50)))
    train_backlog()
    # As after a death between the model's commit and Spark's.
    for name in ("0", ".0.crc"):
        (checkpoint / "spark" / "0" / "commits" / name).unlink(missing_ok=True)
    drop(drops, "b.csv", id_csv(range(50, 80)))

    status = train_backlog(workers=2)

    assert tallies(checkpoint) == Counter(range(80))
    assert status["batches"] == 2


@pytest.mark.long
def test_an_update_that_overflows_is_dropped_and_counted(train_backlog, drops, checkpoint):
    x, y = examples(96, 0)
    y[5] = 1e30  # the loss overflows
    drop(drops, "a.json", json_lines(x, y), modified=1000)
    x, y = examples(96, 1)
    x[40] = 1e20  # only Adam's second moment does
    drop(drops, "b.json", json_lines(x, y), modified=1001)

    def build():
        import keras

        model = keras.Sequential([keras.Input((3,), name="x"), keras.layers.Dense(1)])
        model.compile("adam", lambda y, p: keras.ops.abs(y - p) * 1e10)
        return model

    status = train_backlog(build, {"format": "json", "max_files_per_batch": 1}, workers=2, xla=True)

    assert status["rows"] == {"read": 192, "trained": 128, "rejected": 0, "skipped": 64, "waiting": 0}
    assert status["steps"] == 4
    assert all(np.isfinite(tensor).all() for tensor in committed(checkpoint)[1].values())


def test_a_builder_that_changed_a_shape_is_refused(train_backlog, drops, checkpoint):
    drop(drops, "a.json", json_lines(*examples(300, 0)))
    before = train_backlog(models.network, {"format": "json"}, xla="auto")
    assert store_at(checkpoint).head().model.xla in (True, False)

    with pytest.raises(ConfigError, match=r"kernel: was float32\[3, 8\], is now float32\[3, 9\]"):
        train_backlog(partial(models.network, width=9), {"format": "json"})

    assert store_at(checkpoint).head().status() == before
