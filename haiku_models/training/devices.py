"""Choosing the devices of a run, and moving arrays to and from them.

On the devices, every leaf has a leading device axis, as `jax.pmap` wants. On the host none has.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np

from haiku_models import backends
from haiku_models.errors import UsageError, counted, require
from haiku_models.training.state import AXIS, PyTree

MAX_CPU_DEVICES = 64


def request(count: int | None, platform: str | None = None) -> Sequence[Any]:
    """Starts JAX, with `count` CPU devices if it has no accelerator, and returns local devices.

    It refuses to go on without a `platform` that is asked for, here or by JAX_PLATFORMS.
    """
    require(count is None or count >= 1, "--devices", "1 or more", count)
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


class Devices:
    """The local devices that share a run's batch."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self.list = tuple(devices)
        mesh = jax.sharding.Mesh(np.array(devices), (AXIS,))
        self._split = jax.NamedSharding(mesh, jax.P(AXIS))
        self._whole = jax.NamedSharding(mesh, jax.P())

    @classmethod
    def for_batch(cls, batch_size: int, accumulation_steps: int, count: int | None) -> Self:
        """Takes `count` devices, or by default the most that divide the batch."""
        available = request(count)
        if count is None:
            sizes = range(len(available), 0, -1)
            count = next((n for n in sizes if batch_size % (n * accumulation_steps) == 0), 1)
        multiple = count * accumulation_steps
        if batch_size % multiple:
            below = batch_size // multiple * multiple
            near = " or ".join(str(size) for size in (below, below + multiple) if size)
            parts = counted(count, "device") + (
                f" times {accumulation_steps} accumulation_steps" if accumulation_steps > 1 else ""
            )
            raise UsageError(
                f"batch_size: {batch_size} cannot be divided over {parts}. Use {near}."
            )
        return cls(available[:count])

    def __len__(self) -> int:
        return len(self.list)

    def __str__(self) -> str:
        used, present = len(self), jax.local_device_count()
        text = counted(used, f"{self.list[0].platform.upper()} device")
        return text if used == present else f"{text} of {present}"

    def pmap(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        """`jax.pmap` over these devices."""
        return jax.pmap(function, axis_name=AXIS, devices=self.list, **options)

    def index(self) -> jax.Array | int:
        """Inside `pmap`, which of these devices this is."""
        return jax.lax.axis_index(AXIS) if len(self) > 1 else 0

    def put_whole(self, tree: PyTree) -> PyTree:
        """Copies a tree to every device with no device axis, for an argument with in_axes None."""
        return jax.device_put(tree, self._whole)

    def replicate(self, tree: PyTree) -> PyTree:
        """Gives each device its own copy of a host tree, which it may donate."""
        return self._put(
            jax.tree.map(lambda x: np.broadcast_to(x, (len(self), *np.shape(x))), tree)
        )

    def split(self, tree: PyTree, axis: int = 0) -> PyTree:
        """Gives each device an equal share of a host tree's `axis`."""
        return self._put(jax.tree.map(lambda x: np.stack(np.split(x, len(self), axis)), tree))

    def first(self, tree: PyTree) -> PyTree:
        """The inverse of `replicate`."""
        # A copy: on CPU a mere view would keep the buffer from being donated.
        return jax.tree.map(lambda leaf: np.array(leaf.addressable_data(0))[0, ...], tree)

    def join(self, tree: PyTree, axis: int = 0) -> PyTree:
        """The inverse of `split`."""
        return jax.tree.map(lambda leaf: np.concatenate(np.array(leaf), axis), tree)

    def _put(self, tree: PyTree) -> PyTree:
        # On CPU, device_put may adopt NumPy's memory, and XLA cannot take that as a donation.
        return jax.device_put(tree, self._split, may_alias=False)
