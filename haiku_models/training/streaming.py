"""Batches of examples that stay on the host, read ahead by workers and sent ahead to the devices.

The order is the same as for data on the devices, so a run does not depend on where its data is.

Axes: S seeds, B rows of the global batch.
"""

import collections
import concurrent.futures
import inspect
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from haiku_models.data import workers
from haiku_models.errors import UsageError, listing
from haiku_models.training import program, shuffling
from haiku_models.training.state import PyTree

_BATCHES_AHEAD = 2


class Stream(NamedTuple):
    """Examples by index.

    Attributes:
      size: how many examples there are.
      read: maps an index to that example's arrays. It is called by the workers, with a generator
        that depends on the seed, the step and the row alone.
      workers: how many threads, or processes.
      in_processes: whether to use processes, on Linux. Each then gets a pickled copy of `read`,
        which must return a flat dict of arrays, with the same shapes and types for every example.
    """

    size: int
    read: Callable[[int, np.random.Generator], PyTree]
    workers: int = 1
    in_processes: bool = False


def as_stream(given: Any) -> Stream:
    """Takes a `Stream` or its fields as a tuple, whose function may take the index alone."""
    if not isinstance(given, tuple) or len(given) < 2 or not callable(given[1]):
        raise UsageError(
            "training_stream: expected Stream(size, read), where read(index, rng) returns one "
            f"example; got a {type(given).__name__}."
        )
    stream = Stream(*given)
    if _takes_a_generator(stream.read, is_declared=isinstance(given, Stream)):
        return stream
    return stream._replace(read=lambda index, rng: given[1](index))


def _takes_a_generator(read: Callable[..., PyTree], *, is_declared: bool) -> bool:
    """Whether to pass `rng`: to a `Stream`'s function if it fits, to a tuple's if it asks."""
    try:
        bound = inspect.signature(read).bind(0, None)
    except (TypeError, ValueError):  # A list's `__getitem__` has no signature.
        return False
    second = bound.signature.parameters[list(bound.arguments)[-1]]
    return is_declared or second.default is second.empty or second.name == "rng"


def with_seed_axis(batch: PyTree, seeds: int, row_counts: Collection[int]) -> PyTree:
    """Returns [S, rows, ...] from a batch of that shape, or of [rows, ...] for all seeds alike."""
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(batch)]
    if all(len(shape) > 1 and shape[0] == seeds and shape[1] in row_counts for shape in shapes):
        return batch
    if all(shape and shape[0] in row_counts for shape in shapes):
        return jax.tree.map(lambda leaf: np.stack([leaf] * seeds), batch)
    rows = max(row_counts)
    raise UsageError(
        f"batch_source: expected arrays [{rows}, ...] or [{seeds}, {rows}, ...], by batch_size and "
        f"seeds; got {listing([list(shape) for shape in shapes])}."
    )


class Prefetcher:
    """Returns any step's batch, and is quick when it is asked for one step after another.

    Args:
      stream: the examples.
      seeds: S whole numbers.
      batch_size: B.
      host: this host's index and the number of hosts, by default JAX's. It reads only its rows.
    """

    def __init__(
        self,
        stream: Stream,
        seeds: Sequence[int],
        batch_size: int,
        host: tuple[int, int] | None = None,
    ) -> None:
        index, count = host or (jax.process_index(), jax.process_count())
        self.stream = stream
        self._seeds = seeds
        self._keys = [program.shuffle_keys(seed) for seed in seeds]
        self._batch_size = batch_size
        self._rows = np.split(np.arange(batch_size, dtype=np.uint32), count)[index]
        self._lock = threading.Lock()
        self._workers: workers.Threads | workers.Processes | None = None
        self._ahead: collections.deque[tuple[int, Callable[[], Any]]] = collections.deque()

    def __call__(self, step: int) -> PyTree:
        """Returns arrays [S, this host's rows, ...]. A reader's error is raised as it is."""
        with self._lock:
            if self._ahead and self._ahead[0][0] != step:
                self._ahead.clear()
            while len(self._ahead) <= _BATCHES_AHEAD:
                following = step + len(self._ahead)
                self._ahead.append((following, self._start(following)))
            _, result = self._ahead.popleft()
        shape = len(self._seeds), len(self._rows)
        return jax.tree.map(lambda array: array.reshape(*shape, *array.shape[1:]), result())

    def close(self) -> None:
        """Stops the workers."""
        with self._lock:
            if self._workers is not None:
                self._workers.close()
            self._workers = None
            self._ahead.clear()

    def _start(self, step: int) -> Callable[[], Any]:
        stream = self.stream
        if self._workers is None:
            if stream.in_processes and workers.HAS_PROCESSES:
                self._workers = workers.Processes(stream.read, stream.workers)
            else:
                self._workers = workers.Threads(stream.read, stream.workers, _stacked)
        first = step * self._batch_size % shuffling.MAX_EXAMPLES_SEEN
        positions = np.uint32(first) + self._rows
        orders = [
            workers.Order(int(index), [seed, step, int(row)])
            for seed, keys in zip(self._seeds, self._keys, strict=True)
            for index, row in zip(
                shuffling.example_indices(keys, positions, stream.size), self._rows, strict=True
            )
        ]
        return self._workers.start(orders)


class Feeder:
    """Sends the next step's batch to the devices while they work on the current step.

    Args:
      place: maps a step to its batch on the devices. It must depend on the step alone.
    """

    def __init__(self, place: Callable[[int], PyTree]) -> None:
        self._place = place
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "feeder")
        self._next: tuple[int, concurrent.futures.Future[PyTree]] | None = None

    def __call__(self, step: int) -> PyTree:
        """Returns `place(step)`."""
        if self._next is None or self._next[0] != step:
            self._next = step, self._thread.submit(self._place, step)
        _, wanted = self._next
        self._next = step + 1, self._thread.submit(self._place, step + 1)
        return wanted.result()

    def close(self) -> None:
        """Waits for the batch that is on its way, and drops it."""
        if self._next is not None:
            concurrent.futures.wait([self._next[1]])
        self._next = None


def _stacked(examples: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *arrays: np.stack(arrays), *examples)
