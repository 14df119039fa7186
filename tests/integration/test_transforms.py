"""Transforms on real Spark. Most tests take the rows that would go to the nodes, and start none."""

import json
import logging
import math
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.errors import PythonException
from pyspark.ml.feature import StringIndexerModel
from pyspark.sql import functions as F

import streamfit
from streamfit.ingest.decoding import raw_name
from streamfit.protocol.ranges import Position
from streamfit.protocol.schema import to_fields
from streamfit.serving.predict.files import InputFiles
from streamfit.sources.decoding import Decoding
from streamfit.sources.files.batch import FileBatch
from streamfit.sources.transforms.search import Search
from streamfit.sources.transforms.transform import Output
from streamfit.store.manifest import NOTHING
from streamfit_connectors.filesystems.local import LocalFolder
from streamfit_connectors.records.conform import conform_objects
from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.formats import FormatOptions, make_format
from tests.integration.harness import drop, rejects, tallies

X, WORD = Column("x", "float32"), Column("word", "string")


class Stream:
    """Takes batch after batch through a transform, and keeps its types between them as a commit would."""

    def __init__(self, spark, folder, transform, wanted, form="csv", typed=()):
        self._spark, self._folder, self._wanted, self._form = spark, folder, tuple(wanted), form
        self._decoding = Decoding(make_format(FormatOptions(format=form)), transform, typed)
        self.types = None
        self._batches = 0

    def send(self, content, timeout=120):
        """The model's rows, in input order. `content` is CSV, or records for the other formats."""
        name = f"{self._batches}.{self._form}"
        if self._form == "parquet":
            pq.write_table(pa.Table.from_pylist(content), self._folder / name)
        else:
            drop(self._folder, name, content if self._form == "csv" else "\n".join(map(json.dumps, content)))
        head = NOTHING.model_copy(update={"decoded_fields": self.types})
        batch = FileBatch(Position(), self._decoding, head, self._spark, LocalFolder(self._folder), [name], math.inf)
        batch.is_trained = self._batches > 0
        run, rows = batch.transform_run(), []

        def collect(frames):
            rows[:] = [row.asDict(recursive=True) for frame in frames for row in frame.collect()]

        self.attempts = 1
        while not run.attempt(Output(self._wanted), None, collect):
            run.revise(timeout)
            self.attempts += 1
        if not rows:
            run.warn_if_starved()
        self.types, self._batches = to_fields(run.columns), self._batches + 1
        self.rejects = [each for report in run.reports.values() for each in report.split.sample]
        checked = conform_objects(sorted(rows, key=lambda row: row["_origin"]["position"]), self._wanted)
        self.refused = len(rows) - checked.rows.num_rows
        return [tuple(row.values()) if len(row) > 1 else row.popitem()[1] for row in checked.rows.to_pylist()]

    @property
    def rejected(self):
        return [(each.position, each.cause) for each in self.rejects]


@pytest.fixture
def stream(spark, drops):
    return lambda *arguments, **options: Stream(spark, drops, *arguments, **options)


def test_a_column_that_nothing_reads_rejects_nothing_and_costs_no_second_job(stream):
    feed = stream(lambda frame: frame.withColumn("x", frame.amount / 10), [X], form="json")
    junk = [1, 2, 3, 4, "AB-1000", 1.5, [1, [2]], {"a": 1}, "\udcff"]
    feed.send([{"amount": 0, "voucher": 1, "more": {"a": 1}}])

    rows = feed.send([{"amount": 10 * number, "voucher": each} for number, each in enumerate(junk[:7])])
    assert (rows, feed.rejects, feed.attempts) == (list(range(7)), [], 1)
    assert feed.send([{"amount": 10, "voucher": each} for each in junk[7:]]) == [1, 1]


@pytest.mark.parametrize("form", ["json", "parquet"])
def test_types_widen_and_late_fields_reach_the_transform(stream, form):
    def prepare(frame):
        bonus = frame.bonus if "bonus" in frame.columns else F.lit(0)
        return frame.withColumns({"x": frame.amount * 2 + F.coalesce(frame.tip, F.lit(0)) + bonus, "word": frame.code})

    feed = stream(prepare, [X, WORD], form=form)

    assert feed.send([{"amount": 1, "code": 7, "tip": None}]) == [(2, "7")]
    assert feed.send([{"amount": 1.25, "code": "AB", "tip": 0.25, "bonus": 100}]) == [(102.75, "AB")]
    assert feed.types == {"amount": "float64", "code": "string", "tip": "float64", "bonus": "int64"}
    assert (feed.send([{"amount": 3, "code": 8, "tip": 1, "bonus": 0}]), feed.attempts) == ([(7, "8")], 1)


def test_a_csv_column_keeps_its_digits_once_it_has_codes_and_text_in_a_number_is_one_bad_record(stream):
    feed = stream(lambda frame: frame.withColumns({"x": frame.amount + frame.month, "word": frame.post}), [X, WORD])
    feed.send("amount,month,post\n1,12,10115\n")

    rows = feed.send("post,amount,month,note\n01067,2,01,a\n10115,oops,01,b\n10117,0.5,02,c\n")

    assert rows == [(3, "01067"), (2.5, "10117")]
    assert feed.rejected == [(2, "bad_value")]
    assert feed.types == {"amount": "float64", "month": "int64", "post": "string", "note": "string"}


