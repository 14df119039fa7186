import pytest

from streamfit.engine.policies import one_class
from streamfit.protocol.training import LabelCount


@pytest.mark.parametrize(
    ("count", "is_flagged"),
    [
        (LabelCount(2307, 2307, 1), True),
        (LabelCount(0, 9300, 0.2), True),
        (LabelCount(0, 9300, 0.001), False),
        (LabelCount(0, 9300, 0), False),
        (LabelCount(1, 9300, 0.2), False),
        (LabelCount(50, 50, 0.2), False),
    ],
)
def test_a_batch_of_one_class_is_flagged_unless_chance_explains_it(count, is_flagged):
    flagged, warning = one_class.observe(0, {"clicked": count})

    assert (flagged, "use [labels]" in warning) == (is_flagged, is_flagged)


def test_the_warning_comes_each_time_that_the_count_has_doubled():
    warned = [before + 1 for before in range(20) if one_class.observe(before, {"y": LabelCount(0, 999, 0.5)})[1]]

    assert warned == [1, 2, 4, 8, 16]
