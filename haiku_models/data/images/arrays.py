"""Image sets that come as arrays: .npz and .npy files, IDX files, and scikit-learn's digits.

Axes: N images, H height, W width, C channels.
"""

import gzip
import hashlib
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from haiku_models import findings
from haiku_models.data.examples import UnreadableError
from haiku_models.data.images.depth import BYTE, Levels, Span
from haiku_models.data.images.sources import NO_LABEL, ImageFacts, Source
from haiku_models.data.in_memory import InMemory
from haiku_models.data.splits import PART_NAMES
from haiku_models.errors import UsageError, check_choice, listing

logger = findings.logger(__name__)

MAX_BYTES = 2**33
_MOST_CHANNELS = 4
_IMAGE_WORDS = frozenset({"x", "image", "images", "imgs", "data", "inputs"})
_LABEL_WORDS = frozenset({"y", "label", "labels", "target", "targets"})
_LABEL_TYPES = {"b": "boolean", "i": "integer", "u": "integer", "f": "integer"}
_IDX_NAME = re.compile(r".*images.idx[34].ubyte(\.gz)?", re.IGNORECASE)
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_DAMAGE = (OSError, EOFError, ValueError, zlib.error, zipfile.BadZipFile, struct.error)


class Arrays(Source):
    """Images [N, H, W, C] in memory, which `read` maps from their `span` to 0 to 255."""

    def __init__(self, title: str, images: np.ndarray, labels: np.ndarray | None) -> None:
        self.title = title
        self.images = _as_images(title, images)
        self.classes = ()
        self.labels = np.full(len(images), NO_LABEL)
        if labels is not None:
            self.classes, self.labels = _as_labels(title, labels, len(images))
            self.label_type = _LABEL_TYPES.get(labels.dtype.kind, "text")
        self.kind = "float" if self.images.dtype.kind == "f" else self.images.dtype.name
        self.span = BYTE if self.kind == "uint8" else self._evident_span()

    def __len__(self) -> int:
        return len(self.images)

    @property
    def scale(self) -> float:
        """The factor that maps `span` to 255 levels."""
        return 255 / (self.span[1] - self.span[0])

    def read(self, index: int) -> tuple[np.ndarray, int]:
        pixels = self.images[index]
        if pixels.dtype != np.uint8:
            pixels = (pixels.astype(np.float32) - self.span[0]) * np.float32(self.scale)
            if not np.isfinite(pixels).all():
                raise UnreadableError("has pixels that are not finite")
        return pixels, int(self.labels[index])

    def examine(self, index: int) -> ImageFacts:
        facts = super().examine(index)
        if self.scale in (1, 255) or self.kind == "uint16":
            return facts
        unscaled = self.images[index].astype(np.float32)  # Stored fingerprints hash these.
        return facts._replace(digest=hashlib.sha256(unscaled.tobytes()).digest())

    def _evident_span(self) -> Span:
        """Judges by the values, since arrays often keep bytes and masks in wider types."""
        finite = np.isfinite(self.images)
        low = float(self.images.min(where=finite, initial=0))
        high = float(self.images.max(where=finite, initial=0))
        if self.kind == "float" or high <= 255:
            return Levels("float", low, high).span
        return Levels(self.kind.replace("64", "32"), low, high).span


def builtin(key: str, path: str) -> dict[str, Source]:
    """The 1,797 handwritten digits of 8 by 8 pixels that ship in scikit-learn."""
    from sklearn import datasets  # Takes over a second to import.

    check_choice(key, path, ["builtin:digits"])
    digits = datasets.load_digits()
    return {"train": Arrays(path, (digits.images * 255 / 16).round().astype("u1"), digits.target)}


