"""What the battery found, and how it reads."""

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
    """A fault.

    Attributes:
      summary: what went wrong, and in which way of running.
      detail: the array and the size of the gap, or the error.
      module: the Haiku name of the module at fault, if the fault lies in one.
      hint: what to do, if the cause is a known one.
    """

    summary: str
    detail: str = ""
    module: str | None = None
    hint: str = ""

    def lines(self) -> list[str]:
        """The finding as labelled lines."""
        parts = {"": self.summary, "module: ": self.module, "what: ": self.detail}
        return [label + text for label, text in (parts | {"hint: ": self.hint}).items() if text]


class Fault(HaikuModelsError):  # noqa: N818 - the model's, not the battery's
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
      name: the property's.
      status: whether it held.
      summary: what held, what failed, or why it was skipped.
      finding: the fault, if it failed.
      notes: what else a user should know.
    """

    name: str
    status: Status
    summary: str
    finding: Finding | None = None
    notes: tuple[str, ...] = ()

    def lines(self) -> list[str]:
        """The text beside the name and the status."""
        first = self.finding.lines() if self.finding else [self.summary]
        return [*first, *(f"note: {note}" for note in self.notes)]

    def __str__(self) -> str:
        return _row(self, len(self.name), self.lines())


def outcome(name: str, claim: str, check: Callable[[], Iterable[str] | None]) -> Result:
    """Runs a check that gives notes, or raises `Fault` or `Skip`. `claim` is what it then shows."""
    notes: list[str] = []
    try:
        for note in check() or ():
            notes += [] if note in notes else [note]
    except Skip as skip:
        return Result(name, "skipped", str(skip), notes=tuple(notes))
    except Fault as fault:
        return Result(name, "failed", fault.finding.summary, fault.finding, tuple(notes))
    return Result(name, "passed", claim, notes=tuple(notes))


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The results of a check. `report["jit"]` is one of them, and `str(report)` a table of all.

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
        """The names of the properties that held."""
        return self._named("passed")

    @property
    def failed(self) -> list[str]:
        """The names of the properties that did not."""
        return self._named("failed")

    @property
    def skipped(self) -> list[str]:
        """The names of the properties that could not apply."""
        return self._named("skipped")

    def tally(self) -> str:
        """Counts the results by status."""
        failed = f" ({', '.join(self.failed)})" if self.failed else ""
        return (
            f"{len(self.passed)} passed, {len(self.failed)} failed{failed}, "
            f"{len(self.skipped)} skipped."
        )

    def rows(self) -> list[tuple[Result, list[str]]]:
        """Each result with its text. A fault that breaks several properties is told once."""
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
    status = "FAILED" if result.status == "failed" else result.status
    head = f"{result.name:<{name_width}}  {status:<7}  "
    wrapper = textwrap.TextWrapper(
        _WIDTH - len(head), subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    pieces = [piece for line in lines for piece in wrapper.wrap(line)]
    return head + f"\n{' ' * len(head)}".join(pieces)
