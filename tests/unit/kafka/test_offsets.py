import pytest

from streamfit_connectors.kafka.offsets import format_offsets, parse_offsets

JSON = '{"a":{"0":5,"10":0},"b":{"0":7}}'
OFFSETS = {("a", 0): 5, ("a", 10): 0, ("b", 0): 7}
METADATA = '{"batchWatermarkMs":0,"conf":{}}'


@pytest.mark.parametrize(
    "data", [JSON, f"\0v1\n{JSON}".encode(), f"v1\n{METADATA}\n{JSON}\n", f"v2\n{METADATA}\n0:{JSON}"]
)
def test_each_of_sparks_forms_gives_the_same_offsets(data):
    assert parse_offsets(data) == OFFSETS


def test_offsets_are_written_as_spark_writes_them():
    assert format_offsets(OFFSETS) == JSON


def test_a_pattern_that_matches_nothing_yet_has_no_offsets():
    assert parse_offsets("{}") == {}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "not Kafka offsets"),
        ('{"logOffset":3}', "not Kafka offsets"),
        ('{"a":{"0":-2}}', "not Kafka offsets"),
        (JSON[:-3], "not Kafka offsets"),
        (f"v1\n{METADATA}", "not Kafka offsets"),
        (f"v1\n{METADATA}\n-", "not Kafka offsets"),
        (f"v1\n{METADATA}\n{JSON}\n{JSON}", "2 sources"),
        (f"v3\n{METADATA}\n{JSON}", "version 'v3'"),
    ],
)
def test_anything_else_is_refused(data, message):
    with pytest.raises(ValueError, match=message):
        parse_offsets(data)
