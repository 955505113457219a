"""The run folder: its files, the run that they belong to, and who may write them."""

import contextlib
import glob
import itertools
import logging
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from haiku_models import redaction, stores
from haiku_models.errors import UsageError, listing, nearest
from haiku_models.hardware import hosts
from haiku_models.runs import files, identity, migrate, mirror
from haiku_models.runs.identity import Identity
from haiku_models.runs.lock import Lock

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
SWEEP_FILE = "sweep.json"  # marks a sweep's folder, and holds its identity
WINNER_FILE = "winner.txt"  # in a sweep's folder: the command that repeats the best trial
TRIAL_FILE = "trial.json"  # in a trial's run folder: its values, and any error
_STEP = re.compile(r"[0-9]+|\.temporary-\w+")


class RunFolder:
    """The paths of one run. docs/runs.md describes each file.

    Attributes:
      location: the folder or URL, as the user gave it.
      path: the folder, or the local copy of a URL.
    """

    def __init__(self, path: str | Path) -> None:
        path = stores.unwrapped(path)
        self.path = Path(path).expanduser()
        self.location: str | Path = self.path
        self._mirror = None
        if stores.is_url(path):
            self.location = path.rstrip("/")
            self.path, self._mirror = mirror.find(self.location)
        self.config = self.path / "config.json"
        self.environment = self.path / "environment.json"
        self.preprocessing = self.path / "preprocessing.json"
        self.history = self.path / "history.npz"
        self.metrics = self.path / "metrics.jsonl"
        self.result = self.path / "result.json"
        self.test_predictions = self.path / "test_predictions.csv"
        self.seed_metrics = self.path / "seeds.jsonl"
        self.timings = self.path / "timings.jsonl"
        self.illustrations = self.path / "illustrations.json"
        self.report = self.path / "report.html"
        self.checkpoints = self.path / "checkpoints"
        self.tensorboard = self.path / "tensorboard"
        self.lock = Lock(self.path / ".trainer.lock")

    def __reduce__(self) -> tuple[type["RunFolder"], tuple[str]]:
        """A pickle has only the local path, so loading one reaches no network."""
        return RunFolder, (str(self.path.absolute()),)

    @classmethod
    def by_default(cls, recipe: str, run_identity: Identity) -> "RunFolder":
        """Where a run lives unless `checkpoint_dir` says: where it began, or under its hash."""
        usual = cls(Path("runs", f"{recipe}-{identity.short_hash(run_identity)}"))
        if usual.is_run():
            return usual
        for folder in cls.with_default_names(recipe):  # A migration may have changed the hash.
            if not identity.differences(folder.read_config()["identity"], run_identity):
                return folder
        return usual

    @classmethod
    def with_default_names(cls, recipe: str) -> list["RunFolder"]:
        """A recipe's readable runs that were given no `checkpoint_dir`, the last used first."""
        paths = Path("runs").glob(f"{glob.escape(recipe)}-{identity.SHORT_HASH_GLOB}")
        folders = map(cls, sorted(paths, key=lambda path: path.stat().st_mtime, reverse=True))
        return [
            f for f in folders if f.is_run() and f._stored()["format_version"] <= FORMAT_VERSION
        ]

    def fold(self, index: int) -> "RunFolder":
        """The run of one fold, if this is a cross-validation."""
        return RunFolder(f"{self.location}/fold-{index}")

    def read_config(self) -> dict[str, Any]:
        """Returns config.json in today's format."""
        if not self.config.exists():
            inside = sorted(str(file.parent) for file in self.path.glob("*/config.json"))
            beside = [str(file.parent) for file in self.path.parent.glob("*/config.json")]
            runs = inside or [close for close in [nearest(str(self.path), beside)] if close]
            raise UsageError(
                f"{self.location}: is not a run folder, as it has no config.json. "
                + (f"Did you mean {listing(runs)}?" if runs else "Give the one that train printed.")
            )
        stored = files.read_json(self.config)
        version = stored.get("format_version") if isinstance(stored, dict) else None
        if not isinstance(version, int):
            raise UsageError(f"{self.config}: was not written by haiku-models. Use another folder.")
        if version > FORMAT_VERSION:
            raise UsageError(
                f"{self.location}: has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade haiku-models."
            )
        return migrate.config(stored)

    def read_preprocessing(self) -> Any:
        """Returns preprocessing.json in today's format, or None if the run has fitted nothing."""
        if not self.preprocessing.exists():
            return None
        return migrate.preprocessing(files.read_json(self.preprocessing), self._stored())

    def is_run(self) -> bool:
        """Whether the folder has a config.json that this project wrote, in any release."""
        stored = self._stored()
        return "format_version" in stored and "identity" in stored

    def reserves(self, path: Path) -> bool:
        """Whether a run in this folder writes `path`, or a folder that `path` is in."""
        return any(path.is_relative_to(place) for place in self._run_paths())

    def sources(self) -> list[str]:
        """The paths of the data and of the user's code that the run's config names."""
        stored = self._stored()
        settings = stored.get("experiment_kwargs", {}).get("config", {})
        data = settings.get("data")
        paths = (
            [data[key] for key in data if key.endswith("path")] if isinstance(data, dict) else []
        )
        sections = [settings.get(key) for key in ("model", "env")]
        code = [section.get("name") for section in sections if isinstance(section, dict)]
        for reference in (stored.get("experiment"), *code):
            file = Path(str(reference).rpartition(":")[0])
            if file.suffix == ".py":
                paths += [str(file), file.name, str(self.path / file.name)]
        return [path for path in paths if path and isinstance(path, str)]

    def claim(self, config: Any, run_identity: Identity, *, restart: bool) -> None:
        """Takes the folder for this run. Another run is refused, or with `restart` set aside."""
        if restart and (self.is_run() or self._has_lost_its_config()):
            self._set_aside()
        else:
            self.check_identity(run_identity)
        self.write_config(config, run_identity)
        self.upload()

    def upload(self) -> None:
        """Brings the run at a URL up to date. A local folder needs no upload."""
        if self._mirror is not None:
            self._mirror.upload()

    def require_writable(self, what: str) -> None:
        """Refuses a URL that no launch is training in, as nothing would be uploaded to it."""
        if self._mirror is None:
            stores.require_local(f"{what}, outside a launch", self.location)

    def forget_ending(self) -> None:
        """Removes a finished run's results, when the run is about to train further."""
        for stale in (self.result, self.test_predictions, self.illustrations):
            if hosts.is_chief():
                stale.unlink(missing_ok=True)

    def write_config(self, config: Any, run_identity: Identity) -> None:
        """Writes config.json: the resolved config, with the format version and the identity."""
        extra = {"format_version": FORMAT_VERSION, "identity": run_identity}
        files.write_json(self.config, redaction.settings(files.plain(config)) | extra)

    def check_identity(self, given: Identity) -> None:
        """Refuses a folder that holds another run, or other files under this run's names."""
        if not self.config.exists():
            clashing = [place.name for place in self._run_paths() if place.exists()]
            if clashing:
                raise UsageError(
                    f"{self.location}: holds {listing(clashing)} but no config.json, so it is "
                    "not a run. Nothing in it is touched: choose another checkpoint_dir, or move "
                    "those."
                )
        elif different := identity.differences(self.read_config()["identity"], given):
            lines = "".join(f"\n  {line}" for line in different[:10])
            raise UsageError(
                f"{self.location}: holds another run. It differs in:{lines}\nUse its settings, "
                "choose another checkpoint_dir, or add --restart to set the old run aside."
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Makes the folder and keeps other trainers out."""
        with contextlib.ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(self.lock.held())
            except OSError as error:
                raise UsageError(
                    f"{self.location}: cannot be used as the run folder: {error.strerror}. "
                    "Choose another with --config.checkpoint_dir."
                ) from error
            yield

    def has_trainer(self) -> bool:
        """Whether a process holds the folder for training."""
        return self.lock.is_in_use()

    def _stored(self) -> dict[str, Any]:
        return _json_object(self.config) or {}

    def _has_lost_its_config(self) -> bool:
        is_ours = "data_fingerprint" in (_json_object(self.environment) or {})
        return is_ours and _json_object(self.config) is None

    def _run_paths(self) -> list[Path]:
        """The paths that a run writes. config.json, which marks a run folder, is last."""
        return [
            self.result,
            self.test_predictions,
            self.checkpoints,
            self.tensorboard,
            self.seed_metrics,
            self.timings,
            self.illustrations,
            self.report,
            self.metrics,
            self.history,
            self.preprocessing,
            self.environment,
            self.config,
        ]

    def _written(self) -> list[Path]:
        """The files that the run has written, without any that the user has put among them."""
        folds = [RunFolder(path) for path in sorted(self.path.glob("fold-*"))]
        written = [entry for fold in folds if fold.is_run() for entry in fold._written()]
        for series in ("latest", "best", "best-eval_*"):
            steps = self.checkpoints.glob(f"{series}/*")
            written += [step for step in steps if _STEP.fullmatch(step.name)]
        written += self.tensorboard.glob("events.out.tfevents.*")
        written += self.tensorboard.glob("plugins/profile")
        return written + [place for place in self._run_paths() if place.is_file()]

    def _set_aside(self) -> None:
        """Moves the run's files to a numbered folder inside this one, where they still work."""
        targets = (self.path / "set-aside" / str(number) for number in itertools.count(1))
        target = next(path for path in targets if not path.exists())
        for entry in self._written():
            inside = entry.relative_to(self.path)
            (target / inside).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(entry, target / inside)  # checkpoints/ may be a link to another disk.
            with contextlib.suppress(OSError):  # A folder that still holds something stays.
                for folder in inside.parents[:-1]:
                    (self.path / folder).rmdir()
        logger.info("The earlier run is now in %s.", target)


def _json_object(path: Path) -> dict[str, Any] | None:
    with contextlib.suppress(UsageError):
        stored = files.read_json(path)
        if isinstance(stored, dict):
            return stored
    return None
