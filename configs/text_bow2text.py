"""As text_graph2text, but the model sees only which words the graph has.

    haiku-models train --config=text_bow2text --config.data.path=WEBNLG_OR_JSON_LINES

WebNLG takes about 5 minutes on two CPU cores, to a validation loss of about 1.1.
"""

from ml_collections import ConfigDict

from haiku_models.config import base
from haiku_models.configs import text_graph2text


def get_config() -> ConfigDict:
    """Returns the recipe."""
    config = text_graph2text.get_config().unlock()
    settings = config.experiment_kwargs.config
    del settings["model"]
    settings.model = base.model_section("bow2text")
    return config.lock()
