"""CGCNN (Xie and Grossman 2018) on crystals.

`GradientExperiment` (training/gradient.py) transforms `forward` and differentiates `loss`.
training/program.py runs that update under `jax.pmap`, with the state donated. For another loss,
subclass this experiment and override `loss`.

Axes: B crystals, T targets, O outputs.
"""

import sys

import jax

from haiku_models import platform
from haiku_models.data.crystals.dataset import Crystals
from haiku_models.tasks.graphs.encoder import CrystalEncoder, models
from haiku_models.tasks.supervised import Supervised
from haiku_models.training.gradient import GradientExperiment, Loss
from haiku_models.training.state import PyTree


class CrystalCGCNN(GradientExperiment):
    """Predicts numbers or classes, of which any may be missing, from a crystal's structure."""

    VALIDATIONS_A_RUN = 25
    task: Supervised

    def make_task(self) -> Supervised:
        """`Crystals` reads the structures into graphs, and `CrystalEncoder` packs each batch."""
        return Supervised(self, Crystals, CrystalEncoder, models("crystal"))

    def forward(self, inputs: PyTree, is_training: bool) -> jax.Array:
        """Maps a pack of atoms and bonds to outputs [B, O]."""
        cgcnn = self.task.build_model()  # `nets.CGCNN`, with the config's `model` keys
        return cgcnn(inputs, is_training and not self.config.freeze_backbone)

    def loss(self, outputs: jax.Array, batch: PyTree) -> Loss:
        """Compares outputs with standardised "targets" [B, T], whose "weights" are 0 if missing.

        By default that is the absolute error, with a learned scale; for classes, cross-entropy.
        """
        return self.head.loss(outputs, batch)  # tasks/heads/separate.py

    def default_steps(self) -> int:
        """30 epochs for 2,000 crystals; more for a smaller set, and fewer for a larger one.

        Merging equivalent sites makes an epoch several times cheaper, and triples the epochs.
        """
        count = self.batches.size
        epochs = max(30 * (2000 / count) ** 0.18, 15)
        if self.task.fitted["featurisation"].get("merge_equivalent"):
            epochs *= 3
        return max(int(round(epochs * count / self.config.batch_size, -2)), 1000)


if __name__ == "__main__":
    platform.main(CrystalCGCNN, sys.argv)
