"""Running a sweep's trials, one after another in this process."""

import contextlib
import functools
import glob
import logging
import os
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from haiku_models import console, redaction, stores
from haiku_models.config import resolve
from haiku_models.errors import (
    DivergedError,
    HaikuModelsError,
    Interrupted,
    RunError,
    UsageError,
    import_extra,
    require,
)
from haiku_models.launch import continuing, job, runner
from haiku_models.launch.stopping import StopRequest
from haiku_models.runs import files, identity, migrate
from haiku_models.runs.folder import FORMAT_VERSION, SWEEP_FILE
from haiku_models.sweeps import trials
from haiku_models.sweeps.space import Space, Values
from haiku_models.sweeps.trials import Trial

logger = logging.getLogger(__name__)

_MOST_TRIALS_TO_IDENTIFY = 20


class Sweep:
    """A recipe, the overrides that all trials share, and a `Space`.

    Args:
      recipe: as for `--config`.
      overrides: by dotted key. `checkpoint_dir` is the sweep's folder.
      over: the `--over` flags.
      metric: the validation metric to rank by; by default, `best_model_eval_metric`.
      devices: how many devices each trial uses.
      **search: further arguments of `Space`.
    """

    def __init__(
        self,
        recipe: str,
        overrides: Mapping[str, Any],
        over: Sequence[str],
        metric: str | None = None,
        devices: int | None = None,
        **search: Any,
    ) -> None:
        self._recipe = recipe
        self._metric = metric
        require("test/" not in (metric or ""), "--metric", "a validation metric", metric)
        self._shared = resolve.as_flags(overrides)
        folder = self._shared.pop("checkpoint_dir", None)
        self._prepare = functools.partial(job.prepare, device_count=devices)
        plain = resolve.resolve(recipe, by_rule=False)
        self.space = Space(over, resolve.key_types(plain), **search)
        for key in {*self._shared, "checkpoint_dir"} & {*self.space.axes}:
            raise UsageError(f"--over={key}: that key is fixed for the whole sweep. Give it once.")
        if self.space.search == "optuna":
            import_extra("optuna", "optuna")
        stores.require_local("A sweep's checkpoint_dir", folder)
        self._folder = folder and Path(folder).expanduser()
        self._name = plain.recipe
        self._stored_values: dict[str, Any] = {}
        self._identity = self._identify()
        if not self._is_in(self.folder):
            self._find_started()

    @property
    def folder(self) -> Path:
        """The folder that was given or found, or else one named by the sweep's identity."""
        name = f"{self._name}-sweep-{identity.short_hash(self._identity)}"
        return self._folder or Path("runs", name)

    def run(self, only: int | None = None, stop: StopRequest | None = None) -> str:
        """Runs the trials that are left, or `only` one, and returns the ranking so far."""
        count = self.space.trials
        require(only is None or 0 <= only < count, "--trial", f"0 to {count - 1}", only)
        self._claim()
        logger.info("Sweeping over %s in %s.", ", ".join(self.space.axes), self.folder)
        numbers = range(count) if only is None else [only]
        with _quiet_data_log():
            for number in numbers:
                self._run(Trial(self.folder, number), stop)
        all_trials = self._trials()
        kept = {
            k: ",".join(map(str, v)) if isinstance(v, list) else v
            for k, v in self._stored_values.items()
        }
        shared = redaction.settings(kept | self._shared)
        command = ["haiku-models", "train", f"--config={self._recipe}"]
        command += [f"--config.{key}={value}" for key, value in shared.items()]
        ranking = trials.conclude(self.folder, all_trials, self._metric, command)
        if all(all_trials[number].error and not all_trials[number].record for number in numbers):
            which = "Every trial" if only is None else f"Trial {only}"
            raise RunError(f"{which} failed.\n{ranking}")
        return ranking

    def _run(self, trial: Trial, stop: StopRequest | None) -> None:
        if trial.is_settled:
            return
        if trial.folder.has_trainer():
            logger.info("Trial %d is being trained by another process.", trial.number)
            return
        values = trial.values
        if not values or redaction.is_hidden(values):
            values = self.space.values(trial.number, self._losses())
        trial.write(values)
        shown = " ".join(f"{key}={value}" for key, value in values.items())
        logger.info("Trial %d (of %d, from 0): %s", trial.number, self.space.trials, shown)
        try:
            config = self._config(values, trial.folder.path)
            result = runner.run(config, self._prepare, stop=stop).result
        except Interrupted:
            raise
        except Exception as error:
            is_expected = isinstance(error, HaikuModelsError)
            message = str(error) if is_expected else f"{error!r}\n{traceback.format_exc()}"
            logger.warning("Trial %d failed: %s", trial.number, message)
            if not trial.folder.has_trainer():  # Otherwise another process came first.
                trial.write(values, message, is_final=isinstance(error, DivergedError))
            return
        if result is None:
            raise UsageError("A plain jaxline experiment has no result, so it cannot be ranked.")
        trials.ranked_by([Trial(self.folder, trial.number)], self._metric)  # Checks --metric.

    def _trials(self) -> list[Trial]:
        return [Trial(self.folder, number) for number in range(self.space.trials)]

    def _losses(self) -> list[tuple[Values, float]]:
        """A trial that failed counts as the worst, so that the search keeps away from it."""
        if self.space.search != "optuna":
            return []
        ended = [trial for trial in self._trials() if trial.record or trial.error]
        metric = trials.ranked_by(ended, self._metric)
        return [(trial.values or {}, trial.loss(metric)) for trial in ended]

    def _config(self, values: Values, folder: Path | None = None) -> ConfigDict:
        place = {"checkpoint_dir": str(folder)} if folder else {}
        return resolve.resolve(
            self._recipe, self._shared | values | place, kept=self._stored_values
        )

    def _identify(self) -> identity.Identity:
        """Builds on the first valid trial's identity, so that new data or code is a new sweep."""
        errors = []
        for number in range(min(self.space.trials, _MOST_TRIALS_TO_IDENTIFY)):
            try:
                config = self._config(self.space.values(number))
                of_trial = runner.identify(config, self._prepare)
            except UsageError as error:
                errors.append(error)
                continue
            flat = resolve.short_keys(config.to_dict())
            lengths = {key: flat.get(key) for key in resolve.LENGTH_KEYS}
            axes = {
                key: redaction.HIDDEN if redaction.has_secret(axis, key) else axis
                for key, axis in self.space.axes.items()
            }
            search: dict[str, Any] = {"over": repr(axes), "search": self.space.search}
            search |= self._other_files(self.space.values(number))
            search["seed"] = self.space.seed
            return redaction.settings(files.plain(of_trial | lengths | search))
        raise errors[0]

    def _other_files(self, first: Values) -> dict[str, str]:
        """For each choice that names another file, hashes the first trial's identity with it."""
        hashes = {}
        for key, axis in self.space.axes.items():
            for choice in axis if isinstance(axis, list) else ():
                path = choice.partition(":")[0]
                if path.startswith("~"):
                    path = f"{Path.home()}{path[1:]}"
                if choice != first[key] and os.path.lexists(path):
                    with contextlib.suppress(UsageError), console.quietly():
                        config = self._config(first | {key: choice})
                        of_trial = runner.identify(config, self._prepare)
                        hashes[f"{key}={choice}"] = identity.short_hash(of_trial)
        return hashes

    def _differences(self, folder: Path) -> list[str]:
        stored = migrate.identity(files.read_json(folder / SWEEP_FILE)["identity"])
        return identity.differences(stored, self._identity)

    def _is_in(self, folder: Path) -> bool:
        return (folder / SWEEP_FILE).exists() and not self._differences(folder)

    def _find_started(self) -> None:
        """Looks for this sweep in a folder that began under other defaults, and adopts them."""
        today = self._identity
        pattern = f"{glob.escape(self._name)}-sweep-{identity.SHORT_HASH_GLOB}"
        for folder in [self._folder] if self._folder else sorted(Path("runs").glob(pattern)):
            begun = (Trial(folder, number) for number in range(self.space.trials))
            trial = next((t for t in begun if t.values and t.folder.is_run()), None)
            if trial is None or trial.values != self.space.values(trial.number):
                continue
            self._stored_values = {}
            config = self._config(self.space.values(trial.number))
            stored = trial.folder.read_config()
            kept = continuing.kept_values(config, stored, is_named=bool(self._folder)) or {}
            self._stored_values = continuing.other_than_today(config, kept)
            try:
                with console.quietly():
                    self._identity = self._identify() if self._stored_values else today
            except UsageError:  # The stored values are another sweep's.
                continue
            if self._is_in(folder):
                self._folder = folder
                continuing.announce(config, self._stored_values)
                return
        self._stored_values = {}
        self._identity = today

    def _claim(self) -> None:
        """Marks a new or empty folder as this sweep's, and refuses a folder with anything else."""
        file = self.folder / SWEEP_FILE
        # Checked before the file, which another job of the same array may be writing.
        is_empty = all(entry.name.startswith(".") for entry in self.folder.glob("*"))
        if file.exists():
            different = self._differences(self.folder)
            if different:
                raise UsageError(
                    f"{self.folder}: holds another sweep ({'; '.join(different[:5])}). Use its "
                    "settings, or choose another checkpoint_dir."
                )
        elif not is_empty:
            raise UsageError(f"{self.folder}: is no sweep's folder. Choose a new or empty one.")
        else:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                files.write_json(
                    file, {"format_version": FORMAT_VERSION, "identity": self._identity}
                )
            except OSError as error:
                raise UsageError(f"{self.folder}: cannot be used: {error.strerror}.") from error


@contextlib.contextmanager
def _quiet_data_log() -> Iterator[None]:
    """Silences notes about the data, which were logged once when the sweep was identified."""
    data = logging.getLogger("haiku_models.data")
    level = data.level
    data.setLevel(logging.ERROR)
    try:
        yield
    finally:
        data.setLevel(level)
