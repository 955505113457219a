"""What the recipes for crystals share."""

from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import FieldReference

from haiku_models.config import base, own_models, sources
from haiku_models.config.rules import Draft

_PLAIN = {
    "graph.merge_equivalent": None,
    "regression_loss": "mae",
    "batch_size": 32,
    "optimizer.name": "adamw",
    "optimizer.learning_rate": 1e-2,
    "optimizer.weight_decay": 0.01,
    "optimizer.beta2": 0.99,
}
"""Settings that suit any network: it gets every atom, and gives one number for each target."""


def config(experiment: str, data: Any, model: str) -> ConfigDict:
    """Returns `graph_config` with the keys for crystals, from `supervised_config`'s arguments."""
    recipe = base.graph_config(experiment)
    settings = recipe.experiment_kwargs.config
    settings.data = base.section(data)
    settings.graph = ConfigDict({"max_neighbors": 12, "radius": 8.0, "step": 0.2})
    settings.graph.merge_equivalent = FieldReference(True)
    settings.model = base.model_section(model)
    settings.regression_loss = "laplace"
    settings.optimizer.name = "muon_adam"
    settings.optimizer.learning_rate = 5e-3
    settings.optimizer.weight_decay = 0.03
    settings.optimizer.beta2 = 0.95
    return recipe


def plain_for_own_code(draft: Draft) -> None:
    """Suggests `_PLAIN` for a user's network or experiment, which may ignore "atom_counts"."""
    is_our_experiment = str(draft.config.experiment).startswith(f"{sources.EXPERIMENTS}.")
    if own_models.is_own(draft["model.name"]) or not is_our_experiment:
        draft.suggest(_PLAIN)
