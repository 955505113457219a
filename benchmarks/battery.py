"""The battery's false alarms and its misses.

    .venv/bin/python benchmarks/battery.py KIND [WORD]...

KIND is one of these. Words choose the cases whose names have one of them.

    published       other people's models. It needs --packages=DIR: see cases/published.py
    haiku           dm-haiku's own layers and nets
    registry        our models, with every property
    faults          seeded faults
    unseen_faults   others, written without sight of the battery
"""

import argparse
import concurrent.futures
import functools
import os
import runpy
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from cases import published, seeding
from haiku_models import battery, nets
from haiku_models.hardware import backends
from haiku_models.nets import registry

Cases = Mapping[str, Callable[[], battery.Case]]


def sound_cases(kind: str) -> Cases:
    """Functions that make the cases which should not fail."""
    if kind == "published":
        return published.CASES
    if kind == "haiku":
        names = runpy.run_path(str(Path(__file__).parents[1] / "tests/battery/haiku_cases.py"))
        made = names["LAYERS"] | names["NETS"]
    else:
        made = {f"{m}: {k}": case for m in nets.MODELS for k, case in registry.cases(m).items()}
    return {name: functools.partial(made.get, name) for name in made}


def count_alarms(cases: Cases) -> None:
    """Prints a line for each case, and each fault in full."""
    alarms = 0
    for name, make in cases.items():
        began = time.perf_counter()
        report = battery.check(make())
        print(f"{name}: {time.perf_counter() - began:.0f} s, {report.tally()}", flush=True)
        for failed in report.failed:
            print(report[failed])
        alarms += not report.ok
    print(f"{alarms} of {len(cases)} cases failed.")


def count_misses(seeds: Sequence[seeding.Seed]) -> None:
    """Prints what became of each fault."""
    verdicts = []
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        for seed, found in zip(seeds, pool.map(seeding.verdict, seeds), strict=True):
            verdicts.append(found)
            print(f"{seed.case}: {seed.what}: {found}", flush=True)
    caught = sum(found.failed is not None for found in verdicts)
    notes = sum(found.is_note for found in verdicts)
    right = sum(found.is_right for found in verdicts)
    print(
        f"Of {len(seeds)} faults, {caught} were caught, {notes} of them by a strict note, and "
        f"{right} in the right layer."
    )


def main() -> None:
    """Runs one of the counts."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "kind", choices=["published", "haiku", "registry", "faults", "unseen_faults"]
    )
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--packages", metavar="DIR", help="where the published packages are")
    arguments = parser.parse_args()

    def is_chosen(name: str) -> bool:
        return any(word in name for word in arguments.words)

    if arguments.kind.endswith("faults"):
        count_misses([s for s in seeding.read(arguments.kind) if is_chosen(f"{s.case}: {s.what}")])
        return
    if arguments.packages:
        sys.path.append(arguments.packages)
    backends.start(cpu_devices=4)
    count_alarms({k: v for k, v in sound_cases(arguments.kind).items() if is_chosen(k)})


if __name__ == "__main__":
    main()
