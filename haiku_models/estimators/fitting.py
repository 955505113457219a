"""Training a table recipe with no run folder, and predicting from what that leaves in memory.

Axes: N rows, D encoded inputs.
"""

import collections
import dataclasses
import functools
import itertools
import json
import os
import sys
import threading
import traceback
import types
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from ml_collections import ConfigDict

from haiku_models import api, findings
from haiku_models.config import loading, resolve
from haiku_models.data import in_memory
from haiku_models.data.examples import Examples
from haiku_models.data.tables.dataset import Tables
from haiku_models.data.tables.plain_rows import Cells
from haiku_models.data.tables.targets import LOG_LINKS
from haiku_models.errors import UsageError, counted
from haiku_models.launch import job
from haiku_models.runs import files
from haiku_models.runs.metrics import mean_metrics
from haiku_models.tasks import baselines
from haiku_models.tasks.supervised import Supervised
from haiku_models.training import results
from haiku_models.training.experiment import Experiment
from haiku_models.training.selection import Checkpoints
from haiku_models.training.state import PyTree
from haiku_models.training.stored_run import StoredRun

_CACHE_SIZE = 4  # Folds have two sizes, for training and for predicting. Each entry keeps its rows.

_compiled: collections.OrderedDict[str, Experiment] = collections.OrderedDict()
_lock = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Fitted:
    """What a run folder would hold, as plain values and NumPy arrays."""

    config: Mapping[str, Any]
    preprocessing: Mapping[str, Any]
    best_checkpoints: Checkpoints

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def read(self, rows: pd.DataFrame) -> Examples:
        """Encodes rows that have the training columns' names."""
        with findings.collected(is_logged=False) as found:
            examples = self._task.dataset.read(in_memory.labelled(rows, "X"), labelled=False)
        for row, error in examples.errors.items():
            raise UsageError(f"X, row {row}, column {error}.")
        _warn([*found, *_summarised(examples.notes)])
        return examples

    def read_plain(self, cells: Cells) -> Examples | None:
        """As `read`, but quickly. Returns None if any cell needs `read`."""
        dataset = self._task.dataset
        examples = dataset.read_plain(cells) if isinstance(dataset, Tables) else None
        _warn(_summarised(examples.notes) if examples else [])
        return examples

    def predict(
        self, examples: Examples, level: float | None, exposure: np.ndarray | None = None
    ) -> tuple[Any, PyTree]:
        """Returns the head and its calibrated distributions, with intervals at `level`."""
        if exposure is not None and self.preprocessing["regression_loss"] not in LOG_LINKS:
            raise UsageError("exposure: the model was fitted with none. Give it to fit as well.")
        task = self._task
        exposure = examples.exposure if exposure is None else exposure
        checkpoints = self.best_checkpoints
        if level is not None:
            checkpoints = task.at_level(checkpoints, level)
        return task.head, task.distributions(checkpoints, examples.inputs, exposure)

    def explain(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Returns the columns of `haiku-models explain`."""
        return pd.DataFrame(self._task.explainer(self.best_checkpoints).of_rows(self.read(rows)))

    @functools.cached_property
    def _task(self) -> Supervised:
        """The task, ready to predict."""
        config = ConfigDict(self.config)
        cls = loading.load_class(config.experiment)
        experiment = job.build(cls, "predict", config, stored_preprocessing=self.preprocessing)
        task = experiment.task
        assert isinstance(task, Supervised)
        _share_compiled(experiment, np.empty(len(task.encoder.directions())))
        return task


def fit(
    recipe: str,
    settings: Mapping[str, Any],
    table: pd.DataFrame,
    folder: str | os.PathLike[str] | None,
) -> Fitted:
    """Trains on `table`. With a `folder`, it is an ordinary run, and sets any earlier run aside."""
    if folder is not None:
        given = {**settings, "checkpoint_dir": folder}
        with findings.muted():
            result = api.train(recipe, given, restart=True, data=table)
        stored = StoredRun(os.fspath(result))
        fitted = Fitted(stored.config, stored.preprocessing, stored.best_checkpoints())
        found = result["warnings"]
    else:
        with findings.collected(is_logged=False) as found:
            fitted = _fit_in_memory(
                recipe, {**settings, "data.path": in_memory.labelled(table, "X")}
            )
    _warn(found)
    return fitted


def _fit_in_memory(recipe: str, settings: Mapping[str, Any]) -> Fitted:
    prepared = job.prepare(resolve.resolve(recipe, settings))
    experiment = prepared.experiment
    assert experiment is not None
    _share_compiled(experiment, experiment.data)
    progress = types.SimpleNamespace(global_step=0)
    experiment.train_loop(prepared.jaxline_config(), progress, ())
    best_checkpoints, _ = results.final_checkpoints(experiment, progress.global_step)
    task = experiment.task
    assert isinstance(task, Supervised)
    metrics = mean_metrics("validation", [best.metrics for best in best_checkpoints])
    constant = baselines.of_constant(task.head, task.loaded)
    results.warn_if_no_better(metrics, {"constant": constant})
    return Fitted(files.plain(prepared.config), task.preprocessing(), best_checkpoints)


def _warn(texts: Sequence[str]) -> None:
    """Raises each finding as a warning, at the line that called into this package."""
    if not texts:
        return
    package = str(Path(findings.__file__).parent)
    stack = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    inside = len(list(itertools.takewhile(lambda file: file.startswith(package), stack)))
    for text in texts:
        warnings.warn(text, findings.DataWarning, stacklevel=inside + 1)


def _summarised(notes: Mapping[int, Sequence[str]]) -> list[str]:
    """Makes one finding of the rows whose predictions deserve less trust."""
    if not notes:
        return []
    first = [f"row {row}: {', '.join(notes[row])}" for row in sorted(notes)[:3]]
    return [
        f"X: {counted(len(notes), 'row')} unlike the training rows, such as {'; '.join(first)}."
    ]


def _share_compiled(experiment: Experiment, arrays: PyTree) -> None:
    """Reuses the programs of a recent experiment that differed only in its data's values."""
    settings = files.plain(experiment.config)
    for key in ("data", "random_seed"):
        settings.pop(key, None)
    shapes = jax.tree.map(np.shape, arrays)
    task = experiment.task
    assert isinstance(task, Supervised)
    fitted = task.preprocessing()
    # These come from the data, and shape the program too.
    choices = fitted["data_info"], fitted["regression_loss"], fitted["target"].get("allows_gaps")
    cls = loading.reference_to(type(experiment))
    inputs = task.encoder.data_info(), task.encoder.directions()
    key = json.dumps([cls, settings, shapes, choices, inputs])
    with _lock:
        first = _compiled.setdefault(key, experiment)
        _compiled.move_to_end(key)
        if len(_compiled) > _CACHE_SIZE:
            _compiled.popitem(last=False)[1].devices.release()
    if first is not experiment:
        experiment.reuse_compiled(first)
