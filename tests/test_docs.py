"""The docs' Python examples run, and their reference tables are complete."""

import json
import re
import shlex
from pathlib import Path

import jax
import numpy as np
import pytest

import manual
from haiku_models import battery, nets
from haiku_models.cli.main import main
from haiku_models.config.resolve import resolve
from manual import block
from support import ROOT, assert_same_bits


@pytest.mark.slow
def test_the_readmes_experiment_learns_on_four_devices(capsys):
    Path("first.py").write_text(block("README.md", "class Sine"))
    assert main(shlex.split(block("README.md", "--config=first.py"))[1:]) == 0
    out, err = capsys.readouterr()
    assert "on 4 CPU devices" in err
    assert float(re.search(r"loss +(\S+)", out)[1]) < 0.005  # A constant gets 0.5.


@pytest.mark.slow
@pytest.mark.draws_charts
def test_the_tutorial_runs_as_written(capsys):
    Path("sine.py").write_text(block("tutorial.md", "class Sine"))
    Path("gated.py").write_text(block("tutorial.md", "class Gated"))
    shown = block("tutorial.md", "check sine.py") + block("tutorial.md", "gated.py:Gated")
    for command in manual.lines(shown):
        assert main(shlex.split(command)[1:]) == 0
    out, err = capsys.readouterr()
    assert "Resuming runs/sine at step 1,000" in err
    assert re.search(r"To repeat it:\n.* --config.width=32\n", out)
    assert json.loads(Path("runs/sine/result.json").read_text())["metrics"]["validation/mae"] < 0.02
    program = jax.export.deserialize(bytearray(Path("exported/model.jax").read_bytes()))
    assert program.call(np.ones((1, 1), "f"))[0, 0] == pytest.approx(np.sin(1), abs=0.05)


@pytest.mark.slow
def test_the_flowers_run_is_read_by_load_by_jax_and_by_orbax():
    names = {}
    exec(block("using.md", "load_iris"), names)
    assert names["predicted"].shape == (150, 4)
    names["model"].export("exported")
    exec(block("using.md", "jax.export.deserialize"), names)
    likeliest = names["outputs"]["probabilities"].max()
    assert likeliest == pytest.approx(names["predicted"]["probability"][0], rel=1e-4)
    names["result"].folder.rename("run")
    by_orbax = {}
    exec(block("runs.md", "PyTreeCheckpointer"), by_orbax)
    assert_same_bits(by_orbax["params"], names["params"])


@pytest.mark.slow
def test_the_estimator_example_passes_its_own_assertion():
    names = {}
    exec(block("estimators.md", "Regressor("), names)
    assert 0.65 < names["y_test"].between(names["lower"], names["upper"]).mean() < 0.95


@pytest.mark.slow
def test_the_example_of_counts_passes_its_own_assertion():
    names = {}
    exec(block("regression.md", "exposure=years"), names)
    assert names["expected"].sum() == pytest.approx(names["claims"].sum(), rel=0.1)


@pytest.mark.slow
def test_the_gln_example_passes_its_own_assertion():
    names = {}
    exec(block("models.md", "GaussianGLN"), names)
    assert names["predictions"].shape == (64, 17, 2)


def test_the_resnet_example_passes_its_own_assertion():
    names = {}
    exec(block("images.md", "dense_features"), names)
    assert names["features"].shape == (1, 28, 28, 2048)


def test_the_graph_example_passes_its_own_assertion():
    names = {}
    exec(block("graphs.md", "PadGCNPredicator"), names)
    assert names["from_edges"].shape == (2, 1)


@pytest.mark.slow
def test_the_text_example_passes_its_own_assertion():
    names = {}
    exec(block("text.md", "TransformerXLSampler"), names)
    assert names["drawn"].shape == (1, 6)


def test_the_battery_example_prints_what_the_page_shows(capsys):
    exec(block("battery.md", "class SafeRoot"), {})
    shown = block("battery.md", "module: safe_root").replace("...", "")
    assert " ".join(shown.split()) in " ".join(capsys.readouterr().out.split())


@pytest.mark.slow
def test_the_batterys_example_of_declarations_holds():
    names = {}
    exec(block("battery.md", "def relabel"), names)
    declared = ["padding", "causality", "permutation"]
    assert battery.check(names["SEQUENCES"], only=declared).passed == declared[:2]
    assert battery.check(names["GRAPH"], only=declared).passed == declared[2:]


def test_every_property_is_documented():
    assert [
        name for name in battery.PROPERTIES if f"| `{name}" not in manual.text("battery.md")
    ] == []


def test_the_config_file_resolves():
    Path("mine.py").write_text(block("configuration.md", "def get_config"))
    assert resolve("mine.py").experiment_kwargs.config.data.path == "builtin:iris"


@pytest.mark.parametrize("page", manual.PAGES)
def test_every_block_is_run_or_says_why_not(page):
    """Shell blocks that no test asks for are run by test_doc_commands.py."""
    taken = manual.taken()
    for own in manual.blocks(page):
        is_output = own.language == "text" and not re.search(r"(?m)^(haiku-models|\./)", own.code)
        assert own.is_excused or own.code in taken or own.language == "sh" or is_output, own


def test_the_benchmarks_that_the_manual_names_exist():
    named = set(re.findall(r"benchmarks/[\w/]+\.\w+", "".join(map(manual.text, manual.PAGES))))
    assert len(named) > 10
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_every_model_is_documented_with_its_arguments():
    lines = [line for line in manual.text("models.md").split("\n") if line[:3] == "| `"]
    rows = {name: line for line in lines for name in line.split("|")[1].split("`")[1::2]}
    for name, entry in nets.MODELS.items():
        row = rows["gaussian_gln" if name == "gln" else name]
        row += rows["transformer_xl"] * ("those of `transformer_xl`" in row)
        assert all(f"`{argument}`" in row for argument in entry.defaults)
