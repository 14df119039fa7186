"""What decides a value's row, in a form that a checkpoint can keep, and where each row is after a change."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np

from streamfit.learning.migration.axes import numbered_repeats

Vocabulary = dict[str, Any]
"""Has `words` and the `unknown` token; or a hash's `bins`, `salt` and `mask`; or the `bounds` of buckets."""


def vocabulary_of(layer: keras.Layer) -> Vocabulary:
    if isinstance(layer, keras.layers.Hashing):
        config = layer.get_config()
        return {"bins": config["num_bins"], "salt": str(config["salt"]), "mask": str(config["mask_value"])}
    if isinstance(layer, keras.layers.Discretization):
        return {"bounds": [float(each) for each in layer.bin_boundaries or ()]}
    return {
        "words": [str(each) for each in layer.get_vocabulary()],
        "unknown": str(getattr(layer, "oov_token", "[UNK]")),
    }


def earlier_rows(old: Vocabulary, new: Vocabulary) -> tuple[np.ndarray, bool]:
    """For each row, the one that its values had, or -1. Also whether every value gets the same vector as before."""
    if "words" in old and "words" in new:
        places = {word: place for place, word in enumerate(numbered_repeats(old["words"]))}
        unknown = places.get((old.get("unknown", ""), 0), -1)
        words = numbered_repeats(new["words"])
        is_exact = places.keys() <= set(words) and (len(words) == len(places) or (old.get("unknown"), 1) not in places)
        return np.array([places.get(word, unknown) for word in words], np.int64), is_exact
    if "bounds" in old and "bounds" in new:
        rows = np.searchsorted(old["bounds"], [-np.inf, *new["bounds"]], side="right")
        return rows, set(old["bounds"]) <= set(new["bounds"])
    if "bins" in old and "bins" in new and (old["salt"], old["mask"]) == (new["salt"], new["mask"]):
        first = int(new["mask"] != "None")
        if (new["bins"] - first) % (old["bins"] - first) == 0:  # a hash's remainder then tells the earlier one
            return np.append(np.arange(first), first + np.arange(new["bins"] - first) % (old["bins"] - first)), True
    return np.empty(0, np.int64), False
