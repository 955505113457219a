"""The trainer: the loop, with validation, the choice of the best weights, and snapshots."""

import contextlib
import functools
import json
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from haiku_models.compat import patches
from haiku_models.errors import DivergedError, UsageError
from haiku_models.hardware import backends, hosts
from haiku_models.runs import trees
from haiku_models.runs.metrics import by_seed, mean_metrics
from haiku_models.training import selection, streaming
from haiku_models.training.pacing import Pacing
from haiku_models.training.program import NO_STEP, Program
from haiku_models.training.selection import Checkpoint, Selection
from haiku_models.training.state import PyTree
from haiku_models.training.streaming import Feeder, Prefetcher, Stream


class Trainer:
    """Holds all that training changes, and gives it jaxline's interface.

    Args:
      experiment: an `Experiment`, whose hooks it calls.
    """

    def __init__(self, experiment: Any) -> None:
        self._experiment = experiment
        self._seeds = experiment.seeds
        self._scope = experiment.precision.scope
        self.while_validating: Callable[[], Any] = contextlib.nullcontext
        """Makes a context, inside which another thread may take a snapshot."""
        self.is_stopped = False
        """Set to end the run after the present step, as a callback may ask."""
        self.first_horizon: int | None = None
        """Where the schedule of a restored run ends."""
        self.compiled_as: Trainer | None = None
        """Another, whose compiled program serves this one too."""
        self._unlogged: dict[str, Any] | None = None  # a step's metrics, until it is validated
        # Restored only once it is needed: an evaluator's twin shares the trainer's source.
        self._stored_source: Mapping[str, Any] | None = None

    @functools.cached_property
    def selection(self) -> Selection:
        """Each seed's best weights so far."""
        config = self._experiment.config
        return Selection(
            config.best_model_eval_metric,
            config.best_model_eval_metric_higher_is_better,
            config.early_stopping_patience,
            self._experiment.TIES_GO_TO_LATER,
        )

    @property
    def has_unlogged_step(self) -> bool:
        """Whether the last step is yet to be validated and logged, as after a stop in between."""
        return self._unlogged is not None

    @property
    def has_stopped_early(self) -> bool:
        """Whether the run has ended before its length."""
        return self.is_stopped or self.selection.all_stopped

    def close(self) -> None:
        """Ends the workers that read ahead."""
        for name in ("_placed_batches", "_prefetcher"):
            part = vars(self).get(name)
            if isinstance(part, Feeder | Prefetcher):
                part.close()

    # jaxline's interface.

    def should_run_step(self, global_step: int, config: ConfigDict) -> bool:
        """Whether the run goes on after so many steps."""
        return global_step < self._experiment.training_steps and not self.has_stopped_early

    def step(self, *, global_step: Any, rng: Any = None, writer: Any = None) -> dict[str, Any]:
        """Takes exactly one step, so that jaxline's own loop can drive the experiment."""
        start = patches.host_step(global_step)
        self._advance(start, start + 1, 1)
        return self._validated(start + 1, writer)

    def train_loop(
        self, config: ConfigDict, state: Any, periodic_actions: Sequence[Any], writer: Any = None
    ) -> None:
        """Takes many steps a dispatch, with the same result as `step` would give."""
        experiment = self._experiment
        pacing = Pacing(config, experiment.validation_interval, experiment.training_steps)
        while self.has_unlogged_step or experiment.should_run_step(state.global_step, config):
            if not self.has_unlogged_step:
                start = state.global_step
                stop = pacing.next_stop(start)
                began = time.perf_counter()
                self._advance(start, stop, pacing.logging_steps)
                pacing.record(stop - start, hosts.gathered(time.perf_counter() - began)[0])
                state.global_step = stop
            scalars = self._validated(state.global_step, writer)
            # jaxline lists saving before logging. A checkpoint must not get ahead of the log.
            for action in reversed(periodic_actions):
                action(time.time(), state.global_step, scalars)
                action.wait_to_finish()

    def evaluate(self, *, global_step: Any, rng: Any = None, writer: Any = None) -> dict[str, Any]:
        """Returns the validation metrics of the present weights."""
        return mean_metrics("validation", [c.metrics for c in self.candidates(global_step)])

    def snapshot_state(self) -> trees.Nested:
        """Returns all that a resumed run needs, as nested dicts."""
        with self._scope():
            snapshot: trees.Nested = {"program": self.program.snapshot()}
        snapshot["horizon"] = self._experiment.horizon
        snapshot["validated_step"] = self.selection.step
        source = self._stored_source
        source = self._experiment.composition.task.snapshot_source() if source is None else source
        if source:
            snapshot["source"] = source
        if self.has_unlogged_step:
            snapshot["unlogged"] = json.dumps(self._unlogged)
        if self.selection.best:
            snapshot["best"] = selection.to_nested(self.selection.best)
        return snapshot

    def restore_from_snapshot(self, snapshot_state: Mapping[str, Any]) -> None:
        """Takes up a snapshot from any number of devices."""
        self.first_horizon = int(snapshot_state["horizon"])
        self._unlogged = json.loads(snapshot_state.get("unlogged", "null"))
        self._stored_source = snapshot_state.get("source", {})
        self.selection.step = int(snapshot_state["validated_step"])
        self.selection.best = selection.from_nested(snapshot_state.get("best", {}))
        with self._scope():
            stored = snapshot_state["program"]
            state = self._experiment.composition.learner.migrate(stored.get("state", {}))
            self._program.restore({**stored, "state": state})
            self._program.set_hyperparameters(self._experiment.hyperparameters())

    # The state on the devices.

    @property
    def program(self) -> Program:
        """The compiled program, with a fresh state unless one has been restored."""
        with self._scope():
            if self._program.carry is None:
                self._program.initialize()
                self._program.set_hyperparameters(self._experiment.hyperparameters())
        return self._program

    def run_steps(self, start: int, stop: int, logging_steps: int = 1) -> None:
        """Dispatches steps `start` to `stop` - 1, without waiting for them."""
        program = self.program
        with self._scope():
            if self._host_batches is None:
                program.run(start, stop, logging_steps)
                return
            for step in range(start, stop):
                program.run_placed(step, step + 1, logging_steps, self._placed_batches(step))

    def lower(self, platform: str | None = None) -> tuple[jax.stages.Lowered, PyTree]:
        """Lowers the program, for its devices or only for a `platform`, and returns its state too.

        That is a blank one, so the devices may be planned ones.
        """
        with self._scope():
            self._program.set_hyperparameters(self._experiment.hyperparameters())
            function, arguments = self._program.blank_call(self.host_batch(0))
            if platform is None:
                return function.lower(*arguments), arguments[0]
            traced = jax.jit(function).trace(*arguments)
            return traced.lower(lowering_platforms=(platform,)), arguments[0]

    def candidates(self, global_step: Any) -> list[Checkpoint]:
        """Validates each seed's present weights."""
        step = patches.host_step(global_step)
        seeds = self.program.shared(self._experiment.weights)
        metrics = [
            {name: np.asarray(value).item() for name, value in found.items()}
            for found in map(self._experiment.validate, seeds)
        ]
        # The chief's, so that rounding cannot have hosts choose or stop differently.
        return list(map(functools.partial(Checkpoint, step), seeds, hosts.gathered(metrics)[0]))

    def check_state(self, step: int) -> None:
        """Refuses a state that is no longer finite, which a step's metrics need not show."""
        for index, name in enumerate(self.program.non_finite()):
            if name is not None and not self.selection.has_stopped(index):
                raise DivergedError(step, self._seeds[index], name)

    # The batches.

    def host_batch(self, step: int) -> PyTree:
        """A step's batch [seeds, rows, ...], if batches come from the host."""
        if step == 0 and "_first_host_batch" in vars(self):
            return vars(self).pop("_first_host_batch")  # A source is asked for a step only once.
        if self._host_batches is None:
            return None
        stored, self._stored_source = self._stored_source, None
        if stored:
            self._experiment.composition.task.restore_source(stored)
        size = self._experiment.config.batch_size
        row_counts = size, size // hosts.count()
        return streaming.with_seed_axis(self._host_batches(step), len(self._seeds), row_counts)

    def count_examples(self) -> int | None:
        """How many training examples there are, wherever they are kept."""
        if self._experiment.data is not None:
            return len(jax.tree.leaves(self._experiment.data)[0])
        source = self._experiment.sampler() or self._stream
        return source and source.size

    def example_batch(self) -> PyTree:
        """Two training examples, for their shapes."""
        if self._experiment.data is not None:
            return jax.tree.map(lambda array: array[:2], self._experiment.data)
        if self._stream is not None:
            example = self._stream.read(0, np.random.default_rng(0))
            return jax.tree.map(lambda array: np.stack([array] * 2), example)
        if self._host_batches is not None:
            return jax.tree.map(lambda array: array[0, :2], self._first_host_batch)
        raise UsageError(
            f"{type(self._experiment).__name__}: define training_data, training_stream or "
            "batch_source; or with a sampler, example_inputs."
        )

    @functools.cached_property
    def _first_host_batch(self) -> PyTree:
        return self.host_batch(0)

    @functools.cached_property
    def _stream(self) -> Stream | None:
        given = self._experiment.training_stream()
        return None if given is None else streaming.as_stream(given)

    @functools.cached_property
    def _prefetcher(self) -> Prefetcher | None:
        size = self._experiment.config.batch_size
        return self._stream and Prefetcher(self._stream, self._seeds, size)

    @functools.cached_property
    def _host_batches(self) -> Callable[[int], PyTree] | None:
        return self._experiment.batch_source() or self._prefetcher

    @functools.cached_property
    def _placed_batches(self) -> Callable[[int], PyTree]:
        """A `batch_source` is not asked ahead, as its batch may depend on the newest weights."""

        def place(step: int) -> PyTree:
            with self._scope():
                return self._program.place(self.host_batch(step))

        return Feeder(place) if isinstance(self._host_batches, Prefetcher) else place

    @functools.cached_property
    def _program(self) -> Program:
        experiment = self._experiment
        is_gpu = experiment.devices.list[0].platform == "gpu"
        return Program(
            experiment.init,
            experiment.update,
            experiment.sampler() or experiment.data,
            self._seeds,
            experiment.config.batch_size,
            experiment.devices,
            experiment.warm_start,
            in_blocks=is_gpu and not backends.is_deterministic(),
            compiled_as=self.compiled_as._program if self.compiled_as else None,
        )

    def _advance(self, start: int, stop: int, logging_steps: int) -> None:
        """Takes steps `start` to `stop` - 1, and keeps their metrics for `_validated`."""
        self._experiment.run_steps(start, stop, logging_steps)
        metrics, first_bad_steps = self.program.metrics()
        for index in self.selection.running(len(self._seeds)):
            if first_bad_steps[index] != NO_STEP:
                names = [name for name, values in metrics.items() if not np.isfinite(values[index])]
                step = int(first_bad_steps[index]) + 1
                raise DivergedError(step, self._seeds[index], ", ".join(names) or "a metric")
        self._unlogged = {f"train/{name}": values.tolist() for name, values in metrics.items()}

    def _validated(self, step: int, writer: Any) -> dict[str, Any]:
        """Validates if that is due, and returns the step's training metrics."""
        running = self.selection.running(len(self._seeds))
        trained = self._unlogged or {}
        if step % self._experiment.validation_interval == 0:
            with self.while_validating():
                candidates = self.candidates(step)
            self.selection.best = self.selection.after(candidates)
            self.selection.step = step
            seen = [candidate.metrics for candidate in candidates]
            if writer is not None:
                writer.write_scalars(step, mean_metrics("validation", [seen[i] for i in running]))
                self._experiment.write_summaries(writer, step, candidates[0].weights)
            if len(seen) > 1 and hasattr(writer, "write_seeds"):
                writer.write_seeds(step, trained | by_seed("validation", seen))
        self._unlogged = None
        dtype = self._experiment.precision.dtype
        return {name: np.array(values, dtype)[running].mean() for name, values in trained.items()}
