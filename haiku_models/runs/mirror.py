"""A run folder at a URL: training works in a local copy, which is uploaded after each save.

Stores have no renaming and no locks. So files go up in an order that leaves a run to resume at any
moment, and a trainer that finds its token replaced by a later launch's stops. The copy is
deleted only once the store has all of its work.
"""

import contextlib
import io
import logging
import os
import re
import secrets
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import filelock

from haiku_models import stores
from haiku_models.errors import RunError, UsageError
from haiku_models.hardware import hosts
from haiku_models.runs import files, store
from haiku_models.stores.buckets import Bucket
from haiku_models.stores.retries import OutageError, StoreError

logger = logging.getLogger(__name__)

Stamp = tuple[int, int]
"""A local file's size and time."""

_TOKEN = ".trainer"  # the file in the store that says which launch is training
# Uploaded last, as they say which run the files belong to, and that all the files are there.
_LAST = re.compile(r"(fold-\d+/)?(config|result)\.json")
_STEP = re.compile(r"(set-aside/\d+/)?(fold-\d+/)?checkpoints/(latest|best|best-eval_[^/]*)/\d+/")
_active: list["Mirror"] = []


class Mirror:
    """The working copy of one URL, at `path`."""

    def __init__(self, store: stores.Store, path: Path) -> None:
        if not isinstance(store.files, Bucket):
            raise UsageError(
                f"checkpoint_dir: {store.url} cannot be written. Give a bucket or a path."
            )
        self.url = store.url
        self.path = path
        self.is_claimed = False
        """Whether this process has become the run's trainer."""
        self._bucket = store.files
        self._store = store
        self._lock = threading.Lock()
        self._journal = path.parent / ".uploads.json"
        self._token = secrets.token_hex(16)
        # For each of the store's files, the local file's stamp when the two were last equal.
        self._sent: dict[str, Stamp] = {}
        if self._take_up_earlier_copy():
            self._found = store.list()
            self._sent = {name: self._sent[name] for name in self._sent.keys() & self._found.keys()}
            return
        self._journal.unlink(missing_ok=True)
        shutil.rmtree(path, ignore_errors=True)
        self._found = store.download(path, _complete if hosts.is_chief() else _without_checkpoints)
        visible = (name for name in self._found if not _is_hidden(name))
        self._sent = dict.fromkeys(visible, (0, 0)) | self._stamps()

    def upload(self, *, is_last: bool = False) -> None:
        """Makes the store's folder equal to the working copy. The first call takes the run over.

        Training goes on through an outage, so only the first and the last call fail for one.
        """
        with self._lock:
            may_wait = self.is_claimed and not is_last
            try:
                self._check_token()
                self._send_changes()
            except StoreError as error:
                kept = f"The run is kept in {self.path}"
                if not (may_wait and isinstance(error, OutageError)):
                    advice = f" {kept}: the same command on this machine uploads it, and resumes."
                    raise RunError(f"{error}{advice if self.is_claimed else ''}") from None
                logger.info("%s %s, for the next save or launch here to upload.", error, kept)

    def _take_up_earlier_copy(self) -> bool:
        """Whether a launch here has left work that never reached the store, and may go on."""
        if not self._journal.exists():
            return False
        journal = files.read_json(self._journal)
        sent = {name: (size, time) for name, (size, time) in journal["sent"].items()}
        unsent = [name for name, stamp in self._stamps().items() if stamp != sent.get(name)]
        if not any(_STEP.match(name) or name.endswith("result.json") for name in unsent):
            return False
        if self._bucket.read(_TOKEN) == journal["token"].encode():
            logger.info(
                "%s lacks the last save. Going on from the copy in %s.", self.url, self.path
            )
            self._token = journal["token"]
            self._sent = sent
            return True
        aside = self.path.rename(self.path.with_name(f"not-uploaded-{journal['token'][:8]}"))
        logger.info(
            "%s has changed. What an earlier launch never uploaded is in %s.", self.url, aside
        )
        return False

    def _check_token(self) -> None:
        if self.is_claimed:
            if self._bucket.read(_TOKEN) != self._token.encode():
                raise RunError(f"{self.url}: a later launch has taken this run over.")
            return
        if self._store.list() != self._found:
            raise UsageError(
                f"{self.url}: another process is training there. Wait for it, stop it, or "
                "choose another checkpoint_dir."
            )
        self._bucket.write(_TOKEN, io.BytesIO(self._token.encode()))
        self.is_claimed = True
        self._write_journal()

    def _send_changes(self) -> None:
        stamps = self._steady_stamps()
        changed = {name for name in stamps if stamps[name] != self._sent.get(name)}
        last = set(filter(_LAST.fullmatch, changed))
        try:
            sent = [self._send(name, stamps[name]) for name in sorted(changed - last, key=_order)]
            stale = self._sent.keys() - stamps.keys() if all(sent) else ()
            for name in sorted(stale, key=_order, reverse=True):
                self._bucket.remove(name)
                del self._sent[name]
            for name in sorted(last, key=lambda name: (PurePosixPath(name).name, -len(name))):
                self._send(name, stamps[name])
        finally:
            self._write_journal()

    def _send(self, name: str, stamp: Stamp) -> bool:
        try:
            file = (self.path / name).open("rb")
        except FileNotFoundError:  # A newer checkpoint has just taken its place.
            return False
        with file:
            self._bucket.write(name, file)
        self._sent[name] = stamp
        return True

    def _write_journal(self) -> None:
        """Tells a later launch on this machine what the store has, and whose run it is there."""
        files.write_json(self._journal, {"token": self._token, "sent": self._sent})

    def _steady_stamps(self) -> dict[str, Stamp]:
        """A walk can miss both a checkpoint and the one that replaces it meanwhile."""
        before = self._stamps()
        while (stamps := self._stamps()).keys() != before.keys():
            before = stamps
        return stamps

    def _stamps(self) -> dict[str, Stamp]:
        """The size and time of each file, except locks and files that are being written."""
        stamps = {}
        for folder, _, names in os.walk(self.path):  # It skips a folder that has just vanished.
            for file in (Path(folder, name) for name in names):
                name = file.relative_to(self.path).as_posix()
                with contextlib.suppress(FileNotFoundError):
                    status = file.stat()
                    if not _is_hidden(name):
                        stamps[name] = status.st_size, status.st_mtime_ns
        return stamps


