"""Trains, exports and scores inside the test's own process, which is quicker than asking nodes."""

import keras
import numpy as np
import pyarrow as pa

from streamfit.learning.binding import bind
from streamfit.learning.collectives import Group
from streamfit.learning.learner import Learner
from streamfit.learning.models import build_model
from streamfit.learning.roles import column_roles
from streamfit.protocol.schedule import Schedule
from streamfit.protocol.schema import to_fields
from streamfit.serving.export_process import export
from streamfit.serving.predict.bundle import Bundle
from streamfit.serving.predict.scorer import Model
from streamfit.store.tensor_files import TensorFile
from streamfit.worker.rows import RowQueue
from streamfit_connectors.filesystems.locations import open_folder
from streamfit_connectors.records.conform import conform, conform_objects
from streamfit_connectors.records.infer import infer_objects
from tests.learning.harness import State, code, settings
from tests.support import arrays_of, write_parts


class LocalJob:
    """One worker's job. Records are dictionaries, as JSON would give them."""

    def __init__(self, builder, sample, **keywords):
        self.builder, self.settings = builder, settings(**keywords).model
        columns = infer_objects(sample)
        self.fields = to_fields(columns)
        self.model, self.signature = bind(self._build(), self._build, columns, self.settings)
        self._learner = None

    def _build(self):
        return build_model(self.builder, self.settings.seed)

    @property
    def learner(self):
        self._learner = self._learner or Learner(self.model, self.signature, self.fields, self.settings, Group(), 1)
        return self._learner

    @property
    def roles(self):
        return column_roles(self.model, self.signature)

    def decode(self, records):
        return conform_objects(records, self.signature.columns)

    def reasons(self, records):
        return [reject.reason for reject in self.decode(records).rejects]

    def train(self, records, xla=False):
        self.learner.begin(xla)
        return self._run(records)

    def score(self, records, in_training_mode=False):
        self.learner.begin_scoring(in_training_mode)
        return self._run(records)

    def _run(self, records):
        rows = self.decode(records).rows
        (queue := RowQueue(self.signature.columns)).add(iter([rows]))
        (schedule := Schedule(0, 1, self.settings.batch_size)).add(rows.num_rows, 0)
        self.learner.run(queue.take(rows.num_rows), schedule.take(rows.num_rows, final=True), 0)
        return self.learner.finish()

    def state(self, delta=None):
        files = {name: TensorFile(arrays) for name, arrays in self.learner.freeze(delta).items()}
        return State(self.learner.record, {name: file.read(0, file.size) for name, file in files.items()})

    def load(self, state):
        self.learner.load(state.record, arrays_of(state.parts))

    def export(self, out):
        state = self.state()
        export(code(self.builder), self.settings, state.record, write_parts(state.parts, out.parent), out, {})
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
