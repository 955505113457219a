"""Reading a batch's examples side by side, in threads or in processes.

The GIL limits threads to a few cores' work. Processes write their examples
straight into the batch's memory, so that the trainer's process copies nothing.

Axes: N examples of a batch.
"""

import concurrent.futures
import mmap
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from haiku_models.errors import RunError

HAS_PROCESSES = hasattr(os, "memfd_create")
Read = Callable[[int, np.random.Generator], Any]

_read: Read  # set in each worker process


class Order(NamedTuple):
    """Which example to read, and the seed of its generator."""

    example: int
    seed: Sequence[int]


class Threads:
    """`count` threads that call `read`. `stack` makes a batch of a list of the results."""

    def __init__(self, read: Read, count: int, stack: Callable[[list[Any]], Any]) -> None:
        self._read = read
        self._count = count
        self._stack = stack
        self._pool = concurrent.futures.ThreadPoolExecutor(count, "reader")

    def start(self, orders: Sequence[Order]) -> Callable[[], Any]:
        """Starts reading a batch. Returns a function that waits for the batch."""
        parts = _slices(len(orders), self._count)
        futures = [self._pool.submit(_examples, self._read, orders[part]) for part in parts]
        return lambda: self._stack([example for future in futures for example in future.result()])

    def close(self) -> None:
        """Drops the work that has not begun."""
        self._pool.shutdown(cancel_futures=True)


class Processes:
    """As `Threads`, for a `read` that returns a dict of arrays."""

    def __init__(self, read: Read, count: int) -> None:
        # loky's processes do not import the user's script again, and need no fork beside JAX.
        from joblib.externals import loky

        self._read = read
        self._count = count
        self._like: dict[str, np.ndarray] = {}
        self._pool = loky.ProcessPoolExecutor(
            count,
            initializer=_init_worker,
            initargs=(read, os.getpid()),
            env={"JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        )

    def start(self, orders: Sequence[Order]) -> Callable[[], dict[str, np.ndarray]]:
        """Starts reading a batch. Returns a function that waits for the arrays [N, ...]."""
        if not self._like:  # One example shows the arrays' shapes and types.
            (first,) = _examples(self._read, orders[:1])
            self._like = {name: np.asarray(array) for name, array in first.items()}
        shared = {name: _SharedArray(like, len(orders)) for name, like in self._like.items()}
        places = {name: buffer.place for name, buffer in shared.items()}
        futures = []
        try:
            for part in _slices(len(orders), self._count):
                futures.append(self._pool.submit(_write, orders[part], places, part.start))
                futures[-1].add_done_callback(lambda _, kept=shared: None)  # keeps `shared`
        except concurrent.futures.BrokenExecutor as error:
            raise _worker_died() from error

        def result() -> dict[str, np.ndarray]:
            try:
                for future in futures:
                    future.result()
            except concurrent.futures.BrokenExecutor as error:
                raise _worker_died() from error
            return {name: buffer.array for name, buffer in shared.items()}

        return result

    def close(self) -> None:
        """Kills the processes."""
        self._pool.shutdown(kill_workers=True)


class _Location(NamedTuple):
    path: str
    shape: tuple[int, ...]  # of one example
    dtype: np.dtype


class _SharedArray:
    """An array [N, ...] in an anonymous memory file, so that a killed process leaves nothing."""

    def __init__(self, like: np.ndarray, count: int) -> None:
        self._descriptor = os.memfd_create("batch")
        size = max(count * like.nbytes, 1)
        os.ftruncate(self._descriptor, size)
        self.array = np.ndarray((count, *like.shape), like.dtype, mmap.mmap(self._descriptor, size))
        self.place = _Location(f"/proc/{os.getpid()}/fd/{self._descriptor}", like.shape, like.dtype)

    def __del__(self) -> None:
        os.close(self._descriptor)


def _slices(size: int, count: int) -> list[slice]:
    length = -(-size // count)
    return [slice(start, start + length) for start in range(0, size, length)]


def _examples(read: Read, orders: Sequence[Order]) -> list[Any]:
    return [read(order.example, np.random.default_rng(order.seed)) for order in orders]


def _worker_died() -> RunError:
    return RunError(
        "A process that reads examples has died, perhaps for lack of memory. Lower data.workers, "
        "and the same command resumes."
    )


def _init_worker(read: Read, parent: int) -> None:
    """Ignores signals to the job: the trainer needs batches until it has saved a checkpoint."""
    global _read
    _read = read
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)

    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(0)

    threading.Thread(target=follow_parent, daemon=True).start()


def _write(orders: Sequence[Order], places: Mapping[str, _Location], start: int) -> None:
    examples = _examples(_read, orders)
    for name, place in places.items():
        arrays = [np.asarray(example[name]) for example in examples]
        for order, array in zip(orders, arrays, strict=True):
            if (array.shape, array.dtype) != (place.shape, place.dtype):
                raise ValueError(
                    f"training_stream: expected {name} to be {place.dtype}{list(place.shape)} in "
                    f"every example, got {array.dtype}{list(array.shape)} in {order.example}."
                )
        with Path(place.path).open("r+b") as file:
            file.seek(start * arrays[0].nbytes)
            file.writelines(np.ascontiguousarray(array).data for array in arrays)
