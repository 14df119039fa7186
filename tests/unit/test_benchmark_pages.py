"""Benchmarks write their figures into the docs."""

import pytest

from benchmarks import pages


def test_a_result_replaces_its_own_figures_and_no_others(tmp_path):
    page, readme = tmp_path / "performance.md", tmp_path / "README.md"
    page.write_text("<!-- bench a -->old<!-- end -->\nProse\n<!-- bench b -->kept<!-- end -->")
    readme.write_text("| <!-- bench a -->old<!-- end --> |")

    pages.record("a", pages.Result([pages.table(["x", "y"], [[1, ""]])], r"fast \1"), "Here.", page, readme)

    table = "| x | y |\n|---|---|\n| 1 | |"
    assert page.read_text() == (
        f"<!-- bench a -->\n\n{table}\n\n*Here.*\n\n<!-- end -->\nProse\n<!-- bench b -->kept<!-- end -->"
    )
    assert readme.read_text() == r"| <!-- bench a -->fast \1<!-- end --> |"
    with pytest.raises(ValueError, match="c needs"):
        pages.record("c", pages.Result(["table"]), "Here.", page, readme)


def test_every_benchmark_has_a_place_in_the_docs():
    folder = pages.PERFORMANCE.parents[1] / "benchmarks"
    runnable = [file.stem for file in folder.glob("*.py") if "\ndef run(" in file.read_text()]

    assert sorted(pages.marked(pages.PERFORMANCE)) == sorted(runnable)