def numpy_file(path: Path | InMemory, needs_labels: bool = True) -> dict[str, Source]:
    """Returns the parts of a file with arrays named as `x` and `y`, or `train_images` and so on."""
    named = load(path)
    found = _roles(path, named)
    present = [part for part, role in found if role == "images" and (part, "labels") in found]
    if not present and not needs_labels and ("train", "images") in found:
        return {
            part: Arrays(str(path), named[name], None)
            for (part, role), name in found.items()
            if role == "images"
        }
    if not present:
        raise UsageError(
            f"{path}: expected arrays named `images` and `labels`, `x` and `y`, or `x_train`, "
            f"`y_train`, `x_test` and `y_test`; it has {listing(list(named)) or 'none'}."
        )
    parts = {}
    for part in present:
        title = f"{path} ({part})" if len(present) > 1 else str(path)
        parts[part] = Arrays(title, named[found[part, "images"]], named[found[part, "labels"]])
    used = {name for (part, role), name in found.items() if part in present and role != "names"}
    key = found.get(("train", "names"))
    if key:
        names = dict(enumerate(_texts(named[key].ravel())))
        labels = (label for source in parts.values() for label in source.classes)
        if all(label.isdigit() and int(label) in names for label in labels):
            used.add(key)
            for source in parts.values():
                source.label_type = "text"
                source.classes = tuple(names[int(label)] for label in source.classes)
    unused = [name for name in named if name not in used]
    if unused:
        logger.warning("%s: not using the arrays %s.", path, listing(unused))
    return dict(parts)


def unlabelled_numpy_file(path: Path | InMemory, shape: tuple[int, ...]) -> Source:
    """Returns a file's one array of images, or its one image, for a model that takes `shape`."""
    named = load(path)
    names = [name for (_, role), name in _roles(path, named).items() if role == "images"]
    if len(names) != 1:
        raise UsageError(
            f"{path}: expected one array, or one named `images`; it has {listing(list(named))}."
        )
    array = named[names[0]]
    is_flattened = array.ndim == 2 and array.shape[1] == shape[0] * shape[1] != shape[1]
    has_channels = (
        array.ndim == 3 and array.shape[2] in (1, 3, shape[2]) and array.shape[1:] != shape[:2]
    )
    is_single = (array.ndim == 2 and not is_flattened) or has_channels
    return Arrays(str(path), array[None] if is_single else array, None)


def _roles(path: Path | InMemory, named: Mapping[str, np.ndarray]) -> dict[tuple[str, str], str]:
    """The arrays' names, by their part and by whether they are "images", "labels" or "names"."""
    found: dict[tuple[str, str], str] = {}
    for name in named:
        words = set(re.split(r"[^a-z0-9]+", name.lower()))
        part = next((PART_NAMES[word] for word in sorted(words) if word in PART_NAMES), "train")
        if name == "classes" or ("names" in words and words & {*_LABEL_WORDS, "class"}):
            role = "names"
        elif words & _LABEL_WORDS or name == "arr_1":
            role = "labels"
        elif named[name].ndim > 1 and (words & _IMAGE_WORDS or name == "arr_0" or len(named) == 1):
            role = "images"
        else:
            continue
        if found.setdefault((part, role), name) != name:
            raise UsageError(
                f"{path}: both {found[part, role]} and {name} could be the {part} {role}."
            )
    return found


def idx_files(path: Path) -> list[Path]:
    """The IDX image files in a folder, or `path` itself, without compressed duplicates."""
    files = sorted(path.glob("*[uU][bB][yY][tT][eE]*")) if path.is_dir() else [path]
    found = [file for file in files if _IDX_NAME.fullmatch(file.name) and file.is_file()]
    return [file for file in found if file.suffix != ".gz" or file.with_suffix("") not in found]


def idx(files: list[Path], *, labelled: bool = True) -> dict[str, Source]:
    """Returns IDX image files by part, each with the labels from the file beside it."""
    parts: dict[str, Source] = {}
    for file in files:
        part = "test" if len(files) > 1 and re.search("t10k|test", file.name.lower()) else "train"
        if part in parts:
            raise UsageError(
                f"{file.parent}: holds several sets ({listing([f.name for f in files])}). Give one "
                "file of images as data.path, and another as data.test_path."
            )
        stem = re.sub(r"images(.)idx.", r"labels\1idx1", file.name.removesuffix(".gz"))
        beside = [f for f in (file.with_name(stem), file.with_name(f"{stem}.gz")) if f.is_file()]
        if labelled and not beside:
            raise UsageError(f"{file}: expected its labels beside it, in {stem} or {stem}.gz.")
        parts[part] = Arrays(str(file), _idx(file), _idx(beside[0]) if labelled else None)
    return parts


