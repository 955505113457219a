"""The checks of one model. Each returns what it found, or raises `FailedError`."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from accept.bench import COMMAND, Bench, FailedError, UnfinishedError
from accept.models import Work

STEPS = 60
_SAVES = 6
_COMPARED_STEPS = 5
_CPU_DEVICES = 4
# Five steps in float32 differ by about 1e-6 for the order of sums alone.
TOLERANCE = 1e-4


def battery(bench: Bench, entry: str, properties: list[str]) -> str:
    """Some of the battery's properties, on every case of a registry entry."""
    bench.command("check", entry, f"--only={','.join(properties)}")
    return ", ".join(properties)


def donation(bench: Bench, name: str, work: Work, devices: int) -> dict[str, Any]:
    """Returns `plan`'s figures for the real program, whose state must be wholly donated."""
    output = bench.folder / f"{name}-plan.json"
    bench.command("plan", *work.flags(), f"--devices={devices}", f"--output={output}")
    plan = json.loads(output.read_text())
    if plan["donated_bytes"] != plan["state_bytes"]:
        raise FailedError(f"{plan['donated_bytes']:,} of {plan['state_bytes']:,} bytes are donated")
    return plan


def losses(bench: Bench, name: str, work: Work, platform: str, devices: int) -> list[float]:
    """The training losses of the first steps, with exact matrix products."""
    folder = f"{name}-{platform}-{devices}"
    settings = {
        "checkpoint_dir": folder,
        "training_steps": _COMPARED_STEPS,
        "log_train_data_interval": 1,
        "matmul_precision": "highest",
    }
    bench.command("train", *work.flags(settings), f"--platform={platform}", f"--devices={devices}")
    rows = map(json.loads, (bench.folder / folder / "metrics.jsonl").read_text().splitlines())
    return [row["train/loss"] for row in rows if "train/loss" in row]


def placements(platform: str, count: int, batch_size: int) -> list[tuple[str, int]]:
    """One device, then the placements to compare: several of its kind, and several CPU devices."""
    others = [(platform, math.gcd(count, batch_size)), ("cpu", math.gcd(_CPU_DEVICES, batch_size))]
    return list(dict.fromkeys([(platform, 1), *others]))


def agreement(expected: list[float], found: list[float]) -> str:
    """Compares two runs' losses."""
    if len(expected) != _COMPARED_STEPS or len(found) != _COMPARED_STEPS:
        raise FailedError(f"expected {_COMPARED_STEPS} losses of each, got {expected} and {found}")
    gap = np.abs(np.subtract(expected, found)).max() / np.abs(expected).max()
    text = f"losses of {_COMPARED_STEPS} steps differ by {gap:.1e} of the largest"
    if not gap <= TOLERANCE:
        raise FailedError(f"{text}, over {TOLERANCE:.0e}")
    return text


def unbroken(bench: Bench, name: str, work: Work) -> Path:
    """Trains with `--deterministic`, and a separate compilation cache. Returns the run's folder."""
    bench.command(*_repeatable(name, work), **_separate_cache(bench, name))
    return bench.folder / name


def killed_and_resumed(bench: Bench, name: str, work: Work) -> tuple[Path, int]:
    """As `unbroken`, but for a SIGKILL. Also returns the step from which it went on."""
    folder = bench.folder / name
    variables = _separate_cache(bench, name)
    process = bench.start(*COMMAND, *_repeatable(name, work), **variables)
    process.wait_until(lambda: _newest(folder))
    process.kill()
    process.wait()
    if process.is_out_of_time:
        raise UnfinishedError("the time limit ended it")
    step = _newest(folder)
    if not 0 < step < STEPS:
        raise FailedError(f"it was to be killed between two saves, but had saved step {step}")
    bench.command(*_repeatable(name, work), **variables)
    return folder, step


def same_bits(first: Path, second: Path) -> str:
    """Compares two runs' logs, results and last training state."""
    from haiku_models.runs import trees
    from haiku_models.runs.store import Series

    def outcome(folder: Path) -> dict[str, bytes]:
        _, saved = Series(folder / "checkpoints" / "latest").load()
        arrays = trees.items(saved["experiment"])
        found = {"/".join(path): np.asarray(array).tobytes() for path, array in arrays}
        return found | {n: (folder / n).read_bytes() for n in ("metrics.jsonl", "result.json")}

    expected = outcome(first)
    found = outcome(second)
    different = [name for name in expected | found if expected.get(name) != found.get(name)]
    if different:
        raise FailedError(f"{len(different)} of {len(expected)} differ, such as {different[0]}")
    return f"{len(expected) - 2} arrays, the log and the results are the same to the bit"


def _repeatable(name: str, work: Work) -> list[str]:
    settings = {
        "checkpoint_dir": name,
        "training_steps": STEPS,
        "log_train_data_interval": 5,
        "validation_interval": STEPS // 2,
        "checkpoint_interval_type": "steps",
        "save_checkpoint_interval": STEPS // _SAVES,
    }
    return ["train", *work.flags(settings), "--deterministic"]


def _separate_cache(bench: Bench, name: str) -> dict[str, str]:
    return {"JAX_COMPILATION_CACHE_DIR": str(bench.folder / f"{name}-compiled")}


def _newest(folder: Path) -> int:
    steps = (folder / "checkpoints" / "latest").glob("[0-9]*")
    return max((int(path.name) for path in steps), default=0)
