"""Whole runs through jaxline's loops, in this process."""

import json
import logging
import shutil
import threading
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from jaxline import experiment as jaxline_experiment
from jaxline import train as jaxline_train
from jaxline import utils as jaxline_utils
from tensorboardX.proto import event_pb2

from haiku_models.compat import patches
from haiku_models.data.images import tfrecord
from haiku_models.errors import UsageError
from haiku_models.runs import lock
from haiku_models.runs.folder import RunFolder
from haiku_models.runs.metrics import MetricsLog
from haiku_models.training.program import MAX_METRICS
from haiku_models.training.trainer import Trainer
from support import (
    Toy,
    advance,
    assert_close,
    assert_same_bits,
    copy_cut_short,
    metric_rows,
    run,
    saved,
    saved_experiment,
    toy,
    toy_config,
)

EVERY_TEN = {"interval_type": "steps", "save_checkpoint_interval": 10, "log_train_data_interval": 5}


def weights_of(folder):
    return {k: v for k, v in saved_experiment(folder).items() if "/shared/" in k}


def scripted(losses):
    """An experiment whose validations give `losses` in turn."""
    remaining = iter(losses)

    class Scripted(Toy):
        def validate(self, weights):
            loss = next(remaining)
            return {"loss": loss, "accuracy": loss}

        def test(self, best):
            return {"step": best.step}

    return Scripted


@pytest.mark.slow
def test_13_and_17_steps_equal_30_bit_for_bit():
    settings = {"optimizer__decay_steps": 30, "optimizer__name": "adamw", "ema_decay": 0.9}
    settings["log_train_data_interval"] = 5
    _, unbroken = run(toy_config(checkpoint_dir="whole", **settings), devices=4)
    run(toy_config(training_steps=13, **settings), devices=4)
    _, resumed = run(toy_config(**settings), devices=4)
    assert resumed == unbroken
    assert_same_bits(saved_experiment("run"), saved_experiment("whole"))
    assert_same_bits(saved("run", "best"), saved("whole", "best"))
    assert [row for row in metric_rows("run") if row["step"] != 13] == metric_rows("whole")


@pytest.mark.slow
def test_a_checkpoint_from_four_devices_continues_on_two():
    run(toy_config(training_steps=10, optimizer__decay_steps=30), devices=4)
    run(toy_config(optimizer__decay_steps=30), devices=2)
    run(toy_config(checkpoint_dir="whole"), devices=1)
    assert saved("run")[0] == 30
    assert_close(weights_of("run"), weights_of("whole"))


def test_a_run_traces_and_compiles_its_update_once(caplog):
    traces = []

    class Counting(Toy):
        def update(self, *arguments):
            traces.append(1)
            return super().update(*arguments)

    with jax.log_compiles(True), caplog.at_level(logging.WARNING, "jax"):
        run(toy_config(training_steps=47, validation_interval=7, **EVERY_TEN), Counting, devices=4)
    assert len(traces) == 1
    metric_sums = f"float32[4,1,{MAX_METRICS}]"  # Only the update takes it.
    assert sum(m.startswith("Compiling") and metric_sums in m for m in caplog.messages) == 1


@pytest.mark.slow
def test_jaxlines_own_loop_and_checkpointer_drive_an_experiment_to_the_same_bits():
    class Stepwise(Toy):
        train_loop = jaxline_experiment.AbstractExperiment.train_loop

    patches.apply()
    config = toy_config()
    checkpointer = jaxline_utils.InMemoryCheckpointer(config, "train")
    jaxline_train.train(Stepwise, config, checkpointer, writer=None)
    stepped = jaxline_utils.GLOBAL_CHECKPOINT_DICT.pop("latest").active.state.experiment_module
    fused = advance(toy(devices=4), 30)
    assert_same_bits(stepped.snapshot_state()["program"], fused.snapshot_state()["program"])
    assert not hasattr(jax, "tree_map")


