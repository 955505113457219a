"""A small experiment on generated data, and short ways to run things."""

import contextlib
import dataclasses
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import haiku as hk
import jax
import numpy as np

from haiku_models import nets
from haiku_models.config import base
from haiku_models.config.resolve import resolve
from haiku_models.data.tables.dataset import Tables
from haiku_models.launch import job, modes
from haiku_models.runs import trees
from haiku_models.runs.store import Series
from haiku_models.training.gradient import GradientExperiment

ROOT = Path(__file__).resolve().parents[1]
SMALL_MLP = {"model.name": "mlp_regression_small", "training_steps": 60}


class Toy(GradientExperiment):
    """Least squares with a tiny MLP and dropout, on 103 generated examples."""

    dropout_rate = 0.25

    def training_data(self):
        inputs = np.random.default_rng(0).normal(size=(103, 3))
        return {"inputs": inputs, "targets": np.sin(inputs @ [1.0, -2.0, 0.5])}

    def forward(self, inputs, is_training):
        return nets.MLP([8], 1, dropout_rate=self.dropout_rate)(inputs, is_training)[:, 0]

    def loss(self, outputs, batch):
        return (outputs - batch["targets"]) ** 2

    def validate(self, weights):
        outputs = self.map_examples(self.outputs, weights, self.data["inputs"])
        return {"loss": np.mean((outputs - self.data["targets"]) ** 2), "count": len(outputs)}

    def test(self, best):
        return self.validate(best.weights)


class Linear(Toy):
    """A model whose gradient is easy to write by hand."""

    def forward(self, inputs, is_training):
        return hk.Linear(1, name="line")(inputs)[:, 0]


def toy_config(**overrides):
    """Keys with a dot are given with two underscores. SGD, since Adam hides a wrong scale."""
    settings = {"training_steps": 30, "batch_size": 16, "optimizer.name": "sgd"}
    settings |= {"optimizer.learning_rate": 0.02, "checkpoint_dir": "run"}
    settings |= {key.replace("__", "."): value for key, value in overrides.items()}
    return resolve(base.gradient_config("support:Toy"), settings)


def toy(cls=Toy, devices=1, **overrides):
    return cls("train", config=toy_config(**overrides).experiment_kwargs.config, devices=devices)


def run(config, cls=None, devices=1, mode="train", restart=False):
    """Runs a config in this process; returns the job and its result."""
    prepared = job.prepare(config, cls, devices)
    prepared = prepared if restart else job.resumed(prepared)
    return prepared, modes.run(prepared, mode, restart=restart)


def run_table(recipe, frame, target, devices=1, name="table", **overrides):
    frame.to_csv(f"{name}.csv", index=False)
    settings = {"data.path": f"{name}.csv", "data.target": target}
    settings |= {key.replace("__", "."): value for key, value in overrides.items()}
    return run(resolve(recipe, settings), devices=devices)


def loaded_table(spec):
    """Reads, splits and encodes a table in float32, outside any experiment."""
    tables = Tables({"data": dataclasses.asdict(spec), "precision": "float32"})
    assert tables.loaded
    return tables


def advance(experiment, *stops):
    """Runs the compiled program from step 0, ending a dispatch at each of `stops`."""
    for start, stop in zip((0, *stops), stops, strict=False):
        experiment.trainer.run_steps(start, stop)
    return experiment


def first_weights(recipe, settings):
    """The weights with which a run would begin."""
    experiment = job.prepare(resolve(recipe, settings), device_count=1).experiment
    with contextlib.closing(experiment):
        return experiment.trainer.program.shared(experiment.weights)[0]


def shared_state(experiment, seed=0):
    return experiment.trainer.program.shared(lambda shared: shared)[seed]


def saved(folder, series="latest"):
    """A run's newest checkpoint, as its step and a flat dict."""
    step, tree = Series(Path(folder) / "checkpoints" / series).load()
    return step, {"/".join(path): leaf for path, leaf in trees.items(tree)}


def saved_experiment(folder):
    return {k: v for k, v in saved(folder)[1].items() if k.startswith("experiment/")}


def saving_at(step):
    """The flags with which a run keeps its checkpoint of `step`, for `copy_cut_short`."""
    saves = {"checkpoint_interval_type": "steps", "save_checkpoint_interval": step}
    return saves | {"max_checkpoints_to_keep": 99}


def copy_cut_short(folder, copy, step):
    """Copies a finished run as if it had been killed after `step`, which spares a second run."""
    shutil.copytree(folder, copy)
    Path(copy, "result.json").unlink()
    for checkpoint in Path(copy).glob("checkpoints/*/[0-9]*"):
        if int(checkpoint.name) > step:
            shutil.rmtree(checkpoint)
    assert saved(copy)[0] == step


def jitted(function):
    """`hk.transform_with_state`, compiled: run eagerly, each operation is compiled by itself."""
    return hk.TransformedWithState(*map(jax.jit, hk.transform_with_state(function)))


def assert_same_bits(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert jax.tree.leaves(first)
    jax.tree.map(np.testing.assert_array_equal, first, second)


def assert_close(first, second):
    """To the rounding of float32 sums in another order, over some tens of steps."""
    assert jax.tree.leaves(first)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=2e-6), first, second)


def metric_rows(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def environment(optimised=False):
    """Unless it is to be `optimised` as a user's is, a process compiles as quickly as this one."""
    usual = {"PYTHONDONTWRITEBYTECODE": ""} | ({"XLA_FLAGS": ""} if optimised else {})
    return os.environ | usual | {"PYTHONPATH": str(ROOT / "tests"), "JAX_PLATFORMS": "cpu"}


def python(*words, **options):
    """Runs Python in a new process."""
    arguments = [sys.executable, *map(str, words)]
    options = {"env": environment(), "timeout": 240} | options
    return subprocess.run(arguments, capture_output=True, text=True, check=False, **options)


def command(*words, **options):
    """Runs `haiku-models` in a new process."""
    return python("-m", "haiku_models", *words, **options)
