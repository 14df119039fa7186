"""Files that some hosts may not read. Tests may run as root, so the driver's refusal is staged."""

from collections import Counter

from streamfit.protocol.ranges import Position
from streamfit.sources.decoding import Decoding
from streamfit.sources.files.batch import FileBatch
from streamfit.store.manifest import NOTHING
from streamfit_connectors.filesystems.local import LocalFolder
from streamfit_connectors.records.formats import FormatOptions, make_format
from tests.integration.harness import drop, id_csv


class DeniedToTheDriver(LocalFolder):
    def open(self, name):
        raise PermissionError(13, "Permission denied")

    def local_path(self, name):
        """No executor can open the second either."""
        return super().local_path(name if name == "a.csv" else "elsewhere")


def test_a_file_is_rejected_by_name_only_if_no_host_may_read_it(spark, drops):
    names = [drop(drops, name, id_csv([1])).name for name in ("a.csv", "b.csv")]
    decoding = Decoding(make_format(FormatOptions(format="csv")))

    batch = FileBatch(Position(), decoding, NOTHING, spark, DeniedToTheDriver(drops), names)

    assert [split.name for split in batch.splits] == [f"file:{drops}/a.csv"]
    assert batch.own_rejects.causes == Counter(unreadable_file=1)
    assert batch.own_rejects.sample[0].place == f"file:{drops}/b.csv"
