"""How long whole commands take once their programs are in the compilation cache.

.venv/bin/python benchmarks/launches.py
"""

import functools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from timing import command, process

ROUNDS = 5
PATIENT = "age,sex,bmi,bp,s1,s2,s3,s4,s5,s6\n59,2,32.1,101,157,93.2,38,4,4.86,87\n"
LIBRARIES = "import os, haiku, optax, jaxline.utils, pandas; os._exit(0)"
STARTING = "import jax.numpy; jax.numpy.zeros(1).block_until_ready()"
PROGRAM = sys.executable, "-m", "haiku_models"


def to_first_step(recipe: str, scratch: str) -> float:
    """The seconds until the first step's row has been logged."""
    folder = Path(tempfile.mkdtemp(dir=scratch), "run")
    flags = f"--config.checkpoint_dir={folder}", "--config.log_train_data_interval=1"
    began = time.perf_counter()
    words = *PROGRAM, "train", f"--config={recipe}", *flags
    with subprocess.Popen(words, stderr=subprocess.DEVNULL) as child:
        rows = folder / "metrics.jsonl"
        while not (rows.exists() and rows.stat().st_size):
            if child.poll() is not None:
                raise SystemExit(f"This failed: {words}")
            time.sleep(0.01)
        child.kill()
    return time.perf_counter() - began


def to_refusal() -> float:
    """The seconds until a misspelt key is refused."""
    began = time.perf_counter()
    words = *PROGRAM, "train", "--config=table_mlp", "--config.bach_size=8"
    if subprocess.run(words, capture_output=True, check=False).returncode != 2:
        raise SystemExit(f"This was not refused: {words}")
    return time.perf_counter() - began


def seconds(*words: str) -> float:
    """The seconds of a whole command."""
    return command(*words).seconds


def main() -> None:
    """Prints each command's median, after a round that fills the cache."""
    with tempfile.TemporaryDirectory() as scratch:
        new = Path(scratch, "new.csv")
        new.write_text(PATIENT)
        timers: dict[str, Callable[[], float]] = {
            "--help": functools.partial(seconds, "--help"),
            "list": functools.partial(seconds, "list"),
            "a misspelt key": to_refusal,
            "importing the libraries": lambda: process(sys.executable, "-c", LIBRARIES).seconds,
            "starting JAX": lambda: process(sys.executable, "-c", STARTING).seconds,
        }
        for recipe in ("table_gln", "table_mlp"):
            run = f"{scratch}/{recipe}"
            flags = f"--config.checkpoint_dir={run}", "--config.training_steps=1"
            command("train", f"--config={recipe}", *flags)
            timers[f"{recipe}, first step"] = functools.partial(to_first_step, recipe, scratch)
            whole = "train", f"--config={recipe}", *flags, "--restart"
            timers[f"{recipe}, a run of one step"] = functools.partial(seconds, *whole)
            timers[f"{recipe}, predict"] = functools.partial(seconds, "predict", run, str(new))
        rounds = [{name: timer() for name, timer in timers.items()} for _ in range(1 + ROUNDS)]
    for name in timers:
        print(f"{name}: {statistics.median(found[name] for found in rounds[1:]):.2f} s")


if __name__ == "__main__":
    main()
