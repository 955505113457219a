"""Measuring a process, or a step, for the other benchmarks."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple


class Cost(NamedTuple):
    """What a process took, and what it printed."""

    seconds: float
    gigabytes: float
    printed: str

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.gigabytes:.2f} GB"


def process(*words: Any, **variables: str) -> Cost:
    """Runs a program to its end. Its progress is shown only if it fails."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as progress:
        began, environment = time.perf_counter(), os.environ | variables
        child = subprocess.Popen([*map(str, words)], stdout=out, stderr=progress, env=environment)
        _, child.returncode, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - began
        out.seek(0)
        progress.seek(0)
        if child.returncode:
            raise SystemExit(f"This failed: {child.args}\n{progress.read()}")
        return Cost(seconds, usage.ru_maxrss * 1024 / 1e9, out.read())


def command(*words: Any, **variables: str) -> Cost:
    """Runs `haiku-models`."""
    return process(sys.executable, "-m", "haiku_models", *words, **variables)


def step_seconds(step: Callable[[int], Any], count: int) -> float:
    """The mean time of `count` calls, each with its number, after three to warm up."""
    times = []
    for number in range(3 + count):
        began = time.perf_counter()
        step(number)
        times.append(time.perf_counter() - began)
    return statistics.mean(times[3:])


def peer_settings(model: Any = None) -> dict[str, Any]:
    """What peer_inputs.py left in the folder that a peer is given. A PyTorch `model` must fit."""
    settings = json.loads(Path(sys.argv[1], "settings.json").read_text())
    if model and (count := sum(p.numel() for p in model.parameters())) != settings["parameters"]:
        raise SystemExit(f"The peer has {count:,} parameters, not {settings['parameters']:,}.")
    return settings