@pytest.mark.slow
def test_a_longer_run_keeps_the_schedules_horizon_and_says_so(caplog):
    run(toy_config(training_steps=20, **EVERY_TEN))
    _, result = run(toy_config(training_steps=40, **EVERY_TEN))
    assert "keeps its horizon, step 20" in caplog.text
    assert result["last_step"] == 40
    rates = {r["step"]: r["train/learning_rate"] for r in metric_rows("run") if "train/loss" in r}
    assert rates[30] == rates[40] == pytest.approx(0.02 * 0.01)
    assert sum("test/loss" in row for row in metric_rows("run")) == 1


def test_repeating_a_finished_run_changes_nothing(caplog):
    _, first = run(toy_config(training_steps=25))
    rows = metric_rows("run")
    _, again = run(toy_config(training_steps=25, validation_interval=5))
    assert "already trained for 25 steps" in caplog.text
    assert (again, metric_rows("run")) == (first, rows)
    assert json.loads(Path("run/result.json").read_text()) == first
    assert saved("run", "best")[0] == first["step"] == 25


def test_epochs_set_the_length():
    _, result = run(toy_config(epochs=2, training_steps=None))
    assert result["last_step"] == 13  # 206 examples in batches of 16


def test_early_stopping_keeps_the_best_step(caplog):
    config = toy_config(training_steps=200, validation_interval=10, early_stopping_patience=2)
    cls = scripted([5, 3, 4, 2, np.nan, 2])
    _, result = run(config, cls)
    assert (result["step"], result["last_step"], result["stopped_early"]) == (40, 60, True)
    assert result["metrics"]["test/step"] == 40
    assert saved("run", "best")[0] == 40
    assert run(config, cls)[1] == result
    assert "stopped early at step 60" in caplog.text


@pytest.mark.slow
def test_a_seed_that_has_stopped_keeps_its_best_while_the_others_go_on():
    config = toy_config(training_steps=40, seeds=2, early_stopping_patience=1)
    _, result = run(config, scripted([5, 5, 6, 4, 1, 3, 1, 2]))
    assert [(seed["seed"], seed["step"]) for seed in result["seeds"]] == [(42, 10), (43, 40)]
    assert result["metrics"]["validation/loss"] == 3.5


@pytest.mark.slow
@pytest.mark.parametrize(("metric", "step"), [("validation/loss", 20), ("accuracy", 10), ("", 30)])
def test_the_metrics_name_gives_its_direction(metric, step):
    assert run(toy_config(best_model_eval_metric=metric), scripted([3, 1, 2]))[1]["step"] == step


def test_a_metric_that_is_never_finite_keeps_the_newest_weights(caplog):
    assert run(toy_config(), scripted([np.nan] * 3))[1]["step"] == 30
    assert "validation/loss is not finite" in caplog.text


def test_an_unknown_best_metric_gets_a_suggestion():
    with pytest.raises(UsageError, match="Did you mean 'loss'"):
        run(toy_config(best_model_eval_metric="los"))


@pytest.mark.slow
def test_a_damaged_newest_checkpoint_is_named_and_the_run_still_ends_the_same(caplog):
    run(toy_config(**EVERY_TEN))
    shutil.copytree("run", "whole")
    Path("run/checkpoints/latest/30/values.json").write_text("[]")
    run(toy_config(**EVERY_TEN))
    assert "latest/30 is damaged" in caplog.text
    assert "Resuming run at step 20" in caplog.text
    assert_same_bits(saved_experiment("run"), saved_experiment("whole"))
    assert metric_rows("run") == metric_rows("whole")


def test_intervals_in_steps_are_exact_and_reach_tensorboard():
    run(toy_config(periodic_action_growth_ratios=(1, 3), max_checkpoints_to_keep=3, **EVERY_TEN))
    logged = {row["step"]: row["train/loss"] for row in metric_rows("run") if "train/loss" in row}
    assert list(logged) == [1, 3, 5, 10, 15, 20, 25, 30]
    assert sorted(p.name for p in Path("run/checkpoints/latest").iterdir()) == ["10", "20", "30"]

    (file,) = Path("run/tensorboard").iterdir()
    records = tfrecord.Records(file, 1 + len(metric_rows("run")))  # It verifies the checksums.
    version, *rows = (event_pb2.Event.FromString(record) for record in records)
    assert version.file_version == "brain.Event:2"
    values = [(event.step, value) for event in rows for value in event.summary.value]
    events = {step: value.simple_value for step, value in values if value.tag == "train/loss"}
    assert events == pytest.approx(logged)


