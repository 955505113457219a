"""The docs' Python examples run, and their reference tables are complete."""

import json
import re
import shlex
from pathlib import Path

import jax
import numpy as np
import pytest
from jaxline import base_config

from haiku_models import battery, nets
from haiku_models.cli.main import main
from haiku_models.config import loading
from haiku_models.config.resolve import resolve, short_keys
from support import ROOT


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def example(name):
    (code,) = re.findall(r"```python\n(.*?)```", page(name), re.DOTALL)
    return code


@pytest.mark.slow
def test_the_tutorial_runs_as_written(capsys):
    text = page("tutorial.md")
    for name, code in re.findall(r"as `(\w+\.py)`.*?```python\n(.*?)```", text, re.DOTALL):
        Path(name).write_text(code)
    for command in re.findall(r"^haiku-models (.*)", text, re.MULTILINE):
        assert main(shlex.split(command)) == 0
    out, err = capsys.readouterr()
    assert "Resuming runs/sine at step 1,000" in err
    assert re.search(r"To repeat it:\n.* --config.width=32\n", out)
    assert json.loads(Path("runs/sine/result.json").read_text())["metrics"]["validation/mae"] < 0.02
    program = jax.export.deserialize(bytearray(Path("exported/model.jax").read_bytes()))
    assert program.call(np.ones((1, 1), "f"))[0, 0] == pytest.approx(np.sin(1), abs=0.05)


@pytest.mark.slow
def test_the_notebook_example_passes_its_own_assertions():
    names = {}
    exec(example("using.md"), names)
    assert names["predicted"].shape == (150, 4)


@pytest.mark.slow
def test_the_estimator_example_passes_its_own_assertion():
    names = {}
    exec(example("estimators.md"), names)
    assert 0.65 < names["y_test"].between(names["lower"], names["upper"]).mean() < 0.95


@pytest.mark.slow
def test_the_gln_example_passes_its_own_assertion():
    names = {}
    exec(example("models.md"), names)
    assert names["predictions"].shape == (64, 17, 2)


def test_the_resnet_example_passes_its_own_assertion():
    names = {}
    exec(example("images.md"), names)
    assert names["features"].shape == (1, 28, 28, 2048)


def test_the_graph_example_passes_its_own_assertion():
    names = {}
    exec(example("graphs.md"), names)
    assert names["from_edges"].shape == (2, 1)


@pytest.mark.slow
def test_the_text_example_passes_its_own_assertion():
    names = {}
    exec(example("text.md"), names)
    assert names["drawn"].shape == (1, 6)


def test_the_battery_example_prints_what_the_page_shows(capsys):
    exec(example("battery.md"), {})
    shown = page("battery.md").split("```")[3].replace("...", "")
    assert " ".join(shown.split()) in " ".join(capsys.readouterr().out.split())


def test_every_property_is_documented():
    assert [name for name in battery.PROPERTIES if f"| `{name}" not in page("battery.md")] == []


def test_the_config_file_resolves():
    Path("mine.py").write_text(example("configuration.md"))
    assert resolve("mine.py").experiment_kwargs.config.data.path == "builtin:iris"


@pytest.mark.parametrize("recipe", loading.recipes())
def test_every_key_that_jaxline_lacks_is_documented(recipe):
    text = "".join(page(file.name) for file in (ROOT / "docs").glob("*.md"))
    keys = set(short_keys(resolve(recipe).to_dict())) - set(base_config.get_base_config())
    own = {key for key in keys - {"recipe", "experiment"} if not key.startswith("model.")}
    assert {key for key in own if f"`{key}`" not in text} == set()


def test_every_model_is_documented_with_its_arguments():
    lines = [line for line in page("models.md").split("\n") if line[:3] == "| `"]
    rows = {name: line for line in lines for name in line.split("|")[1].split("`")[1::2]}
    for name, entry in nets.MODELS.items():
        row = rows["gaussian_gln" if name == "gln" else name]
        row += rows["transformer_xl"] * ("those of `transformer_xl`" in row)
        assert all(f"`{argument}`" in row for argument in entry.defaults)
