"""Decides whether a model is good enough to be published."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from streamfit.config.settings import PublishSettings
from streamfit.config.validation import nearest
from streamfit.errors import ConfigError


def reading(settings: PublishSettings, scores: Mapping[str, float]) -> dict[str, Any]:
    """What a card records, for the next candidate to be held against."""
    assert settings.metric is not None
    if settings.metric not in scores:
        raise ConfigError(
            f"The publish `metric` is {settings.metric!r}, and the model has {', '.join(scores) or 'no finite score'}."
            + nearest(settings.metric, scores)
        )
    return {"metric": settings.metric, "holdout": settings.holdout, "value": scores[settings.metric]}


def objection(settings: PublishSettings, candidate: Mapping[str, Any], cards: Sequence[Mapping[str, Any]]) -> str:
    """Empty if it may pass. With only a `limit`, it need not match the published model."""
    sign, value = 1 if settings.higher_is_better else -1, candidate["value"]
    found = f"its {settings.metric} is {value:.4g}"
    if settings.limit is not None and sign * value < sign * settings.limit:
        return f"{found}, and the `limit` is {settings.limit:g}"
    if settings.limit is not None and settings.tolerance is None:
        return ""
    for card in cards:
        if (earlier := card.get("gate")) and all(earlier[key] == candidate[key] for key in ("metric", "holdout")):
            worse = sign * (earlier["value"] - value) > (settings.tolerance or 0)
            return f"{found}, and version {card['version']} had {earlier['value']:.4g}" if worse else ""
    return ""
