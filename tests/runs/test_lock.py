"""Another machine is played by a record that names one, or by a file system without `flock`."""

import fcntl
import json
from pathlib import Path

import pytest

from haiku_models.errors import RunError, UsageError
from haiku_models.runs import lock

FILE = Path(".lock")
ELSEWHERE = {"host": "node7", "pid": 12, "machine": "another", "token": "theirs", "beat": 3}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.02)
    monkeypatch.setattr(lock, "DEAD_SECONDS", 0.2)


def test_a_dead_hosts_lock_is_taken_over_even_if_its_flock_lingers(caplog):
    FILE.write_text(json.dumps(ELSEWHERE))
    with FILE.open() as lingering:
        fcntl.flock(lingering, fcntl.LOCK_EX)
        with (own := lock.Lock(FILE)).held():
            own.check()
            assert lock.Lock(FILE).is_in_use()
    assert "whether process 12 on node7 is alive" in caplog.text
    assert not lock.Lock(FILE).is_in_use()


def test_a_live_holder_whose_flock_cannot_be_seen_is_respected(monkeypatch):
    monkeypatch.setattr(lock, "_try_lock", lambda file, kind: None)
    monkeypatch.setattr(lock, "DEAD_SECONDS", 60)
    with lock.Lock(FILE).held():
        assert lock.Lock(FILE).is_in_use()
        with pytest.raises(UsageError, match="another process is training"), lock.Lock(FILE).held():
            pass


def test_a_holder_that_was_taken_for_dead_stops_and_leaves_the_lock_to_the_other(monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 60)
    with (own := lock.Lock(FILE)).held():
        FILE.write_text(json.dumps(ELSEWHERE))
        with pytest.raises(RunError, match="process 12 on node7 has taken this run over"):
            own.check()
    assert json.loads(FILE.read_text()) == ELSEWHERE
