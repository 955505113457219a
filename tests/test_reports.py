"""Pages from made-up run folders, whose figures are known."""

import html
import itertools
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import stats
from sklearn.metrics import root_mean_squared_error

import stored_runs
from haiku_models.cli.main import main
from haiku_models.config.resolve import resolve
from haiku_models.errors import UsageError
from haiku_models.reports import charts
from haiku_models.reports.comparison import Comparison
from haiku_models.runs import predictions
from haiku_models.runs.folder import RunFolder

pytestmark = pytest.mark.draws_charts

HOSTILE = "</td></svg><script>document.title='run'</script><img src=x> $x^$ =é"


def made_up(path, scores, *, metric="rmse", unit=None, finished=True, columns=None, **keys):
    """A run whose seeds' curves rise in a straight line to their `scores`, at step 100."""
    Path(path).mkdir(parents=True)
    folder, keys = RunFolder(path), {"random_seed": 0, "seeds": len(scores)} | keys
    settings = keys | {"training_steps": 100, "best_model_eval_metric": metric}
    folder.write_config(resolve("table_mlp", settings), keys)
    name, steps = f"validation/{metric}", (20, 60, 100)[: 3 if finished else 2]
    each = [{"step": step, name: [score * step / 100 for score in scores]} for step in steps]
    means = [row | {name: np.mean(row[name])} for row in each]
    means = [row | ({"validation/env_steps": row["step"] * unit} if unit else {}) for row in means]
    for file, rows in ((folder.metrics, means), (folder.seed_metrics, each)):
        file.write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"step": 1')
    if finished:
        seeds = [{"metrics": {name: score, f"test/{metric}": score + 1}} for score in scores]
        metrics = {name: np.mean(scores), f"test/{metric}": np.mean(scores) + 1}
        result = {"step": 100, "last_step": 100, "stopped_early": False, "metrics": metrics}
        folder.result.write_text(json.dumps(result | ({"seeds": seeds} if scores[1:] else {})))
    if columns:
        with folder.test_predictions.open("w", encoding="utf-8") as file:
            predictions.write_csv(file, {"id": range(len(columns["target"])), **columns})


def test_seeds_are_pooled_however_they_were_launched_and_only_differences_are_shown(capsys):
    made_up("runs/a", [5.0, 6.0], batch_size=8)
    made_up("runs/b", [8.0], batch_size=8, random_seed=2)
    made_up("runs/b-again", [8.0], batch_size=8, random_seed=2)
    made_up("runs/c", [1.0, 2.0, 2.5], batch_size=16)
    made_up("runs/d", [99.0], batch_size=32, finished=False)
    assert main(["report", "runs", "runs/a"]) == 0
    lines = [re.split(r"  +", line) for line in capsys.readouterr().out.splitlines()]
    assert [line[:3] for line in lines[1:4]] == [
        ["#1", "batch_size=16", "3 seeds"],
        ["#2", "batch_size=8", "3 seeds"],
        ["#3", "batch_size=32", "1 seed"],
    ]
    assert lines[3][3:] == ["19.80", "-", "at step 60 of 100"]
    welch = stats.ttest_ind([1, 2, 2.5], [5, 6, 8], equal_var=False).confidence_interval()
    assert lines[6] == ["#1 minus #2", f"-4.500 ± {np.ptp(welch) / 2:.1f}", "clear", "seeds"]
    assert Path("comparison.html").read_text().count("<svg") == 1


def test_a_folder_stands_for_its_runs_and_the_trials_of_its_sweeps():
    for size, path in enumerate(["run", "first/trial-000", "second/trial-000", "second/trial-001"]):
        made_up(f"study/{path}", [size], batch_size=size + 1)
    assert [each.keys["batch_size"] for each in Comparison(["study"]).settings] == [1, 2, 3, 4]


def test_a_metric_of_unknown_direction_needs_one():
    made_up("a", [0.1], metric="merit", batch_size=8)
    made_up("b", [0.9], metric="merit", batch_size=4, best_model_eval_metric_higher_is_better=True)
    with pytest.raises(UsageError, match="as merit:max or merit:min"):
        Comparison(["a", "b"], "merit")
    assert [
        Comparison(["a", "b"], m).settings[0].keys["batch_size"] for m in ("merit:max", "merit:min")
    ] == [4, 8]


def test_folds_that_were_launched_one_by_one_are_pooled_with_their_seeds_averaged():
    for fold, seed in itertools.product(range(3), range(2)):
        made_up(
            f"runs/{fold}-{seed}",
            [fold + seed / 2],
            random_seed=seed,
            **{"data.folds": 3, "data.fold": fold},
        )
    (setting,) = Comparison(["runs"]).settings
    assert setting.are_folds
    assert setting.values("validation/rmse") == [0.25, 1.25, 2.25]


