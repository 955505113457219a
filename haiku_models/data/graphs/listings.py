"""Which entries a path holds, and the table with their other columns."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from haiku_models.data.examples import UnreadableError
from haiku_models.data.graphs.building import Content
from haiku_models.data.tables.table import Table


class Listing(NamedTuple):
    """Entries in the order of their table's rows.

    Attributes:
      table: a row for each entry.
      column: the column that holds the entries, or names their files.
      ids: what predictions call each entry.
      read: maps a row to its entry's text, or raises `UnreadableError`.
    """

    table: Table
    column: str
    ids: Sequence[str | int]
    read: Callable[[int], bytes]

    def contents(self) -> Iterator[Content]:
        """Yields each entry's text, or why it has none."""
        for row in range(len(self.table)):
            try:
                if row in self.table.broken:
                    raise UnreadableError(f"is in a broken row: {self.table.broken[row]}")
                yield self.read(row)
            except UnreadableError as error:
                yield error.with_traceback(None)

    def place(self, row: int) -> str:
        """Names an entry for a message."""
        return f"{self.table.locate([row])}: {self.table.cell(row, self.column)}"
