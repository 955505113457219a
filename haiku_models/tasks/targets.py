"""What is done alike for numbers and for classes: choosing their scoring, and scoring baselines."""

from collections.abc import Mapping
from typing import Any

from haiku_models.data.tables.targets import ClassTarget, Target
from haiku_models.tasks.classification import Classification
from haiku_models.tasks.regression import Regression
from haiku_models.training.experiment import mean_metrics


def task_of(target: Target) -> Any:
    """Returns the target's `Classification` or `Regression`."""
    return Classification(target) if isinstance(target, ClassTarget) else Regression(target)


def baseline_scores(task: Any, parts: Mapping[str, tuple[Any, Any]]) -> dict[str, dict[str, float]]:
    """Fits, calibrates and tests each baseline, on each part's inputs [N, D] and targets."""
    scores = {}
    for name, predict in task.baselines(*parts["train"]).items():
        inputs, truth = parts["validation"]
        metrics = task.validate(predict(inputs), truth)
        scores[name] = mean_metrics("validation", [metrics])
        if "test" in parts:
            inputs, truth = parts["test"]
            predicted = task.calibrate(predict(inputs), metrics)
            scores[name] |= mean_metrics("test", [task.score(predicted, truth)])
    return scores
