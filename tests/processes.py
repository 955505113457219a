"""The command in real processes, which are forked from one that has already done the importing."""

import atexit
import multiprocessing
import os
import socket
import sys
import time
from pathlib import Path

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    [
        *("haiku_models.platform", "haiku_models.experiments.table_mlp", "orbax.checkpoint"),
        *("matplotlib.figure", "sklearn.ensemble", "sklearn.linear_model", "tensorboardX"),
    ]
)
PATIENCE = 120


def _child(words, folder, variables, outputs, first):
    os.chdir(folder)
    os.environ.update(variables)
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY), number)
    exec(first, {})
    from haiku_models.cli.main import main

    sys.argv = ["haiku-models", *words]
    try:
        sys.exit(main())
    finally:
        atexit._run_exitfuncs()


class Launch:
    """Starts `haiku-models WORDS...` here, after the statements in `first`. Leaving kills it."""

    def __init__(self, *words, first="", **variables):
        name = f".launch-{time.monotonic_ns()}"
        self._outputs = [Path(f"{name}.{stream}").resolve() for stream in ("out", "err")]
        for path in self._outputs:
            path.touch()
        given = [*map(str, words)], Path.cwd(), {**os.environ, **variables}, self._outputs, first
        self._process = _SERVER.Process(target=_child, args=given)
        self._process.start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._process.kill()
        self._process.join()

    @property
    def stdout(self):
        return self._outputs[0].read_text()

    @property
    def stderr(self):
        return self._outputs[1].read_text()

    def until(self, condition):
        """Waits for something that must happen while it runs."""
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self._process.is_alive() or condition(), self.stderr
            assert time.monotonic() < deadline, self.stderr
            time.sleep(0.005)
        return self

    def send(self, signal_number):
        if self._process.is_alive():
            os.kill(self._process.pid, signal_number)
        return self

    def status(self):
        with self:
            self._process.join(PATIENCE)
            assert not self._process.is_alive(), self.stderr
        return self._process.exitcode

    def done(self, expected=0):
        assert self.status() == expected, self.stderr
        return self


def on_hosts(*words, count=2, **options):
    """Launches the command once for each of several hosts, on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = [f"--coordinator=127.0.0.1:{free.getsockname()[1]}", f"--num_processes={count}"]
    return [Launch(*words, *shared, f"--process_id={k}", **options) for k in range(count)]


def newest(folder):
    """The step of a run's newest checkpoint, or 0."""
    return max((int(p.name) for p in Path(folder, "checkpoints/latest").glob("[0-9]*")), default=0)
