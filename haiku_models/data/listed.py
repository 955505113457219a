"""Examples that are a file each: listed in a table beside their targets, or in class folders."""

import abc
import dataclasses
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd

from haiku_models import stores
from haiku_models.data import in_memory, parallel, splits, walking
from haiku_models.data.dataset import Dataset
from haiku_models.data.examples import Examples, UnreadableError
from haiku_models.data.in_memory import InMemory
from haiku_models.data.tables import cells, choose_target, files, target_values
from haiku_models.data.tables.options import items
from haiku_models.data.tables.spec import TableSpec
from haiku_models.data.tables.table import Table
from haiku_models.data.tables.targets import CLASS, AnyTarget
from haiku_models.errors import UsageError, listing

_SAMPLE_ROWS = 50
_FILE = "file"


class FileList(NamedTuple):
    """A table whose `column` has the `names` of files, from the folder `root`."""

    table: Table
    column: str
    root: Path
    names: Sequence[str]


class FileDataset(Dataset):
    """A dataset of files that fit in memory. A subclass says how to `decode` a file."""

    ENDINGS: ClassVar[tuple[str, ...]]
    """The endings of the files to read in a folder, in lower case, such as ".wav"."""
    EXAMPLE = "--config.data.path=FOLDER, with a folder for each class, or a TABLE of files"

    @abc.abstractmethod
    def decode(self, path: Path) -> Any:
        """Returns what the encoder is to get for a file, or raises `UnreadableError`."""

    def read(self, path: str, labelled: bool) -> Examples:
        parts = _part_folders(path) if labelled else {}
        path = parts.get("test") or parts.get("validation") or parts.get("train") or path
        found = self._list_files(path, labelled)
        paths = [found.root / name for name in found.names]
        workers = self.spec.workers or parallel.cores()
        results = parallel.in_threads(self._read_file, paths, workers)
        results = parallel.tracked(results, len(paths), "Reading")
        inputs, digests, errors = zip(*results, strict=True)
        content = found.table.fingerprint() + "".join(digests)
        return Examples(
            path,
            list(inputs),
            np.arange(len(paths)),
            columns=self.columns_of(found.table),
            column=found.column,
            fingerprint=hashlib.sha256(content.encode()).hexdigest(),
            digests=np.array(digests),
            errors={row: error for row, error in enumerate(errors) if error},
            name=found.names.__getitem__,
            place=lambda row: str(paths[row]),
        )

    def paths(self) -> dict[str, str]:
        given = super().paths()
        inside = _part_folders(given["train"])
        found = inside | given | {"train": inside.get("train", given["train"])}
        return {part: found[part] for part in splits.PARTS if part in found}

    def fit_target(self, examples: Examples, rows: np.ndarray) -> AnyTarget:
        """Folders are classes even if their names are numbers."""
        if not in_memory.is_folder(examples.source):
            return super().fit_target(examples, rows)
        assert examples.columns is not None
        spec = dataclasses.replace(self.spec.table, task=self.spec.task or "classification")
        return choose_target.choose_target(examples.columns, spec, [CLASS], rows, "standard")

    def read_targets(self, examples: Examples, target: AnyTarget) -> tuple[np.ndarray, np.ndarray]:
        is_folder = in_memory.is_folder(examples.source)
        if len(target.names) > 1 or not (is_folder or list(target.names) == [CLASS]):
            return super().read_targets(examples, target)
        assert examples.columns is not None
        names = [CLASS] if examples.table.find(CLASS) else self.target_names(examples)
        return target_values.read_named(examples.columns, target, names)

    def _read_file(self, path: Path) -> tuple[Any, str, str]:
        """Returns a file's input, its hash, and an error, which is empty if it was read."""
        if not path.is_file():
            return None, "", "is missing"
        try:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            return self.decode(path), digest, ""
        except UnreadableError as error:
            return None, "", str(error)
        except OSError as error:
            return None, "", f"cannot be read ({error.strerror or error})"

    def _list_files(self, path: str, labelled: bool) -> FileList:
        ending = _ending(path)
        if in_memory.is_folder(path):
            root = stores.local(path)
            names = sorted(walking.files_below(root, self._has_ending, follow_links=False))
        elif ending in self.ENDINGS and not isinstance(path, InMemory):
            file = stores.local(path)
            root = file.parent
            names = [file.name]
        elif ending == ".npy":
            raise UsageError(
                f"{path}: expected {listing(self.ENDINGS)} files, a folder or a table of them; got "
                "an array. Give the files' paths."
            )
        else:
            column = self.spec.column if labelled else None
            return in_table(path, self.spec.table, column, self.layout.get("column"), labelled)
        if not names:
            raise UsageError(f"{path}: holds no {self.NOUN}. Expected {listing(self.ENDINGS)}.")
        frame = {_FILE: names}
        if labelled:
            loose = [name for name in names if "/" not in name]
            if loose:
                raise UsageError(
                    f"{path}: {listing(loose, 3)} is in no class folder. Expected a folder for "
                    "each class, or a table of files and their targets."
                )
            frame[CLASS] = [name.partition("/")[0] for name in names]
        return FileList(Table(path, pd.DataFrame(frame, dtype="str")), _FILE, root, names)

    def _has_ending(self, entry: os.DirEntry[str]) -> bool:
        return Path(entry.name).suffix.lower() in self.ENDINGS


