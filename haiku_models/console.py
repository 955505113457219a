"""What a command shows on stderr, and how it ends."""

import contextlib
import errno
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from haiku_models import redaction
from haiku_models.compat import legacy
from haiku_models.errors import HaikuModelsError, printable
from haiku_models.hardware import hosts

WORKER_THREAD_PREFIX = "haiku-models-"
_SIGINT_STATUS = 130
_SIGPIPE_STATUS = 141
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_DEVICE_ADVICE = {
    "NCCL": (
        "error: NCCL, which connects the GPUs, has failed. NCCL_DEBUG=INFO has it say why, and "
        "`haiku-models doctor` tries it on this machine. Usual causes are two processes on one "
        "GPU, too little memory or /dev/shm, and a wrong NCCL_SOCKET_IFNAME."
    ),
    "RESOURCE_EXHAUSTED": (
        "error: the device has run out of memory. `haiku-models plan`, with the same flags, names "
        "settings that fit."
    ),
}


class _Handler(logging.Handler):
    """Writes to whatever stderr is now: a progress bar swaps it, to keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)


def _is_not_a_second_copy(record: logging.LogRecord) -> bool:
    """Drops jaxline's and Orbax's log of an exception that is being raised anyway."""
    return not str(record.msg).startswith("[jaxline]") and "/orbax/" not in record.pathname


def _report_unraisable(event: Any) -> None:
    """Once a save has failed, each of its other writes complains that Orbax has stopped waiting."""
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)


def set_up(*, verbose: bool = False) -> None:
    """Shows this package's messages, and those of libraries only if `verbose` or on errors."""
    logger = logging.getLogger("haiku_models")
    logger.handlers = [_Handler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    if verbose:
        logging.basicConfig(level=logging.INFO)
        logging.getLogger("absl").setLevel(logging.INFO)
        return
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # XLA's C++ logging reads this.
    logging.getLogger("absl").setLevel(logging.ERROR)
    logging.getLogger("absl").addFilter(_is_not_a_second_copy)
    if sys.unraisablehook is sys.__unraisablehook__:
        sys.unraisablehook = _report_unraisable


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Shows only errors, while loading data whose messages are shown at another time."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)


def show_users_logs() -> None:
    """Shows what a user's own files log through absl, as jaxline's launcher does."""
    logger = logging.getLogger("absl")
    if logger.level == logging.ERROR:
        logger.setLevel(logging.INFO)
        logger.addFilter(_is_users_or_error)


def _is_users_or_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR or "-packages" not in record.pathname


def run_command(command: Callable[[], object]) -> int:
    """Runs `command`, prints its error if it has one, and returns the exit status."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # A column's name must not crash an ASCII terminal.
            stream.reconfigure(errors="backslashreplace")
    try:
        command()
        sys.stdout.flush()
    except HaikuModelsError as error:
        status = error.exit_status
        print(printable(f"error: {error}" if status < 128 else str(error)), file=sys.stderr)
    except KeyboardInterrupt:
        status = _SIGINT_STATUS
        print("Interrupted.", file=sys.stderr)
    except BrokenPipeError:  # As under `| head`. Python would report it again on exit.
        status = _SIGPIPE_STATUS
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        status = 1
        _report_unexpected(error)
    else:
        return 0
    sys.stderr.flush()
    # A normal exit would wait for a thread that is deep in compiled code, or for the other hosts.
    has_workers = any(t.name.startswith(WORKER_THREAD_PREFIX) for t in threading.enumerate())
    if has_workers or (hosts.has_joined() and status < 128):
        exit_now(status)
    return status


def _report_unexpected(error: Exception) -> None:
    if hosts.is_loss(error):
        cause = str(error).partition("\n")[0][:200]
        print(f"error: {hosts.LOST}\n  ({cause})", file=sys.stderr)
    elif isinstance(error, OSError) and error.errno in _NO_ROOM:
        print(f"error: {error}. Make room on the disk, and launch it again.", file=sys.stderr)
    else:
        print(redaction.text(traceback.format_exc()), end="", file=sys.stderr)
        advice = [text for sign, text in _DEVICE_ADVICE.items() if sign in str(error).upper()]
        for text in filter(None, [legacy.advice(error), *advice[:1]]):
            print(text, file=sys.stderr)


def exit_now(status: int) -> NoReturn:
    """Ends the process without waiting for its threads."""
    if os.isatty(2):
        os.write(2, b"\x1b[?25h\n")  # A live progress bar has hidden the cursor.
    os._exit(status)
