"""`check`, and asking for a kind of device."""

import html.parser
from pathlib import Path

import pytest

from haiku_models import battery
from haiku_models.battery import diagram, modes
from haiku_models.cli.main import main
from haiku_models.hardware import backends
from support import command, environment

MINE = """
import haiku as hk, jax.numpy as jnp, numpy as np
from haiku_models import battery

class Shift(hk.Module):
    def __call__(self, x):
        return x + hk.get_parameter("<script>", x.shape[-1:], init=jnp.ones)

def forward(batch):
    x = batch["<b>"]
    return x + Shift()(hk.LayerNorm(-1, True, False)(x))

X = {"<b>": np.arange(6.0).reshape(2, 3) / 7}
CASE = battery.Case(forward, (X,))
PAIR = forward, (X,)
BOTH = {"one": CASE, "two": CASE}

def make():
    return CASE

def refuse():
    raise OSError("no data")
"""


@pytest.fixture(autouse=True)
def mine(in_scratch_folder):
    Path("mine.py").write_text(MINE)


@pytest.mark.parametrize(
    ("name", "count"), [(":CASE", 1), (":PAIR", 1), (":BOTH", 2), (":make", 1), ("", 1)]
)
def test_a_case_is_found_in_each_form(name, count, capsys):
    assert main(["check", f"mine.py{name}", "--only=tracer_leaks,rank_promotion", "--strict"]) == 1
    output, errors = capsys.readouterr()
    assert output.count("1 passed, 1 failed (rank_promotion)") == count
    assert "module: shift" in output
    assert errors == "error: the check failed: rank_promotion.\n"


def test_ordinary_broadcasting_is_a_note(capsys):
    assert main(["check", "mine.py:CASE", "--only=rank_promotion"]) == 0
    output = capsys.readouterr().out
    assert "rank_promotion  note     an array is broadcast" in output
    assert "add on shapes (2, 3) (3,) (mine.py, line 7)" in output
    assert output.endswith("1 passed (notes on rank_promotion), 0 failed, 0 skipped.\n")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "give one of MODEL"),
        (["gln", "--run=run"], "give one of MODEL"),
        (["mlp_regresion"], "Did you mean 'mlp_regression'?"),
        (["none.py:CASE"], "there is no file"),
        (["mine.py:CAS"], "Did you mean 'CASE'?"),
        (["mine.py:forward"], "battery.Case(forward, (x,))"),
        (["mine.py:refuse"], "line 22: OSError: no data"),
        (["gln", "--only=jitt"], "Did you mean 'jit'?"),
        (["gln", "--page=mine.py"], "ends in .html"),
        (["gln", "--page=no/page.html"], "no folder no"),
        (["gln", "--steps=2"], "--steps goes only with --run"),
        (["--run=run", "--page=a.html"], "--page does not go with --run"),
        (["--run=run", "--strict"], "--strict does not go with --run"),
        (["--run=run", "--steps=0"], "1 or more"),
        (["--run=."], "not a run folder"),
        (["gln", "--platform=gpu"], "no usable GPU"),
    ],
)
def test_a_wrong_command_is_refused(words, message, capsys):
    assert main(["check", *words]) == 2
    assert message in capsys.readouterr().err


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def test_the_page_has_results_summary_and_graph_and_keeps_text_as_text():
    assert (
        main(["check", "mine.py:CASE", "--only=rank_promotion", "--strict", "--page=page.html"])
        == 1
    )
    text = Path("page.html").read_text()
    page = Page(text)
    assert {"module: shift", "<script>: float32[3]", "inputs[0]['<b>']"} <= set(page.texts)
    assert "6 parameters" in text
    assert "cannot be shown" not in text
    assert "url(http" not in text
    assert not any({"src", "href"} & set(attributes) for _, attributes in page.tags)
    assert not {"script", "b"} & {tag for tag, _ in page.tags}
    assert page.tags.count(("g", {"class": "fault"})) == 1
    assert "sandbox" in dict(page.tags)["iframe"]


def test_the_graph_follows_the_data():
    names = {}
    exec(MINE, names)
    with modes.checking():
        graph = diagram.nodes(battery.Battery(names["CASE"]).subject)
    given = "inputs[0]['<b>']"
    assert [(node.label, [source.label for source in node.sources]) for node in graph] == [
        (given, []),
        ("layer_norm", [given]),
        ("shift", ["layer_norm"]),
        ("add", [given, "shift"]),
        ("output", ["add"]),
    ]


def test_a_model_that_cannot_run_still_gets_a_page():
    Path("bad.py").write_text("CASE = (lambda: 1 / 0), ()")
    assert main(["check", "bad.py:CASE", "--page=page.html"]) == 1
    assert "ZeroDivisionError" in Path("page.html").read_text()


@pytest.mark.slow
def test_a_registry_model_is_checked_on_four_devices_with_no_flag():
    done = command("check", "logistic_regression")
    assert (done.returncode, done.stderr) == (0, "")
    assert "14 passed, 0 failed, 4 skipped." in done.stdout


@pytest.mark.slow
@pytest.mark.skipif(backends.has_nvidia_gpu(), reason="needs a machine with no GPU")
@pytest.mark.parametrize(
    ("flags", "variables"),
    [
        (["--platform=gpu"], {"JAX_PLATFORMS": ""}),
        ([], {"JAX_PLATFORMS": "cuda"}),
        ([], {"JAX_PLATFORMS": "cuda,cpu"}),
        ([], {"JAX_PLATFORMS": "", "JAX_PLATFORM_NAME": "gpu"}),
    ],
)
def test_a_gpu_that_is_asked_for_and_not_usable_stops_the_launch(flags, variables):
    done = command("train", "--config=table_gln", *flags, env=environment() | variables)
    assert done.returncode == 2
    assert "haiku-models doctor" in done.stderr
    assert "Traceback" not in done.stderr
    assert not Path("runs").exists()