def test_a_hashed_id_keeps_its_hash_when_others_need_a_wider_type(stream, caplog):
    feed = stream(lambda frame: frame.withColumns({"word": F.hash("id"), "x": F.hash("shop") % 99}), [WORD, X])
    before = feed.send("id,shop\n1,5\n2,5\n")

    after = feed.send("id,shop\n1,5\nAB,5\n2,0.5\nAB,0.5\n2,5\n")

    assert [after[0], after[4]] == before
    assert after[1:4] == [(after[3][0], before[0][1]), (before[1][0], after[3][1]), after[3]]
    assert (feed.rejects, feed.types) == ([], {"id": "int64", "shop": "int64"})
    assert "Column id holds values of a wider type" in caplog.text


def test_a_first_sample_of_mostly_digits_does_not_break_a_comparison_with_text(stream):
    feed = stream(lambda frame: frame.withColumn("x", frame.voucher == "AB"), [X])

    assert feed.send("voucher\n1\n2\nAB\n") == [0, 0, 1]


def test_dropna_is_not_given_a_late_field_and_a_batch_that_it_drops_whole_is_reported(stream, caplog):
    feed = stream(lambda frame: frame.dropna(), [X], form="json")
    feed.send([{"x": 1}])

    assert feed.send([{"x": 2}, {"x": 3, "note": "new"}]) == [2, 3]
    assert feed.send([{"renamed": 4}]) == []
    assert "dropped a whole batch, in which these columns had no value: x." in caplog.text


def test_a_list_of_whole_numbers_keeps_its_digits_and_may_widen(stream):
    wanted = [Column("codes", "string", (1,)), Column("x", "float32", (1,))]
    feed = stream(lambda frame: frame.withColumn("codes", F.slice("codes", -1, 1)), wanted, form="json")

    assert feed.send([{"codes": [1, 2**60 + 1], "x": [1]}]) == [([str(2**60 + 1)], [1])]
    assert feed.send([{"codes": ["85123A"], "x": [0.5]}]) == [(["85123A"], [0.5])]


def test_a_declared_type_stays(stream):
    feed = stream(lambda frame: frame, [X], typed=[Column("x", "int64", loose=True)])

    assert (feed.send("x\n1\n1.5\n"), feed.rejected) == ([1], [(2, "bad_value")])


@pytest.mark.parametrize("how", ["ansi", "udf"])
def test_the_records_on_which_a_transform_raises_are_found(stream, how, caplog):
    def prepare(frame):
        parse = F.udf(lambda text: int(text[8:10]), "int") if how == "udf" else F.dayofmonth
        return frame.withColumn("x", parse(frame.at if how == "udf" else F.to_timestamp(frame.at)))

    bad = {2: "soon", 3: "later", 7: "soon"} if how == "ansi" else {3: "soon"}
    days = [bad.get(day, f"2026-01-{day:02} 10:00:00") for day in range(1, 9 if how == "ansi" else 4)]
    feed = stream(prepare, [X])

    with caplog.at_level(logging.ERROR):
        rows = feed.send("\n".join(["at", *days]))

    assert rows == [day for day in range(1, len(days) + 1) if day not in bad]
    assert feed.rejected == [(day, "transform_error") for day in bad]
    assert ("CAST_INVALID_INPUT" if how == "ansi" else "ValueError: invalid literal") in feed.rejects[0].reason
    assert "soon" in feed.rejects[0].record
    assert not caplog.records


@pytest.mark.parametrize("how", ["ml", "json"])
def test_an_error_that_spark_does_not_raise_as_a_runtime_exception_is_a_records_too(stream, how):
    def prepare(frame):
        if how == "ml":
            return StringIndexerModel.from_labels(["{}"], inputCol="text", outputCol="x").transform(frame)
        return frame.withColumn("x", F.from_json("text", "x int", {"mode": "FAILFAST"}).x.isNotNull())

    feed = stream(prepare, [X])

    assert (feed.send("text\n{}\n{oops\n"), feed.rejected) == ([0], [(2, "transform_error")])


@pytest.mark.parametrize(
    ("error", "raised"), [(ConnectionRefusedError, PythonException), (ModuleNotFoundError, streamfit.InputError)]
)
def test_a_record_is_not_rejected_for_what_its_executor_lacks(stream, error, raised):
    def look_up(_):
        raise error("features")

    feed = stream(lambda frame: frame.withColumn("x", F.udf(look_up, "int")("n")), [X])
    feed._batches = 1  # a job that has trained rejects a lone bad record

    with pytest.raises(raised, match=f"{error.__name__}: features"):
        feed.send("n\n1\n")


