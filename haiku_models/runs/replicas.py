"""The arrays of `CHECKPOINT_ATTRS` that differ between devices. jaxline saves only the first's.

Axes: D devices.
"""

import logging
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.compat import patches
from haiku_models.hardware import hosts
from haiku_models.runs.trees import Nested

logger = logging.getLogger(__name__)


def differing(experiment: Any, *, on_all_hosts: bool) -> Nested:
    """Returns those arrays [D, ...], by attribute and by their number among its leaves."""
    found: Nested = {}
    for name in experiment.CHECKPOINT_ATTRS:
        leaves = dict(enumerate(jax.tree.leaves(getattr(experiment, name, None))))
        leaves = {index: leaf for index, leaf in leaves.items() if _has_device_axis(leaf)}
        sums = [[zlib.crc32(row.tobytes()) for row in _to_host(x)] for x in leaves.values()]
        each = hosts.gathered(sums) if on_all_hosts else [sums]
        for (index, leaf), *rows in zip(leaves.items(), *each, strict=True):
            if len(np.unique(rows)) > 1:
                array = hosts.joined(_to_host(leaf)) if on_all_hosts else _to_host(leaf)
                found.setdefault(name, {})[str(index)] = array
    return found


def put_back(experiment: Any, stored: Nested, *, on_all_hosts: bool) -> None:
    """Gives each device its own again, after jaxline has given all of them the first's."""
    local = jax.local_devices()
    count = jax.process_count() if on_all_hosts else 1
    for name, arrays in stored.items():
        leaves, structure = jax.tree.flatten(getattr(experiment, name, None))
        then = len(next(iter(arrays.values())))
        if then != len(local) * count:
            logger.warning(
                "%s differed between the %d devices that saved it. These %d all get the first's.",
                *(name, then, len(local) * count),
            )
            continue
        for index, array in arrays.items():
            if int(index) < len(leaves):
                own = np.split(array, count)[jax.process_index() if on_all_hosts else 0]
                leaves[int(index)] = _like(leaves[int(index)], patches.put_sharded(own, local))
        if leaves:
            setattr(experiment, name, jax.tree.unflatten(structure, leaves))


def _has_device_axis(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray)
    return is_array and leaf.shape[:1] == (jax.local_device_count(),)


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _to_host(leaf: Any) -> np.ndarray:
    return np.array(jax.random.key_data(leaf) if _is_key(leaf) else leaf)


def _like(leaf: Any, array: jax.Array) -> jax.Array:
    if _is_key(leaf):
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf))
    return array
