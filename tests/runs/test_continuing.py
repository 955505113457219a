"""Going on with a run by the same command, when the defaults have changed, and by `--resume`."""

import json
import shutil
from pathlib import Path

import pytest

import haiku_models as hm
import stored_runs
from haiku_models.cli.main import main
from haiku_models.config import kwargs, resolve
from haiku_models.configs import table_gln, table_mlp
from haiku_models.errors import UsageError
from haiku_models.experiments.table_gln import TableGLN
from haiku_models.launch import continuing, job
from haiku_models.runs import files, identity
from haiku_models.sweeps.sweep import Sweep
from haiku_models.training.stored_run import StoredRun
from support import assert_same_bits, saved_experiment

SMALL = {"data.path": "table.csv", "data.target": "price", "model.output_sizes": "3,2"}
SMALL |= {"model.context_dim": 1, "training_steps": 20}
IN_FILE = """
from haiku_models.configs import table_gln
def get_config():
    config = table_gln.get_config()
    config.experiment_kwargs.config.batch_size = {}
    return config
"""


class Renamed(TableGLN):
    pass


@pytest.fixture(autouse=True)
def inputs(in_scratch_folder):
    stored_runs.copy_inputs()


def upgrade(monkeypatch):
    """Stands for a release whose `table_gln` has another learning rate."""
    finish = table_gln.rules.finish

    def with_new_rate(config):
        config.experiment_kwargs.config.optimizer.learning_rate = 0.25
        return finish(config)

    monkeypatch.setattr(table_gln.rules, "finish", with_new_rate)


def begin(recipe, flags):
    """Writes a run's config.json, which is all that finding the run goes by."""
    prepared = job.prepare(resolve.resolve(recipe, flags))
    prepared.folder.path.mkdir(parents=True)
    prepared.folder.claim(prepared.config, prepared.identity, restart=False)
    return prepared.folder.path


def found(recipe, flags):
    """The folder and the settings with which a command would train."""
    config = continuing.continued(resolve.resolve(recipe, flags), recipe, flags, job.prepare)
    prepared = job.prepare(config)
    prepared.folder.check_identity(prepared.identity)
    return prepared.folder.path, prepared.config.experiment_kwargs.config


@pytest.mark.parametrize("place", [{}, {"checkpoint_dir": "run"}])
def test_the_same_command_keeps_the_stored_defaults_and_names_todays(place, monkeypatch, caplog):
    begun = begin("table_gln", SMALL | place)
    upgrade(monkeypatch)
    folder, settings = found("table_gln", SMALL | place | {"training_steps": 30})
    assert (folder, settings.optimizer.learning_rate) == (begun, 1.5)
    assert "optimizer.learning_rate=1.5 (today 0.25). --restart" in caplog.text


@pytest.mark.parametrize("flags", [{}, {"data.path": "shorter.csv"}], ids=["found", "passed over"])
def test_looking_for_the_run_says_nothing_of_the_data(flags, monkeypatch, caplog):
    begin("table_gln", SMALL)
    lines = Path("table.csv").read_text().splitlines(keepends=True)
    Path("shorter.csv").write_text("".join(lines[:-1]))
    upgrade(monkeypatch)
    caplog.clear()
    found("table_gln", SMALL | flags)
    assert caplog.text.count(" train, ") == 1


def test_another_command_is_another_run_and_is_refused_in_a_named_folder(monkeypatch):
    begun = begin("table_gln", SMALL | {"batch_size": 8})
    begin("table_gln", SMALL | {"batch_size": 8, "checkpoint_dir": "run"})
    upgrade(monkeypatch)
    for other in ({}, {"batch_size": 4}, {"batch_size": 8, "optimizer.learning_rate": 0.25}):
        folder, settings = found("table_gln", SMALL | other)
        assert folder != begun
        assert settings.optimizer.learning_rate == 0.25
        with pytest.raises(UsageError, match=r"holds another run. It differs in:\n[^\n]*\nUse"):
            found("table_gln", SMALL | other | {"checkpoint_dir": "run"})


def test_what_a_config_file_sets_counts_as_given(monkeypatch):
    Path("mine.py").write_text(IN_FILE.format(8))
    begun = begin("mine.py", SMALL)
    upgrade(monkeypatch)
    assert found("mine.py", SMALL)[0] == begun
    Path("mine.py").write_text(IN_FILE.format(4))
    assert found("mine.py", SMALL)[0] != begun


def test_every_value_of_a_copied_recipe_counts_as_given():
    source = Path(table_gln.__file__).read_text()
    Path("mine.py").write_text(source)
    begun = begin("mine.py", SMALL)
    assert found("mine.py", SMALL)[0] == begun
    Path("mine.py").write_text(source.replace("=1.5", "=0.25").replace("= 1.5", "= 0.25"))
    folder, settings = found("mine.py", SMALL)
    assert folder != begun
    assert settings.optimizer.learning_rate == 0.25


def test_a_run_of_another_experiment_under_the_same_name_is_passed_over():
    flags = {"training_steps": 4}
    begun = begin(table_mlp.get_config(), flags)
    assert found(table_gln.get_config(), flags)[0] != begun


def test_a_recipes_argument_counts_as_given():
    today = resolve.resolve("video_s3d")
    stored = json.loads(json.dumps(resolve.resolve("video_s3d:full").to_dict())) | {"identity": {}}
    assert continuing.kept_values(today, stored, is_named=False) is None


