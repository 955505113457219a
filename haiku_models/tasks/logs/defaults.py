"""The rules of `rl_offline`: defaults by the log, and by any environment."""

from haiku_models import findings
from haiku_models.config import env_names
from haiku_models.config.rules import Draft
from haiku_models.errors import UsageError
from haiku_models.rl import episode_counts, traits, tuning

logger = findings.logger(__name__)

_VALIDATIONS = 20
_DISCRETE = {"offline.actions": "discrete", "offline.caution": 0.01, "discount": 0.99}
# The best caution differs tenfold between logs. So caution falls, and validation picks the step.
_FIRST_CAUTION = 4  # times the caution of a run with no environment
_RELAXATION = 0.05
_DISCRETE_RELAXATION = 0.2


def find_environment(draft: Draft) -> None:
    """Suggests the environment that a Minari dataset names, if that can be made here."""
    if not draft["data.path"] or not draft.is_free("env.name"):
        return
    from haiku_models.tasks.logs import reading  # Reading a recipe does not need the extra.

    if env_id := reading.environment_id(draft["data"]):
        draft.suggest({"env.name": env_names.HOSTED + env_id})
        try:
            traits.traits_of(draft["env"])
        except UsageError as error:
            logger.warning("The log's environment, %s, cannot be made: %s", env_id, error)
            draft.suggest({"env.name": ""})


def choose(draft: Draft) -> None:
    """Suggests the agent for the actions, its networks, and how to validate it."""
    if not draft["data.path"]:  # `check_config` refuses that.
        return
    from haiku_models.tasks.logs import reading

    if draft["env.name"]:
        task = traits.traits_of(draft["env"])
    else:
        task = traits.traits_of_spaces(
            *reading.open_log(draft["data"]).spaces, draft["env.channels"]
        )
        if draft.config.best_model_eval_metric == "return":
            draft.config.best_model_eval_metric = ""
    if task.is_discrete:
        draft.suggest(_DISCRETE)
    if draft["env.name"] and draft.is_free("offline.caution"):
        first = round(_FIRST_CAUTION * draft["offline.caution"], 6)
        relaxation = _DISCRETE_RELAXATION if task.is_discrete else _RELAXATION
        draft.suggest({"offline.caution": first, "offline.relaxation": relaxation})
    if task.side:
        draft.suggest({"normalize_observations": task.is_off_scale})
    if task.has_pixels:
        draft.suggest({"optimizer.learning_rate": 1e-4, "minibatch_size": 32})
    if draft["init_from"]:
        tuning.fit_earlier_run(draft)
    interval = episode_counts.training_steps(draft) // _VALIDATIONS
    draft.suggest({"validation_interval": max(interval, 1)})
    if draft["env.name"] and episode_counts.is_slow(draft, task):
        logged_steps = reading.open_log(draft["data"]).step_count()
        episode_counts.fit_to_steps(draft, task, logged_steps, baselines=2)  # random and cloning
