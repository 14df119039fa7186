"""Sources whose micro-batches are fixed, however late they are read."""

from tests.integration.harness import drop, examples, json_lines
from tests.services import spark_kafka_jars

ROWS = 500


def batch_text(number):
    return json_lines(*examples(ROWS, number), ids=range(number * ROWS, (number + 1) * ROWS))


class Drops:
    def __init__(self, folder):
        self._folder = folder
        folder.mkdir(parents=True)
        self.settings = {"path": str(folder), "format": "json", "max_files_per_batch": 1}
        self.batches = 0

    def add_batch(self):
        drop(self._folder, f"{self.batches}.json", batch_text(self.batches), modified=1000 + self.batches)
        self.batches += 1


class Topic:
    def __init__(self, kafka, name=None):
        self._kafka = kafka
        self._topic = kafka.create_topic(name)
        self.settings = {
            "bootstrap_servers": kafka.address,
            "topics": [self._topic],
            "format": "json",
            "max_records_per_batch": ROWS,
            "connector_jars": list(map(str, spark_kafka_jars())),
        }
        self.batches = 0

    def add_batch(self):
        """In one request, so that Spark never sees a part of it."""
        messages = batch_text(self.batches).encode().splitlines()
        self._kafka.produce(self._topic, messages, linger_ms=30_000, batch_size=1 << 19)
        self.batches += 1
