"""A graph convolutional network on molecules."""

import sys

import jax

from haiku_models import platform
from haiku_models.data.molecules.dataset import Molecules
from haiku_models.tasks.graphs.encoder import MoleculeEncoder, models
from haiku_models.tasks.supervised import Supervised
from haiku_models.training.gradient import GradientExperiment
from haiku_models.training.state import PyTree


class MoleculeGCN(GradientExperiment):
    """Either model is evaluated in the sparse form, whose memory is linear in the atoms."""

    VALIDATIONS_PER_RUN = 25
    task: Supervised

    def make_task(self) -> Supervised:
        return Supervised(self, Molecules, MoleculeEncoder, models("molecule"))

    def default_steps(self) -> int:
        """About 50 epochs, within limits that suit small and large tables."""
        return self.steps_of_epochs(50, 3000, 50_000)

    def forward(self, inputs: PyTree, is_training: bool) -> jax.Array:
        as_sparse = self.config.model.name == "pad_gcn" and "graph_idx" in inputs
        model = self.task.build_model(name="sparse_gcn") if as_sparse else self.task.build_model()
        return model(inputs, is_training and not self.config.freeze_backbone)


if __name__ == "__main__":
    platform.main(MoleculeGCN, sys.argv)
