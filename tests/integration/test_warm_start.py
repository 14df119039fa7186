"""A job with no commit begins from the weights of a `.keras` file."""

from functools import partial

import numpy as np
import pytest

from streamfit import ConfigError
from tests import models
from tests.integration.harness import drop, id_csv, weights


@pytest.mark.long
def test_a_new_job_begins_from_the_file_and_a_restart_ignores_it(train_backlog, drops, checkpoint, tmp_path):
    build, file = partial(models.tally, 4), tmp_path / "earlier.keras"
    drop(drops, "0.csv", id_csv([0, 1, 1]))
    with pytest.raises(ConfigError, match=r"earlier\.keras cannot be read"):
        train_backlog(build, warm_start=file)
    earlier = build()
    earlier.set_weights([np.array([[10], [20], [30], [40]])])
    earlier.save(file)

    train_backlog(build, warm_start=file, workers=2)
    file.unlink()
    drop(drops, "1.csv", id_csv([3]))
    train_backlog(build, warm_start=file)

    assert weights(checkpoint)[0].ravel().tolist() == [9, 18, 30, 39]
