"""MkDocs hooks that make pages of the README and of the notebooks."""

import re
from pathlib import Path
from typing import Any

import nbformat
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[2]


def on_files(files: Files, config: Any) -> Files:
    """Adds the pages."""
    for page, name in {"index.md": "README.md", "CHANGELOG.md": "CHANGELOG.md"}.items():
        text = (ROOT / name).read_text(encoding="utf-8")
        files.append(File.generated(config, page, content=text.replace("](docs/", "](")))
    files.append(File.generated(config, "LICENSE", abs_src_path=str(ROOT / "LICENSE")))
    for path in sorted(ROOT.glob("docs/notebooks/*.ipynb")):
        files.append(File.generated(config, f"notebooks/{path.stem}.md", content=_rendered(path)))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Leads links to notebooks' pages, and shows why a snippet is not run."""
    markdown = re.sub(r"(notebooks/\w+)\.ipynb\)", r"\1.md)", markdown)
    markdown = markdown.replace("](../README.md", "](index.md")
    return re.sub(r"<!-- (Not run in CI: .*?) -->", r"<small>\1</small>\n", markdown)


def _rendered(path: Path) -> str:
    parts = []
    for cell in nbformat.read(path, as_version=4).cells:
        if cell.cell_type == "markdown":
            parts.append(cell.source)
        else:
            parts.append(f"```python\n{cell.source}\n```")
            parts += map(_output, cell.outputs)
    parts.insert(1, f"[Download this notebook]({path.name})")
    return "\n\n".join(parts)


def _output(output: Any) -> str:
    data = output.get("data", {})
    if "image/png" in data:
        return f"![The cell's plot](data:image/png;base64,{data['image/png'].strip()})"
    text = output.get("text") or data["text/plain"]
    return f"```text\n{text.rstrip()}\n```"
