import os

import pytest

from streamfit_connectors.filesystems.local import LocalFolder


@pytest.fixture
def root(tmp_path, monkeypatch):
    """The integration tests run the contract with other folders. No test here cuts the power, so none syncs."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    return LocalFolder(tmp_path / "root")