def _ending(path: str) -> str:
    """A file's ending in lower case. A single array in memory counts as an .npy file."""
    if isinstance(path, InMemory):
        return ".npy" if isinstance(path.value, np.ndarray) else ""
    return stores.local(path).suffix.lower()


def _part_folders(path: str) -> dict[str, str]:
    """The folders such as train/ and test/ that stand above the class folders, by part."""
    if not in_memory.is_folder(path):
        return {}
    inside = _visible_folders(stores.local(path))
    named = {splits.PART_NAMES.get(folder.name.lower(), ""): folder for folder in inside}
    if "train" not in named or not _visible_folders(named["train"]):  # "train" may also be a class.
        return {}
    if "" in named or len(named) < len(inside):
        raise UsageError(
            f"{path}: expected class folders, or only train/, val/ and test/ with class folders in "
            f"each; got {listing([folder.name for folder in inside])}."
        )
    return {part: str(folder) for part, folder in named.items()}


def _visible_folders(folder: Path) -> list[Path]:
    return [inner for inner in walking.subfolders(folder) if not inner.name.startswith("_")]


def is_table(path: str) -> bool:
    """Whether a path names a table, which may list files."""
    if isinstance(path, InMemory):
        return not path.holds_arrays
    place = stores.local(path)
    is_arrays = place.suffix.lower() in (".npz", ".npy", ".zip")
    return place.is_file() and not is_arrays and files.is_table_name(place.name)


def in_table(
    path: str, spec: TableSpec, wanted: str | None, usual: str | None, labelled: bool
) -> FileList:
    """Reads a table with a column of files, whose paths are relative to the table's folder.

    The column is `wanted`, or else `usual`, or else the column that names the most files.
    """
    root = in_memory.folder_of(path)
    options = spec.read_options if labelled else spec.options_for_new_listing
    options = dataclasses.replace(options, holds_files=True)
    table = files.read_table(path, options)
    if options.header is None and table.has_header and any(_is_file(root, n) for n in table.names):
        table = files.read_table(path, dataclasses.replace(options, header=False))
    column = table.column_named("data.column", wanted) if wanted else None
    if column is None and usual and table.has_header:
        column = table.find(usual)
    column = column or _column_of_files(table, root, items(spec.target))
    names = [_as_path(text) for text in table.text(column)]
    return FileList(table, column, root, names)


def _column_of_files(table: Table, root: Path, targets: Sequence[str]) -> str:
    counts = {
        name: sum(_is_file(root, text) for text in table.text(name).head(_SAMPLE_ROWS))
        for name in table.names
        if name not in targets
    }
    if not any(counts.values()):
        raise UsageError(
            f"{table.source}: expected a column of file names, with their endings, relative to "
            f"the table's own folder, {root.absolute()}. None of {listing(table.names, 12)} names "
            "a file there."
        )
    return max(counts, key=counts.__getitem__)


def _as_path(text: str) -> str:
    """A table that was written on Windows has backslashes."""
    return cells.clean_text(text).replace("\\", "/")


def _is_file(root: Path, text: str) -> bool:
    return os.path.isfile(root / _as_path(text))  # noqa: PTH113 - a Path raises on a long name
