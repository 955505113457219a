"""The trainer: the loop, with validation, the choice of the best weights, and snapshots."""

import contextlib
import copy
import functools
import json
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from haiku_models.errors import DivergedError
from haiku_models.hardware import hosts
from haiku_models.runs import trees
from haiku_models.runs.metrics import by_seed, mean_metrics
from haiku_models.training import selection
from haiku_models.training.batches import Batches, Interaction
from haiku_models.training.pacing import Pacing
from haiku_models.training.precision import Precision
from haiku_models.training.program import NO_STEP, MetricSums, Program
from haiku_models.training.selection import Checkpoint, Selection
from haiku_models.training.state import PyTree, Weights
from haiku_models.training.streaming import Feeder, Prefetcher

Score = Callable[[Weights], Mapping[str, float]]
MetricsBySeed = dict[str, list[float]]


class Validation(NamedTuple):
    """What is done every `interval` steps. The functions are an experiment's hooks."""

    interval: int
    score: Score
    write_summaries: Callable[[Any, int, Weights], None]


class Trainer:
    """Holds all that training changes.

    Args:
      compiled: the pmap'd, donated program. It gets its state when that is first needed.
      batches: the training data.
      selector: keeps each seed's best weights.
      precision: the run's precision.
      pick_weights: maps a seed's shared state to the weights to evaluate.
      hyperparameters: returns `ctx.hyper`, which may change when a snapshot is restored.
    """

    def __init__(
        self,
        compiled: Program,
        batches: Batches,
        selector: Selection,
        precision: Precision,
        pick_weights: Callable[[PyTree], Weights],
        hyperparameters: Callable[[], Mapping[str, Any]],
    ) -> None:
        self.compiled = compiled
        self.selection = selector
        self._batches = batches
        self._precision = precision
        self._pick_weights = pick_weights
        self._hyperparameters = hyperparameters
        self.while_validating: Callable[[], Any] = contextlib.nullcontext
        """Makes a context, inside which another thread may take a snapshot."""
        self.is_stopped = False
        """Set to end the run after the current step, as a callback may ask."""
        self.awaited_step: int | None = None
        """While a batch from the host is awaited, how many steps the state has taken."""
        self.runs_ahead = False
        """Whether the devices may go on while a step is logged. A periodic action then gets an
        earlier step than the state's, and cannot end the run at that step."""
        # Waits for the newest step's metrics. It is None once that step has been validated.
        self._unlogged: Callable[[], MetricsBySeed] | None = None
        # Restored only once a batch is needed, as an evaluator shares the trainer's environments.
        self._stored_source: Mapping[str, Any] | None = None
        # Only a stream is sent ahead. Any other batch may depend on the newest weights.
        is_streamed = isinstance(batches.from_host, Prefetcher)
        self._placed_batch = Feeder(self._place) if is_streamed else self._place

    @property
    def has_unlogged_step(self) -> bool:
        """Whether the last step is yet to be validated and logged, as after a stop in between."""
        return self._unlogged is not None

    @property
    def has_stopped_early(self) -> bool:
        """Whether the run has ended before its length."""
        return self.is_stopped or self.selection.all_stopped

    def close(self) -> None:
        """Waits for a batch that is on its way to the devices."""
        if isinstance(self._placed_batch, Feeder):
            self._placed_batch.close()

    # Training.

    def step(self, start: int, validation: Validation, writer: Any) -> dict[str, Any]:
        """Takes one step, and returns its training metrics."""
        self._dispatch(start, start + 1, 1)
        return self._finish_step(start + 1, validation, writer)

    def loop(
        self,
        state: Any,
        periodic_actions: Sequence[Any],
        writer: Any,
        validation: Validation,
        pacing: Pacing,
        should_run: Callable[[int], bool],
    ) -> None:
        """Trains while `should_run(step)` holds. The first three arguments are jaxline's."""
        # Any batch from the host but a stream's may need the newest weights, or run a user's code.
        is_streamed = isinstance(self._placed_batch, Feeder)
        runs_ahead = self.runs_ahead and (is_streamed or self._batches.from_host is None)
        runs_ahead = runs_ahead and not self.program.uses_threads
        if runs_ahead and is_streamed:
            pacing.take_single_steps()

        def dispatch() -> None:
            stop = pacing.begin(state.global_step)
            self._dispatch(state.global_step, stop, pacing.logging_steps)
            state.global_step = stop

        while self.has_unlogged_step or should_run(state.global_step):
            if not self.has_unlogged_step:
                dispatch()
            step = state.global_step
            await_metrics = self._unlogged or dict
            is_ahead = runs_ahead and not pacing.needs_state(step) and should_run(step)
            if is_ahead:
                dispatch()
            trained = await_metrics()
            pacing.end(step)
            if is_ahead:
                scalars = self._mean_over_seeds(trained)
            else:
                scalars = self._finish_step(step, validation, writer)
            # jaxline lists saving before logging. A checkpoint must not get ahead of the log.
            for action in reversed(periodic_actions):
                action(time.time(), step, scalars)
                action.wait_to_finish()

    def run_steps(self, start: int, stop: int, logging_steps: int = 1) -> None:
        """Dispatches steps `start` to `stop` - 1, without waiting for them."""
        program = self.program
        with self._precision.scope():
            if self._batches.from_host is None:
                program.run(start, stop, logging_steps)
                return
            for step in range(start, stop):
                self.awaited_step = step
                batch = self._placed_batch(step)
                self.awaited_step = None
                program.run_placed(step, step + 1, logging_steps, batch)

    def validate(self, step: int, score: Score) -> list[Checkpoint]:
        """Scores each seed's current weights."""
        seeds = self.weights()
        metrics = [
            {name: np.asarray(value).item() for name, value in found.items()}
            for found in map(score, seeds)
        ]
        # All hosts take the chief's metrics, or rounding could have them stop at different steps.
        metrics = hosts.gathered(metrics)[0]
        return [Checkpoint(step, *scored) for scored in zip(seeds, metrics, strict=True)]

    # The state on the devices.

    @property
    def program(self) -> Program:
        """The compiled program, with a fresh state unless one has been restored."""
        if self.compiled.carry is None:
            self.initialize()
        return self.compiled

    def initialize(self) -> None:
        """Puts the state of step 0 on the devices."""
        self._unlogged = None
        with self._precision.scope():
            self.compiled.initialize()
            self.compiled.set_hyperparameters(self._hyperparameters())

    def weights(self) -> list[Weights]:
        """Copies each seed's current weights to the host."""
        return self.program.shared(self._pick_weights)

    def check_state(self, step: int) -> None:
        """Refuses a state that is no longer finite, which a step's metrics need not show."""
        if self._unlogged:
            self._unlogged()  # If the metrics do show it, they know the first bad step.
        for index, name in enumerate(self.program.non_finite()):
            if name is not None and not self.selection.has_stopped(index):
                raise DivergedError(step, int(self.compiled.seeds[index]), name)

    def snapshot(self) -> trees.Nested:
        """Returns the state, the environments and the best weights, as nested dicts."""
        with self._precision.scope():
            snapshot: trees.Nested = {"program": self.program.snapshot()}
        snapshot["validated_step"] = self.selection.step
        source = self._stored_source
        if source is None and isinstance(self._batches.from_host, Interaction):
            source = self._batches.from_host.snapshot()
        if source:
            snapshot["source"] = source
        if self._unlogged:
            snapshot["unlogged"] = json.dumps(self._unlogged())
        if self.selection.best:
            snapshot["best"] = selection.to_nested(self.selection.best)
        return snapshot

    def frozen(self) -> Self | None:
        """Returns a copy that later steps leave alone, for a `snapshot` in another thread.

        It does not wait for the devices. It returns None if they have no room for a second state,
        or if part of the state is on the host.
        """
        if isinstance(self._batches.from_host, Interaction):
            return None
        with self._precision.scope():
            program = self.program.copy()
        if program is None:
            return None
        trainer = copy.copy(self)
        trainer.compiled = program
        trainer.selection = copy.copy(self.selection)
        return trainer

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        """Restores a `snapshot` from any number of devices."""
        unlogged = snapshot.get("unlogged")
        self._unlogged = functools.partial(json.loads, unlogged) if unlogged else None
        self._stored_source = snapshot.get("source", {})
        self.selection.step = int(snapshot["validated_step"])
        self.selection.best = selection.from_nested(snapshot.get("best", {}))
        with self._precision.scope():
            self.compiled.restore(snapshot["program"])
            self.compiled.set_hyperparameters(self._hyperparameters())

    def lower(self, platform: str | None = None) -> tuple[jax.stages.Lowered, PyTree]:
        """Lowers the program, for its devices or only for a `platform`, and returns its state too.

        That state is blank, so the devices may be planned ones.
        """
        with self._precision.scope():
            self.compiled.set_hyperparameters(self._hyperparameters())
            function, arguments = self.compiled.blank_call(self.host_batch(0))
            if platform is None:
                return function.lower(*arguments), arguments[0]
            traced = jax.jit(function).trace(*arguments)
            return traced.lower(lowering_platforms=(platform,)), arguments[0]

    # The batches.

    def example_batch(self) -> PyTree:
        """Two training examples, for their shapes."""
        return self._batches.example

    def host_batch(self, step: int) -> PyTree:
        """A step's batch [seeds, rows, ...], if batches come from the host."""
        source = self._batches.from_host
        if not isinstance(source, Interaction):
            return self._batches.read(step)
        stored = self._stored_source
        self._stored_source = None
        if stored:
            with self._precision.scope():
                source.restore(stored, self._stacked_weights)
        return source.collect(step, self._stacked_weights, self._hyperparameters())

    def _place(self, step: int) -> PyTree:
        with self._precision.scope():
            return self.compiled.place(self.host_batch(step))

    def _stacked_weights(self) -> Weights:
        return jax.tree.map(lambda *leaves: np.stack(leaves), *self.weights())

    def _dispatch(self, start: int, stop: int, logging_steps: int) -> None:
        """As `run_steps`, for steps that are to be logged."""
        self.run_steps(start, stop, logging_steps)
        await_metrics = functools.partial(self._await_metrics, self.program.metric_sums)
        self._unlogged = functools.cache(await_metrics)

    def _await_metrics(self, metric_sums: MetricSums) -> MetricsBySeed:
        """Waits for a dispatch's training metrics, and refuses any that are not finite."""
        metrics, first_bad_steps = self.program.metrics(metric_sums)
        seeds = self.compiled.seeds
        for index in self.selection.running(len(seeds)):
            if first_bad_steps[index] != NO_STEP:
                names = [name for name, values in metrics.items() if not np.isfinite(values[index])]
                step = int(first_bad_steps[index]) + 1
                raise DivergedError(step, int(seeds[index]), ", ".join(names) or "a metric")
        return {f"train/{name}": values.tolist() for name, values in metrics.items()}

    def _finish_step(self, step: int, validation: Validation, writer: Any) -> dict[str, Any]:
        """Validates the newest step if that is due, and returns its training metrics."""
        running = self.selection.running(len(self.compiled.seeds))
        trained = self._unlogged() if self._unlogged else {}
        scalars = self._mean_over_seeds(trained)
        if step % validation.interval == 0:
            with self.while_validating():
                validated = self.validate(step, validation.score)
            self.selection.best = self.selection.after(validated)
            self.selection.step = step
            scores = [checkpoint.metrics for checkpoint in validated]
            if writer is not None:
                writer.write_scalars(step, mean_metrics("validation", [scores[i] for i in running]))
                validation.write_summaries(writer, step, validated[0].weights)
            if len(scores) > 1 and hasattr(writer, "write_seeds"):
                writer.write_seeds(step, trained | by_seed("validation", scores))
        self._unlogged = None
        return scalars

    def _mean_over_seeds(self, trained: MetricsBySeed) -> dict[str, Any]:
        """Leaves out the seeds that have stopped early."""
        running = self.selection.running(len(self.compiled.seeds))
        dtype = self._precision.dtype
        return {name: np.array(values, dtype)[running].mean() for name, values in trained.items()}