def _idx(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as raw:
            # By content: a browser may unpack a download, and keep its name.
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            zero, kind, rank = struct.unpack(">HBB", file.read(4))
            if zero or kind not in _IDX_TYPES:
                raise ValueError("its header is wrong")
            shape = struct.unpack(f">{rank}I", file.read(4 * rank))
            dtype = np.dtype(_IDX_TYPES[kind])
            size = _check_size(path, math.prod(shape) * dtype.itemsize)
            data = file.read(size + 1)
            if len(data) != size:
                raise ValueError(f"its header promises {size:,} bytes, and it has another number")
    except UsageError:
        raise
    except _DAMAGE as error:
        raise UsageError(f"{path}: is no whole IDX file: {error}. Fetch it again.") from error
    return np.frombuffer(data, dtype).reshape(shape)


def load(path: Path | InMemory) -> Mapping[str, np.ndarray]:
    """Returns the arrays of an .npz or .npy file, or in memory. A single array is "images"."""
    if isinstance(path, InMemory):
        if not path.holds_arrays:
            raise path.refusal("arrays")
        return path.value if isinstance(path.value, dict) else {"images": np.asarray(path.value)}
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                _check_size(path, sum(member.file_size for member in archive.infolist()))
        with path.open("rb") as file:
            _check_size(path, path.stat().st_size)
            loaded = np.load(file, allow_pickle=False)
            return {"images": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except UsageError:
        raise
    except (*_DAMAGE, MemoryError) as error:
        cause = (
            "it holds pickled objects, which could run code" if "pickle" in str(error) else error
        )
        raise UsageError(
            f"{path}: cannot be read: {cause}. Save plain arrays, with np.savez(file, "
            "images=..., labels=...)."
        ) from error


def _check_size(path: Path, size: int) -> int:
    if size > MAX_BYTES:
        raise UsageError(
            f"{path}: unpacks to {size / 2**30:,.1f} GiB, and the limit is {MAX_BYTES // 2**30}. "
            "Save the images in class folders or as a tensorflow-datasets set, which are streamed."
        )
    return size


def _as_images(title: str, array: np.ndarray) -> np.ndarray:
    if array.ndim == 2 and (side := math.isqrt(array.shape[1])) ** 2 == array.shape[1]:
        array = array.reshape(len(array), side, side)
    if array.ndim not in (3, 4) or not array.size or array.dtype.kind not in "buif":
        raise UsageError(
            f"{title}: expected images as numbers [count, height, width] or [count, height, width, "
            f"channels], got {array.dtype} {list(array.shape)}."
        )
    if array.ndim == 3:
        return array[..., None]
    _, first, middle, last = array.shape
    channels_first = last > _MOST_CHANNELS and (first <= _MOST_CHANNELS or first != middle == last)
    return np.moveaxis(array, 1, 3) if channels_first else array


def _as_labels(title: str, array: np.ndarray, count: int) -> tuple[tuple[str, ...], np.ndarray]:
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all():
        array = array.argmax(axis=1)
    if array.shape != (count,):
        raise UsageError(
            f"{title}: expected one label for each of {count:,} images, got {list(array.shape)}."
        )
    if array.dtype.kind == "f":
        odd = np.flatnonzero(~np.isfinite(array) | (array != array.round()))
        if len(odd):
            raise UsageError(
                f"{title}: expected classes as labels, got {array[odd[0]]} for image {odd[0]}."
            )
        array = array.astype(np.int64)
    values, labels = np.unique(array, return_inverse=True)
    return _texts(values), labels


def _texts(values: np.ndarray) -> tuple[str, ...]:
    return tuple(v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values)
