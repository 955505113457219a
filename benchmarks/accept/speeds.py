"""The time and memory of a step, beside a bare JAX loop and PyTorch."""

import concurrent.futures
import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import timing

from accept.bench import BENCHMARKS, Bench, FailedError, Process
from accept.models import Model, Settings, Work

HARNESS = "harness"
PEERS = "PyTorch", "torch.compile"
_NEVER = 1e9


def measure(
    bench: Bench, works: Mapping[str, tuple[Model, Work]], peer: str | None, on_cpu: bool
) -> Iterator[tuple[str, str, Any]]:
    """Yields a model, a side, and that side's result or why it has none.

    All sides compile at once. Then each is timed while the others wait.
    """

    def start(name: str) -> dict[str, Process | str]:
        model, work = works[name]
        settings = work.settings | {"save_checkpoint_interval": _NEVER}
        options = ["--seconds=3", *([] if on_cpu else [f"--fused={model.fused}"])]

        def loop(kind: str, changes: Settings) -> Process:
            given = kind, work.recipe, json.dumps(settings | changes), 1, *options
            return bench.start(sys.executable, BENCHMARKS / "loops.py", *given)

        started: dict[str, Process | str] = {HARNESS: loop("harness", {})}
        started["bare JAX loop"] = loop("bare", {})
        for side, changes in model.variants.items():
            started[side] = loop("harness", changes)
        if peer and model.peer:
            folder = bench.folder / f"{name}-peer"
            folder.mkdir()
            script = peer, BENCHMARKS / "peers" / f"{model.peer}.py", folder
            try:
                inputs = BENCHMARKS / "peer_inputs.py", folder, work.recipe, json.dumps(settings)
                bench.start(sys.executable, *inputs, JAX_PLATFORMS="cpu").finish()
                started[PEERS[0]] = bench.start(*script)
                started[PEERS[1]] = bench.start(*script, "compiled")
            except FailedError as error:
                started |= dict.fromkeys(PEERS, str(error))
        for process in started.values():
            if isinstance(process, Process):
                process.wait_until(lambda process=process: timing.READY in process.printed)
        return started

    with concurrent.futures.ThreadPoolExecutor(len(works)) as pool:
        ready = dict(zip(works, pool.map(start, works), strict=True))
    for name, sides in ready.items():
        for side, process in sides.items():
            yield name, side, _timed(process)


def profile(bench: Bench, work: Work) -> str:
    """Returns a table of the kernels that take most of a step, or why there is none."""
    script = BENCHMARKS / "kernels.py"
    try:
        return bench.start(sys.executable, script, work.recipe, json.dumps(work.settings)).finish()
    except FailedError as error:
        return f"It did not run: {error}"


def _timed(process: Process | str) -> Any:
    if isinstance(process, str):
        return process
    try:
        return timing.told(process.finish())
    except FailedError as error:
        return str(error)
