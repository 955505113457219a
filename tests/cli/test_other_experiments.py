"""Experiments from outside the project: on our base class, and on jaxline's alone."""

from pathlib import Path

import numpy as np
import pytest

from haiku_models.cli.main import main
from processes import Launch, Python
from support import metric_rows, saved

CRASHING = """
import time
from haiku_models.config import base
from support import Toy

def get_config():
    return base.gradient_config("crashing.py:Crashing")

class Crashing(Toy):
    def validate(self, weights):
        if self.mode == "{crashes}":
            raise ZeroDivisionError("the planted fault")
        if self.mode == "train" and self.trainer.selection.best:
            time.sleep(3600)  # The process must not wait for this thread.
        return super().validate(weights)
"""

PLAIN = """
import collections, functools
import jax, jax.numpy as jnp
from absl import app, flags
from jaxline import base_config, experiment, utils
from haiku_models import platform

Count = collections.namedtuple("Count", "total")

def get_config():
    config = base_config.get_base_config()
    config.training_steps = 4
    config.checkpoint_dir = "run"
    config.best_model_eval_metric = "score"
    config.experiment_kwargs = type(config)({"config": {"increment": 1.0}})
    return config

class Plain(experiment.AbstractExperiment):
    CHECKPOINT_ATTRS = {"_count": "count"}

    def __init__(self, mode, init_rng, config):
        self._count = utils.bcast_local_devices(Count(jnp.zeros(2)))
        self._add = jax.pmap(lambda count: Count(count.total + config.increment), donate_argnums=0)

    def step(self, global_step, rng, writer):
        self._count = self._add(self._count)
        return {"total": utils.get_first(self._count).total[0]}

    def evaluate(self, global_step, rng, writer):
        return {"score": utils.get_first(self._count).total[0]}

if __name__ == "__main__":
    flags.DEFINE_string("own_flag", None, "")
    flags.mark_flag_as_required("config")
    app.run(functools.partial(platform.main, Plain))
"""


@pytest.mark.slow
@pytest.mark.parametrize("thread", ["train", "eval"])
def test_a_crash_in_either_thread_ends_the_process_with_that_error(thread):
    Path("crashing.py").write_text(CRASHING.format(crashes=thread))
    flags = ["--config=crashing.py", "--jaxline_mode=train_eval_multithreaded"]
    done = Launch("train", *flags, "--config.save_initial_train_checkpoint").done(1)
    assert done.stderr.endswith("ZeroDivisionError: the planted fault\n")
    assert done.stderr.count("Traceback") == 1


@pytest.mark.slow
def test_a_plain_jaxline_experiment_gets_disk_checkpoints_in_every_mode():
    Path("plain.py").write_text(PLAIN)
    words = ["train", "--config=plain.py", "--experiment=plain.py:Plain"]
    assert main(words) == 0
    assert main([*words, "--jaxline_mode=eval"]) == 0
    assert (
        main([*words, "--jaxline_mode=train_eval_multithreaded", "--config.training_steps=7"]) == 0
    )
    assert saved("run")[1]["experiment/count/total"].tolist() == [7, 7]
    assert saved("run", "best")[1]["jaxline/best_eval_metric_value"] == 7
    assert metric_rows("run") == [
        {"step": step, name: step}
        for step in (4, 7)
        for name in ("train/total", "validation/score")
    ]


@pytest.mark.slow
def test_platform_main_stands_in_for_jaxlines_under_absl():
    Path("plain.py").write_text(PLAIN)
    flags = [
        "--config",
        "plain.py",
        "--own_flag=1",
        "--config.experiment_kwargs.config.increment=2",
    ]
    done = Python("plain.py", *flags, "--devices=2", "--noconfig.log_async").done()
    assert done.stdout == "Run folder: run\n"
    np.testing.assert_array_equal(saved("run")[1]["experiment/count/total"], [8, 8])
