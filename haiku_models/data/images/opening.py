"""Telling what kind of image set a path names."""

import dataclasses
import tarfile
import zipfile
from pathlib import Path

from haiku_models import stores
from haiku_models.data import splits
from haiku_models.data.images import arrays, folders, tfds
from haiku_models.data.images.sources import Source
from haiku_models.data.images.spec import ImageSpec, SetSpec
from haiku_models.data.in_memory import InMemory
from haiku_models.errors import UsageError

_NUMPY = (".npz", ".npy")


def parts(key: str, path: str, spec: ImageSpec, needs_labels: bool) -> dict[str, Source]:
    """Returns the parts that the set at `path` comes in, by their names in `splits.PARTS`."""
    if key != "data.path":  # Then the other parts' splits are of another set.
        others = {f"{part}_split": None for part in splits.PARTS if key != f"data.{part}_path"}
        spec = dataclasses.replace(spec, **others)  # type: ignore[arg-type]
    if path.startswith(tfds.PREFIX) or _is_prepared(path):
        return tfds.parts(key, path, spec, needs_labels)
    for name in ("train_split", "validation_split", "test_split"):
        if key == "data.path" and getattr(spec, name) is not None:
            raise UsageError(f"data.{name}: applies only to tfds: sets, not to {path}.")
    refuse_target(key, path, spec)
    if isinstance(path, InMemory):
        return arrays.numpy_file(path, needs_labels)
    if path.startswith("builtin:"):
        return arrays.builtin(key, path)
    place = existing(f"{key}: ", path)
    files = arrays.idx_files(place)
    if files:
        return arrays.idx(files)
    if place.is_dir():
        return (folders.parts if needs_labels else folders.parts_with_any_labels)(key, place)
    if place.suffix.lower() in _NUMPY:
        return arrays.numpy_file(place, needs_labels)
    is_archive = place.is_file() and (zipfile.is_zipfile(place) or _is_tar(place))
    raise UsageError(
        f"{key}: expected class folders, a table of files, IDX files, an .npz file, tfds:NAME or "
        "builtin:digits; "
        + (f"{path} is an archive. Unpack it first." if is_archive else f"got the file {path}.")
    )


def refuse_target(key: str, path: str, spec: SetSpec) -> None:
    """Refuses `data.target` for a set whose only target is its classes."""
    if key == "data.path" and spec.target is not None:
        raise UsageError(
            f"data.target: applies only to a table of files and to tfds: sets, not to {path}."
        )


def unlabelled(path: str, shape: tuple[int, ...]) -> Source:
    """Returns the images to predict for: a file, a folder at any depth, or an array of them."""
    if isinstance(path, InMemory):
        return arrays.unlabelled_numpy_file(path, shape)
    place = existing("", path)
    if not place.is_dir():
        if files := arrays.idx_files(place):
            return arrays.idx(files, labelled=False)["train"]
        if place.suffix.lower() in _NUMPY:
            return arrays.unlabelled_numpy_file(place, shape)
    return folders.unlabelled(place)


def existing(prefix: str, path: str) -> Path:
    """Returns the file or folder at `path`. A message starts with `prefix`."""
    if isinstance(path, InMemory):
        raise path.refusal("a folder, or a table of files")
    place = stores.local(path)
    if not path or not place.exists():
        raise UsageError(f"{prefix}there is no file or folder {path!r}.")
    return place


def _is_prepared(path: str) -> bool:
    if isinstance(path, InMemory):
        return False
    place = stores.local(path)
    return any(next(place.glob(f"{up}dataset_info.json"), None) for up in ("", "*.*.*/"))


def _is_tar(path: Path) -> bool:
    try:
        return tarfile.is_tarfile(path)
    except (OSError, EOFError):
        return False
