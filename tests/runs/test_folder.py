import csv
import io
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import haiku_models
import haiku_models as hm
import stored_runs
from haiku_models.config.resolve import resolve
from haiku_models.errors import UsageError
from haiku_models.launch import job, predictor
from haiku_models.runs import predictions
from haiku_models.runs.folder import RunFolder
from haiku_models.runs.metrics import MetricsLog
from haiku_models.runs.store import Series
from support import assert_same_bits, metric_rows, run, toy_config

STORED = stored_runs.unpacked(stored_runs.FIRST)


def folder_name(devices=1, **overrides):
    settings = {"data.path": "t.csv", "data.target": "price"}
    settings |= {key.replace("__", "."): value for key, value in overrides.items()}
    return str(job.prepare(resolve("table_mlp", settings), device_count=devices).folder.path)


def test_the_default_folder_follows_settings_and_data_but_not_length_place_or_devices(houses):
    houses.to_csv("t.csv", index=False)
    houses.to_csv("moved.csv.gz", index=False)
    name = folder_name()
    assert name.startswith("runs/table_mlp-")
    assert name == folder_name(
        4, training_steps=9, validation_interval=3, data__path="moved.csv.gz"
    )
    assert name == folder_name(epochs=2, save_checkpoint_interval=1, log_train_data_interval=7)
    others = {
        folder_name(random_seed=1),
        folder_name(batch_size=8),
        folder_name(data__split_seed=1),
    }
    houses.loc[7, "size"] += 1
    houses.to_csv("t.csv", index=False)
    assert len({name, folder_name(), *others}) == 5


def test_editing_a_users_model_file_starts_a_new_run():
    Path("own_layers.py").write_text("WIDTH = 8\n")
    Path("mine.py").write_text(
        "import support\nclass Mine(support.Toy):\n  def f(self):\n"
        "    from own_layers import WIDTH\n"
    )

    def prepare():
        return job.prepare(toy_config(experiment="mine.py:Mine", checkpoint_dir=None))

    before = prepare()
    assert before.folder.path == prepare().folder.path
    Path("own_layers.py").write_text("WIDTH = 9\n")
    assert before.folder.path != prepare().folder.path


def test_predict_finds_a_users_file_that_has_moved_and_notices_an_edit(caplog):
    source = "import support\nclass Mine(support.Toy):\n  predict = lambda *_: {'id': [7]}\n"
    Path("mine.py").write_text(source)
    run(toy_config(experiment="mine.py:Mine"))
    Path("mine.py").unlink()
    with pytest.raises(UsageError, match=r"Put mine\.py in the working folder, or in the run"):
        predictor.predict("run", "x")
    Path("run/mine.py").write_text(source + "# edited")
    assert predictor.predict("run", "x", trust_run_code=True) == {"id": [7]}
    assert "mine.py has changed" in caplog.text


def test_a_folder_with_someone_elses_files_under_our_names_is_refused():
    Path("run/checkpoints").mkdir(parents=True)
    with pytest.raises(UsageError, match=r"holds checkpoints but no config\.json"):
        run(toy_config())


def test_a_later_format_is_refused():
    Path("config.json").write_text('{"format_version": 99}')
    with pytest.raises(UsageError, match="Upgrade haiku-models"):
        RunFolder(".").read_config()


def test_cutting_back_drops_later_rows_a_torn_row_and_the_old_test():
    rows = [{"step": 1, "train/a": 1}, {"step": 2, "test/a": 1}, {"step": 3, "train/a": 1}]
    Path("metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"ste')
    log = MetricsLog(RunFolder("."))
    log.cut_back(2)
    log.write(1, {"train/a": 5})
    log.write(3, {"train/a": np.nan})
    log.close()
    assert metric_rows(".") == [rows[0], {"step": 3, "train/a": None}]


def test_images_reach_tensorboard():
    log = MetricsLog(RunFolder("."))
    log.write_images(1, {"picture": np.eye(4)})
    log.close()
    (file,) = Path("tensorboard").iterdir()
    assert b"\x89PNG" in file.read_bytes()


def test_text_that_a_spreadsheet_would_run_stays_text():
    cells = ["=1+1", "@SUM(A1)", "+cmd", "-2+3", " =1", "\tx", "-2.5", "-", 'a,b\n"c"', "é"]
    file = io.StringIO()
    predictions.write_csv(file, {"=name": cells})
    written = [row[0] for row in csv.reader(io.StringIO(file.getvalue()))]
    assert written == ["'=name", *("'" + cell for cell in cells[:6]), *cells[6:]]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["table_gln", "table_mlp"])
