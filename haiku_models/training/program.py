"""The compiled training program, which holds the state on the devices.

    pmap(vmap over seeds(fori_loop over steps(update))), with the state donated

Axes: S seeds, B rows of the global batch, N training examples.
"""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.runs import trees
from haiku_models.training import blocks, shuffling
from haiku_models.training.devices import Devices
from haiku_models.training.seed_threads import SeedThreads
from haiku_models.training.state import AXIS, Context, IfAny, Metrics, PyTree, State

MAX_METRICS = 32
NO_STEP = -1
_ABSENT = "~"  # before the name of a slot that counts the steps which lack a metric. It sorts last.
_INIT_STREAM, _STEP_STREAM, _SHUFFLE_STREAM = range(3)


class MetricSums(NamedTuple):
    """The training metrics of the current logging interval, for each seed.

    There is a fixed number of slots, so that `update` need not be traced to learn its names.
    """

    sums: Any  # [S, MAX_METRICS], in the order of the sorted names
    steps: Any  # [S], how many steps the sums cover
    first_bad_step: Any  # [S], the first with a metric that was not finite, or NO_STEP


class Sampler(NamedTuple):
    """Training data that stays on the devices, with a function that draws batches from it.

    Attributes:
      size: how many examples there are.
      arrays: any NumPy arrays.
      draw: makes one device's batch inside the pmap, from the arrays, a seed's keys for
        `shuffling.example_indices`, the step, and the device's rows of the global batch.
    """

    size: int
    arrays: PyTree
    draw: Callable[[PyTree, jax.Array, jax.Array, jax.Array], PyTree]


class _Compiled(NamedTuple):
    """The functions under which JAX caches its compilations, and the names that tracing found."""

    fresh: Callable[..., Any]
    steps: Any
    metric_names: list[str]


