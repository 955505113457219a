"""SIGKILL at random moments, then the same command: does each run end as an unbroken run does?

    .venv/bin/python benchmarks/kills.py [--each=10] [KIND]...

Each kill hits a fresh run, which saves all the time, so that many kills land in a save. A fifth
come at any time from the launch on, and the rest after the first checkpoint. The unbroken run saves
only at its end.
"""

import argparse
import collections
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

import kinds
from processes import Launch, newest
from support import assert_same_bits


def lengths(words: list[str]) -> tuple[float, float]:
    """Runs a command; returns the seconds to its first checkpoint, and from there to its end."""
    began = time.monotonic()
    launch = Launch(*words).until(lambda: newest("run"))
    first = time.monotonic()
    launch.done()
    return first - began, time.monotonic() - first


def kill(words: list[str], before: float, after: float, rng: random.Random) -> str:
    """Kills a fresh run, trying again if it ends first, and says where the kill landed."""
    while True:
        shutil.rmtree("run", ignore_errors=True)
        launch = Launch(*words)
        if rng.random() < 0.2:
            time.sleep(rng.uniform(0, before + after))
        else:
            launch.until(lambda: newest("run"))
            time.sleep(rng.uniform(0, after))
        if launch.send(signal.SIGKILL).status() and not Path("run/result.json").exists():
            break
    if any(Path("run/checkpoints").glob("*/.temporary-*")):
        return "during a save"
    return "between saves" if newest("run") else "before any save"


def main() -> None:
    """Prints a line for each kind, and stops at the first difference."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=kinds.NAMES)
    parser.add_argument("--each", type=int, default=10)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = os.environ["HAIKU_MODELS_CACHE"] = scratch
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
        kinds.write_data()
        for kind in arguments.kinds:
            Launch(*kinds.command(kind, "checkpoint_dir=whole"), "--restart").done()
            words = kinds.command(kind, "checkpoint_dir=run", "save_checkpoint_interval=0.2")
            shutil.rmtree("run", ignore_errors=True)
            seconds, rng, places = lengths(words), random.Random(kind), collections.Counter[str]()
            for _ in range(arguments.each):
                places[kill(words, *seconds, rng)] += 1
                Launch(*words).done()
                assert_same_bits(kinds.outcome("run"), kinds.outcome("whole"))
            print(f"{kind}: {places.total()} identical results; kills {dict(places)}", flush=True)


if __name__ == "__main__":
    main()
