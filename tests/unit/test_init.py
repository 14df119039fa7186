"""The job that `init` writes reads its whole sample."""

import gzip
import runpy

import numpy as np
import pyarrow as pa
import pytest
from typer.testing import CliRunner

from streamfit import InputError
from streamfit.cli.launching.scaffold import write_job
from streamfit.cli.main import app
from streamfit.config.job import load_job
from streamfit_connectors.records.formats import make_format
from tests.unit.records import writers

ROWS = 2500
"""More than any decoder looks at to infer its columns."""
NAME = "Größe (m/s)"


def records():
    """Only the last few are unlike the rest."""
    usual = {"size": 1, "gap": 1.5, "nan": 0.5, "items": [1.0, 2.0], "user": {"age": 3}, "late": None, NAME: 1.0}
    rows = [usual | {"code": str(1000 + number), "y": "ab"[number % 2]} for number in range(ROWS)]
    odd = [{"code": "AB-7"}, {"size": 2.5}, {"gap": None}, {"nan": float("nan")}, {"nan": float("inf")}, {"y": "c"}]
    odd += [{"items": items} for items in ([], [1.0], [1.0] * 1500, None)] + [{"user": None}, {"late": 0.25}]
    return [*rows[len(odd) :], *(rows[0] | each for each in odd)]


def flat(record):
    return {key: value for key, value in record.items() if key != "user"} | {
        "user.age": (record["user"] or {}).get("age")
    }


def as_csv(rows):
    rows = [{key: value for key, value in flat(row).items() if key != "items"} for row in rows]
    lines = [rows[0], *(["" if value is None else str(value) for value in row.values()] for row in rows)]
    return "".join(",".join(line) + "\n" for line in lines).encode()


def as_json(rows):
    rows = [row | {"code": int(row["code"])} if row["code"].isdigit() else row for row in rows]
    return writers.json_lines({key: value for key, value in row.items() if value is not None} for row in rows)


def as_avro(rows):
    fields = dict.fromkeys(("size", "gap", "nan", "late", NAME), ("null", "double"))
    fields = {name: list(kinds) for name, kinds in fields.items()} | {"code": "string", "y": "string"}
    fields["items"] = ["null", {"type": "array", "items": "double"}]
    fields["user"] = ["null", writers.avro_record("User", age="long")]
    return writers.avro_file(writers.avro_record(**fields), rows)


WRITERS = {
    "csv": as_csv,
    "json": as_json,
    "parquet": lambda rows: writers.parquet(pa.Table.from_pylist(rows), row_group_size=1200),
    "avro": as_avro,
    "tfrecord": lambda rows: writers.tfrecord(writers.example(flat(row)) for row in rows),
}


def bound(folder):
    """The written job's model and signature, and its sample as the job decodes it."""
    from streamfit.learning.binding import bind

    job, build = load_job(folder / "job.toml"), runpy.run_path(str(folder / "model.py"))["build"]
    (sample,), decoder = (folder / "drops").iterdir(), make_format(job.source)
    with sample.open("rb") as file:
        model, signature = bind(build(), build, decoder.infer_file(file, sample.name), job.settings.model)
        runs = list(decoder.read_file(file, sample.name, signature.columns, (0, sample.stat().st_size)))
    return model, signature, runs


def init(folder, content, label="y", name="sample"):
    (folder / name).write_bytes(content)
    return "\n".join(write_job(folder / name, label, folder / "job"))


@pytest.mark.parametrize("form", WRITERS)
def test_every_record_is_read_however_late_the_odd_values_come(tmp_path, form):
    remarks = init(tmp_path, WRITERS[form](records()))

    _, signature, runs = bound(tmp_path / "job")

    assert [reject for run in runs for reject in run.rejects] == []
    assert sum(len(run.rows) for run in runs) == ROWS
    wanted = {"code", "size", "gap", "nan", "user.age", "late", NAME} | ({"items"} if form != "csv" else set())
    assert set(signature.inputs) == wanted
    assert [name for name, use in signature.inputs.items() if use.dtype == "string"] == ["code"]
    assert "one of 3 classes" in remarks
    assert "reads all 2,500 records" in remarks


