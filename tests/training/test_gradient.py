import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from haiku_models.training import optimizers, schedule
from haiku_models.training.gradient import Loss
from haiku_models.training.state import AXIS, Context
from support import Linear, Toy, advance, assert_close, assert_same_bits, shared_state, toy

PLAIN_SGD = {"optimizer__schedule": "constant", "optimizer__momentum": 0.0}


class OneBatch(Linear):
    """Sixteen examples, so that each batch is all of them; some are masked out."""

    def training_data(self):
        data = {name: array[:16] for name, array in super().training_data().items()}
        return data | {"weights": np.array([0.0] * 9 + [1, 1, 1, 2, 2, 3, 0.5])}

    def loss(self, outputs, batch):
        return Loss(super().loss(outputs, batch), batch["weights"])


@pytest.mark.slow
@pytest.mark.parametrize(("devices", "accumulation"), [(1, 1), (4, 1), (2, 4)])
def test_a_step_descends_the_weighted_mean_of_the_global_batch(devices, accumulation):
    experiment = toy(
        OneBatch, devices, accumulation_steps=accumulation, optimizer__weight_decay=0.5, **PLAIN_SGD
    )
    old, data = shared_state(experiment).weights.params["line"], experiment.data
    share = data["weights"] / data["weights"].sum()
    error = data["inputs"] @ old["w"][:, 0] + old["b"] - data["targets"]
    metrics = experiment.step(global_step=np.zeros(devices, int))
    new = shared_state(experiment).weights.params["line"]
    gradient = 2 * (share * error) @ data["inputs"] + 0.5 * old["w"][:, 0]
    assert_close(new["w"][:, 0], old["w"][:, 0] - 0.02 * gradient)
    assert_close(new["b"], old["b"] - 0.02 * 2 * share @ error)
    assert_close(metrics["train/loss"], share @ error**2)


@pytest.mark.slow
def test_accumulation_equals_the_big_batch_with_dropout_on():
    whole, parts = advance(toy(), 30), advance(toy(devices=2, accumulation_steps=4), 30)
    assert_close(shared_state(whole), shared_state(parts))


@pytest.mark.slow
def test_synchronised_batch_norm_gives_the_same_state_and_gradients_on_four_devices():
    class Normalised(Toy):
        def forward(self, inputs, is_training):
            axis = None if hk.running_init() else AXIS
            norm = hk.BatchNorm(True, True, 0.9, cross_replica_axis=axis)
            return super().forward(norm(hk.Linear(4)(inputs), is_training), is_training)

    one, four = (shared_state(advance(toy(Normalised, n), 10)) for n in (1, 4))
    assert one.weights.state["batch_norm/~/mean_ema"]["counter"] >= 10
    assert_close(one, four)


def test_ema_averages_parameters_and_state_and_is_what_is_evaluated():
    class Stateful(Linear):
        def forward(self, inputs, is_training):
            hk.set_state("total", hk.get_state("total", (), init=jnp.zeros) + 1)
            return super().forward(inputs, is_training)

    experiment = toy(Stateful, ema_decay=0.3)
    average = shared_state(experiment).weights
    for step in range(8):
        experiment.trainer.program.run(step, step + 1, 1)
        decay, now = min(0.3, (1 + step) / (10 + step)), shared_state(experiment)
        average = jax.tree.map(lambda a, w, d=decay: d * a + (1 - d) * w, average, now.weights)
    assert_close(now.ema, average)
    assert now.ema.state["~"]["total"] < now.weights.state["~"]["total"]
    assert_same_bits(experiment.trainer.validate(8, experiment.validate)[0].weights, now.ema)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_half_precision_computes_in_half_and_keeps_float32_weights(name):
    seen = set()

    class Watching(Toy):
        def forward(self, inputs, is_training):
            outputs = super().forward(inputs, is_training)
            if not hk.running_init():
                seen.add(outputs.dtype.name)
            return outputs

    half, full = advance(toy(Watching, precision=name, training_steps=200), 200), toy()
    assert seen == {name}
    assert {x.dtype.name for x in jax.tree.leaves(shared_state(half).weights)} == {"float32"}
    assert (
        half.trainer.validate(0, half.validate)[0].metrics["loss"]
        < 0.7 * full.trainer.validate(0, full.validate)[0].metrics["loss"]
    )


