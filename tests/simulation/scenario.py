"""What a seed decides before its schedule begins: the job, its input, and the faults that may happen."""

from functools import cache

from streamfit.config.settings import ClusterSettings
from streamfit.protocol.errors import (
    CheckpointError,
    ClusterError,
    ConfigError,
    Diverged,
    InputError,
    ModelError,
    SourceError,
    StorageError,
)

# The errors that each kind of work may raise. Those that may pass are listed more often.
READING = (SourceError, SourceError, SourceError, ClusterError, OSError, InputError)
LAUNCHING = (ClusterError, ClusterError, ClusterError, ConfigError)
TRAINING = (SourceError, OSError, ClusterError, StorageError, ModelError, ModelError, Diverged)
STORING = (OSError, OSError, StorageError, StorageError, CheckpointError)
EXPORTING = (OSError, ClusterError, ModelError, ConfigError)

OF_WRITES = ("write", "lost reply", "slow write", "hung write", "node dies in mid-upload")
OF_WORK = (*OF_WRITES, "source", "launch", "train", "read", "export", "close")
OF_NODES = ("node dies", "node freezes", "host goes bad")
OF_OPERATORS = ("promote", "promote offline", "migrate", "replay")
CRASHES = ("seam", "promotion", "replay", "operator's commit")
"""The moments at which a crash is aimed, besides those that come at any."""
AT_ANY_MOMENT = (*OF_NODES, *OF_OPERATORS, "stream fails", "stop", "forced stop", "crash", "second driver")


@cache
def _settings(max_retries, feed_timeout, stall_timeout):
    return ClusterSettings(max_retries=max_retries, feed_timeout=feed_timeout, stall_timeout=stall_timeout)


class Scenario:
    """Each has only a few kinds of fault, so that those come often enough to meet each other."""

    def __init__(self, random):
        choice, chance = random.choice, random.random
        self.is_replayable = chance() < 0.7
        self.until_idle = chance() < 0.4
        self.commit_every = choice((0, 0, 2, 30))
        self.publishes = chance() < 0.35
        self.has_holdout = self.publishes and chance() < 0.7
        feed_timeout = "100s" if chance() < 0.25 else None
        self.settings = _settings(choice((1, 3, 20, 20)), feed_timeout, choice(("150s", "10m")))

        self.batches = random.randint(1, 6)
        self.arrivals, time = [], 0
        for _ in range(self.batches):
            time += 0 if self.until_idle else choice((0, 0, 0, 0, 3, 20, 150))
            self.arrivals.append(time)
        self.empty = {number for number in range(self.batches) if chance() < 0.1}
        self.overflowing = {number for number in range(self.batches) if chance() < 0.06}
        self.voiding = {number for number in range(self.batches) if chance() < 0.04}

        self.most_faults = choice((1, 2, 3, 4, 8))
        self.fault_chance = choice((0.1, 0.25, 0.6))
        self.faults_of_work = random.sample(OF_WORK, random.randint(0, 4))
        self.faults_at_any_moment = random.sample(AT_ANY_MOMENT, random.randint(0, 4))
        self.backfill = random.randint(0, self.batches) if self.is_replayable and chance() < 0.3 else 0
        """How many of the batches are history, which the source submits before it starts its stream."""
        self.crashes = random.sample(CRASHES, random.randint(1, 4))
        if "replay" in self.crashes and chance() < 0.2:
            self.faults_at_any_moment.append("replay")

    def model_before(self, batch, excluded=()):
        """The model that has learned each batch before this one once, and in order."""
        return tuple(number for number in range(batch) if number not in self.empty and number not in excluded)

    def __str__(self):
        shown = vars(self) | {"settings": self.settings.model_dump(exclude_defaults=True)}
        return ", ".join(f"{name}={value}" for name, value in shown.items())
