"""Telling what kind of image set a path names."""

import tarfile
import zipfile
from pathlib import Path

from haiku_models.data.images import arrays, folders, tfds
from haiku_models.data.images.sources import Source
from haiku_models.data.images.spec import ImageSpec
from haiku_models.errors import UsageError

_NUMPY = (".npz", ".npy")


def labelled(key: str, path: str, spec: ImageSpec) -> dict[str, Source]:
    """Returns the parts that the set at `path` comes in, by their names in `splits.PARTS`."""
    if path.startswith("builtin:"):
        return arrays.builtin(key, path)
    if path.startswith(tfds.PREFIX):
        return tfds.parts(key, path, spec)
    place = _existing(f"{key}: ", path)
    if files := arrays.idx_files(place):
        return arrays.idx(files)
    if place.is_dir():
        prepared = any(next(place.glob(f"{up}dataset_info.json"), None) for up in ("", "*.*.*/"))
        return tfds.parts(key, path, spec) if prepared else folders.parts(key, place)
    if place.suffix.lower() in _NUMPY:
        return arrays.numpy_file(place)
    is_archive = place.is_file() and (zipfile.is_zipfile(place) or _is_tar(place))
    raise UsageError(
        f"{key}: expected class folders, IDX files, an .npz file, tfds:NAME or builtin:digits; "
        + (f"{path} is an archive. Unpack it first." if is_archive else f"got the file {path}.")
    )


def unlabelled(path: str, shape: tuple[int, int, int]) -> Source:
    """Returns the images to predict for: a file, a folder at any depth, or an array of them."""
    place = _existing("", path)
    if place.is_dir():
        return folders.unlabelled(place)
    if files := arrays.idx_files(place):
        return arrays.idx(files, labelled=False)["train"]
    if place.suffix.lower() not in _NUMPY:
        return folders.unlabelled(place)
    return arrays.unlabelled_numpy_file(place, shape)


def _existing(prefix: str, path: str) -> Path:
    place = Path(path).expanduser()
    if not path or not place.exists():
        raise UsageError(f"{prefix}there is no file or folder {path!r}.")
    return place


def _is_tar(path: Path) -> bool:
    try:
        return tarfile.is_tarfile(path)
    except (OSError, EOFError):
        return False
