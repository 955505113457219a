"""How often the default 90% intervals hold, on data that is scarce, repeated or new.

    .venv/bin/python benchmarks/interval_coverage.py FOLDER

FOLDER holds uci-concrete/data.txt.gz, as for uci.py.
"""

import argparse
import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from haiku_models.estimators import Regressor
from haiku_models.findings import DataWarning

Rows = tuple[Any, np.ndarray]
DRAWS = 10


def concrete(table: np.ndarray, count: int, copies: int, seed: int) -> tuple[Rows, Rows]:
    """Some rows to fit, each with its copies, and the other rows."""
    rows = np.random.default_rng(seed).permutation(table)
    given, new = np.tile(rows[:count], (copies, 1)), rows[count:]
    return (given[:, :-1], given[:, -1]), (new[:, :-1], new[:, -1])


def visits(column: str, seed: int) -> tuple[Rows, Rows]:
    """Ten rows for each of 300 values of a `column` that matters, and as many of other values."""
    generator = np.random.default_rng(seed)
    who = np.repeat(np.arange(600), 10)
    age = generator.uniform(20, 80, 600)[who]
    dose, noise = generator.normal(size=(2, len(who)))
    target = age / 20 + dose + 3 * generator.normal(size=600)[who] + noise / 2
    frame = pd.DataFrame({column: [f"n{index}" for index in who], "age": age, "dose": dose})
    return (frame[:3000], target[:3000]), (frame[3000:], target[3000:])


def measure(draw: Callable[[int], tuple[Rows, Rows]], seed: int) -> tuple[float, float]:
    """Returns the coverage of new rows, and the mean width over that of a normal interval."""
    given, (inputs, truth) = draw(seed)
    model = Regressor().fit(*given)
    lower, upper = model.predict_interval(inputs).T
    needed = 3.29 * np.sqrt(np.mean((model.predict(inputs) - truth) ** 2))
    return np.mean((lower <= truth) & (truth <= upper)), np.mean(upper - lower) / needed


def main() -> None:
    """Prints a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    table = np.loadtxt(parser.parse_args().folder / "uci-concrete/data.txt.gz")
    warnings.simplefilter("ignore", DataWarning)
    cases = {
        "50 rows of concrete": functools.partial(concrete, table, 50, 1),
        "150 rows of concrete, each twice": functools.partial(concrete, table, 150, 2),
        "300 generated patients; new patients": functools.partial(visits, "patient_id"),
        "300 generated shops; unseen shops": functools.partial(visits, "shop"),
    }
    print("| Data | Coverage | Worst draw | Width |\n|---|---|---|---|")
    for name, draw in cases.items():
        covered, widths = np.array([measure(draw, seed) for seed in range(DRAWS)]).T
        print(f"| {name} | {covered.mean():.2f} | {covered.min():.2f} | {widths.mean():.2f} |")


if __name__ == "__main__":
    main()
