import csv
import json
import shlex
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from haiku_models.cli.main import main
from haiku_models.errors import UsageError
from haiku_models.sweeps.space import Space
from haiku_models.sweeps.sweep import Sweep
from support import Toy, metric_rows

RECIPE = """
from haiku_models.config import base

def get_config():
    config = base.gradient_config("support:Toy")
    config.training_steps = 40
    config.experiment_kwargs.config.optimizer.name = "sgd"
    config.experiment_kwargs.config.remark = ""
    return config
"""
SWEEP = ["sweep", "--config=toy.py", "--devices=1", "--config.checkpoint_dir=sweep"]
RATES = "--over=optimizer.learning_rate=0.001,1e9,0.1,-1"


@pytest.fixture(autouse=True)
def recipe(in_scratch_folder):
    Path("toy.py").write_text(RECIPE)


def results():
    with Path("sweep/results.csv").open() as file:
        return list(csv.DictReader(file))


def test_a_grid_has_each_combination_once_and_brackets_hold_a_list():
    space = Space(["a=1,2,1", "model.sizes=[4,4],(8,),../x"], {})
    found = [tuple(space.values(trial).values()) for trial in range(space.trials)]
    assert found == [(a, b) for a in "12" for b in ("[4,4]", "(8,)", "../x")]


def test_random_draws_fill_their_ranges_and_do_not_depend_on_the_budget():
    flags, present = ["rate=1e-4..1:log", "size=1..4", "decay=0..1"], {"size": int, "decay": float}
    space = Space(flags, present, trials=2000)
    rates, sizes, decays = np.array([[*space.values(t).values()] for t in range(2000)], float).T
    assert np.histogram(np.log10(rates), 4, (-4, 0))[0] == pytest.approx([500] * 4, abs=70)
    assert np.bincount(sizes.astype(int)) == pytest.approx([0, 500, 500, 500, 500], abs=70)
    assert decays.std() == pytest.approx(12**-0.5, abs=0.01)
    assert Space(flags, present, trials=9).values(7) == space.values(7)
    assert Space(flags, present, trials=9, seed=1).values(7) != space.values(7)


def test_a_random_search_over_choices_tries_none_twice():
    space = Space(["a=1,2,3", "b=x,y"], {}, "random", 9)
    assert (
        len({tuple(space.values(trial).values()) for trial in range(space.trials)})
        == space.trials
        == 6
    )


@pytest.mark.slow
def test_an_edit_to_any_swept_file_makes_a_new_sweep(houses):
    def folder():
        return Sweep("table_mlp", {"data.target": "price"}, ["data.path=a.csv,b.csv"]).folder

    houses.to_csv("a.csv")
    houses.to_csv("b.csv")
    before = folder()
    assert folder() == before
    houses[1:].to_csv("b.csv")
    assert folder() != before


def test_optuna_keeps_nearer_a_minimum_and_further_from_failures_than_chance_does():
    def later_losses(search):
        space, losses = Space(["x=0.0..10.0", "unused=a,b"], {}, search, 60), []
        for trial in range(60):
            x = float((values := space.values(trial, losses))["x"])
            losses.append((values, abs(x - 2) if x < 5 else np.inf))
        return np.array([loss for _, loss in losses[10:]])

    guided, random = later_losses("optuna"), later_losses("random")
    assert np.isinf(guided).sum() < np.isinf(random).sum() / 2
    assert (guided < 1).sum() > 1.5 * (random < 1).sum()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["a"], "expected KEY=A,B,C"),
        (["a=1", "a=2"], "each key once"),
        (["a=1..2"], "needs a budget"),
        (["a=0..2:log"], "above 0"),
        (["a=2..1"], "a lower and then a higher"),
        (["a=1..2:lin"], "expected A,B,C or LOW..HIGH"),
        ([f"{key}=1,2,3,4,5,6,7" for key in "abcde"], "1 to 10,000"),
    ],
)
def test_a_wrong_space_is_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        Space(flags, {})


def test_a_misspelt_key_is_refused_before_anything_is_written(capsys):
    assert main([*SWEEP, "--over=optimizer.learning_rat=1,2"]) == 2
    assert "Did you mean --config.optimizer.learning_rate?" in capsys.readouterr().err
    assert not Path("sweep").exists()


@pytest.mark.slow
@pytest.mark.draws_charts
def test_a_sweep_goes_on_past_failures_resumes_and_names_a_winner_that_repeats(capsys, monkeypatch):
    words = [*SWEEP, RATES, "--seeds=2", "--config.remark==1+1 $(x)"]
    assert main([*words, "--trial=2"]) == 0
    assert [row["trial"] for row in results()] == ["2"]
    assert main([*words, "--trial=1"]) == 1
    capsys.readouterr()
    assert main(words) == 0
    out, err = capsys.readouterr()
    assert [line[:7] for line in err.splitlines() if "(of 4, from 0)" in line] == [
        "Trial 0",
        "Trial 3",
    ]
    rows = results()
    assert [(row["trial"], row["status"]) for row in rows] == [
        *(("2", "done"), ("0", "done"), ("1", "failed"), ("3", "failed"))
    ]
    assert "diverged" in rows[2]["error"]
    assert "expected 0 or more" in rows[3]["error"]
    assert float(rows[0]["validation/loss_lower"]) < float(rows[0]["validation/loss"])
    assert "Failed trials" in Path("sweep/report.html").read_text()

    (command,) = (line for line in out.splitlines() if "haiku-models train" in line)
    assert main([*shlex.split(command)[1:], "--devices=1", "--config.checkpoint_dir=again"]) == 0
    assert metric_rows("again") == metric_rows("sweep/trial-002")
    assert json.loads(Path("again/config.json").read_text())["identity"]["remark"] == "=1+1 $(x)"
    assert main([*words, "--config.batch_size=8"]) == 2
    assert "holds another sweep (batch_size: 64 there, 8 here)" in capsys.readouterr().err
    monkeypatch.setattr(Toy, "update", None)  # Nothing is left to train.
    assert main(words) == 0
    assert results() == rows


@pytest.fixture
def empty_cache(tmp_path):
    usual = jax.config.jax_compilation_cache_dir
    compilation_cache.set_cache_dir(str(tmp_path / "compiled"))
    compilation_cache.reset_cache()
    yield tmp_path / "compiled"
    compilation_cache.set_cache_dir(usual)
    compilation_cache.reset_cache()


@pytest.mark.slow
def test_learning_rates_share_one_compilation_and_batch_sizes_do_not(empty_cache):
    def compilations(*over):
        before = set(empty_cache.glob("jit__fun*"))
        assert main([*SWEEP[:3], *over]) == 0
        return len(set(empty_cache.glob("jit__fun*")) - before)

    assert compilations("--over=batch_size=22") >= 1
    over = ["--over=optimizer.learning_rate=0.02,0.03", "--over=optimizer.weight_decay=0.1"]
    assert compilations("--config.batch_size=22", *over) == 0
    assert compilations("--over=batch_size=26") >= 1
