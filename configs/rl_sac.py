"""Soft actor-critic, for continuous actions. Of our agents, it needs the fewest steps.

    haiku-models train --config=rl_sac [--config.env.name=gymnasium:Hopper-v5]

With no flags it trains on Pendulum-v1, in under a minute on two CPU cores, to a test return of
about -140. It needs the `rl` extra.
"""

from ml_collections import ConfigDict

from haiku_models.config import base
from haiku_models.config.rules import Draft
from haiku_models.hardware import backends
from haiku_models.rl import tuning
from haiku_models.rl.traits import Traits
from haiku_models.rl.transitions import rollout_size

_PLAIN = {"model.norm": "layer", "sac.temperature": 0.1}
# After XQC (Palenicek et al. 2025). Values lie from -5 to 5, so the temperature starts low.
_CATEGORICAL = {
    "model.norm": "batch_first",
    "normalize_rewards": True,
    "sac.atoms": 51,
    "sac.policy_delay": 3,
    "sac.temperature": 0.01,
    "sac.target_entropy": -0.5,
}
_SHORT = {"model.hidden_sizes": (192, 192), "replay.updates": 64}
_LARGE = {"model.hidden_sizes": (512, 512, 512), "sac.atoms": 101, "optimizer.learning_rate": 3e-4}
# FlashSAC's sizes: two updates for each step of all environments.
_WIDE = {"batch_size": 1024, "rollout_length": 8, "minibatch_size": 2048, "replay.updates": 16}


def get_config() -> ConfigDict:
    """Returns the recipe."""
    config = tuning.soft_actor_config("haiku_models.experiments.rl_sac:SACExperiment")
    settings = config.experiment_kwargs.config
    settings.normalize_observations = True
    settings.sac = base.soft_actor_section()
    return tuning.finish(config, _choose)


def _choose(draft: Draft, task: Traits) -> None:
    steps = tuning.for_soft_actor(draft, task)
    if task.side or draft["model.name"] != "rl_mlp":
        draft.suggest(_PLAIN)
    else:
        draft.suggest(_CATEGORICAL)
        if draft["model.norm"] == "batch_first":
            draft.suggest({"model.unit_weights": True})
        _choose_sizes(draft, task, steps)
    # Values spread back by a step each time that the targets catch up, and a short run has few
    # such times. With a norm, the critics stay stable when the targets catch up sooner.
    updates = max(steps * draft["replay.updates"] // max(rollout_size(draft), 1), 1)
    draft.suggest({"sac.tau": min(max(round(4000 / updates, 3), 0.005), 0.05)})


def _choose_sizes(draft: Draft, task: Traits, steps: int) -> None:
    """Spends more on each step where steps are few, or where an accelerator does the sums."""
    if task.is_toy:
        return
    if not backends.is_accelerated():
        draft.suggest(_SHORT if steps < tuning.LONG_REPLAY_BUDGET else {})
        return
    draft.suggest(_LARGE)
    if not (tuning.suits_thousands(draft, task) and draft.suggest_together(_WIDE)):
        draft.suggest_together({"batch_size": 4, "minibatch_size": 256, "replay.updates": 64})
