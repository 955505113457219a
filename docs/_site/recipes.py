"""An MkDocs hook that makes a page for each recipe: its keys, their defaults and their meanings."""

import importlib
import re
from pathlib import Path
from typing import Any

from jaxline import base_config
from markdown.extensions.toc import slugify
from mkdocs.structure.files import File, Files, InclusionLevel

from haiku_models.config import loading, resolve

DOCS = Path(__file__).parents[1]
# Where a recipe's own keys are explained, by the start of its name. The first that fits is taken.
_PAGES = {
    "table": ["tables"],
    "series": ["forecasts", "tables"],
    "rl_offline": ["offline", "rl"],
    "rl": ["rl"],
    "bandit": ["bandits", "tables"],
    "image_byol": ["byol", "images"],
    "image_fsvi": ["stochastic", "images"],
    "image": ["images"],
    "video": ["video", "images"],
    "points": ["points"],
    "crystal": ["graphs"],
    "molecule": ["graphs"],
    "text": ["text"],
}
_COMMON = [
    "configuration",
    "tables",
    "regression",
    "splits",
    "studies",
    "accelerators",
    "scale",
    "using",
]
_INDEX = """# Recipes and their keys

Each page is made from its recipe, and lists what `haiku-models list RECIPE` does. Set a key with
`--config.KEY=VALUE`. `None` leaves the value to the data or to a rule, and an agent's recipe
[adapts its values to the environment](../rl.md#defaults). A run's config.json has what was chosen.

| Recipe | What it trains |
|---|---|
"""


def on_files(files: Files, config: Any) -> Files:
    """Adds the pages."""
    recipes = loading.recipes()
    rows = "".join(f"| [`{name}`]({name}.md) | {summary} |\n" for name, summary in recipes.items())
    files.append(File.generated(config, "recipes/index.md", content=_INDEX + rows))
    for name in recipes:
        unlisted = InclusionLevel.NOT_IN_NAV
        page = File.generated(config, f"recipes/{name}.md", content=_page(name), inclusion=unlisted)
        files.append(page)
    return files


def _page(recipe: str) -> str:
    about = importlib.import_module(f"haiku_models.configs.{recipe}").__doc__
    keys = resolve.short_keys(resolve.resolve(recipe, by_rule=False).to_dict())
    own = next(pages for start, pages in _PAGES.items() if recipe.startswith(start))
    pages = [name for page in [*own, *_COMMON] for name in (page, f"reference-{page}")]
    pages = [name for name in pages if (DOCS / f"{name}.md").exists()]
    lines = [f"# {recipe}", "", about, "| Key | Default | Meaning |", "|---|---|---|"]
    for key in sorted(keys.keys() - {"recipe", "experiment"}):
        lines.append(f"| `{key}` | `{keys[key]!r}` | {_meaning(key, pages)} |")
    return "\n".join(lines)


def _meaning(key: str, pages: list[str]) -> str:
    """A key's row in a table of meanings, if it has one, and a link to the section about it."""
    quoted = re.escape(f"`{key}`")
    for pattern in (rf"^\|[^|]*{quoted}.*", quoted):
        for page in pages:
            text = (DOCS / f"{page}.md").read_text(encoding="utf-8")
            if found := re.search(pattern, text, re.MULTILINE):
                before = text[: found.start()]
                return _cell(page, before, found[0]) + _link(page, before)
    if key.startswith("model."):
        return "[Models](../models.md)"
    if key in base_config.get_base_config():
        return "as in jaxline"
    raise ValueError(f"{key} is explained on none of the pages {', '.join(pages)}.")


def _cell(page: str, before: str, row: str) -> str:
    """The last cell of a row that comes after `before`, if its column is headed "Meaning"."""
    header = before.rpartition("\n\n")[2].partition("\n")[0]
    if not (row.startswith("|") and header.endswith("| Meaning |")):
        return ""
    cell = row.removesuffix(" |").rpartition(" | ")[2]
    cell = cell.replace("](#", f"]({page}.md#")
    return re.sub(r"\]\((?=\w+\.md)", "](../", cell) + "<br>"


def _link(page: str, before: str) -> str:
    """Leads to the section in which the text `before` ends."""
    prose = re.sub(r"(?s)```.*?```", "", before)
    title, *headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    if not headings:
        return f"[{title}](../{page}.md)"
    return f"[{title}: {headings[-1]}](../{page}.md#{slugify(headings[-1], '-')})"
