from collections import Counter
from functools import partial

import pytest

import streamfit
from streamfit.config.settings import CheckpointSettings
from streamfit.store import deltas, repairs
from tests import models
from tests.integration.harness import drop, id_csv, store_at, tallies


def test_a_large_table_is_committed_in_deltas_that_restore_roll_back_and_keep_two_bases(
    train_backlog, drops, checkpoint, monkeypatch
):
    def train(numbers, workers):
        for number in numbers:
            drop(drops, f"{number}.csv", id_csv([0, 1000 * number]), modified=1000 + number)
        return train_backlog(partial(models.tally, 300_000), {"max_files_per_batch": 1}, keep=2, workers=workers)

    monkeypatch.setattr(deltas, "MOST_DELTAS", 4)
    store = store_at(checkpoint)

    assert train(range(1, 10), workers=1)["format_version"] == 3
    assert [(each.sequence, len(each.parts) // 2 - 1) for each in store.history()] == [(5, 4), (8, 2), (9, 3)]

    damaged = checkpoint / store.head().parts["model-0001"].file
    damaged.write_bytes(damaged.read_bytes()[:-1])
    with pytest.raises(streamfit.ConfigError, match=r"cut short.*--to 5"):
        train([], workers=1)
    repairs.roll_back(store, CheckpointSettings(path="unused"), 5)
    train([10, 11], workers=2)

    assert tallies(checkpoint) == Counter({0: 7} | {1000 * number: 1 for number in (1, 2, 3, 4, 5, 10, 11)})
