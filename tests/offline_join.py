"""Random streams of events and labels, and what a join must make of them. Times are in milliseconds."""

from typing import NamedTuple

START = 1_700_000_000_000


class Event(NamedTuple):
    id: int
    key: str
    time: int


class Label(NamedTuple):
    key: str
    time: int
    value: int = 1


def offline_join(events, labels, window, tolerance, default):
    """Each event's label by its id. One that has none is left out."""
    joined = {}
    for event in events:
        own = [each for each in labels if each.key == event.key and -tolerance <= each.time - event.time <= window]
        if own or default is not None:
            joined[event.id] = min(own, key=lambda each: each.time).value if own else default
    return joined


def random_streams(random, count, window, tolerance, values=(1,)):
    """Keys repeat, and labels come early, twice, late and for no event. Both are out of order within the tolerance."""
    keys = random.choice([count // 10 + 1, 100 * count])
    times = sorted(START + random.randrange(8 * window) for _ in range(count))
    events = [Event(number, f"k{random.randrange(keys)}", time) for number, time in enumerate(times)]
    delays = [0, window, window + 1, -tolerance, -tolerance - 1]
    labels = [
        Label(event.key, event.time + random.choice([random.randrange(window * 3 // 2)] * 9 + delays), 0)
        for event in events
        for _ in range(random.choice([0, 0, 1, 1, 2]))
    ]
    labels += [Label(f"stray{number}", random.choice(times), 0) for number in range(count // 20)]
    labels += random.sample(labels, len(labels) // 10)
    labels = [each._replace(value=values[each.time % len(values)]) for each in labels]
    return tuple(sorted(each, key=lambda row: row.time + random.randint(0, tolerance)) for each in (events, labels))


def closing_streams(window, first_id, count=3):
    """Events and labels that are late enough to close every window of `random_streams`."""
    time = START + 12 * window
    return [Event(first_id + each, "end", time) for each in range(count)], [
        Label("over", time + each) for each in range(count)
    ]


def in_pieces(random, rows, most):
    pieces = []
    while rows:
        size = random.randint(1, most)
        pieces, rows = [*pieces, rows[:size]], rows[size:]
    return pieces
