import pickle

import pytest

from haiku_models.errors import DivergedError, Interrupted
from haiku_models.stores.retries import RefusedError


@pytest.mark.parametrize(
    "error",
    [
        DivergedError(7, 1, "the loss", ["Lower the learning rate."]),
        Interrupted("Saved at step 3.", 15),
        RefusedError("s3://bucket/data.csv", "read", "HTTP 403", "Check the credentials."),
    ],
)
def test_an_error_survives_the_pickling_by_which_a_worker_process_returns_it(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
