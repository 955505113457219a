"""CGCNN (Xie and Grossman 2018) on crystals.

`GradientExperiment` transforms `forward`, and training/objective.py takes `jax.grad` of `loss`.
training/program.py runs that update under `jax.pmap`, with the state donated. For another loss,
subclass this experiment and override `loss`, as docs/architecture.md shows.

Axes: B crystals, T targets, E ensemble members, O outputs.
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

    VALIDATIONS_PER_RUN = 25
    task: Supervised

    def make_task(self) -> Supervised:
        """`Crystals` reads the structures into graphs, and `CrystalEncoder` packs each batch."""
        return Supervised(self, Crystals, CrystalEncoder, models("crystal"))

    def forward(self, inputs: PyTree, is_training: bool) -> jax.Array:
        """Maps a pack of atoms and bonds, as `nets.CGCNN` takes it, to outputs [B, O].

        The targets take turns along O: a mean and a raw scale for each, or a target's logits.
        With `regression_loss` mse, mae or huber there is no scale. An ensemble gives [B, E, O].
        """
        cgcnn = self.task.build_model()  # `config.model`: by default a `nets.CGCNN`
        return cgcnn(inputs, is_training and not self.config.freeze_backbone)

    def loss(self, outputs: jax.Array, batch: PyTree) -> Loss:
        """The absolute error [B, T] of standardised "targets" [B, T], with a learned scale.

        For classes it is cross-entropy. Missing targets and padding have "weights" [B, T] of 0, so
        another loss must return `Loss(values, batch["weights"])`.
        """
        return self.head.loss(outputs, batch)  # tasks/heads/separate.py

    def default_steps(self) -> int:
        """30 epochs for 2,000 crystals; more for a smaller set, and fewer for a larger one.

        Merging equivalent sites makes an epoch several times cheaper, and triples the epochs.
        """
        count = self.batches.size  # of training examples
        epochs = max(30 * (2000 / count) ** 0.18, 15)
        if self.task.fitted["featurisation"].get("merge_equivalent"):
            epochs *= 3
        return max(int(round(epochs * count / self.config.batch_size, -2)), 1000)


if __name__ == "__main__":
    platform.main(CrystalCGCNN, sys.argv)
