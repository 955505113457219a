"""Finding crystals: a folder with id_prop.csv, a table with a `cif` column, or plain files."""

import dataclasses
import gzip
import io
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pandas as pd

from haiku_models import stores
from haiku_models.data import in_memory, walking
from haiku_models.data.crystals import builder, cif_text
from haiku_models.data.examples import UnreadableError
from haiku_models.data.graphs.listings import Listing
from haiku_models.data.graphs.spec import GraphSpec
from haiku_models.data.in_memory import InMemory
from haiku_models.data.tables import cells
from haiku_models.data.tables.files import is_table_name, read_table
from haiku_models.data.tables.options import ReadOptions, items
from haiku_models.data.tables.table import Table
from haiku_models.errors import UsageError, listing

MAX_FILE_BYTES = 2**26
_INDEX = "id_prop.csv"
_ENDINGS = (".cif", "", ".CIF", ".cif.gz", ".vasp", ".poscar", "/CONTCAR", "/POSCAR")
_FILE_NAME = re.compile(r"(.*\.(cif|vasp|poscar)|.*(POS|CONT)CAR.*)(\.gz)?", re.IGNORECASE)
_COLUMNS = ("cif", "poscar", "structure", "file", "filename", "path")
_SAMPLE_ROWS = 50


def labelled(path: str, spec: GraphSpec) -> Listing:
    """The crystals that a table lists. A folder stands for its id_prop.csv."""
    if in_memory.is_folder(path):
        place = stores.local(path)
        if not (place / _INDEX).is_file():
            inside = [str(index.parent) for index in place.glob(f"*/{_INDEX}")]
            raise UsageError(
                f"{path}: has no {_INDEX}. "
                + (
                    f"Did you mean {listing(inside)}?"
                    if inside
                    else "Write one, with a line NAME,VALUE for each NAME.cif."
                )
            )
        path = str(place / _INDEX)
    usual = [name for name in _COLUMNS if name not in map(str.lower, items(spec.target))]
    return _from_table(path, spec.table.read_options, spec.column, usual, unique=True)


def unlabelled(path: str, spec: GraphSpec, column: str) -> Listing:
    """The crystals to predict for: a file, the files at any depth of a folder, or a table's."""
    if in_memory.is_folder(path):
        root = stores.local(path)
        names = list(_files(root))
        if not names:
            raise UsageError(f"{path}: holds no file named *.cif, *.vasp, POSCAR* or CONTCAR*.")
    elif not isinstance(path, InMemory) and _is_crystal(file := stores.local(path)):
        root = file.parent
        names = [file.name]
    else:
        options = spec.table.options_for_new_listing
        return _from_table(path, options, None, [column, *_COLUMNS], unique=False)
    ids = [walking.display_name(name) for name in names]
    table = Table(path, pd.DataFrame({"file": ids}))
    return Listing(table, "file", ids, lambda row: _read(root / names[row]))


def _from_table(
    path: str, options: ReadOptions, wanted: str | None, usual: Sequence[str], *, unique: bool
) -> Listing:
    folder = in_memory.folder_of(path)
    options = dataclasses.replace(options, holds_files=True)
    table = read_table(path, options)
    column = _column(table, folder, wanted, usual)
    # A first row such as "mp-1,failed" or "0,1" looks like a header, but names a crystal.
    if options.header is None and table.has_header and _find(folder, column):
        table = read_table(path, dataclasses.replace(options, header=False))
        column = _column(table, folder, wanted, usual)
    texts = table.text(column).tolist()
    if any("\n" in text.strip() for text in texts):
        return Listing(table, column, range(len(table)), lambda row: texts[row].encode())
    names = [cells.clean_text(text) for text in texts]
    return Listing(table, column, names, _file_reader(table, folder, names, unique))


def _column(table: Table, folder: Path, wanted: str | None, usual: Sequence[str]) -> str:
    """The column asked for, or a column with a usual name, or else the first that names files."""
    if wanted:
        return table.column_named("data.column", wanted)
    if table.has_header and (named := next(filter(None, map(table.find, usual)), None)):
        return named

    def crystals(name: str) -> int:
        texts = set(table.text(name).head(_SAMPLE_ROWS))
        return sum("\n" in t.strip() or bool(_find(folder, cells.clean_text(t))) for t in texts)

    # pandas' row numbers may name files too, but the ids beside them are what is meant.
    names = sorted(table.names, key=lambda n: len(table.names) > 2 and n.startswith("Unnamed: "))
    counts = {name: crystals(name) for name in names}
    return next(name for name in names if 2 * counts[name] >= max(counts.values()))


def _find(folder: Path, name: str) -> str | None:
    """The file that a name stands for, with "#BLOCK" after it if the name chooses a block."""
    # A table that was written on Windows has backslashes.
    stem = os.path.join(folder, name.replace("\\", "/"))  # noqa: PTH118 - it is faster
    found = next(filter(os.path.isfile, (stem + end for end in _ENDINGS if name)), None)
    file, _, block = name.rpartition("#")
    if found is None and file and (whole := _find(folder, file)):
        return f"{whole}#{block}"
    return found


def _file_reader(
    table: Table, folder: Path, names: list[str], unique: bool
) -> Callable[[int], bytes]:
    first_rows: dict[str, int] = {}

    def read(row: int) -> bytes:
        if not names[row]:
            raise UnreadableError("names no file")
        if (file := _find(folder, names[row])) is None:
            has_ending = _FILE_NAME.fullmatch(names[row])
            raise UnreadableError(
                f"is missing: there is no {names[row]}{'' if has_ending else '.cif'}"
            )
        if unique and (first := first_rows.setdefault(os.path.normpath(file), row)) != row:
            raise UnreadableError(f"is a duplicate of {table.locate([first])}")
        return _read(file)

    return read


def _read(path: str | Path) -> bytes:
    file, _, block = str(path).rpartition("#")
    if file and not Path(path).exists() and Path(file).is_file():
        return cif_text.chosen(builder.as_text(_read(file)), block).encode()
    try:
        with open(path, "rb", buffering=0) as raw:  # noqa: PTH123 - a Path takes as long as the read
            content = raw.read(min(os.fstat(raw.fileno()).st_size, MAX_FILE_BYTES + 1))
        if content[:2] == b"\x1f\x8b" and len(content) <= MAX_FILE_BYTES:
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_FILE_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise UnreadableError(
            f"cannot be read ({getattr(error, 'strerror', 0) or error})"
        ) from error
    if len(content) > MAX_FILE_BYTES:
        raise UnreadableError(f"is over {MAX_FILE_BYTES // 2**20} MiB, the limit")
    return content


def _files(root: Path) -> Iterator[str]:
    for folder, folders, files in os.walk(root):
        folders[:] = sorted(name for name in folders if name[0] != "." and name != "__MACOSX")
        for name in sorted(files):
            is_special = (file := Path(folder, name)).exists() and not file.is_file()
            if (
                name[0] != "."
                and _FILE_NAME.fullmatch(name)
                and not (is_special or is_table_name(name))
            ):
                yield file.relative_to(root).as_posix()


def _is_crystal(file: Path) -> bool:
    """Whether a file holds a crystal: judged by its name if possible, and else by its content."""
    if not file.is_file():
        return "#" in file.name and _find(file.parent, file.name) is not None
    if is_table_name(file.name) or _FILE_NAME.fullmatch(file.name):
        return not is_table_name(file.name)
    try:
        builder.parse(_read(file))
    except UnreadableError:
        return False
    return True
