"""Checkpoints on disk: Orbax arrays with checksums, written atomically and in the background."""

import concurrent.futures
import contextlib
import fcntl
import functools
import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from haiku_models.errors import RunError
from haiku_models.hardware import hosts
from haiku_models.runs import trees
from haiku_models.runs.trees import Nested

logger = logging.getLogger(__name__)

_ARRAYS = "arrays"
_VALUES = "values.json"
CHECKSUMS = "checksums.json"  # A checkpoint is complete once it has this file.
_TEMPORARY = ".temporary-"
_PLAIN_PATH = re.compile(r"(?!.*\.__lock)[A-Za-z0-9_./-]+")


class _DamagedError(Exception):
    pass


class Series:
    """One folder of checkpoints, each in a subfolder named after its step.

    Args:
      path: the folder.
      keep: how many checkpoints to keep.
      upload: is called in the background, as the last part of each save.
    """

    def __init__(
        self, path: Path, keep: int = 1, upload: Callable[[], None] = lambda: None
    ) -> None:
        self._upload = upload
        self.path = path
        self._keep = keep
        self._pending: concurrent.futures.Future[None] | None = None
        self._verified_step: int | None = None  # the last step that this object wrote or verified

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, oldest first."""
        return sorted(int(entry.name) for entry in self.path.glob("*") if entry.name.isdecimal())

    def save(self, step: int, tree: Nested) -> None:
        """Starts to write `tree`, whose arrays must be NumPy's and must not change afterwards.

        It first waits for the previous save, and raises that save's error if it failed.
        """
        self.wait()
        if step != self._verified_step:
            # Threads that import at once may each see the other's modules half made.
            orbax_library()
            writer = concurrent.futures.ThreadPoolExecutor(1, "checkpoint-writer")
            self._pending = writer.submit(self._write, step, tree)
            writer.shutdown(wait=False)  # The thread ends with the save.

    def outdate(self) -> None:
        """Lets the next save replace the newest checkpoint, even at the same step."""
        self.wait()
        self._verified_step = None

    def check(self) -> None:
        """As `wait`, but only if the save has ended."""
        if self._pending is not None and self._pending.done():
            self.wait()

    def wait(self) -> None:
        """Waits for the save in progress, and raises its error if it failed."""
        pending = self._pending
        self._pending = None
        if pending is not None and (error := pending.exception()):
            if isinstance(error, RunError):
                raise error
            code = re.search(r"os_error_code='(\d+)'", str(error))  # in a page of TensorStore's
            cause = os.strerror(int(code[1])) if code else error
            raise RunError(
                f"{self.path}: a checkpoint could not be saved ({cause}). The earlier ones are "
                "intact: remove the cause, and the same command resumes."
            ) from error

    def load(
        self, advice: str = "Restore a copy, or train afresh with --restart."
    ) -> tuple[int, Nested]:
        """Returns the newest checkpoint that is whole, with its step. Names any that is not."""
        damaged: dict[int, str] = {}
        while steps := [step for step in self.steps() if step not in damaged]:
            folder = self.path / str(steps[-1])
            try:
                with _locked(folder, fcntl.LOCK_SH):
                    tree = _read(folder)
            except Exception as error:  # Orbax has many kinds.
                if folder.exists():  # Otherwise a trainer has just replaced it with a newer one.
                    damaged[steps[-1]] = f"{folder} is damaged: {error}"
                continue
            for problem in damaged.values():
                logger.warning("%s. Using the checkpoint of step %d.", problem, steps[-1])
            self._verified_step = steps[-1]
            return steps[-1], tree
        problems = "; ".join(damaged.values()) or f"{self.path} holds no checkpoint"
        raise RunError(f"{problems}. {advice}")

    def _write(self, step: int, tree: Nested) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self._clear_temporary()  # A killed process may have left some.
        try:
            new = self.path / f"{_TEMPORARY}new"
            new.mkdir()
            _write_content(new, tree)
            self._discard([step] if step in self.steps() else [])
            new.rename(self.path / str(step))
            _sync(self.path)
            self._verified_step = step
            # Later steps are from a past that this run has left: it resumed from before them.
            kept = [other for other in self.steps() if other <= step][-self._keep :]
            for other in set(self.steps()) - set(kept):
                with _locked(self.path / str(other), fcntl.LOCK_EX | fcntl.LOCK_NB) as is_unread:
                    # A checkpoint that is being read is left for the next save to clear.
                    self._discard([other] if is_unread or other > step else [])
        finally:
            self._clear_temporary()
        self._upload()

    def _discard(self, steps: list[int]) -> None:
        """Renames first, so that a folder named after a step is never half deleted."""
        for step in steps:
            (self.path / str(step)).rename(self.path / f"{_TEMPORARY}{step}")

    def _clear_temporary(self) -> None:
        for folder in self.path.glob(f"{_TEMPORARY}*"):
            shutil.rmtree(folder, ignore_errors=True)


@functools.cache
def orbax_library() -> Any:
    """Imports Orbax on first use, so that a launch need not wait for it."""
    with warnings.catch_warnings():  # Its annotations name classes that JAX 0.12 has deprecated.
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="orbax")
        import orbax.checkpoint as ocp
    return ocp


def _orbax() -> Any:
    """Orbax for this process alone. By default it would wait for the other hosts."""
    ocp = orbax_library()
    options = {}
    if hosts.count() > 1:
        process = jax.process_index()
        options["multiprocessing_options"] = ocp.options.MultiprocessingOptions(process, {process})
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options), **options)


@contextlib.contextmanager
def _plain_name(folder: Path) -> Iterator[Path]:
    """Yields a path to `folder` that Orbax takes literally.

    It reads brackets and stars as a pattern, a backslash as a separator and "gs:" as a bucket, and
    then silently saves what it cannot load.
    """
    folder = folder.resolve()
    if _PLAIN_PATH.fullmatch(str(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch, "checkpoint")
        link.symlink_to(folder)
        yield link


def _restore(arrays: Path) -> Nested:
    """Also reads a save that lacks Orbax's last step, the merge, as one under a pattern does."""
    unmerged = arrays / "ocdbt.process_0"
    if (arrays / "d").exists() or not unmerged.exists():
        return _orbax().restore(arrays)
    with tempfile.TemporaryDirectory() as scratch:
        entries = {entry.name: entry for entry in (*arrays.iterdir(), *unmerged.iterdir())}
        for name, entry in entries.items():
            Path(scratch, name).symlink_to(entry)
        return _orbax().restore(scratch)


