"""Stored waiting events must always open. The fixture is never made again."""

import shutil
from pathlib import Path

from streamfit.store.waiting import JoinState
from tests.fixtures import format_3
from tests.unit.join.support import Joining, clicks, events


def test_the_join_goes_on_from_a_format_3_commit(tmp_path):
    """It has had events 0 to 59 and the clicks of 0 to 55. It has learned those up to 53, and closed those up to 35."""
    shutil.copytree(Path(format_3.__file__).with_name("join"), tmp_path, dirs_exist_ok=True)
    join = Joining(tmp_path, window=20, wait=2, tolerance=1, default=0)
    join.state, join.batches = JoinState.model_validate_json((tmp_path / "state.json").read_text()), 2

    join.batch(events(60, 90), clicks(56, 86))

    assert join.closed == [(each, 1 - each % 2) for each in range(36, 66)]
    assert sorted(join.learned) == sorted(
        [(each, 0) for each in range(54, 84)] + [(id_, 1) for id_ in range(52, 82, 2)]
    )
