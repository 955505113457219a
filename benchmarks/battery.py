"""The battery on dm-haiku's own layers and nets, none of which should fail.

    .venv/bin/python benchmarks/battery.py [NAME]...

The cases are those of the tests, which leave out the slowest.
"""

import runpy
import sys
import time
from pathlib import Path

from haiku_models import backends, battery


def main() -> None:
    """Prints a line for each case, and the whole report of one that fails."""
    backends.start(cpu_devices=4)
    names = runpy.run_path(str(Path(__file__).parents[1] / "tests/battery/haiku_cases.py"))
    cases = names["LAYERS"] | names["NETS"]
    for name in sys.argv[1:] or cases:
        began = time.perf_counter()
        report = battery.check(cases[name])
        print(f"{name}: {time.perf_counter() - began:.0f} s, {report.tally()}", flush=True)
        if not report.ok:
            print(report)


if __name__ == "__main__":
    main()
