"""Classifying the texts in a table, with a convolution and an LSTM.

    haiku-models train --config=text_cnn_lstm --config.data.path=TABLE [--config.data.target=COLUMN]

SST-2 takes about a minute on two CPU cores, to a test accuracy of about 80%.
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from haiku_models.config import base, rules
from haiku_models.data.text.spec import LabelledSpec


def get_config() -> ConfigDict:
    """Returns the recipe."""
    config = base.gradient_config("haiku_models.experiments.text_cnn_lstm:TextClassifier")
    settings = config.experiment_kwargs.config
    settings.data = base.section(LabelledSpec())
    settings.model = base.model_section("cnn_lstm")
    settings.init_from = placeholder(str)
    base.add_loss_keys(settings)
    settings.batch_size = 32
    settings.eval_batch_size = 128
    settings.ema_decay = 0.99
    settings.optimizer.learning_rate = 1e-3
    settings.optimizer.clip_norm = 1.0
    return rules.finish(config)
