"""Kafka: settings, Spark's connector, and a broker client that measures lag. All of it runs in the driver.

Nothing is imported here, so that reading a job file loads neither PySpark nor a Kafka client.
"""
