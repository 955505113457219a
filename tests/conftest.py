"""Every test runs on four CPU devices, with implicit rank promotion and warnings as errors."""

import atexit
import collections
import functools
import gc
import logging
import os
from pathlib import Path

import hypothesis
import jax
import numpy as np
import pandas as pd
import pytest
import threadpoolctl
from jax._src import api

import savings
from haiku_models.cli import startup
from haiku_models.hardware import backends
from haiku_models.reports import charts

# Compiling is most of the suite's time.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
if jax.__version_info__ < (0, 11):  # This halves it again. XLA aborts on a flag that it has lost.
    os.environ["XLA_FLAGS"] += (
        " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
        " --xla_cpu_opt_preset=FAST_COMPILE"
    )
backends.tune_cpu_compiler()  # as the processes that tests start would
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
savings.trace_quickly()
atexit.unregister(api.clean_up)  # It would free a worker's programs one by one, for ten seconds.
os.environ["OMP_NUM_THREADS"] = "1"  # The other core is busy, so a second thread would only spin.
threadpoolctl.threadpool_limits(1)  # the same, for the libraries that are loaded already

hypothesis.settings.register_profile(
    "quick", derandomize=True, max_examples=40, deadline=None, database=None
)
hypothesis.settings.load_profile("quick")

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"
# These files have few tests for their time, or are the longest, so the workers begin with them.
BEGUN_FIRST = (
    "tests/runs/test_recorded.py",
    "tests/nets/test_battery.py",
    "tests/test_site.py",
    "tests/accelerators/test_accept.py",
)


@pytest.hookimpl(tryfirst=True)  # before pytest orders the tests that share a fixture
def pytest_collection_modifyitems(items):
    """A file's tests go to one worker, unless they name a group. Short files come last."""
    for item in items:
        item.runtest = functools.partial(startup.in_a_large_frame, item.runtest)
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(file_of(item)))
    slow = collections.Counter(file_of(item) for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: (file_of(item) not in BEGUN_FIRST, -slow[file_of(item)]))


def file_of(item):
    return item.nodeid.partition("::")[0]


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(pytestconfig):
    """The workers, their processes and later runs share programs. `--cache-clear` drops them."""
    backends.keep_compilations(pytestconfig.cache.mkdir("jax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    for name in ("jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"):
        os.environ[name.upper()] = str(jax.config.values[name])


@pytest.fixture(scope="module", autouse=True)
def old_objects_are_not_searched():
    """The battery's search for leaked tracers goes through every object that may be garbage."""
    # Each compiled program maps memory, and XLA aborts at Linux's limit of 65,530 maps.
    if (maps := Path("/proc/self/maps")).exists() and maps.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
        gc.unfreeze()
        gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HAIKU_MODELS_CACHE", str(tmp_path / ".cache"))
    logger = logging.getLogger("haiku_models")
    logger.handlers, logger.propagate = [], True  # An earlier test may have run a command.
    caplog.set_level(logging.INFO, "haiku_models")


@pytest.fixture(autouse=True)
def charts_are_drawn_on_request(request):
    """runs/test_recorded.py draws the charts of every recipe."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("draws_charts"):
            patch.setattr(charts, "figure", savings.caption_only)
        yield


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the real data sets in ../shared/data")
    return SHARED


@pytest.fixture
def houses():
    """A generated table with a known rule, a category, missing values and an id."""
    rng = np.random.default_rng(0)
    size, age = rng.uniform(30, 200, 300).round(1), rng.integers(0, 80, 300).astype(float)
    town = rng.choice(["Ayr", "Bath", "Köln"], 300)
    price = 20 * size - 8 * age + 600 * (town == "Bath") + 1000 + rng.normal(0, 100, 300)
    age[::17] = np.nan
    return pd.DataFrame(
        {
            "id": np.arange(300) + 5000,
            "size": size,
            "age": age,
            "town": town,
            "price": price.round(2),
        }
    )
