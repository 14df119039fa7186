"""Decides whether a model is good enough to be published."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from streamfit.config.settings import PublishSettings
from streamfit.config.validation import nearest
from streamfit.protocol.errors import ConfigError

HISTORY = "gate_history"
"""A card's key for the best readings before it, which so outlive the versions that `keep` deletes."""
_SHORTEST_SPAN = 86400.0
_TRIES_PER_SPAN = 10
_MARKS_PER_SPAN = 24
Cards = Sequence[Mapping[str, Any]]


class Mark(NamedTuple):
    """A published version's reading."""

    version: int
    time: float
    value: float


def reading(settings: PublishSettings, scores: Mapping[str, float], names: Collection[str] = ()) -> dict[str, Any]:
    """The gate's metric as a card records it. Its value is None if the model's `names` has it, but not `scores`."""
    assert settings.metric is not None
    known = list(dict.fromkeys((*scores, *names)))
    if settings.metric not in known:
        raise ConfigError(
            f"The publish `metric` is {settings.metric!r}, and the model has {', '.join(known) or 'no finite score'}."
            + nearest(settings.metric, known)
        )
    return {"metric": settings.metric, "holdout": settings.holdout, "value": scores.get(settings.metric)}


def objection(settings: PublishSettings, candidate: Mapping[str, Any], cards: Cards, now: float | None = None) -> str:
    """Why a reading may not be published, or "" if it may. `cards` are newest first."""
    sign, value = _sign(settings), candidate["value"]
    if value is None:
        return f"its {settings.metric} is not finite"
    found = f"its {settings.metric} is {value:.4g}"
    if settings.limit is not None and sign * value < sign * settings.limit:
        return f"{found}, and the `limit` is {settings.limit:g}"
    if settings.limit is not None and settings.tolerance is None:
        return ""
    now = time.time() if now is None else now
    if not (marks := _marks(settings, cards, now)):
        return ""
    best = max(marks, key=lambda mark: sign * mark.value)
    # A progressive score moves with the data, so an old one counts for less, or a lucky spell would block for ever.
    spans = 1 if settings.holdout else max((now - best.time) // _span(settings), 1)
    worse = sign * (best.value - value) > spans * (settings.tolerance or 0)
    return f"{found}, and version {best.version} had {best.value:.4g}" if worse else ""


def history(settings: PublishSettings, cards: Cards, now: float) -> list[Mark]:
    """The readings for the next card to carry: the best of each part of the span."""
    part = _span(settings) / _MARKS_PER_SPAN
    recent = [mark for mark in _marks(settings, cards, now) if now - mark.time < _span(settings)]
    rising = sorted(recent, key=lambda mark: (_sign(settings) * mark.value, mark.version))
    return sorted({mark.time // part: mark for mark in rising}.values())


def _marks(settings: PublishSettings, cards: Cards, now: float) -> list[Mark]:
    """The last comparable version's reading, and the others of the span since the last rollback."""
    comparable = [
        card
        for card in cards
        if (gate := card.get("gate")) and (gate["metric"], gate["holdout"]) == (settings.metric, settings.holdout)
    ]
    if not comparable:
        return []

    def mark_of(card: Mapping[str, Any]) -> Mark:
        return Mark(card["version"], card.get("commit_time", now), card["gate"]["value"])

    rollback = next((card["last_rollback"] for card in cards if "last_rollback" in card), 0)
    others = [
        mark
        for card in comparable
        if card.get("last_rollback", 0) == rollback
        for mark in (mark_of(card), *(Mark(*each) for each in card.get(HISTORY, ())))
    ]
    return [mark_of(comparable[0]), *(mark for mark in others if now - mark.time < _span(settings))]


def _span(settings: PublishSettings) -> float:
    return max(_SHORTEST_SPAN, _TRIES_PER_SPAN * settings.every)


def _sign(settings: PublishSettings) -> int:
    return 1 if settings.higher_is_better else -1
