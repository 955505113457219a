"""A recipe's update, driven by the harness, by jaxline's loop or by a bare one, for speed.py.

    loops.py harness|jaxline|bare RECIPE SETTINGS_AS_JSON DEVICES

Prints the mean seconds of a step, once it has been compiled. The first two are whole runs, which
log as the recipe does and save a checkpoint inside the timed span. None validates.
"""

import importlib
import json
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxline.experiment import AbstractExperiment

from haiku_models import backends
from haiku_models.config import loading, resolve
from haiku_models.data import cache
from haiku_models.launch import job, modes
from haiku_models.training import program, shuffling
from haiku_models.training.state import AXIS, Context

WARM_UP, SECONDS, SAVE_EVERY = 1.0, 6.0, 5.0
LONG = 1_000_000


class Stopwatch:
    """Hears of steps, as a periodic action of jaxline's does, and ends the process with a rate."""

    def __init__(self) -> None:
        self._compiled: float | None = None
        self._first: tuple[float, int] | None = None

    def __call__(self, now: float, step: int, scalars: Any = None) -> None:
        """Notes that `step` steps are done."""
        self._compiled = self._compiled or now
        if self._first is None:
            self._first = (now, step) if now > self._compiled + WARM_UP else None
        elif now > self._first[0] + SECONDS:
            print((now - self._first[0]) / (step - self._first[1]))
            sys.exit()

    def wait_to_finish(self) -> None:
        """Nothing here runs in the background."""


def whole_run(config: Any, devices: int, loop: Callable[..., None] | None = None) -> None:
    """Trains as the command does, or with another `loop`."""
    cls = loading.load_class(config.experiment)
    # The first save would import it, which takes seconds, but only once in a run.
    importlib.import_module("orbax.checkpoint")

    class Timed(cls):
        def train_loop(self, config: Any, state: Any, actions: Sequence[Any], writer: Any) -> None:
            self.run_steps(0, 0)  # Compiling must not count towards the first checkpoint's time.
            for action in actions:
                action.update_time(time.time(), 0)
            (loop or cls.train_loop)(self, config, state, (Stopwatch(), *actions), writer)

    modes.run(job.prepare(config, Timed, devices))


def bare(config: Any) -> None:
    """The same update on the same batches, in a `fori_loop` under plain jit, with no metrics."""
    experiment = job.prepare(config).experiment
    sampler, size = experiment.sampler(), experiment.config.batch_size
    keys, rows = program.shuffle_keys(0), jnp.arange(size)

    def draw(data: Any, step: jax.Array) -> Any:
        if sampler:
            return sampler.draw(data, keys, step, rows)
        positions = (step * size + rows).astype(jnp.uint32)
        chosen = data and shuffling.example_indices(keys, positions, experiment.num_examples)
        return jax.tree.map(lambda array: array[chosen], data)

    def steps(state: Any, start: jax.Array, stop: jax.Array, data: Any, hyper: Any) -> Any:
        def body(step: jax.Array, state: Any) -> Any:
            ctx = Context(step, jax.random.fold_in(jax.random.key(0), step), rows, hyper)
            return experiment.update(state, draw(data, step), ctx)[0]

        return jax.lax.fori_loop(start, stop, body, state)

    # The vmap only names the axis that the update reduces over.
    named = jax.vmap(steps, in_axes=None, out_axes=None, axis_name=AXIS, axis_size=1)
    compiled, stopwatch = jax.jit(named, donate_argnums=0), Stopwatch()
    hyper = {name: jnp.float32(value) for name, value in experiment.hyperparameters().items()}
    constants = jax.device_put((sampler.arrays if sampler else experiment.data, hyper))
    state, step, count = jax.jit(experiment.init)(jax.random.key(0)), 0, 1
    while True:
        began = time.time()
        state = jax.block_until_ready(compiled(state, step, step + count, *constants))
        stopwatch(time.time(), step := step + count)
        count = max(1, min(int(count * 0.5 / (time.time() - began)), 16 * count))


def main(kind: str, recipe: str, settings: str, devices: str) -> None:
    """Runs one of the three."""
    backends.keep_compilations(cache.folder())
    with tempfile.TemporaryDirectory() as folder:
        timed = {"training_steps": LONG, "validation_interval": LONG, "checkpoint_dir": folder}
        timed["save_checkpoint_interval"] = SAVE_EVERY
        config = resolve.resolve(recipe, json.loads(settings) | timed)
        if kind == "bare":
            bare(config)
        whole_run(
            config, int(devices), AbstractExperiment.train_loop if kind == "jaxline" else None
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
