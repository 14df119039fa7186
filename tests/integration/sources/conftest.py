from contextlib import closing

import pytest

from streamfit.sources.files import source
from tests.integration.sources.consumer import Consumer, Reader
from tests.integration.sources.inputs import make_input


@pytest.fixture(scope="session")
def reader(tmp_path_factory):
    with closing(Reader(tmp_path_factory.mktemp("spill"))) as reader:
        yield reader


@pytest.fixture
def consumer(kind, request, spark, tmp_path, checkpoint, monkeypatch):
    """For the test's parameter `kind`. It reads no rows, and each batch has a trigger, so that Spark's logs fill."""
    monkeypatch.setattr(source, "_FILES_OF_A_TRIGGER", 1)
    with closing(make_input(kind, request, tmp_path)) as input_:
        yield Consumer(spark, input_, checkpoint)
