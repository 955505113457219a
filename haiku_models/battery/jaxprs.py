"""Reading a traced model: its operations with their modules, and what flows between them."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

from jax.extend import core

from haiku_models.battery import crashes, sites

T = TypeVar("T")
_ids = itertools.count()


@dataclasses.dataclass(frozen=True)
class Step:
    """An operation.

    Attributes:
      equation: JAX's record of it.
      module: the innermost module around it, if it was traced under `sites.visiting`.
      outer: the operation that contains it, if any does.
      branches: for each conditional around it, an id and which branch this is.
    """

    equation: Any
    module: str | None = None
    outer: "Step | None" = None
    branches: tuple[tuple[int, int], ...] = ()

    @property
    def name(self) -> str:
        """The primitive's name."""
        return self.equation.primitive.name

    @property
    def place(self) -> tuple[int, ...]:
        """Tells it from the same equation elsewhere: JAX shares the jaxpr of a jitted function."""
        return (*self.outer.place, id(self.equation)) if self.outer else ()

    @property
    def is_control_flow(self) -> bool:
        """Whether it is a loop or a conditional."""
        return self.name in ("scan", "while", "cond")

    @property
    def line(self) -> str:
        """Where the model's code asks for it, as " (FILE, line N)"; empty if that is not known."""
        # From the outside: a jitted function of JAX's remembers only its first caller.
        frames = getattr(self.equation.source_info.traceback, "frames", ())
        own = crashes.users_line((frame.file_name, frame.line_num) for frame in frames)
        shared = self.outer is not None and self.outer.equation and self.outer.name == "jit"
        return (
            self.outer.line if self.outer and (shared or not own) and self.outer.equation else own
        )

    def inside(self, equation: Any) -> "Step":
        """The step of an equation that this one contains."""
        module = sites.module_of(equation.source_info.name_stack) or self.module
        return Step(equation, module, self, self.branches)

    def excludes(self, other: "Step") -> bool:
        """Whether the two are in different branches of one conditional."""
        theirs = dict(other.branches)
        return any(theirs.get(which, branch) != branch for which, branch in self.branches)


TOP = Step(None)


def steps(jaxpr: Any, outer: Step = TOP) -> Iterator[Step]:
    """Yields every operation once, and after each those that it contains."""
    for equation in body_of(jaxpr).eqns:
        step = outer.inside(equation)
        yield step
        for inner in core.jaxprs_in_params(equation.params):
            yield from steps(inner, step)


def dtypes(jaxpr: Any) -> set[Any]:
    """The dtypes of everything that is computed."""
    variables = (v for step in steps(jaxpr) for v in step.equation.outvars)
    return {v.aval.dtype for v in variables if hasattr(v.aval, "dtype")}


class Flow(Generic[T]):
    """Carries a fact of type T about each array through a jaxpr, as if running it.

    A loop is followed for two iterations, which shows all that one passes on to the next.
    """

    def constant(self, value: Any) -> T:
        """The fact about a constant."""
        raise NotImplementedError

    def result(self, step: Step, operands: Sequence[T], index: int) -> T:
        """The fact about an operation's result number `index`."""
        raise NotImplementedError

    def either(self, facts: Sequence[T]) -> T:
        """The fact about an array that is one of several."""
        raise NotImplementedError

    def element(self, fact: T, index: int) -> T:
        """The fact about the slice of an array that a scan gives to iteration `index`."""
        return fact

    def run(self, jaxpr: Any, arguments: Sequence[T], outer: Step = TOP) -> list[T]:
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

    def _apply(self, step: Step, operands: list[T]) -> list[T]:
        params, count = step.equation.params, len(step.equation.outvars)
        if step.name == "scan":
            return self._scan(step, operands)
        if step.name == "while":
            carry = operands[-count:]
            constants = operands[params["cond_nconsts"] : -count]
            for _ in range(2):
                carry = self.run(params["body_jaxpr"], constants + carry, step)
            return carry
        if step.name == "cond":
            which = next(_ids)
            results = [
                self.run(branch, operands[1:], _in_branch(step, which, index))
                for index, branch in enumerate(params["branches"])
            ]
            return [self.either(facts) for facts in zip(*results, strict=True)]
        called = params.get("jaxpr") or params.get("call_jaxpr")
        if called is not None and len(body_of(called).invars) == len(operands):
            return self.run(called, operands, step)
        return [self.result(step, operands, index) for index in range(count)]

    def _scan(self, step: Step, operands: list[T]) -> list[T]:
        params = step.equation.params
        if "ft_in" in params:  # As JAX 0.12 has it.
            start, size, _ = (len(list(group)) for group in params["ft_in"].unpack())
        else:
            start, size = params["num_consts"], params["num_carry"]
        constants, carry = operands[:start], operands[start : start + size]
        stacked = []
        for index in range(2 if params["length"] > 1 else 1):
            elements = [self.element(fact, index) for fact in operands[start + size :]]
            results = self.run(params["jaxpr"], constants + carry + elements, step)
            carry = results[:size]
            stacked.append(results[size:])
        return carry + [self.either(facts) for facts in zip(*stacked, strict=True)]


def _in_branch(step: Step, which: int, index: int) -> Step:
    return dataclasses.replace(step, branches=(*step.branches, (which, index)))


def body_of(jaxpr: Any) -> Any:
    """The jaxpr inside a closed jaxpr, or an open jaxpr as it is."""
    return getattr(jaxpr, "jaxpr", jaxpr)
