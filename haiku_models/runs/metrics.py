"""Writing a run's metrics to metrics.jsonl and to TensorBoard."""

import importlib
import json
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from haiku_models import compat
from haiku_models.errors import RunError
from haiku_models.runs import files
from haiku_models.runs.folder import RunFolder

_SECTIONS = ("train/", "validation/", "test/")
_TIMING = "train/steps_per_sec"


def read_rows(path: Path) -> list[dict[str, Any]]:
    """Returns the rows of a metrics.jsonl, without a last one that a kill cut short."""
    lines = path.read_text(encoding="utf-8", errors="replace").split("\n") if path.exists() else []
    rows = []
    for line in lines:
        try:
            rows.append(json.loads(line))
        except ValueError:
            continue
    return rows


class MetricsLog:
    """The metrics of one run. Threads may share it.

    A row that is already in the file, by step and names, is not written again. Timings go to
    TensorBoard alone, so that metrics.jsonl is the same for every repeat of a run.

    Args:
      folder: the run's.
      unit: a name, and how many of it make a step. Rows then give it too, and curves go by it.
    """

    def __init__(self, folder: RunFolder, unit: tuple[str, int] | None = None) -> None:
        self._folder = folder
        self._unit_name, self._unit_size = unit or ("", 1)
        self._lock = threading.Lock()
        self._written = {_key(row) for row in read_rows(folder.metrics)}
        self._tensorboard: Any = None
        self._purge_from: int | None = None
        self._error: OSError | None = None
        self.latest: dict[str, float] = {}
        """The newest value of each metric."""

    def cut_back(self, step: int) -> None:
        """Drops what was logged after the checkpoint at `step`, and any earlier ending's test."""
        with self._lock:
            rows = [
                row
                for row in read_rows(self._folder.metrics)
                if row["step"] <= step and not any(name.startswith("test/") for name in row)
            ]
            with files.replacing(self._folder.metrics) as file:
                file.writelines(json.dumps(row) + "\n" for row in rows)
            self._written = {_key(row) for row in rows}
            self._purge_from = step * self._unit_size + 1 if step else None

    def write(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Appends one row. A metric with a value for each device is logged as their mean."""
        numbers = {name: _number(value) for name, value in metrics.items()}
        row = {"step": int(step)} | {k: v for k, v in numbers.items() if k != _TIMING}
        if self._unit_name and len(row) > 1:
            row[f"{list(row)[1].partition('/')[0]}/{self._unit_name}"] = int(step) * self._unit_size
        with self._lock:
            self.latest = self.latest | numbers
            if len(row) == 1 or _key(row) in self._written:
                return
            self._written.add(_key(row))
            try:
                with self._folder.metrics.open("a", encoding="utf-8") as file:
                    file.write(json.dumps(files.plain(row)) + "\n")
                for name, value in numbers.items():
                    if np.isfinite(value):  # tensorboardX would complain on stderr.
                        self._events().add_scalar(name, value, int(step) * self._unit_size)
            except OSError as error:  # jaxline's logging thread would swallow it.
                self._error = error

    def write_images(self, step: int, images: Mapping[str, np.ndarray]) -> None:
        """Writes images, [H, W] or [B, H, W, C], to TensorBoard."""
        with self._lock:
            for name, batch in images.items():
                pixels = np.asarray(batch)
                pixels = pixels[None, ..., None] if pixels.ndim == 2 else pixels
                self._events().add_images(name, pixels, int(step), dataformats="NHWC")

    def check(self) -> None:
        """Raises the error of a write that failed."""
        if self._error is not None:
            raise RunError(
                f"{self._folder.metrics}: could not be written ({self._error}). "
                "Remove the cause, and the same command resumes."
            )

    def close(self) -> None:
        """Flushes TensorBoard's events."""
        with self._lock:
            if self._tensorboard is not None:
                self._tensorboard.close()
                self._tensorboard = None

    def _events(self) -> Any:
        if self._tensorboard is None:
            self._tensorboard = _import_tensorboardx().SummaryWriter(
                str(self._folder.tensorboard.resolve()), purge_step=self._purge_from, flush_secs=10
            )
        return self._tensorboard


class Writer:
    """jaxline's `Writer` over a `MetricsLog`. Names with no section get `section`."""

    def __init__(self, log: MetricsLog, section: str) -> None:
        self._log = log
        self._section = section

    def write_scalars(self, global_step: Any, scalars: Mapping[str, Any]) -> None:
        self._log.write(compat.host_step(global_step), self._named(scalars))

    def write_images(self, global_step: Any, images: Mapping[str, np.ndarray]) -> None:
        self._log.write_images(compat.host_step(global_step), self._named(images))

    def _named(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name if name.startswith(_SECTIONS) else f"{self._section}/{name}": value
            for name, value in values.items()
        }


def _import_tensorboardx() -> ModuleType:
    """Keeps it from importing an installed PyTorch, whose CUDA libraries can displace JAX's."""
    hidden = "torch" not in sys.modules
    if hidden:
        sys.modules["torch"] = None  # type: ignore[assignment]  # This makes the import fail.
    try:
        return importlib.import_module("tensorboardX")
    finally:
        if hidden:
            del sys.modules["torch"]


def _number(value: Any) -> float:
    return value if isinstance(value, int | float) else float(np.mean(value))


def _key(row: Mapping[str, Any]) -> tuple[int, int]:
    return row["step"], hash(frozenset(row))
