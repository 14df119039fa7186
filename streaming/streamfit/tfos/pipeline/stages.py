"""The estimator and the model."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from pyspark.ml import Estimator, Model
from pyspark.sql import DataFrame, types

from streamfit.ingest.frames import quoted
from streamfit.protocol.errors import ConfigError
from streamfit.serving.predict.bundle import ModelPath
from streamfit.serving.predict.loading import ask_executor
from streamfit.tfos import TFCluster, TFParallel
from streamfit.tfos.pipeline import params
from streamfit.tfos.pipeline.params import Namespace, TFParams
from streamfit.tfos.tasks.scoring import RowScorer


class TFEstimator(
    Estimator["TFModel"],
    TFParams,
    params.HasInputMapping,
    params.HasClusterSize,
    params.HasNumPS,
    params.HasInputMode,
    params.HasMasterNode,
    params.HasProtocol,
    params.HasGraceSecs,
    params.HasTensorboard,
    params.HasModelDir,
    params.HasExportDir,
    params.HasTFRecordDir,
    params.HasBatchSize,
    params.HasEpochs,
    params.HasReaders,
    params.HasSteps,
):
    """Feeds the mapped columns, in the order of their names, to `train_fn` on a cluster of its own."""

    def __init__(
        self, train_fn: Callable[[Any, Any], Any], tf_args: Any, export_fn: Callable[[Any], Any] | None = None
    ) -> None:
        super().__init__()
        self.train_fn = train_fn
        self.export_fn = export_fn
        self.args = Namespace(tf_args)
        self._setDefault(input_mapping={}, input_mode=TFCluster.InputMode.SPARK, batch_size=100, epochs=1, steps=1000)
        self._setDefault(cluster_size=1, num_ps=0, driver_ps_nodes=False, master_node="chief", protocol="grpc")
        self._setDefault(model_dir=None, export_dir=None, tfrecord_dir=None)
        self._setDefault(tensorboard=False, readers=1, grace_secs=30)

    def _fit(self, dataset: DataFrame) -> TFModel:
        args = self.merge_args_params()
        context = dataset.sparkSession.sparkContext
        rows = _mapped_columns(dataset, args.input_mapping).rdd
        tf_args = self.args.argv or args
        cluster = TFCluster.run(
            context,
            self.train_fn,
            tf_args,
            args.cluster_size,
            args.num_ps,
            args.tensorboard,
            TFCluster.InputMode.SPARK,
            args.model_dir,
            args.driver_ps_nodes,
            args.master_node,
        )
        try:
            cluster.train(rows, args.epochs)
        except BaseException:
            cluster._abandon()
            raise
        cluster.shutdown(grace_secs=args.grace_secs)
        if export := self.export_fn:
            TFParallel.run(context, partial(_call_export, export), tf_args, 1)
        return self._copyValues(TFModel(self.args))


class TFModel(
    Model,
    TFParams,
    params.HasInputMapping,
    params.HasOutputMapping,
    params.HasBatchSize,
    params.HasModelDir,
    params.HasExportDir,
    params.HasSignatureDefKey,
    params.HasTagSet,
):
    """Scores rows on the executors with the SavedModel at `export_dir`. The result has only the output columns."""

    def __init__(self, tf_args: Any) -> None:
        super().__init__()
        self.args = Namespace(tf_args)
        self._setDefault(input_mapping={}, output_mapping={}, batch_size=100)
        self._setDefault(model_dir=None, export_dir=None, signature_def_key=None, tag_set=None)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        args = self.merge_args_params()
        if not args.export_dir:
            raise ConfigError("TFModel needs a SavedModel: call setExportDir.")
        context = dataset.sparkSession.sparkContext
        columns = _mapped_columns(dataset, args.input_mapping)
        scorer = RowScorer(
            context.broadcast(ModelPath(args.export_dir, context).latest()),
            args.tag_set,
            args.signature_def_key,
            [args.input_mapping[column] for column in sorted(args.input_mapping)],
            dict(sorted(args.output_mapping.items())),
        )
        fields = ask_executor(context, scorer.describe, f"The SavedModel at {args.export_dir}")
        scored = columns.rdd.mapPartitions(partial(scorer.score, batch_size=args.batch_size))
        return dataset.sparkSession.createDataFrame(scored, types.StructType(fields), verifySchema=False)


def _call_export(export: Callable[[Any], Any], arguments: Any, _: Any) -> None:
    export(arguments)


def _mapped_columns(dataset: DataFrame, mapping: dict[str, str]) -> DataFrame:
    if not mapping:
        raise ConfigError("Say which columns feed which tensors, with setInputMapping.")
    return dataset.select(*(quoted(name) if name in dataset.columns else name for name in sorted(mapping)))
