"""On a GPU, these recipes take their steps in blocks. Here a CPU runs that loop."""

import contextlib

import numpy as np
import pandas as pd
import pytest

import stored_runs
from haiku_models.config.resolve import resolve
from haiku_models.launch import job
from haiku_models.training import blocks
from haiku_models.training.program import Program
from support import assert_close

SERIES = {"data.path": "series.csv", "data.target": "y", "data.horizon": 2, "batch_size": 4}
SERIES |= {"model.width": 4, "model.num_blocks": 0, "model.num_members": 1}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["series_mlp", "molecule_gcn", "text_transformer_xl", "rl_ppo"])
def test_a_recipes_blocks_are_its_usual_steps(name, monkeypatch):
    monkeypatch.setattr(blocks, "STEPS", 2)
    monkeypatch.setattr(blocks, "STEPS_WITHOUT_DATA", 2)
    stored_runs.copy_inputs()
    days = pd.date_range("2024-01-01", periods=60)
    pd.DataFrame({"day": days, "y": np.sin(np.arange(60))}).to_csv("series.csv", index=False)
    config = resolve(name, SERIES) if name == "series_mlp" else resolve(*stored_runs.command(name))
    with contextlib.closing(job.prepare(config, device_count=1)) as prepared:
        experiment = prepared.experiment
        given = experiment.batches.on_devices, experiment.seeds, experiment.config.batch_size
        blocked = Program(
            experiment.init, experiment.update, *given, experiment.devices, in_blocks=True
        )
        usual = experiment.trainer.program
        blocked.restore(usual.snapshot())
        blocked.set_hyperparameters(experiment.hyperparameters())
        drawn_together = blocks._drawn_together
        calls = []
        monkeypatch.setattr(
            blocks, "_drawn_together", lambda *args: calls.append(1) or drawn_together(*args)
        )
        for program in (usual, blocked):
            program.run(0, 3, 3)  # a block, and one more step
        assert len(calls) == 1
        assert_close(blocked.metrics(), usual.metrics())
