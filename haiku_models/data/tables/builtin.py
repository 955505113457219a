"""The real data sets that ship inside scikit-learn and Matplotlib, as `builtin:NAME`."""

from importlib import metadata

import numpy as np
import pandas as pd

import haiku_models
from haiku_models.data import cache
from haiku_models.data.tables.table import Table
from haiku_models.data.tables.typed import from_columns
from haiku_models.errors import check_choice

PREFIX = "builtin:"
NAMES = ("breast_cancer", "diabetes", "digits", "iris", "linnerud", "terrain", "wine")
_NUMBERS = {"diabetes": "target", "linnerud": "Weight,Waist,Pulse", "terrain": "elevation"}


def read(path: str) -> Table:
    """Reads `builtin:NAME`, with features in their own units and classes by name."""
    name = path.removeprefix(PREFIX)
    check_choice("data.path", path, [PREFIX + known for known in NAMES])
    # Either library takes longer to import than the rest of a launch does.
    library = "matplotlib" if name == "terrain" else "scikit-learn"
    key = f"{name} {metadata.version(library)} {haiku_models.__version__}"
    arrays = cache.get("builtin", key)
    if arrays is None:
        arrays = _terrain() if name == "terrain" else _of_scikit_learn(name)
        cache.put("builtin", key, arrays)
    return from_columns(path, {column: pd.Series(array) for column, array in arrays.items()})


def _terrain() -> dict[str, np.ndarray]:
    """Heights in metres on a grid over southern Vancouver Island, the mainland and the sea bed."""
    from matplotlib import cbook

    with np.load(cbook.get_sample_data("topobathy.npz", asfileobj=False)) as grid:
        longitude, latitude = np.meshgrid(grid["longitude"] - 360, grid["latitude"])
        arrays = {"longitude": longitude, "latitude": latitude, "elevation": grid["topo"]}
    return {name: array.ravel() for name, array in arrays.items()}


def _of_scikit_learn(name: str) -> dict[str, np.ndarray]:
    from sklearn import datasets

    options = {"scaled": False} if name == "diabetes" else {}
    bunch = getattr(datasets, f"load_{name}")(as_frame=True, **options)
    columns = {column: values.to_numpy() for column, values in bunch.frame.items()}
    if "target" in columns and "target_names" in bunch:
        columns["target"] = bunch.target_names[bunch.target].astype(str)
    return columns


def usual_settings(path: str) -> dict[str, str]:
    """The `data.target` and `data.task` that a built-in set is meant for; {} for a file."""
    if not path.startswith(PREFIX):
        return {}
    name = path.removeprefix(PREFIX)
    if name in _NUMBERS:
        return {"target": _NUMBERS[name], "task": "regression"}
    return {"target": "target", "task": "classification"}
