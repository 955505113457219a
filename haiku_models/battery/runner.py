"""Runs properties on a case: at once, one by one, or as pytest tests."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import haiku as hk
import jax
import jax.extend

from haiku_models.battery import crashes, modes, tolerance
from haiku_models.battery.properties import (
    devices,
    dtypes,
    gradients,
    introspection,
    invariance,
    isolation,
    precision,
    rng,
    state,
    tracing,
    transforms,
)
from haiku_models.battery.report import Fault, Finding, Remark, Report, Result, Skip, outcome
from haiku_models.battery.subject import Subject
from haiku_models.errors import UsageError, check_choice, suggestion
from haiku_models.nets.case import Case

MAX_NUMBERS = 100_000_000
# A case compiles hundreds of programs. Each maps memory, and Linux allows a process 65,530 maps.
_MAX_PROGRAMS = 4000

_CHECKS: dict[str, Callable[[Subject], Iterable[Remark] | None]] = {
    function.__name__: function
    for function in (
        transforms.jit,
        transforms.vmap,
        transforms.remat,
        transforms.scan,
        invariance.numpy_inputs,
        devices.pmap,
        gradients.gradients,
        precision.precision,
        dtypes.dtypes,
        rng.rng,
        state.state,
        tracing.tracer_leaks,
        tracing.rank_promotion,
        introspection.introspection,
        isolation.batch_independence,
        invariance.padding,
        isolation.causality,
        invariance.permutation,
    )
}
PROPERTIES = tuple(_CHECKS)
"""The names of the properties, in the order in which they run."""


def check(
    forward: Callable[..., Any] | Case,
    inputs: Sequence[Any] | None = None,
    *,
    only: Iterable[str] | None = None,
    **declarations: Any,
) -> Report:
    """Checks a model's properties. An exception in the model fails a property, and is not raised.

    Args:
      forward: an untransformed Haiku function, or a whole `Case`.
      inputs: a tuple of the function's arguments.
      only: the properties to check; by default, all.
      **declarations: any further fields of `Case`, such as `strict=True`.
    """
    for key in declarations:
        if key not in (fields := [field.name for field in dataclasses.fields(Case)]):
            raise UsageError(
                f"check: Case has no field {key!r}. {suggestion(key, fields[2:])} Give the model's "
                "own keywords with functools.partial."
            )
    if not isinstance(forward, Case):
        return Battery(Case(forward, inputs, **declarations)).report(only)  # type: ignore[arg-type]
    changes = declarations if inputs is None else {"inputs": inputs, **declarations}
    return Battery(dataclasses.replace(forward, **changes)).report(only)


class Battery:
    """The properties of one case. They share their compiled programs.

    Args:
      case: what to check.
      name: the case's name in a report; by default, the function's name.
    """

    def __init__(self, case: Case, name: str | None = None) -> None:
        for key in case.skip:
            check_choice("skip", key, PROPERTIES)
        if isinstance(case.strict, bool):
            self._strict = set(PROPERTIES if case.strict else ())
        else:
            self._strict = set(case.strict)
        for key in self._strict:
            check_choice("strict", key, PROPERTIES)
        self.name = name or getattr(case.forward, "__name__", type(case.forward).__name__)
        self.subject = Subject(case)
        if len(jax.extend.backend.get_backend().live_executables()) > _MAX_PROGRAMS:
            jax.clear_caches()
        with modes.checking():
            _refuse_if_huge(self.subject)

    def result(self, name: str) -> Result:
        """Checks one property."""
        check_choice("property", name, PROPERTIES)
        claim = (_CHECKS[name].__doc__ or name).removesuffix(".")
        claim = claim if claim.startswith("NumPy") else claim[0].lower() + claim[1:]
        with modes.checking():
            result = outcome(name, claim, lambda: self._remarks(name))
        return result.strict() if name in self._strict else result

    def report(
        self, only: Iterable[str] | None = None, announce: Callable[[str], None] = lambda name: None
    ) -> Report:
        """Checks several properties, and calls `announce` with each name before its check."""
        wanted = chosen(only)
        results = []
        for name in wanted:
            announce(name)
            results.append(self.result(name))
        return Report(f"Properties of {self.name}", tuple(results), self._footnote())

    def _remarks(self, name: str) -> Iterator[Remark]:
        if reason := self.subject.case.skip.get(name):
            raise Skip(reason)
        try:
            yield from _CHECKS[name](self.subject) or ()
        except (Skip, UsageError):
            raise
        except Fault as fault:
            raise Fault(self._with_cause(fault.finding)) from fault
        except Exception as error:
            finding = crashes.explain("the check raised an error", error)
            raise Fault(self._with_cause(finding)) from error

    def _with_cause(self, finding: Finding) -> Finding:
        """Replaces JAX's obscure error about a leaked tracer by the call that leaked it."""
        if not any(word in finding.detail for word in ("Tracer", "traced", "Leaked trace")):
            return finding
        try:
            with hk.config.context(check_jax_usage=True):
                made = jax.eval_shape(self.subject.init(), self.subject.start)
                point = self.subject.start._replace(params=made["parameter"], state=made["state"])
                jax.eval_shape(self.subject.apply(), point)
        except crashes.JaxUsageError as error:
            return crashes.explain_misuse(finding.summary, error)
        except Exception:  # The same error again.
            return finding
        return finding

    def _footnote(self) -> str:
        with modes.checking(), contextlib.suppress(Fault):
            text = tolerance.explanation(self.subject.resolution)
            if self.subject.rows_were_copies:
                text += (
                    " The inputs' rows were copies of each other, which hides faults, so their "
                    "floats were scaled at random."
                )
            return text
        return ""


def chosen(only: Iterable[str] | None) -> list[str]:
    """Returns the named properties in their order, or all of them."""
    names = PROPERTIES if only is None else [only] if isinstance(only, str) else list(only)
    if not names:
        raise UsageError(f"only: expected some of {', '.join(PROPERTIES)}; got none.")
    for name in names:
        check_choice("only", name, PROPERTIES)
    return [name for name in PROPERTIES if name in names]


def _refuse_if_huge(subject: Subject) -> None:
    try:
        shapes = jax.eval_shape(subject.init(), subject.start)
    except Exception:  # The properties will say why.
        return
    count = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves((shapes, subject.start.arrays)))
    if count > MAX_NUMBERS:
        raise UsageError(
            f"The case has {count:,} numbers in its parameters, state and inputs, and the battery "
            f"takes up to {MAX_NUMBERS:,}, as it keeps many copies. Check a narrower model."
        )


def as_tests(
    cases: Case | Mapping[str, Case], *, only: Iterable[str] | None = None
) -> Callable[..., None]:
    """Returns a test function with a test for each property of each case.

    Assign it to a name that starts with `test_`. A property that cannot apply is a skipped test.
    """
    import pytest

    named = {"": cases} if isinstance(cases, Case) else dict(cases)
    pairs = [(name, wanted) for name in named for wanted in chosen(only)]

    @functools.lru_cache(maxsize=1)  # A case's tests are consecutive, and share compiled programs.
    def battery(name: str) -> Battery:
        return Battery(named[name], name)

    ids = ["-".join(filter(None, pair)) for pair in pairs]

    @pytest.mark.parametrize(("case_name", "property_name"), pairs, ids=ids)
    def test(case_name: str, property_name: str) -> None:
        result = battery(case_name).result(property_name)
        if result.status == "skipped":
            pytest.skip(result.summary)
        if result.status == "failed":
            pytest.fail(str(result), pytrace=False)

    return test
