"""The training program behind a pipe, without Flight or a supervisor. One process serves many jobs."""

import functools
import pickle
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace

import tensorflow as tf
from tensorflow.python.framework.config import disable_op_determinism

from streamfit.protocol.errors import ModelError, StreamfitError
from streamfit.worker import training
from streamfit.worker.row_buffer import RowBuffer


class Node:
    def __init__(self, folder):
        orders = SimpleNamespace(threads=1)
        self.runner = SimpleNamespace(folder=folder, orders=orders, staging=RowBuffer(folder), blobs={})
        self.program = training.Training(self.runner)

    def start(self, **arguments):
        disable_op_determinism()
        self.program = training.Training(self.runner)
        self.program.start(**arguments)

    def put_rows(self, **arguments):
        self.runner.staging.put_rows(**arguments)

    def put_blobs(self, blobs):
        self.runner.blobs.update(blobs)

    def save(self, delta=None):
        return {name: self.runner.blobs.pop(name) for name in self.program.save(delta)}

    def ask(self, question):
        return pickle.loads(question)(self.program.learner)

    def run(self, name, arguments):
        try:
            return (getattr(self, name, None) or getattr(self.program, name))(**arguments)
        except StreamfitError as error:
            return error
        except Exception:
            return ModelError(traceback.format_exc())


if __name__ == "__main__":
    tf.get_logger().setLevel("ERROR")
    # A process can join only one group, so each job gets the same.
    join = functools.cache(training.Group)
    training.Group = lambda rank, addresses: join(rank, tuple(addresses))
    node, pipe = Node(Path(sys.argv[1])), Connection(int(sys.argv[2]))
    while True:
        try:
            request = pipe.recv()
        except EOFError:
            break
        pipe.send(node.run(*request))
