"""A run as one ONNX file: what the file takes and gives, its proof, and what is refused."""

import json
import pickle
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import homes
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import requests
import table_runs

import haiku_models as hm
import manual
import stored_runs
from haiku_models.cli.main import main
from haiku_models.errors import RunError, UsageError
from haiku_models.inference import distillation, evaluation
from haiku_models.inference.onnx import conversion, file, proof
from haiku_models.training.precision import Precision
from haiku_models.training.servable import Port, Servable
from manual import block
from support import assert_same_bits, environment, toy_config

pytestmark = pytest.mark.slow

BARE = """
import json, sys
sys.path.append(sys.argv[1])
import numpy as np, onnxruntime
given = np.load("given.npz")
session = onnxruntime.InferenceSession(sys.argv[2])
outputs = session.run(None, {each.name: given[each.name] for each in session.get_inputs()})
print(json.dumps({each.name: x.tolist() for each, x in zip(session.get_outputs(), outputs)}))
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return homes.train(tmp_path_factory.mktemp("homes"))


@pytest.fixture(scope="module")
def model(run):
    return hm.load(run)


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


def exported(model, **given):
    model.export("model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, given), strict=True))


def stored(name):
    stored_runs.copy_inputs()
    stored_runs.copy_run(name)
    return hm.load(name)


def test_a_tables_file_takes_raw_columns_and_needs_only_onnxruntime(run, model, bare, capsys):
    assert main(["export", str(run), "--output=model.onnx", "--level=0.8"]) == 0
    assert "held out from training" in capsys.readouterr().err
    onnx.checker.check_model("model.onnx", full_check=True)
    frame = homes.table(50, 4)
    frame.loc[:2, "town"] = ["YORK", "Paris", ""]
    frame.loc[3:4, "size"] = [np.nan, 900]
    given = {name: frame[name].to_numpy(np.float32) for name in ("size", "garden", "std", "years")}
    given |= {name: frame[name].to_numpy(str) for name in ("town", "heated")}
    given["viewed"] = ((frame.viewed - pd.Timestamp(0)) / pd.Timedelta(days=1)).to_numpy()
    found, expected = run_bare(bare, "model.onnx", given), model.predict(frame, level=0.8)
    assert list(found) == ["prediction", "output_std", "lower", "upper"]
    for name, values in found.items():
        np.testing.assert_allclose(values, expected[name.removeprefix("output_")], 1e-4, 1e-4)


def test_a_distilled_file_is_learnt_and_proved_on_one_reading_of_the_data(run, monkeypatch, capsys):
    monkeypatch.setattr(distillation, "_COPIES", 4096)
    monkeypatch.setattr(distillation, "_STEPS", 2)
    read = mock.Mock(wraps=evaluation.task_with_data)
    monkeypatch.setattr(evaluation, "task_with_data", read)
    assert main(["export", str(run), "--output=model.onnx", "--distilled"]) == 0
    assert re.search(r"(?s)distilling takes.*held out from training", capsys.readouterr().err)
    assert read.call_count == 1


def test_an_exposure_that_is_also_a_feature_is_one_input():
    frame, rng = table_runs.numbers(200, "ab")
    frame["years"] = rng.uniform(0.5, 2, 200)
    keys = {"data__exposure": "years", "data__features": "a,b,years", "training_steps": 20}
    model = hm.load(table_runs.train(frame.assign(y=rng.poisson(2 * frame.years)), **keys))
    found = exported(model, **{name: frame[name].to_numpy("f") for name in frame})
    np.testing.assert_allclose(found["prediction"], model.predict(frame).prediction, 1e-4)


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


def test_the_page_exports_and_serves_a_model(bare):
    pytest.importorskip("uvicorn")
    frame = homes.table(100, 5)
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
