"""Makes jaxline 0.0.8 and Haiku run on current JAX. No other file patches them."""

import contextlib
import importlib
import pkgutil
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jaxline
import numpy as np
from absl import flags
from haiku._src import dot
from jax._src import pmap, xla_bridge
from jax._src.interpreters import partial_eval
from jax.extend import core
from jaxline import utils
from ml_collections import ConfigDict

from haiku_models.compat import legacy

_jaxline_save = utils.InMemoryCheckpointer.save
_jaxline_rendezvous = utils.rendezvous
_jax_clip = jax.numpy.clip

_MOST_TRACES = 4096  # as in most of JAX's other caches
_MIRRORED = -1  # the id of an in-memory checkpoint that the launcher, not a script, has set


def apply() -> None:
    """Replaces the parts of jaxline that call removed JAX functions. It may be called again."""
    utils.bcast_local_devices = _bcast_local_devices
    utils._device_put_sharded = put_sharded
    utils.InMemoryCheckpointer.save = _save_in_memory
    utils.rendezvous = _rendezvous
    if not flags.FLAGS.is_parsed():  # jaxline reads its own flags, which absl refuses until then.
        flags.FLAGS.mark_as_parsed()


def stand_in_for_platform(module: types.ModuleType) -> None:
    """Has an import of `jaxline.platform`, which needs TensorFlow, give this module instead."""
    jaxline.platform = sys.modules.setdefault("jaxline.platform", module)


def restore_legacy_names() -> None:
    """Puts back the names in `legacy` that are gone or deprecated."""
    for old, new in legacy.MODULES.items():
        with contextlib.suppress(ImportError):  # Its new place may have gone too.
            _define(old, sys.modules.setdefault(old, importlib.import_module(new)))
    for old, new in legacy.NAMES.items():
        _define(old, pkgutil.resolve_name(new) if isinstance(new, str) else new)
    config_module = sys.modules.setdefault("jax.config", types.ModuleType("jax.config"))
    vars(config_module)["config"] = jax.config
    vars(jax.numpy)["clip"] = _clip


def jax_has_started() -> bool:
    """Whether it is too late to set XLA's flags."""
    return xla_bridge.backends_are_initialized()


def forget_pmap(function: Callable[..., Any]) -> None:
    """Frees what `jax.pmap(function)` has compiled, and with it all that `function` refers to.

    pmap's cache holds its keys weakly, but each value refers to its key, so no entry ever leaves.
    """
    cache = getattr(pmap, "_cached_shard_map", None)
    for name in ("evict_function", "evict_weakref"):  # in JAX 0.10, and in 0.12
        if hasattr(cache, name):
            getattr(cache, name)(function)


def bound_traces() -> None:
    """Empties JAX's cache of traced functions if it has grown large, as it has no limit itself.

    Each model of a new shape adds 3 MB for `jax.numpy`'s functions. Compiled programs stay.
    """
    with contextlib.suppress(AttributeError):  # Another release of JAX caches otherwise.
        if partial_eval.trace_to_jaxpr.cache_info().currsize > _MOST_TRACES:
            partial_eval.trace_to_jaxpr.cache_clear()


def host_step(global_step: Any) -> int:
    """Returns jaxline's step as one number. jaxline may give a copy for each device."""
    return int(np.ravel(global_step)[0])


@contextlib.contextmanager
def working_to_dot() -> Iterator[None]:
    """Lets `hk.to_dot` pass through functions with their own derivative, such as ReLU.

    There, Haiku 0.0.17 hands its tracers to the parent trace, which refuses them.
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


def _rendezvous() -> None:
    """A lone host waits for nobody. jaxline would compile a `pmap` for it, which is never freed."""
    if jax.process_count() > 1:
        _jaxline_rendezvous()


def _save_in_memory(self: Any, ckpt_series: str) -> None:
    """`InMemoryCheckpointer.save`, with the removed `jax.tree_map` put back while it runs."""
    if hasattr(jax, "tree_map"):
        _jaxline_save(self, ckpt_series)
        return
    vars(jax)["tree_map"] = jax.tree.map
    try:
        _jaxline_save(self, ckpt_series)
    finally:
        del vars(jax)["tree_map"]


def memory_checkpoint(series: str) -> dict[str, Any] | None:
    """The state that a script has put in jaxline's in-memory store, to start a run from."""
    history = getattr(utils.GLOBAL_CHECKPOINT_DICT.get(series), "history", ())
    if not history or history[-1].id == _MIRRORED:
        return None
    state = dict(history[-1].pickle_nest.items())
    module = state["experiment_module"]  # Older releases of jaxline kept the experiment itself.
    snapshot = module.snapshot_state() if hasattr(module, "snapshot_state") else module
    plain = snapshot.to_dict() if isinstance(snapshot, ConfigDict) else snapshot
    return state | {"experiment_module": plain}


def set_memory_checkpoint(series: str, state: Mapping[str, Any]) -> None:
    """Puts the newest checkpoint in jaxline's in-memory store, where a script may look for it."""
    with contextlib.suppress(TypeError, ValueError, KeyError):  # jaxline could not hold it either.
        snapshot = utils.SnapshotNT(_MIRRORED, ConfigDict(jax.device_get(dict(state))))
        utils.GLOBAL_CHECKPOINT_DICT[series] = utils.CheckpointNT(threading.local(), [snapshot])
