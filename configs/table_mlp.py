"""Regression or classification on a table, with a small ensemble of MLPs.

    haiku-models train --config=table_mlp [--config.data.path=FILE --config.data.target=COLUMN]

With no flags it trains on builtin:diabetes, in about 30 seconds on two CPU cores, to a test
RMSE under 60; a constant gets 74. That small, noisy table suits a linear model as well as any.
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import FieldReference, placeholder

from haiku_models.config import base, rules
from haiku_models.config.rules import Draft
from haiku_models.data.tables.spec import TableSpec
from haiku_models.errors import UsageError
from haiku_models.training.stored_run import StoredRun

_MODEL = "table_ensemble"
_OPTIMIZER = "muon_adam"
_ADAM_RATES = {
    "optimizer.learning_rate": 3e-3,
    "optimizer.weight_decay": 0.02,
}
_FOR_OTHER_MODELS = _ADAM_RATES | {
    "optimizer.name": "adamw",
    "optimizer.beta2": 0.99,
    "batch_size": 64,
    "ema_decay": None,
    "nll_beta": None,
}
_OTHER_ENSEMBLE = "mlp_ensemble"


def get_config() -> ConfigDict:
    """Returns the recipe."""
    config = base.gradient_config("haiku_models.experiments.table_mlp:TableMLP")
    settings = config.experiment_kwargs.config
    settings.data = base.section(TableSpec(target_encoding=True, target_limits=True))
    settings.init_from = placeholder(str)
    settings.regression_loss = placeholder(str)
    settings.nll_beta = FieldReference(0.8)
    settings.model = base.model_section(_MODEL)
    settings.max_embedded = FieldReference(1000)
    settings.batch_size = 256
    settings.ema_decay = 0.98
    settings.optimizer.name = _OPTIMIZER
    settings.optimizer.learning_rate = 0.02
    settings.optimizer.weight_decay = 0.1
    settings.optimizer.beta2 = 0.95
    settings.optimizer.clip_norm = 1.0
    return rules.finish(config, _choose_optimizer)


def _choose_optimizer(draft: Draft) -> None:
    """The recipe's values suit only its default model with its default optimiser."""
    if draft["init_from"] and draft.is_free("model.name"):
        _take_earlier_model(draft)
    if draft["model.name"] != _MODEL:
        draft.suggest(_FOR_OTHER_MODELS)
    elif draft["optimizer.name"] != _OPTIMIZER:
        draft.suggest(_ADAM_RATES)


def _take_earlier_model(draft: Draft) -> None:
    """Adopts `mlp_ensemble` if the `init_from` run has that model."""
    try:
        earlier = StoredRun(draft["init_from"]).config["experiment_kwargs"].get("config") or {}
    except UsageError:  # Loading the weights will report the error.
        return
    if earlier.get("model", {}).get("name") == _OTHER_ENSEMBLE:
        values = base.model_section(_OTHER_ENSEMBLE)
        draft.suggest({f"model.{key}": value for key, value in values.items()})
