"""Fits a model to the source's columns: a new one from nothing, and an edited one from its predecessor."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from typing import Protocol

from streamfit.config.settings import Settings
from streamfit.engine.held_model import HeldModel, Parts
from streamfit.engine.workers import Workers
from streamfit.features.choosing import Chooser
from streamfit.features.kinds import table_of_kinds
from streamfit.features.labels import describe, leaks
from streamfit.features.profile import Profiles
from streamfit.protocol.errors import ConfigError, InputError, ModelError
from streamfit.protocol.features import Features
from streamfit.protocol.migration import MigrationPlan
from streamfit.protocol.schema import Fields, from_fields, to_fields
from streamfit.sources.batch import NOTHING_COMMITTED, require_labels
from streamfit.store.manifest import ModelRecord
from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.names import Names, find_column

log = logging.getLogger("streamfit")


class Sample(Protocol):
    """Some of the source's records. Each call may run a Spark job."""

    def fields(self, extended: bool) -> list[Column]:
        """As `Batch.fields`."""

    def profiles(self, fields: Sequence[Column]) -> Profiles: ...


def fit_new(workers: Workers, held: HeldModel, sample: Sample) -> bool:
    """Gives a model its first state. Returns False while no record has shown what the source holds."""
    if not (fields := sample.fields(extended=False)):
        return False
    try:
        _fit_new(workers, held, sample, fields)
    except (InputError, ModelError):
        if (extended := sample.fields(extended=True)) == fields:
            raise
        _fit_new(workers, held, sample, extended)
    return True


def initialize(workers: Workers, held: HeldModel, fields: Fields, features: Features | None = None) -> None:
    """Binds a model that has never trained, unless it is bound so already."""
    wanted = (fields, None if features is None else features.to_json())
    if held.record is None or (held.record.fields, held.record.features) != wanted:
        held.bind(fields, features)
        if held.spec.settings.model.warm_start and (plan := held.warm_start(workers.read_warm_start(held.spec))):
            log.warning("%s", "\n".join(["The `warm_start` file fits only in part:", *plan.lines()]))
        held.share()


def fit_again(held: HeldModel, saved: ModelRecord, origin: Parts | HeldModel, sample: Sample) -> MigrationPlan:
    """Binds the edited model, and gives the chief's copy what matches of the earlier one's state."""
    failures: list[Exception] = []
    for fields in _offers(saved, sample, is_picky=held.takes_features):
        try:
            _require_labels(held, fields, sample)
            previous = Features(**saved.features) if saved.features else None
            features = _features(held.spec.settings, fields, sample, previous) if held.takes_features else None
            held.bind(to_fields(fields), features)
            if (lacking := _lacking(held, fields)) and sample.fields(extended=False):
                raise InputError(f"The source's newest records have {lacking}.")
        except (ConfigError, InputError, ModelError) as error:
            failures.append(error)
            continue
        # A new column passes for an old one's new name, but not while the source has both.
        if to_fields(fields) != saved.fields and saved.fields.keys() <= to_fields(sample.fields(extended=True)).keys():
            saved = saved.model_copy(update={"fields": to_fields(fields)})
        return held.migrate(saved, origin)
    raise failures[:2][-1]


def _offers(saved: ModelRecord, sample: Sample, is_picky: bool) -> Iterator[list[Column]]:
    """The columns to try. A model that takes all there are must not get new ones unless it has room for them."""
    known, tried = from_fields(saved.fields), [] if is_picky else [saved.fields]
    if not is_picky:
        yield known
    for keeps_known, extended in ((True, False), (True, True), (False, False)):
        found = sample.fields(extended or is_picky)
        offer = (
            [*known, *(each for each in found if not find_column(each.name, saved.fields))] if keeps_known else found
        )
        if offer and to_fields(offer) not in tried:
            tried.append(to_fields(offer))
            yield offer


def _fit_new(workers: Workers, held: HeldModel, sample: Sample, fields: list[Column]) -> None:
    _require_labels(held, fields, sample)
    features = _features(held.spec.settings, fields, sample, None) if held.takes_features else None
    initialize(workers, held, to_fields(fields), features)
    if lacking := _lacking(held, fields):
        raise InputError(f"The source has {lacking}. {NOTHING_COMMITTED}")


def _require_labels(held: HeldModel, fields: list[Column], sample: Sample) -> None:
    """Labels come first, or a misspelt one would pass for a feature."""
    try:
        require_labels(fields, held.spec.settings.model.labels)
    except InputError:
        if sample.fields(extended=False):
            raise


def _lacking(held: HeldModel, fields: list[Column]) -> str | None:
    return Names(field.name for field in fields).lacking(held.columns)


def _features(settings: Settings, fields: list[Column], sample: Sample, previous: Features | None) -> Features:
    chooser = Chooser(settings, fields, previous)
    profiles = sample.profiles(fields) if chooser.needs_records else Profiles([])
    features = chooser.choose(profiles)
    if chooser.needs_records:
        tasks = [f"{each.column!r} {describe(each)}" for each in features.labels.values()]
        lines = table_of_kinds({name: (features.get(name), why) for name, why in chooser.reasons.items()})
        log.info("%s", "\n".join([f"The model predicts {' and '.join(tasks) or 'no single column'}.", *lines]))
    for warning in leaks(features, profiles):
        log.warning("%s", warning)
    return features