def test_float16_skips_a_step_that_overflows_and_halves_the_scale():
    class Steep(Linear):
        def loss(self, outputs, batch):
            return 100 * super().loss(outputs, batch)

    experiment = toy(Steep, precision="float16", optimizer__learning_rate=1e-4)
    first = shared_state(experiment)
    metrics = experiment.step(global_step=np.array([0]))
    assert metrics["train/loss_scale"] == 2**14
    assert_same_bits(shared_state(experiment)[:2], first[:2])
    experiment.trainer.program.run(1, 30, 1)
    assert experiment.trainer.program.metrics()[0]["grad_norm"] > 0


def test_loss_scaling_saves_gradients_that_float16_would_round_to_zero():
    class Faint(Linear):
        def loss(self, outputs, batch):
            return 1e-8 * super().loss(outputs, batch)

    half, full = (
        toy(Faint, precision=name).step(global_step=np.array([0]))["train/grad_norm"]
        for name in ("float16", "float32")
    )
    assert np.float16(full / 16) == 0
    assert half == pytest.approx(full, rel=0.01)  # float16 has three digits


@pytest.mark.slow
def test_float64_is_real_and_does_not_leak_into_the_next_run():
    before = shared_state(advance(toy(), 5))
    one, four = (shared_state(advance(toy(devices=n, precision="float64"), 5)) for n in (1, 4))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(one)} == {"float64"}
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-14, rtol=0), one, four)
    assert jnp.zeros(1).dtype == np.float32
    assert_same_bits(shared_state(advance(toy(), 5)), before)


def test_a_loss_that_was_already_averaged_is_refused():
    class Averaged(Toy):
        def loss(self, outputs, batch):
            return super().loss(outputs, batch).mean()

    with pytest.raises(ValueError, match="Do not take the mean"):
        advance(toy(Averaged), 1)


def test_schedule_equals_optaxs():
    settings = toy(optimizer__warmup_steps=9, optimizer__learning_rate=0.5).config.optimizer
    hyper = {k: jnp.float32(v) for k, v in schedule.hyperparameters(settings, 100).items()}
    steps = jnp.arange(120)
    expected = optax.warmup_cosine_decay_schedule(0.05, 0.5, 9, 100, end_value=0.005)(steps)
    assert_close(schedule.learning_rate(Context(steps, None, None, hyper)), expected)


@pytest.mark.parametrize(
    ("name", "peer"),
    [
        ("adamw", optax.adamw(0.1, 0.8, 0.9, weight_decay=0.3, mask=optimizers.decay_mask)),
        ("lamb", optax.lamb(0.1, 0.8, 0.9, 1e-8, weight_decay=0.3, mask=optimizers.decay_mask)),
        ("lion", optax.lion(0.1, 0.8, 0.9, weight_decay=0.3, mask=optimizers.decay_mask)),
        ("sgd", optax.sgd(0.1, 0.8)),
        ("nesterov", optax.sgd(0.1, 0.8, nesterov=True)),
        ("adam", optax.adam(0.1, 0.8, 0.9)),
        ("adabelief", optax.adabelief(0.1, 0.8, 0.9)),
        ("adagrad", optax.adagrad(0.1)),
        ("rmsprop", optax.rmsprop(0.1, 0.9)),
    ],
)
def test_optimisers_equal_optaxs_after_clipping(name, peer):
    decay = 0.3 if name in ("adamw", "lamb", "lion") else 0.0
    hyper = {"momentum": 0.8, "beta2": 0.9, "weight_decay": decay, "clip_norm": 0.5}

    def descend(optimizer):
        params = {"m": {"w": jnp.arange(6.0).reshape(2, 3), "b": jnp.ones(3)}}
        state = optimizer.init(params)
        for _ in range(3):
            changes, state = optimizer.update(jax.tree.map(jnp.cos, params), state, params)
            params = optax.apply_updates(params, changes)
        return params

    expected = descend(optax.chain(optax.clip_by_global_norm(0.5), peer))
    assert_close(descend(optimizers.build(name, hyper, 0.1)), expected)


def test_weight_decay_spares_biases_and_norms_of_any_rank():
    matrix, wide = np.ones((2, 2)), np.ones((1, 1, 1, 2))
    params = {"linear": {"w": matrix, "b": matrix}, "norm": {"scale": wide, "offset": wide}}
    assert optimizers.decay_mask(params) == {
        "linear": {"w": True, "b": False},
        "norm": {"scale": False, "offset": False},
    }
