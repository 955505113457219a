import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from haiku_models import nets
from haiku_models.errors import UsageError
from haiku_models.training import blocks, seed_threads, shuffling
from haiku_models.training.program import Program, Sampler
from haiku_models.training.state import State
from support import Toy, advance, assert_close, assert_same_bits, shared_state, toy


class WithMemory(Toy):
    """Each row of the batch also sums the targets that it has seen."""

    def init(self, key):
        return super().init(key)._replace(rows={"seen": jnp.zeros(self.config.batch_size)})

    def update(self, state, batch, ctx):
        new, metrics = super().update(state, batch, ctx)
        return new._replace(rows={"seen": state.rows["seen"] + batch["targets"]}), metrics


@pytest.mark.slow
def test_one_and_four_devices_agree_with_dropout_on():
    one, four = (advance(toy(devices=n, ema_decay=0.9), 30) for n in (1, 4))
    assert_close(shared_state(one), shared_state(four))


@pytest.mark.slow
def test_haikus_own_dropout_would_break_that_agreement():
    class StockDropout(Toy):
        def forward(self, inputs, is_training):
            return nets.MLP([8], 1)(hk.dropout(hk.next_rng_key(), 0.25, inputs), False)[:, 0]

    one, four = (advance(toy(StockDropout, devices=n), 30) for n in (1, 4))
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_close(shared_state(one), shared_state(four))


@pytest.mark.slow
def test_how_steps_are_cut_into_dispatches_changes_no_bit():
    whole, cut = advance(toy(devices=4), 30), advance(toy(devices=4), 1, 2, 13, 30)
    assert_same_bits(whole.snapshot_state(), cut.snapshot_state())


@pytest.mark.slow
def test_old_buffers_are_deleted_even_after_a_snapshot_and_a_validation():
    experiment = toy(WithMemory, devices=4, ema_decay=0.9)
    for step in range(3):
        before = jax.tree.leaves(experiment.trainer.program.carry[0])
        snapshot = experiment.snapshot_state()
        copy = jax.tree.map(np.array, snapshot)
        experiment.trainer.validate(step, experiment.validate)
        experiment.step(global_step=np.array([step]))
        assert len(before) > 10
        assert all(leaf.is_deleted() for leaf in before)
        assert_same_bits(snapshot, copy)


def test_a_dispatch_moves_nothing_between_devices():
    experiment = advance(toy(devices=4), 1)
    with jax.transfer_guard_device_to_device("disallow_explicit"):
        experiment.trainer.program.run(1, 5, 1)
    assert np.isfinite(experiment.trainer.program.metrics()[0]["loss"]).all()


def test_new_hyperparameters_act_without_a_new_trace():
    traces = []

    class Counting(Toy):
        def update(self, *arguments):
            traces.append(1)
            return super().update(*arguments)

    experiment = advance(toy(Counting), 5)
    before = shared_state(experiment).weights
    experiment.trainer.program.set_hyperparameters(
        experiment.hyperparameters() | {"learning_rate": 0.0}
    )
    experiment.trainer.program.run(5, 9, 1)
    assert_same_bits(shared_state(experiment).weights, before)
    assert len(traces) == 1


@pytest.mark.slow
def test_row_state_is_stored_globally_and_moves_between_device_counts():
    snapshot = advance(toy(WithMemory, devices=4), 10).snapshot_state()
    assert snapshot["program"]["state"]["rows"]["seen"].shape == (1, 16)
    moved = toy(WithMemory, devices=2)
    moved.restore_from_snapshot(snapshot)
    assert_same_bits(moved.snapshot_state(), snapshot)
    moved.trainer.program.run(10, 20, 1)
    assert_close(moved.snapshot_state(), advance(toy(WithMemory), 20).snapshot_state())


@pytest.mark.slow
def test_each_of_several_seeds_equals_its_own_run():
    together = advance(toy(devices=2, seeds=3, random_seed=5), 20)
    alone = advance(toy(random_seed=7), 20)
    assert_close(shared_state(together, 2), shared_state(alone))
    with pytest.raises(AssertionError):
        assert_close(shared_state(together, 1), shared_state(alone))


@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_seeds_in_threads_have_the_bits_of_their_own_runs(precision, monkeypatch):
    monkeypatch.setattr(seed_threads, "_LEAST_BYTES_OF_A_SEED", 0)
    together = advance(toy(WithMemory, seeds=3, random_seed=0, precision=precision), 2, 9)
    assert together.trainer.program.uses_threads
    for index in range(3):
        alone = advance(toy(WithMemory, random_seed=index, precision=precision), 9)
        of_seed = jax.tree.map(lambda x, i=index: x[i : i + 1], together.trainer.program.snapshot())
        assert_same_bits(of_seed, alone.trainer.program.snapshot())


