"""Choosing the loss of a regression, from the config or else from the training targets.

Axes: N training examples, T targets.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from haiku_models import findings
from haiku_models.data.dataset import Loaded
from haiku_models.data.examples import Examples
from haiku_models.data.tables import rounding
from haiku_models.data.tables.targets import LOG_LINKS, AnyTarget, ClassTarget, NumberTargets
from haiku_models.errors import UsageError, check_choice, listing, require
from haiku_models.tasks.heads import losses
from haiku_models.tasks.heads.losses import RegressionLoss

logger = findings.logger(__name__)

_LOSS_OF_KEY = {"quantile": "quantile", "tweedie_power": "tweedie"}
_LARGEST_COUNT = 100  # Whole numbers that are mostly above this, zeros aside, are amounts of money.


def given(config: Mapping[str, Any]) -> str | None:
    """The name of the loss that the config asks for, if any."""
    implied = (name for key, name in _LOSS_OF_KEY.items() if config.get(key) is not None)
    return config.get("regression_loss") or next(implied, None)


def from_config(config: Mapping[str, Any], name: str) -> RegressionLoss:
    """The loss called `name`, with the config's other keys."""
    keys = RegressionLoss._fields[1:]
    return RegressionLoss(name, **{key: config[key] for key in keys if config.get(key) is not None})


def check_config(config: Mapping[str, Any]) -> None:
    """Refuses impossible settings."""
    name = given(config)
    loss = from_config(config, name or "nll")
    check_choice("regression_loss", loss.name, losses.NAMES)
    require(0 <= loss.nll_beta <= 1, "nll_beta", "0 to 1", loss.nll_beta)
    require(0 < loss.quantile < 1, "quantile", "a share, such as 0.9", loss.quantile)
    require(1 < loss.tweedie_power < 2, "tweedie_power", "between 1 and 2", loss.tweedie_power)
    require(loss.outlier_rmses > 0, "outlier_rmses", "more than 0, or None", loss.outlier_rmses)
    for key, needed in _LOSS_OF_KEY.items():
        if config.get(key) is not None:
            require(name == needed, "regression_loss", f"{needed}, as {key} is set", name)
    data = config["data"]
    if data.get("exposure") is not None:
        if "regression_loss" not in config:
            raise UsageError("data.exposure: this recipe has no log link. Use table_mlp.")
        wanted = f"{listing(LOG_LINKS)} or None, as data.exposure is set"
        require(name in (None, *LOG_LINKS), "regression_loss", wanted, name)
    if data.get("exposure") is not None or loss.has_log_link:
        task = data.get("task")
        require(task != "classification", "data.task", "regression, for a log link", task)
        wanted = "None, as the loss has a log link"
        for key in ("target_transform", "target_bounds"):
            require(data.get(key) in (None, "none"), f"data.{key}", wanted, data.get(key))


def suggested(loaded: Loaded, *, finds_counts: bool) -> str | None:
    """Names a loss with a log link, if the training examples call for one."""
    train, target = loaded.learnt_from, loaded.target
    if not isinstance(target, NumberTargets):
        return None
    columns = [column[~np.isnan(column)] for column in train.targets.T]
    if train.exposure is not None:
        are_counts = all(map(_is_count, columns))
        has_zeros = any((column <= 0).any() for column in columns)
        name = "poisson" if are_counts else "tweedie" if has_zeros else "gamma"
        why = "there is an exposure"
    elif finds_counts and target.transform == "none" and all(map(_is_rare_count, columns)):
        name, why = "poisson", "the target is a rare count"
    else:
        return None
    logger.info("The loss is %s, as %s. regression_loss chooses another.", name, why)
    return name


def scaled(loaded: Loaded, loss: RegressionLoss) -> AnyTarget:
    """The target. For a log link it is checked, and scaled so that an output of 0 is its mean."""
    target = loaded.target
    if not loss.has_log_link:
        return target
    for part in loaded.parts.values():
        check_targets(part, target, loss)
    rates = loaded.learnt_from.as_rates()
    means = np.array(np.ma.average(np.ma.masked_invalid(rates.targets), 0, rates.weights))
    if not means.all():
        name = target.names[int(means.argmin())]
        raise UsageError(f"{rates.source}: {name!r} is 0 in every training row. Check data.target.")
    assert not isinstance(target, ClassTarget)
    return target.for_log_link(means)


def check_targets(examples: Examples, target: AnyTarget, loss: RegressionLoss) -> None:
    """Refuses a target that the `loss` cannot take."""
    if not loss.has_log_link:
        return
    is_gamma = loss.name == "gamma"
    are_refused = examples.targets <= 0 if is_gamma else examples.targets < 0
    for index, column in np.argwhere(are_refused)[:1]:
        advice = "tweedie allows 0" if is_gamma else "nll allows any number, but no exposure"
        raise UsageError(
            f"{examples.locate(examples.rows[index])}: the {loss.name} loss needs "
            f"{target.names[column]!r} to be {'above 0' if is_gamma else '0 or more'}, got "
            f"{examples.targets[index, column]:g}. Correct that, or change regression_loss: "
            f"{advice}."
        )


def _is_count(values: np.ndarray) -> bool:
    are_small = 2 * np.sum(values > _LARGEST_COUNT) <= np.sum(values > 0)
    return bool(are_small and rounding.are_whole(values))


def _is_rare_count(values: np.ndarray) -> bool:
    """Whole numbers that average under 1, where 0 is the commonest, then 1, then 2."""
    zeros, ones, twos = (np.sum(values == count) for count in range(3))
    are_counts = values.min() == 0 and values.mean() < 1 and rounding.are_whole(values)
    return bool(are_counts and zeros > ones > twos)
