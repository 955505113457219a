"""The kernels that take most of a recipe's step on this machine's first device, as a table.

kernels.py RECIPE SETTINGS_AS_JSON
"""

import collections
import json
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from haiku_models.config import resolve
from haiku_models.hardware import backends
from haiku_models.launch import job

STEPS = 3
ROWS = 15
_HOLDS_OTHERS = "while", "conditional", "call"


def kernels(trace: Path) -> Iterator[tuple[str, float]]:
    """Yields each kernel's name without its serial number, and its nanoseconds."""
    planes = list(jax.profiler.ProfileData.from_file(str(trace)).planes)
    gpus = [plane for plane in planes if plane.name.startswith("/device:GPU")]
    for plane in gpus or planes:
        for line in plane.lines:
            for event in line.events:
                name = re.sub(r"[._]\d+$", "", event.name)
                is_kernel = "Stream" in line.name if gpus else "hlo_op" in dict(event.stats)
                if is_kernel and name not in _HOLDS_OTHERS:
                    yield name, event.duration_ns


def main(recipe: str, settings: str) -> None:
    """Profiles a few steps, after a few that compile and warm up."""
    backends.keep_freed_memory()
    config = resolve.resolve(recipe, json.loads(settings))
    experiment: Any = job.prepare(config, device_count=1).experiment
    trainer = experiment.trainer
    trainer.run_steps(0, STEPS)
    trainer.program.metrics()
    nanoseconds: dict[str, list[float]] = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            trainer.run_steps(STEPS, 2 * STEPS)
            trainer.program.metrics()
        for name, duration in kernels(next(Path(folder).rglob("*.xplane.pb"))):
            nanoseconds[name].append(duration)
    experiment.close()
    total = sum(map(sum, nanoseconds.values()))
    print("| Kernel | Runs a step | Milliseconds a step | Share |\n|---|---|---|---|")
    for name, times in sorted(nanoseconds.items(), key=lambda item: -sum(item[1]))[:ROWS]:
        cells = len(times) / STEPS, sum(times) / STEPS / 1e6, sum(times) / total
        print("| `{}` | {:,.0f} | {:.3g} | {:.0%} |".format(name[:80], *cells))


if __name__ == "__main__":
    main(*sys.argv[1:])
