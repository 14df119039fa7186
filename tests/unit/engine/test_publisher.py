"""What is published around a replay and a promotion. The export itself is a stand-in."""

import json
from contextlib import contextmanager

import pytest

from streamfit.cluster.halt import Halt
from streamfit.config.keywords import settings_from_keywords
from streamfit.config.lineup import Lineup, ModelSpec
from streamfit.engine import publisher
from streamfit.engine.contest import Contest
from streamfit.engine.workers import Workers
from streamfit.observability.state import ServiceState
from streamfit.protocol.ranges import BackfillProgress, Position
from streamfit.serving.versions import CARD, Versions
from streamfit.store.changes import Replay
from streamfit.store.manifest import ModelRecord
from streamfit.store.watches import Comparison, Differences
from streamfit_connectors.filesystems.local import LocalFolder
from tests.unit.store.support import writer_of

MODEL = ModelRecord(fields={}, fingerprint={})


class Job:
    def __init__(self, folder):
        gate = {"publish": "unused", "publish_metric": "auc", "publish_limit": 0.6, "publish_tolerance": 0.01}
        settings = settings_from_keywords({"label": "y", "checkpoint": "unused", "promotion_automatic": True} | gate)
        self.lineup = Lineup({name: ModelSpec(name, None, settings) for name in ("model", "other")})
        self.writer, self.state = writer_of(LocalFolder(folder / "root")), ServiceState(None)
        self.versions = Versions(LocalFolder(folder / "served"))
        self.publisher = publisher.Publisher(self.versions, self.writer, self.lineup, self.state, Halt(), None)

    def commit(self, auc, **update):
        update = {"scores": {"auc": auc}, "recent_scores": {"auc": auc}, "model": MODEL, "replay": None} | update
        parts = {"model": str(self.writer.head.sequence).encode(), "training": b""}
        self.state.head = self.writer.commit(self.writer.head.model_copy(update=update), parts)

    def published(self):
        self.publisher.publish()
        return [card["gate"]["value"] for card in self.versions.cards()]


@pytest.fixture
def job(tmp_path, monkeypatch):
    @contextmanager
    def exported(model, parts, builder, settings, card, halt):
        (tmp_path / "model" / CARD).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "model" / CARD).write_text(json.dumps(card))
        yield tmp_path / "model"

    monkeypatch.setattr(publisher, "exported", exported)
    return Job(tmp_path)


def test_nothing_is_published_until_a_replay_ends_and_then_it_is_not_held_against_what_it_replaces(job):
    job.commit(0.9)
    assert job.published() == [0.9]

    job.commit(0.95, replay=Replay(first=0, until=5, rows_read=0), scores_since=2)
    assert (job.publisher.is_due(), job.published()) == (False, [0.9])
    job.commit(0.8)
    assert (job.publisher.is_due(), job.published()) == (True, [0.8, 0.9])
    job.commit(0.7)
    assert (job.publisher.is_due(), job.published()) == (False, [0.8, 0.9])


def test_nothing_is_published_during_a_backfill(job):
    job.commit(0.7, position=Position(backfill=BackfillProgress(files_left=1, bytes_left=1, bytes_done=1)))
    assert job.published() == []
    job.commit(0.8, position=Position(backfill=BackfillProgress(files_left=0, bytes_left=0, bytes_done=2)))
    assert job.published() == [0.8]


WON = Comparison(judged=Differences(blocks=99, rows=1e5, mean=-0.1, champion_loss=1, late_champion_loss=1), bound=0.01)


@pytest.mark.parametrize(("auc", "champion"), [(0.85, "model"), (0.9, "other")])
def test_a_challenger_that_has_won_is_promoted_only_if_it_passes_the_gate(job, auc, champion):
    job.commit(0.9)
    job.published()
    scores = {"scores": {"auc": auc}, "recent_scores": {"auc": auc}}
    account = job.state.head.with_account("other", model=MODEL, comparison=WON, **scores)
    contest = Contest(Workers(None, job.lineup, job.writer.store, Halt()), lambda each: job.publisher.vet(each, None))

    assert contest.judge(account, {"model": None})[0].name == champion


def test_a_winner_that_lacks_the_gates_metric_is_not_promoted_and_stops_nothing(job, caplog):
    job.commit(0.9)
    account = job.state.head.with_account("other", model=MODEL, comparison=WON, metric_names=("loss",))
    contest = Contest(Workers(None, job.lineup, job.writer.store, Halt()), lambda each: job.publisher.vet(each, None))

    assert contest.judge(account, {"model": None})[0].name == "model"
    assert "is not promoted: The publish `metric` is 'auc'" in caplog.text
