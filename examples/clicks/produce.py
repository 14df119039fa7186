"""Sends synthetic ad impressions to Kafka as JSON. The same seed gives the same events."""

import argparse
import json
import math
import random
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import Any

from kafka import KafkaAdminClient, KafkaProducer
from kafka.errors import KafkaError, TopicAlreadyExistsError

PARTITIONS = 2


def events(seed: int) -> Iterator[dict[str, Any]]:
    """Every id has a hidden pull on the odds of a click, which the model has to find."""
    world = random.Random(0)  # apart from the seed, so that all seeds describe the same users and ads
    pulls = {
        "user_id": {f"user-{n}": world.gauss(0, 0.5) for n in range(2000)},
        "ad_id": {f"ad-{n}": world.gauss(0, 1.0) for n in range(200)},
        "site": {f"site-{n}.example": world.gauss(0, 0.7) for n in range(30)},
        "device": {"phone": 0.3, "tablet": 0.0, "desktop": -0.3},
    }
    ids = {field: list(table) for field, table in pulls.items()}
    draw = random.Random(seed)
    while True:
        event: dict[str, Any] = {field: draw.choice(values) for field, values in ids.items()}
        position, hour, seconds = draw.randint(1, 5), draw.randrange(24), round(draw.expovariate(1 / 30), 1)
        log_odds = sum(pulls[field][value] for field, value in event.items())
        log_odds += -1.2 - 0.35 * position + 0.5 * (hour >= 18) + seconds / 100
        clicked = draw.random() < 1 / (1 + math.exp(-log_odds))
        yield event | {
            "position": position,
            "hour": hour,
            "seconds_on_page": seconds,
            "clicked": int(clicked),
        }


def create_topic(servers: list[str], topic: str) -> None:
    with (
        KafkaAdminClient(bootstrap_servers=servers, bootstrap_timeout_ms=10_000) as admin,
        suppress(TopicAlreadyExistsError),
    ):
        admin.create_topics({topic: {"num_partitions": PARTITIONS, "replication_factor": 1}})


def send(servers: list[str], topic: str, stream: Iterable[dict[str, Any]], rate: float) -> None:
    failures: list[Exception] = []
    with closing(KafkaProducer(bootstrap_servers=servers, linger_ms=20)) as producer:
        started = time.monotonic()
        for number, event in enumerate(stream):
            if rate and (early := started + number / rate - time.monotonic()) > 0:
                time.sleep(early)
            sent = producer.send(topic, json.dumps(event).encode(), key=event["user_id"].encode())
            sent.add_errback(failures.append)
            if failures:
                break
        producer.flush(60)
    if failures:
        raise failures[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--servers", default="127.0.0.1:9092", help="host:port, joined by commas")
    parser.add_argument("--topic", default="clicks", help="created if it does not exist")
    parser.add_argument("--count", type=int, default=100_000, help="how many events to send")
    parser.add_argument("--rate", type=float, default=2000, help="events a second, or 0 for no limit")
    parser.add_argument("--seed", type=int, default=1, help="picks the events")
    arguments = parser.parse_args()
    if arguments.count < 0 or arguments.rate < 0:
        parser.error("--count and --rate cannot be negative")
    servers = arguments.servers.split(",")
    try:
        create_topic(servers, arguments.topic)
        send(servers, arguments.topic, islice(events(arguments.seed), arguments.count), arguments.rate)
    except KafkaError as error:
        sys.exit(f"Could not send to {arguments.topic!r} at {arguments.servers}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    print(f"Sent {arguments.count:,} events to {arguments.topic!r}.")


if __name__ == "__main__":
    main()
