"""Real Kafka and HDFS servers on loopback, for tests and for `python -m tests.services`."""

from tests.services.hdfs import Hdfs
from tests.services.jars import spark_kafka_jars
from tests.services.kafka import Kafka
from tests.services.standalone import Standalone

__all__ = ["Hdfs", "Kafka", "Standalone", "spark_kafka_jars"]
