"""The `ctx` that the user's function is given."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from streamfit.tfos import TFNode
from streamfit.tfos.node.client import current_client
from streamfit.tfos.node.synced import SyncedFolders

WORKER_JOBS = ("chief", "master", "worker")


class TFNodeContext:
    """A node's role in the cluster, and its way to the feed and to Hadoop files."""

    def __init__(
        self,
        executor_id: int = 0,
        job_name: str = "",
        task_index: int = 0,
        cluster_spec: Mapping[str, list[str]] | None = None,
        defaultFS: str = "file://",
        working_dir: str = ".",
        mgr: Any = None,
        tmp_socket: Any = None,
    ) -> None:
        self.executor_id = self.worker_num = executor_id
        self.job_name = job_name
        self.task_index = task_index
        self.cluster_spec = dict(cluster_spec or {})
        self.num_workers = sum(len(self.cluster_spec.get(job, ())) for job in WORKER_JOBS)
        self.defaultFS = defaultFS
        self.working_dir = working_dir
        self.mgr = mgr
        self.tmp_socket = tmp_socket
        self._synced = SyncedFolders(current_client)

    def absolute_path(self, path: str) -> str:
        return TFNode.hdfs_path(self, path)

    def start_cluster_server(self, num_gpus: int = 1, rdma: bool = False) -> tuple[Any, Any]:
        return TFNode.start_cluster_server(self, num_gpus, rdma)

    def export_saved_model(self, sess: Any, export_dir: str, tag_set: str, signatures: Mapping[str, Any]) -> None:
        TFNode.export_saved_model(sess, export_dir, tag_set, signatures)

    def get_data_feed(
        self,
        train_mode: bool = True,
        qname_in: str = "input",
        qname_out: str = "output",
        input_mapping: Mapping[str, str] | None = None,
    ) -> TFNode.DataFeed:
        return TFNode.DataFeed(self.mgr, train_mode, qname_in, qname_out, input_mapping)

    def release_port(self) -> None:
        TFNode.release_port(self)

    def synced_dir(self, path: str) -> str:
        """A local directory with the files of a Hadoop path, which TensorFlow cannot open itself.

        Changes go back to the path every few seconds, at `sync`, and when the function ends.
        """
        return str(self._synced.open(self.absolute_path(path)))

    def sync(self) -> None:
        """Returns when every change in the synced directories is on its Hadoop path."""
        self._synced.sync()
