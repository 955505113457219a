"""An environment that hangs. Workers import this file, so it imports no JAX."""

import ctypes
import multiprocessing
import os
import subprocess
import time
from pathlib import Path

import gymnasium
from gymnasium import spaces


def hang(how):
    """Notes the process in the file "hanging", and with "gil", a process that it has started."""
    helpers = [subprocess.Popen(["sleep", "100"]).pid] if how == "gil" else []
    Path("pids").write_text(" ".join(map(str, [os.getpid(), *helpers])))
    Path("pids").replace("hanging")
    while how == "sleep":
        try:
            time.sleep(100)
        except Exception:
            continue
    # Locking a mutex twice waits for ever, through any signal.
    library = ctypes.PyDLL(None) if how == "gil" else ctypes.CDLL(None)
    mutex = ctypes.create_string_buffer(128)
    for _ in range(2):
        library.pthread_mutex_lock(mutex)


class Hanging(gymnasium.Env):
    """Hangs at its `after`-th call of a `method`, while the file "broken" says how.

    With the word "once" there, it then mends itself. With "worker", only a worker process hangs.
    """

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self):
        self.calls = dict.fromkeys(("init", "reset", "step", "close"), 0)
        self.called("init")

    def called(self, method):
        self.calls[method] += 1
        if not Path("broken").exists():
            return
        broken_method, after, how, *more = Path("broken").read_text().split()
        is_worker = "SpawnProcess" in multiprocessing.current_process().name
        is_due = method == broken_method and self.calls[method] >= int(after)
        if is_due and (is_worker or "worker" not in more):
            if "once" in more:
                Path("broken").unlink()
            hang(how)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.called("reset")
        self.time = 0
        return self.np_random.random(1, "f"), {}

    def step(self, action):
        self.called("step")
        self.time += 1
        return self.np_random.random(1, "f"), float(action), self.time == 5, False, {}

    def close(self):
        self.called("close")
