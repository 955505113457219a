"""The battery on dm-haiku's own layers and nets, or on the registry's models. None should fail.

    .venv/bin/python benchmarks/battery.py [--registry] [NAME]...

The tests leave out the slowest of these cases, and those that are much like another.
"""

import argparse
import runpy
import time
from pathlib import Path

from haiku_models import backends, battery, nets
from haiku_models.nets import registry


def main() -> None:
    """Prints a line for each case, and the whole report of one that fails."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--registry", action="store_true")
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    backends.start(cpu_devices=4)
    names = runpy.run_path(str(Path(__file__).parents[1] / "tests/battery/haiku_cases.py"))
    cases = names["LAYERS"] | names["NETS"]
    if arguments.registry:
        cases = {f"{m} {kind}": c for m in nets.MODELS for kind, c in registry.cases(m).items()}
    for name in (n for n in cases if not arguments.names or n.split()[0] in arguments.names):
        began = time.perf_counter()
        report = battery.check(cases[name])
        print(f"{name}: {time.perf_counter() - began:.0f} s, {report.tally()}", flush=True)
        if not report.ok:
            print(report)


if __name__ == "__main__":
    main()
