"""`haiku_models.train` and `haiku_models.load`, for scripts and notebooks."""

import contextlib
import copy
import functools
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from ml_collections import ConfigDict

from haiku_models import stores
from haiku_models.config import resolve
from haiku_models.data.labels import Label
from haiku_models.errors import UsageError
from haiku_models.hardware import backends
from haiku_models.inference import evaluation, exporter
from haiku_models.launch import inputs, job, predictor, runner, versions
from haiku_models.launch.callbacks import Callback
from haiku_models.runs import summary
from haiku_models.tasks.supervised import Supervised
from haiku_models.training.devices import request


class Result(dict[str, Any], os.PathLike[str]):
    """result.json's content. It is also the path of its run `folder`, and prints as a summary."""

    def __init__(self, finished: runner.Finished) -> None:
        super().__init__(finished.result or {})
        self.folder = finished.folder

    def __fspath__(self) -> str:
        return str(self.folder)

    def __str__(self) -> str:
        return summary.summarise(self or None, self.folder)


def train(
    config: str | os.PathLike[str] | ConfigDict,
    overrides: Mapping[str, Any] | None = None,
    *,
    experiment: type | None = None,
    devices: int | None = None,
    restart: bool = False,
    data: pd.DataFrame | Mapping[str, Any] | None = None,
    callbacks: Sequence[Callback] = (),
) -> Result:
    """Does what `haiku-models train` does, and so resumes a run that has begun.

    Args:
      config: a recipe's name, a config file, or a config.
      overrides: values by dotted key, as `--config.KEY=VALUE` gives them.
      experiment: a class to run in place of the one that the config names.
      devices: how many to use. CPU devices can be made only before JAX has started.
      restart: whether to set the folder's run aside.
      data: a DataFrame or a dict of arrays, in place of `data.path`. Its content names the run.
      callbacks: each is called as f(step, metrics) with every new row of metrics.jsonl, the test's
        included. If one returns True, training ends there, and the best weights so far are tested.
    """
    request(devices)  # A user's file may start JAX.
    given = _as_flags(overrides)
    recipe = os.fspath(config) if isinstance(config, os.PathLike) else config
    prepare = functools.partial(
        job.prepare, experiment_class=experiment, device_count=devices, callbacks=callbacks
    )
    with contextlib.ExitStack() as stack:
        if data is not None:
            if any(key.removeprefix(resolve.PREFIX) == "data.path" for key in given):
                raise UsageError("data and data.path both give the data. Give only one.")
            given["data.path"] = stack.enter_context(inputs.scratch_file(data, "data"))
        resolved = resolve.resolve(recipe, given)
        coded = [] if data is None else inputs.numbered_categories(data)
        if coded and resolve.short_keys(resolved.to_dict()).get("data.categorical", "") is None:
            given["data.categorical"] = ",".join(coded)
            resolved = resolve.resolve(recipe, given)
        if not restart:
            resolved = versions.continued(resolved, recipe, given, prepare)
        return Result(runner.run(resolved, prepare, restart=restart))


