"""Ready-made models. The names in `__all__` are public, and each has a file that can be copied and changed."""

from streamfit.models.cross_network import dcn
from streamfit.models.default import auto
from streamfit.models.regression import linear

__all__ = ["auto", "dcn", "linear"]
