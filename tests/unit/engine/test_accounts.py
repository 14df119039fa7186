from collections import Counter

import pytest

from streamfit import InputError, ModelError
from streamfit.engine.accounts import Outcome, TrainedBatch, combined, fail_if_all_rejected, successor
from streamfit.protocol.ranges import InputFile, Position
from streamfit.protocol.training import TrainingReport
from streamfit.sources.batch import Batch
from streamfit.store.manifest import NOTHING, Part, Rows


def after(head, steps=0, dropped=0, rejected=0):
    report = TrainingReport(trained=10 * steps, skipped=10 * dropped, steps=steps, dropped_steps=dropped)
    outcome = Outcome(10 * (steps + dropped), Counter(malformed=rejected), [], report)
    return successor(head, Batch(Position(batch=head.batches)), outcome, 0.5)


def test_every_row_is_in_the_account():
    head = after(after(NOTHING, steps=3, rejected=2), steps=1, dropped=1, rejected=1)

    assert head.status()["rows"] == {"read": 53, "trained": 40, "rejected": 3, "skipped": 10, "waiting": 0}
    assert (head.batches, head.steps, head.causes) == (2, 4, {"malformed": 3})


def test_rows_that_the_nodes_do_not_account_for_are_never_committed():
    with pytest.raises(RuntimeError, match="11 rows were sent"):
        successor(NOTHING, Batch(Position()), Outcome(11, Counter(), [], TrainingReport(trained=10)), 0.5)


def test_one_bad_step_does_not_stop_a_new_job_and_a_run_of_them_stops_an_old_one():
    assert after(NOTHING, dropped=1).rows.skipped == 10

    with pytest.raises(ModelError, match="max_skipped_fraction"):
        after(after(NOTHING, steps=1_000_000).model_copy(update={"recent_skips": (0, 1443)}), dropped=2000)


@pytest.mark.parametrize(
    ("cause", "count", "refused"),
    [("missing_column", 1, True), ("bad_value", 10, True), ("bad_value", 1, False), ("empty", 50, False)],
)
def test_a_first_batch_with_no_usable_row_is_refused_if_it_points_at_the_job(cause, count, refused):
    outcome = Outcome(
        0, Counter({cause: count}), [{"origin": "a.csv", "cause": cause, "reason": "why"}], TrainingReport()
    )
    try:
        fail_if_all_rejected(outcome)
        message = None
    except InputError as error:
        message = str(error)

    assert bool(message and "a.csv: why" in message) == refused


def trained(head, name, rejects=()):
    manifest = after(head, steps=1, rejected=len(rejects))
    span = {"start": head.batches, "end": head.batches + 1, "files": (InputFile(name=name, size=1, modified_ms=0),)}
    position = manifest.position.model_copy(update=span)
    return TrainedBatch(manifest.model_copy(update={"position": position}), True, rejects)


def test_one_commit_of_several_batches_spans_their_input_and_keeps_the_heads_parts():
    first = trained(earlier := after(NOTHING, steps=5), "a", [{"cause": "malformed"}])
    second = trained(first.manifest, "b", [{"cause": "empty"}])
    # The commit before them ended while they trained, so only the head knows its parts.
    head = earlier.model_copy(update={"parts": {"model": Part(file="parts/1", size=1, sha256="")}})

    manifest, rejects = combined(head, [first, second])

    position = manifest.position
    assert (position.batch, position.start, position.end) == (2, 1, 3)
    assert [file.name for file in position.files] == ["a", "b"]
    assert (manifest.batch_rows, manifest.rows) == (Rows(trained=20, rejected=2), Rows(trained=70, rejected=2))
    assert (manifest.batches, manifest.parts) == (3, head.parts)
    assert rejects == [{"cause": "malformed"}, {"cause": "empty"}]


def test_past_the_limit_of_a_commits_sample_a_batch_keeps_the_first_reject_of_each_cause():
    first = trained(NOTHING, "a", [{"cause": "malformed", "row": 0}] * 10_000)
    later = [{"cause": cause, "row": row} for row, cause in enumerate(["empty", "malformed", "empty"])]

    _, rejects = combined(NOTHING, [first, trained(first.manifest, "b", later)])

    assert sorted(each["row"] for each in rejects[10_000:]) == [0, 1]
