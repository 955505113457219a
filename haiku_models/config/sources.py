"""Finding the user's own source files behind an experiment, which are part of a run's identity."""

import ast
import hashlib
import importlib
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

RECIPES = "haiku_models.configs"
EXPERIMENTS = "haiku_models.experiments"


def hashes(cls: type, model_file: Path | None = None) -> dict[str, str]:
    """Hashes the files of `cls` and of its model, and the user's files that they import.

    Import statements are read rather than followed, so imports inside functions count too.
    """
    modules = [sys.modules[base.__module__] for base in cls.__mro__]
    return hashes_from([*map(file_of, modules), model_file])


def hashes_from(files: Sequence[Path | None]) -> dict[str, str]:
    """As `hashes_by_path`, by names that stay the same when the files are moved."""
    found = hashes_by_path(files)
    names = [file.name for file in found]
    return {
        file.name if names.count(file.name) == 1 else f"{file.parent.name}/{file.name}": digest
        for file, digest in found.items()
    }


def hashes_by_path(files: Sequence[Path | None]) -> dict[Path, str]:
    """Hashes the user's files among `files`, and the user's files that they import."""
    found: dict[Path, str] = {}
    waiting = list(files)
    while waiting:
        file = waiting.pop()
        if file is not None and file not in found and is_users(file):
            source = file.read_bytes()
            found[file] = hashlib.sha256(source).hexdigest()
            waiting += _imported_files(file, source)
    return found


def hash_of(file: Path, name: str) -> str:
    """Returns one hash for a `name` that a file defines, and for all of `hashes_from` that file."""
    content = [name, sorted(hashes_from([file]).items())]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def is_imported(file: Path, name: str) -> bool:
    """Whether a file takes a `name` from another module, or may do so with a `*`."""
    nodes = list(ast.walk(ast.parse(file.read_bytes())))
    imported = {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    return name in imported or ("*" in imported and name not in defined)


def file_of(module: ModuleType) -> Path | None:
    """Returns a module's Python file, if it has one."""
    file = Path(getattr(module, "__file__", None) or "")
    return file.resolve() if file.suffix == ".py" and file.is_file() else None


def folder_of(package: str) -> Path:
    """Returns the folder of one of this project's packages."""
    return Path(str(importlib.import_module(package).__file__)).resolve().parent


def is_users(file: Path) -> bool:
    """Whether a file belongs neither to this project, nor to Python or an installed package."""
    libraries = [folder_of(package) for package in ("haiku_models", RECIPES, EXPERIMENTS)]
    libraries.append(Path(ast.__file__).resolve().parent)
    installed = {"site-packages", "dist-packages"}.intersection(file.parts)
    return not installed and not any(file.is_relative_to(folder) for folder in libraries)


def _imported_files(file: Path, source: bytes) -> Iterator[Path]:
    try:
        statements = list(ast.walk(ast.parse(source)))
    except SyntaxError:  # The error is reported if the file is ever imported.
        return
    for node in statements:
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        package = getattr(node, "module", None)
        level = getattr(node, "level", 0)
        roots = file.parents[level - 1 : level] if level else [file.parent, *map(Path, sys.path)]
        for alias in node.names:
            parts = f"{package or ''}.{alias.name}".strip(".").split(".")
            prefixes = [Path(*parts[:end]) for end in range(1, len(parts) + 1)]
            forms = [form for p in prefixes for form in (Path(f"{p}.py"), p / "__init__.py")]
            for root in roots:
                if present := [
                    (root / form).resolve() for form in forms if (root / form).is_file()
                ]:
                    yield from present
                    break
