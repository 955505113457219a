"""The rules of docs/architecture.md that import-linter cannot check."""

import ast
import re
import sys
import tempfile
from pathlib import Path

import pandas as pd
import pytest

import haiku_models as hm
import stored_runs
from haiku_models.tasks.control import ControlExperiment
from haiku_models.training.experiment import Experiment
from haiku_models.training.gradient import GradientExperiment
from haiku_models.training.program import Program
from support import ROOT

SOURCE = ROOT / "haiku_models"
# These hold or drive an experiment. Everything else in their folders is a part of one.
HOLDERS = {"training/experiment.py", "training/gradient.py", "training/results.py"}


def test_no_part_holds_an_experiment():
    parts = [file for name in ("training", "tasks", "rl") for file in (SOURCE / name).rglob("*.py")]
    assert len(parts) > 50
    holding = [
        f"{file}:{node.lineno}"
        for file in parts
        if file.relative_to(SOURCE).as_posix() not in HOLDERS
        for node in ast.walk(ast.parse(file.read_text()))
        if (isinstance(node, ast.arg) and node.arg == "experiment")
        or (isinstance(node, ast.Attribute) and node.attr in ("_experiment", "composition"))
    ]
    assert not holding


def test_every_hook_in_the_manual_is_a_documented_method():
    rows = re.findall(r"^\| (`\w.*?) \|", (ROOT / "docs/experiments.md").read_text(), re.MULTILINE)
    hooks = {name for row in rows for name in re.findall(r"`([a-z_]+)(?:\(\))?`", row)} - {"batch"}
    assert {"test_on", "after_descent", "batch_source"} <= hooks
    for name in hooks:
        method = vars(Experiment).get(name) or vars(GradientExperiment)[name]
        assert method.__doc__, name
        assert method.__qualname__.endswith(f"Experiment.{name}")
    for experiment in (Experiment, GradientExperiment, ControlExperiment):
        assert not hasattr(experiment, "__getattr__")


def test_only_the_migration_knows_of_earlier_releases():
    files = [*SOURCE.rglob("*.py"), *ROOT.glob("configs/*.py"), *ROOT.glob("experiments/*.py")]
    pattern = re.compile(r"defaults_version|format.1\b|(first|earlier) release", re.IGNORECASE)
    assert {file.parent.name for file in files if pattern.search(file.read_text())} == {"migrate"}


_written = []  # An audit hook cannot be removed, so it records only while this has a list in it.


def _audit(event, arguments):
    is_writing = event == "open" and {*"wxa+"} & {*str(arguments[1] or "")}
    if _written and (is_writing or event in ("os.mkdir", "tempfile.mkdtemp", "tempfile.mkstemp")):
        _written[0].append(str(arguments[0]))


@pytest.mark.slow
def test_a_predictor_builds_no_trainer_reads_no_training_data_and_writes_no_file(monkeypatch):
    stored_runs.copy_run("table_mlp")
    frame = pd.read_csv(stored_runs.unpacked() / "table.csv")
    monkeypatch.setattr(Program, "__init__", None)
    sys.addaudithook(_audit)
    _written.append([])
    try:
        model = hm.load("table_mlp")
        usual, wide = model.predict(frame), model.predict(frame, level=0.99)
        assert model.evaluate(frame)["test/count"] == len(frame)
        with tempfile.TemporaryDirectory() as noticed:
            pass
    finally:
        written = _written.pop()
    assert {path for path in written if not re.search("jax|__pycache__", path)} == {noticed}
    assert not {"trainer", "learner", "batches"} & vars(model.experiment).keys()
    assert not Path("table.csv").exists()
    assert usual["prediction"].equals(wide["prediction"])
    assert (wide["upper"] > usual["upper"]).all()
