"""What the user's function calls on its node."""

from __future__ import annotations

import getpass
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

from streamfit.protocol.errors import ConfigError
from streamfit.tfos.node.client import written_to
from streamfit.tfos.node.inbox import Inbox

_servers: list[Any] = []
"""TensorFlow cannot stop a server, and complains when one is collected."""


class DataFeed:
    """Reads the rows that Spark feeds to this node.

    With `input_mapping`, from columns to tensors, a row holds the columns in the order of their names, and a batch is
    a dictionary with a list for each tensor.
    """

    def __init__(
        self,
        mgr: Any,
        train_mode: bool = True,
        qname_in: str = "input",
        qname_out: str = "output",
        input_mapping: Mapping[str, str] | None = None,
    ) -> None:
        self.mgr = mgr
        self.train_mode = train_mode
        self.qname_in = qname_in
        self.qname_out = qname_out
        self.done_feeding = False
        self.input_tensors = None if input_mapping is None else [input_mapping[key] for key in sorted(input_mapping)]
        self._inbox: Inbox = mgr.get_queue(qname_in)

    def next_batch(self, batch_size: int) -> Any:
        """Waits for that many rows. It gives fewer at the end of the feed, or of a partition under inference."""
        return self._shaped(self._take(batch_size))

    def synchronous_batches(self, batch_size: int) -> Iterator[Any]:
        """Every row of a training feed, in the same number of batches on every worker, and none of them empty.

        Workers' shares differ by one row at most, and the last batch takes that up: it has 1 to `batch_size` + 1 rows.
        A feed with fewer rows than workers gives no batch. Read the feed in no other way beside this.
        """
        rows: list[Any] = []
        given = 0
        while not self.done_feeding:
            # Two rows beyond a batch show that every other worker has at least one.
            rows += self._take(batch_size + 2 - len(rows))
            if not self.done_feeding:
                yield self._shaped(rows[:batch_size])
                del rows[:batch_size]
                given += batch_size
        everyone_has = len(rows) if self._inbox.smallest_share is None else self._inbox.smallest_share - given
        if everyone_has > batch_size:
            yield self._shaped(rows[:batch_size])
            del rows[:batch_size]
        if everyone_has > 0:
            yield self._shaped(rows)

    def should_stop(self) -> bool:
        return self.done_feeding

    def batch_results(self, results: Iterable[Any]) -> None:
        """Takes one result for each row that has been read, in the same order."""
        self.mgr.get_queue(self.qname_out).give(list(results))

    def terminate(self) -> None:
        """Stops reading. The other workers get the rest of an RDD, and a stream is asked to stop."""
        self.mgr.set("state", "terminating")
        self._inbox.close()
        self.done_feeding = True

    def _take(self, count: int) -> list[Any]:
        rows, ended = self._inbox.take(count, heed_markers=not self.train_mode)
        self.done_feeding = self.done_feeding or ended
        return rows

    def _shaped(self, rows: list[Any]) -> Any:
        if self.input_tensors is None:
            return rows
        return {tensor: [row[index] for row in rows] for index, tensor in enumerate(self.input_tensors)}


def hdfs_path(ctx: Any, path: str) -> str:
    """The path with its scheme. A relative one is under the user's home, or the working directory on a local disk."""
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]*:/", path):
        return path
    if path.startswith("/"):
        return ctx.defaultFS + path
    home = ctx.working_dir if ctx.defaultFS.startswith("file:") else f"/user/{getpass.getuser()}"
    return f"{ctx.defaultFS}{home}/{path}"


def start_cluster_server(ctx: Any, num_gpus: int = 1, rdma: bool = False) -> tuple[Any, Any]:
    """Returns the `tf.train.ClusterSpec` and this node's `tf.distribute.Server`. Its GPUs were chosen at its start."""
    if rdma:
        raise ConfigError("TensorFlow 2 has no RDMA transport. Pass rdma=False.")
    import tensorflow as tf

    release_port(ctx)
    spec = tf.train.ClusterSpec(ctx.cluster_spec)
    _servers.append(tf.distribute.Server(spec, ctx.job_name, ctx.task_index, protocol="grpc"))
    return spec, _servers[-1]


def export_saved_model(sess: Any, export_dir: str, tag_set: str, signatures: Mapping[str, Mapping[str, Any]]) -> None:
    """Saves a `tf.compat.v1` session. Each signature has `inputs` and `outputs` by alias, and a `method_name`."""
    import tensorflow as tf

    saving = tf.compat.v1.saved_model

    def described(tensors: Mapping[str, Any]) -> dict[str, Any]:
        return {alias: saving.build_tensor_info(sess.graph.as_graph_element(each)) for alias, each in tensors.items()}

    sess.graph._unsafe_unfinalize()  # a monitored session locks its graph, and saving adds to it
    with written_to(export_dir) as folder, sess.graph.as_default():
        definitions = {
            key: saving.build_signature_def(
                described(each["inputs"]), described(each["outputs"]), each.get("method_name", key)
            )
            for key, each in signatures.items()
        }
        builder = saving.Builder(str(folder))
        builder.add_meta_graph_and_variables(sess, tag_set.split(","), definitions, clear_devices=True)
        builder.save()


def release_port(ctx: Any) -> None:
    """Frees the port that was held for this node's TensorFlow server."""
    if ctx.tmp_socket is not None:
        ctx.tmp_socket.close()
        ctx.tmp_socket = None


def _moved_to_data_feed(*_: Any, **__: Any) -> NoReturn:
    raise ConfigError("TensorFlowOnSpark withdrew this function. Use the method of TFNode.DataFeed.")


next_batch = batch_results = terminate = _moved_to_data_feed
