"""Random access to TFRecord files, without TensorFlow.

A record is its length (8 bytes), that length's checksum (4), its data, and the data's checksum (4).
"""

import os
import struct
from pathlib import Path

import google_crc32c
import numpy as np

from haiku_models.data.examples import UnreadableError
from haiku_models.errors import UsageError

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")


class Records:
    """One file's records, found by hopping from header to header."""

    def __init__(self, path: Path, expected: int) -> None:
        self._path = path
        offsets = [0]
        with path.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            while offsets[-1] + _HEADER.size <= size:
                header = os.pread(file.fileno(), _HEADER.size, offsets[-1])
                length, checksum = _HEADER.unpack(header)
                if checksum != _checksum(header[:8]):
                    break
                offsets.append(offsets[-1] + _HEADER.size + length + _FOOTER.size)
        if offsets[-1] != size or len(offsets) - 1 != expected:
            whole = sum(offset <= size for offset in offsets) - 1
            raise UsageError(
                f"{path}: is damaged: expected {expected:,} records, and found {whole:,} whole "
                "ones. Copy or prepare it again."
            )
        self._offsets = np.array(offsets)

    def __getitem__(self, index: int) -> bytes:
        start = self._offsets[index] + _HEADER.size
        stop = self._offsets[index + 1]
        with self._path.open("rb", buffering=0) as file:
            record = os.pread(file.fileno(), stop - start, start)
        data = record[: -_FOOTER.size]
        if _FOOTER.pack(_checksum(data)) != record[-_FOOTER.size :]:
            raise UnreadableError(f"fails its checksum in {self._path.name}")
        return data


def _checksum(data: bytes) -> int:
    """CRC-32C, rotated and shifted as the format asks."""
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32
