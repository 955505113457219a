"""Variants of a model's run, as under jit or vmap, and comparisons that name the module."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from haiku_models.battery import arrays, crashes, locating, tolerance
from haiku_models.battery.arrays import PyTree
from haiku_models.battery.recording import Record, Recorder
from haiku_models.battery.report import OUTSIDE_MODULES, Fault, Finding, Skip
from haiku_models.errors import UsageError

Results = dict[str, PyTree]
"""What a variant returns, by part. The `HAIKU_PARTS` are Haiku's dicts, by module and name."""
Function = Callable[[Any], Results]

HAIKU_PARTS = ("parameter", "state", "gradient", "update")
_ONLY_UNRECORDED = (
    "It does not recur while each module is recorded, so it comes from the compiler "
    "rewriting across them. Look for a result that depends on rounding, such as a difference of "
    "near-equal numbers."
)
_ORDER = ("output", "parameter", "state", "gradient", "input gradient", "update")
_NOTABLE_SHARE = 0.01


@dataclasses.dataclass
class Variant:
    """A function from a point, which is any tree of host arrays, to results.

    Attributes:
      label: its name in a sentence, as "apply under jit".
      build: makes the function. No part of the function may have been traced before.
      base: another variant, whose function `build` then takes as its argument.
    """

    label: str
    build: Callable[..., Function]
    base: "Variant | None" = None

    def __call__(self, point: Any) -> Results:
        """Runs the function. An exception becomes a `Fault`."""
        try:
            return arrays.to_host(self._function(point))
        except (Fault, Skip, UsageError):
            raise
        except Exception as error:
            raise Fault(crashes.explain(f"{self.label} raised an error", error)) from error

    def named(self, label: str) -> "Variant":
        """The same variant, with what it has compiled, under another label."""
        return Variant(label, lambda function: function, self)

    def records(self, points: Sequence[Any]) -> list[tuple[Results, Record]]:
        """Traces anew, and records every site at each point. Returns [] if recording fails."""
        for backward in (True, False):
            recorder = Recorder(backward)
            try:
                function = self._fresh()
                return [
                    (_run_recorded(function, point, recorder), recorder.take()) for point in points
                ]
            except Exception:  # The fault is already known; only its location is lost.
                continue
        return []

    @functools.cached_property
    def _function(self) -> Function:
        return self.build(self.base._function) if self.base else self.build()

    def _fresh(self) -> Function:
        return self.build(self.base._fresh()) if self.base else self.build()


def _run_recorded(function: Function, point: Any, recorder: Recorder) -> Results:
    with recorder.watching():
        return arrays.to_host(function(point))


@dataclasses.dataclass(frozen=True)
class Leaf:
    """Where an array is in a variant's results."""

    part: str
    path: tuple[Any, ...]

    @property
    def module(self) -> str | None:
        """The module that owns the array."""
        owner = self.path[0].key if self.part in HAIKU_PARTS and len(self.path) > 1 else "~"
        return None if owner == "~" else owner

    def __str__(self) -> str:
        if self.part in HAIKU_PARTS:
            name = jax.tree_util.keystr(self.path, simple=True, separator="/").removeprefix("~/")
            return f"{self.part}{' of' if self.part in ('gradient', 'update') else ''} {name}"
        if self.part == "input gradient":
            return f"gradient of {self.path[0].key}"
        return self.part + jax.tree_util.keystr(self.path)


def leaves(results: Results) -> dict[Leaf, Any]:
    """Flattens results: values first, then gradients and what follows from them."""
    parts = [*(part for part in _ORDER if part in results), *sorted(results.keys() - _ORDER)]
    return {
        Leaf(part, path): leaf
        for part in parts
        for path, leaf in jax.tree.leaves_with_path(results[part])
    }


