import collections

import haiku as hk
import jax
import pytest

import kinds
from haiku_models.config.flags import split_overrides
from haiku_models.config.resolve import resolve
from haiku_models.launch import job
from support import Toy, assert_close, run, saved_experiment, toy, toy_config


class Wide(Toy):
    """No axis of its large matrix can be divided by four."""

    def forward(self, inputs, is_training):
        return hk.nets.MLP([301, 203, 1])(inputs)[:, 0]


def bytes_on_each_device(experiment):
    experiment.trainer.run_steps(0, 2)
    held = collections.Counter()
    for leaf in jax.tree.leaves(experiment.trainer.program.carry):
        for shard in leaf.addressable_shards:
            held[shard.device] += shard.data.nbytes
    return list(held.values())


@pytest.mark.slow
def test_each_device_holds_a_quarter_and_the_old_state_is_donated():
    whole = bytes_on_each_device(toy(Wide, 4, optimizer__name="adamw"))
    sharded = toy(Wide, 4, optimizer__name="adamw", parallelism="sharded")
    old = jax.tree.leaves(sharded.trainer.program.carry[0])
    shares = [own / whole[0] for own in bytes_on_each_device(sharded)]
    assert shares == pytest.approx([0.255] * 4, abs=0.005)
    assert all(leaf.is_deleted() for leaf in old)


@pytest.mark.slow
def test_the_modes_agree_and_a_run_crosses_between_them_and_between_device_counts():
    def train(steps, devices, **keys):
        shared = {"optimizer__decay_steps": 30, "optimizer__learning_rate": 0.005, "seeds": 2}
        config = toy_config(training_steps=steps, accumulation_steps=2, **shared, **keys)
        return run(config, Wide, devices)[1]["metrics"]

    def state(folder):
        return {k: v for k, v in saved_experiment(folder).items() if "/shared/" in k}

    expected = train(30, 1, checkpoint_dir="whole")
    train(10, 4, parallelism="sharded")
    train(20, 2)
    assert train(30, 2, parallelism="sharded") == pytest.approx(expected, rel=1e-4)
    assert_close(state("run"), state("whole"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["graphs", "memory", "replay"])
def test_each_kind_of_experiment_takes_the_same_steps_in_both_modes(kind):
    kinds.write_data()
    overrides, (_, recipe) = split_overrides(kinds.command(kind, "optimizer.name=sgd"))
    states = []
    for mode, devices in (("pmap", 1), ("sharded", 4)):
        config = resolve(recipe.partition("=")[2], overrides | {"parallelism": mode})
        experiment = job.prepare(config, device_count=devices).experiment
        experiment.trainer.run_steps(0, 5)
        states.append(experiment.trainer.program.state())
        experiment.close()
    assert_close(*states)
