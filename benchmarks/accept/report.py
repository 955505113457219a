"""The report, as Markdown."""

import dataclasses
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from accept import speeds
from accept.models import Work


class Outcome(NamedTuple):
    """One check of one model."""

    model: str
    check: str
    passed: bool
    detail: str
    is_unfinished: bool = False

    @property
    def word(self) -> str:
        """The result, in a word."""
        if self.is_unfinished:
            return "unfinished"
        return "passed" if self.passed else "FAILED"


@dataclasses.dataclass
class Report:
    """All that was found so far. It has `seconds` once every section has ended."""

    path: Path
    machine: dict[str, Any]
    works: dict[str, Work]
    outcomes: list[Outcome] = dataclasses.field(default_factory=list)
    speeds: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    plans: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    profiles: dict[str, str] = dataclasses.field(default_factory=dict)
    seconds: float | None = None

    def add(self, outcome: Outcome) -> None:
        """Adds a check's outcome, announces it and saves."""
        self.outcomes.append(outcome)
        print(f"{outcome.model}, {outcome.check}: {outcome.word}", file=sys.stderr)
        self.save()

    def save(self) -> None:
        """Writes the report as it stands."""
        self.path.write_text(str(self), encoding="utf-8")

    @property
    def failures(self) -> list[str]:
        """Names what failed or is unfinished. A peer that cannot run is no failure of ours."""
        failed = [f"{o.check} of {o.model}" for o in self.outcomes if not o.passed]
        for model, sides in self.speeds.items():
            ours = {side: found for side, found in sides.items() if side not in speeds.PEERS}
            failed += [f"{side} of {model}" for side in ours if isinstance(ours[side], str)]
        failed += [f"profile of {m}" for m, text in self.profiles.items() if text[0] != "|"]
        return list(dict.fromkeys(failed))

    def __str__(self) -> str:
        machine = self.machine
        versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
        failures = self.failures
        unfinished = {f"{o.check} of {o.model}" for o in self.outcomes if o.is_unfinished}
        unfinished -= {f"{o.check} of {o.model}" for o in self.outcomes if o.word == "FAILED"}
        failed = [name for name in failures if name not in unfinished]
        verdicts = [f"**Failed:** {', '.join(failed)}."] * bool(failed)
        verdicts += [f"**{len(unfinished)} unfinished:** raise --minutes."] * bool(unfinished)
        if self.seconds is None:
            verdicts.append("**These are the results so far.**")
        else:
            verdicts = [*(verdicts or ["**Everything passed.**"]), f"It took {self.seconds:.0f} s."]
        parts = [
            f"# Acceptance on {machine['count']} x {machine['kind']}",
            f"{' '.join(verdicts)} {machine['cores']} cores; {versions}.",
        ]
        if self.outcomes:
            rows = sorted([o.model, o.check, o.word, o.detail] for o in self.outcomes)
            parts += ["## Checks", _table(["Model", "Check", "Result", "Detail"], rows)]
        if self.speeds:
            columns = ["Model", "Side", "Steps a second", "Its time over ours", "Peak memory"]
            works = [f"- {name}: `{' '.join(self.works[name].flags())}`" for name in self.speeds]
            parts += ["## Speed on one device", _table(columns, self._rows()), "\n".join(works)]
        for model, text in self.profiles.items():
            parts += [f"## The kernels of {model}", text]
        return "\n\n".join(parts) + "\n"

    def _rows(self) -> Iterable[list[str]]:
        for model, sides in self.speeds.items():
            ours = sides[speeds.HARNESS]
            for side, found in sides.items():
                if isinstance(found, str):
                    yield [model, side, f"did not run: {found}", "", ""]
                    continue
                ratio = "" if isinstance(ours, str) else f"{found['seconds'] / ours['seconds']:.3f}"
                memory = _size(found["device_bytes"])
                if side == speeds.HARNESS and model in self.plans:
                    memory += f" (planned: {_size(self.plans[model]['bytes_per_device'])})"
                yield [model, side, f"{1 / found['seconds']:,.2f}", ratio, memory]


def _size(count: int | None) -> str:
    return "not known" if count is None else f"{count / 1e6:,.0f} MB"


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    cells = ([cell.replace("|", "\\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)
