import csv
import io
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import haiku_models as hm
import stored_runs
from haiku_models.config.resolve import resolve
from haiku_models.errors import UsageError
from haiku_models.launch import continuing, job, predictor
from haiku_models.runs import predictions
from haiku_models.runs.folder import RunFolder
from haiku_models.runs.metrics import MetricsLog
from haiku_models.runs.store import Series
from haiku_models.training.stored_run import StoredRun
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
        hm.load("run")
    Path("run/mine.py").write_text(source + "# edited")
    assert list(hm.load("run", trust_run_code=True).predict_in_parts("x")) == [{"id": [7]}]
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
@pytest.mark.parametrize("recipe", ["rl_ppo", "rl_dqn", "rl_sac", "bandit_gln"])
def test_a_stored_player_of_the_first_release_scores_as_it_did_and_its_state_is_restored(recipe):
    shutil.copytree(STORED / recipe, recipe)
    experiment, (best,) = predictor.open_run(recipe)
    assert experiment.validate(best.weights) == pytest.approx(best.metrics, rel=1e-4)
    step, tree = Series(Path(recipe, "checkpoints", "latest")).load()
    experiment.restore_from_snapshot(tree["experiment"])
    restored = experiment.trainer.program.snapshot()
    agent = restored["state"]["rows"]["agent"] if recipe in ("rl_dqn", "rl_sac") else None
    if agent:
        agent["memory"] = as_first_kept(agent["memory"])
    assert_same_bits(restored, tree["experiment"]["program"])
    assert step == 3


@pytest.mark.parametrize(
    ("name", "actions"),
    [
        ("rl_dqn_stacked", [[0, 0], [0, 0], [0, 0], [1, 2]]),
        ("rl_ppo_normalised", [[0, 1], [0.0274045, 1], [0, 1], [0, 1]]),
    ],
)
def test_a_stored_agent_of_the_first_release_reads_its_environment_as_it_did(name, actions):
    """With no masks or heads, frames as rows, and bounds unscaled. test_recorded.py goes on."""
    policy = hm.load(STORED / name).policy
    stacks = np.random.default_rng(0).integers(0, 256, (4, 3, 8, 8), np.uint8)
    np.testing.assert_allclose([*map(policy, stacks)], actions, atol=1e-6)


def as_first_kept(buffer):
    """A buffer of small observations, with its rollouts end to end."""
    assert not buffer.get("rings")
    kept = buffer["transitions"]
    return jax.tree.map(lambda x: x.reshape(*x.shape[:2], -1, *x.shape[4:]), kept)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("text_transformer_xl", "text_graph2text", "text_cnn_lstm", "image_resnet", "image_byol"),
        *("image_byol_eval", "image_fsvi", "video_s3d", "points_chamfer", "crystal_cgcnn"),
        "molecule_gcn",
    ],
)
def test_the_whole_state_of_a_run_of_the_first_release_is_restored(name):
    stored_runs.copy_inputs()
    stored_runs.copy_run(name, stored_runs.FIRST)
    config, cls = continuing.from_run(StoredRun(name), {})
    experiment = job.resumed(job.prepare(config, cls, 1)).experiment
    _, tree = Series(Path(name, "checkpoints", "latest")).load()
    experiment.restore_from_snapshot(tree["experiment"])
    assert_same_bits(experiment.trainer.program.snapshot(), tree["experiment"]["program"])


def test_a_stored_run_reads_its_table_as_it_did_though_a_new_run_would_not():
    """The table has zones, dates as 20240131, "Na", "none", "36 months" and "007"."""
    shutil.copy(STORED / "reread.csv", ".")
    fresh = job.prepare(resolve(*stored_runs.command("reread")))
    experiments = hm.load(STORED / "reread").experiment, fresh.experiment
    assert [
        [feature.kind for feature in each.task.encoder.table_encoder.features]
        for each in experiments
    ] == [
        ["date", "number", "number", "category", "number"],
        ["date", "category", "date", "category", "category"],
    ]
