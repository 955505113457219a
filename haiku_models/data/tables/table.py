"""A table as it came from its file, before any column has been given a meaning."""

import collections
import dataclasses
import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from haiku_models import findings
from haiku_models.data.tables import cells
from haiku_models.data.tables.options import ReadOptions
from haiku_models.errors import UsageError, counted, listing, nearest, suggestion

logger = findings.logger(__name__)

MAX_COLUMNS = 20_000
MAX_UNPACKED_BYTES = 2**31


@dataclasses.dataclass(frozen=True)
class Table:
    """Named columns of N cells each: numbers or times where all cells plainly are, and else text.

    Attributes:
      source: the path, as the user gave it.
      frame: the cells, indexed 0 to N - 1. Without a header, columns are named "0", "1", ...
      has_header: whether the file named its columns.
      lines: [N], the line of a text file or a sheet on which each row starts; else None.
      delimiter: a text file's delimiter.
      broken: why a row could not be split into its cells, by row. Its cells are empty.
      written: for each column of numbers that was text in the file, a getter of that text.
      strings: the columns whose format says that they are text, whatever they look like.
      mixed: the columns of text in which some cells were numbers by their format.
      categories: the columns whose format says that they are categories.
      is_json: whether the file was JSON, which counts times in milliseconds.
      are_records: whether each row named its cells, and so may leave out an empty cell.
      shown: [N] texts for each column whose format says more than its numbers: "35%", "1998Q1".
      nested: for each column of structs, the further columns that hold its fields.
    """

    source: str
    frame: pd.DataFrame
    has_header: bool = True
    lines: np.ndarray | None = None
    delimiter: str | None = None
    broken: dict[int, str] = dataclasses.field(default_factory=dict)
    written: Mapping[str, Callable[[], pa.ChunkedArray]] = dataclasses.field(default_factory=dict)
    strings: set[str] = dataclasses.field(default_factory=set)
    mixed: set[str] = dataclasses.field(default_factory=set)
    is_json: bool = False
    categories: set[str] = dataclasses.field(default_factory=set)
    are_records: bool = False
    shown: dict[str, pd.Series] = dataclasses.field(default_factory=dict)
    nested: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def names(self) -> list[str]:
        """The column names, in the file's order."""
        return list(self.frame.columns)

    def locate(self, rows: Sequence[int] | np.ndarray) -> str:
        """Names rows as the user would look them up: by line in a text file, else by index."""
        unit = "row" if self.lines is None else "line"
        numbers = np.asarray(rows) if self.lines is None else self.lines[np.asarray(rows)]
        return f"{unit}{'s' if len(numbers) > 1 else ''} {listing(numbers.tolist())}"

    def text(self, name: str) -> pd.Series:
        """Returns a column's [N] cells as they were written."""
        if name in self.written:
            return self.written[name]().to_pandas()
        return cells.as_text(self.frame[name])

    def cell(self, row: int, name: str) -> str:
        """Quotes a cell for a message."""
        if name in self.written:
            return cells.quoted(self.written[name]()[row].as_py())
        return cells.quoted(str(self.frame[name].iloc[row]))

    def is_typed_number(self, name: str) -> bool:
        """Whether a column is numbers by its format, and not just by how its text looks."""
        is_number = self.frame[name].dtype.kind in "iuf"
        return is_number and self.delimiter is None and name not in self.strings

    def is_blank(self, name: str) -> bool:
        """Whether a column of text has nothing in any cell."""
        return cells.is_text(self.frame[name]) and not (self.frame[name] != "").any()

    def renamed(self, old_names: Mapping[str, str]) -> Self:
        """Returns some of the columns, under the keys of `old_names`."""
        pairs = old_names.items()
        return dataclasses.replace(
            self,
            frame=self.frame[list(old_names.values())].set_axis(list(old_names), axis="columns"),
            written={new: self.written[old] for new, old in pairs if old in self.written},
            strings={new for new, old in pairs if old in self.strings},
            mixed={new for new, old in pairs if old in self.mixed},
            shown={new: self.shown[old] for new, old in pairs if old in self.shown},
            categories={new for new, old in pairs if old in self.categories},
            nested={},
        )

    def with_columns(self, texts: Mapping[str, pd.Series]) -> Self:
        """Adds or replaces columns of [N] texts, in which numbers have a decimal point."""
        if not texts:
            return self
        return dataclasses.replace(
            self,
            frame=pd.DataFrame({**dict(self.frame.items()), **texts}, copy=False),
            written={name: text for name, text in self.written.items() if name not in texts},
            mixed={*self.mixed, *texts},
        )

    def find(self, name: str) -> str | None:
        """Returns the column called `name`, forgiving case, spaces and underscores."""
        if name in self.frame.columns:
            return name
        alike = [column for column in self.names if loose_name(column) == loose_name(name)]
        return alike[0] if len(alike) == 1 else None

    def column_named(self, key: str, wanted: str) -> str:
        """Returns the column that the setting `key` gives by name or by 0-based index."""
        found = self.find(wanted)
        if found is not None:
            return found
        count = len(self.names)
        if re.fullmatch(r"-?[0-9]+", wanted):
            if -count <= int(wanted) < count:
                return self.names[int(wanted)]
            raise UsageError(
                f"{key}: {self.source} has {count} columns, so an index must be from 0 to "
                f"{count - 1}; got {wanted}. If that is a name, set data.header=True."
            )
        advice = (
            suggestion(wanted, self.names)
            if self.has_header
            else f"No header row with {count} names was found: give an index from 0 to "
            f"{count - 1}, or set data.header, data.skip_rows or data.delimiter."
        )
        raise UsageError(f"{key}: {self.source} has no column {wanted!r}. {advice}")

    def columns_named(self, key: str, wanted: Sequence[str]) -> list[str]:
        """As `column_named`, for a comma-separated list. A name may itself hold commas."""
        names: list[str] = []
        most_pieces = 1 + max(name.count(",") for name in self.names)
        start = 0
        while start < len(wanted):
            ends = range(min(len(wanted), start + most_pieces), start + 1, -1)
            end = next((e for e in ends if self.find(",".join(wanted[start:e]))), start + 1)
            names.append(self.column_named(key, ",".join(wanted[start:end]).strip()))
            start = end
        return list(dict.fromkeys(names))

    def fingerprint(self) -> str:
        """Hashes the names and cells, so that packing or moving a file changes nothing."""
        digest = hashlib.sha256()
        fields = {name for names in self.nested.values() for name in names}
        for name, column in self.frame.items():
            if name in fields:  # The struct's text has these cells.
                continue
            digest.update(f"{name}\0".encode())
            if name in self.written:
                digest.update(_joined(self.written[name]()))
            elif cells.is_text(column):
                digest.update(_joined(pa.table({name: column})[name]))
            elif isinstance(column.dtype, pd.DatetimeTZDtype):
                digest.update(column.dt.tz_convert(None).to_numpy().tobytes())
            else:
                digest.update(column.to_numpy().tobytes())
        return digest.hexdigest()


