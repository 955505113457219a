"""MkDocs hooks that make a page of docstrings for each module in api.md's table of public names."""

import importlib
import inspect
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files, InclusionLevel

PAGE = Path(__file__).parents[1] / "api.md"
_ROW = re.compile(r"^\| `(haiku_models[\w.]*)` \| (.*?) \|", re.MULTILINE)


def public_names() -> dict[str, list[str]]:
    """The table: each module's public names."""
    found = {}
    for module, cell in _ROW.findall(PAGE.read_text(encoding="utf-8")):
        names = re.findall(r"`(\w+)`", cell)
        found[module] = importlib.import_module(module).__all__ if "__all__" in names else names
    return found


def on_files(files: Files, config: Any) -> Files:
    """Adds the pages."""
    for module, names in public_names().items():
        entries = (f"::: {_source(module, name)}" for name in names)
        content = "\n\n".join([f"# {module}", *entries])
        unlisted = InclusionLevel.NOT_IN_NAV
        files.append(
            File.generated(config, f"api/{module}.md", content=content, inclusion=unlisted)
        )
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Links the table's rows to those pages."""
    if page.file.src_uri != PAGE.name:
        return markdown
    return _ROW.sub(r"| [`\1`](api/\1.md) | \2 |", markdown)


def _source(module: str, name: str) -> str:
    """Where the checkout defines a name. It has the experiments beside the package."""
    value = getattr(importlib.import_module(module), name)
    home = value.__module__ if inspect.isclass(value) or inspect.isfunction(value) else module
    return f"{home}.{name}".replace("haiku_models.experiments", "experiments")