@pytest.mark.slow
def test_logging_can_be_turned_off_or_to_every_step():
    run(toy_config(log_train_data_interval=None, checkpoint_dir="off"))
    assert [row["step"] for row in metric_rows("off") if "train/loss" in row] == [30]
    run(toy_config(log_all_train_data=True))
    assert [row["step"] for row in metric_rows("run") if "train/loss" in row] == [*range(1, 31)]


@pytest.mark.slow
def test_another_runs_folder_is_refused_untouched_until_restart():
    run(toy_config())
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    with pytest.raises(UsageError, match=r"optimizer.learning_rate: 0.02 there, 0.01 here"):
        run(toy_config(optimizer__learning_rate=0.01))
    assert before == {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    run(toy_config(optimizer__learning_rate=0.01, training_steps=10), restart=True)
    assert (saved("run")[0], saved("run/set-aside/1")[0]) == (10, 30)


@pytest.mark.slow
def test_a_second_trainer_is_refused(monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.05)
    with RunFolder("run").locked(), pytest.raises(UsageError, match="another process is training"):
        run(toy_config())


def test_eval_of_a_finished_run_repeats_its_result_at_once():
    _, trained = run(toy_config(training_steps=25))
    rows, began = metric_rows("run"), time.monotonic()
    _, evaluated = run(toy_config(training_steps=1000, eval_wait_seconds=600), mode="eval")
    assert time.monotonic() - began < 300
    assert evaluated == trained
    assert metric_rows("run") == rows


def test_eval_with_no_run_says_so():
    with pytest.raises(UsageError, match="no checkpoint to evaluate"):
        run(toy_config(eval_wait_seconds=0), mode="eval")
    assert not Path("run").exists()


@pytest.mark.slow
def test_the_threaded_mode_evaluates_checkpoints_and_trains_as_train_does(caplog):
    _, alone = run(toy_config(checkpoint_dir="alone", **EVERY_TEN), devices=4)
    _, threaded = run(toy_config(**EVERY_TEN), devices=4, mode="train_eval_multithreaded")
    assert threaded == alone
    assert "evaluated step 30" in caplog.text
    assert metric_rows("run") == metric_rows("alone")


def test_float64_holds_in_both_threads():
    types = {}

    class Watching(Toy):
        def validate(self, weights):
            outputs = self.map_examples(self.outputs, weights, self.data["inputs"])
            types[threading.current_thread().name] = outputs.dtype.name
            return super().validate(weights)

    run(toy_config(precision="float64"), Watching, mode="train_eval_multithreaded")
    assert list(types.values()) == ["float64", "float64"]


@pytest.mark.slow
def test_steps_go_on_while_a_row_is_logged_and_a_timed_checkpoint_resumes_exactly(monkeypatch):
    settings = {"log_train_data_interval": 5, "validation_interval": 15}
    events = []
    run_steps, write = Trainer.run_steps, MetricsLog.write
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run_steps", lambda t, *a: [events.append(a[:2]), run_steps(t, *a)])
        patch.setattr(MetricsLog, "write", lambda log, *a: [events.append(a[0]), write(log, *a)])
        timed = {"save_checkpoint_interval": 1e-9, "max_checkpoints_to_keep": 99}
        run(toy_config(checkpoint_dir="whole", **timed, **settings))
    starts = {event[0]: index for index, event in enumerate(events) if isinstance(event, tuple)}
    assert starts[10] < events.index(10)
    assert starts[15] > events.index(15)  # Validation needs that step's weights.
    assert "experiment/unlogged" not in saved("whole")[1]

    copy_cut_short("whole", "run", 10)
    assert "experiment/unlogged" in saved("run")[1]
    Path("run/metrics.jsonl").write_text(json.dumps(metric_rows("whole")[0]) + "\n")
    run(toy_config(**settings))
    assert metric_rows("run") == metric_rows("whole")
    assert_same_bits(saved_experiment("run"), saved_experiment("whole"))
