"""One network that imitates a table's ensemble, in a fraction of its time (Hinton et al. 2015).

The student learns the ensemble's distributions, and no targets. So it takes over the ensemble's
calibration too: the ensemble has learnt from the validation rows, which would flatter a new one.

Axes: B batch, N rows, D encoded inputs, T targets.
"""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.config import resolve
from haiku_models.errors import UsageError, counted, require
from haiku_models.launch import job
from haiku_models.tasks.heads.regression import Gaussians
from haiku_models.tasks.supervised import Supervised
from haiku_models.tasks.table import TableInputs
from haiku_models.training.batches import TrainingSet
from haiku_models.training.experiment import Experiment
from haiku_models.training.selection import Checkpoint
from haiku_models.training.state import PyTree
from haiku_models.training.stored_run import StoredRun

_MODEL = {"num_members": 1, "dropout_rate": 0.0}
_STEPS = 4000
_SETTINGS = {"seeds": 1, "batch_size": 256, "accumulation_steps": 1}
_OPTIMIZER = {"decay_steps": None, "weight_decay": 0.01}
_SHOWN = ("rmse", "accuracy", "nll", "coverage")
_ENOUGH_ROWS = 1000
_COPIES = 2**18  # of rows, for the ensemble to label
_MOST_NUMBERS = 2**27
_MOST_SHARE_SWAPPED = 0.3
_VARIANCE_WEIGHT = 0.05


def check(teacher: Experiment) -> None:
    """Refuses a run that is no ensemble on a table."""
    task = teacher.task
    is_table = isinstance(task, Supervised) and isinstance(task.encoder, TableInputs)
    if not (is_table and "num_members" in teacher.config.get("model", {})):
        raise UsageError("distilled: expected a run of table_mlp with an ensemble as its model.")


def distilled(
    stored: StoredRun, teacher: Experiment, best: Checkpoint, rows: np.ndarray
) -> tuple[StoredRun, Checkpoint]:
    """Returns the run as if its model were the student, given encoded `rows` [N, D] to learn on."""
    task: Any = teacher.task
    least = min(task.encoder.data_info()["num_rows"] or _ENOUGH_ROWS, _ENOUGH_ROWS)
    expected = f"{least:,} readable rows or more, as the student knows only rows like them"
    require(len(rows) >= least, "distilled", expected, len(rows))
    inputs = _with_swaps(rows, list(task.encoder.inputs_by_column().values()))
    labels = teacher.map_examples(task.distribution, best.weights, inputs)

    class Student(type(teacher)):  # type: ignore[misc]
        def make_task(self) -> Supervised:
            task = super().make_task()
            task.training_set = TrainingSet({"inputs": inputs, "targets": labels})
            return task

        def loss(self, outputs: jax.Array, batch: PyTree) -> jax.Array:
            return _divergence(self.head.distribution(outputs), batch["targets"])

    run = copy.copy(stored)
    run.config = copy.deepcopy(stored.config)
    settings = run.config["experiment_kwargs"]["config"]
    settings |= _SETTINGS | {"training_steps": _STEPS}
    settings["model"] |= _MODEL
    settings["optimizer"] |= _OPTIMIZER
    config = resolve.from_stored(run.config)
    student = job.build(Student, "predict", config, stored_preprocessing=stored.preprocessing)
    with contextlib.closing(student):
        student.trainer.run_steps(0, _STEPS)
        student.trainer.check_state(_STEPS)
        (weights,) = student.trainer.weights()
    student.devices.release()
    return run, best._replace(weights=weights)


def comparison(count: int, before: Mapping[str, float], after: Mapping[str, float]) -> str:
    """Says what the ensemble's test metrics, `before`, become in the student's."""
    changes = (f"{key} {before[key]:.5g} to {after[key]:.5g}" for key in _SHOWN if key in before)
    return f"On the run's {counted(count, 'test row')}, distilling takes {', '.join(changes)}."


def _with_swaps(rows: np.ndarray, columns: list[Any]) -> np.ndarray:
    """Copies of `rows` in which some columns come from other rows, as new rows differ from old."""
    rng = np.random.default_rng(0)
    count = min(_COPIES, _MOST_NUMBERS // rows.shape[1])
    copies = rows[rng.integers(len(rows), size=count)]
    shares = rng.uniform(0, _MOST_SHARE_SWAPPED, count)
    for places in columns:
        swapped = np.flatnonzero(rng.random(count) < shares)
        donors = rng.integers(len(rows), size=len(swapped))
        copies[np.ix_(swapped, places)] = rows[np.ix_(donors, places)]
    return copies


def _divergence(student: PyTree, teacher: PyTree) -> jax.Array:
    """Returns [B, T], or for classes the cross-entropy [B]."""
    if not isinstance(teacher, Gaussians):
        return -jnp.sum(teacher * jnp.log(student + 1e-12), axis=1)
    std = jnp.sqrt(teacher.variance)
    spread = std * jnp.log(student.variance / teacher.variance) ** 2
    return (student.mean - teacher.mean) ** 2 / std + _VARIANCE_WEIGHT * spread
