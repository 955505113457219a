"""Regression or classification on a table, with a Gated Linear Network.

    haiku-models train --config=table_gln [--config.data.path=FILE --config.data.target=COLUMN]

With no flags it trains on builtin:diabetes, in about 30 seconds on two CPU cores, to a test
RMSE under 60; a constant gets 74. That small, noisy table suits a linear model as well as any.
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from haiku_models.config import base, rules
from haiku_models.data.tables.spec import TableSpec


def get_config() -> ConfigDict:
    """Returns the recipe."""
    config = base.base_config("haiku_models.experiments.table_gln:TableGLN")
    settings = config.experiment_kwargs.config
    settings.data = base.section(TableSpec(target_encoding=True, target_limits=True))
    settings.init_from = placeholder(str)
    settings.model = base.model_section("gln")
    settings.batch_size = 16
    settings.ema_decay = 0.99  # Averages out the noise of the local rule's high learning rate.
    settings.optimizer.learning_rate = 1.5
    settings.optimizer.clip_norm = 1.0
    return rules.finish(config)
