"""Training goes on while a checkpoint is fetched and written."""

import threading
from pathlib import Path

import pytest

from haiku_models.launch.driver import ExperimentDriver
from haiku_models.runs import trees
from haiku_models.runs.store import Series
from haiku_models.training import devices
from support import Toy, advance, assert_same_bits, copy_cut_short, run, saving_at, toy, toy_config


@pytest.mark.parametrize("parallelism", ["pmap", "sharded"])
def test_later_steps_run_during_a_save_and_leave_its_state_alone(parallelism, monkeypatch):
    has_gone_on = threading.Event()
    before_save = ExperimentDriver.before_save

    def held_back(*arguments):
        assert has_gone_on.wait(60)
        before_save(*arguments)

    class Announcing(Toy):
        def validate(self, weights):
            has_gone_on.set()
            return super().validate(weights)

    monkeypatch.setattr(ExperimentDriver, "before_save", held_back)
    settings = {"validation_interval": 15, "parallelism": parallelism}
    run(toy_config(**settings, **saving_at(10)), Announcing, devices=2)
    copy_cut_short("run", "cut", 10)
    _, saved = Series(Path("cut/checkpoints/latest")).load()
    expected = advance(toy(devices=2, **settings), 10).trainer.program.state()
    assert_same_bits(saved["experiment"]["program"]["state"], trees.to_nested(expected))


def test_a_state_that_leaves_no_room_for_a_copy_is_saved_in_place(monkeypatch):
    threads = set()
    monkeypatch.setattr(
        ExperimentDriver, "before_save", lambda *_: threads.add(threading.current_thread())
    )
    monkeypatch.setattr(devices, "_ROOM_ON_A_CPU", 100)
    run(toy_config(**saving_at(10)))
    assert threads == {threading.current_thread()}
