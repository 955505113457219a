"""Describing a graph of triples in words, with a graph network and Transformer-XL.

    haiku-models train --config=text_graph2text --config.data.path=WEBNLG_OR_JSON_LINES

WebNLG takes about 6 minutes on two CPU cores, to a validation loss of about 1.1. Without the
graphs, which model.name=transformer_xl leaves out, it is 1.5.
"""

from ml_collections import ConfigDict

from haiku_models.config import base, rules
from haiku_models.data.text.spec import TriplesSpec


def get_config() -> ConfigDict:
    """Returns the recipe."""
    config = base.language_config("haiku_models.experiments.text_graph2text:GraphToText")
    settings = config.experiment_kwargs.config
    settings.data = base.section(TriplesSpec())
    settings.model = base.model_section("graph2text")
    settings.batch_size = 32
    settings.eval_batch_size = 64
    settings.eval_memory_length = 64
    settings.optimizer.learning_rate = 2e-3
    return rules.finish(config)
