"""Pytrees as nested dicts of plain keys: the form in which they are stored.

A stored tree names no Python class, so that it outlives the classes of any library.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from haiku_models.errors import UsageError, listing

Nested = dict[str, Any]
KeyPath = tuple[str, ...]


def to_nested(tree: Any) -> Nested:
    """Turns every container of a pytree into a dict. Containers with no leaves are left out."""
    leaves, _ = jax.tree.flatten_with_path(tree)
    return from_items([(_names(path), leaf) for path, leaf in leaves])


def from_nested(template: Any, stored: Mapping[str, Any]) -> Any:
    """Puts stored leaves back into the containers of `template`, whose shapes they must have."""
    wanted, structure = jax.tree.flatten_with_path(template)
    shapes = {_names(path): np.shape(leaf) for path, leaf in wanted}
    found = dict(items(stored))
    stored_shapes = {path: np.shape(leaf) for path, leaf in found.items()}
    if stored_shapes != shapes:
        differences = [
            f"{'/'.join(path)} (stored: {stored_shapes.get(path)}, expected: {shapes.get(path)})"
            for path in sorted({*shapes, *found})
            if shapes.get(path) != stored_shapes.get(path)
        ]
        raise UsageError(
            f"The checkpoint does not fit this experiment's state: {listing(differences, 3)}. "
            "Use the code that wrote it, or start afresh with --restart."
        )
    return jax.tree.unflatten(structure, [found[path] for path in shapes])


def items(nested: Mapping[str, Any], prefix: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yields each leaf with its keys."""
    for key, value in nested.items():
        if isinstance(value, Mapping):
            yield from items(value, (*prefix, key))
        else:
            yield (*prefix, key), value


def from_items(leaves: Sequence[tuple[Sequence[str], Any]]) -> Nested:
    """The inverse of `items`."""
    nested: Nested = {}
    for path, leaf in leaves:
        node = nested
        for key in path[:-1]:
            node = node.setdefault(key, {})
        node[path[-1]] = leaf
    return nested


def _names(path: Sequence[Any]) -> KeyPath:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)
