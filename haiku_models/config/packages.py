"""Letting a user's file import what it could as a script, or as a module of its own package."""

import ast
import sys
from pathlib import Path


def prepare(file: Path) -> str | None:
    """Extends `sys.path` for a file. Returns its dotted name, if it must be imported by that."""
    try:
        statements = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):  # Running it will say so.
        return None
    names = {alias.name for s in statements if isinstance(s, ast.Import) for alias in s.names}
    origins = [s for s in statements if isinstance(s, ast.ImportFrom)]
    tops = {
        name.partition(".")[0] for name in names | {s.module or "" for s in origins if not s.level}
    }
    depth = max((s.level for s in origins), default=0)

    def has(folder: Path, name: str) -> bool:
        is_package = (folder / name / "__init__.py").is_file()
        return bool(name) and (is_package or (folder / f"{name}.py").is_file())

    # What it imports from beside it comes before an installed package, as for a script.
    _add(file.parent, first=any(has(file.parent, name) for name in tops - {file.stem}))
    for folder in file.parents:  # Research code often has no __init__.py.
        if folder.name in tops and folder.name not in sys.modules:
            _add(folder.parent)
    _add(Path.cwd())
    root = file.parents[min(depth, len(file.parents) - 1)]
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    _add(root)
    parts = file.relative_to(root).with_suffix("").parts
    return ".".join(parts) if depth else None


def _add(folder: Path, *, first: bool = False) -> None:
    if first or str(folder) not in sys.path:
        sys.path.insert(0 if first else len(sys.path), str(folder))
