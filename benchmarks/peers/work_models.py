"""A peer with its defaults, on a table that work_tables.py has split. Prints its score.

work_models.py CatBoost|HistGradientBoosting GIVEN.parquet TEST.parquet TARGET EXPOSURE
"""

import json
import sys
from typing import Any

import pandas as pd
from sklearn import metrics


def catboost(given: pd.DataFrame, y: Any, weights: Any, test: pd.DataFrame) -> Any:
    """A column of mostly distinct texts is a text feature, and any other text is a category."""
    from catboost import CatBoostRegressor

    names = list(given.select_dtypes(exclude="number"))
    texts = [name for name in names if given[name].nunique() > len(given) / 2]
    model = CatBoostRegressor(
        loss_function="RMSE" if weights is None else "Poisson",
        cat_features=[name for name in names if name not in texts],
        text_features=texts,
        verbose=False,
        allow_writing_files=False,
    )
    given, test = (frame.astype(dict.fromkeys(names, str)) for frame in (given, test))
    return model.fit(given, y, sample_weight=weights).predict(test)


def boosting(given: pd.DataFrame, y: Any, weights: Any, test: pd.DataFrame) -> Any:
    """For counts it takes the categories as they are. Otherwise skrub encodes the columns."""
    import skrub
    from sklearn.ensemble import HistGradientBoostingRegressor

    if weights is None:
        return skrub.tabular_pipeline("regression").fit(given, y).predict(test)
    model = HistGradientBoostingRegressor(loss="poisson", random_state=0)
    return model.fit(given, y, sample_weight=weights).predict(test)


def main() -> None:
    """Prints JSON: the Poisson deviance times 100 with an exposure, and else the RMSE."""
    name, *paths, target, exposure = sys.argv[1:]
    given, test = map(pd.read_parquet, paths)
    fit = {"CatBoost": catboost, "HistGradientBoosting": boosting}[name]
    y, truth = given.pop(target), test.pop(target)
    if exposure:
        weights, tested = given.pop(exposure), test.pop(exposure)
        predicted = fit(given, y / weights, weights, test) * tested
        score = 100 * metrics.mean_poisson_deviance(truth, predicted)
    else:
        score = metrics.root_mean_squared_error(truth, fit(given, y, None, test))
    print(json.dumps({"score": float(score)}))


if __name__ == "__main__":
    main()
