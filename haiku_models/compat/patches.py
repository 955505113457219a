"""Makes jaxline 0.0.8, Haiku and kfac-jax run on current JAX. No other file patches them."""

import contextlib
import importlib
import pkgutil
import sys
import types
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jaxline
import numpy as np
from absl import flags
from haiku._src import dot
from jax._src import xla_bridge
from jax.extend import core
from jaxline import utils

from haiku_models.compat import legacy

_jaxline_save = utils.InMemoryCheckpointer.save
_jax_clip = jax.numpy.clip


def apply() -> None:
    """Replaces the parts of jaxline that call removed JAX functions. It may be called again."""
    utils.bcast_local_devices = _bcast_local_devices
    utils._device_put_sharded = put_sharded
    utils.InMemoryCheckpointer.save = _save_in_memory
    if not flags.FLAGS.is_parsed():  # jaxline reads its own flags, which absl refuses until then.
        flags.FLAGS.mark_as_parsed()


def stand_in_for_platform(module: types.ModuleType) -> None:
    """Has an import of `jaxline.platform`, which needs TensorFlow, give this module instead."""
    jaxline.platform = sys.modules.setdefault("jaxline.platform", module)


def restore_legacy_names() -> None:
    """Puts back those of `legacy`'s names that are gone or deprecated."""
    for old, new in legacy.MODULES.items():
        with contextlib.suppress(ImportError):  # Its new place may have gone too.
            _define(old, sys.modules.setdefault(old, importlib.import_module(new)))
    for old, new in legacy.NAMES.items():
        _define(old, pkgutil.resolve_name(new) if isinstance(new, str) else new)
    vars(sys.modules.setdefault("jax.config", types.ModuleType("jax.config")))["config"] = (
        jax.config
    )
    vars(jax.numpy)["clip"] = _clip


def jax_has_started() -> bool:
    """Whether it is too late to set XLA's flags."""
    return xla_bridge.backends_are_initialized()


def host_step(global_step: Any) -> int:
    """Returns jaxline's step as one number; it comes as that, or as a copy on each device."""
    return int(np.ravel(global_step)[0])


@contextlib.contextmanager
def working_to_dot() -> Iterator[None]:
    """Lets `hk.to_dot` pass through functions with their own derivative, such as ReLU.

    Haiku 0.0.17 hands its tracers to the trace below its own there, which refuses them.
    """

    def call(trace: Any, primitive: Any, function: Any, *rest: Any, **options: Any) -> Any:
        tracers = rest[2 if "vjp" in primitive.name else 1]  # They follow the derivative's rules.
        with core.set_current_trace(trace):
            return function.call_wrapped(*tracers)

    names = ("process_custom_jvp_call", "process_custom_vjp_call")
    originals = {name: getattr(dot.DotTrace, name) for name in names}
    try:
        for name in names:
            setattr(dot.DotTrace, name, call)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "linear_util.wrap_init", DeprecationWarning)
            yield
    finally:
        for name, original in originals.items():
            setattr(dot.DotTrace, name, original)


def put_sharded(tree: Any, devices: Sequence[Any]) -> Any:
    """Puts row d of each leaf [devices, ...] on device d, as `jax.pmap` lays out its results."""
    mesh = jax.sharding.Mesh(np.array(devices), ("i",))
    return jax.device_put(tree, jax.NamedSharding(mesh, jax.P("i")))


def _define(name: str, value: Any) -> None:
    module, _, attribute = name.rpartition(".")
    vars(importlib.import_module(module)).setdefault(attribute, value)


def _clip(a: Any, *bounds: Any, **named: Any) -> jax.Array:
    """`jnp.clip`, whose bounds were once called a_min and a_max."""
    return _jax_clip(a, *bounds, **{key.removeprefix("a_"): x for key, x in named.items()})


def _bcast_local_devices(tree: Any) -> Any:
    devices = jax.local_devices()

    def repeat(leaf: Any) -> jax.Array:
        return jax.numpy.broadcast_to(leaf, (len(devices), *np.shape(leaf)))

    return put_sharded(jax.tree.map(repeat, tree), devices)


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
