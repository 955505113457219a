"""Keeping a second trainer out of a run folder, without letting a dead one keep anybody out.

On one machine `flock` decides, since it ends with its process. Between machines it may be unseen,
or outlive a host that has died. So the holder also keeps rewriting the file, and one elsewhere is
taken for dead once the file has stood still for a while. No two clocks are compared.
"""

import contextlib
import errno
import fcntl
import itertools
import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from haiku_models.errors import RunError, UsageError

logger = logging.getLogger(__name__)

BEAT_SECONDS, DEAD_SECONDS = 2.0, 20.0
_ATTEMPTS = 10  # An evaluator that looks for the trainer holds the lock for an instant.
_RECORD_BYTES = 512  # always the same, so that a full disk can still take it


class Lock:
    """The lock file of one run folder."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._token = uuid.uuid4().hex
        self._is_held = False
        self._seen: tuple[Any, float] = None, 0.0  # a record, and when it was new

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Holds it, or says who does."""
        released = threading.Event()
        beating = threading.Thread(target=self._beat, args=(released,), daemon=True)
        with self._taken():
            self._write(0)
            self._is_held = True
            beating.start()
            try:
                yield
            finally:
                released.set()
                beating.join()
                self.release()

    def release(self) -> None:
        """Empties the file, so that no other machine has to wait. For a process about to end."""
        if self._is_held and not self._usurper():
            with contextlib.suppress(OSError):
                os.truncate(self._path, 0)
        self._is_held = False

    def check(self) -> None:
        """Stops a holder that was so long asleep or cut off that another has taken its place."""
        if self._is_held and (other := self._usurper()):
            raise RunError(
                f"{self._path.parent}: {_named(other)} has taken this run over, so this process "
                "saves nothing more."
            )

    def is_in_use(self) -> bool:
        """Whether it has a holder. One elsewhere counts as alive until it is seen to be still."""
        record = self._record()
        try:
            with self._path.open("rb") as file:
                is_free = _try_lock(file, fcntl.LOCK_SH)
        except OSError:
            return False
        if _flock_decides(record, is_free):
            return is_free is False
        if record != self._seen[0]:
            self._seen = record, time.monotonic()
        return time.monotonic() < self._seen[1] + DEAD_SECONDS

    def _taken(self) -> BinaryIO:
        file = self._path.open("ab")
        for _ in range(_ATTEMPTS):
            if (is_free := _try_lock(file, fcntl.LOCK_EX)) is not False:
                break
            time.sleep(0.05)
        record = self._record()
        if _flock_decides(record, is_free) and is_free is not False:
            return file
        file.close()
        if _flock_decides(record, is_free) or self._keeps_beating(record):
            raise UsageError(
                f"{self._path.parent}: another process is training in this folder"
                f"{f' ({_named(record)})' if record else ''}. Wait for it, stop it, or choose "
                "another checkpoint_dir."
            )
        self._path.unlink(missing_ok=True)  # A dead host's flock stays with the old file.
        return self._taken()

    def _keeps_beating(self, record: dict[str, Any]) -> bool:
        logger.info("Waiting up to %g s to see whether %s is alive.", DEAD_SECONDS, _named(record))
        deadline = time.monotonic() + DEAD_SECONDS
        while time.monotonic() < deadline and (now := self._record()) == record:
            time.sleep(BEAT_SECONDS / 10)
        return now not in (record, {})

    def _beat(self, released: threading.Event) -> None:
        for beat in itertools.count(1):
            if released.wait(BEAT_SECONDS) or not self._is_held or self._usurper():
                return
            with contextlib.suppress(OSError):
                self._write(beat)

    def _write(self, beat: int) -> None:
        own = {"host": socket.gethostname(), "pid": os.getpid(), "machine": _machine()}
        record = json.dumps(own | {"token": self._token, "beat": beat})
        # Opened anew, as NFS shows a change only once the file is closed.
        with os.fdopen(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.write(record.encode().ljust(_RECORD_BYTES))

    def _record(self) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError):
            if isinstance(record := json.loads(self._path.read_bytes()), dict):
                return record
        return {}

    def _usurper(self) -> dict[str, Any]:
        return {} if (record := self._record()).get("token") == self._token else record


def _flock_decides(record: dict[str, Any], is_free: bool | None) -> bool:
    return not record or (is_free is not None and record.get("machine") == _machine())


def _machine() -> str:
    """Names the running kernel, which containers with other host names may share."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


def _named(record: dict[str, Any]) -> str:
    return f"process {record.get('pid')} on {record.get('host')}"


def _try_lock(file: BinaryIO, kind: int) -> bool | None:
    """Whether the lock was had; None on a file system that is mounted without locks."""
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        return None
    return True
