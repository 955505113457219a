"""An environment that hangs costs no work, and leaves no process."""

import contextlib
import os
import signal
import threading
import time
from pathlib import Path

import pytest

from agents import config
from haiku_models.errors import Interrupted, RunError
from haiku_models.launch import job, modes
from haiku_models.rl.envs import watchdog, workers
from haiku_models.rl.envs.sources import Source
from haiku_models.rl.envs.stepper import StepOptions
from processes import Launch, Python
from support import assert_same_bits, run, saved, saved_experiment

NAME = f"{Path(__file__).with_name('hanging_envs.py')}:Hanging"
SHORT_GRACE = (
    "from haiku_models.rl.envs import watchdog, workers; "
    "watchdog.GRACE_SECONDS = workers._SECONDS_TO_CLOSE = 0.2"
)
IN_STEP_3 = "step 42"  # A rollout has 12 steps.


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(watchdog, "GRACE_SECONDS", 0.2)
    monkeypatch.setattr(workers, "_SECONDS_TO_CLOSE", 0.2)


def train(folder="run", **more):
    settings = {"env__name": NAME, "training_steps": 6, "test_episodes": 2, "env__workers": 1}
    return run(config("rl_ppo", "", checkpoint_dir=folder, **settings | more))


def are_gone(pids):
    """Waits until the processes have ended. Nobody may have reaped them."""

    def is_running(pid):
        with contextlib.suppress(OSError):
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"

    deadline = time.monotonic() + 10
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not any(map(is_running, pids))


@pytest.mark.slow
def test_a_hang_is_tried_again_or_saved_and_the_run_ends_as_an_unbroken_one(caplog):
    train("whole")
    Path("broken").write_text(f"{IN_STEP_3} sleep once")
    train("retried", env__timeout=0.5)
    assert "did not return from step within 0.5 s" in caplog.text
    assert_same_bits(saved_experiment("retried"), saved_experiment("whole"))

    def press_ctrl_c():
        while not Path("hanging").exists():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    Path("hanging").unlink()
    Path("broken").write_text(f"{IN_STEP_3} sleep")
    threading.Thread(target=press_ctrl_c, daemon=True).start()
    with pytest.raises(Interrupted, match=r"Stopped by SIGINT\. Step 3 is saved"):
        train()
    Path("broken").unlink()
    train()
    assert_same_bits(saved_experiment("run"), saved_experiment("whole"))


@pytest.mark.slow
def test_an_environment_that_hangs_again_ends_the_run_with_its_work_saved():
    def break_it(step, metrics):
        if step == 2:
            Path("broken").write_text("step 1 sleep")

    settings = {"env__name": NAME, "env__timeout": 0.3, "log_train_data_interval": 1}
    prepared = job.prepare(config("rl_ppo", "", **settings), None, 1, callbacks=[break_it])
    with pytest.raises(RunError, match=r"from step .* raise env\.timeout\. Step 2 is saved"):
        modes.run(prepared)
    assert saved("run")[0] == 2


@pytest.mark.parametrize(("method", "title"), [("init", "its constructor"), ("reset", "reset")])
def test_making_and_resetting_have_the_time_limit_too(method, title):
    Path("broken").write_text(f"{method} 1 sleep")
    with pytest.raises(RunError, match=f"Hanging did not return from {title} within 0.3 s"):
        train(env__timeout=0.3)


def test_an_environment_that_hangs_in_closing_is_left():
    Path("broken").write_text("close 1 sleep")
    source = Source(NAME, {}, timeout=0.1)
    source.close(source.make())
    assert Path("hanging").exists()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["sleep", "gil"])
def test_a_worker_that_hangs_is_given_up_and_killed_with_what_it_started(how, monkeypatch):
    Path("broken").write_text(f"reset 1 {how} worker")
    source = Source(NAME, {}, timeout=1.0)
    row = workers.row_dtype([("f4", (1,))], 0)
    with contextlib.closing(workers.Workers(source, StepOptions(), row, 2, workers.Layout(2))) as w:
        monkeypatch.setattr(workers, "_SPARE_SECONDS", 0.5)
        with pytest.raises(watchdog.EnvironmentLost, match="did not return from reset"):
            w.call("reset", {0: (0,), 1: (1,)})
    assert are_gone(Path("hanging").read_text().split())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("broken", "flag", "number", "status"),
    [
        ("gil worker", "env.workers=2", signal.SIGTERM, 128 + signal.SIGTERM),
        ("native", "env.timeout=1", None, 1),
    ],
)
def test_the_command_saves_and_exits_though_compiled_code_hangs(broken, flag, number, status):
    Path("broken").write_text(f"{IN_STEP_3} {broken}")
    flags = [f"env.name={NAME}", "checkpoint_dir=run", "model.hidden_sizes=[]", flag]
    flags += ["batch_size=4", "rollout_length=12", "minibatch_size=24", "validation_interval=99"]
    flags += ["training_steps=6"]
    words = ["train", "--config=rl_ppo", *(f"--config.{flag}" for flag in flags)]
    with Launch(*words, first=SHORT_GRACE) as launch:
        launch.until(Path("hanging").exists)
        if number:
            launch.send(number)
        assert "Step 3 is saved" in launch.done(status).stderr
    assert saved("run")[0] == 3
    assert are_gone(Path("hanging").read_text().split())


@pytest.mark.slow
def test_no_worker_outlives_a_parent_that_is_killed():
    Path("broken").write_text("init 1 gil worker")
    program = f"""
from haiku_models.rl.envs import sources, stepper, workers
row = workers.row_dtype([("f4", (1,))], 0)
workers.Workers(sources.Source("{NAME}", {{}}), stepper.StepOptions(), row, 2, workers.Layout(2))
"""
    with Python("-c", program) as parent:
        parent.until(Path("hanging").exists).send(signal.SIGKILL)
    pids = Path("hanging").read_text().split()
    assert len(pids) == 2
    assert are_gone(pids)
