"""What a researcher brings: optimisers, callbacks, data in memory, and a model of their own."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from tensorboardX.proto import event_pb2

import haiku_models as hm
from haiku_models.cli.main import main
from haiku_models.config import optax_names
from haiku_models.errors import UsageError
from haiku_models.training import optimizers, schedule
from haiku_models.training.stored_run import StoredRun
from support import (
    Linear,
    advance,
    assert_close,
    assert_same_bits,
    metric_rows,
    saved_experiment,
    shared_state,
    toy,
    toy_config,
)

TABLE = {"data.target": "price", "model.name": "mlp_regression_small", "training_steps": 20}


def by_hand(experiment, optimizer, steps):
    """Plain optax on all of the data, from the experiment's first parameters."""
    params = shared_state(experiment).weights.params
    data = experiment.data

    def loss(params):
        outputs = data["inputs"] @ params["line"]["w"][:, 0] + params["line"]["b"]
        return jnp.mean((outputs - data["targets"]) ** 2)

    opt_state = optimizer.init(params)
    for _ in range(steps):
        value, grads = jax.value_and_grad(loss)(params)
        extra = {"value": value, "grad": grads, "value_fn": loss}
        updates, opt_state = optax.with_extra_args_support(optimizer).update(
            grads, opt_state, params, **extra
        )
        params = optax.apply_updates(params, updates)
    return params


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "optimizer"),
    [
        ({"name": "adam", "eps": "0.1"}, optax.adam(0.02, eps=0.1)),
        ({"name": "yogi", "b1": "0.5"}, optax.yogi(0.02, b1=0.5)),
        ({"name": "lbfgs"}, optax.lbfgs(0.02)),
        (
            {"name": "adamax", "schedule": "exponential_decay", "decay_rate": "0.1"},
            optax.adamax(optax.exponential_decay(0.02, 4, 0.1)),
        ),
    ],
)
def test_an_optax_name_with_its_arguments_does_what_optax_does(flags, optimizer):
    settings = {f"optimizer__{k}": v for k, v in ({"schedule": "constant"} | flags).items()}
    experiment = toy(Linear, batch_size=103, training_steps=4, **settings)
    expected = by_hand(experiment, optimizer, 4)
    assert_close(shared_state(advance(experiment, 4)).weights.params, expected)


@pytest.mark.filterwarnings("ignore:.*is deprecated:DeprecationWarning")
@pytest.mark.parametrize("name", optax_names.optimizers())
def test_every_optax_optimiser_can_be_traced(name):
    section = toy_config(optimizer__name=name).experiment_kwargs.config.optimizer
    hyper = optimizers.hyperparameters(section) | schedule.hyperparameters(section, 10)

    def step(params):
        optimizer = optimizers.from_config(section, jnp.float32(0.1), hyper)
        loss = jax.value_and_grad(lambda p: optax.tree.norm(p, squared=True))
        return optimizers.step(optimizer, params, optimizer.init(params), loss(params), loss)[0]

    params = {"line": {"w": jnp.ones((3, 2)), "b": jnp.ones(2)}}
    with jax.numpy_rank_promotion("allow"):
        assert jax.eval_shape(step, params) == jax.eval_shape(lambda p: p, params)


def test_an_own_transformation_is_used_on_any_device_count():
    class Signs(Linear):
        def make_optax_optimizer(self, learning_rate, hyper):
            return optax.chain(optax.scale_by_sign(), optax.scale(-learning_rate))

    experiment = toy(Signs, devices=4, optimizer__schedule="constant")
    before = shared_state(experiment).weights.params["line"]["w"]
    after = shared_state(advance(experiment, 1)).weights.params["line"]["w"]
    np.testing.assert_allclose(np.abs(after - before), 0.02, rtol=1e-4)


@pytest.mark.slow
def test_callbacks_get_every_row_and_one_can_stop_a_run_that_then_goes_on_exactly():
    config = toy_config(log_train_data_interval=5)
    heard = []

    def listen(step, metrics):
        heard.append({"step": step, **metrics})
        return object()  # as a tracker's own call may

    result = hm.train(config, callbacks=[listen, lambda step, _: step == 10], devices=1)
    assert (result["last_step"], result["stopped_early"]) == (10, True)
    assert heard == metric_rows("run")
    assert "test/loss" in heard[-1]
    assert not hm.train(config, devices=1)["stopped_early"]
    hm.train(config, {"checkpoint_dir": "whole"}, devices=1)
    assert_same_bits(saved_experiment("run"), saved_experiment("whole"))
    assert metric_rows("run") == metric_rows("whole")


def test_a_callbacks_error_is_not_swallowed():
    with pytest.raises(ZeroDivisionError):
        hm.train(toy_config(), callbacks=[lambda step, metrics: 1 / 0], devices=1)
    with pytest.raises(UsageError, match="callbacks: expected a list"):
        hm.train(toy_config(), callbacks=print)


