"""The user's code and data behind an environment, which are part of a run's identity."""

import contextlib
import hashlib
import inspect
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib.util import cache_from_source
from pathlib import Path
from typing import Any

from haiku_models import redaction
from haiku_models.config import notebooks, sources
from haiku_models.data import walking
from haiku_models.errors import import_extra

_NAMES_AN_OUTPUT = re.compile(
    r"(^|_)(log|out|output|save|dump|write|record|video|monitor|cache|te?mp)(s|dir|file|path)?(_|$)"
)
_imported: dict[str, dict[Path, str]] = {}  # by an environment's name, its files as they were run


def classes_of(environment: Any) -> list[type]:
    """The classes of an environment's wrappers, the outermost first, and then its class."""
    classes = [type(environment)]
    while isinstance(environment, import_extra("gymnasium", "rl").Wrapper):
        environment = environment.env
        classes.append(type(environment))
    return classes


def code_hash(name: str, module: str, environment: Any) -> str | None:
    """Hashes the user's code that has made an `environment`, if there is any.

    That is the `module` which its `name` imports, its entry point and its classes, with what they
    import. Of a script or a notebook only those classes count, as the rest holds the run's length.
    """
    classes = [base for cls in classes_of(environment) for base in cls.__mro__]
    entry_point = getattr(getattr(environment, "spec", None), "entry_point", None)
    entry_module = getattr(entry_point, "__module__", str(entry_point).partition(":")[0])
    packages = [module.rsplit(".", depth)[0] for depth in range(module.count(".") + 1)]
    names = {*packages, entry_module, *(cls.__module__ for cls in classes)} - {"__main__"}
    files = [sources.file_of(sys.modules[name]) for name in names if name in sys.modules]
    if module:
        _imported.setdefault(name, sources.hashes_by_path(files))
    hashes = sources.hashes_from(files)
    for cls in classes:
        if cls.__module__ == "__main__":
            hashes |= notebooks.hashes(cls) or {cls.__name__: inspect.getsource(cls)}
    return _digest(sorted(hashes.items())) if hashes else None


def forget_if_edited(name: str) -> None:
    """Has an environment's modules imported anew, if one was edited since this process ran them."""
    files = _imported.get(name, {})
    if all(file.is_file() and _file_hash(file) == digest for file, digest in files.items()):
        return
    del _imported[name]
    for key, module in list(sys.modules.items()):
        file = sources.file_of(module) if inspect.ismodule(module) else None
        if file in files and key != "__main__":
            del sys.modules[key]
            # Cached bytecode can miss an edit that is made within a second.
            Path(cache_from_source(str(file))).unlink(missing_ok=True)


def data_hashes(arguments: Mapping[str, Any], exercise: Callable[[], object]) -> dict[str, str]:
    """By argument, hashes the files and folders that it names, and that the environment reads.

    A file that the environment writes would make each launch another run, so it is left out. Such a
    file is known by the argument's name, or by changing while `exercise` steps the environment.
    """
    paths = {
        name: list(_paths_in(name, value))
        for name, value in arguments.items()
        if not redaction.has_secret(value, name)
    }
    if not any(paths.values()):
        return {}
    before = {path: _modified(path) for named in paths.values() for path in named}
    exercise()
    hashes = {
        name: [
            list(map(_file_hash, _files(path))) for path in named if _modified(path) == before[path]
        ]
        for name, named in paths.items()
    }
    return {name: _digest(found) for name, found in hashes.items() if found}


def _paths_in(key: Any, value: Any) -> Iterator[Path]:
    if _NAMES_AN_OUTPUT.search(str(key).lower()):
        return
    if isinstance(value, Mapping):
        for inner_key, inner in value.items():
            yield from _paths_in(inner_key, inner)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _paths_in(key, inner)
    elif isinstance(value, str | os.PathLike):
        with contextlib.suppress(OSError, RuntimeError, ValueError):  # Most texts are no paths.
            path = Path(value).expanduser()
            # The working folder, and any above it, holds the runs too.
            if path.exists() and not Path.cwd().is_relative_to(path.resolve()):
                yield path


def _files(path: Path) -> list[Path]:
    def is_data(entry: os.DirEntry[str]) -> bool:
        return entry.is_file() and not entry.name.endswith(".pyc")

    if not path.is_dir():
        return [path] if path.is_file() else []
    return [path / name for name in walking.files_below(path, is_data, follow_links=True)]


def _modified(path: Path) -> list[tuple[int, int]]:
    return [(found.st_mtime_ns, found.st_size) for found in map(Path.stat, _files(path))]


def _file_hash(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
