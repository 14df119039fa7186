"""Globs, the order of paths, and what `--exclude` is read as."""

from datetime import UTC, datetime

import pytest

from streamfit import ConfigError
from streamfit.protocol.ranges import InputFile, Position
from streamfit.sources.exclusions import as_under, excluded_files, parse_exclusion
from streamfit.sources.files.selection import matcher, path_order
from streamfit.store.changes import Change
from streamfit.store.manifest import Manifest

NAMES = ["a.csv", "day=1/a.csv", "day=1/h=2/b.json", "day=12/a[1].csv", "größe b.csv"]


@pytest.mark.parametrize(
    ("glob", "places"),
    [
        ("a.csv", [0, 1]),
        ("./a.csv", [0]),
        ("*.{json,tsv}", [2]),
        ("day=1", [1, 2]),
        ("day=1/", [1, 2]),
        ("day=1*/*.csv", [1, 3]),
        ("day=1/**/*.json", [2]),
        ("a[1].csv", [3]),
        ("größe b.csv", [4]),
        ("!a.csv", []),
    ],
)
def test_a_glob_fits_names_at_any_depth_unless_it_has_a_slash(glob, places):
    assert list(filter(matcher([glob]), NAMES)) == [NAMES[each] for each in places]


def test_paths_are_ordered_folder_by_folder_with_digits_as_numbers():
    ordered = ["10.csv", "a/z.csv", "a-b/1.csv", "m=2/d=9/x", "m=2/d=10/x", "m=10/d=1/x"]

    assert sorted(set(ordered), key=path_order) == ordered


def commit(sequence, batch, count=1, **fields):
    return Manifest(sequence=sequence, position=Position(batch=batch), batch_count=count, **fields)


REPLAY = Change(kind="replay", summary="", commit=31, batches=(50, 40))
COMMITS = [commit(10, 9), commit(20, 39, count=3), commit(35, 43, changes=(REPLAY,))]


@pytest.mark.parametrize(
    ("text", "batches"),
    [("3..5", (2, 5)), ("3-5", (2, 5)), ("11..20", (10, 40)), ("20", (37, 40)), ("33..35", (41, 44))],
)
def test_commits_are_placed_in_the_stream_even_if_they_are_no_longer_kept(text, batches):
    found = parse_exclusion(text, 50, COMMITS)

    assert (found.first, found.until) == batches


@pytest.mark.parametrize(
    ("text", "span"),
    [
        ("2026-01-31T08:00..2026-01-31T09:30:00Z", ((31, 8), (31, 9, 30))),
        ("2026-01-31 08:00:00+02:00..2026-01-31 08:00:00-01:00", ((31, 6), (31, 9))),
        ("2026-01-02..2026-01-03", ((2,), (4,))),
    ],
)
def test_a_span_of_time_is_in_utc_unless_it_says_and_includes_its_last_day(text, span):
    expected = tuple(1000 * datetime(2026, 1, *each, tzinfo=UTC).timestamp() for each in span)

    assert parse_exclusion(text, 50, COMMITS).times_ms == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("14..15", "no longer known"),
        ("20..33", "both sides of a replay"),
        ("2026-01", r"write \./2026-01"),
        ("2026-02-30..2026-03-01", "is no time"),
        ("2026-02-02..2026-01-01", "ends before it starts"),
        ("", "names nothing"),
    ],
)
def test_what_cannot_be_placed_is_refused(text, message):
    with pytest.raises(ConfigError, match=message):
        parse_exclusion(text, 50, COMMITS)


@pytest.mark.parametrize("text", ["file:{}/drops/a/*.csv", "{}/drops/a/*.csv", "drops/a/*.csv", "a/*.csv"])
def test_a_glob_may_be_written_as_a_reject_or_a_shell_shows_the_file(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    found = as_under(parse_exclusion(text.format(tmp_path), 50, COMMITS), [f"file:{tmp_path}/drops"])

    assert matcher([found.glob])("a/1.csv")


def test_a_glob_that_is_written_with_its_directory_fits_no_file_of_another():
    found = as_under(parse_exclusion("/data/history/*", 50, COMMITS), ["file:/data/drops", "file:/data/history"])
    files = (InputFile(name="a.csv", size=1, modified_ms=0),)

    left_out = [
        excluded_files(Position(source=f"file:/data/{each}", batch=1, files=files), [found])
        for each in ("drops", "history")
    ]

    assert left_out == [[], list(files)]
