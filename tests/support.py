import time


def wait_until(condition, timeout=90):
    """Returns the condition's first true value."""
    started = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - started
        assert waited < timeout, f"still false after {timeout} s"
        time.sleep(min(0.05 + waited / 50, 0.3))  # asking HDFS or Kafka takes a core from what is being awaited
    return value
