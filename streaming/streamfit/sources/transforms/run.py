"""Takes one batch through the transform, and changes the plan until every record is passed on or rejected.

The first try is one Spark job, and is usually the only one. Another follows if the decoders met new fields or wider
types, if the transform raised on a record, or if it left some input unread.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Protocol

from streamfit.ingest.decoding import DecodeReport, DecodeRequest, Origin, Place
from streamfit.ingest.routing import BatchRouting
from streamfit.protocol.errors import ClusterError, ConfigError, InputError
from streamfit.sources.transforms import widening
from streamfit.sources.transforms.failures import is_evaluation_error, unlogged_errors
from streamfit.sources.transforms.reports import new_mailbox, take_reports
from streamfit.sources.transforms.search import RaisesOnAll, Search
from streamfit.sources.transforms.transform import Analysis, Output, Transform, warn_once
from streamfit.sources.transforms.usage import Usage, Use
from streamfit.sources.transforms.widening import Columns, replaced
from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.names import listing

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.sql import DataFrame

log = logging.getLogger("streamfit")
_MOST_WIDENED_APART = 3
_FEWEST_TO_STOP = 10
"""A batch whose records all raise stops a job that has trained only if it has this many."""


class Decodable(Protocol):
    """Input that can be decoded again and again."""

    def frames(self, request: DecodeRequest) -> list[DataFrame]:
        """Lazy frames that hold the input's good rows between them."""

    def partition_columns(self) -> list[Column]:
        """The columns that folders' names supply."""

    def unreported(self, reports: Mapping[Place, DecodeReport]) -> list[str]:
        """The names of the splits that should have reported and have not."""

    def name_record(self, origin: Origin, reports: Mapping[Place, DecodeReport]) -> str: ...


