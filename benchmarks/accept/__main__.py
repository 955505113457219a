"""Checks and times the main models on this machine's devices, and writes DIR/report.md.

The report is written again after each result. DIR/log.txt has all that the processes said. The
data is generated or built in, and no network is reached.
"""

import argparse
import concurrent.futures
import functools
import importlib.metadata
import importlib.util
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from accept import checks, jobs, models, speeds
from accept.bench import Bench, FailedError, UnfinishedError
from accept.models import MODELS, Model
from accept.report import Outcome, Report
from haiku_models.battery import runner
from haiku_models.config import resolve

SECTIONS = "speed", "profile", "jobs", "battery", "donation", "agreement", "resume"
_BYTES_OF_A_CHECK = 4e9
_BYTES_OF_ALL_SPEEDS = 50e9
_PROPERTIES_OF_A_PROCESS = 7
_DESCRIBE = """
import json
from haiku_models.hardware import backends
found = backends.start()
backends.warn_of_idle_gpu()
memory = (found[0].memory_stats() or {}).get("bytes_limit")
facts = found[0].platform, found[0].device_kind, len(found), memory
print(json.dumps(dict(zip(("platform", "kind", "count", "memory"), facts))))
"""

Check = tuple[str, str, Callable[[], str]]
"""A model, a check's name, and a function that waits for what the check found."""


def parse() -> argparse.Namespace:
    """Reads the flags."""

    def some_of(choices: Any) -> Callable[[str], list[str]]:
        def names(text: str) -> list[str]:
            if set(text.split(",")) - set(choices):
                raise argparse.ArgumentTypeError(f"expected some of {','.join(choices)}: {text}")
            return [name for name in choices if name in text.split(",")]

        return names

    parser = argparse.ArgumentParser("./run.sh accept", description=__doc__, allow_abbrev=False)
    parser.add_argument("--output", type=Path, default=Path("acceptance"), metavar="DIR")
    for flag, choices in {
        "--models": MODELS,
        "--only": SECTIONS,
        "--properties": runner.chosen(None),
    }.items():
        text = f"some of {','.join(choices)}"
        parser.add_argument(flag, type=some_of(choices), default=list(choices), help=text)
    parser.add_argument("--peer", metavar="PYTHON", help="one with PyTorch (default: this one)")
    parser.add_argument("--table", nargs=2, metavar=("FILE", "TARGET"), help="for the jobs")
    parser.add_argument("--minutes", type=float, default=60, help="give up after so long")
    arguments = parser.parse_args()
    try:
        arguments.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--output: {arguments.output} cannot be made a folder: {error.strerror}")
    if arguments.peer:  # It will be started from another folder.
        arguments.peer = str(Path(shutil.which(arguments.peer) or arguments.peer).absolute())
    elif importlib.util.find_spec("torch"):
        arguments.peer = sys.executable
    return arguments


def describe(bench: Bench, peer: str | None) -> dict[str, Any]:
    """Describes the machine from a child process, since this process must not take the devices."""
    machine = json.loads(bench.start(sys.executable, "-c", _DESCRIBE).finish())
    versions = {name: importlib.metadata.version(name) for name in ("jax", "dm-haiku")}
    if peer:
        ask = "import importlib.metadata as m; print(m.version('torch'))"
        versions["torch"] = bench.start(peer, "-c", ask).finish().strip()
    return machine | {"versions": versions, "cores": os.cpu_count()}


