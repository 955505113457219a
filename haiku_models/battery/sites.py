"""Sites, where arrays enter and leave Haiku modules, and a way to intercept the array at each."""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any, Literal

import haiku as hk
import jax

from haiku_models.battery import arrays
from haiku_models.battery.arrays import PyTree
from haiku_models.battery.report import OUTSIDE_MODULES

Role = Literal["input", "output", "parameter", "created", "state", "new state"]
_MARKER = re.compile(r"<([^<>]+)>")
_NOT_COMPUTING = ("__init__", "__post_init__", "params_dict", "state_dict")


@dataclasses.dataclass(frozen=True)
class Site:
    """One array of one call. Two variants of a model's run have equal sites.

    Attributes:
      role: what the array is to the module.
      module: the module's Haiku name.
      name: the parameter's or state's name, or the array's path in the arguments or results.
      call: the method, and how many calls of that method were traced earlier.
      caller: the module that made the call, if any.
      order: its position among all sites, in Python's order of execution.
      spec: the array's dtype and shape.
    """

    role: Role
    module: str
    name: str
    call: tuple[str, int] = ("", 0)
    caller: str | None = None
    order: int = dataclasses.field(default=0, compare=False)
    spec: str = dataclasses.field(default="", compare=False)

    def blame(self, backward: bool = False) -> tuple[str | None, str]:
        """Returns the module at fault if this is the first wrong array, and the array's name.

        A wrong input is the caller's fault, as is a wrong gradient of an output.
        """
        blames_caller = self.role == ("output" if backward else "input")
        method = self.call[0]
        if self.role not in ("input", "output"):
            array = f"its {'initial' if self.role == 'created' else self.role} {self.name!r}"
        elif blames_caller:
            array = f"{self.role}{self.name} of {self.module}"
        else:
            array = f"its {self.role}{self.name}"
            array += "" if method == "__call__" else f" of {method}()"
        if blames_caller and self.caller is None:
            array += f" (from {OUTSIDE_MODULES})"
        array = f"the gradient of {array}" if backward else array
        return (self.caller if blames_caller else self.module), array


Visitor = Callable[[Site, Any], Any]


def module_of(name_stack: object) -> str | None:
    """The innermost module in the name stack of something that was traced under `visiting`."""
    names = _MARKER.findall(str(name_stack))
    return names[-1] if names else None


@contextlib.contextmanager
def visiting(visit: Visitor = lambda site, array: array) -> Iterator[None]:
    """Replaces the array at every site by what `visit` returns, in any transform run inside."""
    with hk.intercept_methods(_Interceptor(visit)):
        yield


class _Interceptor:
    def __init__(self, visit: Visitor) -> None:
        self._visit = visit
        self._counts: collections.Counter[tuple[str, str]] = collections.Counter()
        self._stack: list[tuple[str, tuple[str, int]]] = []
        self._sites = 0

    def __call__(
        self, method: Callable[..., Any], args: Any, kwargs: Any, context: hk.MethodContext
    ) -> Any:
        module = getattr(context.module, "module_name", None)
        if module is None or context.method_name in _NOT_COMPUTING:
            return method(*args, **kwargs)
        call = context.method_name, self._counts[module, context.method_name]
        self._counts[module, context.method_name] += 1
        caller = self._stack[-1][0] if self._stack else None
        with contextlib.ExitStack() as inside:
            if not self._stack:  # Haiku allows these hooks only inside a transform.
                inside.enter_context(hk.custom_creator(self._create, state=True))
                inside.enter_context(hk.custom_getter(self._getter("parameter")))
                getter = hk.custom_getter(self._getter("state"), params=False, state=True)
                inside.enter_context(getter)
                inside.enter_context(hk.custom_setter(self._getter("new state")))
            self._stack.append((module, call))
            inside.callback(self._stack.pop)
            inside.enter_context(jax.named_scope(f"<{module}>"))
            site = Site("input", module, "", call, caller)
            labels = [""] if len(args) == 1 else [f"[{index}]" for index in range(len(args))]
            args = [self._tree(site, label, arg) for label, arg in zip(labels, args, strict=True)]
            kwargs = {key: self._tree(site, f" {key!r}", arg) for key, arg in kwargs.items()}
            result = method(*args, **kwargs)
        return self._tree(dataclasses.replace(site, role="output"), "", result)

    def _tree(self, site: Site, label: str, tree: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten_with_path(tree)
        new = []
        for path, leaf in leaves:
            if arrays.is_array(leaf):
                self._sites += 1
                name = label + jax.tree_util.keystr(path)
                spec = arrays.describe(leaf)
                here = dataclasses.replace(site, name=name, order=self._sites, spec=spec)
                leaf = self._visit(here, leaf)
            new.append(leaf)
        if all(after is before for after, (_, before) in zip(new, leaves, strict=True)):
            return tree  # The same list or dict, as the callee may have to fill it.
        return jax.tree.unflatten(structure, new)

    def _variable(self, role: Role, context: Any, value: Any) -> Any:
        site = Site(role, context.module_name, "", self._stack[-1][1], self._stack[-1][0])
        return self._tree(site, context.name, value)

    def _getter(self, role: Role) -> Callable[..., Any]:
        return lambda proceed, value, context: self._variable(role, context, proceed(value))

    def _create(self, proceed: Any, shape: Any, dtype: Any, init: Any, context: Any) -> Any:
        return self._variable("created", context, proceed(shape, dtype, init))
