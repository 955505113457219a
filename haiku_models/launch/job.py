"""A job: a resolved config, its experiment and its run folder, checked against each other."""

import copy
import dataclasses
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

from jaxline import experiment as jaxline_experiment
from ml_collections import ConfigDict

from haiku_models import findings
from haiku_models.compat import patches
from haiku_models.compat.driver import PlainDriver
from haiku_models.config import loading, notebooks, resolve
from haiku_models.errors import UsageError
from haiku_models.hardware import hosts
from haiku_models.launch.callbacks import Callback, checked
from haiku_models.launch.driver import ExperimentDriver
from haiku_models.runs import files, identity
from haiku_models.runs.folder import RunFolder
from haiku_models.training import devices
from haiku_models.training.experiment import Experiment

logger = logging.getLogger(__name__)

Driver = ExperimentDriver | PlainDriver
CheckpointerFactory = Callable[[ConfigDict, str], Any]
_NEVER = 2**31


@dataclasses.dataclass(frozen=True)
class Job:
    """Everything that the modes need.

    Attributes:
      config: the resolved config, with the run's length and folder filled in.
      driver: runs the experiment.
      identity: the settings, data and code that make it this run.
      folder: the run folder.
      checkpointer_factory: jaxline's hook, in place of checkpoints in the run folder.
      device_count: how many devices were asked for.
      callbacks: each is given every new row of metrics.jsonl.
    """

    config: ConfigDict
    driver: Driver
    identity: identity.Identity
    folder: RunFolder
    checkpointer_factory: CheckpointerFactory | None = None
    device_count: int | None = None
    callbacks: Sequence[Callback] = ()

    @property
    def experiment(self) -> Experiment | None:
        """The experiment with its data loaded. None for a plain one, which jaxline constructs."""
        return self.driver.experiment

    @property
    def data_fingerprint(self) -> dict[str, str]:
        """Hashes of the data."""
        return self.driver.data_fingerprint

    @property
    def agreed_save_seconds(self) -> float | None:
        """The time between saves on several hosts, where only the chief's clock may decide."""
        config = self.config
        by_time = (config.checkpoint_interval_type or config.interval_type) == "secs"
        return (config.save_checkpoint_interval or None) if by_time and hosts.count() > 1 else None

    def jaxline_config(self) -> ConfigDict:
        """The config as jaxline's loops need it."""
        config = copy.deepcopy(self.config)
        if config.log_train_data_interval is None:  # jaxline offers None, but then fails on it.
            config.log_train_data_interval = _NEVER
        if hosts.count() > 1:
            config.train_checkpoint_all_hosts = True
            config.best_checkpoint_all_hosts = False
            if self.agreed_save_seconds:
                config.save_checkpoint_interval = 0
        if self.experiment is not None:
            config.best_model_eval_metric = ""  # Its trainer picks the best weights, not jaxline.
        return config

    def close(self) -> None:
        """Ends whatever the experiment has started."""
        if self.experiment is not None:
            self.experiment.close()


def prepare(
    config: ConfigDict,
    experiment_class: type | None = None,
    device_count: int | None = None,
    checkpointer_factory: CheckpointerFactory | None = None,
    callbacks: Sequence[Callback] = (),
) -> Job:
    """Checks the settings, loads the data and finds the run folder, but writes nothing."""
    patches.apply()
    listeners = checked(callbacks)
    available = devices.request(device_count)
    config = copy.deepcopy(config)
    cls = experiment_class or _named_class(config)
    if not issubclass(cls, jaxline_experiment.AbstractExperiment):
        raise UsageError(f"experiment: {cls.__name__} is not a jaxline AbstractExperiment.")
    missing = sorted(getattr(cls, "__abstractmethods__", ()))
    if missing:
        raise UsageError(f"experiment: {cls.__name__} must define {', '.join(missing)}.")
    config.experiment = loading.reference_to(cls)

    driver: Driver
    if issubclass(cls, Experiment):
        driver = ExperimentDriver(build(cls, "train", config, devices=device_count))
        config.training_steps = driver.experiment.training_steps
    else:
        driver = PlainDriver(cls, available, device_count)
    settings, source_hashes = driver.identifying(resolve.short_keys(files.plain(config)))
    settings |= identity.opaque_values(resolve.short_keys(config.to_dict()))
    run_identity = identity.identify(settings, driver.data_fingerprint, source_hashes)
    run_identity |= identity.notebook_code(notebooks.hashes(cls))
    if not config.checkpoint_dir:
        config.checkpoint_dir = str(RunFolder.by_default(config.recipe, run_identity).path)
    folder = RunFolder(config.checkpoint_dir)
    return Job(config, driver, run_identity, folder, checkpointer_factory, device_count, listeners)


def resumed(job: Job) -> Job:
    """Returns the job with the length and the preprocessing with which its folder's run began.

    A default length, or the reading of a file, may have changed since then. Weights must go on
    with the inputs that they were trained on.
    """
    folder = job.folder
    experiment = job.experiment
    if experiment is None or not folder.is_run():
        return job
    stored_config = folder.read_config()
    if identity.differences(stored_config["identity"], job.identity):
        return job
    given = {
        *stored_config.get("given_keys", ()),
        *job.config.get("given_keys", resolve.LENGTH_KEYS),
    }
    if given.isdisjoint(resolve.LENGTH_KEYS):
        job.config.training_steps = stored_config["training_steps"]
    stored = folder.read_preprocessing() if experiment.task.RESUMES_AS_FITTED else None
    if stored is None or _is_within(stored, files.plain(experiment.task.preprocessing())):
        return job
    logger.info("%s goes on reading its data as it did when it began:", folder.location)
    experiment.close()
    findings.so_far().clear()  # They were of today's reading.
    options = {"devices": job.device_count, "stored_preprocessing": stored}
    experiment = build(type(experiment), experiment.mode, job.config, **options)
    return dataclasses.replace(job, driver=ExperimentDriver(experiment))


def _is_within(stored: Any, fresh: Any) -> bool:
    """Whether two JSON values are equal but for the keys that `fresh` adds, and for rounding."""
    if isinstance(stored, dict) and isinstance(fresh, dict):
        return all(key in fresh and _is_within(stored[key], fresh[key]) for key in stored)
    if isinstance(stored, list) and isinstance(fresh, list):
        return len(stored) == len(fresh) and all(map(_is_within, stored, fresh))
    if isinstance(stored, float) and isinstance(fresh, float):
        return math.isclose(stored, fresh, rel_tol=1e-9, abs_tol=1e-12)
    return stored == fresh


def build(cls: type[Experiment], mode: str, config: ConfigDict, **options: Any) -> Experiment:
    """Constructs one of this package's experiments, from a config that must be meant for it."""
    if "seeds" not in (config.experiment_kwargs.get("config") or {}):
        raise UsageError(
            f"--config: {cls.__name__} needs a config that starts from one of "
            "haiku_models.config.base's functions, or from a recipe."
        )
    return cls(mode, **config.experiment_kwargs, **options)


def _named_class(config: ConfigDict) -> type:
    if not config.experiment:
        raise UsageError(
            f"{config.recipe}: does not name its experiment. Add --experiment=FILE.py:CLASS, or "
            "set config.experiment."
        )
    return loading.load_class(config.experiment)
