"""`haiku-models check`: finding the cases that a command names, and running them."""

import dataclasses
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from haiku_models.battery import Battery, Case, Report, page, runner
from haiku_models.battery.properties.devices import MOST_DEVICES
from haiku_models.config import loading
from haiku_models.errors import UsageError, require, suggestion
from haiku_models.hardware import backends
from haiku_models.nets import registry
from haiku_models.runs import files
from haiku_models.training import devices

logger = logging.getLogger(__name__)

Announce = Callable[[str], None]


def start_devices(count: int | None, platform: str | None) -> None:
    """Starts JAX with several CPU devices, before a user's file can start it with one."""
    if count is None:
        backends.start(MOST_DEVICES, platform)
    else:
        devices.request(count, platform)
    backends.warn_of_idle_gpu()


def of_model(
    reference: str,
    only: Sequence[str] | None,
    page_path: str | None,
    announce: Announce,
    *,
    strict: bool = False,
) -> Iterator[Report]:
    """Yields the report of each case that `reference` names, then writes their page."""
    wanted = runner.chosen(only)
    target = None if page_path is None else files.output_path("--page", page_path, ".html")
    sections = []
    for name, case in find_cases(reference).items():
        battery = Battery(dataclasses.replace(case, strict=True) if strict else case, name)
        report = battery.report(wanted, announce)
        yield report
        if target:
            sections.append(page.section(battery, report))
    if target:
        try:
            with files.replacing(target) as file:
                file.write(page.document(reference, sections))
        except OSError as error:
            raise UsageError(f"--page: {target} cannot be written: {error.strerror}.") from error
        logger.info("Wrote %s.", target)


def of_run(
    run: str, count: int | None, steps: int | None, announce: Announce, trust_run_code: bool = False
) -> Iterator[Report]:
    """Yields the report of a run's replay."""
    from haiku_models.launch import replay  # Imports Orbax, which a model's check does not need.

    require(steps is None or steps >= 1, "--steps", "1 or more", steps)
    yield replay.check_run(
        run, count, steps or replay.STEPS, announce, trust_run_code=trust_run_code
    )


def find_cases(reference: str) -> dict[str, Case]:
    """Returns, by title, the cases of a registry entry, `FILE.py:CASE` or all of `FILE.py`."""
    if ":" not in reference and not reference.endswith(".py"):
        if reference not in registry.MODELS:
            other = "--run=RUN" if Path(reference).is_dir() else "FILE.py:CASE"
            raise UsageError(
                f"check: there is no model {reference!r}. "
                f"{suggestion(reference, registry.MODELS)} For your own, give {other}."
            )
        return {f"{reference}, {k}": v for k, v in registry.cases(reference).items()}
    where, _, name = (reference if ":" in reference else reference + ":").rpartition(":")
    names = vars(loading.load_module("check", f"{where}:{name}", "CASE"))
    cases = {f"{where}:{key}": value for key, value in names.items() if isinstance(value, Case)}
    if not name and cases:
        return cases
    if name not in names:
        known = [title.rpartition(":")[2] for title in cases]
        advice = suggestion(name, known) if known else "Write: CASE = battery.Case(forward, (x,))"
        raise UsageError(f"check: {where} has no {repr(name) if name else 'case'}. {advice}")
    return _as_cases(reference, names[name])


def _as_cases(title: str, value: Any) -> dict[str, Case]:
    if inspect.isfunction(value) and not inspect.signature(value).parameters:
        try:
            value = value()
        except Exception as error:
            raise loading.error_in_file(Path(value.__code__.co_filename), error) from error
    if isinstance(value, Case):
        return {title: value}
    if type(value) is tuple and len(value) == 2 and callable(value[0]):
        return {title: Case(*value)}
    if isinstance(value, Mapping) and value and all(isinstance(v, Case) for v in value.values()):
        return {f"{title}, {key}": case for key, case in value.items()}
    raise UsageError(
        f"check: expected {title} to be a battery.Case, a dict of them or a function of no "
        f"arguments that returns one; got a {type(value).__name__}. "
        "Write: CASE = battery.Case(forward, (x,))"
    )
