"""Gymnasium environments, stepped on the host.

Axes: T steps of a rollout, B environments.
"""

import atexit
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import resource_tracker
from typing import Any

import jax
import numpy as np

from haiku_models.errors import RunError, import_extra
from haiku_models.rl import spaces
from haiku_models.rl.sources import Source
from haiku_models.rl.spaces import Observation
from haiku_models.rl.transitions import Transitions

_SECONDS_TO_CLOSE = 5.0


class HostedEnvironments:
    """B copies of an environment. Close them when done.

    They are reset by hand: under either automatic mode, the true last observation of an episode is
    easily taken for the first of the next.

    Args:
      source: makes one.
      count: B.
      subprocesses: whether each gets a process of its own.
    """

    def __init__(self, source: Source, count: int, subprocesses: bool = False) -> None:
        vector = import_extra("gymnasium.vector", "rl")
        self._name, self.count = source.name, count
        makers, mode = [source.make] * count, vector.AutoresetMode.DISABLED
        self._processes: list[Any] = []
        if subprocesses:
            with self._blamed(), _deaf_children():
                # A fork would copy JAX's threads in whatever state they are.
                self._vector = vector.AsyncVectorEnv(makers, context="spawn", autoreset_mode=mode)
            self._processes = self._vector.processes
            atexit.register(self._kill)
        else:
            self._vector = vector.SyncVectorEnv(makers, autoreset_mode=mode)
        self._observation: Observation = []
        self._first = np.ones(count, bool)

    def reset(self, seeds: Sequence[int]) -> None:
        """Starts a new episode in each."""
        with self._blamed():
            self._observation = self._split(self._vector.reset(seed=list(seeds))[0])
        self._first = np.ones(self.count, bool)

    def rollout(
        self, act: Callable[[Observation, int], tuple[Any, Any]], length: int
    ) -> Transitions:
        """Takes `length` steps. `act` gives the algorithm's actions and the environment's."""
        steps = [self._step(*act(self._observation, index)) for index in range(length)]
        return jax.tree.map(lambda *arrays: np.stack(arrays, axis=1), *steps)

    def play(
        self, policy: Callable[[Observation], Any], seeds: Sequence[int], limit: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Plays an episode of up to `limit` steps for each seed: returns, lengths, which ended."""
        rounds = []
        for start in range(0, len(seeds), self.count):
            self.reset(np.resize(seeds[start : start + self.count], self.count).tolist())
            returns, lengths = np.zeros((2, self.count))
            ended = np.zeros(self.count, bool)
            while not ended.all() and lengths.max() < limit:
                seen = self._step(None, policy(self._observation))
                returns += np.where(ended, 0, seen.reward)
                lengths += ~ended
                ended |= seen.terminated | seen.truncated
            rounds.append((returns, lengths, ended))
        returns, lengths, ended = (
            np.concatenate(x)[: len(seeds)] for x in zip(*rounds, strict=True)
        )
        return returns, lengths, ended

    def close(self) -> None:
        """Ends the environments, and their processes."""
        deadline = threading.Timer(_SECONDS_TO_CLOSE, self._kill)
        deadline.start()
        try:
            with contextlib.suppress(OSError, EOFError):  # One may have died already.
                self._vector.close()
        finally:
            deadline.cancel()
            self._kill()
            atexit.unregister(self._kill)

    def _kill(self) -> None:
        for process in self._processes:
            process.kill()

    def _step(self, action: Any, own_action: Any) -> Transitions:
        space = self._vector.single_action_space
        with self._blamed():
            after, reward, terminated, truncated, _ = self._vector.step(
                np.array(own_action, space.dtype)
            )
            after = self._split(after)
        for what, arrays in (("reward", [reward]), ("observation", after)):
            if not all(np.isfinite(array).all() for array in arrays):
                raise RunError(
                    f"{self._name} returned a value that is not finite as its {what}. Earlier "
                    "checkpoints are kept."
                )
        reward = reward.astype(jax.dtypes.canonicalize_dtype(float))
        seen = Transitions(
            self._observation, action, reward, after, terminated, truncated, self._first
        )
        self._observation, self._first = after, terminated | truncated
        if self._first.any():
            with self._blamed():
                restarted = self._vector.reset(options={"reset_mask": self._first.copy()})[0]
            self._observation = self._split(restarted)
        return seen

    def _split(self, observation: Any) -> Observation:
        return spaces.split(self._vector.single_observation_space, observation, (self.count,))

    @contextlib.contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError) as error:
            raise RunError(
                f"A process that stepped {self._name} has died. Earlier checkpoints are kept; "
                "without env.subprocesses, its error would show here."
            ) from error


@contextlib.contextmanager
def _deaf_children() -> Iterator[None]:
    """Processes that start inside get no SIGINT or SIGTERM, which come to a whole process group.

    The trainer needs them to finish its step and save. They end when it closes their pipes.
    """
    resource_tracker.ensure_running()  # Starting that would unblock the signals again.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
