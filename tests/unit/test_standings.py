"""How challengers and rollbacks are put into words."""

from streamfit.cli.standings import model_table, spell_challengers, spell_undone
from streamfit.store.manifest import NOTHING, ModelRecord
from streamfit.store.watches import Comparison, Differences


def record(width):
    return ModelRecord.model_construct(fingerprint={"weights": [["dense/kernel", f"[{width}]"]]})


ALONE = NOTHING.with_account("model", model=record(2), recent_scores={"loss": 0.5})


def with_rival(blocks=0, bound=None):
    compared = Comparison(judged=Differences(blocks=blocks, rows=256 * blocks, mean=-0.1), bound=bound)
    return ALONE.with_account("rival", model=record(3), recent_scores={"loss": 0.4}, comparison=compared)


def test_a_difference_has_its_bound_or_the_rows_until_there_is_one():
    assert [" ".join(model_table(with_rival(*each))[2].split()) for each in [(0,), (38,), (50, 0.02)]] == [
        "rival challenger 0.4 not compared yet",
        "rival challenger 0.4 -0.1 ± ? over 9,728 rows; a bound after 512 more",
        "rival challenger 0.4 -0.1 ± 0.02 over 12,800 rows",
    ]
    assert spell_challengers(with_rival(50, 0.02)) == "[rival -0.1 ± 0.02]"
    assert model_table(ALONE) == []


def test_a_rollback_says_that_it_undoes_a_promotion_a_challenger_or_a_migration():
    assert list(spell_undone(with_rival(), with_rival())) == []
    assert list(spell_undone(with_rival().with_champion("rival"), ALONE)) == [
        "The champion is model again, and no longer rival.",
        "rival had no state then. If it is still in the job, it begins from the champion's.",
    ]
    (migrated,) = spell_undone(ALONE.with_account("model", model=record(4)), ALONE)
    assert migrated.startswith("model was another model then. Put the job's files back")
