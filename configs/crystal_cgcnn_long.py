"""CGCNN for 1,000 epochs, in the shape of its authors' formation-energy model.

    haiku-models train --config=crystal_cgcnn_long --config.data.path=FOLDER

Xie and Grossman (2018) reach a mean absolute error of 0.039 eV/atom with 28,046 training crystals.
This recipe aims at that figure, and has not been run.
"""

from ml_collections import ConfigDict

from haiku_models.configs import crystal_cgcnn


def get_config() -> ConfigDict:
    """Returns the recipe."""
    config = crystal_cgcnn.get_config()
    config.save_checkpoint_interval = 300.0
    settings = config.experiment_kwargs.config
    settings.data.validation_fraction = settings.data.test_fraction = 0.2
    settings.model.num_convs = 4
    settings.model.num_hidden_features = 32
    settings.batch_size = 256
    settings.epochs = 1000.0
    return config
