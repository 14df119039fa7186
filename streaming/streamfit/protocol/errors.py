"""The errors that end a run. Each class says what failed, whether that may pass, and the command's exit status."""

from enum import StrEnum


class Domain(StrEnum):
    """What has failed. The values label `streamfit_retries_total`."""

    SOURCE = "source"
    CLUSTER = "cluster"
    STORE = "storage"
    MODEL = "model"
    CONFIGURATION = "configuration"


class StreamfitError(Exception):
    """The base of every error that streamfit raises."""

    exit_status = 1
    domain = Domain.CONFIGURATION
    is_transient = False


class ConfigError(StreamfitError):
    """A setting is wrong, or does not fit the cluster or the checkpoint. Running again will not help."""

    exit_status = 2


class TooFewSlots(ConfigError):
    """Spark cannot hold the nodes. At the start that is final; later, lost executors may return."""

    domain = Domain.CLUSTER
    is_transient = True


class InputError(StreamfitError):
    """The source cannot be used as it is. Nothing of the batch was committed."""

    exit_status = 2
    domain = Domain.SOURCE


class FeedTimeout(StreamfitError):
    """No data came within `feed_timeout`. Everything before that is committed."""

    exit_status = 3
    domain = Domain.SOURCE


class Superseded(StreamfitError):
    """Another driver has opened the checkpoint, so this one can no longer commit."""

    exit_status = 4
    domain = Domain.STORE


class ModelError(StreamfitError):
    """The user's code raised, or the model cannot be kept finite."""

    domain = Domain.MODEL
    is_transient = True


class Diverged(ModelError):
    """The model's state is not finite, and the same rows would give the same result again."""

    is_transient = False


class ClusterError(StreamfitError):
    """A node or a Spark job failed, more often than the retry budget allows."""

    domain = Domain.CLUSTER
    is_transient = True


class OutOfMemory(ClusterError):
    """A node could not allocate what one model needs."""


class SourceError(ClusterError):
    """The source could not be read, more often than the retry budget allows."""

    domain = Domain.SOURCE


class CheckpointError(StreamfitError):
    """The checkpoint store could not be read or written."""

    domain = Domain.STORE


class StorageError(CheckpointError, OSError):
    """A directory could not be written. The message is one line, which names it and its setting."""

    is_transient = True


def transient_domain(error: BaseException) -> Domain | None:
    """The domain of a failure that may pass, or None for one that will not."""
    if isinstance(error, StreamfitError):
        return error.domain if error.is_transient else None
    return Domain.STORE if isinstance(error, OSError) else None
