"""Makes jaxline 0.0.8 run on current JAX. This is the only file that patches either."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from absl import flags
from jaxline import utils

_jaxline_save = utils.InMemoryCheckpointer.save


def apply() -> None:
    """Replaces the parts of jaxline that call removed JAX functions. It may be called again."""
    utils.bcast_local_devices = _bcast_local_devices
    utils._device_put_sharded = _device_put_sharded
    utils.InMemoryCheckpointer.save = _save_in_memory
    if not flags.FLAGS.is_parsed():  # jaxline reads its own flags, which absl refuses until then.
        flags.FLAGS.mark_as_parsed()


def host_step(global_step: Any) -> int:
    """Returns jaxline's step as one number; it comes as that, or as a copy on each device."""
    return int(np.ravel(global_step)[0])


def _device_put_sharded(tree: Any, devices: Sequence[Any]) -> Any:
    """Puts row d of each leaf [devices, ...] on device d, as `jax.pmap` lays out its results."""
    mesh = jax.sharding.Mesh(np.array(devices), ("i",))
    return jax.device_put(tree, jax.NamedSharding(mesh, jax.P("i")))


def _bcast_local_devices(tree: Any) -> Any:
    devices = jax.local_devices()

    def repeat(leaf: Any) -> jax.Array:
        return jax.numpy.broadcast_to(leaf, (len(devices), *np.shape(leaf)))

    return _device_put_sharded(jax.tree.map(repeat, tree), devices)


def _save_in_memory(self: Any, ckpt_series: str) -> None:
    """`InMemoryCheckpointer.save`, which is otherwise sound, with the `jax.tree_map` it calls."""
    if hasattr(jax, "tree_map"):
        _jaxline_save(self, ckpt_series)
        return
    vars(jax)["tree_map"] = jax.tree.map
    try:
        _jaxline_save(self, ckpt_series)
    finally:
        del vars(jax)["tree_map"]
