"""The two jobs that are soaked. Each is fed `ROWS` rows a batch."""

import os
from collections import Counter
from contextlib import contextmanager

from streamfit.store.reader import Store
from tests.campaigns.chaos.servers import running
from tests.campaigns.chaos.streams import TwoTopics
from tests.integration.harness import Job, drop, examples, json_lines, store_at, tallies

ROWS = 20
_LARGE_TABLE = 300_000  # so that commits are deltas
_AS_IN_PRODUCTION = {"spark.driver.extraJavaOptions": None, "spark.ui.enabled": True, "spark.ui.port": 0}


def _model(batches):
    return {"options": {"size": max((batches + 2) * ROWS, _LARGE_TABLE)}}


class FromFiles:
    """In local mode, from a directory that is cleaned, with a commit to the local disk for each batch."""

    @classmethod
    @contextmanager
    def make(cls, folder, batches):
        source = {"format": "json", "max_files_per_batch": 1, "trigger": "10ms", "clean": "delete", "clean_after": 0}
        # Spark keeps ten minutes of old logs, which at this pace would be half of the run.
        spark = _AS_IN_PRODUCTION | {"spark.sql.streaming.fileSource.log.cleanupDelay": "5s"}
        sections = {"model": _model(batches), "source": source, "cluster": {"workers": 2}, "spark": spark}
        with Job(folder, "tests.models:tally_and_network", **sections) as job:
            yield cls(job)

    def __init__(self, job):
        self.job, self.store, self.fed = job, store_at(job.checkpoint), 0

    def feed(self, count):
        for number in range(self.fed, self.fed + count):
            text = json_lines(*examples(ROWS, number), ids=range(number * ROWS, (number + 1) * ROWS))
            drop(self.job.drops, f"{number}.json", text, modified=1000 + number)
        self.fed += count

    def processes(self, run):
        return run.family()

    def stored_files(self):
        return sum(len(names) for _, _, names in os.walk(self.job.checkpoint))

    def check(self):
        assert tallies(self.store) == Counter(range(self.fed * ROWS))
        assert not any(self.job.drops.iterdir())
        return "Each row was trained once, and each file was cleaned away."


class FromKafka:
    """On a standalone cluster, from topics of events and of late labels, with a challenger and commits to HDFS."""

    @classmethod
    @contextmanager
    def make(cls, folder, batches):
        with running(folder, on_hosts=False) as servers:
            stream, checkpoint = TwoTopics(servers.kafka, ROWS), servers.new_location()
            sections = {
                "model": _model(batches),
                "source": stream.settings,
                "labels": stream.labels | {"max_records_per_batch": 100_000},
                "challengers": {"twin": {}},
                "cluster": {"workers": 2},
                # The files peak once two chains of deltas are full, which must be early. The series of older
                # commits, each with its deltas, would still be filling up at the end.
                "checkpoint": {"path": checkpoint, "every": "1s", "keep_older": 0},
                "spark": servers.standalone.conf(2) | _AS_IN_PRODUCTION | {"spark.executor.extraJavaOptions": None},
            }
            with Job(servers.folder, "tests.models:tally_and_network", **sections) as job:
                yield cls(job, stream, Store(servers.open(checkpoint)), servers.standalone)

    def __init__(self, job, stream, store, standalone):
        self.job, self._stream, self.store, self._standalone = job, stream, store, standalone

    @property
    def fed(self):
        return self._stream.batches

    def feed(self, count):
        self._stream.add_batch(count)

    def processes(self, run):
        executors = self._standalone.executors()
        return [*executors, *(child for each in executors for child in each.children(True)), *self._standalone.nodes()]

    def stored_files(self):
        return len(self.store.root.walk())

    def check(self):
        closed = self._stream.closed
        for model in ("model", "twin"):
            assert tallies(self.store, model) == Counter(range(closed)), f"{model} has not learned each row once"
        events = self.store.head().status()["labels"]["y"]["events"]
        assert (events["labelled"], events["unlabelled"]) == ((closed + 1) // 2, closed // 2), events
        return "Both models trained each closed event once, and no label was lost."


JOBS = {"files": FromFiles, "kafka": FromKafka}
