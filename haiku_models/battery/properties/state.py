"""State is used or updated, and changes as the case declares."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import haiku as hk
import jax

from haiku_models.battery import jaxprs, tolerance, variants
from haiku_models.battery.report import Fault, Finding, Remark, Skip
from haiku_models.battery.subject import Subject
from haiku_models.battery.variants import Leaf

_STALE_HINT = "Write the new value back with hk.set_state, and pass is_training down to the module."


def state(subject: Subject) -> Iterator[Remark]:
    """State is used or updated."""
    point = subject.point._replace(state=subject.initial.state)
    before = variants.leaves({"state": point.state})
    if not before and subject.case.updates_state:
        raise Fault(Finding("apply updates no state, as the model has none", hint=_STALE_HINT))
    if not before:
        raise Skip("the model has no state")
    # Other inputs too: the initial state may have been computed from init's inputs.
    points = point, subject.several(2, point).pick(1)
    afters = [variants.leaves({"state": subject.compiled(at)["state"]}) for at in points]
    gaps = {}
    for leaf in _in_order(subject, before):
        each = (tolerance.gap(before[leaf], after[leaf], 0.0) for after in afters)
        gaps[leaf] = next(filter(None, each), None)
    unchanged = [leaf for leaf, gap in gaps.items() if gap is None]

    if subject.case.updates_state is False:
        for leaf, gap in gaps.items():
            if gap:
                hint = "Pass is_training down to the module, and write state only if it is set."
                finding = Finding("apply changes state", f"{leaf} {gap.text}", leaf.module, hint)
                raise Fault(_blame_caller(subject, finding))
    if subject.case.updates_state:
        for leaf in unchanged:
            detail = f"a call leaves {leaf} as it was"
            finding = Finding("apply does not update state", detail, leaf.module, _STALE_HINT)
            raise Fault(_blame_caller(subject, finding))
    # By module: in evaluation a batch norm uses its averages, but not their counter.
    using = {leaf.module for leaf in _used(subject, list(before))}
    for leaf in unchanged:
        if leaf.module not in using:
            detail = f"{leaf} reaches no output, and a call leaves it as it was"
            yield Finding("state is neither used nor updated", detail, leaf.module, _STALE_HINT)
            return


def _in_order(subject: Subject, leaves: dict[Leaf, Any]) -> list[Leaf]:
    """Sorts entries of state in the order in which their modules run."""
    orders = {site.module: site.order for site in reversed(subject.traced[2])}
    return sorted(leaves, key=lambda leaf: orders.get(leaf.module or "", 0))


class _Sources(jaxprs.Flow[frozenset[Leaf]]):
    """The entries of state that an array is computed from."""

    def constant(self, value: Any) -> frozenset[Leaf]:
        return frozenset()

    def either(self, facts: Sequence[frozenset[Leaf]]) -> frozenset[Leaf]:
        return frozenset().union(*facts)

    def result(
        self, op: jaxprs.Operation, operands: Sequence[frozenset[Leaf]], index: int
    ) -> frozenset[Leaf]:
        return self.either(operands)


def _used(subject: Subject, leaves: Sequence[Leaf]) -> frozenset[Leaf]:
    """The `leaves` of the state that reach an output."""
    jaxpr, shapes, _ = subject.traced
    sources = jax.tree.unflatten(
        jax.tree.structure(subject.initial.state), [frozenset([leaf]) for leaf in leaves]
    )
    marked = jax.tree.map(lambda _: frozenset(), subject.initial)._replace(state=sources)
    flow = _Sources()
    results = jax.tree.unflatten(
        jax.tree.structure(shapes), flow.run(jaxpr, jax.tree.leaves(marked))
    )
    return flow.either(jax.tree.leaves(results["output"]))


class _Call(NamedTuple):
    module: str
    flags: dict[str, bool]


def _blame_caller(subject: Subject, finding: Finding) -> Finding:
    """Moves a finding to the caller, if any, that passed on the opposite of a flag it was given."""
    for stack in _call_stacks(subject, finding.module):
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


def _call_stacks(subject: Subject, module: str | None) -> list[list[_Call]]:
    """For each call of `module`, the stack of module calls, outermost first."""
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
