import pytest

from streamfit.engine.policies.fills import FillWatch
from streamfit.ingest.routing import SplitReport
from streamfit_connectors.records.contract import Column
from tests.unit.test_partitions import runs_of

COLUMNS = [Column("y", "int32"), Column("city", "string", fill=""), Column("hour", "int32", fill=0)]


@pytest.mark.parametrize(
    ("name", "content"),
    [("hour=1/a.csv", "y,FIELD\n" + "1,a\n" * 600), ("hour=1/a.json", '{"y": 1, "FIELD": "a"}\n' * 600)],
    ids=["csv", "json"],
)
def test_a_renamed_field_with_a_fill_gets_one_warning_each_time_that_it_goes(name, content):
    watch = FillWatch()

    def observe(field):
        seal = SplitReport((0,))
        for run in runs_of(name, content.replace("FIELD", field).encode(), *COLUMNS):
            seal.account(run, 0)
        return watch.observe(COLUMNS, seal.supplied, 600)

    warnings = [observe(field) for field in ("city", "city", "town", "town", "town", "city", "town", "town")]

    assert [index for index, warning in enumerate(warnings) if warning] == [3, 7]
    assert "had no value for city, and got the `fill`" in warnings[3]
