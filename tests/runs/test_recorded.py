"""Every recipe gives what the latest release gave, and every release's folders still work.

The runs are those of tests/stored_runs.py, which can also try any one by hand.
"""

import json
import re
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

import haiku_models as hm
import stored_runs
from haiku_models import console
from haiku_models.cli.main import main
from haiku_models.config import loading
from haiku_models.data.split_plan import Plan
from haiku_models.errors import UsageError
from stored_runs import FIRST, LATEST, RUNS, differences
from support import assert_same_bits, first_weights

# Each of these differs from another run only in its settings, so it is trained but not used.
PRESETS = (
    *("image_cifar10", "image_cifar10_quick", "image_fashion_mnist", "image_imagenet"),
    *("image_byol_imagenet", "image_finetune", "crystal_cgcnn_long", "molecule_later"),
)
# Other files train runs like these, so only the stored folders are tested here.
ONLY_STORED = (
    *("reread", "table_gln_classes", "table_targets", "bandit_table", "image_regression"),
    *("molecule_matrices", "molecule_scaffolds"),
)
UNRELEASED = {"series_mlp", "rl_offline"}  # No archive has these yet; other files train them.
TRAINED = [name for name in RUNS[LATEST] if name not in ONLY_STORED]
USED = [name for name in TRAINED if name not in PRESETS]
# A step needs a trace, so these go on for some steps, and the other folders only resume. The first
# release's are those that began under other defaults than the latest release's.
GOING_ON = {
    LATEST: USED,
    FIRST: [name for name in RUNS[FIRST] if name.startswith(("table", "reread", "rl", "crystal"))],
}
# Several runs import the file that registers this environment.
pytestmark = pytest.mark.filterwarnings("ignore:.*Overriding environment")
# Where a new run differs from the record on purpose.
IMPROVED = {
    "table_classes": ("training", "metrics", "baselines", "predictions"),  # Its time is an input.
    "crystal_cgcnn": ("predictions",),  # Its target is known to be positive, which narrows `std`.
}
# Rounding decides these values. The release itself gives others, with conftest.py's compiler flags.
UNREPEATABLE = {"image_byol": "predictions/prediction_", "rl_ppo_hosted": "training/0/train/loss:"}
CLASSIFIERS = (
    *("image_resnet", "image_finetune", "image_cifar10", "image_cifar10_quick", "image_imagenet"),
    *("image_fashion_mnist", "image_fsvi", "image_byol_eval", "video_s3d"),
)
# A new run is given the defaults that the record was made with.
FORMER_DEFAULTS = {
    **{recipe: {"fit_temperature": None} for recipe in CLASSIFIERS},
    "table_mlp": {
        **{"model.frequency_scales": "0.1,3", "model.num_bins": 24, "model.reference_rows": 0},
        **{"model.linear_path": False, "optimizer.learning_rate": 0.02, "nll_beta": 0.8},
        **dict.fromkeys(("cross_fit", "input_penalty", "outlier_rmses")),
    },
    "rl_sac": {
        **{"model.norm": "layer", "sac.temperature": 0.1, "normalize_rewards": False},
        **dict.fromkeys(("sac.atoms", "sac.policy_delay", "sac.target_entropy")),
    },
}
WITHOUT_PROGRAM = ("text_graph2text", "text_bow2text", "bandit_gln")
# With `init_from`, these get a new head: the modules whose names match.
NEW_HEAD = {
    "text_cnn_lstm": "/output$",
    "image_byol_eval": "/logits$",
    **dict.fromkeys(("crystal_cgcnn", "crystal_schnet", "molecule_gcn"), r"/(output|hidden_\d)$"),
}


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def test_every_recipe_is_trained():
    assert {stored_runs.command(name)[0] for name in TRAINED} == {*loading.recipes()} - UNRELEASED


