"""Commands leave the user's files, and runs, as they were; and run no code unannounced."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import haiku_models as hm
import stored_runs
from haiku_models.cli.main import main
from haiku_models.errors import UsageError
from haiku_models.runs import outputs, store
from haiku_models.runs.store import Series
from support import assert_same_bits, run, saved, saved_experiment, toy_config

STORED = stored_runs.unpacked(stored_runs.FIRST)
TREE = {"weights": {"w": np.arange(3.0)}}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "name",
    [
        "sizes=[8,8]",
        "a*b?",
        "back\\slash",
        "gs:",
        "x.__lock",
        "{a} #1 %20",
        os.fsdecode(b"caf\xe9"),
    ],
)
def test_a_checkpoint_loads_from_a_folder_of_any_name(name):
    series = Series(Path(name, "latest"))
    series.save(5, TREE)
    series.wait()
    assert [path.name for path in Path().iterdir()] == [name]
    assert_same_bits(Series(Path(name, "latest")).load()[1], TREE)
    Path(name).rename("plain")
    assert_same_bits(Series(Path("plain", "latest")).load()[1], TREE)


def test_a_checkpoint_that_orbax_left_unmerged_under_a_pattern_loads(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(store, "_PLAIN_PATH", store.re.compile(".*"))
        series = Series(Path("sizes=[8,8]"))
        series.save(5, TREE)
        series.wait()
    assert not Path("sizes=[8,8]/5/arrays/d").exists()
    assert_same_bits(Series(Path("sizes=[8,8]")).load()[1], TREE)


@pytest.mark.slow
def test_a_run_under_brackets_resumes_as_an_unbroken_one():
    odd = {"checkpoint_dir": "sizes=[8,8]/run", "optimizer__decay_steps": 30}
    run(toy_config(training_steps=10, **odd))
    run(toy_config(**odd))
    run(toy_config(optimizer__decay_steps=30))
    assert_same_bits(saved_experiment("sizes=[8,8]/run"), saved_experiment("run"))


def test_a_url_never_becomes_a_local_folder():
    with pytest.raises(UsageError, match="got a ftp:// URL"):
        run(toy_config(checkpoint_dir="ftp://bucket/run"))
    assert not list(Path().iterdir())


@pytest.mark.parametrize("name", ["config.json", "report.html", "checkpoints/model.pt"])
def test_restart_moves_nothing_in_a_folder_that_is_no_run(name):
    Path("run", name).parent.mkdir(parents=True)
    Path("run", name).write_text('{"mine": 1}')
    before = contents("run")
    with pytest.raises(UsageError, match="nother"):
        run(toy_config(), restart=True)
    assert contents("run") == before


@pytest.mark.slow
def test_restart_moves_only_what_the_run_wrote():
    run(toy_config())
    names = ["notes.txt", "checkpoints/model.pt", "tensorboard/a.png", "fold-1/config.json"]
    for name in names:
        Path("run", name).parent.mkdir(exist_ok=True)
        Path("run", name).write_text("{}")
    run(toy_config(training_steps=10), restart=True)
    assert all(Path("run", name).exists() for name in names)
    assert (saved("run")[0], saved("run/set-aside/1")[0]) == (10, 30)
    assert len(list(Path("run/tensorboard").glob("events*"))) == 1


@pytest.mark.parametrize(
    ("source", "output", "message"),
    [
        ("new.csv", "table_mlp/config.json", "belongs to the run"),
        ("new.csv", "table_mlp/checkpoints/best/new.csv", "belongs to the run"),
        ("new.csv", "link", "belongs to the run"),
        ("new.csv", "other/test_predictions.csv", "belongs to the run"),
        ("new.csv", "./table_mlp/../new.csv", "is the input"),
        ("parts", "parts/a.parquet", "is the input"),
        ("new.csv", "table.csv", "was made from table.csv"),
    ],
)
def test_an_output_is_never_a_runs_file_or_an_input(source, output, message, capsys):
    for name in ("table_mlp", "other"):
        shutil.copytree(STORED / "table_mlp", name)
    Path("parts").mkdir()
    for name in ("table.csv", "new.csv", "parts/a.parquet"):
        shutil.copy(STORED / "table.csv", name)
    Path("link").symlink_to("table_mlp/result.json")
    before = contents(".")
    assert main(["predict", "table_mlp", source, f"--output={output}"]) == 2
    assert message in capsys.readouterr().err
    assert contents(".") == before


def test_an_output_may_lie_beside_a_runs_files_and_replace_an_earlier_one():
    shutil.copytree(STORED / "table_mlp", "run")
    for _ in range(2):
        assert main(["predict", "run", str(STORED / "table.csv"), "--output=run/mine.csv"]) == 0
    assert Path("run/mine.csv").read_text().startswith("id,prediction")


def test_control_codes_in_a_kept_column_or_a_message_stay_text(capsys):
    header, row, *_ = (STORED / "table.csv").read_text().splitlines()
    Path("new.csv").write_text(f"{header},tag\n{row},\x1b]0;title\x07\x9b2J\n")
    assert main(["predict", str(STORED / "table_mlp"), "new.csv", "--keep=tag"]) == 0
    assert capsys.readouterr().out.endswith(",\\x1b]0;title\\x07\\x9b2J\n")
    assert main(["predict", str(STORED / "table_mlp"), "\x1b[2J.csv"]) == 2
    assert "\\x1b[2J.csv: no such file" in capsys.readouterr().err


MINE = """
import pathlib, support
pathlib.Path("ran").touch()
class Mine(support.Toy):
    predict = lambda *_: {"id": [7]}
