"""Any experiment's snapshot as plain leaves and a JSON outline of what held them, with no pickle.

Rebuilding a snapshot imports nothing and calls no function that the outline names. A class must
be defined already, and be of the kind that the outline says.
"""

import collections
import dataclasses
import enum
import functools
import logging
import random
import re
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from haiku_models.errors import UsageError

logger = logging.getLogger(__name__)

Outline = dict[str, Any]
_ABSENT = object()
_PLAIN: dict[str, Any] = {
    kind.__name__: kind for kind in (dict, list, tuple, set, frozenset, int, float, str)
}
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


def take_apart(value: Any, where: str = "") -> tuple[Any, Outline]:
    """Returns nested dicts of leaves, whose arrays are fresh NumPy copies, and their outline."""
    if (found := _as_leaf(value)) is not None:
        return found
    if (opened := _open_container(value)) is None:
        _warn_once(where.lstrip("/"), type(value).__name__)
        return {}, {"kind": "unsaved", "type": type(value).__name__}
    outline, children = opened
    stored = {}
    if outline.get("default") not in (None, *_PLAIN):
        _warn_once(f"the default of {where.lstrip('/')}", "function")
    outline["children"] = {}
    for name, child in _named(children):
        stored[name], outline["children"][name] = take_apart(child, f"{where}/{name}")
    return stored, outline


def put_together(stored: Any, outline: Outline, current: Any = _ABSENT, where: str = "") -> Any:
    """The inverse of `take_apart`. What could not be saved is taken from the `current` value."""
    kind = outline["kind"]
    if kind == "unsaved":
        if current is _ABSENT or current is None:
            raise UsageError(
                f"The checkpoint lacks {where.lstrip('/')}, as a {outline['type']} cannot be "
                "saved. Make it in the experiment's constructor, or leave it out of the checkpoint."
            )
        return current
    if "children" not in outline:
        return _LEAVES[kind](stored, outline)
    existing = dict(_named(opened[1])) if (opened := _open_container(current)) else {}
    children = [
        put_together(stored.get(name, {}), child, existing.get(name, _ABSENT), f"{where}/{name}")
        for name, child in outline["children"].items()
    ]
    return _build_container(outline, children, current)


def needs_current(outline: Outline) -> bool:
    """Whether `put_together` can use the current value: for a class, or for what is unsaved."""
    is_special = "class" in outline or outline["kind"] == "unsaved"
    return is_special or any(map(needs_current, outline.get("children", {}).values()))


def _as_leaf(value: Any) -> tuple[Any, Outline] | None:
    if isinstance(value, enum.Enum):
        return value.name, {"kind": "enum", **_reference(type(value))}
    if isinstance(value, jax.Array):
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            generator = str(jax.random.key_impl(value))
            return np.array(jax.random.key_data(value)), {"kind": "key", "generator": generator}
        return np.array(value), {"kind": "jax"}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OSUMm":
        return np.array(value), {"kind": "numpy" if isinstance(value, np.ndarray) else "scalar"}
    if isinstance(value, int | float | str):
        return value, {"kind": "value"}
    if isinstance(value, bytes):
        return value.hex(), {"kind": "bytes"}
    if isinstance(value, PurePath):
        return str(value), {"kind": "path"}
    return ({}, {"kind": "none"}) if value is None else None


_LEAVES: dict[str, Callable[[Any, Outline], Any]] = {
    "enum": lambda name, outline: _find(outline, lambda cls: issubclass(cls, enum.Enum))[name],
    "key": lambda data, outline: jax.random.wrap_key_data(data, impl=outline["generator"]),
    "jax": lambda array, _: jnp.asarray(array),
    "numpy": lambda array, _: np.asarray(array),
    "scalar": lambda array, _: np.asarray(array)[()],
    "value": lambda value, _: value,
    "bytes": lambda text, _: bytes.fromhex(text),
    "path": lambda text, _: Path(text),
    "none": lambda *_: None,
}


