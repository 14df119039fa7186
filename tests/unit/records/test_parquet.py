import io
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq

from streamfit_connectors.records.contract import Column

from .reading import decoder, read, receive
from .samples import COLUMNS, records
from .writers import parquet


def test_structs_maps_dictionaries_and_decimals_are_read():
    table = pa.table(
        {
            "User": [{"age": 31, "note": "unused"}],
            "counts": pa.array([[("views", 4)]], pa.map_(pa.string(), pa.int32())),
            "plan": pa.array(["pro"]).dictionary_encode(),
            "price": [Decimal("2.50")],
        }
    )
    columns = [Column(name, "float32") for name in ("user.age", "counts.views", "price")]
    (row,) = read(parquet(table), [*columns, Column("plan", "string")], format="parquet").rows
    assert list(row.values()) == [31, 4, 2.5, "pro"]


def test_a_damaged_row_group_costs_only_its_own_rows():
    data = bytearray(parquet(records(30), row_group_size=10, write_page_checksum=True))
    chunk = pq.read_metadata(io.BytesIO(data)).row_group(1).column(0)
    data[chunk.dictionary_page_offset + chunk.total_compressed_size - 1] ^= 1
    result = read(bytes(data), COLUMNS, format="parquet")
    assert result.column("id") == result.positions == [*range(10), *range(20, 30)]
    assert result.causes == {"unreadable_file": 10}


def test_a_long_value_that_repeats_is_read_in_bounded_runs():
    notes = pa.DictionaryArray.from_arrays([0] * 400, ["x" * 100_000])
    data = parquet(pa.table({"note": notes}), store_schema=False)
    runs = decoder(format="parquet").read_file(io.BytesIO(data), "a", [Column("note", "string")], (0, len(data)))
    sizes = [run.rows.num_rows for run in runs]
    assert sum(sizes) == 400
    assert max(sizes) < 100


def test_messages_cannot_be_parquet():
    assert receive([parquet(records(1))], COLUMNS, format="parquet").causes == {"wrong_format": 1}


def test_a_footer_that_contradicts_itself_does_not_abort_the_process():
    data = parquet([{"x": [1.0]}], store_schema=False).replace(b"\x35\x02\x18\x01x", b"\x35\x00\x18\x01x")
    result = read(data, [Column("x", "float32", (1,))], format="parquet")
    assert result.causes == {"unreadable_file": 1}


def test_a_time_that_python_cannot_hold_is_rejected():
    data = parquet(pa.table({"at": pa.array([0, 2**62], pa.timestamp("us"))}))
    result = read(data, [Column("at", "timestamp", loose=True)], format="parquet")
    assert (result.positions, result.causes) == ([0], {"bad_value": 1})
