"""A run whose numbers stop being finite says when and where, and keeps what was good."""

from pathlib import Path

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from haiku_models.errors import RunError
from haiku_models.training.gradient import Loss
from support import Linear, Toy, run, run_table, saved, toy, toy_config

pytestmark = pytest.mark.slow

EVERY_FIVE = {"interval_type": "steps", "save_checkpoint_interval": 5}


def failure(cls, devices=1, **overrides):
    with pytest.raises(RunError) as caught:
        run(toy_config(**EVERY_FIVE | overrides), cls, devices)
    assert caught.value.exit_status == 1
    assert not Path("run/result.json").exists()
    return str(caught.value)


def assert_kept(step):
    found, tree = saved("run")
    assert found == step
    weights = [leaf for name, leaf in tree.items() if "/params/" in name]
    assert weights
    assert all(np.isfinite(leaf).all() for leaf in weights)


def first_seen_at(step, batch_size=8):
    """An example that step `step`, from 1, is the first to see: by watching the real batches."""
    batches = []

    class Watching(Linear):
        def training_data(self):
            return super().training_data() | {"number": np.arange(103)}

        def update(self, state, batch, ctx):
            jax.debug.callback(lambda numbers: batches.append(np.array(numbers)), batch["number"])
            return super().update(state, batch, ctx)

    toy(Watching, batch_size=batch_size).trainer.program.run(step - 1, step, 1)
    jax.effects_barrier()
    return int(batches[0][-1])


@pytest.mark.parametrize(("part", "devices"), [("inputs", 4), ("targets", 1)])
def test_an_infinity_in_batch_7_is_named_with_its_example(part, devices):
    example = first_seen_at(7)

    class Spoiled(Linear):
        def training_data(self):
            data = super().training_data()
            data[part][example] = np.inf
            return data

    message = failure(Spoiled, devices, batch_size=8)
    assert "at step 7 of seed 42" in message
    assert f"First bad input: batch['{part}']: training example {example} (from 0)" in message
    assert "The last good checkpoint is run/checkpoints/latest/5." in message
    assert_kept(5)


class Fuse(hk.Module):
    """Applies `function` to its count of steps left, which reaches 0 at step 13."""

    def __init__(self, function):
        super().__init__(name="fuse")
        self.function = function

    def __call__(self, x):
        left = hk.get_state("left", (), init=hk.initializers.Constant(12.0))
        hk.set_state("left", left - 1)
        return x + self.function(left + (x - jax.lax.stop_gradient(x))) / 100


@pytest.mark.parametrize(
    ("function", "devices", "words"),
    [
        (jnp.log, 2, "forward, its output has -inf"),
        (jnp.sqrt, 1, "backward, the gradient of its input has"),
    ],
)
def test_the_first_bad_module_is_named(function, devices, words):
    class Burning(Toy):
        def forward(self, inputs, is_training):
            return hk.Linear(1)(Fuse(function)(hk.Linear(2)(inputs)))[:, 0]

    message = failure(Burning, devices)
    assert "at step 13 of seed 42" in message
    assert f"First bad module: fuse: {words}" in message
    assert_kept(10)


def test_a_fault_in_the_loss_of_one_seed_is_replayed_from_the_start():
    key = jax.random.key_data(jax.random.fold_in(jax.random.fold_in(jax.random.key(43), 1), 16))

    class Unlucky(Toy):
        def update(self, state, batch, ctx):
            now = (jax.random.key_data(ctx.key) == key).all()
            return super().update(
                state, batch | {"targets": batch["targets"] + jnp.where(now, jnp.inf, 0)}, ctx
            )

    message = failure(Unlucky, seeds=2, save_checkpoint_interval=0)
    assert "at step 17 of seed 43" in message
    assert "the loss is inf, though every module's output is finite" in message
    assert "No checkpoint was saved yet." in message


def test_weights_that_no_metric_shows_to_be_bad_are_never_saved():
    class Unused(Linear):
        def forward(self, inputs, is_training):
            hk.get_parameter("spare", (), init=jnp.ones)
            return super().forward(inputs, is_training)

        def update(self, state, batch, ctx):
            new, metrics = super().update(state, batch, ctx)
            spare = new.shared.weights.params["~"]
            spare["spare"] = jnp.where(ctx.step == 6, jnp.nan, spare["spare"])
            return new, metrics

    message = failure(Unused)
    assert "at step 7 of seed 42: weights/params/~/spare is not finite" in message
    assert "update of spare is nan" in message
    assert_kept(5)


def test_state_that_no_metric_shows_to_be_bad_is_never_saved():
    class Unread(Linear):
        def forward(self, inputs, is_training):
            watcher = hk.to_module(
                lambda: hk.set_state("log", jnp.log(hk.get_state("log", (), init=jnp.ones) + 0.7))
            )
            watcher(name="watcher")()
            return super().forward(inputs, is_training)

    value, step = 1.0, 0
    while value + 0.7 > 0:
        value, step = np.log(value + 0.7), step + 1
    message = failure(Unread, save_checkpoint_interval=2)
    assert f"at step {step + 1} of seed 42: weights/state/watcher/log is not finite" in message
    assert "First bad module: watcher" in message
    assert saved("run")[0] == step - step % 2


def test_a_parameter_that_is_minus_infinity_from_the_start_is_no_fault():
    class Prior(Linear):
        def forward(self, inputs, is_training):
            prior = hk.get_parameter("p", (2,), init=hk.initializers.Constant([0.0, -np.inf]))
            return super().forward(inputs, is_training) * jax.nn.softmax(prior)[0]

    assert run(toy_config(**EVERY_FIVE), Prior)[1]["last_step"] == 30


def test_targets_that_are_masked_are_not_blamed():
    class Masked(Linear):
        def training_data(self):
            data = super().training_data()
            data["targets"][::2] = np.nan
            return data

        def loss(self, outputs, batch):
            known = jnp.isfinite(batch["targets"])
            return Loss((outputs - jnp.where(known, batch["targets"], 0)) ** 2, known * 1.0)

    message = failure(Masked, optimizer__learning_rate=1e6)
    assert "First bad input" not in message
    assert "Lower optimizer.learning_rate" in message


def test_a_gln_that_diverges_names_its_module(houses):
    wild = {"optimizer__clip_norm": None, "optimizer__learning_rate": 1e38, "training_steps": 50}
    with pytest.raises(RunError, match=r"First bad module: \S*gaussian_gln"):
        run_table(
            "table_gln", houses, "price", model__output_sizes=(3, 1), data__split_seed=1, **wild
        )
