import pytest

from streamfit_connectors.filesystems.local import LocalFolder


@pytest.fixture
def root(tmp_path):
    """The integration tests run the same classes with a folder on HDFS."""
    return LocalFolder(tmp_path / "root")
