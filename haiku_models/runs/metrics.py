"""Writing a run's metrics to metrics.jsonl and to TensorBoard."""

import collections
import functools
import json
import logging
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from haiku_models.compat import patches
from haiku_models.errors import RunError
from haiku_models.hardware import hosts
from haiku_models.runs import files
from haiku_models.runs.events import EventFile
from haiku_models.runs.folder import RunFolder

logger = logging.getLogger(__name__)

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


def section_of(mode: str) -> str:
    """What the names of a mode's metrics start with."""
    return "validation" if mode == "eval" else mode


class MetricsLog:
    """The metrics of one run. Threads and processes may share it. Only the chief host writes.

    A row that is already in the file, by step and names, is not written again. Timings go to
    a file of their own, so that metrics.jsonl is the same for every repeat of a run.

    Args:
      folder: the run folder.
      unit: the name of a unit for curves to go by, and how many of that unit make a step.
      by_value: whether a row with other values is a new row, as from an evaluator with other data.
    """

    def __init__(
        self, folder: RunFolder, unit: tuple[str, int] | None = None, *, by_value: bool = False
    ) -> None:
        self._folder = folder
        self._unit_name, self._unit_size = unit or ("", 1)
        self._lock = threading.Lock()
        self._written: set[tuple[int, int]] = set()
        self._size = 0  # of the file, when `_written` was last up to date
        self._events = EventFile(folder.tensorboard)
        self._error: OSError | None = None
        self._queues: list[collections.deque[dict[str, Any]]] = []
        self._by_value = by_value
        self.latest: dict[str, float] = {}
        """The newest value of each metric."""

    def subscribe(self) -> collections.deque[dict[str, Any]]:
        """Returns a queue that gains each row which is written from now on."""
        self._queues.append(collections.deque())
        return self._queues[-1]

    def cut_back(self, step: int, *, keep_tests: bool = False) -> None:
        """Drops what was logged after the checkpoint at `step`, and an earlier ending's test."""
        if not hosts.is_chief():
            return
        with self._lock:
            others = (self._folder.seed_metrics, self._folder.timings)
            for path in (self._folder.metrics, *filter(Path.exists, others)):
                rows = [row for row in read_rows(path) if row["step"] <= step]
                rows = [r for r in rows if keep_tests or not any(k.startswith("test/") for k in r)]
                with files.replacing(path) as file:
                    file.writelines(json.dumps(row) + "\n" for row in rows)
            self._size = -1
            self._events.purge_from = step * self._unit_size + 1 if step else None

    def write(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Appends one row. A metric with a value for each device is logged as their mean."""
        found = dict(numbers(metrics))
        row = {"step": int(step)} | {k: v for k, v in found.items() if k != _TIMING}
        if self._unit_name and len(row) > 1:
            row[f"{list(row)[1].partition('/')[0]}/{self._unit_name}"] = int(step) * self._unit_size
        with self._lock:
            self.latest = self.latest | found
            try:
                if len(row) > 1 and hosts.is_chief() and self._append(row):
                    for queue in self._queues:
                        queue.append(dict(row))
                    self._events.add_scalars(int(step) * self._unit_size, found)
                    if _TIMING in found:
                        _append_json(
                            self._folder.timings, {"step": int(step), _TIMING: found[_TIMING]}
                        )
            except OSError as error:  # jaxline's logging thread would swallow it.
                self._error = error

    def write_seeds(self, step: int, metrics: Mapping[str, Sequence[float]]) -> None:
        """Appends each seed's values to seeds.jsonl. A step's last row counts."""
        if hosts.is_chief():
            _append_json(self._folder.seed_metrics, {"step": step, **metrics})

    def write_images(self, step: int, images: Mapping[str, np.ndarray]) -> None:
        """Writes images, [H, W], [H, W, C] or [B, H, W, C], to TensorBoard."""
        with self._lock:
            for name, pixels in images.items() if hosts.is_chief() else ():
                self._events.add_images(int(step) * self._unit_size, name, np.asarray(pixels))

    def write_histograms(self, step: int, arrays: Mapping[str, np.ndarray]) -> None:
        """Writes the distribution of each array's values to TensorBoard."""
        with self._lock:
            for name, values in arrays.items() if hosts.is_chief() else ():
                self._events.add_histogram(int(step) * self._unit_size, name, np.asarray(values))

    def check(self) -> None:
        """Raises the error of a write that failed."""
        if self._error is not None:
            raise RunError(
                f"{self._folder.metrics}: could not be written ({self._error}). "
                "Remove the cause, and the same command resumes."
            )

    def sync(self) -> None:
        """Makes sure that every row so far is on the disk, as it must be before a checkpoint."""
        self.check()
        if self._size > 0:
            with self._folder.metrics.open("ab") as file:
                os.fsync(file.fileno())

    def close(self) -> None:
        """Closes TensorBoard's file."""
        with self._lock:
            self._events.close()

    def _key(self, row: Mapping[str, Any]) -> tuple[int, int]:
        content = json.dumps(files.plain(row)) if self._by_value else frozenset(row)
        return row["step"], hash(content)

    def _append(self, row: Mapping[str, Any]) -> bool:
        self._folder.path.mkdir(parents=True, exist_ok=True)
        with self._folder.metrics.open("a+b") as file:
            start = b""
            size = file.tell()
            if size != self._size:  # Another process has written to it.
                self._written = set(map(self._key, read_rows(self._folder.metrics)))
                is_torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
                start = b"\n" if is_torn else b""
            is_new = self._key(row) not in self._written
            line = json.dumps(files.plain(row)) + "\n" if is_new else ""
            added = start + line.encode()
            file.write(added)
        self._written.add(self._key(row))
        self._size = size + len(added)
        return is_new


class Writer:
    """jaxline's `Writer`, with seeds and histograms. Names with no section get `section`."""

    def __init__(self, log: MetricsLog, section: str) -> None:
        self._log = log
        self._section = section

    def write_scalars(self, global_step: Any, scalars: Mapping[str, Any]) -> None:
        self._log.write(patches.host_step(global_step), self._named(scalars))

    def write_seeds(self, global_step: int, metrics: Mapping[str, Sequence[float]]) -> None:
        """Writes a value for each seed, where `write_scalars` has their mean."""
        self._log.write_seeds(global_step, self._named(metrics))

    def write_images(self, global_step: Any, images: Mapping[str, np.ndarray]) -> None:
        self._log.write_images(patches.host_step(global_step), self._named(images))

    def write_histograms(self, global_step: Any, arrays: Mapping[str, np.ndarray]) -> None:
        self._log.write_histograms(patches.host_step(global_step), self._named(arrays))

    def _named(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name if name.startswith(_SECTIONS) else f"{self._section}/{name}": value
            for name, value in values.items()
        }


def _append_json(path: Path, row: Mapping[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(files.plain(row)) + "\n")


def numbers(metrics: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Yields each metric as one number, by name. A nested metric is named by its path."""
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            yield from numbers(value, f"{prefix}{name}/")
        elif isinstance(value, int | float):
            yield f"{prefix}{name}", value
        else:
            try:
                yield f"{prefix}{name}", float(np.mean(value))
            except (TypeError, ValueError):
                _warn_once(f"{prefix}{name}")


@functools.cache
def _warn_once(name: str) -> None:
    logger.warning("%s is no number, so it is not logged.", name)


def mean_metrics(part: str, seeds: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Averages the seeds' metrics, and names them `part`/NAME. A count stays a whole number."""
    return {
        name: values[0] if len(set(values)) == 1 else float(np.mean(values))
        for name, values in by_seed(part, seeds).items()
    }


def by_seed(part: str, seeds: Sequence[Mapping[str, float]]) -> dict[str, list[float]]:
    """Each seed's value of the metrics that all seeds have."""
    names = [name for name in seeds[0] if all(name in seed for seed in seeds)] if seeds else []
    return {f"{part}/{name}": [np.asarray(seed[name]).item() for seed in seeds] for name in names}
