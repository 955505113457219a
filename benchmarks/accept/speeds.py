"""The time and memory of a step, beside a bare JAX loop and PyTorch."""

import concurrent.futures
import json
import sys
from collections.abc import Mapping
from typing import Any

import timing

from accept.bench import BENCHMARKS, Bench, FailedError, Process
from accept.models import Model, Work

HARNESS = "harness"
SIDES = HARNESS, "bare JAX loop", "PyTorch", "torch.compile"
_NEVER = 1e9


def measure(
    bench: Bench, works: Mapping[str, tuple[Model, Work]], peer: str | None, *, on_cpu: bool
) -> dict[str, dict[str, Any]]:
    """Returns each model's results by side, or why it has none.

    All sides compile at once. Then each is timed while the others wait.
    """

    def start(name: str) -> dict[str, Process | str]:
        model, work = works[name]
        settings = json.dumps(work.settings | {"save_checkpoint_interval": _NEVER})
        options = ["--seconds=3", *([] if on_cpu else [f"--fused={model.fused}"])]
        loops = sys.executable, BENCHMARKS / "loops.py"
        started: dict[str, Process | str] = {
            side: bench.start(*loops, kind, work.recipe, settings, 1, *options)
            for side, kind in zip(SIDES, ("harness", "bare"), strict=False)
        }
        if peer and model.peer:
            folder = bench.folder / f"{name}-peer"
            folder.mkdir()
            script = peer, BENCHMARKS / "peers" / f"{model.peer}.py", folder
            try:
                inputs = BENCHMARKS / "peer_inputs.py", folder, work.recipe, settings
                bench.start(sys.executable, *inputs, JAX_PLATFORMS="cpu").finish()
                started[SIDES[2]] = bench.start(*script)
                started[SIDES[3]] = bench.start(*script, "compiled")
            except FailedError as error:
                started |= dict.fromkeys(SIDES[2:], str(error))
        for process in started.values():
            if isinstance(process, Process):
                process.wait_until(lambda process=process: timing.READY in process.printed)
        return started

    with concurrent.futures.ThreadPoolExecutor(len(works)) as pool:
        ready = dict(zip(works, pool.map(start, works), strict=True))
    return {
        name: {side: _timed(process) for side, process in sides.items()}
        for name, sides in ready.items()
    }


def _timed(process: Process | str) -> Any:
    if isinstance(process, str):
        return process
    try:
        return timing.told(process.finish())
    except FailedError as error:
        return str(error)