def _as_flags(overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    pairs = (overrides or {}).items()
    return {key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in pairs}


class Predictor:
    """A run's best weights, ready to use.

    Attributes:
      experiment: the run's, with no data loaded.
      seeds: each seed's `Weights`. `predict` averages over them.
    """

    def __init__(self, run: str | os.PathLike[str], *, trust_run_code: bool = False) -> None:
        backends.share_memory()
        self._run = os.fspath(run)
        self._trusts = trust_run_code
        self.experiment, self._bests = predictor.open_run(self._run, trust_run_code=trust_run_code)
        self.seeds = [best.weights for best in self._bests]

    @property
    def params(self) -> Any:
        """The Haiku parameters of the seed that validated best."""
        return self.experiment.selection.best_seed(self._bests).weights.params

    @property
    def state(self) -> Any:
        """That seed's Haiku state."""
        return self.experiment.selection.best_seed(self._bests).weights.state

    def predict(
        self, given: Any, keep: str | Sequence[str] = (), *, level: float | None = None
    ) -> Any:
        """Returns the columns of `haiku-models predict`, with a DataFrame's own index.

        For your own `GradientExperiment`, inputs in memory give its outputs, as NumPy arrays.

        Args:
          given: a path or a list of them; a DataFrame; an array or a list of rows, in the order of
            the training columns; an array of images; or a list of texts or of SMILES.
          keep: input columns to copy through.
          level: the share of targets that the intervals are to hold, if not 0.9.
        """
        if level is not None:
            return self._at_level(level).predict(given, keep)
        keep = keep.split(",") if isinstance(keep, str) else keep
        if isinstance(given, str) and self.experiment.TAKES_TEXTS and not _may_exist(given):
            raise UsageError(f"predict: there is no file {given[:60]!r}. Give texts in a list.")
        if isinstance(given, str | os.PathLike):
            columns = self.experiment.predict(self._bests, os.fspath(given), keep)
            return pd.DataFrame({name: _own_type(column) for name, column in columns.items()})
        if isinstance(given, list | tuple) and given and self._are_paths(given):
            return pd.concat([self.predict(path, keep) for path in given], ignore_index=True)
        if not self.experiment.overrides_hook("predict"):
            outputs = self.experiment.composition.task.predict_arrays(self._bests, given)
            if outputs is not None:
                return outputs
        with tempfile.TemporaryDirectory() as scratch:
            layouts = self.experiment.input_columns()
            has_dataset = isinstance(self.experiment.composition.task, Supervised)
            if has_dataset and not layouts and isinstance(given, pd.DataFrame):  # It lists files.
                file = inputs.as_labelled_file(given, Path(scratch), "predict")
            else:
                file = inputs.as_file(given, layouts, Path(scratch))
            try:
                found = self.predict(file, keep)
            except UsageError as error:
                raise UsageError(str(error).replace(str(file), "the input")) from None
        return found.set_axis(given.index) if isinstance(given, pd.DataFrame | pd.Series) else found

    __call__ = predict

    def evaluate(
        self,
        given: Any = None,
        overrides: Mapping[str, Any] | None = None,
        *,
        level: float | None = None,
    ) -> dict[str, float]:
        """Returns the metrics of `haiku-models evaluate`, by their names in result.json.

        Args:
          given: a path, a DataFrame or a dict of arrays, with the targets; or None for the run's
            own test.
          overrides: changes to the run's config, such as {"env.name": ...}.
          level: as for `predict`.
        """
        with contextlib.ExitStack() as stack:
            if given is not None and not isinstance(given, str | os.PathLike):
                given = stack.enter_context(inputs.scratch_file(given, "the input"))
            path = None if given is None else os.fspath(given)
            result = evaluation.evaluate(
                self._run,
                path,
                _as_flags(overrides),
                trust_run_code=self._trusts,
                best_checkpoints=self._bests,
                level=level,
            )
        return result["metrics"]

    @functools.cached_property
    def policy(self) -> Any:
        """An agent's function from one observation to its action, both as its environment has them.

        It also takes an `action_mask`. With a memory, call its `reset` between episodes.
        """
        if not hasattr(self.experiment, "policy"):
            raise UsageError(f"{self._run}: is no agent's run, so it has no policy. Use predict.")
        return self.experiment.policy(self._bests)

    def sample(
        self, prompt: str | None = None, *, output: str | None = None, seed: int = 0, **text: Any
    ) -> str:
        """As `haiku-models sample`, whose flags are the keywords."""
        opened = self._run, self.experiment, self._bests
        return predictor.sample_from(
            *opened, output, seed, trust_run_code=self._trusts, prompt=prompt, **text
        )

    def export(self, output: str | os.PathLike[str], *, level: float | None = None) -> None:
        """As `haiku-models export`, of the weights that were loaded."""
        exporter.export(self._at_level(level).experiment, self._bests, os.fspath(output))

    def _at_level(self, level: float | None) -> "Predictor":
        other = copy.copy(self)
        other.experiment = predictor.at_level(self.experiment, level)
        return other

    def _are_paths(self, items: Sequence[Any]) -> bool:
        """A text may happen to be a file's name, so a model of texts takes only `Path`s as such."""
        kinds = os.PathLike if self.experiment.TAKES_TEXTS else str | os.PathLike
        return all(isinstance(item, kinds) for item in items)


def _own_type(column: Sequence[Any]) -> Any:
    """Gives classes the type that they had in the training data. A gap makes it a nullable one."""
    if not any(isinstance(cell, Label) for cell in column):
        return column
    values = [None if cell is None else cell.value for cell in column]
    return pd.array(values) if None in values else values


def _may_exist(path: str) -> bool:
    return path.startswith(("~", "builtin:")) or stores.is_url(path) or os.path.lexists(path)


def load(run: str | os.PathLike[str], *, trust_run_code: bool = False) -> Predictor:
    """Opens a run folder, or what `train` returned.

    A Python file that the run names, and that lies in its folder, runs only with `trust_run_code`.
    """
    return Predictor(run, trust_run_code=trust_run_code)
