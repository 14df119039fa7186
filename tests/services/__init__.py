"""Real Kafka, HDFS, Spark and YARN servers on loopback, for tests and for `python -m tests.services`."""

from tests.services.hdfs import Hdfs
from tests.services.jars import spark_kafka_jars
from tests.services.kafka import Kafka
from tests.services.standalone import Standalone
from tests.services.yarn import Yarn

__all__ = ["Hdfs", "Kafka", "Standalone", "Yarn", "spark_kafka_jars"]