@contextlib.contextmanager
def _locked(folder: Path, kind: int) -> Iterator[bool]:
    """Yields False if another process holds the lock. With no locks, a reader has to try again."""
    with contextlib.ExitStack() as stack:
        is_free = True
        try:
            mode = "rb" if kind == fcntl.LOCK_SH else "r+b"
            fcntl.flock(stack.enter_context((folder / CHECKSUMS).open(mode)), kind)
        except OSError as error:
            is_free = not isinstance(error, BlockingIOError)
        yield is_free


def _write_content(folder: Path, tree: Nested) -> None:
    arrays = []
    values = []
    for path, leaf in trees.items(tree):
        if not isinstance(leaf, np.ndarray | np.generic):
            values.append({"path": path, "value": leaf})
        elif leaf.size:
            arrays.append((path, np.asarray(leaf)))
        else:  # Orbax refuses an array with no elements.
            values.append({"path": path, "empty": {"shape": leaf.shape, "dtype": leaf.dtype.name}})
    if arrays:
        with _plain_name(folder) as plain:
            _orbax().save(plain / _ARRAYS, trees.from_items(arrays))
    (folder / _VALUES).write_text(json.dumps(values), encoding="utf-8")
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    checksums = {path.relative_to(folder).as_posix(): _sha256(path) for path in files}
    (folder / CHECKSUMS).write_text(json.dumps(checksums, indent=2), encoding="utf-8")
    for written in (*folder.rglob("*"), folder):
        _sync(written)


def _read(folder: Path) -> Nested:
    """Verifies every file first: Orbax by itself would silently restore a flipped bit."""
    checksums = json.loads((folder / CHECKSUMS).read_text(encoding="utf-8"))
    for name, expected in checksums.items():
        if _sha256(folder / name) != expected:
            raise _DamagedError(f"{name} does not match its checksum")
    leaves = [
        (entry["path"], entry["value"] if "value" in entry else np.empty(**entry["empty"]))
        for entry in json.loads((folder / _VALUES).read_text(encoding="utf-8"))
    ]
    if any(name.startswith(_ARRAYS) for name in checksums):
        with _plain_name(folder) as plain:
            leaves += trees.items(_restore(plain / _ARRAYS))
    return trees.from_items(leaves)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
