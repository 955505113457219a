"""Regression or classification on crystals, with CGCNN.

    haiku-models train --config=crystal_cgcnn --config.data.path=FOLDER

FOLDER holds CIF or POSCAR files and an id_prop.csv. On two CPU cores, 22,000 of the Materials
Project's crystals take 22 minutes, to a test error of 0.07 eV/atom in formation energy.
"""

from ml_collections import ConfigDict

from haiku_models.config import base
from haiku_models.data.graphs.spec import GraphSpec


def get_config() -> ConfigDict:
    """Returns the recipe."""
    config = base.graph_config("haiku_models.experiments.crystal_cgcnn:CrystalCGCNN")
    settings = config.experiment_kwargs.config
    settings.data = base.section(GraphSpec())
    settings.graph = ConfigDict({"max_neighbors": 12, "radius": 8.0, "step": 0.2})
    settings.model = base.model_section("cgcnn")
    settings.regression_loss = "mae"
    settings.batch_size = 32
    settings.optimizer.learning_rate = 1e-2
    settings.optimizer.weight_decay = 0.01
    return config.lock()
