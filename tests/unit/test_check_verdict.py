"""What `check` makes of a sample's rejects."""

from collections import Counter

import pytest

from streamfit import InputError
from streamfit.cli.launching.findings import judge_rejects
from streamfit.config.job import load_job
from streamfit.engine.accounts import Outcome
from tests.integration.harness import Job


@pytest.fixture
def judge(tmp_path):
    def judged(rows, limit=None, **causes):
        settings = load_job(Job(tmp_path, model={"max_reject_fraction": limit}).file).settings.model
        examples = [{"cause": cause, "origin": f"line {n}", "reason": f"why {cause}"} for n, cause in enumerate(causes)]
        return judge_rejects(Outcome(rows, Counter(causes), examples, {}), settings)

    return judged


def test_some_rejects_are_a_warning_that_names_each_cause(judge):
    finding = judge(90, malformed=3, bad_value=7)

    assert finding.is_warning
    assert finding.text.splitlines()[1:] == [
        "7 bad_value, such as line 1: why bad_value",
        "3 malformed, such as line 0: why malformed",
    ]


@pytest.mark.parametrize(("rows", "limit", "rejected"), [(16, None, 84), (49, None, 51), (80, 0.1, 20), (0, 1, 5)])
def test_too_many_rejects_fail(judge, rows, limit, rejected):
    with pytest.raises(InputError, match=f"{rejected} bad_value"):
        judge(rows, limit, bad_value=rejected, tombstone=1000)


@pytest.mark.parametrize("limit", [0.85, 0.9, 1])
def test_a_job_that_allows_most_to_be_rejected_gets_a_warning(judge, limit):
    assert judge(16, limit, bad_value=84).is_warning


@pytest.mark.parametrize("rows", [0, 1])
def test_tombstones_do_not_count(judge, rows):
    assert not judge(rows, tombstone=99).is_warning