@pytest.mark.parametrize(
    ("name", "own_flag"),
    [
        ("table_mlp", "data.target_transform"),
        ("crystal_cgcnn", "graph.step"),
        ("rl_ppo", "env.name"),
    ],
)
@pytest.mark.parametrize("release", [stored_runs.FIRST, stored_runs.LATEST])
def test_a_released_run_is_found_under_its_hash_by_its_command_alone(name, own_flag, release):
    begun, recipe, flags = released_run(name, release)
    assert found(recipe, flags)[0] == begun
    assert found(recipe, flags | {"random_seed": 1})[0] != begun
    del flags[own_flag]
    assert found(recipe, flags)[0] != begun


def released_run(name, release):
    """Copies a stored run to its default folder, and returns that with the run's command."""
    stored_runs.copy_run(name, release)
    stored = json.loads(Path(name, "config.json").read_text())
    begun = Path("runs", f"{name}-{identity.short_hash(stored['identity'])}")
    shutil.copytree(name, begun)
    recipe, flags = stored_runs.command(name, release)
    del flags["checkpoint_dir"]
    return begun, recipe, flags


@pytest.mark.parametrize("flag", ["ema_decay", "model.hidden_sizes"])
def test_a_users_value_is_not_taken_for_a_former_default(flag):
    begun, recipe, flags = released_run("table_mlp", stored_runs.FIRST)
    del flags[flag]
    assert found(recipe, flags)[0] != begun


def test_resuming_a_released_run_does_not_make_it_the_run_of_other_commands():
    begun, recipe, flags = released_run("table_gln", stored_runs.LATEST)
    prepared = job.prepare(*continuing.from_run(StoredRun(str(begun)), {}))
    prepared.folder.claim(prepared.config, prepared.identity, restart=False)
    assert found(recipe, flags)[0] == begun
    del flags["model.context_dim"]
    assert found(recipe, flags)[0] != begun


def test_a_released_run_goes_on_to_the_default_length_and_only_with_its_data():
    stored_runs.copy_run("table_gln")
    recipe, flags = stored_runs.command("table_gln")
    del flags["training_steps"]
    prepared = job.prepare(resolve.resolve(recipe, flags))
    assert job.resumed(prepared).config.training_steps == 5000
    with pytest.raises(UsageError, match="holds another run"):
        found(recipe, {"checkpoint_dir": "table_gln"})


def test_a_flag_leaves_the_stored_arguments_of_an_environment_as_they_were_given():
    arguments = {"shape": (2, 3), "costs": {1: None}}
    config = resolve.resolve("rl_ppo", {"env.kwargs": arguments}, by_rule=False)
    resumed = resolve.from_stored(files.plain(config), {"training_steps": 2})
    assert kwargs.exact(resumed.experiment_kwargs.config.env) == arguments


def test_a_cross_validation_stores_the_experiment_that_was_given_in_python():
    flags = SMALL | {"data.folds": 2, "training_steps": 1, "checkpoint_dir": "run"}
    hm.train("table_gln", flags, experiment=Renamed, devices=1)
    assert main(["train", "--resume=run", "--devices=1"]) == 0


@pytest.mark.slow
def test_restart_takes_todays_defaults_and_a_default_length_is_kept(monkeypatch):
    flags = {key: value for key, value in SMALL.items() if key != "training_steps"}
    flags["checkpoint_dir"] = "run"
    monkeypatch.setattr("haiku_models.experiments.table_gln.TableGLN.default_steps", lambda _: 20)
    hm.train("table_gln", flags, devices=1)
    monkeypatch.setattr("haiku_models.experiments.table_gln.TableGLN.default_steps", lambda _: 30)
    upgrade(monkeypatch)
    assert hm.train("table_gln", flags, devices=1)["last_step"] == 20
    assert hm.train("table_gln", flags, devices=1, restart=True)["last_step"] == 30
    stored = json.loads(Path("run/config.json").read_text())
    assert stored["identity"]["optimizer.learning_rate"] == 0.25


@pytest.mark.slow
def test_a_sweep_goes_on_with_the_defaults_that_it_began_with(monkeypatch):
    def sweep():
        return Sweep("table_gln", SMALL, ["ema_decay=0.9,0.8"], devices=1)

    first = sweep()
    first.run(only=0)
    upgrade(monkeypatch)
    second = sweep()
    assert "--config.optimizer.learning_rate=1.5" in second.run()
    assert second.folder == first.folder
    later = json.loads((first.folder / "trial-001" / "config.json").read_text())
    assert later["identity"]["optimizer.learning_rate"] == 1.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "release", "length"),
    [
        ("table_mlp", stored_runs.FIRST, "training_steps=30"),
        ("rl_dqn", stored_runs.LATEST, "env.steps=24"),
    ],
)
def test_resume_gives_the_bits_of_the_same_command_wherever_the_run_lies(name, release, length):
    stored_runs.copy_run(name, release)
    shutil.copytree(name, "moved")
    stored_runs.go_on(name, release)
    assert main(["train", "--resume=moved", f"--config.{length}", "--devices=1"]) == 0
    assert_same_bits(saved_experiment("moved"), saved_experiment(name))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--resume=table_gln --config.batch_size=2", "batch_size: 16 there, 2 here"),
        ("--resume=table_gln --config=table_gln", "not allowed with"),
        ("--resume=table_gln --restart", "give --config, not --resume"),
        ("--resume=table_glm", "is not a run folder"),
        ("", "--config --resume is required"),
    ],
)
def test_a_wrong_resume_is_refused_and_changes_nothing(flags, message, capsys):
    stored_runs.copy_run("table_gln")
    before = Path("table_gln/config.json").read_bytes()
    assert main(["train", *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert Path("table_gln/config.json").read_bytes() == before
