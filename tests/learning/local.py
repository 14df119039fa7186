"""Trains, exports and scores inside the test's own process, which is quicker than asking nodes."""

from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import keras
import numpy as np
import pyarrow as pa

from streamfit.learning.binding import bind
from streamfit.learning.collectives import Group
from streamfit.learning.late_labels import with_late_labels
from streamfit.learning.learner import Learner
from streamfit.learning.models import build_model, takes_features
from streamfit.learning.packing import column_specs, model_inputs, to_columns
from streamfit.learning.roles import column_roles
from streamfit.protocol import training as messages
from streamfit.protocol.schema import to_fields
from streamfit.serving.export_process import export
from streamfit.serving.predict.bundle import Bundle
from streamfit.serving.predict.scorer import Model
from streamfit.worker.rows import RowQueue
from streamfit.worker.trainee import Bind, BoundModel, Load, Migrate, Start, Trainee
from streamfit.worker.training import Training
from streamfit_connectors.filesystems.locations import open_folder
from streamfit_connectors.records.conform import conform, conform_objects
from streamfit_connectors.records.infer import infer_objects
from tests.learning.harness import State, code, settings
from tests.support import chosen_features, write_parts


class _InProcess(Training):
    """The real node program around a job's learner. Messages go straight to its handlers."""

    def __init__(self, job, all_settings):
        class Given(Trainee):
            def build(self):
                return False

            def bind(self, fields, features, late):
                return job.learner, BoundModel(job.signature, job.learner.record)

            def warm_start(self, keras_file):
                raise NotImplementedError

        self.trainee, self._folder = Given, TemporaryDirectory()
        super().__init__(
            SimpleNamespace(folder=Path(self._folder.name), handlers={}, config=SimpleNamespace(host="", token=""))
        )
        self.send(Start(0, [""], None, all_settings))
        self.send(Bind(job.fields))

    def send(self, message, *body):
        return (self.commands | self.runner.handlers)[type(message)](message, *body)


class LocalJob:
    """One worker's job. Records are dictionaries, as JSON would give them."""

    def __init__(self, builder, sample, previous=None, late=None, **keywords):
        """`previous` are the features of a model that this one is to be migrated from."""
        self._all_settings = settings(**keywords)
        self.builder, self.settings = builder, self._all_settings.model
        columns = infer_objects(sample)
        self.fields = to_fields(columns)
        self.features = (
            chosen_features(sample, self._all_settings, previous)
            if takes_features(builder, self._all_settings)
            else None
        )
        self.model, self.signature = bind(self._build(), self._build, columns, self.settings, self.features)
        self.signature = with_late_labels(self.signature, late) if late else self.signature

    def _build(self):
        return build_model(self.builder, self.settings, self.features)

    @cached_property
    def learner(self):
        return Learner(self.model, self.signature, self.fields, self.settings, Group(), 1, self.features)

    @cached_property
    def _send(self):
        return _InProcess(self, self._all_settings).send

    @property
    def roles(self):
        return column_roles(self.model, self.signature)

    def decode(self, records):
        return conform_objects(records, self.signature.columns)

    def reasons(self, records):
        return [reject.reason for reject in self.decode(records).rejects]

    def train(self, records, xla=False):
        return self._run(records, messages.Begin(xla, check_every_step=False))

    def score(self, records, in_training_mode=False):
        return self._run(records, messages.BeginScoring(in_training_mode))

    def _run(self, records, begin):
        rows = self.decode(records).rows
        self._send(messages.OpenAttempt("attempt"))
        self._send(messages.PutRows("attempt", [(0,)], 0), [rows])
        self._send(begin)
        return self._send(messages.Train([messages.SplitAssignment((0,), 0, rows.num_rows, 0)], final=True))

    def state(self, delta=None):
        sizes = self._send(messages.TakeSnapshot("", delta))
        parts = {name: b"".join(self._send(messages.ReadSnapshot("", name, 0, size))) for name, size in sizes.items()}
        return State(self.learner.record, parts)

    def load(self, state):
        for name, data in state.parts.items():
            self._send(messages.WriteFile(name, appends=False), [data])
        self._send(Load(state.record, list(state.parts)))

    def migrate(self, state):
        for name, data in state.parts.items():
            self._send(messages.WriteFile(name, appends=False), [data])
        return self._send(Migrate(state.record, list(state.parts)))

    def predict(self, records):
        """Each output by its name, without an export."""
        queue, rows = RowQueue(self.signature.columns), self.decode(records).rows
        queue.add(iter([rows]))
        columns = to_columns(queue.take(len(rows)), column_specs(self.signature))
        outputs = self.learner.model(model_inputs(self.model, self.signature, columns), training=False)
        return dict(zip(self.signature.outputs, map(np.asarray, keras.tree.flatten(outputs)), strict=True))

    def export(self, out):
        state = self.state()
        export(code(self.builder), self._all_settings, state.record, write_parts(state.parts, out.parent), out, {})
        return out


def predictions(saved_model, records, batch_size=1024):
    """What `predict` gives for records that it must all accept."""
    model = Model(Bundle.read(open_folder(f"file:{saved_model}", None)))
    checked = conform(pa.RecordBatch.from_pylist(records), model.columns)
    assert not checked.rejects
    return model.predict(checked.rows, batch_size).to_pylist()


def assert_same_model(found, expected, tolerance=2e-5):
    for ours, theirs in zip(found.weights, expected.weights, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=tolerance, atol=tolerance, err_msg=theirs.path)


def compiled(inputs, outputs, loss="mse", **options):
    model = keras.Model(inputs, outputs)
    model.compile(keras.optimizers.SGD(0.1), loss, **options)
    return model