def _open_container(value: Any) -> tuple[Outline, list[tuple[Any, Any]]] | None:
    """Returns a container's outline, and its children with their keys."""
    cls = type(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        outline = {"kind": "named tuple", **_reference(cls)}
        return outline, list(zip(value._fields, value, strict=True))
    if cls in (list, tuple, set, frozenset):
        return {"kind": cls.__name__}, list(enumerate(value))
    if cls is collections.deque:
        return {"kind": "deque", "most": value.maxlen}, list(enumerate(value))
    if cls is np.ndarray:
        return {"kind": "listed", "dtype": value.dtype.str}, [("items", value.tolist())]
    if (state := _generator_state(value)) is not None:
        return {"kind": cls.__name__}, [("state", state)]
    if isinstance(value, Mapping | ConfigDict) and not dataclasses.is_dataclass(cls):
        items = list(value.items())
        outline = {"kind": "dict"} if cls is dict else {"kind": "mapping", **_reference(cls)}
        if isinstance(value, collections.defaultdict):
            outline["default"] = getattr(value.default_factory, "__name__", None)
        if [name for name, _ in _named(items)] != [key for key, _ in items]:
            outline["keys"] = take_apart([key for key, _ in items])
        return outline, items
    if _is_record(cls):
        fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        names = [*(field.name for field in fields), *getattr(value, "__dict__", ())]
        attributes = {name: getattr(value, name) for name in names}
        return {"kind": "record", **_reference(cls)}, list(attributes.items())
    return None


def _build_container(outline: Outline, children: list[Any], current: Any) -> Any:
    kind = outline["kind"]
    names = list(outline["children"])
    if kind in ("dict", "mapping"):
        keys = put_together(*outline["keys"]) if "keys" in outline else names
        items = dict(zip(keys, children, strict=True))
        if "default" in outline:
            factory = getattr(current, "default_factory", None)
            return collections.defaultdict(factory or _PLAIN.get(outline["default"]), items)
        if kind == "dict":
            return items
        return _find(outline, lambda cls: issubclass(cls, Mapping | ConfigDict), current)(items)
    if kind == "named tuple":
        cls = _find(outline, lambda cls: getattr(cls, "_fields", None) == tuple(names), current)
        return tuple.__new__(cls, children)
    if kind == "record":
        cls = _find(outline, _is_record, current)
        record = cls() if cls is types.SimpleNamespace else object.__new__(cls)
        for name, child in zip(names, children, strict=True):
            object.__setattr__(record, name, child)
        return record
    if kind == "deque":
        return collections.deque(children, outline["most"])
    if kind == "listed":
        return np.array(children[0], outline["dtype"])
    return _PLAIN[kind](children) if kind in _PLAIN else _generator(kind, children[0])


def _generator_state(value: Any) -> Any:
    if type(value) is np.random.Generator:
        return value.bit_generator.state
    if type(value) is np.random.RandomState:
        return value.get_state()
    return value.getstate() if type(value) is random.Random else None


def _generator(kind: str, state: Any) -> Any:
    if kind == "Generator":
        (name,) = (name for name in _BIT_GENERATORS if name == state["bit_generator"])
        bits = getattr(np.random, name)()
        bits.state = state
        return np.random.Generator(bits)
    if kind == "RandomState":
        numpy_generator = np.random.RandomState()
        numpy_generator.set_state(state)
        return numpy_generator
    generator = random.Random()
    generator.setstate(state)
    return generator


def _named(children: list[tuple[Any, Any]]) -> Iterator[tuple[str, Any]]:
    taken = {""}
    for key, child in children:
        name = str(key)
        while name in taken:  # as with the keys 1 and "1"
            name += "_"
        taken.add(name)
        yield name, child


def _is_record(cls: type) -> bool:
    """Whether attributes hold a class's whole state: a dataclass, a pytree or a user's class."""
    if dataclasses.is_dataclass(cls) or cls is types.SimpleNamespace:
        return True
    if cls.__new__ is not object.__new__ or not cls.__dictoffset__ or hasattr(cls, "__next__"):
        return False
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    is_library = cls.__module__.partition(".")[0] in sys.stdlib_module_names - {"__main__"}
    return jax.tree_util.is_tree_node(cls) or not (is_library or "-packages" in (file or ""))


def _reference(cls: type) -> Outline:
    return {"module": _module(cls), "class": cls.__qualname__}


def _module(cls: type) -> str:
    """A user's file gets a name that ends in a hash of its path, which may change."""
    return re.sub(r"_[0-9a-f]{8}$", "", str(cls.__module__))


def _find(outline: Outline, fits: Callable[[type], bool], current: Any = None) -> Any:
    """The class of the current value, or else the likeliest of that name. Modules get renamed."""

    def rank(cls: type) -> tuple[bool, bool]:
        module = sys.modules.get(cls.__module__)
        is_current = any(value is cls for value in getattr(module, "__dict__", {}).values())
        return _module(cls) == outline["module"] and is_current, is_current

    if type(current).__qualname__ == outline["class"] and fits(type(current)):
        return type(current)
    named = [c for c in _subclasses(object) if c.__qualname__ == outline["class"] and fits(c)]
    if not named:
        raise UsageError(
            f"The checkpoint holds a {outline['module']}.{outline['class']} with "
            f"{', '.join(outline.get('children', ())) or 'no fields'}, and there is no such "
            "class. Import it at the top of the experiment's file, or use the code that wrote it."
        )
    return max(reversed(named), key=rank)


def _subclasses(cls: type) -> Iterator[type]:
    subclass: type
    for subclass in type.__subclasses__(cls):
        if subclass.__base__ is cls:
            yield subclass
            yield from _subclasses(subclass)


@functools.cache
def _warn_once(where: str, kind: str) -> None:
    logger.warning(
        "%s is a %s, which cannot be saved. On resuming it keeps the constructor's value.",
        where,
        kind,
    )
