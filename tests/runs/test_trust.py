"""What a run folder from elsewhere may import or call."""

import hashlib
import json
import shutil
import sys
from pathlib import Path

import pytest

import haiku_models as hm
from haiku_models.cli.main import main
from haiku_models.errors import UsageError
from haiku_models.runs import identity

AGENT = {
    **{"training_steps": 1, "batch_size": 2, "rollout_length": 2, "minibatch_size": 2},
    **{"model.hidden_sizes": 2, "env.max_steps": 3, "test_episodes": 2, "validation_episodes": 2},
}
OWN_MODULE = """
import gymnasium
def make(render_mode=None):
    return gymnasium.make("CartPole-v1", render_mode=render_mode)
"""
TRAP = """
import pathlib
pathlib.Path("imported").touch()
def call(**arguments):
    pathlib.Path("called").touch()
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A working folder with a user's module, a run of its environment, and that user's cache."""
    folder = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.syspath_prepend(folder)
        patch.setenv("HAIKU_MODELS_CACHE", str(folder / "cache"))
        Path("own_pole.py").write_text(OWN_MODULE)
        hm.train(
            "rl_ppo", AGENT | {"env.name": "own_pole:make", "checkpoint_dir": "run"}, devices=1
        )
    return folder


@pytest.fixture(autouse=True)
def downloaded(trained, in_scratch_folder, monkeypatch):
    """A copy of the run, for a user who has never trained it."""
    shutil.copytree(trained / "run", "run")
    Path("installed").mkdir()
    Path("installed/trap.py").write_text(TRAP)
    Path("script.py").write_text(TRAP)
    monkeypatch.syspath_prepend("installed")
    monkeypatch.delitem(sys.modules, "trap", raising=False)


def forge(key, name, arguments=None):
    """Edits every place in the run's JSON where it has that name."""
    config = json.loads(Path("run/config.json").read_text())
    fitted = json.loads(Path("run/preprocessing.json").read_text())
    settings = config["experiment_kwargs"]["config"]
    config["identity"][key] = name
    if key == "env.name":
        settings["env"] |= {"name": name, "kwargs": arguments or {}}
        fitted["environment"] = name
    elif key == "model.name":
        settings["model"]["name"] = name
    else:
        config[key] = name
    Path("run/config.json").write_text(json.dumps(config))
    Path("run/preprocessing.json").write_text(json.dumps(fitted))


COMMANDS = ["evaluate run", "sample run", "train --resume=run", "check --run=run"]


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("env.name", "trap:call"),
        ("env.name", "gymnasium:trap:Any-v0"),
        ("env.name", "script.py:call"),
        ("env.name", "os:mkdir"),
        ("env.name", "posix:mkdir"),
        ("env.name", "haiku_models.api:train"),
        ("env.name", "haiku_models.experiments.rl_ppo:require"),
        ("model.name", "script.py:call"),
        ("experiment", "trap:call"),
        ("experiment", "script.py:call"),
        ("experiment", "haiku_models.__main__:main"),
    ],
)
def test_a_name_that_a_stranger_has_put_in_a_run_is_neither_imported_nor_called(key, name, capsys):
    forge(key, name, {"path": "called"})
    for command in COMMANDS:
        assert main(command.split()) == 2, command
        assert "--trust_run_code" in capsys.readouterr().err
    with pytest.raises(UsageError, match="trust_run_code"):
        hm.load("run").evaluate()
    assert not Path("imported").exists()
    assert not Path("called").exists()


def with_hash_of(file):
    """Makes the run claim that it was trained with a file, whose content its author knows."""
    config = json.loads(Path("run/config.json").read_text())
    config["identity"]["forged"] = identity.content(hashlib.sha256(file.read_bytes()).hexdigest())
    Path("run/config.json").write_text(json.dumps(config | {"checkpoint_dir": None}))


def test_a_file_that_came_with_the_run_needs_consent_though_its_place_was_guessed():
    file = Path(shutil.move("script.py", "run")).resolve()
    forge("env.name", f"{file}:call")
    with_hash_of(file)
    assert main(["evaluate", "run"]) == 2
    assert not Path("imported").exists()


@pytest.mark.parametrize("imported", ["mkdir", "*"])
def test_a_function_that_a_users_file_only_imports_needs_consent(imported, capsys):
    Path("known.py").write_text(f"from os import {imported}")
    forge("env.name", "known.py:mkdir", {"path": "called"})
    with_hash_of(Path("known.py"))
    assert main(["evaluate", "run"]) == 2
    assert "--trust_run_code" in capsys.readouterr().err
    assert not Path("called").exists()


def test_consent_lets_the_named_function_be_called():
    forge("env.name", "trap:call")
    main(["evaluate", "run", "--trust_run_code"])
    assert Path("called").exists()


def test_the_same_command_does_not_take_a_stored_name_for_a_default():
    forge("env.name", "trap:call")
    config = json.loads(Path("run/config.json").read_text())
    Path("run/config.json").write_text(json.dumps(config | {"given_keys": []}))
    with pytest.raises(UsageError, match="holds another run"):
        hm.train("rl_ppo", {"checkpoint_dir": "run"})
    assert not Path("imported").exists()


def test_predicting_needs_no_environment_and_so_no_consent():
    forge("env.name", "trap:call")
    assert len(hm.load("run").predict([[0, 0, 0, 0]])) == 1
    assert not Path("imported").exists()


def test_a_users_own_file_is_recognised_on_another_machine_unless_it_differs(monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("own_pole.py").write_text(OWN_MODULE)
    assert hm.load("run").evaluate()["test/count"] == 2
    Path("own_pole.py").write_text(OWN_MODULE + "# edited")
    with pytest.raises(UsageError, match="trust_run_code"):
        hm.load("run").evaluate()


def test_a_run_that_was_trained_here_opens_until_its_arguments_are_edited(trained, monkeypatch):
    monkeypatch.setenv("HAIKU_MODELS_CACHE", str(trained / "cache"))
    monkeypatch.syspath_prepend(".")
    Path("own_pole.py").write_text(OWN_MODULE + "# edited")
    assert hm.load("run").evaluate()["test/count"] == 2
    forge("env.name", "own_pole:make", {"render_mode": "human"})
    with pytest.raises(UsageError, match="trust_run_code"):
        hm.load("run").evaluate()


def test_a_checkpoint_that_names_a_class_is_not_restored(capsys):
    (file,) = Path("run/checkpoints/latest").glob("*/values.json")
    outline = {"kind": "mapping", "module": "shelve", "class": "Shelf", "children": {}}
    file.write_text(json.dumps([[["outline"], json.dumps(outline)]]))
    assert main(["train", "--resume=run"]) == 2
    assert "names Python classes" in capsys.readouterr().err