def changed_specs(first: Results, second: Results) -> Iterator[tuple[Leaf, str, str]]:
    """Yields each array whose dtype or shape differs between two results, with both specs."""
    specs = [{leaf: arrays.describe(x) for leaf, x in leaves(r).items()} for r in (first, second)]
    for leaf in specs[0] | specs[1]:
        before, after = (spec.get(leaf, "absent") for spec in specs)
        if before != after:
            yield leaf, before, after


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Two variants that should agree in every part that `other` returns.

    Attributes:
      reference: the variant whose sensitivity to rounding is measured.
      other: the variant under test.
      relative: the rounding to expect, from `tolerance.resolution`.
      hint: the usual cause of a difference.
      measured: whether to allow for the model's sensitivity.
      judge: compares arrays inside the model.
      backward: whether the judge can compare gradients inside the model.
      names_result: whether a finding also names the first result that differs.
      join: if `other` divides the work into shards, joins its record to match the reference's.
    """

    reference: Variant
    other: Variant
    relative: float
    hint: str = ""
    measured: bool = True
    judge: locating.Judge = tolerance.gap
    backward: bool = True
    names_result: bool = False
    join: Callable[[Record, Record], Record] | None = None

    def check(self, point: Any, summary: str = "") -> Iterator[str]:
        """Raises a `Fault` if they disagree at `point`. Warns if rounding could hide a fault."""
        expected = self.reference(point)
        found = self.other(point)
        gaps = self._gaps(expected, found, [])
        if not gaps:
            return
        points = list(tolerance.nudges(point, self.relative)) if self.measured else []
        unexplained = self._gaps(expected, found, [self.reference(p) for p in points])
        if unexplained:
            summary = summary or f"{self.other.label} differs from {self.reference.label}"
            raise Fault(self._locate(summary, unexplained, point, points))
        leaf, gap = next(iter(gaps.items()))
        if leaf.part == "output" and _NOTABLE_SHARE < gap.share < float("inf"):
            yield (
                f"the model amplifies rounding so much that {leaf} differs by over "
                f"{_NOTABLE_SHARE:.0%}, so a small fault would go unseen"
            )

    def agrees(self, point: Any) -> bool:
        """Whether they agree at `point`, with no allowance for the model's sensitivity."""
        return not self._gaps(self.reference(point), self.other(point), [])

    def _gaps(
        self, expected: Results, found: Results, nudged: Sequence[Results]
    ) -> dict[Leaf, tolerance.Gap]:
        want = leaves({part: expected[part] for part in found})
        got = leaves(found)
        moved = [leaves(results) for results in nudged]
        gaps = {leaf: tolerance.Gap("is missing") for leaf in want if leaf not in got}
        for leaf, array in got.items():
            others = [tree[leaf] for tree in moved if leaf in tree]
            if leaf not in want:
                gaps[leaf] = tolerance.Gap("is not in the reference")
            elif gap := tolerance.gap(want[leaf], array, self.relative, others):
                gaps[leaf] = gap
        return gaps

    def _locate(
        self, summary: str, gaps: dict[Leaf, tolerance.Gap], point: Any, points: list[Any]
    ) -> Finding:
        leaf, gap = next(iter(gaps.items()))
        visible = Finding(summary, f"{leaf} {gap.text}", leaf.module, self.hint)
        references = self.reference.records([point, *points])
        others = self.other.records([point])
        if not (references and others):
            return visible
        (expected, before) = references[0]
        (found, after) = others[0]
        if self.join:
            after = self.join(after, before)
        elif "state" not in found:
            after = {event: x for event, x in after.items() if event.site.role != "new state"}
        values_agree = "output" in found and "gradient" in leaf.part
        if self.join and values_agree:  # Forward values then differ only in the shards' padding.
            after = {event: array for event, array in after.items() if event.backward}
        if not self.backward:
            after = {event: array for event, array in after.items() if not event.backward}
        nudged = [record for _, record in references[1:]]
        if not self._gaps(expected, found, [results for results, _ in references[1:]]):
            return dataclasses.replace(visible, hint=_ONLY_UNRECORDED)
        place = locating.first_difference(before, after, nudged, self.relative, self.judge)
        if place:
            text = place.text
            if self.names_result:
                leaf = _first_computed(list(gaps), before)
                text += f". First in the results, {leaf} {gaps[leaf].text}"
            return Finding(summary, text, place.module, self.hint)
        return _outside(visible, leaf)


def _first_computed(differing: Sequence[Leaf], record: Record) -> Leaf:
    """The first gradient to be computed is that of the last module to run."""
    orders = {event.site.module: event.site.order for event in record}
    gradients = [leaf for leaf in differing if leaf.part == "gradient"]
    return max(gradients, key=lambda leaf: orders.get(leaf.module or "", 0), default=differing[0])


def first_not_finite(results: Results, parts: Sequence[str]) -> tuple[Leaf, str] | None:
    """The first NaN or infinity in `parts`. An output may hold -inf, as masked logits do."""
    found = leaves({part: results[part] for part in parts if part in results})
    texts = ((leaf, locating.not_finite(x, leaf.part == "output")) for leaf, x in found.items())
    return next(((leaf, text) for leaf, text in texts if text), None)


def require_finite(variant: Variant, point: Any, parts: Sequence[str], hint: str = "") -> None:
    """Raises a `Fault` that names the first module in which `parts` stop being finite."""
    bad = first_not_finite(variant(point), parts)
    if bad is None:
        return
    leaf, text = bad
    backward = "gradient" in leaf.part
    summary = f"{variant.label} gives {'gradients' if backward else 'values'} that are not finite"
    visible = Finding(summary, f"{leaf} {text}", leaf.module, hint)
    for results, record in variant.records([point]):
        if first_not_finite(results, parts) is None:
            raise Fault(dataclasses.replace(visible, hint=_ONLY_UNRECORDED))
        events = {event: array for event, array in record.items() if event.backward == backward}
        place = locating.first_not_finite(events)
        if place:
            raise Fault(Finding(summary, place.text, place.module, hint))
        visible = _outside(visible, leaf)
    raise Fault(visible)


def _outside(visible: Finding, leaf: Leaf) -> Finding:
    """The finding for a fault that shows in the results, but at no site."""
    if leaf.module is not None:
        return visible
    return dataclasses.replace(visible, detail=f"{visible.detail} (from {OUTSIDE_MODULES})")