def test_agents_are_aligned_on_environment_steps_with_the_interquartile_mean():
    made_up("ppo", [0.0, 100.0, 120.0, 9000.0], metric="return", unit=1000, batch_size=8)
    made_up("dqn", [200.0, 210.0, 220.0, 230.0], metric="return", unit=50, batch_size=4)
    comparison = Comparison(["ppo", "dqn"])
    ends = []
    for setting in comparison.settings:
        curves = [copy.curves["validation/return"] for copy in setting.copies]
        line = charts.pooled("", "", curves, setting.pool)
        ends.append((line.x[-1], line.y.value[-1]))
    assert ends == [(5000, 215), (100_000, 110)]
    assert re.search(r"#1 minus #2 +105.0 ± ", comparison.text())


def test_an_agent_that_was_evaluated_before_its_first_step_gets_a_report():
    made_up("run", [5.0], metric="return", unit=10)
    log = Path("run/metrics.jsonl")
    first = {"step": 0, "validation/return": 0.0, "validation/env_steps": 0}
    log.write_text(json.dumps(first) + "\n" + log.read_text())
    (setting,) = Comparison(["run"]).settings
    assert setting.copies[0].curves["validation/return"].x.tolist() == [0, 200, 600, 1000]


def agent_run(task, scores, recipe="rl_ppo", given=None, by_rule=None):
    """Random actions score -9. The test scores are `scores` and 1."""
    keys = {"env.name": task, **(given or {}), **(by_rule or {})}
    folder = RunFolder(f"runs/{len(list(Path().glob('runs/*')))}")
    made_up(folder.path, scores, metric="return", unit=10)
    stored = json.loads(folder.config.read_text())
    stored["experiment_kwargs"]["config"]["env"] = {"name": task}
    stored |= {"identity": keys, "recipe": recipe, "given_keys": ["env.name", *(given or {})]}
    folder.config.write_text(json.dumps(stored))
    result = json.loads(folder.result.read_text())
    folder.result.write_text(json.dumps(result | {"baselines": {"random": {"test/return": -9}}}))


def test_methods_are_compared_over_tasks_though_their_defaults_go_by_the_task(capsys):
    for task, top in (("=pole", 10), ("lander", 90)):
        scores = np.array([top, top / 2 - 5, -10])  # normalised: 1, 0.5 and 0
        agent_run(task, [*scores[[0, 0, 1]]], by_rule={"discount": top})
        agent_run(task, [*scores[[1, 2, 2]]], given={"discount": 0.5})
    agent_run("lander", [0.0], "rl_dqn")
    assert main(["report", "runs", "--output=tasks.csv"]) == 0
    table = pd.read_csv("tasks.csv", index_col=["task", "method"])
    low = "rl_ppo discount=0.5"
    assert table["score"].loc["lander"].to_dict() == pytest.approx(
        {"rl_ppo": 223 / 3, low: 23 / 3, "rl_dqn": 1}
    )
    assert table["normalised"].loc["'=pole"].tolist() == pytest.approx([5 / 6, 1 / 6])
    assert table["normalised"].loc["IQM of all tasks"].tolist() == pytest.approx([7 / 8, 1 / 8])
    printed = capsys.readouterr().out
    assert re.search(rf"rl_ppo over {low} +0\.9444 \(", printed)
    assert "No aggregate is given for rl_dqn" in printed

    Path("human.csv").write_text("task,low,high\nlander,1,2\n=pole,0,100\n")
    assert main(["report", "runs", "--output=tasks.csv", "--reference=human.csv"]) == 0
    assert pd.read_csv("tasks.csv")["normalised"][0] == pytest.approx(23 / 300)
    for text, message in {"lander,1,2": "it lacks =pole", "lander,1,1": "are equal"}.items():
        Path("human.csv").write_text(f"task,low,high\n{text}\n")
        assert main(["report", "runs", "--reference=human.csv"]) == 2
        assert message in capsys.readouterr().err


def test_agents_are_compared_within_each_task_and_each_statistic_is_named():
    scores = {"lander": [-3.0, -2.0, -1.0, 0.0, 1.0], "pole": [500.0, 500.0, 500.0, 500.0, 260.0]}
    for task, rate in itertools.product(scores, (0.1, 0.2)):
        given = {"env.overlap": rate > 0.1, "optimizer.learning_rate": rate}
        agent_run(task, scores[task], given=given)
    comparison = Comparison(["runs"])
    text = comparison.text()
    assert re.findall("Task .*", text) == ["Task 1: env.name=lander", "Task 2: env.name=pole"]
    assert (text.count("#1 minus #2"), text.count("#3"), text.count("clear")) == (2, 0, 0)
    header, best = (re.split(r"  +", line) for line in text.split("=pole\n")[1].splitlines()[:2])
    assert header[-2:] == ["IQM test/return", "mean test/return"]
    assert [cell.split()[0] for cell in best[-2:]] == ["501.0", "453.0"]
    comparison.write(Path("page.html"), "Agents")
    assert Path("page.html").read_text().count("<svg") == 3


