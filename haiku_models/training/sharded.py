"""Devices that each hold a share of the parameters and the optimiser's state.

The program is written as for one device, with a device axis of size one, and `jax.jit` divides it
over a mesh. So `update` sees the whole batch, and its collectives change nothing.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from haiku_models.training.devices import Devices, described
from haiku_models.training.state import AXIS, PyTree

_MESH_AXIS = "devices"
_LEAST_SHARDED_SIZE = 256


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Sharded:
    """An array whose `axis` is padded from `length`, so that the devices' shares are equal.

    The axis counts from the end, so it holds for one seed's part of the array too.
    """

    array: Any
    axis: int | None = dataclasses.field(metadata={"static": True})
    length: int = dataclasses.field(metadata={"static": True})

    def whole(self) -> Any:
        if self.axis is None:
            return self.array
        return self.array[(..., slice(self.length), *[slice(None)] * (-1 - self.axis))]


class ShardedDevices(Devices):
    """As `Devices`, but a leaf has no device axis, and is sharded along one of its axes."""

    def __init__(self, devices: Sequence[Any], *, is_planned: bool = False) -> None:
        super().__init__(devices, is_planned=is_planned)
        kinds = (jax.sharding.AxisType.Auto,)
        self._mesh = jax.sharding.Mesh(np.array(devices), (_MESH_AXIS,), axis_types=kinds)

    def __str__(self) -> str:
        return f"{super().__str__()}, sharded"

    @property
    def num_shards(self) -> int:
        return 1

    def pmap(self, function: Callable[..., Any], **options: Any) -> Any:
        def alone(*arguments: PyTree) -> PyTree:
            # Nothing is mapped, so a `cond` still runs one branch.
            bound = jax.vmap(lambda: function(*arguments), axis_name=AXIS, axis_size=1)
            return jax.tree.map(lambda leaf: leaf[0], bound())

        return jax.jit(alone, donate_argnums=options.get("donate_argnums", ()))

    def create(self, function: Callable[..., PyTree], *arguments: Any) -> PyTree:
        def create_sharded() -> PyTree:
            made = function(*arguments)
            return jax.tree.map(lambda x: self._constrained(x, self._axis_for(x.shape[1:])), made)

        return self.first(jax.jit(create_sharded)())

    def usable(self, stored: PyTree) -> PyTree:
        return _map_shards(_Sharded.whole, stored)

    def stored_like(self, stored: PyTree, tree: PyTree) -> PyTree:
        return _map_shards(lambda like, leaf: self._constrained(leaf, like.axis), stored, tree)

    def by_row(self, batch: PyTree) -> PyTree:
        def divided(leaf: jax.Array) -> jax.Array:
            fits = jnp.ndim(leaf) and len(leaf) % len(self) == 0
            return (
                jax.lax.with_sharding_constraint(leaf, self._sharding(0, leaf.ndim))
                if fits
                else leaf
            )

        return jax.tree.map(divided, batch)

    def put_whole(self, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: self._place(np.asarray(leaf), None), tree)

    def put_weights(self, weights: PyTree) -> PyTree:
        def put(leaf: Any) -> _Sharded:
            is_there = isinstance(leaf, _Sharded)
            return leaf if is_there else self._put_sharded(leaf, self._axis_for(np.shape(leaf)))

        return _map_shards(put, weights)

    def replicate(self, tree: PyTree) -> PyTree:
        """Shards each leaf, though never along its first axis, which is the seeds'."""
        return jax.tree.map(lambda x: self._put_sharded(x, self._axis_for(np.shape(x)[1:])), tree)

    def split_share(self, tree: PyTree, axis: int = 0) -> PyTree:
        def put(leaf: np.ndarray) -> _Sharded:
            shares = dict(zip(self._local, np.split(leaf, len(self._local), axis), strict=True))
            length = leaf.shape[axis] * self.hosts
            shape = *leaf.shape[:axis], length, *leaf.shape[axis + 1 :]
            array = self._assembled(shape, self._sharding(axis, leaf.ndim), shares)
            return _Sharded(array, axis - leaf.ndim, length)

        return jax.tree.map(put, tree)

    def first(self, tree: PyTree) -> PyTree:
        def fetch(leaf: Any) -> np.ndarray:
            if isinstance(leaf, _Sharded):
                return dataclasses.replace(leaf, array=fetch(leaf.array)).whole()
            if leaf.is_fully_addressable:
                return np.array(leaf)
            return np.array(multihost_utils.process_allgather(leaf, tiled=True))

        return _map_shards(fetch, tree)

    def join(self, tree: PyTree, axis: int = 0) -> PyTree:
        return self.first(tree)

    def _axis_for(self, shape: Sequence[int]) -> int | None:
        """The axis that needs the least padding; in a tie, the longest."""
        if math.prod(shape) < _LEAST_SHARDED_SIZE:
            return None
        return min(
            range(-len(shape), 0), key=lambda a: (-shape[a] % len(self) / shape[a], -shape[a])
        )

    def _padding(self, shape: Sequence[int], axis: int | None) -> list[tuple[int, int]] | None:
        if axis is None or shape[axis] % len(self) == 0:
            return None
        padding = [(0, 0)] * len(shape)
        padding[axis] = 0, -shape[axis] % len(self)
        return padding

    def _sharding(self, axis: int | None, rank: int) -> jax.NamedSharding:
        spec = () if axis is None else (*[None] * (axis % rank), _MESH_AXIS)
        return jax.NamedSharding(self._mesh, jax.P(*spec))

    def _constrained(self, leaf: jax.Array, axis: int | None) -> _Sharded:
        padded = jnp.pad(leaf, room) if (room := self._padding(leaf.shape, axis)) else leaf
        array = jax.lax.with_sharding_constraint(padded, self._sharding(axis, leaf.ndim))
        return _Sharded(array, axis, _length(leaf, axis))

    def _put_sharded(self, leaf: np.ndarray, axis: int | None) -> _Sharded:
        padded = np.pad(leaf, room) if (room := self._padding(np.shape(leaf), axis)) else leaf
        return _Sharded(self._place(np.asarray(padded), axis), axis, _length(leaf, axis))

    def _place(self, leaf: np.ndarray, axis: int | None) -> jax.Array:
        sharding = self._sharding(axis, leaf.ndim)
        places = sharding.addressable_devices_indices_map(leaf.shape).items()
        return self._assembled(leaf.shape, sharding, {d: leaf[index] for d, index in places})

    def _assembled(self, shape: Sequence[int], sharding: Any, shares: dict[Any, np.ndarray]) -> Any:
        if self.is_planned:
            return described(shares[self._local[0]], sharding, shape)
        parts = [jax.device_put(share, device, may_alias=False) for device, share in shares.items()]
        return jax.make_array_from_single_device_arrays(tuple(shape), sharding, parts)


def _length(leaf: Any, axis: int | None) -> int:
    return 0 if axis is None else leaf.shape[axis]


def _map_shards(function: Callable[..., Any], tree: PyTree, *others: PyTree) -> PyTree:
    return jax.tree.map(function, tree, *others, is_leaf=lambda leaf: isinstance(leaf, _Sharded))
