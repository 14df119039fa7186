"""The real command, made to tell which phase of a micro-batch it is in, so that faults can be aimed."""

import os
import time
from functools import wraps
from pathlib import Path

from streamfit.cli.main import main
from streamfit.engine.coordinator import TrainingCoordinator
from streamfit.engine.microbatch import MicroBatches
from streamfit.engine.workers import Workers
from streamfit.sources.batch import PendingBatch
from streamfit.store.writer import Writer

# The model's commit and Spark's are a few milliseconds apart, which no fault could be aimed at.
COMMITTED_SECONDS = 0.3


def announce(phase):
    with Path("phases.log").open("a") as log:
        log.write(f"{phase} {time.time()}\n")


def mark(owner, method, before=None, after=None, linger=0.0):
    original = getattr(owner, method)

    @wraps(original)
    def marked(*arguments, **keywords):
        if before:
            announce(before)
        result = original(*arguments, **keywords)
        if after:
            announce(after)
            time.sleep(linger)
        return result

    setattr(owner, method, marked)


if __name__ == "__main__":
    mark(MicroBatches, "offer", before="stage", after="between")
    mark(Workers, "begin", before="train")
    mark(TrainingCoordinator, "finish", after="commit")
    mark(Writer, "commit", after="committed", linger=COMMITTED_SECONDS)
    if os.environ.get("CHAOS_WITHOUT_SKIP"):
        PendingBatch.is_in = lambda *_: False
    main()
