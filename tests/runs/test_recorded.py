"""Every recipe gives what the first release gave, in the short runs of tests/stored_runs.py."""

import json

import pytest

import stored_runs
from haiku_models.config import loading

RECORDED = json.loads((stored_runs.FORMAT_1 / "recorded.json").read_text())
# A new run reads that table better now. test_folder.py shows that the stored one goes on as it was.
NAMES = [name for name in stored_runs.RUNS if name != "reread"]


def flat(value, path=()):
    if isinstance(value, dict | list):
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: v for key, own in pairs for k, v in flat(own, (*path, key)).items()}
    return {path: value}


def test_every_recipe_of_that_release_is_recorded():
    recipes = {stored_runs.command(name)[0] for name in RECORDED}
    assert len(recipes) == 25
    assert recipes <= set(loading.recipes())


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_short_run_has_the_identity_losses_metrics_and_predictions_that_it_had(name):
    stored_runs.copy_inputs(".")
    flags = stored_runs.command(name)[1]
    for earlier in {flags.get("init_from"), flags.get("checkpoint_to_evaluate")} - {None}:
        stored_runs.train(earlier)
    found = flat(json.loads(json.dumps(stored_runs.train(name))))
    for path, expected in flat(RECORDED[name]).items():
        if path in {("identity", "init_from"), ("identity", "checkpoint_to_evaluate")}:
            continue  # It hashes weights, whose last bits depend on the processor.
        if "coverage" in str(path[-1]) and "validation" in str(path[-1]):
            continue  # Of so few rows, one lies exactly on the interval's edge.
        if isinstance(expected, str):  # Classes now come in their own type.
            assert str(found[path]) == expected, path
        else:
            assert found[path] == pytest.approx(expected, rel=2e-3, abs=1e-5, nan_ok=True), path
