"""The real training program, made to serve many jobs in one process, and to answer questions about its learner."""

import pickle

import tensorflow as tf
from tensorflow.python.framework.config import disable_op_determinism

from streamfit.cluster.transport import sign
from streamfit.worker import keras_training
from tests.learning.harness import Ask, FetchAnswer


class ReusableTrainee(keras_training.KerasTrainee):
    def build(self):
        disable_op_determinism()
        return super().build()


class Reusable(keras_training.KerasTraining):
    trainee = ReusableTrainee

    def __init__(self, runner):
        super().__init__(runner)
        tf.get_logger().setLevel("ERROR")
        self.commands[Ask] = self._tell

    def _tell(self, ask):
        signed = sign(pickle.loads(ask.question)(self.trainees["model"].learner), ask.key)
        self.runner.handlers[FetchAnswer] = lambda _: [signed]
