"""Jobs with late labels whose model, the tally, shows which label each event was learned with."""

import itertools
import json
from collections import Counter

from tests.integration.harness import drop, tallies
from tests.offline_join import START, Event, Label
from tests.support import wait_until

STEP = 10_000
OPTIONS = {"label_step": STEP}
JOIN = {"key": "key", "time": "time", "window": 100, "tolerance": 1, "default": 0}


def events(first, past):
    """One a second."""
    return [Event(each, str(each), START + 1000 * each) for each in range(first, past)]


def clicks(first, past):
    """For every second event, five seconds after it."""
    return [Label(str(each), START + 1000 * (each + 5)) for each in range(first + first % 2, past, 2)]


def clicked(*spans):
    """What `learned` gives when those events have had their `clicks`."""
    return Counter((each, 1 - each % 2) for span in spans for each in span)


def learned(place, model=None):
    """How often each event was learned with each label."""
    return Counter({(id_ % STEP, id_ // STEP): count for id_, count in tallies(place, model).items()})


class Directories:
    """Events as CSV, and labels as JSON."""

    def __init__(self, folder):
        self.events, self.labels = folder / "events", folder / "labels"
        self.events.mkdir()
        self.labels.mkdir()
        self._numbers = itertools.count()

    def attached(self, source=None, **keys):
        labels = {"path": str(self.labels), "format": "json"} | JOIN | keys
        return {"source": {"path": str(self.events), "trigger": "50ms"} | (source or {}), "labels": labels}

    def add(self, events=(), labels=()):
        number = next(self._numbers)
        if labels:
            lines = (json.dumps({"key": each.key, "time": each.time, "y": each.value}) for each in labels)
            drop(self.labels, f"{number}.json", "\n".join(lines))
        if events:
            lines = (f"{each.id},{each.key},{each.time / 1000}\n" for each in events)
            drop(self.events, f"{number}.csv", "".join(["id,key,time\n", *lines]))


def await_status(trainer, condition):
    return wait_until(lambda: not trainer.await_termination(timeout=0) and condition(now := trainer.status()) and now)
