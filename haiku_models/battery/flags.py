"""Finding the module that was given a flag, such as `is_training`, and passed on its opposite."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import haiku as hk
import jax

from haiku_models.battery.report import Finding
from haiku_models.battery.subject import Subject


class _Call(NamedTuple):
    module: str
    flags: dict[str, bool]


def blame(subject: Subject, finding: Finding) -> Finding:
    """For a module in the wrong mode: moves the finding to a caller that put it there, if any."""
    given: dict[str, _Call] = {}
    calls = _calls_down_to(subject, finding.module)
    for caller, call in zip([None, *calls], calls, strict=False):
        for name, value in call.flags.items():
            outer = given.setdefault(name, call)
            if caller and outer.flags[name] != value:
                detail = (
                    f"{finding.detail}. {outer.module} is given {name}={not value}, but "
                    f"{call.module} gets {name}={value}"
                )
                return dataclasses.replace(finding, detail=detail, module=caller.module)
    return finding


def _calls_down_to(subject: Subject, module: str | None) -> Sequence[_Call]:
    """The calls that are in progress, from the outermost, when `module` is first given a flag."""
    stack: list[_Call] = []
    found: list[_Call] = []

    def intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        name = getattr(context.module, "module_name", None)
        if name is None:  # Its constructor has not named it yet.
            return method(*args, **kwargs)
        arguments = inspect.signature(context.orig_method).bind(*args, **kwargs).arguments
        flags = {key: value for key, value in arguments.items() if isinstance(value, bool)}
        stack.append(_Call(name, flags))
        if name == module and flags and not found:
            found.extend(stack)
        result = method(*args, **kwargs)
        stack.pop()
        return result

    with hk.intercept_methods(intercept):
        jax.eval_shape(subject.apply(), subject.initial)
    return found
