"""The base class of every experiment: jaxline's interface around a `Definition`."""

import contextlib
import copy
import functools
import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jaxline import experiment as jaxline_experiment
from ml_collections import ConfigDict

from haiku_models import compat, hosts
from haiku_models.errors import DivergedError, UsageError, check_choice, require
from haiku_models.runs import trees
from haiku_models.training import schedule, selection, shuffling, streaming
from haiku_models.training.definition import Definition
from haiku_models.training.devices import Devices
from haiku_models.training.evaluation import ExampleMapper
from haiku_models.training.pacing import Pacing
from haiku_models.training.precision import Precision
from haiku_models.training.program import NO_STEP, Program
from haiku_models.training.selection import Best, Selection
from haiku_models.training.sharded import ShardedDevices
from haiku_models.training.state import PyTree, Weights
from haiku_models.training.streaming import Prefetcher

_PARALLELISM = {"pmap": Devices, "sharded": ShardedDevices}


class Experiment(Definition, jaxline_experiment.AbstractExperiment):
    """Gives a `Definition` devices, fused steps, seeds, validation, early stopping and snapshots.

    Constructing one checks its settings, but reads no data and compiles nothing.

    Args:
      mode: jaxline's mode.
      init_rng: not used. Every key derives from `random_seed`, so that seeds can be run together.
      config: the recipe's `experiment_kwargs.config`.
      devices: how many to use; by default, the most that divide the batch.
      stored_preprocessing: an earlier run's `preprocessing()`, for predicting without its data.
    """

    TIES_GO_TO_LATER: ClassVar[bool] = False
    """Whether, of weights with equal validation scores, the later count as the best."""
    VALIDATIONS_A_RUN: ClassVar[int] = 50
    """How many there are, unless the config gives an interval."""

    def __init__(
        self,
        mode: str,
        init_rng: jax.Array | None = None,
        *,
        config: ConfigDict,
        devices: int | None = None,
        stored_preprocessing: Any = None,
    ) -> None:
        compat.apply()
        self.mode = mode
        self.config = config
        self.stored_preprocessing = stored_preprocessing
        self.precision = Precision(config.precision)
        self.check_config()
        accumulation_steps = config.get("accumulation_steps", 1)
        check_choice("parallelism", kind := config.get("parallelism", "pmap"), _PARALLELISM)
        self.devices = _PARALLELISM[kind].for_batch(config.batch_size, accumulation_steps, devices)
        self.seeds = range(config.random_seed, config.random_seed + config.seeds)
        self.selection = Selection(
            config.best_model_eval_metric,
            config.best_model_eval_metric_higher_is_better,
            config.early_stopping_patience,
            self.TIES_GO_TO_LATER,
        )
        self.while_validating: Callable[[], Any] = contextlib.nullcontext
        """Makes a context, inside which another thread may take a snapshot."""
        self._unlogged: dict[str, Any] | None = None  # a step's metrics, until it is validated
        self._stored_horizon: int | None = None
        self._mappers: dict[Callable[..., Any], ExampleMapper] = {}

    def twin(self, mode: str) -> Self:
        """Returns an experiment that shares this one's loaded data, but has a state of its own."""
        twin = copy.copy(self)
        twin.mode, twin.selection, twin._mappers = mode, copy.copy(self.selection), {}
        for name in ("_program", "_prefetcher", "_host_batches"):
            twin.__dict__.pop(name, None)
        return twin

    # For subclasses to extend or to use.

    def check_config(self) -> None:
        """Refuses impossible settings."""
        self.require_positive("seeds", "batch_size", "eval_batch_size", "training_steps", "epochs")
        self.require_positive("validation_interval", "early_stopping_patience")
        patience = self.config.early_stopping_patience
        is_judged = patience is None or bool(self.config.best_model_eval_metric)
        require(is_judged, "early_stopping_patience", "None, as no metric picks a best", patience)
        decay = self.config.ema_decay
        require(decay is None or 0 <= decay < 1, "ema_decay", "0 to below 1, or None", decay)
        schedule.check(self.config.optimizer)

    def steps_of_epochs(self, epochs: float, least: int, most: int, digits: int = -2) -> int:
        """A round number of steps for `default_steps`."""
        steps = epochs * (self.num_examples or 0) / self.config.batch_size
        return min(max(int(round(steps, digits)), least), most)

    def close(self) -> None:
        """Ends whatever the experiment has started, such as threads and worker processes."""
        if prefetcher := self.__dict__.get("_prefetcher"):
            prefetcher.close()

    def require_positive(self, *keys: str) -> None:
        """Refuses any of these dotted keys that is set, and is not above 0."""
        for key in keys:
            value = self.config[key]
            require(value is None or value > 0, key, "more than 0", value)

    def hyperparameters(self) -> dict[str, float]:
        """Returns the values that `update` finds in `ctx.hyper`."""
        hyper = schedule.hyperparameters(self.config.optimizer, self.horizon)
        if reference := self.config.optimizer.get("reference_batch_size"):
            hyper["learning_rate"] *= self.config.batch_size / reference
        optional = {
            "clip_norm": self.config.optimizer.clip_norm,
            "ema_decay": self.config.ema_decay,
        }
        return hyper | {name: value for name, value in optional.items() if value is not None}

    def require_stored_preprocessing(self) -> None:
        """Refuses to predict from a run folder that has lost what was fitted to its data."""
        if self.stored_preprocessing is None and self.mode == "predict":
            raise UsageError("The run's preprocessing.json is missing. Copy the whole run folder.")

    def map_examples(
        self, function: Callable[[Weights, PyTree], PyTree], weights: Weights, inputs: PyTree
    ) -> PyTree:
        """Applies a method of weights and a batch to each of `inputs` [N, ...] exactly once."""
        if function not in self._mappers:
            size = self.config.eval_batch_size
            self._mappers[function] = ExampleMapper(function, self.devices, size)
        with self.precision.scope():
            return self._mappers[function](weights, inputs)

    # Lengths.

    @property
    def num_examples(self) -> int | None:
        """How many training examples there are, if there is training data."""
        if self.data is None:
            source = self.sampler() or self._given_stream
            return source and source.size
        return len(jax.tree.leaves(self.data)[0])

    @property
    def training_steps(self) -> int:
        """The run's length."""
        steps, epochs = self.config.training_steps, self.config.epochs
        if steps is None and epochs is not None:
            require(bool(self.num_examples), "epochs", "None, as there is no data set", epochs)
            steps = math.ceil(epochs * (self.num_examples or 0) / self.config.batch_size)
        steps = steps or self.default_steps()
        most = min(shuffling.MAX_EXAMPLES_SEEN // self.config.batch_size, 2**31 - 1)
        require(steps <= most, "training_steps", f"at most {most:,} at this batch_size", steps)
        return steps

    @property
    def horizon(self) -> int:
        """The step at which the schedule ends. A run that is lengthened keeps its first one."""
        return self.config.optimizer.decay_steps or self._stored_horizon or self.training_steps

    @property
    def validation_interval(self) -> int:
        """Steps between validations: by default, a share of the schedule or of a longer run."""
        length = max(self.horizon, self.training_steps)
        return self.config.validation_interval or max(length // self.VALIDATIONS_A_RUN, 10)

    # jaxline's interface.

    @property
    def is_amid_a_step(self) -> bool:
        """Whether the last step is yet to be validated and logged, as after a stop in between."""
        return self._unlogged is not None

    def should_run_step(self, global_step: int, config: ConfigDict) -> bool:
        return global_step < self.training_steps and not self.selection.all_stopped

    def step(self, *, global_step: Any, rng: Any = None, writer: Any = None) -> dict[str, Any]:
        """Takes exactly one step, so that jaxline's own loop can drive this experiment."""
        start = compat.host_step(global_step)
        self._advance(start, start + 1, 1)
        return self._validated(start + 1, writer)

    def train_loop(
        self, config: ConfigDict, state: Any, periodic_actions: Sequence[Any], writer: Any = None
    ) -> None:
        """Takes many steps a dispatch, with the same result as `step` would give."""
        pacing = Pacing(config, self.validation_interval, self.training_steps)
        while self.is_amid_a_step or self.should_run_step(state.global_step, config):
            if not self.is_amid_a_step:
                start, began = state.global_step, time.perf_counter()
                stop = pacing.next_stop(start)
                self._advance(start, stop, pacing.tally_steps)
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
        with self.precision.scope():
            snapshot: trees.Nested = {"program": self.program.snapshot(), "horizon": self.horizon}
        best, snapshot["validated_step"] = self.selection.best, self.selection.step
        if self.is_amid_a_step:
            snapshot["unlogged"] = json.dumps(self._unlogged)
        return snapshot | ({"best": selection.to_nested(best)} if best else {})

    def restore_from_snapshot(self, snapshot_state: Mapping[str, Any]) -> None:
        self._stored_horizon = int(snapshot_state["horizon"])
        self._unlogged = json.loads(snapshot_state.get("unlogged", "null"))
        self.selection.step = int(snapshot_state["validated_step"])
        self.selection.best = selection.from_nested(snapshot_state.get("best", {}))
        with self.precision.scope():
            self._program.restore(snapshot_state["program"])
            self._program.set_hyperparameters(self.hyperparameters())

    # The state on the devices.

    @property
    def program(self) -> Program:
        """The compiled program, with a fresh state unless one has been restored."""
        with self.precision.scope():
            if self._program.carry is None:
                self._program.initialize()
                self._program.set_hyperparameters(self.hyperparameters())
        return self._program

    def candidates(self, global_step: Any) -> list[Best]:
        """Validates each seed's present weights."""
        step = compat.host_step(global_step)
        seeds = self.program.shared(self.weights)
        metrics = [{k: _number(v) for k, v in self.validate(own).items()} for own in seeds]
        # The chief's, so that rounding cannot have hosts choose or stop differently.
        return list(map(functools.partial(Best, step), seeds, hosts.gathered(metrics)[0]))

    def host_batch(self, step: int) -> PyTree:
        """A step's batch [seeds, rows, ...], if batches come from the host."""
        if step == 0 and "_first_host_batch" in vars(self):
            return self.__dict__.pop("_first_host_batch")  # A source is asked for a step only once.
        if self._host_batches is None:
            return None
        size = self.config.batch_size
        row_counts = size, size // hosts.count()
        return streaming.with_seed_axis(self._host_batches(step), len(self.seeds), row_counts)

    @functools.cached_property
    def _first_host_batch(self) -> PyTree:
        """`host_batch(0)` ahead of its time, for its shapes."""
        return self.host_batch(0)

    def run_steps(self, start: int, stop: int, tally_steps: int = 1) -> None:
        """Dispatches steps `start` to `stop` - 1, without waiting for them."""
        program = self.program
        with self.precision.scope():
            if self._host_batches is None:
                program.run(start, stop, tally_steps)
                return
            for step in range(start, stop):
                program.run(step, step + 1, tally_steps, self.host_batch(step))

    def check_state(self, step: int) -> None:
        """Refuses a state that is no longer finite, which a step's metrics need not show."""
        for index, name in enumerate(self.program.spoiled()):
            if name is not None and not self.selection.has_stopped(index):
                raise DivergedError(step, self.seeds[index], name)

    @functools.cached_property
    def _program(self) -> Program:
        data, size = self.sampler() or self.data, self.config.batch_size
        return Program(
            self.init, self.update, data, self.seeds, size, self.devices, self.warm_start
        )

    @functools.cached_property
    def _prefetcher(self) -> Prefetcher | None:
        return self._given_stream and Prefetcher(
            self._given_stream, self.seeds, self.config.batch_size
        )

    @functools.cached_property
    def _host_batches(self) -> Callable[[int], PyTree] | None:
        return self.batch_source() or self._prefetcher

    def _advance(self, start: int, stop: int, tally_steps: int) -> None:
        """Takes steps `start` to `stop` - 1, and keeps their metrics for `_validated`."""
        self.run_steps(start, stop, tally_steps)
        metrics, first_bad_steps = self.program.metrics()
        running = self.selection.running(len(self.seeds))
        for index in running:
            if first_bad_steps[index] != NO_STEP:
                names = [name for name, values in metrics.items() if not np.isfinite(values[index])]
                step, symptom = int(first_bad_steps[index]) + 1, ", ".join(names) or "a metric"
                raise DivergedError(step, self.seeds[index], symptom)
        self._unlogged = {f"train/{name}": values.tolist() for name, values in metrics.items()}

    def _validated(self, step: int, writer: Any) -> dict[str, Any]:
        """Validates if that is due, and returns the step's training metrics."""
        running, each = self.selection.running(len(self.seeds)), self._unlogged or {}
        if step % self.validation_interval == 0:
            with self.while_validating():
                candidates = self.candidates(step)
            self.selection.best, self.selection.step = self.selection.after(candidates), step
            seen = [candidate.metrics for candidate in candidates]
            if writer is not None:
                writer.write_scalars(step, mean_metrics("validation", [seen[i] for i in running]))
            if len(seen) > 1 and hasattr(writer, "write_seeds"):
                writer.write_seeds(step, each | by_seed("validation", seen))
        self._unlogged, dtype = None, self.precision.dtype
        return {name: np.array(values, dtype)[running].mean() for name, values in each.items()}


def mean_metrics(part: str, seeds: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Averages the seeds' metrics, and names them `part`/NAME. A count stays a whole number."""
    means = {}
    for name in seeds[0] if seeds else ():
        values = [_number(metrics[name]) for metrics in seeds]
        means[f"{part}/{name}"] = values[0] if len(set(values)) == 1 else float(np.mean(values))
    return means


def by_seed(part: str, seeds: Sequence[Mapping[str, float]]) -> dict[str, list[float]]:
    """As `mean_metrics`, but with each seed's value."""
    return {f"{part}/{name}": [metrics[name] for metrics in seeds] for name in seeds[0]}


def _number(value: Any) -> float:
    return np.asarray(value).item()
