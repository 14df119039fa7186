"""Spark ML params, each with its `set...` and `get...` methods."""

from __future__ import annotations

import argparse
import copy
from collections.abc import Callable, Iterator
from typing import Any

from pyspark.ml.param import Param, Params, TypeConverters

from streamfit.protocol.errors import ConfigError


class TFTypeConverters:
    @staticmethod
    def toDict(value: Any) -> dict[Any, Any]:
        if not isinstance(value, dict):
            raise TypeError(f"{value!r} is not a dictionary")
        return value


def _param(name: str, meaning: str, convert: Callable[[Any], Any]) -> tuple[Any, Any, Any]:
    """The param, its setter and its getter."""
    return (
        Param(Params._dummy(), name, meaning, convert),
        lambda self, value: self._set(**{name: value}),
        lambda self: self.getOrDefault(name),
    )


_INT, _TEXT, _FLAG = TypeConverters.toInt, TypeConverters.toString, TypeConverters.toBoolean
_DICT = TFTypeConverters.toDict


class HasBatchSize(Params):
    batch_size, setBatchSize, getBatchSize = _param("batch_size", "rows in a batch", _INT)


class HasClusterSize(Params):
    cluster_size, setClusterSize, getClusterSize = _param("cluster_size", "nodes in all roles", _INT)


class HasEpochs(Params):
    epochs, setEpochs, getEpochs = _param("epochs", "passes over the rows", _INT)


class HasExportDir(Params):
    export_dir, setExportDir, getExportDir = _param("export_dir", "where the SavedModel is", _TEXT)


class HasGraceSecs(Params):
    grace_secs, setGraceSecs, getGraceSecs = _param("grace_secs", "as for TFCluster.shutdown", _INT)


class HasInputMapping(Params):
    input_mapping, setInputMapping, getInputMapping = _param("input_mapping", "from columns to tensors", _DICT)


class HasInputMode(Params):
    input_mode, _setInputMode, getInputMode = _param("input_mode", "always InputMode.SPARK", _INT)

    def setInputMode(self, value: int) -> Any:
        if value != 1:
            raise ConfigError("A pipeline feeds a DataFrame, so it has only InputMode.SPARK.")
        return self._setInputMode(value)


class HasMasterNode(Params):
    master_node, setMasterNode, getMasterNode = _param("master_node", "the lead worker's job name", _TEXT)


class HasModelDir(Params):
    model_dir, setModelDir, getModelDir = _param("model_dir", "where checkpoints and logs go", _TEXT)


class HasNumPS(Params):
    num_ps, setNumPS, getNumPS = _param("num_ps", "parameter servers", _INT)
    driver_ps_nodes, setDriverPSNodes, getDriverPSNodes = _param("driver_ps_nodes", "run them by the driver", _FLAG)


class HasOutputMapping(Params):
    output_mapping, setOutputMapping, getOutputMapping = _param("output_mapping", "from tensors to columns", _DICT)


class HasProtocol(Params):
    protocol, setProtocol, getProtocol = _param("protocol", "passed on to the function", _TEXT)


class HasReaders(Params):
    readers, setReaders, getReaders = _param("readers", "passed on to the function", _INT)


class HasSignatureDefKey(Params):
    signature_def_key, setSignatureDefKey, getSignatureDefKey = _param("signature_def_key", "what to call", _TEXT)


class HasSteps(Params):
    steps, setSteps, getSteps = _param("steps", "passed on to the function", _INT)


class HasTagSet(Params):
    tag_set, setTagSet, getTagSet = _param("tag_set", "the graph's tags, joined by commas", _TEXT)


class HasTensorboard(Params):
    tensorboard, setTensorboard, getTensorboard = _param("tensorboard", "serve model_dir's logs", _FLAG)


class HasTFRecordDir(Params):
    tfrecord_dir, setTFRecordDir, getTFRecordDir = _param("tfrecord_dir", "passed on to the function", _TEXT)


class Namespace:
    """Attributes from a dictionary or another namespace. A list is kept as `argv`."""

    argv: list[str] | None = None

    def __init__(self, d: Any) -> None:
        if isinstance(d, list):
            self.argv = d
        elif isinstance(d, dict | Namespace | argparse.Namespace):
            vars(self).update(d if isinstance(d, dict) else vars(d))
        else:
            raise ConfigError(f"`tf_args` must be a namespace, a dictionary or a list, not {type(d).__name__}.")

    def __iter__(self) -> Iterator[str]:
        return iter(self.argv or vars(self))

    def __eq__(self, other: object) -> bool:
        return vars(self) == vars(other) if isinstance(other, Namespace | argparse.Namespace) else self.argv == other

    def __repr__(self) -> str:
        return f"Namespace({', '.join(f'{key}={value!r}' for key, value in sorted(vars(self).items()))})"


class TFParams(Params):
    args: Any = None

    def merge_args_params(self) -> Any:
        """A copy of `args`, in which every param, even a default, replaces an argument of its name."""
        merged = copy.copy(self.args)
        vars(merged).update({each.name: self.getOrDefault(each) for each in self.params if self.isDefined(each)})
        return merged
