"""The manual builds strictly with its generated references, and its notebooks run."""

import ast
import re
import runpy
from pathlib import Path

import pytest

import manual
from haiku_models.config import loading
from support import ROOT, environment, python

REASON = "needs the `docs` and `examples` extras, which ./run.sh test installs"
pytest.importorskip("mkdocs", reason=REASON)
nbformat = pytest.importorskip("nbformat", reason=REASON)
NOTEBOOKS = ROOT / "docs/notebooks"


@pytest.mark.slow
def test_the_site_builds_with_every_recipe_and_docstring():
    site = Path("site").absolute()
    done = python("-m", "mkdocs", "build", "--strict", "-f", ROOT / "mkdocs.yml", "-d", site)
    assert done.returncode == 0, done.stderr
    assert {page.stem for page in site.glob("recipes/*")} == {"index", *loading.recipes()}
    row = r"ppo.clip</code></td>\s*<td><code>0.2</code></td>\s*<td>passes over .*/rl.html#keys"
    assert re.search(row, (site / "recipes/rl_ppo.html").read_text())
    assert "resumes a run that has begun" in (site / "api/haiku_models.html").read_text()
    assert "data:image/png" in (site / "notebooks/intervals.html").read_text()


def names_used(code):
    """The dotted names that a snippet imports from the package, or reaches through those."""
    tree = ast.parse(code)
    bound = {"hm": "haiku_models", "haiku_models": "haiku_models"}
    used = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("haiku_models"):
            bound |= {alias.name: f"{node.module}.{alias.name}" for alias in node.names}
            used |= {bound[alias.name] for alias in node.names}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in bound:
            used.add(f"{bound[node.value.id]}.{node.attr}")
    return used


def test_the_manuals_examples_use_only_public_names():
    table = runpy.run_path(str(ROOT / "docs/_site/api.py"))["public_names"]()
    public = {*table, *(f"{module}.{name}" for module, names in table.items() for name in names)}
    blocks = [block for page in manual.PAGES for block in manual.blocks(page)]
    used = set().union(*(names_used(b.code) for b in blocks if b.language == "python"))
    assert "haiku_models.rl.ppo.advantages" in used
    assert {name for name in used - public if ".configs." not in name} == set()


def printed(name, monkeypatch):
    """Runs a notebook in a kernel of its own."""
    nbclient = pytest.importorskip("nbclient", reason=REASON)
    for key, value in (environment() | {"IPYTHONDIR": str(Path("ipython").absolute())}).items():
        monkeypatch.setenv(key, value)
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=600).execute()
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
    return "".join(output.get("text") or output.data["text/plain"] for output in outputs)


def test_there_is_no_other_notebook():
    assert {path.stem for path in NOTEBOOKS.iterdir()} == {"intervals", "environment"}


@pytest.mark.slow
def test_the_tables_notebook_gives_intervals_that_hold(monkeypatch):
    text = printed("intervals", monkeypatch)
    # 300 rows calibrate them and 1,000 test them, which leaves a standard error of two points.
    assert 85 < float(re.search(r"90% intervals hold ([\d.]+)%", text)[1]) < 95
    assert "airport" in text


@pytest.mark.slow
def test_the_environments_notebook_beats_every_fixed_rule(monkeypatch):
    text = printed("environment", monkeypatch)
    learned, fixed = re.search(r"policy: ([\d.]+); the best fixed level: ([\d.]+)", text).groups()
    assert float(learned) > float(fixed)
