import pytest

from streamfit.sources.kafka.ledger import SparkOffsets
from streamfit_connectors.filesystems.local import LocalFolder
from streamfit_connectors.kafka.offsets import format_offsets, parse_offsets
from streamfit_connectors.spark.logs import DamagedLog, QueryLog

JSON = '{"a":{"0":5,"10":0},"b":{"0":7}}'
OFFSETS = {("a", 0): 5, ("a", 10): 0, ("b", 0): 7}
METADATA = '{"batchWatermarkMs":0,"conf":{}}'


def query_log(tmp_path, name, text):
    LocalFolder(tmp_path).create(f"spark/{name}", text.encode())
    return SparkOffsets(QueryLog(LocalFolder(tmp_path), "spark"))


@pytest.mark.parametrize("text", [f"v1\n{METADATA}\n{JSON}\n", f"v2\n{METADATA}\n0:{JSON}"])
def test_each_form_of_sparks_offset_log_gives_the_same_offsets(tmp_path, text):
    assert query_log(tmp_path, "offsets/0", text).end_of(0) == OFFSETS


def test_where_a_stream_began_is_read_from_the_sources_own_log(tmp_path):
    assert query_log(tmp_path, "sources/0/0", f"\0v1\n{JSON}").first_offsets() == OFFSETS


def test_offsets_are_written_as_spark_writes_them():
    assert format_offsets(OFFSETS) == JSON


def test_a_pattern_that_matches_nothing_yet_has_no_offsets():
    assert parse_offsets("{}") == {}


@pytest.mark.parametrize("text", ["", "-", '{"logOffset":3}', '{"a":{"0":-2}}', JSON[:-3]])
def test_anything_else_is_refused(text):
    with pytest.raises(ValueError, match="not Kafka offsets"):
        parse_offsets(text)


@pytest.mark.parametrize("text", [f"v1\n{METADATA}", f"v1\n{METADATA}\n{JSON}\n{JSON}", f"v3\n{METADATA}\n{JSON}"])
def test_an_offset_log_that_has_not_one_source_in_a_known_version_is_refused(tmp_path, text):
    with pytest.raises(DamagedLog, match="offsets/0 cannot be read"):
        query_log(tmp_path, "offsets/0", text).end_of(0)
