"""`check --run`: a run's real steps, eager and compiled, on one device and four, and twice."""

from pathlib import Path

import pytest

from haiku_models.cli.main import main
from haiku_models.launch import replay
from support import run, run_table, toy_config

pytestmark = pytest.mark.slow

MODEL = """
import haiku as hk, jax, numpy as np
from support import Toy

@jax.custom_vjp
def steeper_when_compiled(x):
    return x

steeper_when_compiled.defvjp(
    lambda x: (x, None), lambda _, g: (g * (1 + isinstance(g, jax.core.Tracer)),)
)

class Culprit(hk.Module):
    def __call__(self, x):
        return {}

class Mine(Toy):
    def forward(self, inputs, is_training):
        return hk.Linear(1, name="last")(Culprit()(hk.Linear(3, name="first")(inputs)))[:, 0]
"""


def trained(expression):
    Path("mine.py").write_text(MODEL.format(expression))
    run(toy_config(experiment="mine.py:Mine", training_steps=10))


def contents():
    return {file: file.read_bytes() for file in Path("run").rglob("*") if file.is_file()}


def test_a_sound_run_with_dropout_and_adam_passes_and_is_left_as_it_was(capsys):
    run(toy_config(optimizer__name="adamw"))
    before = contents()
    assert main(["check", "--run=run", "--steps=2"]) == 0
    output = capsys.readouterr().out
    assert "2 steps of run, from step 30 of seed 42" in output
    assert "4 devices equal one" in output
    assert "3 passed, 0 failed, 0 skipped" in output
    assert contents() == before


@pytest.mark.parametrize(
    ("expression", "failed", "words"),
    [
        ("x - x.mean(axis=0, keepdims=True)", ["pmap"], "First in the results, gradient of last/"),
        ("steeper_when_compiled(x)", ["jit"], "First in the results, gradient of first/"),
        ("x + np.float32(np.random.normal())", ["jit", "pmap", "repeat"], "forward, its output"),
    ],
)
def test_the_first_gradient_that_differs_is_reported_with_its_module(expression, failed, words):
    trained(expression)
    report = replay.check_run("run", steps=1)
    assert report.failed == failed
    finding = report[failed[-1]].finding
    assert (finding.module, finding.summary[:10]) == ("culprit", "at step 11")
    assert words in finding.detail


def test_a_mended_model_is_checked_with_the_old_weights():
    trained("x - x.mean(axis=0, keepdims=True)")
    Path("mine.py").write_text(MODEL.format("x"))
    report = replay.check_run("run", device_count=1, steps=1)
    assert (report.passed, report.skipped) == (["jit", "repeat"], ["pmap"])
    assert "Changed since the run was trained: source file mine.py" in report.tolerance


def test_a_gln_has_updates_but_no_gradients(houses):
    settings = {"model__output_sizes": (2,), "training_steps": 20, "checkpoint_dir": "run"}
    run_table("table_gln", houses, "price", seeds=2, **settings)
    assert replay.check_run("run", steps=1).passed == ["jit", "pmap", "repeat"]
