"""The run folder: which files it has, whose they are, and who may write them."""

import contextlib
import itertools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from haiku_models.errors import UsageError, listing, nearest
from haiku_models.runs import files, identity
from haiku_models.runs.identity import Identity
from haiku_models.runs.lock import Lock

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


class RunFolder:
    """The paths of one run. docs/runs.md describes each file."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.json"
        self.environment = self.path / "environment.json"
        self.preprocessing = self.path / "preprocessing.json"
        self.metrics = self.path / "metrics.jsonl"
        self.result = self.path / "result.json"
        self.test_predictions = self.path / "test_predictions.csv"
        self.seed_metrics = self.path / "seeds.jsonl"
        self.timings = self.path / "timings.jsonl"
        self.illustrations = self.path / "illustrations.json"
        self.report = self.path / "report.html"
        self.checkpoints = self.path / "checkpoints"
        self.tensorboard = self.path / "tensorboard"
        self.lock = Lock(self.path / ".lock")

    def fold(self, index: int) -> "RunFolder":
        """The run of one fold, if this is a cross-validation."""
        return RunFolder(self.path / f"fold-{index}")

    def read_config(self) -> dict[str, Any]:
        """Returns config.json, having checked that this release can read the run."""
        if not self.config.exists():
            inside = sorted(str(file.parent) for file in self.path.glob("*/config.json"))
            beside = [str(file.parent) for file in self.path.parent.glob("*/config.json")]
            runs = inside or [close for close in [nearest(str(self.path), beside)] if close]
            raise UsageError(
                f"{self.path}: is not a run folder, as it has no config.json. "
                + (f"Did you mean {listing(runs)}?" if runs else "Give the one that train printed.")
            )
        stored = files.read_json(self.config)
        version = stored.get("format_version") if isinstance(stored, dict) else None
        if not isinstance(version, int):
            raise UsageError(f"{self.config}: was not written by haiku-models. Use another folder.")
        if version > FORMAT_VERSION:
            raise UsageError(
                f"{self.path}: has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade haiku-models."
            )
        return stored

    def find_experiment(self, reference: str) -> str:
        """Finds a user's `FILE.py:NAME` that has moved, in the working folder or in this one."""
        where, _, name = reference.rpartition(":")
        if not where.endswith(".py"):
            return reference
        file = Path(where)
        for place in (file, Path(file.name), self.path / file.name):
            if place.is_file():
                return f"{place}:{name}"
        raise UsageError(
            f"{self.path}: needs a file of yours, which was {file}. "
            f"Put {file.name} in the working folder or in the run folder."
        )

    def write_config(self, config: Any, run_identity: Identity) -> None:
        """Writes config.json: the resolved config, with the format version and the identity."""
        extra = {"format_version": FORMAT_VERSION, "identity": run_identity}
        files.write_json(self.config, files.plain(config) | extra)

    def check_identity(self, given: Identity) -> None:
        """Refuses a folder that holds another run, or other files under this run's names."""
        if not self.config.exists():
            clashing = [entry.name for entry in self._entries() if entry.name[:5] != "fold-"]
            if clashing:
                raise UsageError(
                    f"{self.path}: holds {listing(clashing)} but no config.json, so it is not a "
                    "run to resume. Choose another checkpoint_dir, or add --restart."
                )
        elif different := identity.differences(self.read_config()["identity"], given):
            lines = "".join(f"\n  {line}" for line in different[:10])
            raise UsageError(
                f"{self.path}: holds another run. It differs in:{lines}\nUse its settings, choose "
                "another checkpoint_dir, or add --restart to set the old run aside."
            )

    def set_aside(self) -> None:
        """Moves the run's files to a numbered folder inside this one, where they still work."""
        if entries := self._entries():
            targets = (self.path / "set-aside" / str(number) for number in itertools.count(1))
            target = next(path for path in targets if not path.exists())
            target.mkdir(parents=True)
            for entry in entries:
                entry.rename(target / entry.name)
            logger.info("The earlier run is now in %s.", target)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Makes the folder and keeps other trainers out."""
        with contextlib.ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(self.lock.held())
            except OSError as error:
                raise UsageError(
                    f"{self.path}: cannot be used as the run folder: {error.strerror}. "
                    "Choose another with --config.checkpoint_dir."
                ) from error
            yield

    def has_trainer(self) -> bool:
        """Whether a process holds the folder for training."""
        return self.lock.is_in_use()

    def _entries(self) -> list[Path]:
        """The run's files that exist, config.json last: it is what marks a run folder."""
        owned = [self.result, self.test_predictions, self.checkpoints, self.tensorboard]
        owned += [self.seed_metrics, self.timings, self.illustrations, self.report]
        owned += [config.parent for config in self.path.glob("fold-*/config.json")]
        owned += [self.metrics, self.preprocessing, self.environment, self.config]
        return [entry for entry in owned if entry.exists()]
