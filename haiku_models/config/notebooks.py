"""Hashing code that has no file, such as a notebook's, so that an edit makes another run."""

import dis
import hashlib
import inspect
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

_PLAIN = (bool, int, float, complex, str, bytes, type(None))
_SAYS_NOTHING = ("__doc__", "__module__", "__firstlineno__", "__slotnames__")


def hashes(cls: type) -> dict[str, str]:
    """Hashes those of `cls` and its bases that have no file, with the helpers that they use."""
    return {
        base.__name__: hashlib.sha256(repr(_outline(base, set())).encode()).hexdigest()
        for base in cls.__mro__
        if _has_no_file(base)
    }


def _has_no_file(value: Any) -> bool:
    if isinstance(value, types.FunctionType):
        return value.__globals__.get("__name__") == "__main__" and (
            "__file__" not in value.__globals__
        )
    if not isinstance(value, type) or value.__module__ != "__main__":
        return False
    functions = [_unwrapped(member) for member in vars(value).values()]
    is_in_a_cell = any(_has_no_file(f) for f in functions if isinstance(f, types.FunctionType))
    return is_in_a_cell or not hasattr(sys.modules["__main__"], "__file__")


def _unwrapped(value: Any) -> Any:
    """The function behind a property or a decorator, as Haiku and `jax.jit` put round one."""
    if isinstance(value, property):
        return value.fget
    is_wrapper = callable(value) or isinstance(value, classmethod)
    return inspect.unwrap(value) if is_wrapper and not isinstance(value, type) else value


def _outline(value: Any, seen: set[int]) -> Any:
    """What a value does, as plain data. Lists, arrays and objects do not count, being state."""
    value = _unwrapped(value)
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, tuple):
        return [_outline(item, seen) for item in value]
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    if isinstance(value, types.CodeType):
        constants = [_outline(constant, seen) for constant in value.co_consts]
        return value.co_code, value.co_names, constants
    if id(value) in seen or not _has_no_file(value):
        return getattr(value, "__qualname__", None) if callable(value) else None
    seen.add(id(value))
    if isinstance(value, type):
        return _class_outline(value, seen)
    used = [value.__globals__.get(name) for name in _global_names(value.__code__)]
    cells = [cell.cell_contents for cell in value.__closure__ or () if "empty" not in repr(cell)]
    defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    return [_outline(part, seen) for part in (value.__code__, *defaults, *cells, *used)]


def _class_outline(cls: type, seen: set[int]) -> Any:
    members = {name: member for name, member in vars(cls).items() if name not in _SAYS_NOTHING}
    settings = {name: repr(m) for name, m in members.items() if isinstance(m, list | dict)}
    code = {name: _outline(getattr(m, "func", m), seen) for name, m in members.items()}
    bases = [_outline(base, seen) for base in cls.__bases__]
    return re.sub(r" at 0x[0-9a-f]+", "", repr(settings)), code, bases


def _global_names(code: types.CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)
