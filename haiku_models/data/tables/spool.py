"""The cells of a text file as they were written, kept on disk until a column is asked for.

A table's numbers take a third of the room of their text. The text is still needed, a column at a
time: for a run's identity, for codes such as 007, and to copy a cell through or quote it.
"""

import tempfile
import weakref
from collections.abc import Sequence

import pyarrow as pa

from haiku_models.errors import RunError

_MOST_BYTES_IN_MEMORY = 2**22
_SCHEMA = pa.schema([("cells", pa.string())])


class Spool:
    """Columns of text, which grow by a block of rows at a time."""

    def __init__(self, width: int) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places: list[list[tuple[int, int]]] = [[] for _ in range(width)]
        self._end = 0
        self._latest: tuple[int, pa.ChunkedArray] | None = None

    def append(self, columns: Sequence[pa.Array]) -> None:
        """Adds a block."""
        self._latest = None
        try:
            self._file.seek(self._end)
            for places, cells in zip(self._places, columns, strict=True):
                size = self._file.write(pa.record_batch([cells], schema=_SCHEMA).serialize())
                places.append((self._end, size))
                self._end += size
            self._file.flush()
        except OSError as error:
            raise RunError(
                f"{tempfile.gettempdir()}: cannot hold a copy of the table while it is read: "
                f"{error.strerror}. Make room there, or set TMPDIR to another folder."
            ) from error

    def column(self, index: int, rows: int | None = None) -> pa.ChunkedArray:
        """Returns a column, or its first `rows`. The latest stays in memory."""
        if self._latest is None or self._latest[0] != index:
            self._latest = index, self._read(index)
        return self._latest[1].slice(0, rows)

    def _read(self, index: int) -> pa.ChunkedArray:
        chunks = []
        for start, size in self._places[index]:
            self._file.seek(start)
            message = pa.py_buffer(self._file.read(size))
            chunks.append(pa.ipc.read_record_batch(message, _SCHEMA).column(0))
        return pa.chunked_array(chunks, pa.string())
