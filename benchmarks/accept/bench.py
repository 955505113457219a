"""Where the processes of the checks run: one scratch folder, and one log of all their output."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import IO, Any

BENCHMARKS = Path(__file__).resolve().parents[1]
COMMAND = sys.executable, "-m", "haiku_models"


class FailedError(Exception):
    """A check that did not pass, or could not be made."""


class UnfinishedError(FailedError):
    """A check that the time limit ended."""


class Bench:
    """Starts processes that share the device. On exit, it kills any that still run.

    Args:
      folder: their working directory.
      log: gets what each printed, once it has ended.
      seconds: after which all are killed, and no more started.
    """

    def __init__(self, folder: Path, log: IO[str], seconds: float) -> None:
        self.folder = folder
        self._log = log
        self._lock = threading.Lock()
        self._started: list[Process] = []
        self._is_over = False
        self._timer = threading.Timer(seconds, self._end)
        self._variables = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(BENCHMARKS), os.getenv("PYTHONPATH")])),
            "PYTHONUNBUFFERED": "1",
            "HAIKU_MODELS_CACHE": str(folder / "cache"),
            "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }

    def __enter__(self) -> "Bench":
        self._timer.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._timer.cancel()
        self._end()

    def start(self, *words: Any, **variables: str) -> "Process":
        """Starts a program."""
        with self._lock:
            if self._is_over:
                raise UnfinishedError("the time limit had passed")
            output = self.folder / f"output-{len(self._started)}"
            process = Process([*map(str, words)], self._variables | variables, output, self._log)
            self._started.append(process)
        return process

    def command(self, *words: Any, **variables: str) -> str:
        """Runs `haiku-models` to a good end, and returns what it printed."""
        return self.start(*COMMAND, *words, **variables).finish()

    def _end(self) -> None:
        with self._lock:
            self._is_over = True
            for process in self._started:
                process.is_out_of_time = True
                process.kill()


class Process:
    """A program whose results go to the file `output`, and whose messages go to a second file."""

    def __init__(
        self, words: list[str], variables: dict[str, str], output: Path, log: IO[str]
    ) -> None:
        self.is_out_of_time = False
        self._words = words
        self._output = output
        self._messages = output.with_suffix(".messages")
        self._log = log
        self._began = time.monotonic()
        with output.open("w") as stdout, self._messages.open("w") as stderr:
            streams: Any = {"stdin": subprocess.PIPE, "stdout": stdout, "stderr": stderr}
            self._child = subprocess.Popen(words, cwd=output.parent, env=variables, **streams)

    @property
    def printed(self) -> str:
        """The standard output so far."""
        return self._output.read_text(errors="replace")

    def wait_until(self, condition: Any) -> None:
        """Returns when `condition()` holds, or the program has ended."""
        while self._child.poll() is None and not condition():
            time.sleep(0.01)

    def kill(self) -> None:
        """Sends SIGKILL."""
        self._child.kill()

    def wait(self) -> int:
        """Closes the program's input, waits for its end, logs its output and returns its status."""
        self._child.communicate()
        status = self._child.returncode
        seconds = time.monotonic() - self._began
        heading = f"$ {' '.join(self._words)}\n(status {status} after {seconds:.0f} s)"
        messages = self._messages.read_text(errors="replace")
        self._log.write(f"{heading}\n{messages}{self.printed}\n")
        self._log.flush()
        return status

    def finish(self) -> str:
        """As `wait`, for a program that must succeed. Returns what it printed."""
        status = self.wait()
        if status < 0 and self.is_out_of_time:
            raise UnfinishedError("the time limit ended it")
        if status < 0:
            raise FailedError(f"ended by signal {-status}")
        if status:
            lines = self._messages.read_text(errors="replace").strip().splitlines()
            raise FailedError(lines[-1][:300] if lines else f"exit status {status}")
        return self.printed