class Program:
    """Runs `update` for any range of steps, giving the same bits however the range is cut.

    Call its methods in the run's precision scope.

    Args:
      init: makes one seed's state from a key.
      update: takes one step for one seed on one device.
      data: arrays [N, ...] to draw batches from, a `Sampler`, or None if `update` needs none.
      seeds: S whole numbers.
      batch_size: B.
      devices: to divide B over.
      warm_start: changes the seeds' fresh shared states on the host, as by loading weights.
      in_blocks: whether short steps are taken in `blocks`. The bits may then depend on how a
        range is cut.
      threads: for one CPU device. They take the place of `vmap` where that pays off.
      compiled_as: a program with the same functions and shapes, whose compilations it shares.
    """

    def __init__(
        self,
        init: Callable[[jax.Array], State],
        update: Callable[[State, PyTree, Context], tuple[State, Metrics]],
        data: PyTree,
        seeds: Sequence[int],
        batch_size: int,
        devices: Devices,
        warm_start: Callable[[list[PyTree]], list[PyTree]] = list,
        *,
        in_blocks: bool = False,
        threads: SeedThreads | None = None,
        compiled_as: "Program | None" = None,
    ) -> None:
        self._in_blocks = in_blocks
        self._threads = threads
        self._init = init
        self._update = update
        self._warm_start = warm_start
        self.seeds = np.array(seeds, np.uint32)
        self._batch_size = batch_size
        self._devices = devices
        data, self._draw = data[1:] if isinstance(data, Sampler) else (data, self._batch)
        self._constants = devices.put_whole((data, self.seeds))
        self._hyper: Mapping[str, jax.Array] = {}
        self._schedules: Mapping[str, Callable[[jax.Array], jax.Array]] = {}
        self._never_finite: list[str] = []
        self._compiled: _Compiled = compiled_as._compiled if compiled_as else self._pmap_steps()
        self.carry: tuple[State, MetricSums] | None = None
        """What is on the devices. Under pmap, each leaf has a device axis, then a seed axis."""

    def initialize(self) -> None:
        """Makes a fresh state."""
        state, metric_sums = self._devices.create(self._compiled.fresh, self.seeds)
        seeds = self._warm_start(self._unstack_seeds(state.shared))
        self._put(state._replace(shared=jax.tree.map(_stacked, *seeds)), metric_sums)

    def set_hyperparameters(self, hyper: Mapping[str, Any]) -> None:
        """Sets `ctx.hyper`. New numbers need no new compilation.

        A function of the step appears there as its value, and must be set before the first step.
        """
        self._schedules = {name: value for name, value in hyper.items() if callable(value)}
        numbers = {k: np.float64(v) for k, v in hyper.items() if k not in self._schedules}
        self._hyper = self._devices.put_whole(numbers)

    def place(self, batch: PyTree) -> PyTree:
        """Sends a host batch [S, B or this host's share, ...] to the devices."""
        is_whole = all(leaf.shape[1] == self._batch_size for leaf in jax.tree.leaves(batch))
        split = self._devices.split if is_whole else self._devices.split_share
        return split(batch, axis=1)

    def run(self, start: int, stop: int, logging_steps: int, batch: PyTree = None) -> None:
        """Takes steps `start` to `stop` - 1, resetting the metrics every `logging_steps`.

        A host `batch` takes the place of a batch drawn from the data.
        """
        self.run_placed(start, stop, logging_steps, self.place(batch))

    def run_placed(self, start: int, stop: int, logging_steps: int, placed: PyTree) -> None:
        """As `run`, for a batch that `place` has sent."""
        span = np.array([start, stop, logging_steps], np.int32)
        data, seeds = self._constants

        def take_steps(carry: PyTree, seeds: jax.Array) -> PyTree:
            return self._compiled.steps(*carry, span, (data, seeds), self._hyper, placed)

        if self._threads and placed is None and self.uses_threads:
            self.carry = self._threads.run(take_steps, self._carry, seeds)
        else:
            self.carry = take_steps(self._carry, seeds)

    @property
    def uses_threads(self) -> bool:
        """Whether threads run the seeds. `run` then waits for its steps."""
        return self._threads is not None and self._threads.suit(self._carry, len(self.seeds))

    def blank_call(self, batch: PyTree = None) -> tuple[Any, tuple[PyTree, ...]]:
        """Returns the function that `run` calls, and its arguments, with a state of zeros."""
        shapes = jax.eval_shape(self._fresh, self.seeds)
        blank = jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), shapes)
        given = np.zeros(3, np.int32), self._constants, self._hyper, self.place(batch)
        return self._compiled.steps, (*self._placed(*blank), *given)

    @property
    def metric_sums(self) -> MetricSums:
        """The sums on the devices. They are not donated, so they can be read after a later run."""
        return self._carry[1]

    def metrics(self, of: MetricSums | None = None) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Returns each metric's mean since the reset, and `first_bad_step`.

        It waits for the newest steps, or only for the steps that gave the earlier sums `of`.
        """
        metric_sums = self._devices.first(of or self.metric_sums)
        sums = dict(zip(self._compiled.metric_names, metric_sums.sums.T, strict=False))
        means = {}
        for name in (name for name in sums if not name.startswith(_ABSENT)):
            steps = metric_sums.steps - sums.get(_ABSENT + name, 0)
            if np.all(steps):
                means[name] = sums[name] / steps
        return means, metric_sums.first_bad_step

    def shared(self, select: Callable[[PyTree], PyTree]) -> list[PyTree]:
        """Copies the part of the shared state that `select` picks to the host, for each seed."""
        return self._unstack_seeds(self._devices.first(select(self._carry[0].shared)))

    def non_finite(self) -> list[str | None]:
        """Names, for each seed, a shared array that has stopped being finite, if any has."""
        return [
            next((name for name in _not_finite(shared) if name not in self._never_finite), None)
            for shared in self.shared(lambda shared: shared)
        ]

    def state(self) -> State:
        """Returns the state as host arrays, [S, ...] and [S, B, ...], with no device axis."""
        state = self._carry[0]
        return State(self._devices.first(state.shared), self._devices.join(state.rows, axis=1))

    def copy(self) -> Self | None:
        """Returns a program with a copy of the state, if the devices have room. It never waits."""
        copied = self._devices.copied(self._carry)
        if copied is None:
            return None
        program = copy.copy(self)
        program.carry = copied
        return program

    def step_from(
        self, state: State, step: int, batch: PyTree = None, *, eagerly: bool = False
    ) -> None:
        """Starts from a `state()`, and takes one step. `eagerly` needs a program of one device."""
        metric_sums = jax.tree.map(lambda leaf: np.stack([leaf] * len(self.seeds)), _zero_sums())
        if not eagerly:
            self._put(state, metric_sums)
            self.run(step, step + 1, 1, batch)
            return

        def take() -> tuple[State, MetricSums]:
            data, seeds = self._constants
            one_step = functools.partial(self._step_function(1, data, self._hyper), step)
            carry, given = jax.device_put(((state, metric_sums), batch))
            return _over_seeds(one_step, carry, jax.vmap(_keys)(seeds), given)

        self.carry = jax.vmap(take, axis_name=AXIS, axis_size=1)()

    def examples(self, seed: int, step: int) -> np.ndarray:
        """Returns which training examples [B] are a step's batch."""
        keys = _keys(jnp.uint32(seed))[1]
        rows = jnp.arange(self._batch_size)
        return np.array(self._indices(self._constants[0], keys, jnp.int32(step), rows))

    def snapshot(self) -> trees.Nested:
        """Returns `state()` and the metric sums, as nested dicts."""
        return trees.to_nested(
            {"state": self.state(), "tally": self._devices.first(self.metric_sums)}
        )

    def restore(self, snapshot: trees.Nested) -> None:
        """Restores a `snapshot` from any number of devices."""
        state, metric_sums = jax.eval_shape(self._fresh, self.seeds)
        restored = trees.from_nested({"state": state, "tally": metric_sums}, snapshot)
        self._put(restored["state"], restored["tally"])

    @property
    def _carry(self) -> tuple[State, MetricSums]:
        if self.carry is None:
            raise RuntimeError("The program has no state: call initialize or restore first.")
        return self.carry

    def _pmap_steps(self) -> _Compiled:
        """Wraps the loop in the only `pmap` of training, which donates the state."""
        in_axes = 0, 0, None, None, None, 0
        steps = self._devices.pmap(self._steps, in_axes=in_axes, donate_argnums=0)
        return _Compiled(self._fresh, steps, [])

    def _unstack_seeds(self, stacked: PyTree) -> list[PyTree]:
        return [jax.tree.map(lambda x, s=s: x[s], stacked) for s in range(len(self.seeds))]

    def _put(self, state: State, metric_sums: MetricSums) -> None:
        self.carry = self._placed(state, metric_sums)
        self._never_finite = _not_finite(state.shared)  # as the log of a prior of 0 may be

    def _placed(self, state: State, metric_sums: MetricSums) -> tuple[State, MetricSums]:
        for path, leaf in jax.tree.leaves_with_path(state.rows):
            if leaf.shape[1:2] != (self._batch_size,):
                raise ValueError(
                    f"State.rows{jax.tree_util.keystr(path)}: expected a first axis of batch_size, "
                    f"{self._batch_size}, got shape {leaf.shape[1:]}. Put it in State.shared."
                )
        shared, metric_sums = self._devices.replicate((state.shared, metric_sums))
        return State(shared, self._devices.split(state.rows, axis=1)), metric_sums

    def _fresh(self, seeds: jax.Array) -> tuple[State, MetricSums]:
        def fresh(seed: jax.Array) -> tuple[State, MetricSums]:
            return self._init(_stream(seed, _INIT_STREAM)), _zero_sums()

        return _over_seeds(fresh, seeds)

    def _steps(
        self,
        state: State,
        metric_sums: MetricSums,
        span: jax.Array,
        constants: tuple[PyTree, jax.Array],
        hyper: Mapping[str, jax.Array],
        given: PyTree,
    ) -> tuple[State, MetricSums]:
        start, stop, logging_steps = span
        data, seeds = constants
        devices = self._devices
        one_step = self._step_function(logging_steps, data, hyper)

        # The seeds are outside the loop. Inside it, a lone seed's axis would come and go at each
        # step, and XLA would then copy the whole state where it can now update it in place.
        def loop(carry: PyTree, seed: jax.Array, batch: PyTree) -> PyTree:
            keys = _keys(seed)

            def draw(step: jax.Array) -> PyTree:
                return self._draw(data, keys[1], step, self._rows())

            def step_with(drawn: PyTree, step: jax.Array, stored: PyTree) -> PyTree:
                new = one_step(step, devices.usable(stored), keys, drawn)
                return devices.stored_like(stored, new)

            if self._in_blocks and batch is None and blocks.pay_off(carry[0].shared, draw, data):
                return blocks.loop(start, stop, step_with, carry, draw, data)
            # The bounds are traced, so that one compilation serves ranges of every length.
            body = functools.partial(step_with, devices.usable(batch))
            return jax.lax.fori_loop(start, stop, body, carry)

        return _over_seeds(loop, (state, metric_sums), seeds, given)

    def _step_function(
        self, logging_steps: jax.Array | int, data: PyTree, hyper: Mapping[str, jax.Array]
    ) -> Callable[..., tuple[State, MetricSums]]:
        rows = self._rows()

        def one_step(
            step: jax.Array, carry: tuple[State, MetricSums], keys: Any, batch: PyTree
        ) -> tuple[State, MetricSums]:
            step = jnp.asarray(step, jnp.int32)  # With jit turned off, it comes as a Python int.
            state, metric_sums = carry
            step_key, shuffle_keys = keys
            batch = self._draw(data, shuffle_keys, step, rows) if batch is None else batch
            batch, local_rows = self._devices.by_row((batch, rows))
            scheduled = {name: schedule(step) for name, schedule in self._schedules.items()}
            ctx = Context(
                step, jax.random.fold_in(step_key, step), local_rows, {**hyper, **scheduled}
            )
            state, metrics = self._update(state, batch, ctx)
            return state, self._add_metrics(metric_sums, metrics, step, step % logging_steps == 0)

        return one_step

    def _rows(self) -> jax.Array:
        """This device's rows of the global batch."""
        local_size = self._batch_size // self._devices.num_shards
        return self._devices.index() * local_size + jnp.arange(local_size, dtype=jnp.int32)

    def _batch(self, data: PyTree, keys: jax.Array, step: jax.Array, rows: jax.Array) -> PyTree:
        if data is None:
            return None
        indices = self._indices(data, keys, step, rows)
        return jax.tree.map(lambda array: array.at[indices].get(mode="promise_in_bounds"), data)

    def _indices(
        self, data: PyTree, keys: jax.Array, step: jax.Array, rows: jax.Array
    ) -> jax.Array:
        positions = step.astype(jnp.uint32) * self._batch_size + rows.astype(jnp.uint32)
        return shuffling.example_indices(keys, positions, len(jax.tree.leaves(data)[0]))

    def _add_metrics(
        self, metric_sums: MetricSums, metrics: Metrics, step: jax.Array, reset: jax.Array
    ) -> MetricSums:
        metrics = dict(metrics)
        for name, metric in list(metrics.items()):
            if isinstance(metric, IfAny):
                metrics[name] = jnp.where(metric.is_present, metric.value, 0)
                metrics[_ABSENT + name] = ~metric.is_present
        shapes = {name: jnp.shape(value) for name, value in metrics.items()}
        if len(shapes) > MAX_METRICS or any(shapes.values()):
            raise ValueError(f"update: expected up to {MAX_METRICS} scalar metrics, got {shapes}.")
        names = sorted(metrics)
        self._compiled.metric_names[:] = names
        values = jnp.array([metrics[name] for name in names], metric_sums.sums.dtype)
        values = jnp.pad(values, (0, MAX_METRICS - len(values)))
        newly_bad = (metric_sums.first_bad_step == NO_STEP) & ~jnp.isfinite(values).all()
        return MetricSums(
            jnp.where(reset, 0, metric_sums.sums) + values,
            jnp.where(reset, 0, metric_sums.steps) + 1,
            jnp.where(newly_bad, step, metric_sums.first_bad_step),
        )


