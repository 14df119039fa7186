"""Directory drops. One running service takes most of these cases, each with ids of its own."""

import gzip
import io
import itertools
import os
import time
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamfit
from streamfit.sources.files import batch as files
from tests import tally
from tests.integration.harness import await_rows, drop, id_csv, rejects, scrape, tallies
from tests.support import wait_until


@pytest.fixture(scope="module")
def live(spark, tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    drops = folder / "dr{op}s [1] 100%"
    drops.mkdir()
    build = partial(tally.gated, str(folder))
    settings = {"label": "y", "batch_size": 100, "metrics_port": 0, "xla": False, "staging_memory": "1KB"}
    with tally.on_nodes(), streamfit.Trainer(spark, build, checkpoint=folder / "check point", **settings) as trainer:
        trainer.attach(source={"path": drops}, trigger="50ms")
        yield Live(trainer, folder, drops)


class Live(SimpleNamespace):
    def __init__(self, trainer, folder, drops):
        super().__init__(trainer=trainer, folder=folder, drops=drops, counter=itertools.count(), read=0)
        self.checkpoint = folder / "check point"

    def ids(self, count):
        return list(itertools.islice(self.counter, count))

    def expect(self, more):
        self.read += more
        status = await_rows(self.trainer, self.read)
        assert status["rows"]["read"] == self.read
        return status

    def seen(self, ids):
        counts = tallies(self.checkpoint)
        return {counts[each] for each in ids}

    def rejects_of(self, name):
        return [each for each in rejects(self.checkpoint) if name in each["origin"]]

    def metrics(self):
        return scrape(self.trainer.metrics_url)


def test_a_remainder_is_trained_at_once_and_lag_returns_to_zero(live):
    steps = live.trainer.status()["steps"]
    drop(live.drops, "remainder.csv", id_csv(ids := live.ids(101)))

    assert live.expect(101)["steps"] == steps + 2
    assert live.seen(ids) == {1}
    wait_until(lambda: live.metrics()["streamfit_feed_lag_files"] == 0)
    metrics = live.metrics()
    assert metrics["streamfit_feed_lag_seconds"] == metrics["streamfit_feed_lag_bytes"] == 0
    assert metrics["streamfit_rows_total{trained}"] == live.trainer.status()["rows"]["trained"]
    assert metrics["streamfit_feed_timeout_seconds"] == 24 * 3600
    assert metrics["streamfit_workers_live"] == 1
    assert all(metrics[f"streamfit_phase_seconds_sum{{{phase}}}"] > 0 for phase in ("stage", "train", "commit"))
    assert {"streamfit_loss", "streamfit_seconds_since_last_data", "streamfit_seconds_since_last_commit"} <= set(
        metrics
    )


def test_lag_keeps_rising_and_scrapes_are_answered_while_training_is_stuck(live):
    (live.folder / "hold").touch()
    try:
        first = drop(live.drops, "stuck-1.csv", id_csv(live.ids(10)), modified=time.time() - 500)
        wait_until(lambda: list(live.folder.glob("waiting-*")))
        second = drop(live.drops, "stuck-2.csv", id_csv(live.ids(10)))
        wait_until(lambda: live.metrics()["streamfit_feed_lag_files"] == 2)
        before = live.metrics()
        assert before["streamfit_feed_lag_bytes"] == first.stat().st_size + second.stat().st_size
        assert 500 < before["streamfit_feed_lag_seconds"] < live.metrics()["streamfit_feed_lag_seconds"]
    finally:
        (live.folder / "hold").unlink()
    live.expect(20)


def test_no_files_date_hides_it_or_another(live):
    ids = live.ids(3)
    for name, id_, modified in zip("abc", ids, (time.time() + 1e9, 1, None), strict=True):
        drop(live.drops, f"dated-{name}.csv", id_csv([id_]), modified)
        live.expect(1)
    assert live.seen(ids) == {1}


def test_only_finished_files_are_trained(live):
    halves = {}
    for suffix in ("._COPYING_", ".tmp", ".part"):
        halves[suffix] = live.ids(4)
        (live.drops / f"slow{suffix[1:]}.csv{suffix}").write_text(id_csv(halves[suffix][:2]))
    for name in ("tmp", "p", "a.tmpl", "apart", "sub folder/ü #1 100%.csv"):
        drop(live.drops, name, id_csv(live.ids(1)))
    live.expect(5)
    assert live.seen(itertools.chain(*halves.values())) == {0}

    for suffix, ids in halves.items():
        unfinished = live.drops / f"slow{suffix[1:]}.csv{suffix}"
        unfinished.write_text(id_csv(ids))
        unfinished.rename(unfinished.with_suffix(""))
    live.expect(12)
    assert live.seen(itertools.chain(*halves.values())) == {1}


def test_a_file_that_grows_after_training_is_named_and_counted(live, caplog):
    file = drop(live.drops, "grows.csv", id_csv(live.ids(2)), modified=time.time() - 5)
    live.expect(2)
    with file.open("a") as text:
        text.write(f"{live.ids(1)[0]},0\n")

    wait_until(lambda: live.metrics().get("streamfit_ignored_files{changed}") == 1)
    assert "grows.csv has changed" in caplog.text


def test_unusable_files_are_rejected_by_name_and_the_service_goes_on(live):
    whole = gzip.compress(id_csv([0] * 5).encode())
    drop(live.drops, "odd-empty.csv", "")
    drop(live.drops, "odd-cut.csv.gz", whole[:12])
    drop(live.drops, "odd-picture.csv", b"\x89PNG\r\n\x1a\n" + bytes(range(256)))
    drop(live.drops, "zipped.csv.gz", gzip.compress(id_csv(ids := live.ids(6)).encode()))

    live.expect(3 + 6)

    assert live.seen(ids) == {1}
    causes = {each["origin"].rpartition("odd-")[2].split(",")[0]: each["cause"] for each in live.rejects_of("odd-")}
    assert causes == {"empty.csv": "empty", "cut.csv.gz": "unreadable_file", "picture.csv": "unreadable_file"}


def test_bad_records_are_set_aside_with_their_lines_across_splits(live, monkeypatch):
    monkeypatch.setattr(files, "SPLIT_BYTES", 2000)
    ids = live.ids(3000)
    lines = id_csv(ids).splitlines()
    for line, text in {10: "7,", 1500: "1.5,0", 2900: "3,NaN"}.items():
        lines.insert(line - 1, text)
    drop(live.drops, "mixed.csv", "\n".join(lines))

    live.expect(3003)

    assert live.seen(ids) == {1}
    found = {each["origin"].partition("mixed.csv, ")[2]: each["record"] for each in live.rejects_of("mixed.csv")}
    assert found == {"line 10": "7,", "line 1500": "1.5,0", "line 2900": "3,NaN"}
    assert live.metrics()["streamfit_rejects_total{bad_value}"] >= 2


def test_files_as_people_save_them_are_trained_like_clean_ones(live):
    dressings = [
        lambda a, b: f"\ufeffid,y\r\n{a},0\r\n{b},0\r\n".encode(),
        lambda a, b: f'Export of Monday\n\n Y ;Note;ID\n0,0;"x;y";{a}\n\n0,0;;{b}\n'.encode(),
        lambda a, b: f"id\ty\n{a}\t0\n{b}\t0".encode("utf-16"),
    ]
    ids = live.ids(2 * len(dressings))
    for number, dress in enumerate(dressings):
        drop(live.drops, f"saved-{number}.csv", dress(*ids[2 * number : 2 * number + 2]))
    live.expect(len(ids))
    assert live.seen(ids) == {1}


def test_a_first_batch_without_the_label_is_left_for_the_corrected_job(train_backlog, drops, checkpoint):
    drop(drops, "a.csv", id_csv(range(5)))
    gone = drop(drops, "b.csv", id_csv(range(5, 9)))
    with pytest.raises(streamfit.InputError, match="wanted target; found id, y"):
        train_backlog(label="target", source={"transform": lambda frame: frame})  # so that the batch is logged first
    assert not (checkpoint / "commits").exists()

    gone.unlink()
    drop(drops, "c.csv", id_csv(range(9, 12)), modified=5)
    status = train_backlog()

    assert tallies(checkpoint) == Counter([*range(5), *range(9, 12)])
    assert status["reject_causes"] == {"lost_file": 1}
    assert rejects(checkpoint)[0]["origin"] == f"file:{gone}"


def test_a_transform_makes_columns_and_rejects_keep_their_origin(train_backlog, drops, checkpoint):
    def parquet(numbers):
        file = io.BytesIO()
        pq.write_table(pa.table({"number": numbers, "note": ["x"] * len(numbers)}), file)
        return file.getvalue()

    def transform(frame):
        shuffled = frame.where("number is null or number != 3").repartition(3)
        return shuffled.withColumns({"id": frame.number * 2, "y": frame.note == "x"})

    drop(drops, "a.parquet", parquet([*range(40), None]), modified=1)
    drop(drops, "b.parquet", parquet(list(range(40, 50))), modified=2)
    drop(drops, "c.parquet", b"PAR1 cut off", modified=3)

    status = train_backlog(source={"format": "parquet", "transform": transform}, workers=2)

    assert tallies(checkpoint) == Counter(2 * each for each in range(50) if each != 3)
    assert status["rows"] == {"read": 51, "trained": 49, "rejected": 2, "skipped": 0, "waiting": 0}
    assert {each["origin"].rpartition(os.sep)[2] for each in rejects(checkpoint)} == {
        "a.parquet, record 41",
        "c.parquet",
    }


def test_a_large_backlog_is_committed_in_bounded_batches(make_trainer, drops, checkpoint):
    content = id_csv(list(range(50_000)))
    for number in range(40):
        drop(drops, f"{number}.csv", content, modified=1000 + number)
    trainer = make_trainer(batch_size=4096, staging_memory="256KB")
    trainer.attach(source={"path": drops})

    def lag_once_below(limit):
        lag = scrape(trainer.metrics_url).get("streamfit_feed_lag_files", limit)
        return [lag] if lag < limit else None

    (on_the_way,) = wait_until(lambda: lag_once_below(40), timeout=200)
    status = await_rows(trainer, 2_000_000, timeout=200)

    assert on_the_way in (30, 20, 10)
    assert status["batches"] == 4
    assert set(tallies(checkpoint).values()) == {40}


def test_the_feed_timeout_ends_a_quiet_run_with_everything_committed(make_trainer, drops, checkpoint):
    drop(drops, "a.csv", id_csv(range(10)))
    trainer = make_trainer(feed_timeout="1s")
    trainer.attach(source={"path": drops}, trigger="100ms")

    with pytest.raises(streamfit.FeedTimeout, match="feed_timeout"):
        trainer.await_termination(timeout=120)

    assert tallies(checkpoint) == Counter(range(10))
