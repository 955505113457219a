"""Batches of examples that stay on the host, read ahead in threads by Grain.

The order is the one that data on the devices has, so a run does not depend on where its data is.

Axes: S seeds, B rows of the global batch.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from haiku_models.errors import UsageError, listing
from haiku_models.training import program, shuffling
from haiku_models.training.state import PyTree

_BATCHES_AHEAD = 2


class Stream(NamedTuple):
    """Examples by index.

    Attributes:
      size: how many there are.
      read: maps an index to that example's arrays. It is called in threads, with a generator that
        depends on the seed, the step and the row alone.
      workers: how many threads.
    """

    size: int
    read: Callable[[int, np.random.Generator], PyTree]
    workers: int = 1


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
    """A `Stream` declares that its function does, if it can. A pair's must ask for one."""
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
      host: which of how many hosts this is; by default JAX's. It reads only its own share of rows.
    """

    def __init__(
        self,
        stream: Stream,
        seeds: Sequence[int],
        batch_size: int,
        host: tuple[int, int] | None = None,
    ) -> None:
        index, count = host or (jax.process_index(), jax.process_count())
        self.stream, self._seeds, self._batch_size = stream, seeds, batch_size
        self._rows = np.split(np.arange(batch_size, dtype=np.uint32), count)[index]
        self._examples: Any = None
        self._next_step: int | None = None

    def __call__(self, step: int) -> PyTree:
        """Returns arrays [S, this host's rows, ...]."""
        if step != self._next_step:
            self.close()
            self._examples = self._from(step)
        self._next_step = None
        shape = len(self._seeds), len(self._rows)
        examples = [next(self._examples) for _ in range(shape[0] * shape[1])]
        if failed := [example for example in examples if isinstance(example, Exception)]:
            raise failed[0]
        self._next_step = step + 1
        return jax.tree.map(lambda *xs: np.stack(xs).reshape(*shape, *np.shape(xs[0])), *examples)

    def close(self) -> None:
        """Stops the threads."""
        if self._examples is not None:
            self._examples.close()
        self._examples = self._next_step = None

    def _from(self, first_step: int) -> Any:
        import grain  # Takes about a second to import.

        keys = [program.shuffle_keys(seed) for seed in self._seeds]
        shape = shuffling.MAX_EXAMPLES_SEEN // self._batch_size, len(keys), len(self._rows)

        @functools.lru_cache(maxsize=2 * _BATCHES_AHEAD * len(keys))
        def indices(step: int, seed: int) -> np.ndarray:
            positions = np.uint32(step * self._batch_size) + self._rows
            return shuffling.example_indices(keys[seed], positions, self.stream.size)

        def read(position: int) -> Any:
            step, seed, row = map(int, np.unravel_index(position, shape))
            rng = np.random.default_rng([self._seeds[seed], step, int(self._rows[row])])
            try:
                return self.stream.read(int(indices(step, seed)[row]), rng)
            except Exception as error:  # Raised as it is, and only if its batch is needed.
                return error

        each = shape[1] * shape[2]
        ahead = max(_BATCHES_AHEAD * each, self.stream.workers)
        examples = grain.MapDataset.range(first_step * each, shape[0] * each).map(read)
        return iter(examples.to_iter_dataset(grain.ReadOptions(self.stream.workers, ahead)))
