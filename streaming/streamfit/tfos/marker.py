"""Items that can be put on a feed's queue between its rows."""


class Marker:
    """The base of those items."""


class EndPartition(Marker):
    """Makes a feed that is not in `train_mode` give out its rows at once, however few."""
