"""A language model of a text file or a folder of them, with Transformer-XL.

    haiku-models train --config=text_transformer_xl --config.data.path=FILE
        [--config.data.tokenizer=words]

On two CPU cores, a megabyte of characters takes under 5 minutes, to a test loss of 1.8 on
Tiny Shakespeare. The Penn Treebank by words takes under 20, to a perplexity of about 92.
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from haiku_models.config import base, rules
from haiku_models.config.rules import Draft
from haiku_models.data.text.spec import CorpusSpec

_FOR_WORDS_OR_SUBWORDS = {
    "model.emb_dim": 192,
    "model.num_layers": 2,
    "model.dense_dim": 512,
    "model.dropout_prob": 0.1,
    "batch_size": 32,
    "optimizer.learning_rate": 2e-3,
}


def get_config() -> ConfigDict:
    """Returns the recipe."""
    config = base.language_config("haiku_models.experiments.text_transformer_xl:TextTransformerXL")
    settings = config.experiment_kwargs.config
    settings.data = base.section(CorpusSpec())
    settings.model = base.model_section("transformer_xl")
    settings.model.num_layers = 4
    settings.model.dense_dim = 448
    settings.model.dropout_prob = 0.0
    settings.fused_attention = placeholder(bool)
    settings.batch_size = 12
    settings.optimizer.learning_rate = 2e-3
    return rules.finish(config, _choose_size)


def _choose_size(draft: Draft) -> None:
    if draft["data.tokenizer"] != "characters":
        draft.suggest(_FOR_WORDS_OR_SUBWORDS)
