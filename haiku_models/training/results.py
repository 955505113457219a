"""Ending a run: choosing the final weights, testing them, and putting result.json together."""

import functools
import logging
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from haiku_models.runs import intervals
from haiku_models.runs.metrics import by_seed, mean_metrics
from haiku_models.training.experiment import Experiment
from haiku_models.training.selection import Checkpoint

logger = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """How a run ended."""

    best_checkpoints: list[Checkpoint]
    result: dict[str, Any]  # the content of result.json
    final_rows: list[dict[str, float]]  # for metrics.jsonl, at the last step
    final_by_seed: Mapping[str, list[float]]  # for seeds.jsonl


def final_checkpoints(
    experiment: Experiment, last_step: int
) -> tuple[list[Checkpoint], list[Checkpoint]]:
    """Returns each seed's best weights, calibrated, and any that had yet to be validated.

    The latter are from a last step between two validations. They stay out of the trainer's
    selection, so that a run that is later lengthened equals an unbroken one.
    """
    selection = experiment.trainer.selection
    best_checkpoints = selection.best
    candidates = []
    if selection.step != last_step or not best_checkpoints:
        candidates = experiment.trainer.validate(last_step, experiment.validate)
        best_checkpoints = selection.after(candidates)
    if _is_scored_by_task(experiment):
        calibrate = experiment.task.calibration
        best_checkpoints = [b._replace(calibration=calibrate(b.weights)) for b in best_checkpoints]
    return best_checkpoints, candidates


def conclude(experiment: Experiment, last_step: int) -> Outcome:
    """Tests each seed's best weights."""

    def test_last(seed_index: int) -> Mapping[str, float]:
        return experiment.test(Checkpoint(last_step, experiment.trainer.weights()[seed_index], {}))

    best_checkpoints, candidates = final_checkpoints(experiment, last_step)
    rows = []
    last_by_seed = {}
    if candidates:
        rows.append(mean_metrics("validation", [candidate.metrics for candidate in candidates]))
        last_by_seed = by_seed("validation", [candidate.metrics for candidate in candidates])
    tests = [
        {
            **experiment.test(best),
            **experiment.task.final_metrics(functools.partial(test_last, index)),
        }
        for index, best in enumerate(best_checkpoints)
    ]
    rows.append(mean_metrics("test", tests))

    def metrics(seeds: slice) -> dict[str, float]:
        validation = mean_metrics("validation", [best.metrics for best in best_checkpoints[seeds]])
        return mean_metrics("test", tests[seeds]) | validation

    result: dict[str, Any] = {
        "step": max(best.step for best in best_checkpoints),
        "metrics": metrics(slice(None)),
        "last_step": last_step,
        "stopped_early": experiment.trainer.has_stopped_early,
        "baselines": experiment.baselines(),
    }
    importances = _is_scored_by_task(experiment) and experiment.task.importances(best_checkpoints)
    if importances:
        result["importances"] = importances
    _explain_undefined(result["metrics"])
    if len(best_checkpoints) > 1:
        seeds = zip(experiment.seeds, best_checkpoints, strict=True)
        result["seeds"] = [
            {"seed": seed, "step": best.step, "metrics": metrics(slice(index, index + 1))}
            for index, (seed, best) in enumerate(seeds)
        ]
        result["intervals"] = intervals.of_metrics([seed["metrics"] for seed in result["seeds"]])
    return Outcome(best_checkpoints, result, rows, last_by_seed)


def _is_scored_by_task(experiment: Experiment) -> bool:
    """An experiment that scores itself may have outputs that its task cannot read."""
    return not (experiment.overrides("validate") or experiment.overrides("test"))


def _explain_undefined(metrics: Mapping[str, float]) -> None:
    for name, value in metrics.items():
        part, _, short = name.partition("/")
        if short.startswith("roc_auc") and math.isnan(value):
            logger.warning(
                "%s is not defined, as the %s part holds only one class. Give it more examples, "
                "or another data.split_seed.",
                name,
                part,
            )