def test_runs_on_data_are_compared_if_they_were_tested_on_the_same_rows():
    def tested(name, truth, metric="rmse", **keys):
        columns = {"target": truth, "prediction": truth} if truth else None
        made_up(f"runs/{name}", [1.0], metric=metric, columns=columns, **keys)

    tested("a", [1, 2, 3], **{"data.path": "homes.csv"})
    tested("b", [1, 2, 3], **{"data.path": "homes_with_more_columns.csv"})
    tested("c", [4, 5, 6], **{"data.path": "homes.csv", "batch_size": 4})
    tested("d", None, "accuracy", **{"data.path": "pets.csv"})
    tested("e", None, "accuracy", **{"data.path": "pets.csv", "data.ignore": "name"})
    tested("f", None, "accuracy", **{"data.path": "pets.csv", "data.text": "story"})
    rankings = Comparison(["runs"]).rankings
    names = ["".join(s.records[0].folder.path.name for s in r.settings) for r in rankings]
    assert names == ["ab", "c", "def"]
    assert [ranking.compared for ranking in rankings] == [*["test/rmse"] * 2, "test/accuracy"]


def test_a_difference_over_test_rows_counts_their_weights():
    truth, weights = np.zeros(400), np.repeat([1.0, 9.0], 200)
    guesses = {"a": np.repeat([3.0, 1.0], 200), "b": np.full(400, 2.0)}  # Unweighted, b is better.
    scores = [root_mean_squared_error(truth, x, sample_weight=weights) for x in guesses.values()]
    for (name, guess), score in zip(guesses.items(), scores, strict=True):
        columns = {"target": truth, "prediction": guess, "weight": weights}
        made_up(name, [score], columns=columns, **{"data.ignore": name})
    row = Comparison(["a", "b"]).text().splitlines()[-1]
    value, lower, upper = map(float, re.findall(r"-?[0-9]\.[0-9]+", row))
    assert value == pytest.approx(scores[0] - scores[1], rel=1e-3)
    assert lower < value < upper < 0


def test_two_single_runs_are_compared_over_their_test_rows():
    truth, errors = np.arange(400.0), np.random.default_rng(0).normal(size=400)
    for name, scale in (("a", 1), ("b", 2)):
        columns = {"target": truth, "prediction": truth + scale * errors}
        made_up(name, [float(scale)], batch_size=8 * scale, columns=columns)
    row = Comparison(["a", "b"]).text().splitlines()[-1]
    value, lower, upper = map(float, re.findall(r"-[0-9.]+", row))
    assert value == pytest.approx(-np.sqrt(np.mean(errors**2)), rel=1e-3)
    assert upper - lower == pytest.approx(2 * 1.96 / np.sqrt(2 * 400), rel=0.15)
    assert row.endswith("test rows, not seeds")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nowhere"], "is not a run folder"),
        (["a", "--metric=rsme"], "Did you mean 'rmse'"),
        (["a", "--metric=train/rmse"], "validation has no 'train/rmse'"),
        (["a", "--output=a/config.json"], "ends in .html"),
    ],
)
def test_a_wrong_request_is_refused(words, message, capsys):
    made_up("a", [1.0])
    assert main(["report", *words]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("recipe", ["table_gln", "rl_ppo", "bandit_gln", "image_resnet"])
def test_a_stored_run_of_the_first_release_gets_a_report(recipe):
    run = stored_runs.unpacked(stored_runs.FIRST) / recipe
    assert main(["report", str(run), "--output=page.html"]) == 0
    assert 'class="tiles"' in Path("page.html").read_text()
    assert "<svg" in Path("page.html").read_text()


@pytest.mark.slow
def test_in_a_browser_the_page_is_drawn_and_a_users_words_stay_text():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    columns = {"target": [HOSTILE, "=b", "=b"], "prediction": ["=b"] * 3, "probability": [0.9] * 3}
    made_up("run", [0.5, 0.6], metric="accuracy", columns=columns, **{"data.target": HOSTILE})
    Path("run/illustrations.json").write_text(json.dumps({"samples": [{"text": HOSTILE}]}))
    assert main(["report", "run"]) == 0
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", "--user-data-dir=profile"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    flags += ["--dump-dom", "--screenshot=page.png", "--window-size=1100,1400"]
    address = Path("run/report.html").resolve().as_uri()
    dom = subprocess.check_output(
        [chromium, *flags, address], stderr=subprocess.DEVNULL, timeout=120
    ).decode()
    assert dom.count(html.escape(HOSTILE, quote=False)) == 5
    assert not re.search("<script|<img|'=b", dom)
    pixels = np.array(Image.open("page.png").convert("RGB"))[700:]
    assert (pixels == [0x1A, 0x5F, 0xB4]).all(axis=2).sum() > 50  # the curve
