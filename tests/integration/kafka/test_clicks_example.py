import json
import runpy
import subprocess
import sys
import time
from contextlib import closing
from itertools import islice
from pathlib import Path

from kafka import KafkaConsumer

EXAMPLE = Path(__file__).parents[3] / "examples" / "clicks"


def events(seed, count):
    return list(islice(runpy.run_path(str(EXAMPLE / "produce.py"))["events"](seed), count))


def produce(kafka, topic, *arguments):
    command = [sys.executable, EXAMPLE / "produce.py", "--servers", kafka.address, "--topic", topic]
    subprocess.run([*command, *arguments], check=True, timeout=60)


def test_the_producer_creates_its_topic_and_sends_seeded_events_at_the_given_rate(kafka):
    produce(kafka, "example-clicks", "--count", "300", "--rate", "0", "--seed", "1")
    started = time.monotonic()
    produce(kafka, "example-clicks", "--count", "21", "--rate", "10", "--seed", "2")
    assert time.monotonic() - started >= 2

    consumer = KafkaConsumer(
        "example-clicks",
        bootstrap_servers=kafka.address,
        auto_offset_reset="earliest",
        consumer_timeout_ms=30_000,
    )
    with closing(consumer):
        received = [message.value.decode() for message in islice(consumer, 321)]
    assert sorted(received) == sorted(map(json.dumps, events(1, 300) + events(2, 21)))


def test_one_pass_over_the_events_teaches_the_model_to_rank_unseen_ones():
    import keras
    import tensorflow as tf

    def arrays(rows):
        columns = {name: tf.constant([[row[name]] for row in rows]) for name in rows[0]}
        return columns, columns.pop("clicked")

    keras.utils.set_random_seed(0)
    model = runpy.run_path(str(EXAMPLE / "model.py"))["build"]()
    model.fit(*arrays(events(1, 50_000)), batch_size=256, shuffle=False, verbose=0)

    scores = model.evaluate(*arrays(events(2, 10_000)), batch_size=1000, return_dict=True, verbose=0)
    assert scores["auc"] > 0.75
