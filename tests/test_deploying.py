"""A finished run in production: quick predictions, pickles, threads, ONNX files and the manual."""

import concurrent.futures
import datetime
import json
import logging
import pickle
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import requests
import table_runs
from hypothesis import strategies as st

import haiku_models as hm
import manual
import stored_runs
from haiku_models.cli.main import main
from haiku_models.data.tables import plain_rows
from haiku_models.errors import RunError, UsageError
from haiku_models.estimators import Regressor
from haiku_models.inference import distillation
from haiku_models.inference.onnx import conversion, file, proof
from haiku_models.training.precision import Precision
from haiku_models.training.servable import Port, Servable
from manual import block
from support import assert_same_bits, environment, python, toy_config

pytestmark = pytest.mark.slow

TOWNS = ["Leeds", "York", "Hull", *(f"village {index}" for index in range(9))]
BARE = """
import json, sys
sys.path.append(sys.argv[1])
import numpy as np, onnxruntime
given = np.load("given.npz")
session = onnxruntime.InferenceSession(sys.argv[2])
outputs = session.run(None, {each.name: given[each.name] for each in session.get_inputs()})
print(json.dumps({each.name: x.tolist() for each, x in zip(session.get_outputs(), outputs)}))
"""


def homes(count, seed):
    """Has a column of each kind, and one that is named as an output is."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "size": rng.uniform(30, 200, count).round(1),
            "garden": np.where(rng.random(count) < 0.2, -7, rng.uniform(0, 50, count).round(2)),
            "town": rng.choice(TOWNS, count),
            "heated": rng.choice(["yes", "no", ""], count),
            "viewed": pd.Timestamp("2021-01-01")
            + pd.to_timedelta(rng.integers(0, 10**8, count), "s"),
            "std": rng.integers(1, 9, count),
            "years": rng.uniform(0.5, 2, count).round(2),
        }
    )
    rate = frame["size"] / 20 + 3 * (frame.town == "York") + 4 * (frame.viewed.dt.hour < 12)
    return frame.assign(y=rng.poisson(rate * frame.years))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deploying")
    homes(600, 0).to_parquet(folder / "houses.parquet")
    settings = table_runs.SETTINGS | {"data.path": str(folder / "houses.parquet")}
    settings |= {"data.exposure": "years", "data.missing": "-7", "data.split": "random"}
    hm.train("table_mlp", settings | {"checkpoint_dir": str(folder / "run")}, devices=1)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return hm.load(folder / "run")


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """The words that start a Python whose only packages are onnxruntime and NumPy."""
    packages = tmp_path_factory.mktemp("packages")
    for module in (np, onnxruntime):
        home = Path(module.__file__).parent
        for part in (home, home.with_suffix(".libs")):
            (packages / part.name).symlink_to(part)
    return [sys.executable, "-I", "-S"], packages


def run_bare(bare, path, given):
    words, packages = bare
    np.savez("given.npz", **given)
    done = subprocess.run([*words, "-c", BARE, packages, path], capture_output=True, check=True)
    return {name: np.array(values) for name, values in json.loads(done.stdout).items()}


def by_readers(model, given):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plain_rows, "cells_of", lambda given: None)
        return model.predict(given)


def exported(model, **given):
    model.export("model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, given), strict=True))


def stored(name):
    stored_runs.copy_inputs()
    stored_runs.copy_run(name)
    return hm.load(name)


# Predicting from Python.

NUMBERS = st.sampled_from([None, np.nan, -7, -999, 0, 5000.5, np.float32(0.1)]) | st.floats(0, 200)
ROWS = st.fixed_dictionaries(
    {
        "size": NUMBERS,
        "garden": NUMBERS,
        "town": st.sampled_from([*TOWNS, "YORK", " York", "Paris", "", "n/a", None, 7]),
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
    frame = homes(1, 1).assign(**change).set_axis(["a"])
    assert model.experiment.task.dataset.read_plain(plain_rows.cells_of(frame)) is None
    assert model.predict(frame).index.tolist() == ["a"]


def test_an_exposure_in_another_spelling_is_not_lost(model):
    frame = homes(2, 1)
    found = model.predict(frame.rename(columns={"years": "Years"}))
    np.testing.assert_allclose(found.prediction, model.predict(frame).prediction, rtol=1e-6)


def test_any_number_of_rows_needs_one_of_three_programs(folder, caplog):
    fresh, frame = hm.load(folder / "run"), homes(512, 2)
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
    frame = homes(300, 3)
    taught, learnt = model.predict(frame), student.predict(frame)
    for column in ("prediction", "lower", "upper"):
        assert (taught[column] - learnt[column]).std() < 0.1 * taught["std"].mean()
    with pytest.raises(UsageError, match=r"expected \d+ readable rows or more.* got 5"):
        model.distilled(frame[:5])
    with pytest.raises(UsageError, match="expected a run of table_mlp with an ensemble"):
        stored("table_gln").distilled()


# ONNX files.


def test_a_tables_file_takes_raw_columns_and_needs_only_onnxruntime(folder, model, bare, capsys):
    assert main(["export", str(folder / "run"), "--output=model.onnx", "--level=0.8"]) == 0
    assert "held out from training" in capsys.readouterr().err
    onnx.checker.check_model("model.onnx", full_check=True)
    frame = homes(50, 4)
    frame.loc[:2, "town"] = ["YORK", "Paris", ""]
    frame.loc[3:4, "size"] = [np.nan, 900]
    given = {name: frame[name].to_numpy(np.float32) for name in ("size", "garden", "std", "years")}
    given |= {name: frame[name].to_numpy(str) for name in ("town", "heated")}
    given["viewed"] = ((frame.viewed - pd.Timestamp(0)) / pd.Timedelta(days=1)).to_numpy()
    found, expected = run_bare(bare, "model.onnx", given), model.predict(frame, level=0.8)
    assert list(found) == ["prediction", "output_std", "lower", "upper"]
    for name, values in found.items():
        np.testing.assert_allclose(values, expected[name.removeprefix("output_")], 1e-4, 1e-4)


def test_a_jax_program_knows_the_numbers_that_mean_missing(model):
    raw = np.array([[80, garden, 0, 0, 19000, 3] for garden in (-7, np.nan, 7)], np.float32)
    listed, gap, real = table_runs.exported(model).call(raw, np.ones(3, "f"))["prediction"]
    assert listed == gap != real


@pytest.mark.parametrize("change", [{"size": 500}, {"town": None}])
def test_data_that_has_changed_is_not_taken_for_the_runs(folder, change):
    shutil.copytree(folder / "run", "run")
    config = json.loads(Path("run/config.json").read_text())
    config["experiment_kwargs"]["config"]["data"]["path"] = str(Path("new.parquet").absolute())
    Path("run/config.json").write_text(json.dumps(config))
    homes(600, 0).assign(**change).dropna(axis=1).to_parquet("new.parquet")
    with pytest.raises(UsageError, match="has gone or has changed"):
        hm.load("run").distilled()


def test_classes_keep_their_type_and_a_word_among_numbers_is_an_input(bare):
    frame, rng = table_runs.numbers(200)
    is_word = rng.random(200) < 0.2
    given = {name: frame[name].to_numpy("f") for name in frame}
    given |= {"c": (51.5 + given["c"] / 500), "b_word": np.where(is_word, "N.V.", "")}
    frame = frame.assign(b=frame.b.astype(str).mask(is_word, "N.V."), c=given["c"])
    model = hm.load(table_runs.train(frame.assign(y=np.where(is_word | (frame.a > 0), 20, 10))))
    model.export("model.onnx")
    found, expected = run_bare(bare, "model.onnx", given), model.predict(frame)
    assert found["prediction"].tolist() == expected.prediction.tolist()
    np.testing.assert_allclose(found["probabilities"].max(axis=1), expected.probability, 1e-4)


@pytest.mark.parametrize(
    "name",
    [
        *("table_gln", "table_targets", "bandit_table", "image_imagenet", "image_byol"),
        *("points_chamfer", "rl_sac", "rl_ppo_hosted"),
    ],
)
def test_a_stored_runs_file_passes_its_proof(name):
    assert stored(name).export("model.onnx") == [Path("model.onnx")]
    onnx.checker.check_model("model.onnx")


def test_an_images_file_gives_predicts_probabilities(bare):
    model = stored("image_resnet")
    model.export("model.onnx")
    pixels = np.load("images.npz")["images"][:5]
    found = run_bare(bare, "model.onnx", {"pixels": pixels.astype(np.float32)})
    np.testing.assert_allclose(found["probability"], model.predict(pixels).probability, 1e-4)


def test_a_file_with_a_memory_plays_as_the_policy_does():
    model = stored("rl_pqn")
    model.export("model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    observed, remembered = session.get_inputs()
    memory = np.zeros((1, remembered.shape[1]), np.float32)
    for observation in np.random.default_rng(0).normal(size=(20, observed.shape[1])).astype("f"):
        given = {"observation": observation[None], "memory": memory}
        action, values, memory = session.run(["prediction", "values", "next_memory"], given)
        assert action[0] == values.argmax() == model.policy(observation)
    assert memory.any()


def test_a_masked_file_chooses_only_legal_actions():
    model = stored("rl_dqn_pictures")
    agent = model.experiment.task.agent
    pictures, masks = map(np.array, agent.observations.blank(2))
    heads = agent.actions.space.nvec
    masks[:] = False
    masks[0, np.cumsum(heads) - heads] = masks[1, np.cumsum(heads) - 1] = True
    found = exported(model, observation=pictures, action_mask=masks)
    assert (found["prediction"] - agent.actions.space.start).tolist() == [[0, 0], [*heads - 1]]
    assert found["prediction_1"].tolist() == found["prediction"][:, 1].tolist()


def test_a_sampling_agents_file_draws_by_its_logits():
    settings = {"training_steps": 1, "evaluation_actions": "sampled", "test_episodes": 2}
    model = hm.load(hm.train("rl_ppo", settings | {"model.hidden_sizes": [4]}, devices=1))
    for arrays in model.params.values():
        arrays |= {"b": np.linspace(0, 1.5, len(arrays["b"]), dtype="f")} if "b" in arrays else {}
    found = exported(model, observation=np.zeros((20_000, 4), np.float32))
    chance = float(jax.nn.softmax(found["logits"][0])[1])
    assert chance > 0.7
    assert found["prediction"].mean() == pytest.approx(chance, abs=0.02)


def test_a_forecasts_file_takes_its_columns_by_name(bare):
    rng = np.random.default_rng(0)
    days = pd.date_range("2024-01-01", periods=93)
    both = pd.DataFrame({"day": days.repeat(2), "shop": ["A", "B"] * 93, "price": rng.random(186)})
    both["event"] = rng.choice(["fair", "match", ""], 186)
    sales = both[:180].assign(sold=9 * both.price + both.day.dt.day_of_week + rng.random(186))
    settings = {"data.target": "sold", "data.series": "shop", "data.horizon": 3, "batch_size": 16}
    settings |= {"model.width": 8, "model.num_members": 1, "training_steps": 20}
    result = hm.train("series_mlp", settings, data=sales, devices=1)
    content = pickle.dumps(hm.load(result))
    shutil.rmtree(result.folder)
    model = pickle.loads(content)
    Path("model.onnx").write_text("an earlier export")
    model.export("model.onnx")
    inputs = onnxruntime.InferenceSession("model.onnx").get_inputs()
    steps = {each.name: each.shape[-1] for each in inputs}
    shop = both[both.shop == "B"]
    given = {
        "sold": sales[sales.shop == "B"].sold.to_numpy("f")[None, -steps["sold"] :],
        "price": shop.price.to_numpy("f")[None, -steps["price"] :],
        "day": (days[-3:] - pd.Timestamp(0)).days.to_numpy(float)[None],
        "event": shop.event.to_numpy(str)[None, -steps["event"] :],
        "shop": np.array(["B"]),
    }
    expected = model.predict(future=both[180:]).query("shop == 'B'")
    for name, values in run_bare(bare, "model.onnx", given).items():
        np.testing.assert_allclose(values[0], expected[name], 1e-4, 1e-4)


OWN = """
import haiku as hk
from support import Toy