@pytest.mark.slow
@pytest.mark.draws_charts
@pytest.mark.parametrize("name", TRAINED)
def test_a_new_run_is_as_recorded_and_is_used_in_every_way(name, caplog, monkeypatch):
    """The run is given the split that the record was made on."""
    monkeypatch.setattr(Plan, "stored_in", lambda preprocessing: Plan(by_position=True))
    stored_runs.copy_inputs()
    for earlier in stored_runs.earlier_runs(name):
        stored_runs.copy_run(earlier)
    found = stored_runs.train(name, FORMER_DEFAULTS.get(stored_runs.command(name)[0], {}))
    assert "<svg" in Path(name, "report.html").read_text()
    before = contents(name)
    model = hm.load(name)
    found["predictions"] = stored_runs.predict(model, name)
    recorded = stored_runs.recorded()[LATEST][name]
    if recorded["identity"].get("data.split") == "random":
        found["identity"].setdefault("data.split", "random")
    compared = found.keys() - IMPROVED.get(name, ())
    lines = differences(found, {key: recorded[key] for key in compared})
    assert [line for line in lines if not line.startswith(UNREPEATABLE.get(name, ()))] == []
    if name in USED:
        check_evaluate(model, name, LATEST)
        assert "not as it was" not in caplog.text
        check_export(model, name)
        check_init_from(model, name, LATEST)
        assert contents(name) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "name"), [(release, name) for release in RUNS for name in RUNS[release]]
)
def test_a_stored_run_predicts_the_same_and_resumes_by_its_command(release, name, caplog):
    stored_runs.copy_inputs()
    stored_runs.copy_run(name, release)
    recorded = stored_runs.recorded()[release][name]
    before = contents(name)
    model = hm.load(name)
    predictions = stored_runs.predict(model, name, release)
    assert differences(predictions, recorded["predictions"], rel=1e-4) == []
    if release == FIRST and name in RUNS[LATEST]:
        check_first_predictions(model, name)
        check_evaluate(model, name, release)
    assert contents(name) == before

    recipe, flags = stored_runs.command(name, release)
    steps = flags["training_steps"]
    if name in GOING_ON[release]:
        rows = stored_runs.go_on(name, release)
        assert differences(rows, recorded["going_on"]) == []
        if (release, name) == (FIRST, "reread"):
            check_first_reading(model, rows)
        assert f"Resuming {name} at step {steps}" in caplog.text
    else:
        stored = json.loads(Path(name, "result.json").read_text())
        assert differences(hm.train(recipe, flags, devices=1)["metrics"], stored["metrics"]) == []
        assert f"{name} has already trained for {steps} steps" in caplog.text
    assert "not as it was" not in caplog.text
    if name not in RUNS[LATEST]:  # Resuming must not change how these read their environments.
        resumed = hm.load(name).experiment
        assert resumed.task.environment.spec == model.experiment.task.environment.spec


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["table_gln", "table_mlp", "image_byol", "rl_ppo", "rl_dqn", "rl_sac", "bandit_gln"]
)
def test_a_run_starts_from_the_weights_of_the_first_release(name):
    stored_runs.copy_inputs()
    stored_runs.copy_run(name, FIRST)
    check_init_from(hm.load(name), name, FIRST)


def check_first_predictions(model, name):
    """Against the predictions that the first release itself wrote, in one of two places."""
    apart = json.loads((stored_runs.unpacked(FIRST) / "predicted.json").read_text())
    tested = Path(name, "test_predictions.csv")
    if name in apart:
        predicted = model.predict(stored_runs.input_of(name)).to_dict("list")
        assert differences(predicted, apart[name], rel=1e-4, absolute=1e-12) == []
    elif tested.exists():
        expected = pd.read_csv(tested, dtype={"id": str}, index_col="id")
        predicted = model.predict(stored_runs.input_of(name)).astype({"id": str}).set_index("id")
        for column in ["prediction", "upper"] if "upper" in expected else ["probability"]:
            np.testing.assert_allclose(predicted[column][expected.index], expected[column], 1e-4)


def check_first_reading(model, rows):
    """Against what the first release gave for a table that a new run reads in another way."""
    expected = json.loads((stored_runs.unpacked(FIRST) / "reread.json").read_text())
    predicted = model.predict("reread.csv")["prediction"][:8].tolist()
    assert predicted == pytest.approx(expected["predictions"], abs=1e-5)
    losses = [row["train/loss"] for row in rows if "train/loss" in row]
    assert losses[-1] == pytest.approx(expected["loss_at_30"], rel=1e-4)


def check_evaluate(model, name, release):
    """With no input, the run's test is repeated. An input is scored whole."""
    stored = json.loads(Path(name, "result.json").read_text())["metrics"]
    with pytest.MonkeyPatch.context() as patch:  # The command would take the log from caplog.
        patch.setattr(console, "set_up", lambda verbose: None)
        assert main(["evaluate", name, "--output=scores.json"]) == 0
    found = json.loads(Path("scores.json").read_text())["metrics"]
    if name == "points_chamfer":
        stored = {key.replace("validation", "test"): value for key, value in stored.items()}
    common = {key: stored[key] for key in found if stored.get(key) is not None}
    assert len(common) > 1
    assert {key: found[key] for key in common} == pytest.approx(common, rel=1e-3)
    if path := stored_runs.command(name, release)[1].get("data.path"):
        whole = model.evaluate(path)
        assert whole["test/count"] > found["test/count"] or whole == found


def check_export(model, name):
    """Other files compare each kind of program's outputs with `predict`."""
    model.export("exported")
    tensors = safetensors.numpy.load_file("exported/weights.safetensors")
    prefix = "seed_0/" * (len(model.seeds) > 1)
    for module, arrays in model.seeds[0].params.items():
        for key, array in arrays.items():
            np.testing.assert_array_equal(tensors[f"{prefix}params/{module}/{key}"], array)
    program = Path("exported/model.jax")
    assert program.exists() == (name not in WITHOUT_PROGRAM)
    if program.exists():
        assert "cpu" in jax.export.deserialize(bytearray(program.read_bytes())).platforms


def check_init_from(model, name, release):
    """With another seed, the first weights are the earlier run's, and another kind is refused."""
    recipe, flags = stored_runs.command(name, release)
    flags = {key: value for key, value in flags.items() if key != "checkpoint_to_evaluate"}
    weights = first_weights(recipe, flags | {"init_from": name, "random_seed": 5})
    earlier = model.seeds[0].params
    assert weights.params.keys() == earlier.keys()
    kept = [module for module in earlier if not re.search(NEW_HEAD.get(name, "^$"), module)]
    assert_same_bits(*({key: params[key] for key in kept} for params in (weights.params, earlier)))
    other_kind = stored_runs.unpacked() / ("rl_ppo" if "text" in name else "text_cnn_lstm")
    with pytest.raises(UsageError, match="init_from: expected a run on"):
        first_weights(recipe, flags | {"init_from": str(other_kind)})
