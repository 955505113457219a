"""Moving a source cloud onto a target, by descending the Chamfer distance between them.

Axes: B rows of the batch on this device, D coordinates.
"""

import functools
import sys

import jax

from haiku_models import platform
from haiku_models.nets.points import squared_distances
from haiku_models.tasks.points import PointClouds
from haiku_models.training.gradient import GradientExperiment
from haiku_models.training.state import AXIS, PyTree
from haiku_models.training.task import Task


class ChamferRegression(GradientExperiment):
    """Each device moves its own points, and looks for their nearest among those of all devices."""

    VALIDATIONS_A_RUN = 20

    def make_task(self) -> Task:
        return PointClouds(self)

    def loss(self, outputs: jax.Array, batch: PyTree) -> jax.Array:
        whole = functools.partial(jax.lax.all_gather, axis_name=AXIS, tiled=True)
        targets = batch["targets"]
        weights = (batch["input_weights"], batch["target_weights"])
        there = squared_distances(outputs, whole(targets), whole(weights[1]) > 0)
        back = squared_distances(targets, whole(outputs), whole(weights[0]) > 0)
        return weights[0] * there + weights[1] * back


if __name__ == "__main__":
    platform.main(ChamferRegression, sys.argv)
