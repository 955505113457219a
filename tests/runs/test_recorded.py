"""Every recipe gives what the first release gave, in the short runs of tests/stored_runs.py."""

import json
import shutil

import pytest

import stored_runs
from haiku_models.config import loading
from haiku_models.config.resolve import resolve
from haiku_models.launch import job

RECORDED = json.loads((stored_runs.FORMAT_1 / "recorded.json").read_text())
# A new run reads that table better now. test_folder.py shows that the stored one goes on as it was.
TRAINED = [name for name in stored_runs.STORED if name != "reread"]
TRAINED += ["table_classes", "molecule_later", "image_cifar10"]
# These differ from one of those only in their settings, and compiling them all takes minutes.
OTHERS = [name for name in stored_runs.VARIANTS if name not in TRAINED]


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
@pytest.mark.parametrize("name", TRAINED)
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
        if path[-1] == "train/return":
            continue  # That release counted unfinished episodes.
        if isinstance(expected, str):  # Classes now come in their own type.
            assert str(found[path]) == expected, path
        else:
            assert found[path] == pytest.approx(expected, rel=2e-3, abs=1e-5, nan_ok=True), path


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_another_recipe_has_the_settings_and_data_that_it_had(name):
    shutil.copytree(stored_runs.FORMAT_1, ".", dirs_exist_ok=True)
    recipe, flags = stored_runs.command(name)
    config = resolve(recipe, flags | stored_runs.first_defaults(recipe))
    found = job.prepare(config, device_count=1).identity
    unhashed = {"init_from": None}
    assert json.loads(json.dumps(found)) | unhashed == RECORDED[name]["identity"] | unhashed
