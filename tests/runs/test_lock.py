"""Another machine is played by a copy of a real lock file, under another host's name."""

import os
import socket
from pathlib import Path

import pytest

from haiku_models.errors import RunError, UsageError
from haiku_models.runs import lock
from support import python

FILE = Path(".trainer.lock")


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.02)
    monkeypatch.setattr(lock, "DEAD_SECONDS", 0.3)


def from_node7():
    with lock.Lock(Path("other")).held():
        return Path("other").read_text().replace(socket.gethostname(), "node7")


def test_a_dead_hosts_lock_is_taken_over_once_it_has_stood_still(caplog):
    FILE.write_text(from_node7())
    assert lock.Lock(FILE).is_in_use()
    own = lock.Lock(FILE)
    with own.held():
        own.check()
        assert lock.Lock(FILE).is_in_use()
    assert f"whether process {os.getpid()} on node7 is alive" in caplog.text
    assert not lock.Lock(FILE).is_in_use()


def test_a_process_that_died_on_this_machine_keeps_nobody_waiting(monkeypatch, caplog):
    monkeypatch.setattr(lock, "DEAD_SECONDS", 20.0)
    program = (
        "import os, pathlib; from haiku_models.runs.lock import Lock\n"
        f"with Lock(pathlib.Path('{FILE}')).held(): os._exit(0)"
    )
    assert python("-c", program).returncode == 0
    assert FILE.exists()
    with lock.Lock(FILE).held():
        assert "Waiting" not in caplog.text


def test_a_live_holder_is_respected(monkeypatch):
    monkeypatch.setattr(lock, "DEAD_SECONDS", 60)
    with lock.Lock(FILE).held():
        assert lock.Lock(FILE).is_in_use()
        with pytest.raises(UsageError, match="another process is training"), lock.Lock(FILE).held():
            pass


def test_a_holder_that_was_taken_for_dead_stops_and_leaves_the_lock_to_the_other():
    theirs = from_node7()
    own = lock.Lock(FILE)
    with own.held():
        Path("new").write_text(theirs)
        Path("new").replace(FILE)
        with pytest.raises(RunError, match="on node7 has taken this run over"):
            own.check()
    assert FILE.read_text() == theirs
