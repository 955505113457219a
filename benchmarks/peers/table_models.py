"""CatBoost or RealMLP with its defaults, on a table that tables.py has split. Prints its RMSE.

table_models.py CatBoost|RealMLP GIVEN.csv TEST.csv TARGET
"""

import json
import sys
from typing import Any

import numpy as np
import pandas as pd


def inputs(paths: list[str], target: str) -> tuple[list[pd.DataFrame], list[str]]:
    """Both files' inputs, and the names of the text columns, in which a gap is a category."""
    frames = [pd.read_csv(path).drop(columns=target) for path in paths]
    texts = list(frames[0].select_dtypes(exclude="number"))
    filled = [frame.fillna(dict.fromkeys(texts, "missing")) for frame in frames]
    return [frame.astype(dict.fromkeys(texts, object)) for frame in filled], texts


def catboost(given: pd.DataFrame, y: Any, test: pd.DataFrame, texts: list[str]) -> Any:
    """Trains on every row, and predicts."""
    from catboost import CatBoostRegressor

    model = CatBoostRegressor(cat_features=texts, verbose=False, allow_writing_files=False)
    return model.fit(given, y).predict(test)


def realmlp(given: pd.DataFrame, y: Any, test: pd.DataFrame, texts: list[str]) -> Any:
    """Validates on a fifth of the rows. RealMLP takes no missing numbers: they get the median."""
    from pytabkit import RealMLP_TD_Regressor

    medians = given.median(numeric_only=True)
    model = RealMLP_TD_Regressor(device="cpu", random_state=0, n_threads=1)
    return model.fit(given.fillna(medians), y, cat_col_names=texts).predict(test.fillna(medians))


def main() -> None:
    """Prints JSON."""
    name, *paths, target = sys.argv[1:]
    (given, test), texts = inputs(paths, target)
    y, truth = (pd.read_csv(path)[target].to_numpy(float) for path in paths)
    predicted = {"CatBoost": catboost, "RealMLP": realmlp}[name](given, y, test, texts)
    print(json.dumps({"rmse": float(np.sqrt(np.mean((predicted - truth) ** 2)))}))


if __name__ == "__main__":
    main()
