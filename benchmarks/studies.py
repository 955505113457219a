"""Many seeds in one launch against a launch for each; and `predict` on a table of a million rows.

    .venv/bin/python benchmarks/studies.py seeds TRAIN_FLAGS...
    .venv/bin/python benchmarks/studies.py predict RUN TABLE

Each figure is of a whole command. Sixteen single launches are estimated from two. The first has to
compile, and the second finds its programs in the cache.
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd
from timing import command

SEEDS = 16


def seeds(scratch: str, flags: list[str]) -> None:
    """Prints the time of 16 seeds together, as a share of 16 cold and of 16 cached launches."""

    def launch(setting: str) -> float:
        folder = f"--config.checkpoint_dir={scratch}/{setting}"
        words = "train", *flags, f"--config.{setting}", folder
        return command(*words, HAIKU_MODELS_CACHE=scratch).seconds

    first, second = launch("random_seed=0"), launch("random_seed=1")
    together = launch(f"seeds={SEEDS}")
    print(f"One: {first:.1f} and {second:.1f} s. {SEEDS} together: {together:.1f} s, which is")
    cold, warm = SEEDS * first, first + (SEEDS - 1) * second
    print(
        f"{together / cold:.0%} of {SEEDS} cold launches, and {together / warm:.0%} with the cache."
    )


def predict(scratch: str, run: str, table: str) -> None:
    """Repeats the table's rows, and writes the predictions to a file."""
    frame, path = pd.read_csv(table), Path(scratch, "rows.csv")
    for rows in (250_000, 1_000_000):
        with path.open("w") as file:
            for start in range(0, rows, len(frame)):
                frame[: rows - start].to_csv(file, header=not start, index=False)
        cost = command("predict", run, path, f"--output={scratch}/out.csv")
        print(f"{rows:,} rows, {path.stat().st_size / 1e6:.0f} MB: {cost}")


def main() -> None:
    """Runs the chosen benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=("seeds", "predict"))
    arguments, rest = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.name == "seeds":
            seeds(scratch, rest)
        else:
            predict(scratch, *rest)


if __name__ == "__main__":
    main()
