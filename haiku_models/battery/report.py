"""The battery's results, and their text."""

import dataclasses
import textwrap
from collections.abc import Callable, Iterable
from typing import Literal

from haiku_models.errors import HaikuModelsError

Status = Literal["passed", "failed", "skipped"]
OUTSIDE_MODULES = "the function's own code, outside any module"
_WIDTH = 100


@dataclasses.dataclass(frozen=True)
class Finding:
    """A fault, which is a wrong number or a crash; or a note, on something that may be meant.

    Attributes:
      summary: what went wrong, and in which variant, such as under jit.
      detail: the array and the size of the gap, or the error.
      module: the Haiku name of the module at fault, if any.
      hint: what to do, if the cause is known.
    """

    summary: str
    detail: str = ""
    module: str | None = None
    hint: str = ""

    def lines(self) -> list[str]:
        """The finding as labelled lines."""
        parts = {"": self.summary, "module: ": self.module, "what: ": self.detail}
        return [label + text for label, text in (parts | {"hint: ": self.hint}).items() if text]


Remark = Finding | str
"""What a check yields: a note on the model, or information, such as what it could not try."""


class Fault(HaikuModelsError):  # noqa: N818 - the model's fault, not the battery's error
    """Ends a property as failed."""

    def __init__(self, finding: Finding) -> None:
        super().__init__("\n".join(finding.lines()))
        self.finding = finding


class Skip(HaikuModelsError):  # noqa: N818 - not an error
    """Ends a property that cannot apply. Its message is the reason."""


@dataclasses.dataclass(frozen=True)
class Result:
    """The outcome of one property.

    Attributes:
      name: the property's name.
      status: "failed" for a fault. A property with only notes has "passed".
      summary: what held, what failed, or why it was skipped.
      finding: the fault; or if there is none, the first note.
      notes: the summaries of the notes, and all else that a user should know.
      noted: the notes in full.
    """

    name: str
    status: Status
    summary: str
    finding: Finding | None = None
    notes: tuple[str, ...] = ()
    noted: tuple[Finding, ...] = ()

    @property
    def verdict(self) -> str:
        """The status, or "note" for a pass with a note."""
        return "note" if self.status == "passed" and self.noted else self.status

    def lines(self) -> list[str]:
        """The text beside the name and the verdict."""
        lines = self.finding.lines() if self.finding else [self.summary]
        for note in self.noted:
            if note != self.finding:
                first, *rest = note.lines()
                lines += [f"note: {first}", *rest]
        summaries = {note.summary for note in self.noted}
        return lines + [f"info: {text}" for text in self.notes if text not in summaries]

    def strict(self) -> "Result":
        """The same result, failed if it has a note."""
        if self.status == "failed" or not self.noted:
            return self
        first = self.noted[0]
        return dataclasses.replace(self, status="failed", summary=first.summary, finding=first)

    def __str__(self) -> str:
        return _row(self, len(self.name), self.lines())


def outcome(name: str, claim: str, check: Callable[[], Iterable[Remark] | None]) -> Result:
    """Runs a check that yields remarks, or raises `Fault` or `Skip`. `claim` sums up a pass."""
    remarks: dict[Remark, None] = {}
    result = Result(name, "passed", claim)
    try:
        for remark in check() or ():
            remarks[remark] = None
    except Skip as skip:
        result = Result(name, "skipped", str(skip))
    except Fault as fault:
        result = Result(name, "failed", fault.finding.summary, fault.finding)
    noted = tuple(remark for remark in remarks if isinstance(remark, Finding))
    notes = tuple(remark if isinstance(remark, str) else remark.summary for remark in remarks)
    if result.status == "passed" and noted:
        result = Result(name, "passed", noted[0].summary, noted[0])
    return dataclasses.replace(result, notes=notes, noted=noted)


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The results of a check. `report["jit"]` is one result, and `str(report)` a table.

    Attributes:
      title: what was checked.
      results: one for each property, in order.
      tolerance: how far numbers were allowed to differ, and why.
    """

    title: str
    results: tuple[Result, ...]
    tolerance: str = ""

    @property
    def ok(self) -> bool:
        """Whether no property failed."""
        return not self.failed

    @property
    def passed(self) -> list[str]:
        """The names of the properties that found no fault."""
        return self._named("passed")

    @property
    def failed(self) -> list[str]:
        """The names of the properties that found a fault."""
        return self._named("failed")

    @property
    def skipped(self) -> list[str]:
        """The names of the properties that could not apply."""
        return self._named("skipped")

    @property
    def noted(self) -> list[str]:
        """The names of the properties that passed with a note."""
        return [result.name for result in self.results if result.verdict == "note"]

    def tally(self) -> str:
        """Counts the results by status."""
        failed = f" ({', '.join(self.failed)})" if self.failed else ""
        noted = f" (notes on {', '.join(self.noted)})" if self.noted else ""
        return (
            f"{len(self.passed)} passed{noted}, {len(self.failed)} failed{failed}, "
            f"{len(self.skipped)} skipped."
        )

    def rows(self) -> list[tuple[Result, list[str]]]:
        """Each result with its text. A fault that breaks several properties is described once."""
        first: dict[object, str] = {}
        rows = []
        for result in self.results:
            lines, found = result.lines(), result.finding
            if found and found.detail:
                earlier = first.setdefault((found.module, found.detail), result.name)
                if earlier != result.name:
                    lines[: len(found.lines())] = [f"{found.summary}: the same fault as {earlier}"]
            rows.append((result, lines))
        return rows

    def __getitem__(self, name: str) -> Result:
        return {result.name: result for result in self.results}[name]

    def __bool__(self) -> bool:
        return self.ok  # Otherwise `assert battery.check(...)` could never fail.

    def __str__(self) -> str:
        width = max(len(result.name) for result in self.results)
        table = [_row(result, width, lines) for result, lines in self.rows()]
        closing = [*textwrap.wrap(self.tolerance, _WIDTH), self.tally()]
        return "\n".join([self.title, "", *table, "", *closing])

    __repr__ = __str__

    def _named(self, status: Status) -> list[str]:
        return [result.name for result in self.results if result.status == status]


def _row(result: Result, name_width: int, lines: list[str]) -> str:
    status = "FAILED" if result.status == "failed" else result.verdict
    head = f"{result.name:<{name_width}}  {status:<7}  "
    wrapper = textwrap.TextWrapper(
        _WIDTH - len(head), subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    pieces = [piece for line in lines for piece in wrapper.wrap(line)]
    return head + f"\n{' ' * len(head)}".join(pieces)
