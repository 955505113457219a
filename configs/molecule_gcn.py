"""Regression or classification on molecules, with a graph convolutional network.

    haiku-models train --config=molecule_gcn --config.data.path=TABLE --config.data.target=COLUMNS
        [--config.data.split=scaffold]

TABLE has a column of SMILES. ESOL takes half a minute on a CPU, to a test RMSE of about 0.9 on its
scaffold split.
"""

from ml_collections import ConfigDict

from haiku_models.config import base, rules
from haiku_models.data.graphs.spec import GraphSpec


def get_config() -> ConfigDict:
    """Returns the recipe."""
    config = base.graph_config("haiku_models.experiments.molecule_gcn:MoleculeGCN")
    settings = config.experiment_kwargs.config
    settings.data = base.section(GraphSpec(skip_corrupt=True))
    settings.model = base.model_section("sparse_gcn")
    settings.regression_loss = "huber"
    settings.batch_size = 64
    settings.ema_decay = 0.99
    settings.optimizer.learning_rate = 5e-3
    settings.optimizer.weight_decay = 0.05
    return rules.finish(config)