class Own(Toy):
    def forward(self, inputs, is_training):
        rows = inputs.reshape(len(inputs), 3, 1)
        _, state = hk.dynamic_unroll(hk.GRU(2), rows, 0 * inputs[:, :2], time_major=False)
        return {"mean": state[:, 0], "state": state}

    def loss(self, outputs, batch):
        return super().loss(outputs["mean"], batch)

    def validate(self, weights):
        return {"loss": 1.0}
"""


def test_a_users_network_is_exported_under_its_outputs_names():
    Path("own.py").write_text(OWN)
    model = hm.load(hm.train(toy_config(experiment="own.py:Own", training_steps=2), devices=1))
    inputs = np.random.default_rng(0).normal(size=(7, 3)).astype(np.float32)
    found, expected = exported(model, inputs=inputs), model.predict(inputs)
    np.testing.assert_allclose(found["prediction_state"], expected["state"], atol=1e-6)
    np.testing.assert_allclose(found["prediction_state_1"], expected["state"][:, 1], atol=1e-6)
    content = pickle.dumps(model)
    shutil.rmtree("run")
    assert_same_bits(pickle.loads(content).predict(inputs), expected)


def test_an_operation_that_onnx_lacks_is_named():
    def function(given):
        return {"y": jax.pure_callback(np.sin, given["x"], given["x"], vmap_method="expand_dims")}

    servable = Servable(function, [Port("x", np.ones(2, np.float32), "")], {})
    with pytest.raises(UsageError, match=r"ONNX cannot express this model .*pure_callback"):
        file.write(servable, Precision("float32"), Path("model.onnx"))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"note": [f"some words about house {n} here" for n in range(200)]}, "'note' is free text"),
        ({"stamp": 1e9 + np.linspace(0, 5, 200)}, "column 'stamp' lies near 1e\\+09"),
    ],
)
def test_a_column_that_a_file_cannot_take_is_named_and_an_earlier_file_is_kept(columns, message):
    frame, _ = table_runs.numbers(200)
    keys = {"data__text": "note"} if "note" in columns else {"data__numeric": "stamp"}
    result = table_runs.train(frame.assign(y=frame.a, **columns), training_steps=2, **keys)
    Path("model.onnx").write_text("earlier")
    with pytest.raises(UsageError, match=message):
        hm.load(result).export("model.onnx")
    assert Path("model.onnx").read_text() == "earlier"


def test_texts_are_refused_with_the_alternative():
    with pytest.raises(UsageError, match=r"from labelled texts\. Give --output a folder"):
        stored("text_cnn_lstm").export("model.onnx")


def test_a_file_that_differs_from_predict_in_rare_rows_is_not_kept(model, monkeypatch):
    read = conversion._read

    def misread(nodes, port):
        return read(nodes, port._replace(codes=port.codes and {**port.codes, "York": 0}))

    monkeypatch.setattr(conversion, "_read", misread)
    with pytest.raises(RunError, match="differs from `predict`, so it is not kept"):
        model.export("model.onnx")
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: jnp.pad(x, [(0, 0), (2, 0), (0, 1)], constant_values=3),
        lambda x, i: (9 * x) % 4 + (i % 3)[:, None],
        lambda x, i: jax.lax.cummax(i << 2, axis=1),
        lambda x, i: jnp.take_along_axis(x, i[:, None], axis=2, mode="fill", fill_value=7),
        lambda x, i: jnp.arange(12.0).reshape(3, 4).at[i].get(mode="clip"),
        lambda x, i: jnp.einsum("bij,bik,kl->lbj", x, x, np.eye(4, 2, 1, "f")).swapaxes(0, 1),
        lambda x, i: jnp.concatenate([x[:, :0].reshape(len(x), 0), x[:, 0]], axis=1),
    ],
)
def test_each_rewritten_operation_gives_jaxs_values(function):
    rng = np.random.default_rng(0)
    trial = rng.normal(size=(5, 3, 4)).astype("f"), rng.integers(-2, 7, (5, 4), np.int32)
    ports = [Port(name, values, "") for name, values in zip("xi", trial, strict=True)]
    servable = Servable(lambda given: {"y": function(**given)}, ports, {})
    content = conversion.converted(servable).SerializeToString()
    assert proof.prove(content, servable, np.dtype("f")) == 5


# The manual's page.


def test_the_page_exports_and_serves_a_model(bare):
    pytest.importorskip("uvicorn")
    frame = homes(100, 5)
    frame[["size", "town"]].assign(price=frame.y).to_csv("houses.csv", index=False)
    train, export = map(shlex.split, manual.lines(block("deploying.md", "--output=model.onnx")))
    small = [f"--config.{key}" for key in ("model.num_members=2", "training_steps=20")]
    assert main([*train[1:], *small, "--devices=1"]) == main(export[1:]) == 0
    words, packages = bare
    code = f"import sys; sys.path.append({str(packages)!r})\n"
    code += block("deploying.md", "onnxruntime.InferenceSession") + "print(prediction.tolist())"
    by_file = json.loads(subprocess.check_output([*words, "-c", code]))

    Path("serve.py").write_text(block("deploying.md", "fastapi.FastAPI"))
    with socket.create_server(("127.0.0.1", 0)) as listening, requests.Session() as client:
        client.trust_env = False
        words = sys.executable, "-m", "uvicorn", "serve:app", f"--fd={listening.fileno()}"
        with subprocess.Popen(words, env=environment(), pass_fds=[listening.fileno()]) as server:
            try:
                url = f"http://127.0.0.1:{listening.getsockname()[1]}/predict"
                rows = [{"size": 85, "town": "Leeds"}, {"size": None, "town": "York"}]
                answer = client.post(url, json=rows, timeout=120).json()
                refusals = [client.post(url, json=x, timeout=60) for x in ([], ["houses.csv"])]
            finally:
                server.kill()
    assert [row["prediction"] for row in answer] == pytest.approx(by_file, rel=1e-4)
    assert [refusal.status_code for refusal in refusals] == [422, 422]


def test_the_page_logs_an_estimator_to_mlflow():
    pytest.importorskip("mlflow")
    local = {"MLFLOW_TRACKING_URI": Path("store").absolute().as_uri()}
    local |= {"MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_DISABLE_TELEMETRY": "true"}
    done = python("-c", block("deploying.md", "log_model"), env=environment() | local)
    assert done.returncode == 0, done.stderr
    assert list(Path("store").rglob("model.pkl"))
