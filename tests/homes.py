"""A table with a column of each kind, and a small run on it that has an exposure."""

import numpy as np
import pandas as pd
import table_runs

import haiku_models as hm

TOWNS = ["Leeds", "York", "Hull", *(f"village {index}" for index in range(9))]


def table(count, seed):
    """The column "std" has the name of an output."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "size": rng.uniform(30, 200, count).round(1),
            "garden": np.where(rng.random(count) < 0.2, -7, rng.uniform(0, 50, count).round(2)),
            "town": rng.choice(TOWNS, count),
            "heated": rng.choice(["yes", "no", ""], count),
            "viewed": pd.Timestamp("2021-01-01")
            + pd.to_timedelta(rng.integers(0, 10**8, count), "s"),
            "std": rng.integers(1, 9, count),
            "years": rng.uniform(0.5, 2, count).round(2),
        }
    )
    rate = frame["size"] / 20 + 3 * (frame.town == "York") + 4 * (frame.viewed.dt.hour < 12)
    return frame.assign(y=rng.poisson(rate * frame.years))


def train(folder):
    """Returns the run's path. Its data stays in the `folder`."""
    table(600, 0).to_parquet(folder / "houses.parquet")
    settings = table_runs.SETTINGS | {"data.path": str(folder / "houses.parquet")}
    settings |= {"data.exposure": "years", "data.missing": "-7", "data.split": "random"}
    hm.train("table_mlp", settings | {"checkpoint_dir": str(folder / "run")}, devices=1)
    return folder / "run"