def test_logged_metrics_are_means_over_the_interval():
    single, losses = toy(), []
    for step in range(10):
        losses.append(single.step(global_step=np.array([step]))["train/loss"])
    fused = toy().trainer.program
    fused.run(0, 7, 5)
    fused.run(7, 10, 5)
    np.testing.assert_allclose(fused.metrics()[0]["loss"], np.mean(losses[5:]), rtol=1e-6)


@pytest.mark.parametrize("devices", [1, 4])
def test_evaluation_counts_every_example_once(devices):
    experiment = toy(devices=devices, eval_batch_size=32)
    weights = shared_state(experiment).weights
    first, last = weights.params["mlp/hidden_0"], weights.params["mlp/output"]
    data = experiment.data
    outputs = (np.maximum(data["inputs"] @ first["w"] + first["b"], 0) @ last["w"] + last["b"])[
        :, 0
    ]
    metrics = experiment.evaluate(global_step=np.zeros(devices, int))
    assert metrics["validation/count"] == 103
    expected = np.mean((outputs - data["targets"]) ** 2)
    assert metrics["validation/loss"] == pytest.approx(expected, rel=1e-6)


def stream(seed, count, length):
    keys = shuffling.round_keys(jax.random.key(seed))
    return np.array(shuffling.example_indices(keys, jnp.arange(length, dtype=jnp.uint32), count))


@pytest.mark.slow
@settings(max_examples=6)
@given(st.integers(1, 3000), st.integers(0, 2**31 - 1))
def test_each_epoch_holds_each_example_once(count, seed):
    for epoch in stream(seed, count, 3 * count).reshape(3, count):
        assert sorted(epoch) == list(range(count))


def test_epochs_and_seeds_differ_and_no_example_favours_a_place():
    epochs = stream(0, 100, 100 * 5000).reshape(5000, 100)
    assert len({tuple(epoch) for epoch in epochs}) == 5000
    assert not np.array_equal(stream(1, 100, 100), epochs[0])
    np.testing.assert_array_equal(stream(0, 100, 100), epochs[0])
    counts = np.stack([np.bincount(place, minlength=100) for place in epochs.T])
    chi_square = np.sum((counts - 50) ** 2 / 50)
    assert abs(chi_square - 9900) < 4 * np.sqrt(2 * 9900)


def test_a_batch_that_the_devices_do_not_divide_gets_the_nearest_sizes():
    with pytest.raises(UsageError, match=r"30 cannot be divided over 4 devices\. Use 28 or 32"):
        toy(devices=4, batch_size=30)
    with pytest.raises(UsageError, match=r"times 3 accumulation_steps\. Use 12 or 18"):
        toy(devices=2, accumulation_steps=3)
    assert str(toy(devices=None, batch_size=30).devices) == "3 CPU devices of 4"


def test_row_state_of_the_wrong_size_is_named():
    class Wrong(Toy):
        def init(self, key):
            return State(super().init(key).shared, {"memory": jnp.zeros(5)})

    with pytest.raises(ValueError, match=r"rows\['memory'\]: expected a first axis of batch_size"):
        advance(toy(Wrong), 1)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"seeds": 2}, {"parallelism": "sharded"}])
def test_steps_in_blocks_are_the_same_steps(settings):
    experiment = toy(devices=2, training_steps=100, **settings)
    given = experiment.data, experiment.seeds, 16, experiment.devices
    blocked = Program(experiment.init, experiment.update, *given, in_blocks=True)
    blocked.initialize()
    blocked.set_hyperparameters(experiment.hyperparameters())
    for start, stop in [(0, 3), (3, 50)]:  # None, and then two blocks and seven steps
        blocked.run(start, stop, 1)
    assert_close(blocked.snapshot(), advance(experiment, 50).trainer.program.snapshot())


def test_a_block_passes_a_samplers_arrays_on_without_copying_them():
    def draw(arrays, keys, step, rows):
        return {"table": arrays, "rows": (rows + 3 * step) % len(arrays)}

    def update(state, batch, ctx):
        return State(state.shared + batch["table"][batch["rows"]].sum(), None), {}

    table = np.arange(100_000, dtype=np.int32)  # too large for a batch of a block
    given = Sampler(len(table), table, draw), [0], 2, toy().devices
    program = Program(lambda key: State(jnp.int32(0), None), update, *given, in_blocks=True)
    program.initialize()
    program.run(0, 47, 1)
    assert program.state().shared == sum(6 * step + 1 for step in range(47))
    steps, arguments = program.blank_call()
    text = steps.lower(*arguments).as_text(debug_info=True)
    assert blocks.SCOPE in text
    assert f"{blocks.STEPS}x100000" not in text