def submit_battery(
    pool: Any, bench: Bench, name: str, model: Model, properties: list[str]
) -> Iterator[Check]:
    """The properties are divided over processes, since most of their time is compiling."""
    parts = -(-len(properties) // _PROPERTIES_OF_A_PROCESS)
    for entry in model.entries:
        for part in range(parts):
            future = pool.submit(checks.battery, bench, entry, properties[part::parts])
            yield name, f"battery on {entry}", future.result


def submit_resume(pool: Any, bench: Bench, name: str, model: Model) -> Iterator[Check]:
    """Two unbroken runs, and a run that is killed."""
    killed = pool.submit(checks.killed_and_resumed, bench, f"{name}-killed", model.small)
    first, second = (pool.submit(checks.unbroken, bench, f"{name}-{n}", model.small) for n in "ab")

    def resumed() -> str:
        folder, step = killed.result()
        return f"from step {step} of {checks.STEPS}: {checks.same_bits(first.result(), folder)}"

    yield name, "determinism", lambda: checks.same_bits(first.result(), second.result())
    yield name, "kill and resume", resumed


def submit_agreement(
    pool: Any, bench: Bench, name: str, model: Model, machine: dict[str, Any]
) -> Iterator[Check]:
    """One device against each other placement."""
    batch_size = resolve.resolve(*model.small).experiment_kwargs.config.batch_size
    placements = checks.placements(machine["platform"], machine["count"], batch_size)
    one, *others = (pool.submit(checks.losses, bench, name, model.small, *p) for p in placements)
    for (platform, count), other in zip(placements[1:], others, strict=True):
        check = f"agreement with {count} {platform.upper()} devices"
        yield name, check, lambda other=other: checks.agreement(one.result(), other.result())


def submit_donation(
    pool: Any, bench: Bench, name: str, model: Model, report: Report
) -> Iterator[Check]:
    """Checks that the timed program donates its state."""
    future = pool.submit(checks.donation, bench, name, report.works[name], 1)

    def donated() -> str:
        report.plans[name] = future.result()
        return f"all {report.plans[name]['state_bytes']:,} bytes of the state"

    yield name, "donation", donated


def run_speeds(bench: Bench, arguments: argparse.Namespace, report: Report) -> None:
    """A large GPU has room for all models at once, which saves most of the compiling time."""
    memory = report.machine["memory"]
    names = arguments.models
    for group in [names] if (memory or 0) >= _BYTES_OF_ALL_SPEEDS else [[name] for name in names]:
        print(f"Timing {', '.join(group)}.", file=sys.stderr)
        works = {name: (MODELS[name], report.works[name]) for name in group}
        for name, side, found in speeds.measure(bench, works, arguments.peer, memory is None):
            report.speeds.setdefault(name, {})[side] = found
            report.save()


def run_profiles(bench: Bench, arguments: argparse.Namespace, report: Report) -> None:
    """One model at a time."""
    for name in arguments.models:
        print(f"Profiling {name}.", file=sys.stderr)
        report.profiles[name] = speeds.profile(bench, report.works[name])
        report.save()


def run_jobs(bench: Bench, arguments: argparse.Namespace, report: Report) -> None:
    """One command at a time, as each is timed."""
    for name, job in jobs.chosen(arguments.table).items():
        compare = functools.partial(jobs.compared, bench, name, job, report.machine["platform"])
        report.add(outcome_of((name, "score beside the CPU's", compare)))


def outcome_of(check: Check) -> Outcome:
    """Waits for a check."""
    model, name, result = check
    try:
        return Outcome(model, name, True, result())
    except FailedError as error:
        return Outcome(model, name, False, str(error), isinstance(error, UnfinishedError))


def run_checks(bench: Bench, arguments: argparse.Namespace, report: Report) -> None:
    """Runs as many processes at once as the cores and the device's memory allow."""
    machine = report.machine
    room = machine["memory"] // _BYTES_OF_A_CHECK if machine["memory"] else machine["cores"]
    submitters = {
        "battery": functools.partial(submit_battery, properties=arguments.properties),
        "resume": submit_resume,
        "agreement": functools.partial(submit_agreement, machine=machine),
        "donation": functools.partial(submit_donation, report=report),
    }
    with concurrent.futures.ThreadPoolExecutor(max(int(min(machine["cores"], room)), 1)) as pool:
        submitted = [
            check
            for section, submit in submitters.items()
            for name in arguments.models
            if section in arguments.only
            for check in submit(pool, bench, name, MODELS[name])
        ]
        with concurrent.futures.ThreadPoolExecutor(len(submitted) or 1) as waiting:
            outcomes = [waiting.submit(outcome_of, check) for check in submitted]
            for outcome in concurrent.futures.as_completed(outcomes):
                report.add(outcome.result())


def main() -> int:
    """Returns 1 if anything failed."""
    arguments = parse()
    jax.config.update("jax_platforms", "cpu")  # It only reads checkpoints.
    began = time.monotonic()
    with (
        tempfile.TemporaryDirectory() as scratch,
        (arguments.output / "log.txt").open("w", encoding="utf-8") as log,
        Bench(Path(scratch), log, 60 * arguments.minutes) as bench,
    ):
        try:
            machine = describe(bench, arguments.peer)
        except (FailedError, OSError) as error:
            sys.exit(f"accept: cannot start: {error}")
        chosen = {name: MODELS[name] for name in arguments.models}
        works = {name: m.large if machine["memory"] else m.on_cpu for name, m in chosen.items()}
        models.write_data(bench.folder, [*works.values(), *(m.small for m in chosen.values())])
        report = Report(arguments.output / "report.md", machine, works)
        report.save()
        timed = {"speed": run_speeds, "profile": run_profiles, "jobs": run_jobs}
        for section, run in timed.items():
            if section in arguments.only:
                run(bench, arguments, report)
        run_checks(bench, arguments, report)
    report.seconds = time.monotonic() - began
    report.save()
    print(report)
    print(f"Wrote {report.path}.", file=sys.stderr)
    return 1 if report.failures else 0


if __name__ == "__main__":
    sys.exit(main())
