"""Spark ML params, each with its `set...` and `get...` methods."""

from __future__ import annotations

import argparse
import copy
from collections.abc import Callable, Iterator
from typing import Any

from pyspark.ml.param import Param, Params, TypeConverters

from streamfit.protocol.errors import ConfigError


class TFTypeConverters:
    """The converter for params that Spark ML has none for."""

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


def _mixin(title: str, name: str, meaning: str, convert: Callable[[Any], Any]) -> Any:
    """Makes the class `Has<title>`, with the param `name` and the methods `set<title>` and `get<title>`."""
    members = dict(zip((name, f"set{title}", f"get{title}"), _param(name, meaning, convert), strict=True))
    members |= {"__doc__": f"The param `{name}`: {meaning}.", "__module__": __name__}
    return type(f"Has{title}", (Params,), members)


_INT, _TEXT, _FLAG = TypeConverters.toInt, TypeConverters.toString, TypeConverters.toBoolean
_DICT = TFTypeConverters.toDict


HasBatchSize = _mixin("BatchSize", "batch_size", "rows in a batch", _INT)
HasClusterSize = _mixin("ClusterSize", "cluster_size", "nodes in all roles", _INT)
HasEpochs = _mixin("Epochs", "epochs", "passes over the rows", _INT)
HasExportDir = _mixin("ExportDir", "export_dir", "where the SavedModel is", _TEXT)
HasGraceSecs = _mixin("GraceSecs", "grace_secs", "as for TFCluster.shutdown", _INT)
HasInputMapping = _mixin("InputMapping", "input_mapping", "from columns to tensors", _DICT)
HasMasterNode = _mixin("MasterNode", "master_node", "the lead worker's job name", _TEXT)
HasModelDir = _mixin("ModelDir", "model_dir", "where checkpoints and logs go", _TEXT)
HasOutputMapping = _mixin("OutputMapping", "output_mapping", "from tensors to columns", _DICT)
HasProtocol = _mixin("Protocol", "protocol", "passed on to the function", _TEXT)
HasReaders = _mixin("Readers", "readers", "passed on to the function", _INT)
HasSignatureDefKey = _mixin("SignatureDefKey", "signature_def_key", "what to call", _TEXT)
HasSteps = _mixin("Steps", "steps", "passed on to the function", _INT)
HasTagSet = _mixin("TagSet", "tag_set", "the graph's tags, joined by commas", _TEXT)
HasTensorboard = _mixin("Tensorboard", "tensorboard", "serve model_dir's logs", _FLAG)
HasTFRecordDir = _mixin("TFRecordDir", "tfrecord_dir", "passed on to the function", _TEXT)


class HasInputMode(Params):
    """The param `input_mode`, which can only be InputMode.SPARK."""

    input_mode, _setInputMode, getInputMode = _param("input_mode", "always InputMode.SPARK", _INT)

    def setInputMode(self, value: int) -> Any:
        if value != 1:
            raise ConfigError("A pipeline feeds a DataFrame, so it has only InputMode.SPARK.")
        return self._setInputMode(value)


class HasNumPS(Params):
    """The params `num_ps` and `driver_ps_nodes`."""

    num_ps, setNumPS, getNumPS = _param("num_ps", "parameter servers", _INT)
    driver_ps_nodes, setDriverPSNodes, getDriverPSNodes = _param("driver_ps_nodes", "run them by the driver", _FLAG)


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
    """A stage's params, together with the `args` that its function is given."""

    args: Any = None

    def merge_args_params(self) -> Any:
        """A copy of `args`, in which every param, even a default, replaces an argument of its name."""
        merged = copy.copy(self.args)
        vars(merged).update({each.name: self.getOrDefault(each) for each in self.params if self.isDefined(each)})
        return merged
