"""Stand-ins for the values that the engine passes around, and for the nodes."""

from dataclasses import dataclass
from typing import NamedTuple

from streamfit.protocol.errors import ClusterError
from streamfit.store.manifest import Rows

SOME_ROWS, NO_ROWS = Rows(trained=1), Rows()
PROMOTION = "promotion"
"""In place of a batch's number."""


class Manifest(NamedTuple):
    """A commit, or the account after a batch. A model is the numbers of the batches that it has learned."""

    sequence: int = 0
    next_batch: int = 0
    model: tuple = ()
    batch_rows: Rows = NO_ROWS
    excluded: frozenset = frozenset()
    promotions: int = 0
    migrations: int = 0

    def __repr__(self):
        return f"<commit {self.sequence} before batch {self.next_batch}: {list(self.model)}>"


@dataclass(eq=False)
class PendingBatch:
    number: int
    range: int | None


class TrainedBatch(NamedTuple):
    manifest: Manifest
    has_input: bool = True

    def __repr__(self):
        return f"batch {self.manifest.next_batch - 1}"


class Nodes:
    """One start of the nodes' programs. Whatever they are asked after their loss raises the same error."""

    def __init__(self, has_sound_hosts=True):
        self.has_sound_hosts = has_sound_hosts
        """If not, programs that are started in place die too."""
        self.model = ()
        self.migrations = 0
        """Those of the commit that they last loaded."""
        self.loss = None
        self.is_frozen = False
        self.have_failed = False

    def lose(self, is_frozen=False):
        if not self.loss:
            self.loss, self.is_frozen, self.have_failed = ClusterError("a node is lost"), is_frozen, True

    def __repr__(self):
        return "nodes"
