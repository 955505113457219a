"""The model for point clouds."""

from typing import Any

import numpy as np

from haiku_models.nets import points
from haiku_models.nets.case import Case, Padding, Permutation
from haiku_models.nets.cases import WIDTH, Build
from haiku_models.nets.entries.entry import REGRESSION, Entry


def _cases(build: Build) -> dict[str, Case]:
    def distance(source: Any, is_real: Any, target: Any) -> Any:
        moved = build({}, width=WIDTH, depth=1)(source, True)
        return points.chamfer_distance(moved, target, is_real)

    source, target = np.random.default_rng(0).normal(size=(2, 6, 3)).astype(np.float32)
    is_real = np.arange(6) < 4
    with_loss = Case(
        distance,
        (source[:5], is_real[:5], target),
        padding=Padding((np.where(is_real[:, None], source, target), is_real, target)),
        permutation=Permutation((0, 0, None)),
    )
    return {"with its loss": with_loss}


ENTRIES = {
    "point_mlp": Entry(
        "an MLP that moves each point of a cloud",
        "points",
        REGRESSION,
        lambda info, **arguments: points.PointMLP(**arguments),
        {"width": 128, "depth": 2},
        _cases,
    )
}
