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
_FOR_RARE_EVENTS = {"batch_size": 1024, "optimizer.learning_rate": 0.01, "ema_decay": 0.995}
_ENSEMBLES = _MODEL, "mlp_ensemble"


def get_config() -> ConfigDict:
    """Returns the recipe."""
    config = base.gradient_config("haiku_models.experiments.table_mlp:TableMLP")
    settings = config.experiment_kwargs.config
    settings.data = base.section(TableSpec(target_encoding=True, target_limits=True))
    settings.init_from = placeholder(str)
    base.add_loss_keys(settings)
    settings.nll_beta = FieldReference(0.5)
    settings.outlier_rmses = FieldReference(2.0)
    settings.cross_fit = FieldReference(True)
    settings.reference_steps = placeholder(int)
    settings.regression_patience = placeholder(int)
    settings.input_penalty = FieldReference(0.3)
    settings.model = base.model_section(_MODEL)
    settings.model.update(hidden_sizes=(96, 96, 96), num_members=8, linear_path=True)
    settings.model.update(frequency_scales=(0.05, 1.5), num_bins=48, reference_rows=8000)
    settings.max_embedded = FieldReference(1000)
    settings.batch_size = 256
    settings.ema_decay = 0.98
    settings.optimizer.name = _OPTIMIZER
    settings.optimizer.learning_rate = 0.03
    settings.optimizer.weight_decay = 0.1
    settings.optimizer.beta2 = 0.95
    settings.optimizer.clip_norm = 1.0
    return rules.finish(
        config,
        _choose_optimizer,
        _lessen_noise,
        _slow_long_runs,
        _stop_once_overfitted,
        _keep_a_given_validation_part,
    )


def _choose_optimizer(draft: Draft) -> None:
    """The recipe's values suit only its default model with its default optimiser."""
    if draft["init_from"] and draft.is_free("model.name"):
        _take_earlier_model(draft)
    if draft["model.name"] != _MODEL:
        draft.suggest(_FOR_OTHER_MODELS)
    elif draft["optimizer.name"] != _OPTIMIZER:
        draft.suggest(_ADAM_RATES)


def _take_earlier_model(draft: Draft) -> None:
    """Adopts the ensemble of the `init_from` run, with its sizes."""
    try:
        earlier = StoredRun(draft["init_from"]).config["experiment_kwargs"].get("config") or {}
    except UsageError:  # Loading the weights will report the error.
        return
    model = earlier.get("model", {})
    if model.get("name") in _ENSEMBLES:
        values = {**base.model_section(model["name"]), **model}
        for key in {*draft["model"]} - {*values}:
            if draft.is_free(f"model.{key}"):
                del draft["model"][key]
        draft.suggest(
            {f"model.{key}": tuple(v) if isinstance(v, list) else v for key, v in values.items()}
        )


def _lessen_noise(draft: Draft) -> None:
    """Events may be rare, and a batch's gradient says little unless it has a few dozen."""
    if draft["data.exposure"] is not None or draft["regression_loss"] in ("poisson", "tweedie"):
        draft.suggest(_FOR_RARE_EVENTS)


def _slow_long_runs(draft: Draft) -> None:
    """The recipe's rate is for a short run. A rate that the user or a rule has chosen stands."""
    if draft.is_free("optimizer.learning_rate"):
        draft.suggest({"reference_steps": 1200})


def _stop_once_overfitted(draft: Draft) -> None:
    """A noisy table is best early. The patience suits only the default length and validations."""
    lengths = draft.config.training_steps, draft["epochs"], draft["validation_interval"]
    is_usual = draft["model.name"] == _MODEL and draft.config.best_model_eval_metric == "loss"
    if is_usual and lengths == (None, None, None) and draft["optimizer.decay_steps"] is None:
        draft.suggest({"regression_patience": 6})


def _keep_a_given_validation_part(draft: Draft) -> None:
    """A validation part of a given size is held out. With `init_from`, that run decides."""
    if not (draft.is_free("data.validation_fraction") or draft["init_from"]):
        draft.suggest({"cross_fit": False})
