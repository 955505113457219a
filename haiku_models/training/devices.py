"""Choosing the devices of a run, and moving arrays to and from them.

On the devices, every leaf has a leading device axis, as `jax.pmap` wants. On the host, no leaf has.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np

from haiku_models.compat import patches
from haiku_models.errors import UsageError, counted, require
from haiku_models.hardware import backends, hosts
from haiku_models.training.state import AXIS, PyTree

MAX_CPU_DEVICES = 64
_ROOM_ON_A_CPU = 2**29  # bytes
FOR_ONE_CALL = {"xla_backend_optimization_level": 1}
"""Compiler options. Full optimisation would triple the wait, for the same result."""


def request(count: int | None, platform: str | None = None) -> Sequence[Any]:
    """Starts JAX, with `count` CPU devices if it has no accelerator, and returns local devices.

    It refuses to go on if `platform`, or the one that JAX_PLATFORMS names, is not usable.
    """
    require(count is None or count >= 1, "--devices", "1 or more", count)
    with backends.variables_restored():
        if not patches.jax_has_started():
            backends.tune_cpu_compiler()
        available = backends.start(count if count and count <= MAX_CPU_DEVICES else None, platform)
    if count is not None and count > len(available):
        kind = available[0].platform.upper()
        message = f"--devices={count}: found only {counted(len(available), f'{kind} device')}."
        if kind == "CPU" and count > MAX_CPU_DEVICES:
            message += f" At most {MAX_CPU_DEVICES} can be made."
        elif kind == "CPU":
            message += " JAX had already started: set JAX_NUM_CPU_DEVICES before it does."
        raise UsageError(message)
    return available


def default_count(available: int, rows: float, least_rows: int) -> int:
    """The most devices that can share `rows` equally, with `least_rows` or more for each."""
    counts = range(1, available + 1)
    return max((n for n in counts if rows % n == 0 and rows >= n * least_rows), default=1)


def require_division(batch_size: int, accumulation_steps: int, count: int) -> None:
    """Refuses a batch that `count` devices cannot share equally."""
    multiple = count * accumulation_steps
    if batch_size % multiple:
        below = batch_size // multiple * multiple
        near = " or ".join(str(size) for size in (below, below + multiple) if size)
        over = counted(count, "device")
        if accumulation_steps > 1:
            over += f" times {accumulation_steps} accumulation_steps"
        raise UsageError(f"batch_size: {batch_size} cannot be divided over {over}. Use {near}.")


def described(array: Any, sharding: jax.NamedSharding, shape: Sequence[int] = ()) -> Any:
    """The shape and dtype that stand for a host array on planned devices."""
    dtype = jax.dtypes.canonicalize_dtype(np.result_type(array))
    return jax.ShapeDtypeStruct(shape or np.shape(array), dtype, sharding=sharding)


class Devices:
    """The devices that share a run's batch, host after host.

    Args:
      devices: JAX's devices.
      is_planned: whether a program is only compiled for them. Nothing is then put on them, and
        shapes stand for the arrays that would be.
    """

    def __init__(self, devices: Sequence[Any], *, is_planned: bool = False) -> None:
        self.list = tuple(devices)
        self.is_planned = is_planned
        self._local = [d for d in devices if d.process_index == jax.process_index()]
        self.hosts = len(self.list) // len(self._local)
        mesh = jax.sharding.Mesh(np.array(self._local), (AXIS,))
        self._split = jax.NamedSharding(mesh, jax.P(AXIS))
        self._whole = jax.NamedSharding(mesh, jax.P())
        self._mapped: list[Callable[..., Any]] = []

    @classmethod
    def for_batch(
        cls, batch_size: int, accumulation_steps: int, count: int | None, least_rows: int = 1
    ) -> Self:
        """Takes `count` devices of each host, or by default the most that divide the batch.

        By default an accelerator gets `least_rows` or more, since fewer would cost it more time
        in exchanging results than they save.
        """
        available = request(count)
        if count is None:
            rows = batch_size / (hosts.count() * accumulation_steps)
            least = 1 if available[0].platform == "cpu" else least_rows
            count = default_count(len(available), rows, least)
        chosen = [d for host in range(hosts.count()) for d in jax.local_devices(host)[:count]]
        require_division(batch_size, accumulation_steps, len(chosen))
        return cls(chosen)

    def __len__(self) -> int:
        return len(self.list)

    def __str__(self) -> str:
        used = len(self)
        present = jax.device_count()
        text = counted(used, f"{self.list[0].platform.upper()} device")
        text = text if used == present else f"{text} of {present}"
        return text if self.hosts == 1 else f"{text} in {self.hosts} processes"

    @property
    def num_shards(self) -> int:
        """The size of the device axis that a mapped function sees."""
        return len(self)

    def share(self, count: int) -> slice:
        """Which of `count` rows are for this host's devices."""
        size = count // self.hosts
        start = self.list.index(self._local[0]) // len(self._local) * size
        return slice(start, start + size)

    def pmap(self, function: Callable[..., Any], **options: Any) -> Any:
        """`jax.pmap` over these devices. JAX keeps `function` in memory until `release`."""
        self._mapped.append(function)
        return jax.pmap(function, axis_name=AXIS, devices=self.list, **options)

    def release(self) -> None:
        """Frees the programs that `pmap` has compiled. A later call of one compiles it again."""
        for function in self._mapped:
            patches.forget_pmap(function)
        patches.bound_traces()

    def index(self) -> jax.Array | int:
        """Inside `pmap`, which of these devices this is."""
        return jax.lax.axis_index(AXIS) if self.num_shards > 1 else 0

    def create(self, function: Callable[..., PyTree], *arguments: Any) -> PyTree:
        """Runs a function once, and returns its result on the host."""
        once = jax.jit(function, compiler_options=FOR_ONE_CALL)
        return jax.device_get(once(*arguments))

    def usable(self, stored: PyTree) -> PyTree:
        """Inside `pmap`, unwraps what `replicate`, `split` or `put_weights` has stored."""
        return stored

    def stored_like(self, stored: PyTree, tree: PyTree) -> PyTree:
        """The inverse of `usable`, for a `tree` that takes the place of `stored`."""
        return tree

    def by_row(self, batch: PyTree) -> PyTree:
        """Inside `pmap`, marks arrays whose first axis the devices should share."""
        return batch

    def put_whole(self, tree: PyTree) -> PyTree:
        """Copies a tree to every device with no device axis, for an argument with in_axes None."""
        if self.is_planned:
            return jax.tree.map(lambda leaf: described(leaf, self._whole), tree)
        return jax.device_put(tree, self._whole)

    def put_weights(self, weights: PyTree) -> PyTree:
        """As `put_whole`, for arrays that may be too large for that. None is copied twice."""
        return self.put_whole(weights)

    def replicate(self, tree: PyTree) -> PyTree:
        """Gives each device a separate copy of a host tree, which it may donate."""
        count = len(self._local)
        return self._put(jax.tree.map(lambda x: np.broadcast_to(x, (count, *np.shape(x))), tree))

    def split(self, tree: PyTree, axis: int = 0) -> PyTree:
        """Gives each device an equal share of a host tree's `axis`."""

        def host_share(leaf: np.ndarray) -> np.ndarray:
            return leaf[(slice(None),) * axis + (self.share(leaf.shape[axis]),)]

        return self.split_share(jax.tree.map(host_share, tree), axis)

    def split_share(self, tree: PyTree, axis: int = 0) -> PyTree:
        """As `split`, of a tree that has only this host's `share`."""

        def by_device(leaf: np.ndarray) -> np.ndarray:
            share = leaf.shape[axis] // len(self._local)
            shape = *leaf.shape[:axis], len(self._local), share, *leaf.shape[axis + 1 :]
            return np.moveaxis(np.reshape(leaf, shape), axis, 0)

        return self._put(jax.tree.map(by_device, tree))

    def copied(self, tree: PyTree) -> PyTree | None:
        """Starts to copy arrays within their devices. Returns None if memory might run out."""
        leaves = jax.tree.leaves(tree)
        needed = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)
        for device in self._local:
            stats = device.memory_stats()
            room = stats["bytes_limit"] - stats["peak_bytes_in_use"] if stats else _ROOM_ON_A_CPU
            if 2 * needed > room:
                return None
        return jax.device_put(tree, may_alias=False)

    def first(self, tree: PyTree) -> PyTree:
        """The inverse of `replicate`."""
        # A copy: on CPU a mere view would keep the buffer from being donated.
        return jax.tree.map(lambda leaf: np.array(leaf.addressable_data(0))[0, ...], tree)

    def join(self, tree: PyTree, axis: int = 0) -> PyTree:
        """The inverse of `split`. Every host gets the whole."""
        local = jax.tree.map(lambda leaf: np.concatenate(np.array(leaf), axis), tree)
        return local if self.hosts == 1 else jax.tree.map(lambda x: hosts.joined(x, axis), local)

    def _put(self, tree: PyTree) -> PyTree:
        if self.is_planned:
            return jax.tree.map(lambda leaf: described(leaf, self._split), tree)
        # On CPU, device_put may adopt NumPy's memory, and XLA cannot take that as a donation.
        return jax.device_put(tree, self._split, may_alias=False)
