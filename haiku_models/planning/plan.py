"""Whether a run fits a machine, and if not, settings with which it does."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from haiku_models import console
from haiku_models.config import resolve
from haiku_models.errors import UsageError, counted
from haiku_models.hardware import backends
from haiku_models.planning import footprint
from haiku_models.planning.footprint import Footprint, Machine
from haiku_models.runs import files

logger = logging.getLogger(__name__)

Settings = Mapping[str, Any]
_MOST_TRIES = 3
_LARGEST_FRACTION = 0.95


@dataclasses.dataclass(frozen=True)
class Plan:
    """A run on a machine. Each remedy has been compiled too, and fits in the bytes given."""

    machine: Machine
    batch_size: int
    needs: Footprint
    remedies: list[tuple[Settings, int]]

    @property
    def fits(self) -> bool:
        """Whether the update needs no more than JAX may take of a device."""
        return self.needs.total <= self.machine.limit

    def to_json(self) -> dict[str, Any]:
        """Sizes are in bytes, for one device."""
        needs = self.needs
        return {
            "devices": len(self.machine.devices),
            "device_kind": self.machine.name,
            "batch_size": self.batch_size,
            "bytes_per_device": needs.total,
            "bytes_available": self.machine.limit,
            "fits": self.fits,
            "state_bytes": needs.state,
            "donated_bytes": needs.donated,
            "data_bytes": needs.data,
            "scratch_bytes": needs.scratch,
            "collectives_per_step": sum(needs.collectives.values()),
            "collectives": needs.collectives,
            "host_calls": needs.host_calls,
            "remedies": [
                {"settings": dict(settings), "bytes_per_device": size}
                for settings, size in self.remedies
            ],
        }

    def __str__(self) -> str:
        needs = self.needs
        machine = self.machine
        rows = counted(self.batch_size // len(machine.devices), "row")
        verdict = "fits" if self.fits else "does not fit"
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in needs.collectives.items())
        lines = [
            f"{machine} (--devices={len(machine.devices)}), each with {rows} of a batch of "
            f"{self.batch_size:,}.",
            f"Memory of a device:  {_size(needs.total)}, which {verdict} in the "
            f"{_size(machine.limit)} that JAX may use",
            f"  state              {_size(needs.state)}, {needs.donated / needs.state:.0%} donated",
            f"  data and batch     {_size(needs.data)}",
            f"  scratch of a step  {_size(needs.scratch)}",
            f"Collectives a step:  {kinds or 'none'}",
            f"Calls to the host:   {needs.host_calls or 'none'}",
        ]
        return "\n".join(lines if self.fits else [*lines, "", *self._advice()])

    def _advice(self) -> list[str]:
        lines = [f"  {_flags(settings)}  ({_size(size)})" for settings, size in self.remedies]
        if self.needs.total <= _LARGEST_FRACTION * self.machine.memory:
            lines.append(f"  XLA_PYTHON_CLIENT_MEM_FRACTION={_LARGEST_FRACTION} in the environment")
        if lines:
            return ["It fits with any one of these:", *lines]
        return [
            "No batch size, accumulation, remat or sharding that was tried fits. Take more "
            "devices, a smaller model, or less data on them (data.stream, replay.capacity)."
        ]


def make(recipe: str, overrides: Settings, machine: Machine) -> Plan:
    """Compiles a recipe's update for a machine. It trains nothing, and writes no run folder."""

    def resolved(changes: Settings) -> Any:
        with backends.planning_for(machine.devices):
            return resolve.resolve(recipe, {**given, **changes})

    def needs_with(changes: Settings) -> Footprint:
        return footprint.of_run(resolved(changes), machine.devices)

    given = resolve.as_flags(overrides)
    settings = resolve.short_keys(files.plain(resolved({})))
    needs = needs_with({})
    remedies = []
    if needs.total > machine.limit:
        logger.info("It does not fit. Compiling settings that may.")
        for candidates in _candidates(settings, needs, machine):
            if remedy := _first_to_fit(candidates, needs_with, machine.limit):
                remedies.append(remedy)
    return Plan(machine, settings["batch_size"], needs, remedies)


def _candidates(settings: Settings, needs: Footprint, machine: Machine) -> Iterator[list[Settings]]:
    """Yields, for each kind of remedy, a few settings from the mildest on."""
    count = len(machine.devices)
    parts = settings.get("accumulation_steps", 1)
    rows = settings["batch_size"] // (count * parts)
    base: dict[str, Any] = {}
    spare = machine.limit - needs.state - needs.data
    if count > 1 and settings["parallelism"] == "pmap" and needs.state > machine.limit / 4:
        sharded = {"parallelism": "sharded"}
        yield [sharded]
        if needs.state > machine.limit / 2:  # State and gradients leave no room for a batch.
            base = sharded
            spare += needs.state - needs.state // count
    if settings.get("model.remat") is False:
        yield [base | {"model.remat": True}]

    # Scratch memory is nearly proportional to the rows that go through the model at once. The
    # state and the batch may grow with the rows too, and only a smaller batch shrinks those.
    least = needs.scratch / spare if spare > 0 else float("inf")
    factors = [n for n in range(2, rows + 1) if rows % n == 0 and n >= least]
    if "accumulation_steps" in settings:
        yield [base | {"accumulation_steps": parts * n} for n in _spread(factors)]
    least = needs.total / machine.limit
    factors = [2**n for n in range(1, rows.bit_length()) if 2**n >= min(least, rows / 2)]
    yield [base | {"batch_size": rows // n * count * parts} for n in _spread(factors)]


def _spread(factors: list[int]) -> list[int]:
    """Keeps the first few factors and the last, since each takes a compilation."""
    return sorted({*factors[: _MOST_TRIES - 1], *factors[-1:]})


def _first_to_fit(
    candidates: Iterable[Settings], needs_with: Callable[[Settings], Footprint], limit: int
) -> tuple[Settings, int] | None:
    for settings in candidates:
        # A remedy may be refused, as accumulation is for graphs.
        with console.quietly(), contextlib.suppress(UsageError):
            size = needs_with(settings).total
            if size <= limit:
                return settings, size
    return None


def _flags(settings: Settings) -> str:
    return " ".join(f"--config.{key}={value}" for key, value in settings.items())


def _size(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count / 10**3:,.1f} kB"