def test_what_cannot_be_read_is_counted_by_cause(tmp_path):
    rows = b"".join(b"%d,w,%d.5\n" % (number, number) for number in range(ROWS))

    remarks = init(tmp_path, b"x,word,y\n" + rows + b"1,caf\xe9,2\n1,w,\n1,w,oops\n1,w,2,3\n")

    assert "predicts 'y' as a number, from x." in remarks
    assert "leaves out word, which cannot be read in every record: line 2502" in remarks
    assert "reads 2,501 records of the sample. Records that could not be read: 3." in remarks
    assert "1 missing_value, such as line 2503: y is missing" in remarks
    assert sum(len(run.rows) for run in bound(tmp_path / "job")[2]) == 2501


def test_a_field_that_no_type_can_read_is_left_out_and_hides_no_class(tmp_path):
    rows = [{"x": number, "mixed": 0.5, "y": "ab"[number % 2]} for number in range(ROWS)]

    remarks = init(tmp_path, writers.json_lines([*rows, {"x": 1, "mixed": [[1], [2, 3]], "y": "c"}]))

    assert "one of 3 classes, from x." in remarks
    assert "leaves out mixed" in remarks
    assert "reads all 2,501" in remarks


def test_each_label_gets_the_output_of_its_name(tmp_path):
    import keras

    rows = "".join(f"{number},{1000 + number},{'abc'[number % 3]}\n" for number in range(30))
    (tmp_path / "sample.csv").write_text(f"x,{NAME},Kind\n{rows}", "utf-8")
    labels = ["--label", NAME, "--label", "kind"]

    CliRunner().invoke(
        app, ["init", str(tmp_path / "sample.csv"), *labels, "--into", str(tmp_path)], catch_exceptions=False
    )

    model, signature, (run,) = bound(tmp_path)
    assert list(signature.inputs) == ["x"]
    columns = {name: keras.ops.array(np.array(run.rows[name].to_pylist())) for name in run.rows.schema.names}
    inputs = {"x": columns.pop("x")}
    outputs = model(inputs)
    assert outputs["Kind"].shape == (30, 3)
    table = {output: signature.columns[use.column].name for output, use in signature.labels.items()}
    assert table == {"Gr_e_m_s": NAME, "Kind": "Kind"}
    scores = model.train_on_batch(inputs, {key: columns[label] for key, label in table.items()}, return_dict=True)
    assert scores["Gr_e_m_s_mae"] < 50
    assert 0 <= scores["Kind_accuracy"] <= 1
    assert scores["loss"] - scores["Kind_loss"] == pytest.approx(scores["Gr_e_m_s_loss"] / np.var(range(30)), rel=0.02)


@pytest.mark.parametrize("content", [b"1,2,3\n4,5,6\n", b"39,?,yes\n50,clerk,no\n", b"red,small\nblue,large\n"])
def test_a_file_with_no_header_is_named_as_such(tmp_path, content):
    with pytest.raises(InputError, match=r"has no header.*Add a first line"):
        init(tmp_path, content)


@pytest.mark.parametrize(
    "encode", [lambda text: text.encode("utf-16"), lambda text: gzip.compress(text.encode("utf-8-sig"))]
)
def test_json_is_known_behind_a_byte_order_mark(tmp_path, encode):
    assert "reads all 2" in init(tmp_path, encode('{"x": 1, "y": 0}\n{"x": 2, "y": 1}\n'))


def test_the_copy_gets_a_name_that_the_job_does_not_pass_over(tmp_path):
    init(tmp_path, b"x,y\n1,0\n", name="_sample.part")

    assert [each.name for each in (tmp_path / "job" / "drops").iterdir()] == ["sample.part.csv"]