def shuffle_keys(seed: int) -> np.ndarray:
    """Returns what `shuffling.example_indices` needs to put examples in a seed's order."""
    return np.array(_keys(jnp.uint32(seed))[1])


def _stacked(*arrays: np.ndarray) -> np.ndarray:
    """Makes no copy of a lone array, which may be a large model's."""
    return np.stack(arrays) if len(arrays) > 1 else np.asarray(arrays[0])[None]


def _not_finite(tree: PyTree) -> list[str]:
    named = trees.items(trees.to_nested({"state": tree}))
    return ["/".join(path[1:]) or "the state" for path, x in named if not np.isfinite(x).all()]


def _zero_sums() -> MetricSums:
    return MetricSums(jnp.zeros(MAX_METRICS, float), jnp.int32(0), jnp.int32(NO_STEP))


def _stream(seed: jax.Array, stream: int) -> jax.Array:
    return jax.random.fold_in(jax.random.key(seed), stream)


def _keys(seed: jax.Array) -> tuple[jax.Array, jax.Array]:
    return _stream(seed, _STEP_STREAM), shuffling.round_keys(_stream(seed, _SHUFFLE_STREAM))


def _over_seeds(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """`vmap`, but a lone seed is left unbatched, so that its `cond`s still run one branch."""
    if len(jax.tree.leaves(arguments)[0]) > 1:
        return jax.vmap(function)(*arguments)
    result = function(*jax.tree.map(lambda leaf: leaf[0], arguments))
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], result)
