"""Reading Weka's ARFF, through liac-arff."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO

import pyarrow as pa

from haiku_models.data.tables import cells, typed
from haiku_models.data.tables.options import ReadOptions
from haiku_models.data.tables.table import Table, check_width
from haiku_models.errors import UsageError

_CELLS_A_BLOCK = 500_000
_START = re.compile(r"(?i)(\s*%[^\n]*\n)*+\s*@relation\s")
_ATTRIBUTE = re.compile(r"""(?i)\s*@attribute\s+('.*?'|".*?"|[^\s{]+)\s*(.*)""")
# liac-arff knows no dates or ranges, and would cut the fraction off an "integer".
_PLAIN_TYPES = {"date": "STRING", "integer": "NUMERIC", "real": "NUMERIC", "numeric": "NUMERIC"}


def starts(text: str) -> bool:
    """Whether a text begins as ARFF does."""
    return _START.match(text) is not None


def read(source: str, text: TextIO, options: ReadOptions) -> Table:
    """Reads the table."""
    import arff

    numbers = itertools.count(1)  # liac-arff counts only the header's lines.
    lines = (line for line, _ in zip(text, numbers, strict=False))
    try:
        found = arff.load(_with_plain_types(lines), return_type=arff.DENSE_GEN)
        names = [name for name, _ in found["attributes"]]
        check_width(source, len(names))
        table = typed.joined(source, _blocks_of_rows(found["data"], names), options)
        nominal = (name for name, kind in found["attributes"] if isinstance(kind, list))
        table.categories.update(map(cells.clean_text, nominal))
        return table
    except (UsageError, UnicodeError):
        raise
    except (arff.ArffException, ValueError, TypeError, IndexError) as error:
        cause = re.sub(r",? (at|in) line %d", "", getattr(error, "message", None) or str(error))
        raise UsageError(
            f"{source}, line {next(numbers) - 1}: is no valid ARFF: {cause}"
        ) from error


def _with_plain_types(lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        if match := _ATTRIBUTE.match(line):
            name, kind = match.groups()
            word = re.split(r"\W", kind.lower())[0]
            yield f"@attribute {name} {_PLAIN_TYPES.get(word, kind)}"
        else:
            yield line.replace("\t", " ") if line.lstrip().startswith("@") else line


def _blocks_of_rows(rows: Iterator[list[Any]], names: Sequence[str]) -> Iterator[pa.Table]:
    while block := list(itertools.islice(rows, _CELLS_A_BLOCK // len(names) + 1)):
        yield typed.block_of(dict(zip(names, zip(*block, strict=True), strict=True)))
