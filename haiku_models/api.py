"""`haiku_models.train` and `haiku_models.load`, for scripts and notebooks."""

import contextlib
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from haiku_models import stores
from haiku_models.config import resolve
from haiku_models.data import frames, in_memory
from haiku_models.errors import UsageError
from haiku_models.hardware import backends, hosts
from haiku_models.inference.predictor import Predictor
from haiku_models.launch import continuing, job, runner
from haiku_models.launch.callbacks import Callback
from haiku_models.runs import summary
from haiku_models.training.devices import request

__all__ = ["Predictor", "Result", "load", "train"]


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
    data: Any = None,
    callbacks: Sequence[Callback] = (),
) -> Result:
    """Does what `haiku-models train` does, and so resumes a run that has begun.

    Args:
      config: a recipe's name, a config file, or a config.
      overrides: values by dotted key, as `--config.KEY=VALUE` gives them.
      experiment: a class to run in place of the one that the config names.
      devices: how many devices to use. CPU devices can be made only before JAX has started.
      restart: whether to set aside a run that is already in the folder, and begin again.
      data: in place of `data.path`, a frame of any library, a dict of arrays or a list of records.
        Its content names the run.
      callbacks: each is called as f(step, metrics) with every new row of metrics.jsonl, the test's
        included. If one returns True, training ends there, and the best weights so far are tested.
    """
    request(devices)  # A user's file may start JAX.
    given = resolve.as_flags(overrides)
    recipe = os.fspath(config) if isinstance(config, os.PathLike) else config
    prepare = functools.partial(
        job.prepare, experiment_class=experiment, device_count=devices, callbacks=callbacks
    )
    if data is not None:
        if "data.path" in given:
            raise UsageError("data and data.path both give the data. Give only one.")
        data = frames.collected(data, "data")
        given["data.path"] = in_memory.labelled(data, in_memory.TRAINING_DATA)
    resolved = resolve.resolve(recipe, given)
    categorical = in_memory.numbered_categories(data)
    if categorical and resolve.short_keys(resolved.to_dict()).get("data.categorical", "") is None:
        given["data.categorical"] = ",".join(categorical)
        resolved = resolve.resolve(recipe, given)
    if not restart:
        resolved = continuing.continued(resolved, recipe, given, prepare)
    with contextlib.ExitStack() as stack:
        if hosts.count() == 1:  # Several compile together, and would hang if one found a program.
            stack.enter_context(backends.keeping_compilations(stores.cache_folder()))
        return Result(runner.run(resolved, prepare, restart=restart))


def load(run: str | os.PathLike[str], *, trust_run_code: bool = False) -> Predictor:
    """Opens a run folder, or what `train` returned.

    Code that the run names, and that is not yet trusted, runs only with `trust_run_code`.
    """
    return Predictor(run, trust_run_code=trust_run_code)
