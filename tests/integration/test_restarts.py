"""Starting again on a checkpoint that has been tampered with, and the operator's ways on."""

import shutil
from collections import Counter

import pytest

import streamfit
from streamfit.config.settings import CheckpointSettings
from streamfit.store import repairs
from streamfit.store.writer import Writer
from tests.integration.harness import await_rows, drop, id_csv, store_at, tallies

SETTINGS = CheckpointSettings(path="unused")


def test_half_a_checkpoint_is_refused_and_adopt_keeps_the_model(train_backlog, drops, checkpoint, tmp_path):
    drop(drops, "a.csv", id_csv(range(5)))
    drop(drops, "b.csv", id_csv(range(5, 10)))
    train_backlog(source={"max_files_per_batch": 1})

    (checkpoint / "commits").rename(tmp_path / "commits")
    with pytest.raises(streamfit.ConfigError, match=r"no commit that names them.*to train a new model"):
        train_backlog()
    (tmp_path / "commits").rename(checkpoint / "commits")

    (elsewhere := tmp_path / "elsewhere").mkdir()
    drop(elsewhere, "a.csv", id_csv(range(10, 15)))
    with pytest.raises(streamfit.ConfigError, match=r"the source is now .*elsewhere.*streamfit adopt"):
        train_backlog(source={"path": elsewhere})

    shutil.rmtree(checkpoint / "ranges")
    with pytest.raises(streamfit.ConfigError, match=r"range log .* is not whole.*streamfit adopt"):
        train_backlog()

    repairs.adopt(store_at(checkpoint), SETTINGS)
    status = train_backlog(source={"path": elsewhere})

    assert tallies(checkpoint) == Counter(range(15))
    assert status["rows"]["trained"] == 15


def test_damaged_tensors_are_refused_until_a_rollback_accepts_the_loss(train_backlog, drops, checkpoint):
    for number in range(3):
        drop(drops, f"{number}.csv", id_csv(range(10 * number, 10 * number + 10)), modified=1000 + number)
    train_backlog(source={"max_files_per_batch": 1})
    part = checkpoint / store_at(checkpoint).head().parts["model"].file
    part.write_bytes(part.read_bytes()[:-4])

    with pytest.raises(streamfit.ConfigError, match=r"cut short.*loses the 10 rows.*rollback JOB --to 2"):
        train_backlog()

    repairs.roll_back(store_at(checkpoint), SETTINGS, 2)
    drop(drops, "3.csv", id_csv(range(30, 40)))
    status = train_backlog()

    assert tallies(checkpoint) == Counter([*range(20), *range(30, 40)])
    assert status["rows"] == {"read": 40, "trained": 30, "rejected": 0, "skipped": 10, "waiting": 0}


@pytest.mark.parametrize("goes_through", [False, True], ids=["refused", "outcome-unknown"])
def test_a_commit_that_fails_is_applied_once(make_trainer, drops, checkpoint, monkeypatch, goes_through):
    commit, failures = Writer.commit, [OSError("No space left on device")] * (1 if goes_through else 2)

    def failing(self, manifest, *arguments):
        if not failures or manifest.batches != 2:
            return commit(self, manifest, *arguments)
        if goes_through:
            commit(self, manifest, *arguments)
        raise failures.pop()

    monkeypatch.setattr(Writer, "commit", failing)
    for number in range(3):
        drop(drops, f"{number}.csv", id_csv(range(10 * number, 10 * number + 10)), modified=1000 + number)
    trainer = make_trainer()
    trainer.attach(source={"path": drops, "max_files_per_batch": 1}, trigger="100ms")

    assert await_rows(trainer, 30)["batches"] == 3
    assert tallies(checkpoint) == Counter(range(30))
    assert not failures


@pytest.mark.long
def test_a_vocabulary_that_changed_is_refused_by_name(train_backlog, drops):
    def builder(words):
        def build():
            import keras

            word = keras.Input((), dtype="string", name="word")
            ids = keras.layers.StringLookup(vocabulary=words, name="words")(word)
            model = keras.Model(word, keras.layers.Embedding(3, 1)(ids))
            model.compile("sgd", "mse")
            return model

        return build

    drop(drops, "a.csv", "word,y\nred,1\nblue,0\n")
    train_backlog(builder(["red", "blue"]))

    with pytest.raises(streamfit.ConfigError, match="words"):
        train_backlog(builder(["blue", "red"]))
