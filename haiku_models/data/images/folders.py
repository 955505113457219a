"""Image files in folders: a folder for each class, with or without train/ and test/ above them."""

import functools
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from haiku_models import findings
from haiku_models.data import walking
from haiku_models.data.examples import UnreadableError
from haiku_models.data.images import decoding
from haiku_models.data.images.sources import NO_LABEL, Source, files_stamp
from haiku_models.data.splits import PART_NAMES
from haiku_models.errors import UsageError, counted, listing

logger = findings.logger(__name__)

_MOST_WRAPPERS = 3


class Files(Source):
    """Image files below `root`. Their names are packed into one array, as there may be millions."""

    IS_ON_DISK = True
    ENDINGS = "jp(e?g|e|2)|jfif|png|webp|bmp|gif|tiff?|p[pgb]m|avif|hei[cf]"
    """A file with such an ending counts as an image, and is reported if it cannot be read."""
    FORMATS: Sequence[str] = decoding.FORMATS
    EXAMPLE = "cats/1.jpg and dogs/2.jpg, or IDX files"

    def __init__(
        self, root: Path, names: Sequence[str], labels: Sequence[int], classes: Sequence[str] = ()
    ) -> None:
        self.title = str(root)
        self.classes = classes
        self._root = root
        self._names = np.array([os.fsencode(name) for name in names], np.bytes_)
        self._labels = np.array(labels, np.int32)

    def __len__(self) -> int:
        return len(self._names)

    @staticmethod
    def recognises(path: Path) -> bool:
        """Whether a file with another ending is an image, judged by its content."""
        return decoding.is_image(path)

    def read(self, index: int) -> tuple[Any, int]:
        try:
            with self._path(index).open("rb") as file:
                if os.fstat(file.fileno()).st_size > decoding.MAX_FILE_BYTES:
                    raise UnreadableError("is over 1 GiB: make it smaller")
                return file.read(), int(self._labels[index])
        except OSError as error:
            raise UnreadableError(f"cannot be read ({error.strerror})") from error

    def name(self, index: int) -> str:
        return walking.display_name(os.fsdecode(self._names[index]))

    def place(self, index: int) -> str:
        return walking.display_name(str(self._path(index)))

    def stamp(self) -> str:
        return f"{self._root.absolute()} {files_stamp(map(self._path, range(len(self))))}"

    def _path(self, index: int) -> Path:
        return self._root / os.fsdecode(self._names[index])


def unlabelled(path: Path, kind: type[Files] = Files) -> Files:
    """One file, or all the images at any depth of a folder."""
    if not path.is_dir():
        return kind(path.parent, [path.name], [NO_LABEL])
    names = list(_images(kind, path))
    if not names:
        raise UsageError(f"{path}: holds no {kind.NOUN}. Expected {', '.join(kind.FORMATS)} files.")
    return kind(path, names, [NO_LABEL] * len(names))


def parts_with_any_labels(key: str, root: Path) -> dict[str, Source]:
    """As `parts`, but where images are not all in class folders, they have no labels."""
    root = _unwrapped(root)
    named = {part: folder for folder in walking.subfolders(root) if (part := _part_name(folder))}
    train = named.get("train", root)
    if len(walking.subfolders(_unwrapped(train))) > 1 and not _loose_images(Files, train):
        return parts(key, root)
    others = [folder for folder in walking.subfolders(root) if folder not in named.values()]
    if "train" not in named or (others and len(named) == 1):
        return {"train": unlabelled(root)}
    _warn_of_others(root, others)
    return {part: unlabelled(folder) for part, folder in named.items()}


