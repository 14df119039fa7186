"""Writes results into the docs, between the markers `<!-- bench NAME -->` and `<!-- end -->`."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

PERFORMANCE = Path(__file__).parents[1] / "docs" / "performance.md"
README = Path(__file__).parents[1] / "README.md"
_BLOCK = re.compile(r"<!-- bench (\w+) -->(?:(?!<!--).)*<!-- end -->", re.DOTALL)


@dataclass(frozen=True)
class Result:
    """What a benchmark's `run(spark, folder, rounds)` returns."""

    tables: Sequence[str]
    headline: str = ""
    """For its cell in the README, if it has one."""


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, cells))} |".replace("|  ", "| ") for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def marked(page: Path) -> list[str]:
    """The benchmarks that have a place on this page, in its order."""
    return _BLOCK.findall(page.read_text(encoding="utf-8"))


def record(name: str, result: Result, conditions: str, performance: Path = PERFORMANCE, readme: Path = README) -> None:
    """Replaces one benchmark's figures, and leaves all others as they are."""
    texts = {performance: "\n\n".join(["", *result.tables, f"*{conditions}*", ""])}
    if result.headline or name in marked(readme):
        texts[readme] = result.headline
    for page, text in texts.items():
        if not text or marked(page).count(name) != 1:
            raise ValueError(f"{name} needs both a result and one pair of markers for {page.name}")
    for page, text in texts.items():
        page.write_text(_replaced(page.read_text(encoding="utf-8"), name, text), encoding="utf-8")


def _replaced(page: str, name: str, text: str) -> str:
    return _BLOCK.sub(lambda old: f"<!-- bench {name} -->{text}<!-- end -->" if old[1] == name else old[0], page)
