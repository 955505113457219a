"""Operations on trees of host arrays. They use NumPy, as each eager JAX call would compile."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

PyTree = Any


def is_array(value: object) -> bool:
    """Whether `value` is a numeric array or a key, traced or not."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "OSUMm"
    return isinstance(value, jax.Array)


def is_key(value: Any) -> bool:
    """Whether `value` is an array of typed random keys, which NumPy cannot hold."""
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def is_float(value: Any) -> bool:
    """Whether `value` is an array of real floating-point numbers, bfloat16 included."""
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.floating)


def is_continuous(array: Any) -> bool:
    """Whether a host array holds real values, and not a mask or indices stored as floats."""
    return is_float(array) and not np.array_equal(array, np.round(array))


def to_host(tree: PyTree) -> PyTree:
    """Copies each array to NumPy, in the dtype that JAX would give it. Keys stay as they are."""

    def copy(leaf: Any) -> Any:
        if is_key(leaf):
            return leaf
        array = np.array(leaf)
        if not is_array(array):
            raise TypeError(not_a_tree(leaf))
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)

    return jax.tree.map(copy, tree)


def not_a_tree(value: object) -> str:
    """The error message for an object that is not a pytree."""
    return (
        f"expected arrays or a pytree of them, got a {type(value).__name__}. Use a NamedTuple, or "
        "register the class, as with jax.tree_util.register_dataclass."
    )


def numbers(array: Any) -> np.ndarray:
    """Converts a host array or key to float64 or complex128, to measure differences exactly."""
    array = np.asarray(jax.random.key_data(array) if is_key(array) else array)
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def floats_as_numbers(tree: PyTree, kind: Any = jnp.floating) -> PyTree:
    """Applies `numbers` to the leaves of dtype `kind`, and replaces the other leaves with None.

    That leaves out choices, such as an argmax, in which rounding may break a near tie either way.
    """
    return jax.tree.map(lambda x: numbers(x) if jnp.issubdtype(x.dtype, kind) else None, tree)


def map_floats(function: Callable[[Any], Any], tree: PyTree) -> PyTree:
    """`jax.tree.map` over only the floating-point leaves."""
    return jax.tree.map(lambda leaf: function(leaf) if is_float(leaf) else leaf, tree)


def cast(tree: PyTree, dtype: Any) -> PyTree:
    """Casts the floating-point leaves."""
    return map_floats(lambda leaf: leaf.astype(dtype), tree)


def stack(trees: Sequence[PyTree]) -> PyTree:
    """Stacks host trees of one structure along a new first axis."""
    return jax.tree.map(lambda *xs: jnp.stack(xs) if is_key(xs[0]) else np.stack(xs), *trees)


def take(tree: PyTree, index: int) -> PyTree:
    """Returns tree number `index` of a `stack`."""
    return jax.tree.map(lambda leaf: leaf[index, ...], tree)


def slice_along(array: Any, axis: int | None, start: int, end: int) -> Any:
    """Slices an array along `axis`. With no axis, returns the whole array."""
    return array if axis is None else array[(slice(None),) * axis + (slice(start, end),)]


def typical_size(array: np.ndarray) -> float:
    """The root mean square of the finite entries, or 1 if that is 0."""
    finite = numbers(array[np.isfinite(array)])
    return float(np.sqrt(np.mean(finite**2))) if finite.any() else 1.0


def describe(array: Any) -> str:
    """Returns "float32[4, 3]"."""
    return f"{array.dtype}{list(array.shape)}"
