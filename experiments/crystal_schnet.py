"""SchNet on crystals."""

import sys

from haiku_models import platform
from haiku_models.experiments.crystal_cgcnn import CrystalCGCNN


class CrystalSchNet(CrystalCGCNN):
    """CGCNN's data and loss. The recipe's `model.name` makes the model `nets.SchNet`."""


if __name__ == "__main__":
    platform.main(CrystalSchNet, sys.argv)
