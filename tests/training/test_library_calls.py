"""`train`, `load` and the estimators leave the caller's process as they found it."""

import gc
import platform
import threading
import weakref
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

import haiku_models as hm
from haiku_models.estimators import Regressor, fitting
from support import Linear, python, toy_config

pytestmark = pytest.mark.slow

CALLER = """
import logging, os, warnings
import numpy as np
import haiku_models as hm
from haiku_models.estimators import Regressor
from haiku_models.hardware import backends

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

def settings():
    of_pillow = [kind for _, _, kind, _, _ in warnings.filters if "PIL" in kind.__module__]
    of_jax = {name: value for name, value in os.environ.items() if "XLA" in name or "JAX" in name}
    return of_jax, logging.root.manager.disable, of_pillow

backends._cpu_features = lambda: "avx2"  # for which XLA gets a flag
logging.disable(logging.DEBUG)
before = settings()
rows = np.random.default_rng(0).normal(size=(50, 2))
small = {"training_steps": 2, "hidden_sizes": (), "overrides": {"model.name": "mlp_regression"}}
Regressor(**small).fit(rows, rows.sum(1))
hm.load("run", trust_run_code=True)
assert settings() == before, settings()
least = resident()
np.ones(2**25).sum()
assert resident() - least < 2**26, "A freed array of 256 MiB is still resident."
"""


def programs():
    gc.collect()
    gc.collect()  # The first has freed a predictor, which only then lets go of its experiment.
    return len(jax.devices()[0].client.live_executables())


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="reads glibc's and Linux's state")
def test_the_allocator_and_the_environment_are_left_alone():
    hm.train(toy_config(training_steps=1), devices=1)
    done = python("-c", CALLER)
    assert done.returncode == 0, done.stderr


def test_train_keeps_its_programs_on_disk_but_not_the_callers():
    def kept():
        return len([*Path(".cache").glob("compiled-*/*")])

    suites = jax.config.values["jax_compilation_cache_dir"]
    jax.config.update("jax_compilation_cache_dir", None)
    try:
        hm.train("table_mlp", {"training_steps": 1, "model.hidden_sizes": (3,)}, devices=1)
        count = kept()
        jax.jit(lambda x: x * 1234.5)(1.0)
        assert jax.config.values["jax_compilation_cache_dir"] is None
        assert kept() == count > 0
    finally:
        jax.config.update("jax_compilation_cache_dir", suites)
        compilation_cache.reset_cache()


def test_a_finished_run_and_a_dropped_predictor_leave_no_experiment_program_or_thread():
    made = []
    finished = hm.train(toy_config(training_steps=2), devices=1)

    class Watched(Linear):
        def check_config(self):
            made.append(weakref.ref(self))

    def train_and_predict(folder):
        config = toy_config(training_steps=2, checkpoint_dir=folder)
        hm.train(config, experiment=Watched, devices=1)
        hm.load(finished).predict(np.ones((2, 3)))
        for thread in threading.enumerate():
            if thread.name.startswith("checkpoint-writer"):
                thread.join(5)
                assert not thread.is_alive()
        return programs()

    assert train_and_predict("first") >= train_and_predict("second")
    assert [experiment() for experiment in made] == [None] * 2


@pytest.mark.filterwarnings("ignore:The model does no better")
def test_estimators_keep_the_programs_of_only_their_latest_shapes(monkeypatch):
    monkeypatch.setattr(fitting, "_CACHE_SIZE", 1)
    monkeypatch.setattr(fitting, "_compiled", type(fitting._compiled)())
    small = {"training_steps": 2, "hidden_sizes": (), "overrides": {"model.name": "mlp_regression"}}
    kept = []
    for width in (2, 3):
        rows = np.random.default_rng(0).normal(size=(50, width))
        Regressor(**small).fit(rows, rows.sum(1))
        kept += map(weakref.ref, fitting._compiled.values())
    gc.collect()
    assert [experiment() is None for experiment in kept] == [True, False]
