"""All randomness comes from the key, and no key is drawn from twice."""

import collections
import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import haiku as hk
import jax
import numpy as np

from haiku_models.battery import arrays, jaxprs
from haiku_models.battery.arrays import PyTree
from haiku_models.battery.report import OUTSIDE_MODULES, Fault, Finding, Remark
from haiku_models.battery.subject import Point, Subject, on_device
from haiku_models.battery.variants import Function, Variant

_CONSUMERS = ("random_bits", "random_split", "random_gamma")
_SAME_KEY = ("random_wrap", "random_unwrap", "copy")
_MAX_HASHED_ENTRIES = 64
_OTHER_KEYS = 8
_FIXED_HINT = "Unless that is intended, draw from hk.next_rng_key()."
_KEYLESS_HINT = (
    "Draw from hk.next_rng_key(), not from NumPy or Python, and keep counters in Haiku's state."
)
_REUSE_HINT = (
    "The draws are equal or correlated. Take a new hk.next_rng_key() for each; inside a loop, that "
    "needs hk.scan in place of jax.lax.scan."
)


def rng(subject: Subject) -> Iterator[Remark]:
    """The same key gives the same result, and no key is used twice."""
    # An accelerator may add up in another order each time. A CPU's results repeat bit for bit.
    exact = {"relative": 0.0, "measured": False} if jax.devices()[0].platform == "cpu" else {}
    for variant, point in [(subject.eager_init, subject.start), (subject.eager, subject.point)]:
        again = Variant("a second run with the same key", variant.build)
        comparison = subject.comparison(variant, again, _KEYLESS_HINT, **exact)
        yield from comparison.check(point, f"{variant.label} gives two results for the same key")

    _check_uses(subject, "init", subject.init(), subject.start)
    uses = _check_uses(subject, "apply", subject.apply(), subject.point)
    fixed = [op for op, from_key in uses if not from_key]
    if fixed:
        module = fixed[0].module
        summary = f"{module or OUTSIDE_MODULES} draws from a fixed key, the same at each step"
        finding = Finding(summary, module=module, hint=_FIXED_HINT)
        if subject.case.stochastic and len(fixed) == len(uses):
            raise Fault(finding)
        yield finding
    if subject.case.stochastic is not None:
        yield from _check_other_key(subject)

    def optimized(values: list[Any]) -> PyTree:
        return hk.experimental.optimize_rng_use(lambda: subject.forward(values))()

    # optimize_rng_use hands out different keys, so a random model is compared only with itself.
    for stage, build, plain, point in [
        ("init", subject.init, None, subject.start),
        ("apply", subject.apply, None if uses else subject.compiled, subject.point),
    ]:
        label = f"{stage} with optimize_rng_use"
        _check_uses(subject, label, build(optimized), point)
        compiled = plain or Variant(f"{label} under jit", lambda b=build: jax.jit(b(optimized)))
        eager = Variant(label, lambda build=build: on_device(build(optimized)))
        yield from subject.comparison(compiled, eager).check(point)


def _check_other_key(subject: Subject) -> Iterator[str]:
    """Checks `Case.stochastic`. Several keys are tried, as a few draws may coincide by chance."""

    def with_key(key: np.ndarray, function: Function) -> Function:
        return lambda point: {"output": function(point._replace(key=key))["output"]}

    hint = "Pass is_training down to every dropout."
    for key in subject.several(_OTHER_KEYS).key:
        other = Variant(
            "apply with another key", functools.partial(with_key, key), subject.compiled
        )
        comparison = subject.comparison(subject.compiled, other, hint, backward=False)
        if not subject.case.stochastic:
            yield from comparison.check(subject.point)
        elif not comparison.agrees(subject.point):
            return
    if subject.case.stochastic:
        raise Fault(Finding("apply gives the same output with any key", hint=hint))


class _Identities(jaxprs.Flow[int]):
    """Value numbering: arrays computed in the same way from the same operands share a number."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._fresh = itertools.count()
        self.constants: set[int] = set()
        self.uses: list[tuple[int, jaxprs.Operation]] = []

    def argument(self) -> int:
        """A new number, which no other array has."""
        return self._number(("argument", next(self._fresh)), constant=False)

    def constant(self, value: Any) -> int:
        if np.size(value) > _MAX_HASHED_ENTRIES:
            return self._number(("large", id(value)), constant=True)
        return self._number(("small", np.shape(value), arrays.numbers(value).tobytes()), True)

    def result(self, op: jaxprs.Operation, operands: Sequence[int], index: int) -> int:
        if op.name in _SAME_KEY:
            return operands[0]
        if op.name in _CONSUMERS:
            self.uses.append((operands[0], op))
        if op.equation.effects:
            return self.argument()
        return self._derived((op.name, str(op.equation.params), index), operands)

    def either(self, facts: Sequence[int]) -> int:
        return facts[0] if len(set(facts)) == 1 else self._derived("either", facts)

    def element(self, fact: int, index: int) -> int:
        return self._derived(("element", index), [fact])

    def _derived(self, how: Hashable, operands: Sequence[int]) -> int:
        return self._number((how, *operands), self.constants.issuperset(operands))

    def _number(self, description: Hashable, constant: bool) -> int:
        number = self._numbers.setdefault(description, len(self._numbers))
        if constant:
            self.constants.add(number)
        return number


def _check_uses(
    subject: Subject, label: str, function: Function, point: Point
) -> list[tuple[jaxprs.Operation, bool]]:
    """Fails if a key is used twice. Returns each use, and whether its key is not a constant."""
    flow = _Identities()
    jaxpr = subject.trace(function, point, label)[0]
    flow.run(jaxpr, [flow.argument() for _ in jax.tree.leaves(point)])
    earlier: dict[int, list[jaxprs.Operation]] = collections.defaultdict(list)
    for key, op in flow.uses:
        first = next((other for other in earlier[key] if not other.excludes(op)), None)
        if first:
            if first.place == op.place:
                detail = f"every iteration of a loop draws from the same key{op.line}"
            else:
                detail = (
                    f"it draws from a key{op.line} that {first.module or OUTSIDE_MODULES} has "
                    f"drawn from{first.line}"
                )
            raise Fault(Finding(f"{label} uses a key twice", detail, op.module, _REUSE_HINT))
        earlier[key].append(op)
    return [(op, key not in flow.constants) for key, op in flow.uses]