def summaries(folder):
    (file,) = Path(folder, "tensorboard").glob("events.*")
    content = file.read_bytes()
    while content:  # A record is its length, a checksum, the event and a checksum.
        size = int.from_bytes(content[:8], "little")
        event = event_pb2.Event.FromString(content[12 : 12 + size])
        yield from ((event.step, value) for value in event.summary.value)
        content = content[16 + size :]


@pytest.mark.slow
def test_histograms_and_images_reach_tensorboard():
    class Shows(Linear):
        def write_summaries(self, writer, step, weights):
            super().write_summaries(writer, step, weights)
            writer.write_images(step, {"picture": np.zeros((5, 7))})

    config = toy_config(log_histograms=True, best_model_eval_metric="")
    result = hm.train(config, experiment=Shows, devices=1)
    last = {value.tag: value for step, value in summaries(result.folder) if step == 30}
    weights = StoredRun("run").best_checkpoints()[0].weights
    histogram = last["train/params/line/w"].histo
    assert (histogram.num, histogram.sum) == (3, pytest.approx(weights.params["line"]["w"].sum()))
    assert (last["train/picture"].image.height, last["train/picture"].image.width) == (5, 7)


@pytest.mark.slow
def test_data_in_memory_trains_as_its_file_does_and_resumes_by_its_content(houses, caplog):
    result = hm.train("table_mlp", TABLE, data=houses, devices=1)
    houses.to_csv("t.csv", index=False)
    assert hm.train("table_mlp", TABLE | {"data.path": "t.csv"}, devices=1) == result
    columns = {name: column.to_numpy() for name, column in houses.items()}
    longer = hm.train("table_mlp", TABLE | {"training_steps": 25}, data=columns, devices=1)
    assert longer.folder == result.folder
    assert f"Resuming {result.folder} at step 20" in caplog.text
    houses.loc[3, "size"] += 1
    assert hm.train("table_mlp", TABLE, data=houses, devices=1).folder != result.folder


@pytest.mark.slow
def test_numbered_categories_stay_categories(houses):
    frame = houses.assign(
        price=pd.Categorical(np.arange(300) % 25), age=pd.Categorical(np.arange(300) % 3)
    )
    settings = TABLE | {"model.name": "logistic_regression"}
    model = hm.load(hm.train("table_mlp", settings, data=frame, devices=1))
    assert {f.name: f.kind for f in model.experiment.task.encoder.table_encoder.features}[
        "age"
    ] == "category"
    assert set(model.predict(frame)["prediction"]) <= set(range(25))
    with pytest.raises(UsageError, match="was trained on data in memory"):
        model.evaluate()


@pytest.mark.slow
def test_a_dict_may_hold_a_matrix():
    inputs = np.random.default_rng(0).normal(size=(80, 3))
    data = {"x": inputs, "price": inputs.sum(axis=1)}
    result = hm.train("table_mlp", TABLE, data=data, devices=1)
    assert result["baselines"]["linear"]["test/rmse"] < 0.2
    assert len(hm.load(result).predict(inputs)) == 80


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.zeros((9, 2)), "expected a DataFrame or a dict of arrays, got ndarray"),
        ({"x": [1, 2], "price": [1]}, "arrays of one length"),
        ({"x": [[1], [2, 3]], "price": [1, 2]}, "data['x']: expected rows that all have one shape"),
        (pd.DataFrame({"price": []}), "one row or more"),
        (pd.DataFrame({"x": range(30)}), "data.target: in-memory data has no column 'price'"),
    ],
)
def test_wrong_data_is_refused(data, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        hm.train("table_mlp", TABLE, data=data)
    assert not Path("runs").exists()


def test_an_own_experiment_predicts_and_is_evaluated_with_no_more_code():
    model = hm.load(hm.train(toy_config(experiment="support:Linear"), devices=1))
    inputs = np.random.default_rng(1).normal(size=(5, 3))
    line = model.params["line"]
    expected = inputs @ line["w"][:, 0] + line["b"]
    assert_close(model.predict(inputs), expected)
    pd.DataFrame(inputs, columns=list("abc")).to_csv("new.csv", index=False)
    assert main(["predict", "run", "new.csv", "--output=out.csv"]) == 0
    assert_close(pd.read_csv("out.csv")["prediction"].to_numpy(), expected)
    scores = model.evaluate({"inputs": inputs, "targets": np.zeros(5)})
    assert scores["test/loss"] == pytest.approx(np.mean(expected**2), rel=1e-5)
    with pytest.raises(UsageError, match="loss"):
        model.evaluate({"inputs": inputs, "targets": np.zeros((5, 1))})
    with pytest.raises(UsageError, match=r"Linear cannot take float64\[5, 2\]"):
        model.predict(inputs[:, :2])
