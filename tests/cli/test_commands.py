"""The command as a user runs it: in its own process, or through `main` where that is enough."""

import json
import os
import pty
import re
import select
from pathlib import Path

import pytest

from haiku_models import nets
from haiku_models.cli import inspecting
from haiku_models.cli.main import main
from haiku_models.nets import registry
from processes import Launch
from support import (
    ROOT,
    command,
    environment,
    metric_rows,
    python,
)

SMALL = ["--config.model.name=mlp_regression_small", "--config.checkpoint_dir=run"]
TRAIN = ["train", "--config=table_mlp", *SMALL]


def test_list_shows_recipes_models_and_keys(capsys):
    assert main(["list"]) == main(["list", "table_gln"]) == 0
    names = {line.split()[0] for line in capsys.readouterr().out.splitlines() if line}
    assert names >= {"table_gln", "table_mlp", *nets.MODELS, "model.context_dim", "data.target"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["trian"], "Did you mean 'train'?"),
        (["train"], "--config --resume is required"),
        ([*TRAIN, "--device=4"], "Did you mean --devices?"),
        ([*TRAIN, "--batch_size=4"], "--config.batch_size=VALUE"),
        ([*TRAIN, "--devices=0"], "expected 1 or more"),
        ([*TRAIN, "--devices=3"], "Use 63 or 66"),
        ([*TRAIN, "--jaxline_mode=evall"], "Did you mean 'eval'?"),
        ([*TRAIN, "--jaxline_mode=eval", "--restart"], "cannot go with an eval mode"),
        ([*TRAIN, "--config.data.path=none.csv"], "none.csv: no such file"),
        ([*TRAIN, "--experiment=none.py:A"], "none.py."),
        (["predict", "nowhere", "x.csv"], "is not a run folder"),
    ],
)
def test_a_wrong_command_exits_with_2_in_one_line(capsys, words, message):
    assert main(words) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err
    assert not Path("run").exists()


@pytest.mark.slow
def test_without_pmap_and_jit_the_numbers_are_the_same():
    words = [*TRAIN, "--config.training_steps=2"]
    assert main([*words, "--config.checkpoint_dir=eager", "--jaxline_disable_pmap_jit"]) == 0
    assert main([*words, "--config.checkpoint_dir=run"]) == 0
    assert metric_rows("eager")[0] == pytest.approx(metric_rows("run")[0], rel=1e-4)


@pytest.mark.parametrize("words", ["--help", "train --help", "predict --help", "list"])
def test_help_imports_nothing_heavy(words):
    done = python("-X", "importtime", "-m", "haiku_models", *words.split())
    assert done.returncode == 0
    assert done.stdout.startswith("Recipes" if words == "list" else "usage: haiku-models")
    assert not re.search(r"\| +(jax|numpy|pandas)$", done.stderr, re.MULTILINE)


def test_the_list_of_models_is_the_registrys():
    summaries = {name: entry.summary for name, entry in registry.MODELS.items()}
    Path("models.json").write_text(json.dumps(summaries, indent=1) + "\n")
    listed = json.loads(inspecting.MODELS.read_bytes())
    assert listed == summaries, f"Copy {Path.cwd()}/models.json over {inspecting.MODELS}."


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["table_gln", "table_mlp"])
def test_each_recipe_is_quiet_and_meets_its_stated_score(recipe):
    strict = environment(optimised=True) | {"PYTHONWARNINGS": "error::DeprecationWarning"}
    done = command("train", f"--config={recipe}", env=strict)
    assert done.returncode == 0, done.stderr
    for line in done.stderr.splitlines():
        assert re.match(r"builtin:diabetes|  \w+ +(number|target)|Training |step ", line), line
    (folder,) = Path("runs").iterdir()
    result = json.loads((folder / "result.json").read_text())
    assert re.search(r"test \(52 rows\) +model +linear +boosting +constant\nrmse +\d", done.stdout)
    assert done.stdout.endswith(f"Run folder: {folder}\n")
    stated = re.search(r"RMSE under (\d+)", (ROOT / f"configs/{recipe}.py").read_text())
    assert result["metrics"]["test/rmse"] < int(stated[1])


@pytest.mark.slow
def test_the_readmes_journey_on_real_data(shared):
    housing = shared / "tabular/california-housing/housing.csv.gz"
    flags = [f"--config.data.path={housing}", "--config.data.target=median_house_value"]
    flags += ["--config=table_mlp", "--config.training_steps=100"]
    trained = Launch("train", *flags, "--devices=4", XLA_FLAGS="").done()
    assert "on 4 CPU devices" in trained.stderr
    folder = trained.stdout.split()[-1]
    result = json.loads(Path(folder, "result.json").read_text())
    assert result["metrics"]["test/count"] == 2080
    assert result["metrics"]["test/rmse"] < result["baselines"]["linear"]["test/rmse"]
    assert 0.87 < result["metrics"]["test/coverage"] < 0.93

    evaluated = Launch("train", *flags, "--devices=4", "--jaxline_mode=eval", XLA_FLAGS="").done()
    assert evaluated.stdout == trained.stdout
    predicted = Launch("predict", folder, housing).done()
    assert predicted.stdout.startswith("id,prediction,std,lower,upper,note\n0,")
    assert predicted.stdout.count("\n") == 20_641


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar():
    terminal, child_end = pty.openpty()
    on_terminal = f"import sys; sys.stderr = open({os.ttyname(child_end)!r}, 'w', buffering=1)"
    shown = b""
    with Launch(*TRAIN, "--config.training_steps=200", first=on_terminal, TERM="xterm") as launch:
        while launch.process.is_alive() or select.select([terminal], [], [], 0)[0]:
            if select.select([terminal], [], [], 0.05)[0]:
                shown += os.read(terminal, 4096)
    os.close(child_end)
    os.close(terminal)
    assert "━".encode() in shown, shown
    assert b"200/200" in shown
    assert b"step 200" not in shown


@pytest.mark.slow
def test_an_experiment_runs_as_a_script_without_other_frameworks_and_the_command_resumes_it():
    flags = [f"--config={ROOT}/configs/table_mlp.py", *SMALL, "--jaxline_mode=train"]
    script = ROOT / "experiments/table_mlp.py"
    for name in ("tensorflow", "torch"):  # As if they were installed.
        Path(f"{name}.py").write_text(f"import os; print('{name} was imported'); os.abort()")
    variables = environment() | {"PYTHONPATH": str(Path.cwd())}
    done = python("-u", script, *flags, "--config.training_steps=20", env=variables)
    assert done.returncode == 0, done.stdout + done.stderr
    assert main([*TRAIN, "--config.training_steps=30"]) == 0
    assert [row["step"] for row in metric_rows("run") if "train/loss" in row] == [20, 30]
