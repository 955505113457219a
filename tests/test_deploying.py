"""A loaded model in production: quick predictions, pickles, threads and distilling."""

import concurrent.futures
import datetime
import json
import logging
import pickle
import shutil
from pathlib import Path

import homes
import hypothesis
import jax
import numpy as np
import pandas as pd
import pytest
import table_runs
from hypothesis import strategies as st

import haiku_models as hm
import stored_runs
from haiku_models.data.tables import plain_rows
from haiku_models.errors import UsageError
from haiku_models.estimators import Regressor
from haiku_models.inference import distillation
from manual import block
from support import environment, python

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return homes.train(tmp_path_factory.mktemp("homes"))


@pytest.fixture(scope="module")
def model(run):
    return hm.load(run)


def by_readers(model, given):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plain_rows, "cells_of", lambda given: None)
        return model.predict(given)


def stored(name):
    stored_runs.copy_inputs()
    stored_runs.copy_run(name)
    return hm.load(name)


NUMBERS = st.sampled_from([None, np.nan, -7, -999, 0, 5000.5, np.float32(0.1)]) | st.floats(0, 200)
ROWS = st.fixed_dictionaries(
    {
        "size": NUMBERS,
        "garden": NUMBERS,
        "town": st.sampled_from([*homes.TOWNS, "YORK", " York", "Paris", "", "n/a", None, 7]),
        "heated": st.sampled_from(["yes", "no", "", "No", None, True, 0]),
        "viewed": st.sampled_from([None, "2022-03-04", "2022-03-04 05:06:07"])
        | st.dates(datetime.date(2015, 1, 1), datetime.date(2030, 1, 1))
        | st.datetimes(datetime.datetime(2015, 1, 1), datetime.datetime(2030, 1, 1)),
        "std": st.integers(-5, 40),
        "years": st.floats(0, 3),
    }
)


@hypothesis.given(st.lists(ROWS, min_size=1, max_size=3))
def test_plain_rows_give_what_the_readers_give(model, rows):
    assert model.experiment.task.dataset.read_plain(plain_rows.cells_of(rows))
    pd.testing.assert_frame_equal(model.predict(rows), by_readers(model, rows), rtol=1e-5)


@pytest.mark.parametrize(
    "change",
    [
        {"size": "85.5"},
        {"size": "big"},
        {"size": np.inf},
        {"viewed": "4 March 2022"},
        {"viewed": "2022-13-45"},
        {"viewed": pd.Timestamp("2022-03-04", tz="Asia/Tokyo")},
        {"years": -1.0},
        {"years": None},
    ],
)
def test_other_cells_are_left_to_the_readers(model, change):
    frame = homes.table(1, 1).assign(**change).set_axis(["a"])
    assert model.experiment.task.dataset.read_plain(plain_rows.cells_of(frame)) is None
    assert model.predict(frame).index.tolist() == ["a"]


def test_an_exposure_in_another_spelling_is_not_lost(model):
    frame = homes.table(2, 1)
    found = model.predict(frame.rename(columns={"years": "Years"}))
    np.testing.assert_allclose(found.prediction, model.predict(frame).prediction, rtol=1e-6)


def test_any_number_of_rows_needs_one_of_three_programs(run, caplog):
    fresh, frame = hm.load(run), homes.table(512, 2)
    whole = fresh.predict(frame)
    with jax.log_compiles(True), caplog.at_level(logging.WARNING, "jax"):
        for count in (1, 2, 3, 5, 9, 17, 33, 65, 129, 257):
            found = fresh.predict(frame[:count]).prediction
            np.testing.assert_allclose(found, whole.prediction[:count], rtol=1e-5)
    assert sum(message.startswith("Compiling") for message in caplog.messages) == 1


def test_an_estimator_checks_names_and_warns_for_a_plain_row():
    frame, _ = table_runs.numbers(100)
    fitted = Regressor(**table_runs.SMALL).fit(frame, frame.a + frame.b)
    usual = fitted.predict(frame[:1])
    assert fitted.predict(frame[["c", "b", "a"]][:1]) == usual
    assert pickle.loads(pickle.dumps(fitted)).predict(frame[:1]) == usual
    with pytest.raises(ValueError, match="missing"):
        fitted.predict(frame[:1].rename(columns={"c": "d"}))
    with pytest.warns(UserWarning, match="row 0: a 99 is far outside"):
        fitted.predict(frame[:1].assign(a=99))


@pytest.mark.parametrize("name", ["table_mlp", "image_resnet", "rl_pqn", "text_cnn_lstm"])
def test_a_pickle_needs_no_run_folder_and_threads_get_their_own_answers(name):
    model = stored(name)
    path = stored_runs.input_of(name)
    given = [path] * 4 if name == "image_resnet" else [pd.read_csv(path)[:n] for n in range(1, 5)]
    expected = [model.predict(each) for each in given]
    content = pickle.dumps(model)
    shutil.rmtree(name)
    copy = pickle.loads(content)  # Nothing is compiled yet, so the threads race for that too.
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        found = list(pool.map(copy.predict, given * 6))
    for one, other in zip(found, expected * 6, strict=True):
        pd.testing.assert_frame_equal(one, other)


def test_a_distilled_model_is_one_network_near_its_ensemble(model, monkeypatch, caplog):
    monkeypatch.setattr(distillation, "_COPIES", 4096)
    monkeypatch.setattr(distillation, "_STEPS", 500)
    caplog.set_level(logging.INFO, "haiku_models")
    student = pickle.loads(pickle.dumps(model.distilled()))
    assert "test rows, distilling takes rmse" in caplog.text
    assert student.params["table_ensemble"]["scale"].shape[0] == 1
    frame = homes.table(300, 3)
    taught, learnt = model.predict(frame), student.predict(frame)
    for column in ("prediction", "lower", "upper"):
        assert (taught[column] - learnt[column]).std() < 0.1 * taught["std"].mean()
    with pytest.raises(UsageError, match=r"expected \d+ readable rows or more.* got 5"):
        model.distilled(frame[:5])
    with pytest.raises(UsageError, match="expected a run of table_mlp with an ensemble"):
        stored("table_gln").distilled()


def test_a_jax_program_knows_the_numbers_that_mean_missing(model):
    raw = np.array([[80, garden, 0, 0, 19000, 3] for garden in (-7, np.nan, 7)], np.float32)
    listed, gap, real = table_runs.exported(model).call(raw, np.ones(3, "f"))["prediction"]
    assert listed == gap != real


@pytest.mark.parametrize("change", [{"size": 500}, {"town": None}])
def test_data_that_has_changed_is_not_taken_for_the_runs(run, change):
    shutil.copytree(run, "run")
    config = json.loads(Path("run/config.json").read_text())
    config["experiment_kwargs"]["config"]["data"]["path"] = str(Path("new.parquet").absolute())
    Path("run/config.json").write_text(json.dumps(config))
    homes.table(600, 0).assign(**change).dropna(axis=1).to_parquet("new.parquet")
    with pytest.raises(UsageError, match="has gone or has changed"):
        hm.load("run").distilled()


def test_the_page_logs_an_estimator_to_mlflow():
    pytest.importorskip("mlflow")
    local = {"MLFLOW_TRACKING_URI": Path("store").absolute().as_uri()}
    local |= {"MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_DISABLE_TELEMETRY": "true"}
    done = python("-c", block("deploying.md", "log_model"), env=environment() | local)
    assert done.returncode == 0, done.stderr
    assert list(Path("store").rglob("model.pkl"))
