"""A file of events for TensorBoard.

Each event is written at once. tensorboardX's background writer would lose the last events to a kill
and block for ever on a full disk, and its plain writer waits for the disk at each flush.
"""

import contextlib
import functools
import importlib
import math
import os
import socket
import struct
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

_BINS = 64


class EventFile:
    """Opens its file in `folder` at the first event."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: BinaryIO | None = None
        self.purge_from: int | None = None
        """The step from which TensorBoard should forget what earlier files say."""

    def add_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        """Writes the finite scalars."""
        summary = _library().proto.summary_pb2.Summary()
        for name, value in scalars.items():
            if math.isfinite(value):  # tensorboardX would complain on stderr.
                summary.MergeFrom(_library().summary.scalar(name, value))
        self._add(step, summary=summary)

    def add_images(self, step: int, name: str, pixels: np.ndarray) -> None:
        """Writes [H, W], [H, W, C] or [B, H, W, C], of bytes or of numbers from 0 to 1."""
        pixels = pixels[..., None] if pixels.ndim == 2 else pixels
        pixels = pixels[None] if pixels.ndim == 3 else pixels
        pixels = pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32).clip(0, 1)
        self._add(step, summary=_library().summary.image(name, pixels, dataformats="NHWC"))

    def add_histogram(self, step: int, name: str, values: np.ndarray) -> None:
        """Writes the distribution of the finite values."""
        values = values.astype(np.float64).ravel()
        values = values[np.isfinite(values)]
        if len(values):
            self._add(step, summary=_library().summary.histogram(name, values, _BINS))

    def close(self) -> None:
        """Closes the file. A failed write has already been reported."""
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._file.close()
            self._file = None

    def _add(self, step: int, **content: Any) -> None:
        events = _library().proto.event_pb2
        if self._file is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}"
            self._file = (self._folder / f"{name}.{os.getpid()}.{id(self):x}").open("ab")
            self._add(0, file_version="brain.Event:2")
            if self.purge_from is not None:
                start = events.SessionLog(status=events.SessionLog.START)
                self._add(self.purge_from, session_log=start)
        event = events.Event(wall_time=time.time(), step=step, **content).SerializeToString()
        for part in (struct.pack("<Q", len(event)), event):  # a TFRecord
            self._file.write(part + struct.pack("<I", _library().record_writer.masked_crc32c(part)))
        self._file.flush()


@functools.cache
def _library() -> Any:
    """Imports tensorboardX without PyTorch, whose CUDA libraries can displace JAX's."""
    hidden = "torch" not in sys.modules and "tensorboardX" not in sys.modules
    if hidden:
        sys.modules["torch"] = None  # type: ignore[assignment]  # This makes the import fail.
    try:
        return importlib.import_module("tensorboardX")
    finally:
        if hidden:
            del sys.modules["torch"]
