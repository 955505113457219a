"""The real data sets that ship inside scikit-learn, as `builtin:NAME`."""

import pandas as pd

from haiku_models.data.tables.table import Table
from haiku_models.data.tables.typed import from_columns
from haiku_models.errors import check_choice

PREFIX = "builtin:"
NAMES = ("breast_cancer", "diabetes", "digits", "iris", "linnerud", "wine")


def read(path: str) -> Table:
    """Reads `builtin:NAME`, with features in their own units and classes by name."""
    from sklearn import datasets  # Takes over a second to import.

    name = path.removeprefix(PREFIX)
    check_choice("data.path", path, [PREFIX + known for known in NAMES])
    options = {"scaled": False} if name == "diabetes" else {}
    bunch = getattr(datasets, f"load_{name}")(as_frame=True, **options)
    columns = dict(bunch.frame.items())
    if "target" in columns and "target_names" in bunch:
        columns["target"] = pd.Series(bunch.target_names[bunch.target].astype(str))
    return from_columns(path, columns)


def usual_settings(path: str) -> dict[str, str]:
    """The `data.target` and `data.task` that a built-in set is meant for; none for a file."""
    if not path.startswith(PREFIX):
        return {}
    name = path.removeprefix(PREFIX)
    return {
        "target": "Weight,Waist,Pulse" if name == "linnerud" else "target",
        "task": "regression" if name in ("diabetes", "linnerud") else "classification",
    }
