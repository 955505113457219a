"""SchNet on crystals."""

import sys

from haiku_models import platform
from haiku_models.tasks.graphs import crystals
from haiku_models.training.gradient import GradientExperiment
from haiku_models.training.task import Task


class CrystalSchNet(GradientExperiment):
    """Predicts numbers or classes, of which any may be missing, from a crystal's structure."""

    VALIDATIONS_A_RUN = 25

    def make_task(self) -> Task:
        return crystals.task(self)

    def default_steps(self) -> int:
        return crystals.default_steps(self)


if __name__ == "__main__":
    platform.main(CrystalSchNet, sys.argv)
