import pytest

from streamfit import ConfigError
from streamfit.config.keywords import settings_from_keywords
from streamfit.config.lineup import with_challengers
from streamfit.config.sources import parse_backfill, parse_source

SETTINGS = settings_from_keywords(
    {"label": "y", "checkpoint": "c", "seed": 4, "options": {"rate": 1, "units": 2}, "features": {"a": "id"}}
)


def test_a_challengers_keys_are_laid_over_the_models_and_its_options_only_for_the_same_builder():
    challengers = {"wider": {"options": {"units": 8}, "features": {"b": "text"}}, "other": {"builder": "g", "seed": 5}}

    models = with_challengers("f", SETTINGS, challengers)

    found = {
        name: (builder, each.model.options, each.model.seed, list(each.features))
        for name, (builder, each) in models.items()
    }
    assert found == {
        "model": ("f", {"rate": 1, "units": 2}, 4, ["a"]),
        "wider": ("f", {"rate": 1, "units": 8}, 4, ["a", "b"]),
        "other": ("g", {}, 5, ["a"]),
    }


@pytest.mark.parametrize(
    ("challengers", "message"),
    [
        ({"a": {"sed": 1}}, "challengers.a.sed: unknown key. Did you mean `seed`"),
        ({"a": {"label": "z"}}, "challengers.a.label: must name the same columns"),
        ({"a": {"spike_factor": 3}}, "applies to the whole job"),
        ({"model": {}}, "neither model nor champion"),
        ({"../a": {}}, "a name has letters"),
        ({"seed": 1}, r"written \[challengers.NAME\]"),
    ],
)
def test_a_mistake_in_a_challenger_is_named(challengers, message):
    with pytest.raises(ConfigError, match=message):
        with_challengers("f", SETTINGS, challengers)


@pytest.mark.parametrize(
    ("parse", "keys", "message"),
    [
        (parse_source, {"path": "a", "clean": "archive"}, "go together"),
        (parse_source, {"path": "a", "clean_after": "1h"}, "needs clean ="),
        (parse_source, {"path": "a", "kind": "dstream", "clean": "delete"}, "keeps no record"),
        (parse_backfill, {"path": "a", "clean": "delete"}, "left as it is"),
        (parse_backfill, {"topics": ["a"]}, "needs the `path`"),
        (parse_backfill, {"path": "a", "formt": "csv"}, "backfill.formt: unknown key"),
    ],
)
def test_keys_of_a_directory_that_contradict_each_other_are_refused(parse, keys, message):
    with pytest.raises(ConfigError, match=message):
        parse(keys)
