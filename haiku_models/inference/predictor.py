"""A finished run in use. To predict, it needs no trainer and no training data."""

import contextlib
import functools
import logging
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from haiku_models import findings
from haiku_models.config import resolve
from haiku_models.data import frames
from haiku_models.errors import UsageError, import_extra, require
from haiku_models.hardware import backends
from haiku_models.inference import distillation, evaluation, exporter, python_values
from haiku_models.inference.python_values import INPUT, as_frame, labelled_path
from haiku_models.launch import predictor
from haiku_models.runs import files, outputs
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks.series.forecasting import Forecasting
from haiku_models.tasks.supervised import Supervised
from haiku_models.training.selection import Checkpoints, Selection
from haiku_models.training.servable import Serving
from haiku_models.training.stored_run import StoredRun
from haiku_models.training.task import SampleRequest, Task

logger = logging.getLogger(__name__)

_ONNX = ".onnx"


class Predictor:
    """A run's best weights, with its encoder, its head and its compiled model.

    Args:
      run: a run folder; or pretrained weights, as hub:NAME or FILE.safetensors.
      trust_run_code: whether to load any Python that the run names.

    Attributes:
      experiment: the run's experiment, with no data loaded.
      seeds: each seed's `Weights`. `predict` averages over them.
    """

    def __init__(self, run: str | os.PathLike[str], *, trust_run_code: bool = False) -> None:
        self._run = os.fspath(run)
        self._stored: StoredRun | None = None
        self._history: Mapping[str, np.ndarray] | None = None
        if not (self._run.startswith("hub:") or self._run.lower().endswith(".safetensors")):
            self._stored = StoredRun(self._run, trust_run_code=trust_run_code)
        self._open(None)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds all that predicting needs, so the run folder need not travel with it."""
        history = self._stored_history() if isinstance(self._task, Forecasting) else None
        state = {"_run": self._run, "_stored": self._stored, "_history": history}
        return state | {"_checkpoints": self._checkpoints}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
        self._open(self._checkpoints)

    def _open(self, checkpoints: Checkpoints | None) -> None:
        """Builds the experiment, and reads the weights unless they are given."""
        with backends.variables_restored():
            backends.share_memory()
            if self._stored is None:
                self.experiment, pretrained = predictor.open_pretrained(self._run)
                self._checkpoints = checkpoints or pretrained
            else:
                self._checkpoints = checkpoints or self._stored.best_checkpoints()
                self.experiment = predictor.for_predicting(self._stored)
        weakref.finalize(self, self.experiment.devices.release)
        self._task = self.experiment.task
        self._overrides_predict = self.experiment.overrides("predict")
        self.seeds = [best.weights for best in self._checkpoints]

    @property
    def params(self) -> Any:
        """The Haiku parameters of the seed that validated best."""
        return self._task.best_weights(self._checkpoints).params

    @property
    def state(self) -> Any:
        """The Haiku state of the seed that validated best."""
        return self._task.best_weights(self._checkpoints).state

    def predict(
        self,
        given: Any = None,
        keep: str | Sequence[str] = (),
        *,
        level: float | None = None,
        future: Any = None,
    ) -> Any:
        """Returns the columns of `haiku-models predict`, with a DataFrame's own index.

        For your own `GradientExperiment`, inputs in memory give its outputs, as NumPy arrays.

        Args:
          given: a path or a list of them; a frame of any library, a dict of columns or records; an
            array or a list of rows, in the order of the training columns; an array of images; or a
            list of texts or of SMILES. For a forecast it is the history: by default, the run's.
          keep: input columns to copy through.
          level: the share of targets that the intervals are to hold, if not 0.9.
          future: for a forecast, a table of the steps ahead, with the columns that are known.
        """
        checkpoints = self._at_level(level)
        keep = keep.split(",") if isinstance(keep, str) else keep
        if self._is_forecast(given, keep, future):
            return as_frame(self._forecast(checkpoints, given, future))
        if isinstance(given, str | os.PathLike):
            python_values.check_path(given, self._task)
            return as_frame(self.experiment.predict(checkpoints, os.fspath(given), keep))
        if python_values.are_paths(given, self._task):
            by_path = [self.predict(path, keep, level=level) for path in given]
            return pd.concat(by_path, ignore_index=True)
        if isinstance(self._task, Supervised) and not (keep or self._overrides_predict):
            columns = self._task.predict_plain(checkpoints, given)
            if columns is not None:
                return as_frame(columns, given)
        given = frames.collected(given, INPUT)
        if not self._overrides_predict:
            arrays = self._task.predict_arrays(checkpoints, given)
            if arrays is not None:
                return arrays
        given = python_values.as_rows(given, self._task)
        source = python_values.inputs_path(given, self._task)
        return as_frame(self.experiment.predict(checkpoints, source, keep), given)

    __call__ = predict

    def explain(self, given: Any) -> pd.DataFrame:
        """Returns what each column adds to each row's prediction, with "base", which they add to.

        `given` is a table, in any form that `predict` takes. With a log link, a row sums to the
        logarithm of its prediction. For classes, it sums to a probability: of the second of two
        classes, or else of the predicted class.
        """
        given = python_values.as_rows(frames.collected(given, INPUT), self._task)
        source = python_values.inputs_path(given, self._task)
        frame = pd.concat(map(pd.DataFrame, self.explain_in_parts(source)), ignore_index=True)
        return frame.set_axis(given.index) if isinstance(given, pd.DataFrame | pd.Series) else frame

    def explain_in_parts(self, path: str) -> Iterator[Predictions]:
        """Yields dicts of `explain`'s columns for a file, some rows at a time."""
        return self._task.explain(self._checkpoints, path)

    def predict_in_parts(
        self,
        path: str | None,
        keep: Sequence[str] = (),
        *,
        level: float | None = None,
        future: str | None = None,
    ) -> Iterator[Predictions]:
        """Yields dicts of columns for a file, some rows at a time where its reader can."""
        checkpoints = self._at_level(level)
        if self._is_forecast(path, keep, future):
            return iter([self._forecast(checkpoints, path, future)])
        assert path is not None
        if self._overrides_predict:
            return iter([self.experiment.predict(checkpoints, path, keep)])
        return self._task.predict_in_parts(checkpoints, path, keep)

    def evaluate(
        self,
        given: Any = None,
        overrides: Mapping[str, Any] | None = None,
        *,
        level: float | None = None,
    ) -> dict[str, float]:
        """Returns the metrics of `haiku-models evaluate`, by their names in result.json.

        Args:
          given: a path, or what `train` takes as `data`; or None for the run's test data.
          overrides: changes to the run's config, such as {"env.name": ...}.
          level: as for `predict`.
        """
        return self.evaluate_by_seed(given, overrides, level=level)["metrics"]

    def evaluate_by_seed(
        self,
        given: Any = None,
        overrides: Mapping[str, Any] | None = None,
        *,
        level: float | None = None,
    ) -> dict[str, Any]:
        """As `evaluate`, under "metrics". Several seeds add "seeds" and "intervals"."""
        given = labelled_path(given, INPUT)
        checkpoints = self._at_level(level)
        changes = resolve.as_flags(overrides)
        return evaluation.evaluate(self._stored_run, self.experiment, checkpoints, given, changes)

    @functools.cached_property
    def policy(self) -> Any:
        """An agent's function from one observation to an action, in the environment's spaces.

        It also takes an `action_mask`. With a memory, call its `reset` between episodes.
        """
        if not hasattr(self.experiment, "policy"):
            raise UsageError(f"{self._run}: is no agent's run, so it has no policy. Use predict.")
        return self.experiment.policy(self._checkpoints)

    def sample(
        self,
        prompt: str | None = None,
        *,
        output: str | None = None,
        seed: int = 0,
        overrides: Mapping[str, Any] | None = None,
        **text: Any,
    ) -> str:
        """As `haiku-models sample`, whose flags are the keywords. `overrides`: see `evaluate`."""
        require(0 <= seed < 2**31, "--seed", "0 to 2**31 - 1", seed)
        text["prompt"] = prompt
        given = {name: value for name, value in text.items() if value is not None}
        if output is not None:
            outputs.check(output, self._run, [given["graph"]] if "graph" in given else [])
        with self._task_with(overrides) as task:
            return task.sample(self._checkpoints, SampleRequest(output, seed, given))

    def record(
        self,
        output: str | os.PathLike[str],
        steps: int,
        *,
        seed: int = 0,
        overrides: Mapping[str, Any] | None = None,
    ) -> str:
        """As `haiku-models record`: writes an agent's episodes as a Minari dataset."""
        require(0 <= seed < 2**31, "--seed", "0 to 2**31 - 1", seed)
        require(steps > 0, "--steps", "1 or more", steps)
        outputs.check(os.fspath(output), self._run)
        with self._task_with(overrides) as task:
            return task.record(self._checkpoints, os.fspath(output), steps, seed)

    def distilled(self, given: Any = None) -> "Predictor":
        """Returns a quicker model of a table: one network that has learnt to imitate the ensemble.

        It learns on the run's training rows, or on the rows that are `given`, which need no target.
        """
        return self._distilled(given, self._task_with_data)

    def export(
        self, output: str | os.PathLike[str], *, level: float | None = None, distilled: bool = False
    ) -> list[Any]:
        """As `haiku-models export`, of the weights that were loaded. Returns the files' paths."""
        with_data = functools.cache(self._task_with_data)  # for distilling, and then for the proof
        model = self._distilled(None, with_data) if distilled else self
        output = os.fspath(output)
        if output.lower().endswith(_ONNX):
            return [model._export_onnx(output, level, with_data)]
        return exporter.export(model.experiment, model._at_level(level), output)

    def _distilled(self, given: Any, read_data: Callable[[], Any]) -> "Predictor":
        distillation.check(self.experiment)
        task: Any = self._task
        with_data = read_data()
        if given is not None:
            rows = task.dataset.read(python_values.inputs_path(given, task), labelled=False)
        elif with_data:
            rows = with_data.loaded.learnt_from
        else:
            raise UsageError(
                f"distilled: the data of {self._run} has gone or has changed, or was only in "
                "memory. In Python, give `distilled` rows like those of training."
            )
        best = Selection.from_config(self.experiment.config).best_seed(self._checkpoints)
        inputs = rows.inputs[rows.is_readable]
        run, checkpoint = distillation.distilled(self._stored_run, self.experiment, best, inputs)
        student: Any = Predictor.__new__(Predictor)
        student.__setstate__(self.__getstate__() | {"_stored": run, "_checkpoints": [checkpoint]})
        if with_data and (part := with_data.loaded.parts.get("test")):
            scores = task.score(self._checkpoints, part), student._task.score([checkpoint], part)
            logger.info("%s", distillation.comparison(len(part), *scores))
        return student

    def _export_onnx(self, output: str, level: float | None, with_data: Callable[[], Any]) -> Path:
        checkpoints = self._at_level(level)
        path = files.output_path("--output", output, _ONNX)
        outputs.check(path, self._run if self._stored else None)
        onnx_file = import_extra("haiku_models.inference.onnx.file", "onnx")
        predict = functools.partial(self.predict, level=level)
        serving = Serving(predict, with_data, self._stored_history)
        # Few of ONNX's runtimes have any other precision.
        is_float32 = self.experiment.precision.name == "float32"
        overrides = {} if is_float32 else {"precision": "float32"}
        with self._task_with(overrides) as task, findings.muted(), task.precision.scope():
            model = task.servable(checkpoints, serving)
        if self._overrides_predict:
            name = type(self.experiment).__name__
            logger.warning("The file has the model alone, and nothing that %s.predict adds.", name)
        onnx_file.write(model, self.experiment.precision, path)
        return path

    def _task_with_data(self) -> Any:
        return self._stored and evaluation.task_with_data(self._stored, type(self.experiment))

    @property
    def _stored_run(self) -> StoredRun:
        if self._stored is None:
            raise UsageError(f"{self._run}: is not a run folder, so it can only predict.")
        return self._stored

    @contextlib.contextmanager
    def _task_with(self, overrides: Mapping[str, Any] | None) -> Iterator[Task]:
        if not overrides:
            yield self._task
            return
        changes = resolve.as_flags(overrides)
        changed = evaluation.with_overrides(self._stored_run, type(self.experiment), changes)
        with contextlib.closing(changed):
            yield changed.task

    def _is_forecast(self, given: Any, keep: Sequence[str], future: Any) -> bool:
        """Whether `predict` is to forecast. Refuses the arguments that do not suit the model."""
        if isinstance(self._task, Forecasting) and not self._overrides_predict:
            require(not keep, "--keep", "no column, as a forecast's rows are new", ",".join(keep))
            return True
        require(future is None, "--future", "none, as this model makes no forecasts", future)
        if given is None:
            raise UsageError("predict: give an INPUT. Only a forecast can do without.")
        return False

    def _forecast(self, checkpoints: Checkpoints, given: Any, future: Any) -> Predictions:
        assert isinstance(self._task, Forecasting)
        history = labelled_path(given, "the history") or self._stored_history()
        return self._task.forecast(checkpoints, history, labelled_path(future, "the future"))

    def _stored_history(self) -> Mapping[str, np.ndarray]:
        return self._history or files.read_arrays(self._stored_run.folder.history)

    def _at_level(self, level: float | None) -> Checkpoints:
        return self._checkpoints if level is None else self._task.at_level(self._checkpoints, level)
