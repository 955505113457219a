"""A case's arguments: finding their arrays and axes, and making similar inputs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from haiku_models.battery import arrays
from haiku_models.battery.arrays import PyTree
from haiku_models.errors import UsageError
from haiku_models.nets.case import Axes


class Inputs:
    """Arguments, split into the arrays that get traced and the rest.

    Attributes:
      arrays: host copies of the arrays.
      names: each array's path in the arguments, as "inputs[0]['mask']".
    """

    def __init__(self, arguments: Sequence[Any]) -> None:
        self._tree = tuple(arguments)
        found, self._structure = jax.tree.flatten_with_path(self._tree)
        self._leaves = [leaf for _, leaf in found]
        for path, leaf in found:
            if dataclasses.is_dataclass(leaf) and any(
                arrays.is_array(getattr(leaf, field.name, None))
                for field in dataclasses.fields(leaf)
            ):
                raise UsageError(f"inputs{jax.tree_util.keystr(path)}: {arrays.not_a_tree(leaf)}")
        self._places = [i for i, leaf in enumerate(self._leaves) if arrays.is_array(leaf)]
        self.names = ["inputs" + jax.tree_util.keystr(found[i][0]) for i in self._places]
        self.arrays: list[Any] = arrays.to_host([self._leaves[i] for i in self._places])

    def arguments(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """Returns the arguments, with `values` in place of the arrays."""
        leaves = list(self._leaves)
        for place, value in zip(self._places, values, strict=True):
            leaves[place] = value
        return jax.tree.unflatten(self._structure, leaves)

    def axes(self, declared: Axes, key: str) -> tuple[list[int | None], int]:
        """Returns each array's axis under a declaration called `key`, and that axis's size."""
        every = axes_of(declared, self._tree, key)
        axes = [every[place] for place in self._places]
        sizes = {
            name: array.shape[axis]
            for name, array, axis in zip(self.names, self.arrays, axes, strict=True)
            if axis is not None
        }
        if len(set(sizes.values())) != 1:
            raise UsageError(
                f"{key}: expected inputs that have this axis, in one size; got {sizes or 'none'}. "
                "Give an axis for each argument, with None for those that lack it."
            )
        return axes, next(iter(sizes.values()))


def spread(prefix: PyTree, tree: PyTree, key: str) -> list[Any]:
    """Returns, for each leaf of `tree`, the entry of the declaration `prefix` that covers it."""
    entries: list[Any] = []
    if isinstance(prefix, list) and isinstance(tree, tuple):
        prefix = tuple(prefix)
    try:
        jax.tree.map(
            lambda entry, part: entries.extend([entry] * len(jax.tree.leaves(part))),
            prefix,
            tree,
            is_leaf=lambda entry: entry is None,
        )
    except ValueError as error:
        raise UsageError(
            f"{key}: expected one entry for all arrays, or a tree that fits "
            f"{jax.tree.structure(tree)}; got {jax.tree.structure(prefix)}."
        ) from error
    return entries


def axes_of(declared: Axes, tree: PyTree, key: str) -> list[int | None]:
    """Returns each leaf's axis, from 0. Scalars and non-array leaves get None."""
    axes: list[int | None] = []
    for axis, leaf in zip(spread(declared, tree, key), jax.tree.leaves(tree), strict=True):
        rank = len(getattr(leaf, "shape", ()))
        if axis is None or rank == 0:
            axes.append(None)
        elif isinstance(axis, int) and -rank <= axis < rank:
            axes.append(axis % rank)
        else:
            raise UsageError(
                f"{key}: expected an axis of {arrays.describe(leaf)}, got {axis!r}. Give an axis "
                "for each array, with None for those that lack it."
            )
    return axes


def sized_axes(declared: Axes, tree: PyTree, size: int, key: str) -> list[int | None]:
    """`axes_of` a model's outputs, each of which must have the inputs' `size`."""
    axes = axes_of(declared, tree, key)
    for axis, leaf in zip(axes, jax.tree.leaves(tree), strict=True):
        if axis is not None and leaf.shape[axis] != size:
            raise UsageError(
                f"{key}: expected an axis of the inputs' size, {size}, got axis {axis} of "
                f"{arrays.describe(leaf)}. Give an axis for each output, with None for those that "
                "lack it."
            )
    return axes


def altered(array: Any, rng: np.random.Generator) -> Any:
    """Returns an array with every entry changed where possible, within the original's range."""
    if arrays.is_key(array) or not array.size:
        return array
    if arrays.is_continuous(array) or array.dtype.kind == "c":
        return np.asarray(array * rng.uniform(0.5, 0.9, array.shape), array.dtype)
    values, places = np.unique(array, return_inverse=True)
    shifts = rng.integers(1, max(len(values), 2), array.shape)
    return np.asarray(values[(places.reshape(array.shape) + shifts) % len(values)])


def with_distinct_rows(values: list[Any]) -> list[Any]:
    """Scales float arrays with identical rows, which would hide faults, by 0.5 to 1.

    If another input has distinct real values, they count as masks, and `values` itself is returned.
    """
    copies = [arrays.is_float(value) and _rows_are_copies(value) for value in values]
    pairs = list(zip(values, copies, strict=True))
    if not any(copies) or any(arrays.is_continuous(x) and x.size > 1 and not c for x, c in pairs):
        return values
    rng = np.random.default_rng(0)

    def scaled(array: np.ndarray) -> np.ndarray:
        factors = rng.uniform(0.5, 1, array.shape)
        return np.asarray(array * factors if array.any() else factors, array.dtype)

    return [scaled(value) if is_copy else value for value, is_copy in pairs]


def _rows_are_copies(array: np.ndarray) -> bool:
    rows = array.reshape(-1) if array.shape[:1] in ((), (1,)) else array
    return array.size > 1 and bool((rows == rows[:1]).all())


def other_inputs(values: Sequence[Any], rng: np.random.Generator) -> list[Any]:
    """Returns similar inputs. Masks and indices change only if there is nothing else to change."""
    continuous = [arrays.is_continuous(value) for value in values]
    return [
        altered(value, rng) if is_continuous or not any(continuous) else value
        for value, is_continuous in zip(values, continuous, strict=True)
    ]
