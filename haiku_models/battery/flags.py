"""Finding the module that was given a flag, such as `is_training`, and passed on its opposite."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable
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
    for stack in _stacks(subject, finding.module):
        given: dict[str, _Call] = {}
        for caller, call in itertools.pairwise(stack):
            given |= dict.fromkeys(caller.flags, caller)
            for name, value in call.flags.items():
                if name in given and given[name].flags[name] != value:
                    detail = (
                        f"{finding.detail}. {given[name].module} is given {name}={not value}, but "
                        f"{call.module} gets {name}={value}"
                    )
                    return dataclasses.replace(finding, detail=detail, module=caller.module)
    return finding


def _stacks(subject: Subject, module: str | None) -> list[list[_Call]]:
    """For each call of `module`, the calls that are in progress, from the outermost to that one."""
    stack: list[_Call] = []
    found = []

    def intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        name = getattr(context.module, "module_name", None)
        if name is None:  # Its constructor has not named it yet.
            return method(*args, **kwargs)
        arguments = inspect.signature(context.orig_method).bind(*args, **kwargs).arguments
        flags = {key: value for key, value in arguments.items() if isinstance(value, bool)}
        stack.append(_Call(name, flags))
        if name == module:
            found.append(list(stack))
        result = method(*args, **kwargs)
        stack.pop()
        return result

    with hk.intercept_methods(intercept):
        jax.eval_shape(subject.apply(), subject.initial)
    return found