def test_a_record_is_not_rejected_with_another_whose_key_differs(spark):
    schema = f"{raw_name(0)} long, key binary, _origin struct<place: string, position: long>"
    rows = spark.createDataFrame([(1, b"", ("t", 0)), (1, b"k", ("t", 1))], schema)

    def prepare(frame):
        return frame.select((frame[raw_name(0)] / F.length("key")).alias("x"), "_origin")

    assert list(Search(rows, [Column("n", "int64")], prepare, 120).failing_records()) == [("t", 0)]


def test_a_column_that_only_a_subquery_reads_is_not_taken_to_be_unread(stream, spark):
    query = "select a + (select max(b) from {rows}) as x, _origin from {rows}"
    feed = stream(lambda frame: spark.sql(query, rows=frame), [X])
    feed.types = {"a": "int64", "b": "int64"}

    assert feed.send("a,b\n1,2.5\n") == [3.5]


def test_predict_gives_a_model_text_as_it_stands_when_there_is_no_transform(spark, drops):
    drop(drops, "a.csv", "word,flag\n1.50,TRUE\n")
    files = InputFiles(spark, LocalFolder(drops), ["a.csv"], Decoding(make_format(FormatOptions(format="csv"))), None)
    rows = []

    files.process(Output((WORD, Column("flag", "string"))), lambda frames: rows.extend(frames[0].collect()), 120)

    assert [(row.word, row.flag) for row in rows] == [("1.50", "TRUE")]


def test_records_that_share_a_bad_value_are_found_together(stream):
    calls = []

    def prepare(frame):
        calls.append(1)
        return frame.withColumns({"x": 1 / frame.n, "word": frame.id})

    feed = stream(prepare, [X, WORD])

    rows = feed.send("id,n\n" + "".join(f"{each},{each % 4}\n" for each in range(200)))

    assert [word for _, word in rows] == [str(each) for each in range(200) if each % 4]
    assert len(feed.rejects) == 50 > len(calls)


def test_a_lone_bad_record_is_rejected_but_a_batch_of_them_or_a_long_search_stops_the_job(stream):
    feed = stream(lambda frame: frame.withColumn("x", 1 / frame.n), [X])
    feed.send("n\n1\n")

    assert (feed.send("n\n0\n"), feed.rejected) == ([], [(1, "transform_error")])
    with pytest.raises(streamfit.InputError, match=r"every record .*/2.csv, line 2: .DIVIDE_BY_ZERO"):
        feed.send("n\n" + "0\n" * 10)
    with pytest.raises(streamfit.InputError, match=r"stall_timeout.* try_cast"):
        feed.send("n\n1\n0\n", timeout=0)


def test_nested_fields_work_as_in_spark_and_under_their_dotted_names(stream):
    records = [{"user": {"id": 1, "home": {"city": "a"}}, "n": 1}, {"n": 2}]
    city = Column("user.home.city", "string", fill="none")

    def run(transform, *wanted):
        return stream(transform, wanted, form="json").send(records)

    assert run(lambda frame: frame.withColumn("x", F.coalesce("user.id", frame.user.id, F.lit(9))), X, city) == [
        (1, "a"),
        (9, "none"),
    ]
    assert run(lambda frame: frame.where(frame.user.isNull()).withColumn("x", frame.n), X) == [2]
    assert run(lambda frame: frame.withColumn("x", frame["`user.id`"] + len(frame.columns)), X) == [5]
    user_id = Column("user.id", "int32")
    assert run(lambda frame: frame.withColumn("user", frame.user.withField("id", F.lit(7))), user_id) == [7]
    assert run(lambda frame: frame.withColumn("user.id", F.col("user.id") + 2), user_id) == [3]


def test_a_transform_that_reads_only_some_rows_still_has_every_reject_counted(stream):
    feed = stream(lambda frame: frame.where(F.lit(False)), [X])

    assert (feed.send("x,y\n1,1\n2\n"), feed.rejected) == ([], [(2, "malformed")])


@pytest.mark.long
def test_a_job_widens_rejects_with_origins_and_stops_without_a_retry(make_trainer, drops, checkpoint):
    def prepare(frame):
        return frame.withColumn("id", frame.amount * 2 + F.dayofmonth(F.to_timestamp("at")) - 1)

    header, day = "amount,at,voucher,y\n", "2026-01-01"
    drop(drops, "a.csv", f"{header}1,{day},1,0\n2,never,2,0\n3,{day},AB,0\n", modified=1)
    drop(drops, "b.csv", f"{header}4.5,{day},AB,0\n5,{day},5,0\n6,?,6,0\n", modified=2)
    drop(drops, "c.csv", header + "7,01/01/2026,7,0\n" * 12, modified=3)
    trainer = make_trainer()
    trainer.attach(source={"path": drops, "transform": prepare, "max_files_per_batch": 1}, until_idle=True)

    with pytest.raises(streamfit.InputError, match=r"every record .*c.csv, line"):
        trainer.await_termination(240)

    assert tallies(checkpoint) == Counter([2, 6, 9, 10])
    assert trainer.status()["reject_causes"] == {"transform_error": 2}
    assert [each["origin"].rpartition("/")[2] for each in rejects(checkpoint)] == ["a.csv, line 3", "b.csv, line 4"]
    assert not sum(trainer._state.retries.values())