"""


@pytest.fixture
def own_run():
    Path("mine.py").write_text(MINE)
    run(toy_config(experiment="mine.py:Mine", training_steps=1))
    Path("ran").unlink()


@pytest.mark.usefixtures("own_run")
def test_a_users_own_run_opens_and_says_which_file_runs(caplog):
    assert hm.load("run").predict("x").id.tolist() == [7]
    assert f"now runs: {Path('mine.py').resolve()}" in caplog.text


@pytest.mark.slow
@pytest.mark.usefixtures("own_run")
def test_code_that_lies_in_the_run_folder_needs_consent_however_it_is_named(capsys, monkeypatch):
    Path("mine.py").rename("run/mine.py")
    monkeypatch.syspath_prepend(Path.cwd())
    stored = json.loads(Path("run/config.json").read_text()) | {"checkpoint_dir": "/their/folder"}
    commands = (["predict", "run", "x"], ["sample", "run"], ["export", "run", "--output=out"])
    for where in ("run.mine", "run/mine.py", Path("run/mine.py").resolve(), "/gone/mine.py"):
        Path("run/config.json").write_text(json.dumps(stored | {"experiment": f"{where}:Mine"}))
        for command in (*commands, ["check", "--run=run"]):
            assert main(command) == 2
            assert "--trust_run_code" in capsys.readouterr().err
    assert not Path("ran").exists()
    assert main(["predict", "run", "x", "--trust_run_code"]) == 0
    assert Path("ran").exists()


def test_a_run_that_lies_where_it_was_trained_beside_its_own_file_opens_until_it_is_copied():
    Path("run").mkdir()
    Path("run/mine.py").write_text(MINE)
    run(toy_config(experiment="run/mine.py:Mine", training_steps=1))
    assert hm.load("run").predict("x").id.tolist() == [7]
    shutil.copytree("run", "copy/fold-0")
    shutil.copy("run/config.json", "copy")
    shutil.rmtree("run")
    Path("copy/fold-0/mine.py").rename("copy/mine.py")
    stored = json.loads(Path("copy/config.json").read_text()) | {"experiment": "copy/mine.py:Mine"}
    Path("copy/fold-0/config.json").write_text(json.dumps(stored))
    with pytest.raises(UsageError, match="trust_run_code"):
        hm.load("copy/fold-0")


@pytest.mark.slow
def test_restart_rescues_a_run_whose_config_is_damaged():
    run(toy_config(training_steps=2))
    Path("run/config.json").write_text("")
    run(toy_config(training_steps=1), restart=True)
    assert (saved("run")[0], saved("run/set-aside/1")[0]) == (1, 2)


def test_an_output_is_never_a_sweeps_file():
    Path("trial-000").mkdir()
    Path("sweep.json").touch()
    with pytest.raises(UsageError, match="belongs to a sweep"):
        outputs.check("trial-000/trial.json")
