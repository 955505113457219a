"""Regression or classification on a table, with a small ensemble of MLPs.

    haiku-models train --config=table_mlp [--config.data.path=FILE --config.data.target=COLUMN]

With no flags it trains on builtin:diabetes, in about 30 seconds on two CPU cores, to a test
RMSE under 60; a constant gets 80. That small, noisy table suits a linear model as well as any.
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from haiku_models.config import base
from haiku_models.data.tables.spec import TableSpec


def get_config() -> ConfigDict:
    """Returns the recipe."""
    config = base.gradient_config("haiku_models.experiments.table_mlp:TableMLP")
    settings = config.experiment_kwargs.config
    settings.data = base.section(TableSpec())
    settings.init_from = placeholder(str)
    settings.regression_loss = placeholder(str)
    settings.model = base.model_section("mlp_ensemble")
    settings.batch_size = 64
    settings.optimizer.learning_rate = 3e-3
    settings.optimizer.weight_decay = 0.02
    settings.optimizer.beta2 = 0.99
    settings.optimizer.clip_norm = 1.0
    return config.lock()
