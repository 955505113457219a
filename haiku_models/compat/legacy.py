"""Names that JAX, NumPy and their neighbours have removed, and what `--legacy_jax` puts there."""

import re
from collections.abc import Callable, Sequence
from typing import Any

FLAG = "--legacy_jax"

_TREE = ("map", "leaves", "flatten", "unflatten", "structure", "transpose")
_ARRAY_TYPES = (
    *("jax.numpy.DeviceArray", "jax.random.KeyArray", "jax.random.PRNGKeyArray"),
    *("jax.interpreters.xla.DeviceArray", "jax.interpreters.pxla.ShardedDeviceArray"),
)
_IN_BOTH_NUMPYS = {
    **{"product": "prod", "cumproduct": "cumprod", "alltrue": "all", "sometrue": "any"},
    **{"round_": "round", "trapz": "trapezoid", "in1d": "isin", "row_stack": "vstack"},
    **{"Inf": "inf", "Infinity": "inf", "PINF": "inf", "NaN": "nan", "NAN": "nan"},
}


def _put_sharded(shards: Sequence[Any], devices: Sequence[Any]) -> Any:
    import jax

    if len(shards) != len(devices):
        raise ValueError(f"Expected a shard for each of {len(devices)} devices, got {len(shards)}.")
    mesh = jax.sharding.Mesh(list(devices), ("i",))

    def put(*leaves: Any) -> Any:
        parts = [jax.device_put(x, d)[None] for x, d in zip(leaves, devices, strict=True)]
        shape = (len(parts), *parts[0].shape[1:])
        sharding = jax.NamedSharding(mesh, jax.P("i"))
        return jax.make_array_from_single_device_arrays(shape, sharding, parts)

    return jax.tree.map(put, *shards)


def _host_ids() -> list[int]:
    import jax

    return list(range(jax.process_count()))


def _indexed(method: str) -> Callable[..., Any]:
    def update(x: Any, index: Any, y: Any, **options: Any) -> Any:
        import jax.numpy as jnp

        return getattr(jnp.asarray(x).at[index], method)(y, **options)

    return update


NAMES: dict[str, Any] = {
    **{f"jax.tree_{name}": f"jax.tree_util.tree_{name}" for name in _TREE},
    **dict.fromkeys(("jax.tree_multimap", "jax.tree_util.tree_multimap"), "jax.tree_util.tree_map"),
    "jax.treedef_is_leaf": "jax.tree_util.treedef_is_leaf",
    "jax.host_id": "jax.process_index",
    "jax.host_count": "jax.process_count",
    "jax.host_ids": _host_ids,
    "jax.device_put_sharded": _put_sharded,
    "jax.device_put_replicated": lambda x, devices: _put_sharded([x] * len(devices), devices),
    "jax.ShapedArray": "jax.core.ShapedArray",
    "jax.xla": "jax.interpreters.xla",
    "jax.pxla": "jax.interpreters.pxla",
    "jax.nn.normalize": "jax.nn.standardize",
    "jax.ops.index": "numpy.s_",
    "jax.ops.index_update": _indexed("set"),
    **{f"jax.ops.index_{name}": _indexed(name) for name in ("add", "mul", "min", "max")},
    **dict.fromkeys(_ARRAY_TYPES, "jax.Array"),
    **{
        f"{module}.{old}": f"{module}.{new}"
        for module in ("numpy", "jax.numpy")
        for old, new in _IN_BOTH_NUMPYS.items()
    },
    **dict.fromkeys(("numpy.NINF", "jax.numpy.NINF"), -float("inf")),
    **{
        f"numpy.{name}": f"builtins.{name}" for name in ("int", "float", "complex", "object", "str")
    },
    "numpy.float_": "numpy.float64",
    "optax.additive_weight_decay": "optax.add_decayed_weights",
    **{f"collections.{n}": f"collections.abc.{n}" for n in ("Mapping", "Sequence", "Iterable")},
}
"""For each removed attribute, the replacement or the replacement's dotted name."""

MODULES = {
    "jax.experimental.optimizers": "jax.example_libraries.optimizers",
    "jax.experimental.stax": "jax.example_libraries.stax",
    "jax.linear_util": "jax.extend.linear_util",
}
"""Modules that have moved. "jax.config", which was a module too, is restored besides."""


def advice(error: BaseException) -> str:
    """Returns a sentence that suggests the flag, if the error is about a name that it restores."""
    name = ""
    if isinstance(error, AttributeError):
        name = f"{getattr(error.obj, '__name__', '')}.{error.name}"
    elif isinstance(error, ImportError):
        wanted = re.match(r"cannot import name '(\w+)'", str(error))
        name = f"{error.name}.{wanted[1]}" if wanted else error.name or ""
    if name not in (*NAMES, *MODULES, "jax.config"):
        return ""
    return f"{name} has been removed. To run old code that uses it, add {FLAG}."
