"""Every recipe gives what the latest release gave, in the short runs of tests/stored_runs.py."""

import pytest

import haiku_models as hm
import stored_runs
from haiku_models.config import loading
from stored_runs import LATEST, RUNS, differences


def test_every_recipe_is_recorded():
    recorded = stored_runs.recorded()[LATEST]
    assert {stored_runs.command(name)[0] for name in recorded} == set(loading.recipes())


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS[LATEST])
def test_a_new_run_has_the_recorded_identity_losses_metrics_and_predictions(name):
    stored_runs.copy_inputs()
    for earlier in stored_runs.earlier_runs(name):
        stored_runs.copy_run(earlier)
    found = stored_runs.train(name) | {"predictions": stored_runs.predict(hm.load(name), name)}
    found["going_on"] = stored_runs.go_on(name)
    assert differences(found, stored_runs.recorded()[LATEST][name]) == []
