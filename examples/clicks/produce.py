"""Sends synthetic ad impressions and their clicks to Kafka as JSON. The same seed gives the same events."""

import argparse
import heapq
import json
import math
import random
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice
from typing import Any

from kafka import KafkaAdminClient, KafkaProducer
from kafka.errors import KafkaError, TopicAlreadyExistsError

PARTITIONS = 2
MEAN_DELAY, LONGEST_DELAY = 20, 240
BACKLOG_RATE = 50
"""Impressions in each second of a backlog's time."""


def events(seed: int) -> Iterator[tuple[dict[str, Any], float | None]]:
    """Yields impressions, each with the seconds until its click if it gets one. Every id has a hidden pull on that."""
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
        is_clicked = draw.random() < 1 / (1 + math.exp(-log_odds))
        delay = min(draw.expovariate(1 / MEAN_DELAY), LONGEST_DELAY)
        yield event | {"position": position, "hour": hour, "seconds_on_page": seconds}, delay if is_clicked else None


def messages(seed: int, count: int, start: float, rate: float) -> Iterator[tuple[float, bool, dict[str, Any]]]:
    """Yields impressions and clicks in the order of their times: each time, whether it is a click's, and the record."""
    clicks: list[tuple[float, int, str]] = []

    def until(limit: float) -> Iterator[tuple[float, bool, dict[str, Any]]]:
        while clicks and clicks[0][0] <= limit:
            when, _, impression = heapq.heappop(clicks)
            yield when, True, {"impression_id": impression, "clicked_at": round(1000 * when)}

    for number, (event, delay) in enumerate(islice(events(seed), count)):
        now, impression = start + number / rate, f"{seed}-{number}"
        yield from until(now)
        yield now, False, {"impression_id": impression, "shown_at": round(1000 * now), **event}
        if delay is not None:
            heapq.heappush(clicks, (now + delay, number, impression))
    yield from until(math.inf)


def create_topics(servers: list[str], topics: Iterable[str]) -> None:
    with KafkaAdminClient(bootstrap_servers=servers, bootstrap_timeout_ms=10_000) as admin:
        for topic in topics:
            with suppress(TopicAlreadyExistsError):
                admin.create_topics({topic: {"num_partitions": PARTITIONS, "replication_factor": 1}})


def send(servers: list[str], topics: Sequence[str], stream: Iterable[tuple[float, bool, dict[str, Any]]]) -> None:
    """Each record goes at its time. `topics` has that of the impressions first."""
    failures: list[Exception] = []
    with closing(KafkaProducer(bootstrap_servers=servers, linger_ms=20)) as producer:
        for when, is_click, record in stream:
            if (early := when - time.time()) > 0:
                time.sleep(early)
            sent = producer.send(topics[is_click], json.dumps(record).encode(), key=record["impression_id"].encode())
            sent.add_errback(failures.append)
            if failures:
                break
        producer.flush(60)
    if failures:
        raise failures[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--servers", default="127.0.0.1:9092", help="host:port, joined by commas")
    parser.add_argument("--impressions", default="impressions", help="a topic, which is created if it does not exist")
    parser.add_argument("--clicks", default="clicks", help="another")
    parser.add_argument("--count", type=int, default=100_000, help="how many impressions to send")
    parser.add_argument(
        "--rate", type=float, default=2000, help="impressions a second, or 0 for a backlog, sent at once"
    )
    parser.add_argument("--seed", type=int, default=1, help="picks the events")
    arguments = parser.parse_args()
    if arguments.count < 0 or arguments.rate < 0:
        parser.error("--count and --rate cannot be negative")
    servers, topics = arguments.servers.split(","), (arguments.impressions, arguments.clicks)
    start = time.time() - (0 if arguments.rate else arguments.count / BACKLOG_RATE + LONGEST_DELAY)
    try:
        create_topics(servers, topics)
        send(servers, topics, messages(arguments.seed, arguments.count, start, arguments.rate or BACKLOG_RATE))
    except KafkaError as error:
        sys.exit(f"Could not send to {arguments.servers}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    print(f"Sent {arguments.count:,} impressions to {topics[0]!r}, and their clicks to {topics[1]!r}.")


if __name__ == "__main__":
    main()
