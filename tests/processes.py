"""Python in real processes, which are forked from one that has already done the importing.

JAX has not started there. To test what an import does, take `support.python`, which starts afresh.
"""

import atexit
import functools
import gc
import multiprocessing
import os
import runpy
import socket
import sys
import time
from pathlib import Path

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    [
        *("haiku_models.platform", "haiku_models.api", "haiku_models.cli.main"),
        *(f"haiku_models.experiments.{name}" for name in ("table_mlp", "table_gln", "rl_dqn")),
        *("haiku_models.reports.single", "orbax.checkpoint", "tensorboardX", "gymnasium"),
        *("sklearn.datasets", "sklearn.ensemble", "sklearn.linear_model"),
    ]
)
PATIENCE = 120


def _child(arguments, folder, variables, outputs, first):
    import jax

    import savings
    from haiku_models.cli import startup
    from haiku_models.reports import charts

    gc.freeze()  # A collection would copy every page that the server filled.
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY), number)
    # The server's JAX read its environment when it was imported.
    jax.config.update("jax_compilation_cache_dir", variables.get("JAX_COMPILATION_CACHE_DIR"))
    savings.trace_quickly()
    if "DRAWS_CHARTS" not in variables:
        charts.figure = savings.caption_only
    exec(first, {})
    try:
        startup.in_a_large_frame(functools.partial(_run, *arguments))
    finally:
        atexit._run_exitfuncs()


def _run(program, *words):
    """Does what `python PROGRAM WORDS...` does, without the working folder on the path."""
    is_script = program not in ("-c", "-m")
    if is_script:
        sys.path.insert(0, str(Path(program).resolve().parent))
    sys.argv = [program, *words] if is_script else list(words)
    if is_script:
        runpy.run_path(program, run_name="__main__")
    elif program == "-m":
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)
    else:
        exec(words[0], {"__name__": "__main__"})


class Python:
    """Starts `python ARGUMENTS...`, after the statements in `first`. Leaving kills the process.

    Keywords in capitals are environment variables. With DRAWS_CHARTS, reports have their charts.
    `outputs` are the paths for stdout and stderr.
    """

    def __init__(self, *arguments, first="", folder=".", outputs=None, **variables):
        name = f".launch-{time.monotonic_ns()}"
        self._outputs = [Path(path).resolve() for path in outputs or (f"{name}.out", f"{name}.err")]
        for path in self._outputs:
            path.touch()
        variables = {**os.environ, **variables}
        given = [*map(str, arguments)], Path(folder).resolve(), variables, self._outputs, first
        self.process = _SERVER.Process(target=_child, args=given)
        self.process.start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.join()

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
            assert self.process.is_alive() or condition(), self.stderr
            assert time.monotonic() < deadline, self.stderr
            time.sleep(0.005)
        return self

    def send(self, signal_number):
        if self.process.is_alive():
            os.kill(self.process.pid, signal_number)
        return self

    def status(self):
        with self:
            self.process.join(PATIENCE)
            assert not self.process.is_alive(), self.stderr
        return self.process.exitcode

    def done(self, expected=0):
        assert self.status() == expected, self.stderr
        return self


class Launch(Python):
    """Starts `haiku-models WORDS...`."""

    def __init__(self, *words, **options):
        super().__init__("-m", "haiku_models", *words, **options)


def on_hosts(*words, count=2, **options):
    """Launches the command once for each of several hosts, on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = [f"--coordinator=127.0.0.1:{free.getsockname()[1]}", f"--num_processes={count}"]
    return [Launch(*words, *shared, f"--process_id={k}", **options) for k in range(count)]


def newest(folder):
    """The step of a run's newest checkpoint, or 0."""
    return max((int(p.name) for p in Path(folder, "checkpoints/latest").glob("[0-9]*")), default=0)