@contextlib.contextmanager
def training_in(checkpoint_dir: str | None) -> Iterator[None]:
    """Gives a URL a working copy, and uploads the copy at the end. A local path needs none."""
    url = stores.unwrapped(checkpoint_dir or "")
    if not stores.is_url(url):
        yield
        return
    store = stores.Store(url)
    path = store.place(f"training-{hosts.index()}")
    try:
        lock = filelock.FileLock(path.parent / ".training.lock").acquire(blocking=False)
    except filelock.Timeout:
        raise UsageError(f"{store.url}: another process here is training there.") from None
    with lock:
        mirror = Mirror(store, path)
        _active.append(mirror)
        try:
            yield
        finally:
            _active.remove(mirror)
        if mirror.is_claimed:
            mirror.upload(is_last=True)
        shutil.rmtree(path, ignore_errors=True)


def find(url: str) -> tuple[Path, Mirror | None]:
    """Returns a run's path in a working copy, with its `Mirror`; or else a read-only copy."""
    for mirror in _active:
        if f"{url}/".startswith(f"{mirror.url}/"):
            return mirror.path / url.removeprefix(mirror.url).lstrip("/"), mirror
    store = stores.Store(url)
    copy = store.place("runs")
    if isinstance(store.files, Bucket):  # A web server has no folders, and so no runs.
        store.download(copy, _present_run)
    return copy, None


def _complete(versions: stores.Versions) -> stores.Versions:
    """Leaves out hidden files, and the checkpoints whose upload or removal was cut short."""

    def is_cut_short(name: str) -> bool:
        step = _STEP.match(name)
        # In a folder that holds no run, files of such names are somebody else's.
        return bool(
            step and step[0] + store.CHECKSUMS not in versions and "config.json" in versions
        )

    return {n: version for n, version in versions.items() if not (_is_hidden(n) or is_cut_short(n))}


def _present_run(versions: stores.Versions) -> stores.Versions:
    return {
        n: version for n, version in _complete(versions).items() if not n.startswith("set-aside/")
    }


def _without_checkpoints(versions: stores.Versions) -> stores.Versions:
    """The other hosts get their checkpoint from the chief."""
    return {n: version for n, version in _present_run(versions).items() if not _STEP.match(n)}


def _is_hidden(name: str) -> bool:
    return any(part.startswith(".") for part in name.split("/"))


def _order(name: str) -> tuple[bool, bool]:
    """The log goes first, since a checkpoint must not be ahead of it."""
    return "checkpoints/" in name, name.endswith(store.CHECKSUMS)
