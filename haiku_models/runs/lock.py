"""Keeping a second trainer out of a run folder, without letting a dead one keep anybody out.

The lock is filelock's lease, which works between machines and on file systems without `flock`. The
holder keeps touching the file. A holder counts as dead at once if its process on this machine has
ended, and otherwise once the file has been untouched for a while. No two clocks are compared.
"""

import contextlib
import functools
import logging
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from haiku_models.errors import RunError, UsageError

logger = logging.getLogger(__name__)

BEAT_SECONDS = 2.0
DEAD_SECONDS = 20.0  # All who share a folder must agree on it.


class Lock:
    """The lock file of one run folder."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Holds the lock, or raises an error that names the holder."""
        self._acquire()
        try:
            yield
        finally:
            self.release()

    def release(self) -> None:
        """Releases the lock, so that no other machine has to wait. Any thread may call this."""
        self._lease.release(force=True)

    def check(self) -> None:
        """Stops a holder that was asleep or cut off for so long that another took the lock."""
        if not self._lease.is_locked:
            return
        owner = self._lease.owner
        if owner is not None and owner.token != self._lease.token:
            cause = f"{self._holder()} has taken this run over"
        elif self._lease.compromise is not None:
            cause = f"{self._path.name} is no longer this process's"
        else:
            return
        raise RunError(f"{self._path.parent}: {cause}, so this process saves nothing more.")

    def is_in_use(self) -> bool:
        """Whether the lock has a holder. A remote holder counts until it is seen to be dead."""
        if self._lease.is_locked:
            return True
        if self._last_beat() is None:
            return False
        with contextlib.suppress(OSError):  # A folder that is read-only here.
            if not self._try(0):
                return True
            self.release()
        return False

    @functools.cached_property
    def _lease(self) -> filelock.SoftFileLease:
        return filelock.SoftFileLease(
            self._path,
            lease_duration=DEAD_SECONDS,
            heartbeat_interval=BEAT_SECONDS,
            thread_local=False,
        )

    def _acquire(self) -> None:
        if self._try(BEAT_SECONDS / 4):  # An evaluator that looks for a trainer holds it briefly.
            return
        beat = self._last_beat()
        logger.info("Waiting up to %g s to see whether %s is alive.", DEAD_SECONDS, self._holder())
        deadline = time.monotonic() + DEAD_SECONDS + BEAT_SECONDS
        while time.monotonic() < deadline:
            if self._try(BEAT_SECONDS / 4):
                return
            if self._last_beat() not in (beat, None):
                raise UsageError(
                    f"{self._path.parent}: another process is training in this folder "
                    f"({self._holder()}). Wait for it, stop it, or choose another checkpoint_dir."
                )
        raise UsageError(f"{self._path}: is damaged. If nothing is training there, delete it.")

    def _try(self, seconds: float) -> bool:
        try:
            self._lease.acquire(timeout=seconds)
        except filelock.Timeout:
            return False
        return True

    def _last_beat(self) -> int | None:
        try:
            return self._path.stat().st_mtime_ns
        except OSError:
            return None

    def _holder(self) -> str:
        owner = self._lease.owner
        if owner is None:
            return "its holder"
        host = owner.hostname.partition("?pidns")[0]  # filelock adds the container after it.
        return f"process {owner.pid} on {host}"