class TransformRun:
    """One batch's way through the transform. `columns` ends as the types to keep with the model."""

    def __init__(
        self,
        context: SparkContext,
        source: Decodable,
        transform: Transform,
        columns: Sequence[Column],
        declared: Sequence[str],
        trained: bool,
    ) -> None:
        """The `declared` columns keep their types. With `trained`, a model has learned from these types."""
        self.columns: Columns = tuple(columns)
        self.reports: dict[Place, DecodeReport] = {}
        self._context = context
        self._source = source
        self._transform = transform
        self._declared = set(declared)
        self._trained = trained
        self._begin(Output())

    @property
    def has_tiers(self) -> bool:
        """Whether some records go through the transform apart from the others of their split."""
        return bool(self._for_misfits)

    def _begin(self, output: Output) -> None:
        """Forgets all but the types, as what fails or is read depends on the output."""
        self._output = output
        self._for_misfits: Columns = ()
        self._misfits_fail = False
        self._excluded: dict[Origin, str] = {}
        self._reads_first = False
        self._error: Exception | None = None
        self._found: set[Column] = set()
        self._unread: list[str] = []

    def attempt(self, output: Output, routing: BatchRouting | None, job: Callable[[list[DataFrame]], None]) -> bool:
        """Runs `job` on the transformed frames. False means that its work is void: `revise`, and attempt again."""
        if output != self._output:
            self._begin(output)
        try:
            analyses = self._analyses()
        except ConfigError as error:
            self._error = error
            return False
        requests = self._requests(analyses, routing)
        try:
            with self._decoded(requests, cached=self._reads_first) as tiers, unlogged_errors():
                job(
                    [self._apply(analysis, raw) for analysis, raws in zip(analyses, tiers, strict=True) for raw in raws]
                )
        except Exception as error:
            if not is_evaluation_error(error):
                raise
            self._error = error
            return False
        if self._unread and not self._reads_first:
            self._reads_first = True  # as after `limit`, which leaves rejects uncounted
            return False
        self._require_all_read()
        return not self._follow_types(analyses[0])

    def revise(self, timeout: float) -> None:
        """Looks for the cause of a failed attempt, and raises unless a new plan deals with it."""
        error, self._error = self._error, None
        if isinstance(error, ConfigError):
            self._revise_columns(error)
        elif error:
            self._revise_records(error, timeout)

    def warn_if_starved(self) -> None:
        """For a batch that gave the model nothing. A filter on a field that was renamed would do that unnoticed."""
        reports, usage = [each for each in self.reports.values() if each.rows], self._analyse(self.columns).usage
        typed = (each.name for each in self.columns if each.dtype != "null" and usage[each.name])
        if reports and (absent := [name for name in typed if not any(name in each.filled for each in reports)]):
            warn_once(f"`transform` dropped a whole batch, in which these columns had no value: {listing(absent)}.")

    def _analyse(self, columns: Columns) -> Analysis:
        partitions = tuple(map(widening.untyped, self._source.partition_columns()))
        return self._transform.analyse(
            lambda each: self._source.frames(DecodeRequest(each))[0], columns, partitions, self._output
        )

    def _usage_with(self, others: Columns) -> Usage | None:
        try:
            return self._analyse(replaced(self.columns, others)).usage
        except ConfigError:
            return None

    def _analyses(self) -> list[Analysis]:
        """One for each tier of types, narrowest first. A record goes through the first tier that it fits."""
        first = self._analyse(self.columns)
        self.columns, wide = first.columns, self._for_misfits
        apart = [(each,) for each in wide] if 1 < len(wide) <= _MOST_WIDENED_APART else []
        tiers = [each for each in (*apart, wide) if each and self._usage_with(each)]
        return [first, *(self._analyse(replaced(self.columns, each)) for each in tiers)]

    def _requests(self, analyses: Sequence[Analysis], routing: BatchRouting | None) -> list[DecodeRequest]:
        """The widest tier rejects only what all reject, so it keeps the accounts."""
        requests: list[DecodeRequest] = []
        for analysis in analyses:
            columns = tuple(replace(each, lenient=not analysis.usage.get(each.name, True)) for each in analysis.columns)
            earlier = tuple(request.columns for request in requests)
            accounts = routing if len(requests) == len(analyses) - 1 else None
            requests.append(DecodeRequest(columns, earlier, dict(self._excluded), accounts, new_mailbox(self._context)))
        return requests

    def _apply(self, analysis: Analysis, raw: DataFrame) -> DataFrame:
        return self._transform.apply(raw, analysis, self._output)

    @contextmanager
    def _decoded(self, requests: Sequence[DecodeRequest], cached: bool) -> Iterator[list[list[DataFrame]]]:
        """Each request's frames. The reports are taken once they are cached, or else when the block ends."""
        with ExitStack() as stack:
            tiers = [self._source.frames(request) for request in requests]
            for frame in (frame for frames in tiers for frame in frames if cached):
                stack.callback(frame.persist().unpersist)
                frame.count()
            if cached:
                self._take_reports(requests)
            else:
                stack.callback(self._take_reports, requests)
            yield tiers

    def _take_reports(self, requests: Sequence[DecodeRequest]) -> None:
        reports = [take_reports(request.mailbox) for request in requests if request.mailbox]
        self.reports = reports[-1]
        self._unread = [name for each in reports for name in self._source.unreported(each)]
        names = {column.name for column in self.columns}
        self._found = {column for report in reports[0].values() for column in report.found}
        self._found |= {widening.untyped(each) for each in self._source.partition_columns() if each.name in names}

    def _require_all_read(self) -> None:
        if self._unread:
            raise ClusterError(f"Spark did not read {self._unread[0]}.")

    def _follow_types(self, analysis: Analysis) -> bool:
        """Takes up what the decoders found, and says whether the plan has changed."""
        if self._add_fields():
            return True
        wider = self._wider(analysis)
        if self._output.wanted is None:  # whether a column is a number shows only once the model is known
            wider = widening.Widening(tuple(each for each in wider.lasting if each.dtype != "string"))
        if wider.lasting:
            self._widen(wider.lasting)
            return True
        if self._misfits_fail or wider.for_misfits == self._for_misfits:
            return False
        self._for_misfits = wider.for_misfits
        for column in wider.for_misfits:
            warn_once(
                f"Column {column.name} holds values of a wider type, which might change what `transform` makes of the "
                "others. Those records are transformed apart, which is slower. `types` sets one type for all."
            )
        return True

    def _wider(self, analysis: Analysis) -> widening.Widening:
        inferred = tuple(each for each in self.columns if each.name not in self._declared)
        return widening.widen(inferred, self._found, analysis.usage, self._usage_with)

    def _widen(self, columns: Columns) -> None:
        if self._trained:
            log.info("These columns have widened: %s.", listing([f"{each.name} to {each.dtype}" for each in columns]))
        self.columns, self._for_misfits, self._excluded = replaced(self.columns, columns), (), {}

    def _add_fields(self) -> bool:
        """A new field that the transform cannot take is left out. A first value that it cannot take is text."""
        grown = widening.with_new_fields(self.columns, self._found)
        if grown == self.columns:
            return False
        # `dropna()` would drop every record that lacks the new field, and nothing else asks for it.
        known, usage = {each.name for each in self.columns}, self._usage_with(grown) or {}
        grown = tuple(each for each in grown if each.name in known or usage.get(each.name) != {Use.DROPNA})
        untyped = {each.name for each in self.columns if each.dtype == "null"}
        typed = [each for each in grown if each.name in untyped and each.dtype != "null"]
        as_text = replaced(self.columns, (replace(each, dtype="string") for each in typed))
        for columns in (grown, replaced(self.columns, typed), as_text):
            if columns == self.columns:
                return False
            with suppress(ConfigError):
                self.columns = self._analyse(columns).columns
                return True
        return False

    def _revise_columns(self, error: ConfigError) -> None:
        """The transform could not be planned. It may need a field or a type that only this batch shows."""
        with self._decoded([DecodeRequest(self.columns, mailbox=new_mailbox(self._context))], cached=True):
            pass
        if not (self._add_fields() or self._start_wide()):
            raise error

    def _start_wide(self) -> bool:
        """For a transform that cannot use the types of the first sample: nothing has been learned from them yet."""
        inferred = tuple(each for each in self.columns if each.name not in self._declared)
        unknown = {each.name: frozenset({Use.OTHER}) for each in inferred}
        wider = () if self._trained else widening.widen(inferred, self._found, unknown, self._usage_with).for_misfits
        if wider:
            self._widen(wider)
        return bool(wider)

    def _revise_records(self, error: Exception, timeout: float) -> None:
        analyses = self._analyses()
        known = len(self._excluded)
        with self._decoded(self._requests(analyses, None), cached=True) as tiers:
            self._require_all_read()
            if self._follow_types(analyses[0]):
                return
            for analysis, raw in ((each, raw) for each, raws in zip(analyses, tiers, strict=True) for raw in raws):
                try:
                    search = Search(raw, analysis.columns, partial(self._apply, analysis), timeout)
                    self._excluded |= search.failing_records()
                except RaisesOnAll as failure:
                    if analysis is not analyses[0]:
                        self._for_misfits, self._misfits_fail = (), True
                        return
                    if self._start_wide():
                        return
                    self._excluded |= self._few(failure.reasons)
        if len(self._excluded) == known:
            raise error  # it was not the transform's

    def _few(self, reasons: dict[Origin, str]) -> dict[Origin, str]:
        """A quiet stream's batch may hold nothing but a bad record or two."""
        if self._trained and len(reasons) < _FEWEST_TO_STOP:
            return reasons
        origin, reason = min(reasons.items())
        record = self._source.name_record(origin, self.reports)
        raise InputError(
            f"`transform` raises on every record that was tried, as on {record}: "
            f"{reason}\nThe batch was not committed, so the corrected job will read it."
        )
