"""Makes Prometheus's metric families from values, or from tables of them by their labels. None is left out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric


def gauge(name: str, meaning: str, values: Any, *labels: str) -> Metric:
    return _filled(GaugeMetricFamily(f"streamfit_{name}", meaning, labels=labels), values)


def counter(name: str, meaning: str, values: Any, *labels: str) -> Metric:
    return _filled(CounterMetricFamily(f"streamfit_{name}", meaning, labels=labels), values)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, values: Any) -> Metric:
    for key, value in values.items() if isinstance(values, Mapping) else [((), values)]:
        if value is not None:
            family.add_metric(list(map(str, key)) if isinstance(key, tuple) else [key], float(value))
    return family
