"""Hashing code that has no file, such as a notebook's, so that an edit makes another run."""

import dis
import functools
import hashlib
import inspect
import itertools
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_PLAIN = (bool, int, float, complex, str, bytes, type(None))
_IGNORED_MEMBERS = {"__doc__", "__module__", "__firstlineno__", "__slotnames__"}
_COLLECTS = {"append", "extend", "insert", "add", "update", "setdefault"}


def hashes(cls: type) -> dict[str, str]:
    """Hashes `cls` and each of its bases that has no file, with all that their code uses."""
    return {
        base.__name__: hashlib.sha256(repr(_Outliner().of(base)).encode()).hexdigest()
        for base in cls.__mro__
        if _has_no_file(base)
    }


class _Outliner:
    """Describes what a value does, as plain data.

    Code from a file counts by its name. What the code collects, as in `history.append(x)`, is state
    and does not count.
    """

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}  # Keeps the values alive, so that no id is reused.

    def of(self, value: Any) -> Any:
        value = _unwrapped(value)
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_names, self.of(value.co_consts)
        if isinstance(value, tuple):
            return list(map(self.of, value))
        if isinstance(value, set | frozenset):
            return sorted(repr(self.of(item)) for item in value)
        if id(value) in self._seen:
            return None
        self._seen[id(value)] = value
        if _has_no_file(value):
            return self._class(value) if isinstance(value, type) else self._function(value)
        return self._data(value)

    def _data(self, value: Any) -> Any:
        if isinstance(value, list):
            return self.of(tuple(value))
        if isinstance(value, Mapping):
            return self.of(tuple(value.items()))
        if isinstance(value, functools.partial):
            return self.of((value.func, value.args, value.keywords))
        if _has_no_file(type(value)):
            return self.of((type(value), getattr(value, "__dict__", None)))
        if hasattr(value, "__array__") and not isinstance(value, type | types.ModuleType):
            return _digest(value)
        return getattr(value, "__qualname__", None) if callable(value) else None

    def _function(self, function: types.FunctionType) -> Any:
        code = function.__code__
        collected = set(_collected_names(code))
        names = [i.argval for i in _instructions(code) if i.opname == "LOAD_GLOBAL"]
        used = [function.__globals__.get(name) for name in names if name not in collected]
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        used += [c.cell_contents for n, c in cells if n not in collected and "empty" not in repr(c)]
        return self.of((code, function.__defaults__, function.__kwdefaults__, *used))

    def _class(self, cls: type) -> Any:
        left_out = _IGNORED_MEMBERS.union(*(_collected_names(f.__code__) for f in _methods(cls)))
        members = [(name, member) for name, member in vars(cls).items() if name not in left_out]
        return self.of((*members, *cls.__bases__))


def _has_no_file(value: Any) -> bool:
    if isinstance(value, types.FunctionType):
        names = value.__globals__
        return names.get("__name__") == "__main__" and "__file__" not in names
    if not isinstance(value, type) or value.__module__ != "__main__":
        return False
    return any(map(_has_no_file, _methods(value))) or not hasattr(
        sys.modules["__main__"], "__file__"
    )


def _methods(cls: type) -> list[types.FunctionType]:
    members = map(_unwrapped, vars(cls).values())
    return [member for member in members if isinstance(member, types.FunctionType)]


def _unwrapped(value: Any) -> Any:
    """The function behind a property, or behind a decorator such as Haiku's or `jax.jit`."""
    if isinstance(value, property):
        return value.fget
    if isinstance(value, functools.cached_property):
        return value.func
    is_wrapper = callable(value) or isinstance(value, classmethod)
    return inspect.unwrap(value) if is_wrapper and not isinstance(value, type) else value


def _digest(value: Any) -> str | None:
    try:
        array = np.asarray(value)
    except TypeError:  # a JAX random key
        return None
    content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
    return hashlib.sha256(content).hexdigest()


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _collected_names(code: types.CodeType) -> Iterator[str]:
    for first, second in itertools.pairwise(_instructions(code)):
        is_method = second.opname in ("LOAD_METHOD", "LOAD_ATTR")
        if is_method and second.argval in _COLLECTS and isinstance(first.argval, str):
            yield first.argval
