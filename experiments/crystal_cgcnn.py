"""CGCNN on crystals."""

import sys

from haiku_models import platform
from haiku_models.data.crystals.dataset import Crystals
from haiku_models.tasks.graphs.crystals import CrystalEncoder
from haiku_models.tasks.graphs.encoder import models
from haiku_models.tasks.supervised import Supervised
from haiku_models.training.gradient import GradientExperiment
from haiku_models.training.task import Task


class CrystalCGCNN(GradientExperiment):
    """Predicts numbers or classes, of which any may be missing, from a crystal's structure."""

    VALIDATIONS_A_RUN = 25

    def make_task(self) -> Task:
        return Supervised(self, Crystals, CrystalEncoder, models("crystal"))

    def default_steps(self) -> int:
        """30 epochs of 2,000 crystals; more of fewer, and fewer of more."""
        count = self.num_examples or 1
        epochs = max(30 * (2000 / count) ** 0.18, 15)
        return max(int(round(epochs * count / self.config.batch_size, -2)), 1000)


if __name__ == "__main__":
    platform.main(CrystalCGCNN, sys.argv)
