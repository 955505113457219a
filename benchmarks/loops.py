"""A recipe's update, driven by the harness, by jaxline's loop or by a bare one.

    loops.py harness|jaxline|bare RECIPE SETTINGS_AS_JSON DEVICES [--seconds=6] [--fused=STEPS]

Prints the mean seconds of a compiled step. `harness` and `jaxline` are whole runs, which log
as the recipe does, and save a checkpoint inside the timed span unless the settings give another
interval. No loop validates. The bare loop's length is traced, or fixed by --fused.
"""

import argparse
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
from timing import tell, wait_for_turn

from haiku_models.config import loading, resolve
from haiku_models.data import cache
from haiku_models.hardware import backends
from haiku_models.launch import job, modes
from haiku_models.training import program, shuffling
from haiku_models.training.state import AXIS, Context

WARM_UP = 1.0
WARM_UP_STEPS = 5
SAVE_EVERY = 5.0
LONG = 1_000_000


class Stopwatch:
    """A jaxline periodic action, which prints the seconds of a step and then ends the process."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._compiled: float | None = None
        self._first: tuple[float, int] | None = None

    def __call__(self, now: float, step: int, scalars: Any = None) -> None:
        """Notes that `step` steps are done."""
        self._compiled = self._compiled or now
        if self._first is None:
            is_warm = now > self._compiled + WARM_UP and step >= WARM_UP_STEPS
            self._first = (now, step) if is_warm else None
        elif now > self._first[0] + self._seconds:
            memory = jax.local_devices()[0].memory_stats() or {}
            tell((now - self._first[0]) / (step - self._first[1]), memory.get("peak_bytes_in_use"))
            sys.exit()

    def wait_to_finish(self) -> None:
        """Nothing here runs in the background."""


def whole_run(
    config: Any, devices: int, stopwatch: Stopwatch, loop: Callable[..., None] | None = None
) -> None:
    """Trains as the command does, or with another `loop`."""
    cls = loading.load_class(config.experiment)
    for library in ("orbax.checkpoint", "tensorboardX"):  # Each takes a second, but only once.
        importlib.import_module(library)

    class Timed(cls):
        def train_loop(self, config: Any, state: Any, actions: Sequence[Any], writer: Any) -> None:
            # Compiling must not count towards the first checkpoint's time. Running would take
            # memory from the side whose turn it is.
            self.trainer.lower()[0].compile()
            wait_for_turn()
            self.trainer.run_steps(0, 0)
            for action in actions:
                action.update_time(time.time(), 0)
            (loop or cls.train_loop)(self, config, state, (stopwatch, *actions), writer)

    modes.run(job.prepare(config, Timed, devices))


def bare(config: Any, stopwatch: Stopwatch, fused: int | None) -> None:
    """The same update on the same batches, in a `fori_loop` under plain jit, with no metrics."""
    experiment = job.prepare(config, device_count=1).experiment
    sampler, size = experiment.sampler(), experiment.config.batch_size
    keys, rows = program.shuffle_keys(0), jnp.arange(size)

    def draw(data: Any, step: jax.Array) -> Any:
        if sampler:
            return sampler.draw(data, keys, step, rows)
        positions = (step * size + rows).astype(jnp.uint32)
        chosen = data and shuffling.example_indices(keys, positions, experiment.batches.size)
        return jax.tree.map(lambda array: array[chosen], data)

    def steps(state: Any, start: jax.Array, count: jax.Array, data: Any, hyper: Any) -> Any:
        def body(index: jax.Array, state: Any) -> Any:
            step = start + index
            ctx = Context(step, jax.random.fold_in(jax.random.key(0), step), rows, hyper)
            return experiment.update(state, draw(data, step), ctx)[0]

        return jax.lax.fori_loop(0, fused or count, body, state)

    # The vmap only names the axis that the update reduces over.
    named = jax.vmap(steps, in_axes=None, out_axes=None, axis_name=AXIS, axis_size=1)
    hyper = {name: jnp.float32(value) for name, value in experiment.hyperparameters().items()}
    constants = jax.device_put((sampler.arrays if sampler else experiment.data, hyper))
    state = experiment.devices.create(experiment.init, jax.random.key(0))
    compiled = jax.jit(named, donate_argnums=0).lower(state, 0, 0, *constants).compile()
    wait_for_turn()
    step = 0
    count = 1
    while True:
        began = time.time()
        for _ in range(0, count, fused or count):
            state = compiled(state, step, count, *constants)
            step += fused or count
        jax.block_until_ready(state)
        stopwatch(time.time(), step)
        count = max(count, fused or 1)
        count = max(1, min(int(count * 0.5 / (time.time() - began)), 16 * count))


def main() -> None:
    """Runs the chosen loop."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["harness", "jaxline", "bare"])
    parser.add_argument("recipe")
    parser.add_argument("settings", type=json.loads)
    parser.add_argument("devices", type=int)
    parser.add_argument("--seconds", type=float, default=6.0)
    parser.add_argument("--fused", type=int)
    arguments = parser.parse_args()
    backends.keep_freed_memory()
    backends.keep_compilations(cache.folder())
    stopwatch = Stopwatch(arguments.seconds)
    with tempfile.TemporaryDirectory() as folder:
        timed = {"training_steps": LONG, "validation_interval": LONG, "checkpoint_dir": folder}
        timed["save_checkpoint_interval"] = SAVE_EVERY
        config = resolve.resolve(arguments.recipe, timed | arguments.settings)
        if arguments.kind == "bare":
            bare(config, stopwatch, arguments.fused)
        loop = AbstractExperiment.train_loop if arguments.kind == "jaxline" else None
        whole_run(config, arguments.devices, stopwatch, loop)


if __name__ == "__main__":
    main()