def parts(key: str, root: Path, kind: type[Files] = Files) -> dict[str, Source]:
    """Returns a folder's parts by their names in `splits.PARTS`; by default all is "train"."""
    root = _unwrapped(root) if key == "data.path" else root
    folders = walking.subfolders(root)
    named: dict[str, Path] = {}
    for folder in folders:
        part = _part_name(folder)
        if part and named.setdefault(part, folder) != folder:
            raise UsageError(
                f"{key}: {named[part]} and {folder} are both the {part} part. Move one."
            )
    others = [folder for folder in folders if folder not in named.values()]
    # "train" may also be a class, as in CIFAR-100 and Pascal VOC.
    if "train" not in named or not walking.subfolders(named["train"]):
        if len(named) > 1 and not others:
            raise _no_classes(kind, key, named.get("train", root))
        named = {part: folder for part, folder in named.items() if walking.subfolders(folder)}
        rest = [folder for folder in folders if folder not in named.values()]
        found: dict[str, Source] = {"train": _read_class_folders(kind, key, root, rest)}
    else:
        train = _unwrapped(named.pop("train"))
        found = {"train": _read_class_folders(kind, key, train, walking.subfolders(train))}
        _warn_of_others(root, others)
    for part, folder in named.items():
        is_wrapped = [_part_name(inner) for inner in walking.subfolders(folder)] == [part]
        folder = _unwrapped(folder) if is_wrapped else folder
        classes = walking.subfolders(folder)
        if len(classes) > 1 or any(_class_name(f) in found["train"].classes for f in classes):
            found[part] = _read_class_folders(kind, key, folder, classes)
        else:
            logger.warning(
                "%s: has no class folders, so it is left out. Use predict on it.", folder
            )
    return found


def _warn_of_others(root: Path, others: list[Path]) -> None:
    if others:
        names = listing([folder.name for folder in others])
        logger.warning("%s: leaving out %s, beside the parts.", root, names)


def _part_name(folder: Path) -> str | None:
    """Reads "train", and above class folders also "training_set" and "seg_test"."""
    words = re.split(r"[^a-z]+", folder.name.lower())
    found = {PART_NAMES[word] for word in words if word in PART_NAMES}
    is_part = len(found) == 1 and (len(words) == 1 or walking.subfolders(folder))
    return found.pop() if is_part else None


def _unwrapped(folder: Path) -> Path:
    """Descends through single wrapping folders, as an unpacked archive often has."""
    for _ in range(_MOST_WRAPPERS):
        inner = walking.subfolders(folder)
        if len(inner) == 1 and walking.subfolders(inner[0]):
            folder = inner[0]
    return folder


def _class_name(folder: Path) -> str:
    """macOS stores accents apart from their letters, and other systems joined."""
    return unicodedata.normalize("NFC", walking.display_name(folder.name))


def _read_class_folders(kind: type[Files], key: str, root: Path, folders: Sequence[Path]) -> Files:
    names: list[str] = []
    labels: list[int] = []
    classes: dict[str, int] = {}
    for folder in folders:
        found = [f"{folder.name}/{name}" for name in _images(kind, folder)]
        if found:
            names += found
            labels += [classes.setdefault(_class_name(folder), len(classes))] * len(found)
        else:
            logger.warning(
                "%s: holds no %s, so it is no class.", walking.display_name(str(folder)), kind.NOUN
            )
    if not names:
        raise _no_classes(kind, key, root)
    loose = _loose_images(kind, root)
    if loose:
        logger.warning("%s: leaving out %s in no class folder.", root, counted(loose, kind.NOUN))
    return kind(root, names, labels, tuple(classes))


def _no_classes(kind: type[Files], key: str, root: Path) -> UsageError:
    loose = _loose_images(kind, root)
    found = f"{counted(loose, kind.NOUN)} in no class folder" if loose else f"no {kind.NOUN}"
    return UsageError(
        f"{key}: {root} holds {found}. Expected a folder for each class, as in {kind.EXAMPLE}."
    )


def _loose_images(kind: type[Files], folder: Path) -> int:
    return sum(entry.is_file() and _is_image(kind, entry) for entry in walking.entries(folder))


def _images(kind: type[Files], folder: Path) -> Iterator[str]:
    return walking.files_below(folder, functools.partial(_is_image, kind), follow_links=True)


def _is_image(kind: type[Files], entry: os.DirEntry[str]) -> bool:
    if re.fullmatch(rf".*\.({kind.ENDINGS})", entry.name, re.I | re.S):
        return entry.is_file() or not Path(entry).exists()  # Broken links count, pipes do not.
    return entry.is_file() and kind.recognises(Path(entry))