def test_a_stored_run_of_format_1_predicts_and_resumes(recipe, caplog):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    with Path(recipe, "test_predictions.csv").open() as file:
        expected = list(csv.DictReader(file))
    predicted = predictor.predict(recipe, "table.csv")
    for name in ("prediction", "upper"):
        found = [predicted[name][int(row["id"])] for row in expected]
        assert found == pytest.approx([float(row[name]) for row in expected], rel=1e-4)

    flags = stored_runs.command(recipe, stored_runs.FIRST)[1]
    result = haiku_models.train(recipe, flags | {"training_steps": 30}, devices=1)
    assert f"Resuming {recipe} at step 20" in caplog.text
    assert result["last_step"] == 30


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["rl_ppo", "rl_dqn", "rl_sac", "bandit_gln"])
def test_a_stored_player_of_format_1_scores_as_it_did_and_its_state_is_restored(recipe):
    shutil.copytree(STORED / recipe, recipe)
    experiment, (best,) = predictor.open_run(recipe)
    assert experiment.validate(best.weights) == pytest.approx(best.metrics, rel=1e-4)
    step, tree = Series(Path(recipe, "checkpoints", "latest")).load()
    experiment.restore_from_snapshot(tree["experiment"])
    restored = experiment.program.snapshot()
    agent = restored["state"]["rows"]["agent"] if recipe in ("rl_dqn", "rl_sac") else None
    if agent:
        agent["memory"] = as_first_kept(agent["memory"])
    assert_same_bits(restored, tree["experiment"]["program"])
    assert step == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "actions"),
    [
        ("rl_dqn_stacked", [[0, 0], [0, 0], [0, 0], [1, 2]]),
        ("rl_ppo_normalised", [[0, 1], [0.0274045, 1], [0, 1], [0, 1]]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*Overriding environment")
def test_a_stored_agent_of_format_1_goes_on_reading_its_environment_as_it_did(name, actions):
    """With no masks or heads, frames as rows, bounds unscaled, and a wrapper now refused."""
    shutil.copytree(STORED / name, name)
    shutil.copy(STORED / "wrapped_envs.py", ".")
    experiment, best_checkpoints = predictor.open_run(name)
    stacks = np.random.default_rng(0).integers(0, 256, (4, 3, 8, 8), np.uint8)
    np.testing.assert_allclose(
        [*map(experiment.policy(best_checkpoints), stacks)], actions, atol=1e-6
    )
    recipe, flags = stored_runs.command(name, stored_runs.FIRST)
    assert hm.train(recipe, flags | {"training_steps": 4}, devices=1)["last_step"] == 4
    assert predictor.open_run(name)[0].reading == experiment.reading


def as_first_kept(buffer):
    """Replay with both observations of each transition, and its rollouts end to end."""
    kept = {name: buffer[name] for name in ("action", "reward", "terminated")}
    for name, places in {"observation": "place", "next_observation": "next_place"}.items():
        found = np.take_along_axis(buffer["observations"]["0"], buffer[places][..., None], axis=3)
        kept[name] = {"0": found}
    return jax.tree.map(lambda x: x.reshape(*x.shape[:2], -1, *x.shape[4:]), kept)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "data"),
    [
        ("text_transformer_xl", "words.txt"),
        ("text_graph2text", "triples.jsonl"),
        ("text_cnn_lstm", "texts.csv"),
        ("image_byol", "images.npz"),
        ("image_byol_eval", "images.npz"),
        ("image_fsvi", "images.npz"),
        ("video_s3d", "clips"),
        ("points_chamfer", "source.xyz"),
    ],
)
def test_a_stored_run_of_format_1_predicts_as_it_did_and_is_restored(recipe, data):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    ((column, expected),) = json.loads(Path("predicted.json").read_text())[recipe].items()
    assert list(predictor.predict(recipe, data)[column]) == pytest.approx(expected, rel=1e-4)
    flags = stored_runs.command(recipe, stored_runs.FIRST)[1]
    prepared = job.prepare(resolve(recipe, flags))
    prepared.folder.check_identity(prepared.identity)
    _, tree = Series(Path(recipe, "checkpoints", "latest")).load()
    prepared.experiment.restore_from_snapshot(tree["experiment"])
    assert_same_bits(prepared.experiment.program.snapshot(), tree["experiment"]["program"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "data", "column"),
    [
        ("image_resnet", "images.npz", "probability"),
        ("crystal_cgcnn", "crystals.csv", "upper"),
        ("molecule_gcn", "molecules.csv", "upper"),
    ],
)
def test_a_stored_image_or_graph_run_of_format_1_predicts_and_is_restored(recipe, data, column):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    with Path(recipe, "test_predictions.csv").open() as file:
        expected = {row["id"]: float(row[column]) for row in csv.DictReader(file)}
    predicted = predictor.predict(recipe, data)
    found = dict(zip(map(str, predicted["id"]), predicted[column], strict=True))
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    experiment, _ = predictor.open_run(recipe)
    _, tree = Series(Path(recipe, "checkpoints", "latest")).load()
    experiment.restore_from_snapshot(tree["experiment"])
    assert_same_bits(experiment.program.snapshot(), tree["experiment"]["program"])


@pytest.mark.slow
def test_a_stored_run_goes_on_reading_its_table_as_it_did_though_a_new_run_would_not(caplog):
    """Its table has zones, dates as 20240131, "Na", "none", "36 months" and "007"."""
    shutil.copytree(STORED / "reread", "reread")
    shutil.copy(STORED / "reread.csv", ".")
    expected = json.loads((STORED / "reread.json").read_text())
    predicted = predictor.predict("reread", "reread.csv")["prediction"]
    assert predicted[:8] == pytest.approx(expected["predictions"], abs=1e-5)

    flags = expected["flags"] | {"defaults_version": 1}
    resumed, _ = run(resolve("table_mlp", flags | {"training_steps": 30}))
    assert "Resuming reread at step 20" in caplog.text
    losses = [row["train/loss"] for row in metric_rows("reread") if "train/loss" in row]
    assert losses[-1] == pytest.approx(expected["loss_at_30"], rel=1e-4)
    fresh = job.prepare(resolve("table_mlp", flags))
    kinds = [[f.kind for f in own.experiment.encoder.features] for own in (resumed, fresh)]
    assert kinds == [
        ["date", "number", "number", "category", "number"],
        ["date", "category", "date", "category", "category"],
    ]