def _joined(text: pa.ChunkedArray) -> pa.Buffer:
    """The cells in UTF-8, with a zero byte between each two."""
    whole = text.cast(pa.large_string()).combine_chunks()
    as_one_list = pa.LargeListArray.from_arrays([0, len(whole)], whole)
    return pc.binary_join(as_one_list, pa.scalar("\0", pa.large_string()))[0].as_buffer()


def loose_name(name: str) -> str:
    """The form in which "Model Year" and "model_year" are equal."""
    return re.sub(r"[\s_]+", "", cells.clean_text(name).casefold())


def left_out(
    wanted: Sequence[str], given: Sequence[str], known: Sequence[str], *, are_records: bool
) -> list[str]:
    """Returns the `wanted` columns that are not `given` because they are empty in every row.

    A null `address` has no `address.town`, and a record need not have a key. But a key that is not
    among the `known` columns, and resembles a wanted column, is a misspelling.
    """
    present = set(map(loose_name, given))
    usual = {loose_name(part) for name in known for part in (name, *_outer_names(name))}
    strange = [name for name in given if loose_name(name) not in usual]
    may_omit = are_records and len(strange) < len(given)
    return [
        name
        for name in wanted
        if loose_name(name) not in present
        and (
            present.intersection(map(loose_name, _outer_names(name)))
            or (may_omit and not nearest(name, strange))
        )
    ]


def _outer_names(name: str) -> list[str]:
    """For "a.b.c", these are "a" and "a.b"."""
    return [name[: dot.start()] for dot in re.finditer(r"\.", name)]


def whole(table: Table) -> Table:
    """Refuses a table with rows that could not be split into their cells."""
    if table.broken:
        raise bad_rows(table, table.broken, "Correct them, or set data.delimiter.")
    return table


def bad_rows(table: Table, reasons: Mapping[int, str], advice: str) -> UsageError:
    """The error for rows that cannot be read, which names the first few."""
    lines = [f"  {table.locate([row])}: {reasons[row]}" for row in sorted(reasons)[:5]]
    more = [f"  and {len(reasons) - len(lines):,} more"] if len(reasons) > len(lines) else []
    head = f"{table.source}: cannot read {counted(len(reasons), 'row')}."
    return UsageError("\n".join([head, *lines, *more, advice]))


def warn_of_dropped(table: Table, rows: np.ndarray, why: str, advice: str = "") -> None:
    """Names the `rows` that are left out, if any. `why` follows the words "dropped 3 rows"."""
    if len(rows):
        dropped = f"dropped {counted(len(rows), 'row')} {why}"
        logger.warning("%s: %s: %s.%s", table.source, dropped, table.locate(rows), advice)


def check_width(source: str, count: int) -> None:
    """Refuses a table with too many columns."""
    if count > MAX_COLUMNS:
        raise UsageError(
            f"{source}: has {count:,} columns; the limit is {MAX_COLUMNS:,}. "
            "If rows and columns are swapped, save it with one example a row."
        )


def check_rows(source: str, count: int, options: ReadOptions) -> None:
    """Refuses more rows than the caller can take."""
    if options.max_rows is not None and count > options.max_rows:
        raise UsageError(
            f"{source}: has too many rows: the limit is {options.max_rows:,}. Thin it out."
        )


def check_size(source: str, unpacked_bytes: int) -> None:
    """Refuses a table that is too large to hold in memory."""
    if unpacked_bytes > MAX_UNPACKED_BYTES:
        raise UsageError(
            f"{source}: unpacks to more than {MAX_UNPACKED_BYTES / 2**30:g} GiB, the limit for a "
            "table. Save fewer rows or columns."
        )


def unique_names(source: str, names: Sequence[str]) -> list[str]:
    """Cleans column names, names the nameless as pandas does, and refuses a name given twice."""
    cleaned = [cells.clean_text(name) or f"Unnamed: {index}" for index, name in enumerate(names)]
    repeated = [name for name, count in collections.Counter(cleaned).items() if count > 1]
    if repeated:
        raise UsageError(
            f"{source}: more than one column is called {listing([repr(n) for n in repeated])}. "
            "Give each its own name; if that row is data, set data.header=False."
        )
    return cleaned
