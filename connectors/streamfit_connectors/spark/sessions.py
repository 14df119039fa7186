"""What PySpark has no call for: copying a session, and finding the connection behind a callback."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from py4j.clientserver import ClientServer

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


def clone_session(spark: SparkSession) -> SparkSession:
    """Returns a session that starts with this one's settings and views, and whose changes are its own."""
    return type(spark)(spark.sparkContext, spark._jsparkSession.cloneSession())


def callback_connection(spark: SparkSession) -> Any:
    """Returns the JVM's end of the connection that this callback came over. It outlives the calling Java thread.

    It is None with PYSPARK_PIN_THREAD=false, where connections are pooled and Py4J closes the idle ones.
    """
    gateway: Any = spark.sparkContext._gateway
    if not isinstance(gateway, ClientServer):
        return None
    return gateway.java_gateway_server.getCallbackClient().getPerThreadConnection()
