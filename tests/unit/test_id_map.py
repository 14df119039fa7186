"""Which row each id gets."""

from collections import Counter

import numpy as np
import pytest

from streamfit.layers.id_index import NO_ID
from streamfit.layers.id_map import DEFAULT, FIRST_ROW, NOTHING, IdMap


def sight(known, *steps, rows=1):
    """Each step's rows as lists, and the rows that are freed before each."""
    counts = np.array([len(each) for each in steps])
    found, freed = known.sight(
        np.array([*(x for each in steps for x in each)], np.int64), counts, np.full(len(steps), rows)
    )
    return [each.tolist() for each in np.split(found, counts.cumsum()[:-1])], {k: sorted(v) for k, v in freed.items()}


def held(known):
    return set(known.contents()[0].tolist())


def test_an_id_shares_the_default_row_until_its_last_needed_sighting():
    known = IdMap(4, min_count=3)

    rows, _ = sight(known, [7, 0, NO_ID], [7, -5, -5, -5], [7], [7, -5, 0])

    assert rows == [[DEFAULT, DEFAULT, NOTHING], [DEFAULT, -2, -2, -2], [-3], [3, 2, DEFAULT]]
    assert known.find(np.array([7, 0, 99, NO_ID])).tolist() == [3, DEFAULT, DEFAULT, NOTHING]
    assert known.totals() == {"size": 2, "capacity": 4, "admissions": 2, "evictions": 0, "expirations": 0}


def test_a_table_fills_to_its_capacity_and_then_gives_up_its_rarest_oldest_id():
    known = IdMap(3)
    sight(known, [1, 1, 1, 1, 1], [2], [3])
    assert held(known) == {1, 2, 3}

    rows, freed = sight(known, [4])

    assert (held(known), rows, freed) == ({1, 3, 4}, [[-3]], {0: [3]})
    assert known.totals()["evictions"] == 1


def test_a_step_with_more_new_ids_than_rows_keeps_those_that_it_uses():
    known = IdMap(2)
    sight(known, [9])

    assert sight(known, [9, 1, 2, 3])[0] == [[2, -3, DEFAULT, DEFAULT]]


def test_an_id_expires_by_rows_and_must_then_be_admitted_anew():
    known = IdMap(4, min_count=2, expire_after=80)
    sight(known, [1, 1, 2, 2, 3], rows=10)
    sight(known, *[[2]] * 8, rows=10)
    assert held(known) == {1, 2}

    rows, freed = sight(known, [1, 3], rows=10)

    assert (held(known), rows, freed) == ({2}, [[DEFAULT, DEFAULT]], {0: [2]})
    assert known.totals()["expirations"] == 1


def random_case(seed):
    random = np.random.default_rng(seed)
    settings = int(random.choice([1, 5, 40, 300])), int(random.integers(1, 4)), random.choice([None, 3, 60])
    ids = np.append(random.integers(-(2**62), 2**62, 400), [NO_ID, 0])
    steps = [ids[-(len(ids) ** random.random(random.integers(0, 25))).astype(int)].tolist() for _ in range(80)]
    return random, settings, steps


@pytest.mark.parametrize("seed", range(40))
def test_the_outcome_depends_on_no_grouping_of_steps_no_order_within_one_and_no_restart(seed):
    random, settings, steps = random_case(seed)
    whole, pieces = IdMap(*settings), IdMap(*settings)
    expected, expected_freed = sight(whole, *steps)

    saved = pieces.entries.copy()
    for number, step in enumerate(steps):
        (rows,), freed = sight(pieces, step[::-1])
        assert (rows[::-1], freed.get(0)) == (expected[number], expected_freed.get(number))
        if random.random() < 0.2:
            saved[pieces.unsaved] = pieces.entries[pieces.unsaved]
            counters, pieces = pieces.counters, IdMap(*settings)
            pieces.entries[:], pieces.counters[:] = saved, counters
            pieces.reindex()

    assert np.array_equal(pieces.entries, whole.entries)
    assert pieces.totals() == whole.totals()


@pytest.mark.parametrize("seed", range(40))
def test_no_row_passes_to_another_id_without_being_freed(seed):
    _, (capacity, min_count, expire_after), steps = random_case(seed)
    known, owners, seen = IdMap(capacity, min_count, expire_after), {}, Counter()
    all_rows, freed = sight(known, *steps)

    for number, (ids, rows) in enumerate(zip(steps, all_rows, strict=True)):
        for row in freed.get(number, ()):
            seen[owners.pop(row)] = 0
        seen.update(ids)
        for id_, row in zip(ids, rows, strict=True):
            if abs(row) >= FIRST_ROW:
                assert (owners.setdefault(-row, id_) if row < 0 else owners[row]) == id_
                assert seen[id_] >= min_count
            elif id_ != NO_ID:
                assert id_ not in owners.values()
                assert seen[id_] < min_count or capacity < 300 or expire_after

    assert len(set(owners.values())) == len(owners) == known.totals()["size"] <= capacity
    assert dict(zip(*reversed([each.tolist() for each in known.contents()]), strict=True)) == owners
