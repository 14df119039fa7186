"""Training with no stream: our own loop, and the limit, which is the fastest loop of bare Keras that we know.

TensorFlow's threads are fixed for a process, so each loop runs in a process that has its number of them.
"""

import itertools
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks.measuring import CORES
from streamfit.config.settings import ModelSettings
from streamfit.protocol.schedule import Schedule
from streamfit.protocol.schema import to_fields
from streamfit.worker.rows import RowQueue, steps_per_run
from streamfit_connectors.records.contract import Column

STEPS_A_CALL = 32
Train = Callable[[], object]
_loops: dict[int, Train] = {}
_keys = itertools.count()


def our_loop(build: Callable[[], Any], columns: dict[str, np.ndarray], label: str, batch_size: int) -> Train:
    """What a node does with a micro-batch that it holds in Arrow, with the guard and the scores."""
    from streamfit.learning.binding import bind
    from streamfit.learning.collectives import Group
    from streamfit.learning.learner import Learner

    settings, count = ModelSettings(label=label, batch_size=batch_size), len(columns[label])
    fields = [
        Column(name, "string" if values.dtype == object else values.dtype.name, values.shape[1:])
        for name, values in columns.items()
    ]
    model, signature = bind(build(), build, fields, settings)
    learner = Learner(model, signature, to_fields(fields), settings, Group(), sync_every=1)
    batch = pa.record_batch({each.name: _in_arrow(columns[each.name]) for each in signature.columns})
    rows = RowQueue(signature.columns)
    rows.add(itertools.repeat(batch))
    xla = learner.choose_loop(rows.take(count), None).xla

    def train() -> None:
        (schedule := Schedule(0, 1, batch_size)).add(count, 0)
        learner.begin(xla)
        while len(step_plan := schedule.take(steps_per_run(signature.columns, 1, batch_size), final=True)):
            learner.run(rows.take(int(step_plan[:, 1].sum())), step_plan, schedule.steps_done - len(step_plan))
        if (trained := learner.finish().trained) != count:
            raise RuntimeError(f"{trained} of {count} rows were trained")

    return train


def _in_arrow(values: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(values.ravel(), values[0].size) if values.ndim > 1 else pa.array(values)


def bare_keras(build: Callable[[], Any], x: np.ndarray, y: np.ndarray, batch_size: int, xla: bool) -> Train:
    """Keras's `train_step` alone, many times in each call, on ready tensors. It drops a last short minibatch."""
    import tensorflow as tf

    model, steps = build(), len(x) // batch_size
    model.optimizer.build(model.trainable_variables)
    x, y = (each[: steps * batch_size].reshape(steps, batch_size, *each.shape[1:]).astype("float32") for each in (x, y))
    calls = [
        (tf.constant(x[first : first + STEPS_A_CALL]), tf.constant(y[first : first + STEPS_A_CALL]))
        for first in range(0, steps, STEPS_A_CALL)
    ]

    @tf.function(jit_compile=xla, input_signature=[tf.TensorSpec((None, *each.shape[1:])) for each in (x, y)])
    def many_steps(inputs: Any, labels: Any) -> None:
        for step in tf.range(tf.shape(inputs)[0]):
            model.train_step((inputs[step], labels[step]))

    def train() -> None:
        for call in calls:
            many_steps(*call)
        model.optimizer.iterations.numpy()  # waits for the last step

    return train


class Loop:
    """A side that is made by `make(*arguments)` in the process with that many threads, and runs there."""

    def __init__(self, threads: int, make: Callable[..., Train], *arguments: Any) -> None:
        self._process, self._key = _process(threads), next(_keys)
        self._process.submit(_make, self._key, make, arguments).result()
        self.cpu_seconds: list[float] = []

    def __call__(self) -> None:
        self.cpu_seconds.append(self._process.submit(_train, self._key).result())

    def close(self) -> None:
        self._process.submit(_drop, self._key).result()


@cache
def limit(
    build: Callable[[], Any], load: Callable[[], tuple[np.ndarray, np.ndarray]], batch_size: int
) -> tuple[str, Loop]:
    """Tries bare Keras with and without XLA, on one thread and on all cores. Returns the fastest, with its name."""
    x, y = load()
    sample = [each[: STEPS_A_CALL * batch_size] for each in (x, y)]
    ways = itertools.product({1, CORES}, (True, False))
    trials = {(threads, xla): Loop(threads, bare_keras, build, *sample, batch_size, xla) for threads, xla in ways}
    best = dict.fromkeys(trials, np.inf)
    for turn in range(8):
        for way, trial in trials.items():
            if turn < 3 or best[way] < 2 * min(best.values()):
                started = time.perf_counter()
                trial()
                best[way] = min(best[way], time.perf_counter() - started)
    threads, xla = min(best, key=best.__getitem__)
    name = f"The limit: {'XLA' if xla else 'no XLA'}, {threads} thread{'s' * (threads > 1)}"
    return name, Loop(threads, bare_keras, build, x, y, batch_size, xla)


@cache
def _process(threads: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, get_context("spawn"), _set_threads, (threads,))


def _set_threads(threads: int) -> None:
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(threads)


def _make(key: int, make: Callable[..., Train], arguments: tuple[Any, ...]) -> None:
    _loops[key] = make(*arguments)


def _train(key: int) -> float:
    started = time.process_time()
    _loops[key]()
    return time.process_time() - started


def _drop(key: int) -> None:
    del _loops[key]
