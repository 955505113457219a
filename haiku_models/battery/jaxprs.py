"""Walks a traced model: its operations, their modules, and the data flow between them."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

from jax.extend import core

from haiku_models.battery import crashes, sites

T = TypeVar("T")
_ids = itertools.count()


@dataclasses.dataclass(frozen=True)
class Operation:
    """An equation of a jaxpr, with its context.

    Attributes:
      equation: JAX's equation.
      module: the innermost enclosing module, if traced under `sites.visiting`.
      outer: the enclosing operation, if any.
      branches: an id and a branch index for each enclosing conditional.
    """

    equation: Any
    module: str | None = None
    outer: "Operation | None" = None
    branches: tuple[tuple[int, int], ...] = ()

    @property
    def name(self) -> str:
        """The primitive's name."""
        return self.equation.primitive.name

    @property
    def place(self) -> tuple[int, ...]:
        """A unique id. The equation is not unique: calls of a jitted function share a jaxpr."""
        return (*self.outer.place, id(self.equation)) if self.outer else ()

    @property
    def is_control_flow(self) -> bool:
        """Whether this is a loop or a conditional."""
        return self.name in ("scan", "while", "cond")

    @property
    def line(self) -> str:
        """The line of the model's code that made it, as " (FILE, line N)"; empty if unknown."""
        # Inside a jitted function, the frames are its first caller's, so use the outer line.
        frames = getattr(self.equation.source_info.traceback, "frames", ())
        line = crashes.user_line((frame.file_name, frame.line_num) for frame in frames)
        shared = self.outer is not None and self.outer.equation and self.outer.name == "jit"
        if self.outer and self.outer.equation and (shared or not line):
            return self.outer.line
        return line

    def inside(self, equation: Any) -> "Operation":
        """Wraps an equation that this operation contains."""
        module = sites.module_of(equation.source_info.name_stack) or self.module
        return Operation(equation, module, self, self.branches)

    def excludes(self, other: "Operation") -> bool:
        """Whether the two operations are in different branches of one conditional."""
        other_branches = dict(other.branches)
        return any(
            other_branches.get(conditional, branch) != branch
            for conditional, branch in self.branches
        )


TOP = Operation(None)


def operations(jaxpr: Any, outer: Operation = TOP) -> Iterator[Operation]:
    """Yields every operation once, each followed by the operations that it contains."""
    for equation in body_of(jaxpr).eqns:
        op = outer.inside(equation)
        yield op
        for inner in core.jaxprs_in_params(equation.params):
            yield from operations(inner, op)


def dtypes(jaxpr: Any) -> set[Any]:
    """The dtypes of everything that is computed."""
    variables = (v for op in operations(jaxpr) for v in op.equation.outvars)
    return {v.aval.dtype for v in variables if hasattr(v.aval, "dtype")}


class Flow(Generic[T]):
    """An abstract interpreter: carries a fact of type T about each array through a jaxpr.

    A loop is followed for two iterations, which shows what each passes on to the next.
    """

    def constant(self, value: Any) -> T:
        """The fact about a constant."""
        raise NotImplementedError

    def result(self, op: Operation, operands: Sequence[T], index: int) -> T:
        """The fact about an operation's result number `index`."""
        raise NotImplementedError

    def either(self, facts: Sequence[T]) -> T:
        """The fact about an array that may be any of several arrays."""
        raise NotImplementedError

    def element(self, fact: T, index: int) -> T:
        """The fact about the slice of an array that a scan gives to iteration `index`."""
        return fact

    def run(self, jaxpr: Any, arguments: Sequence[T], outer: Operation = TOP) -> list[T]:
        """Returns the facts about the results."""
        body = body_of(jaxpr)
        known = dict(zip(body.invars, arguments, strict=True))
        known |= zip(body.constvars, map(self.constant, getattr(jaxpr, "consts", ())), strict=False)

        def read(variable: Any) -> T:
            is_literal = isinstance(variable, core.Literal)
            return self.constant(variable.val) if is_literal else known[variable]

        for equation in body.eqns:
            facts = self._apply(outer.inside(equation), [read(v) for v in equation.invars])
            known |= zip(equation.outvars, facts, strict=True)
        return [read(variable) for variable in body.outvars]

    def _apply(self, op: Operation, operands: list[T]) -> list[T]:
        params, count = op.equation.params, len(op.equation.outvars)
        if op.name == "scan":
            return self._scan(op, operands)
        if op.name == "while":
            carry = operands[-count:]
            constants = operands[params["cond_nconsts"] : -count]
            for _ in range(2):
                carry = self.run(params["body_jaxpr"], constants + carry, op)
            return carry
        if op.name == "cond":
            conditional = next(_ids)
            results = [
                self.run(branch, operands[1:], _in_branch(op, conditional, index))
                for index, branch in enumerate(params["branches"])
            ]
            return [self.either(facts) for facts in zip(*results, strict=True)]
        called = params.get("jaxpr") or params.get("call_jaxpr")
        if called is not None and len(body_of(called).invars) == len(operands):
            return self.run(called, operands, op)
        return [self.result(op, operands, index) for index in range(count)]

    def _scan(self, op: Operation, operands: list[T]) -> list[T]:
        params = op.equation.params
        if "ft_in" in params:  # JAX 0.12
            start, size, _ = (len(list(group)) for group in params["ft_in"].unpack())
        else:
            start, size = params["num_consts"], params["num_carry"]
        constants, carry = operands[:start], operands[start : start + size]
        stacked = []
        for index in range(2 if params["length"] > 1 else 1):
            elements = [self.element(fact, index) for fact in operands[start + size :]]
            results = self.run(params["jaxpr"], constants + carry + elements, op)
            carry = results[:size]
            stacked.append(results[size:])
        return carry + [self.either(facts) for facts in zip(*stacked, strict=True)]


def _in_branch(op: Operation, conditional: int, index: int) -> Operation:
    return dataclasses.replace(op, branches=(*op.branches, (conditional, index)))


def body_of(jaxpr: Any) -> Any:
    """The jaxpr inside a closed jaxpr, or an open jaxpr as it is."""
    return getattr(jaxpr, "jaxpr", jaxpr)
