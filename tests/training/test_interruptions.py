"""Kills, signals, time limits and full disks, with real processes."""

import random
import signal
import time
from pathlib import Path

import pytest

import kinds
from processes import Launch, newest
from support import assert_same_bits, metric_rows, saved

pytestmark = pytest.mark.slow

EXPERIMENT = """
import hashlib, os, pathlib
from haiku_models import nets
from haiku_models.config import base
from support import Toy

def get_config():
    config = base.gradient_config("slow.py:Slow")
    config.training_steps, config.checkpoint_dir, config.log_train_data_interval = 60, "run", 5.0
    config.experiment_kwargs.config.width = 8
    return config

def stage(name):
    if os.environ.get("STUCK_IN") == name:
        pathlib.Path(name).touch()
        hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)  # Like XLA, it heeds no signal.

stage("importing")

class Slow(Toy):
    def training_data(self):
        stage("reading")
        return super().training_data()

    def forward(self, inputs, is_training):
        return nets.MLP([self.config.width], 1, dropout_rate=0.2)(inputs, is_training)[:, 0]

    def update(self, *arguments):
        stage("compiling")
        return super().update(*arguments)

    def validate(self, weights):
        stage(f"validating after {self.trainer.selection.step}")
        return super().validate(weights)

    def test(self, best):
        stage("testing")
        return super().test(best)
"""
SLOW = ["train", "--config=slow.py"]
ENDLESS = ["--config.training_steps=9999999", "--config.validation_interval=100"]


@pytest.fixture(autouse=True)
def slow(in_scratch_folder):
    Path("slow.py").write_text(EXPERIMENT)


@pytest.mark.parametrize("kind", ["streamed images", "memory", "replay"])
def test_a_killed_run_ends_as_an_unbroken_one_does(kind):
    """benchmarks/kills.py has many more, and tables, graphs and an agent with memory too."""
    kinds.write_data()
    length = f"training_steps={kinds.steps(kind) // 3}"
    words = kinds.command(kind, length, "checkpoint_dir=run")
    words += [
        "--config.interval_type=steps",
        f"--config.save_checkpoint_interval={kinds.steps(kind) // 20}",
    ]
    with Launch(*words) as victim:
        victim.until(
            lambda: newest("run") and Path("run/checkpoints/latest/.temporary-new").exists()
        )
        time.sleep(random.Random(kind).uniform(0, 0.02))
        victim.send(signal.SIGKILL).done(-signal.SIGKILL)
    assert "Resuming run at step" in Launch(*words).done().stderr
    Launch(*kinds.command(kind, length, "checkpoint_dir=whole")).done()
    assert_same_bits(kinds.outcome("run"), kinds.outcome("whole"))


def test_a_signal_at_any_stage_saves_what_there_is_and_the_run_ends_the_same():
    for stage, number, said in [
        ("importing", signal.SIGUSR1, "Nothing was lost"),
        ("reading", signal.SIGINT, "Nothing was lost"),
        ("compiling", signal.SIGTERM, "No step was taken"),
        ("validating after 20", signal.SIGUSR1, "Step 30 is saved in run"),
        ("compiling", signal.SIGINT, "Step 30 is saved in run"),
        ("validating after 50", signal.SIGTERM, "Step 60 is saved in run"),
        ("testing", signal.SIGTERM, "Step 60 is saved in run"),
    ]:
        with Launch(*SLOW, STUCK_IN=stage) as launch:
            launch.until(Path(stage).exists).send(number).done(128 + number)
        Path(stage).unlink()
        assert launch.stderr.splitlines()[-1].startswith(f"Stopped by {number.name}. {said}")
        assert "the same command" in launch.stderr
    Launch(*SLOW).done()
    Launch(*SLOW, "--config.checkpoint_dir=whole").done()
    assert_same_bits(kinds.outcome("run"), kinds.outcome("whole"))
    assert "experiment/unlogged" not in saved("run")[1]
    assert not Path("run/.trainer.lock").exists()


def test_the_time_limit_and_a_signal_stop_a_run_between_steps():
    limited = Launch(*SLOW, "--time_limit=0.5s", STUCK_IN="reading").done(128 + signal.SIGALRM)
    assert limited.stderr.startswith("Stopped by the time limit.")
    with Launch(*SLOW, *ENDLESS, "--config.validation_interval=9999999") as launch:
        launch.until(lambda: Path("run/tensorboard").exists())
        second = Launch(*SLOW, *ENDLESS).done(2)
        launch.send(signal.SIGUSR1).done(128 + signal.SIGUSR1)
    assert "another process is training in this folder (process " in second.stderr
    assert f"Step {newest('run'):,} is saved in run" in launch.stderr
    assert newest("run") >= metric_rows("run")[-1]["step"] > 0


@pytest.mark.parametrize(
    ("most_bytes", "message"),
    [(12_000, "metrics.jsonl: could not be written"), (5000, "a checkpoint could not be saved")],
)
def test_a_full_disk_is_reported_and_loses_nothing(most_bytes, message):
    flags = ["--config.optimizer.decay_steps=600", "--config.validation_interval=100"]
    if "checkpoint" in message:
        flags += ["--config.width=999", "--config.log_train_data_interval=300"]
        flags += ["--config.batch_size=4"]
    Launch(*SLOW, *flags, "--config.training_steps=300").done()
    flags += ["--config.training_steps=600"]
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, [{most_bytes}] * 2)"
    quiet = "; import jax; jax.config.update('jax_compilation_cache_dir', None)"
    full = Launch(*SLOW, *flags, first=limit + quiet).done(1)
    assert message in full.stderr
    assert "Traceback" not in full.stderr
    assert saved("run")[0] == 300
    Launch(*SLOW, *flags).done()
    Launch(*SLOW, *flags, "--config.checkpoint_dir=whole").done()
    assert_same_bits(kinds.outcome("run"), kinds.outcome("whole"))


def test_an_evaluator_beside_a_trainer_that_keeps_one_checkpoint_doubles_no_row():
    flags = [*SLOW, *ENDLESS, "--config.max_checkpoints_to_keep=1"]
    flags += ["--config.interval_type=steps", "--config.save_checkpoint_interval=100"]
    with Launch(*flags) as trainer, Launch(*flags, "--jaxline_mode=eval") as evaluator:
        evaluator.until(lambda: evaluator.stderr.count("evaluated step") >= 5)
        evaluator.send(signal.SIGTERM).done(143)
        trainer.send(signal.SIGTERM).done(143)
    assert "damaged" not in evaluator.stderr
    steps = [row["step"] for row in metric_rows("run") if "validation/loss" in row]
    assert steps == [*range(100, steps[-1] + 1, 100)]
