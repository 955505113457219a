"""`haiku-models plan`, on this machine's devices."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

from haiku_models.cli.main import main
from haiku_models.planning import footprint, plan
from haiku_models.training.state import AXIS
from support import advance, toy, toy_config

WIDE = {"model.name": "mlp_regression", "model.hidden_sizes": "256,256"}


def test_it_writes_its_figures_and_no_run(capsys):
    flags = ["--config=table_mlp", "--config.model.name=mlp_regression_small", "--devices=4"]
    assert main(["plan", *flags, "--output=plan.json"]) == 0
    found = json.loads(Path("plan.json").read_text())
    assert (found["devices"], found["fits"], found["collectives_per_step"]) == (4, True, 1)
    assert found["bytes_per_device"] > found["state_bytes"] == found["donated_bytes"] > 0
    assert "100% donated" in capsys.readouterr().out
    assert not Path("runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize("parallelism", ["pmap", "sharded"])
def test_the_planned_state_is_what_a_device_really_holds(parallelism):
    state, _ = advance(toy(devices=4, parallelism=parallelism), 1).trainer.program.carry
    held = sum(leaf.addressable_data(0).nbytes for leaf in jax.tree.leaves(state))
    needs = footprint.of_run(toy_config(parallelism=parallelism), jax.devices())
    assert needs.state == needs.donated == held


@pytest.mark.slow
def test_each_remedy_fits_and_accumulation_keeps_the_batch():
    settings = WIDE | {"batch_size": 8192}
    machine = footprint.machine(2, None)._replace(limit=8 * 10**6, memory=8 * 10**6)
    made = plan.make("table_mlp", settings, machine)
    assert not made.fits
    assert [list(own) for own, _ in made.remedies] == [["accumulation_steps"], ["batch_size"]]
    assert "--config.accumulation_steps=" in str(made)
    assert plan.make("table_mlp", settings | made.remedies[0][0], machine).fits


@pytest.mark.slow
def test_a_state_too_large_for_one_device_is_to_be_sharded():
    settings = WIDE | {"batch_size": 4}
    roomy = footprint.machine(4, None)
    state = plan.make("table_mlp", settings, roomy).needs.state
    made = plan.make("table_mlp", settings, roomy._replace(limit=state, memory=state))
    assert made.remedies[0][0] == {"parallelism": "sharded"}


def test_collectives_count_as_often_as_they_run_and_a_callback_and_a_copy_show():
    def step(x, turns):
        x = jax.lax.fori_loop(0, 5, lambda _, x: jax.lax.pmean(x * x, AXIS), x)
        x = jax.lax.fori_loop(0, turns, lambda _, x: jax.lax.pmax(x * x, AXIS), x)
        jax.debug.callback(lambda _: None, x)
        return jax.lax.cond(turns > 1, lambda: jax.lax.all_gather(x, AXIS).sum(), lambda: x)

    state = jax.pmap(lambda x: x)(np.ones(4, np.float32))
    compiled = jax.pmap(step, AXIS, in_axes=(0, None)).lower(state, 3).compile()
    assert footprint.collectives(compiled.as_text()) == {"all-gather": 1, "all-reduce": 5 + 1}
    needs = footprint.measure(compiled, state)
    assert (needs.host_calls, needs.state, needs.donated) == (1, 4, 0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpu=h10", "Did you mean 'h100'?"),
        ("--gpu=h100 --platform=cpu", "give it or --gpu"),
        ("--devices=3", "Use 255 or 258"),
        ("--output=plan.txt", "ends in .json"),
        ("--config.matmul_precision=high", "Did you mean 'highest'?"),
        ("--config.batch_norm=per_device --config.parallelism=sharded", "expected global"),
    ],
)
def test_wrong_flags_are_refused(flags, message, capsys):
    assert main(["plan", "--config=table_mlp", *flags.split()]) == 2
    assert message in capsys.readouterr().err
