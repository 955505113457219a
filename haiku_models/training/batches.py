"""The training data in any of its four forms, and the batches that come from the host.

Axes: N examples, S seeds, B rows of the global batch.
"""

import abc
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from haiku_models.errors import UsageError
from haiku_models.hardware import hosts
from haiku_models.runs import trees
from haiku_models.training import streaming
from haiku_models.training.program import Sampler
from haiku_models.training.state import PyTree, Weights
from haiku_models.training.streaming import Prefetcher, Stream

NewestWeights = Callable[[], Weights]
"""Waits for the last update, and returns all seeds' weights [S, ...]."""


class Interaction(abc.ABC):
    """Batches that depend on the weights and on earlier steps, as an environment's rollouts do."""

    @abc.abstractmethod
    def collect(self, step: int, newest: NewestWeights, hyper: Mapping[str, Any]) -> PyTree:
        """Returns a step's batch [S, B, ...]."""

    @abc.abstractmethod
    def snapshot(self) -> trees.Nested:
        """Returns, for a checkpoint, whatever is kept from step to step."""

    @abc.abstractmethod
    def restore(self, snapshot: Mapping[str, Any], newest: NewestWeights) -> None:
        """Restores a `snapshot`, just before the next batch is asked for."""


BatchSource = Callable[[int], PyTree] | Interaction


class TrainingSet(NamedTuple):
    """One of the four is set. `Experiment`'s hooks for the training data describe each."""

    arrays: PyTree = None
    stream: Stream | None = None
    sampler: Sampler | None = None
    source: BatchSource | None = None
    size: int = 0  # how many examples make an epoch, where a `source` has epochs


class Batches:
    """A checked `TrainingSet`, with the workers that read a stream ahead.

    Attributes:
      arrays: the training examples [N, ...], if they are arrays.
      on_devices: what `Program` keeps on the devices, if anything.
      from_host: what gives each step's batch on the host, if anything.
      size: how many examples make an epoch, or 0 if there is no data set.
    """

    def __init__(self, data: TrainingSet, seeds: Sequence[int], batch_size: int) -> None:
        sizes = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(data.arrays)}
        if data.arrays is not None and (len(sizes) != 1 or sizes & {(), (0,)}):
            shapes = jax.tree.map(np.shape, data.arrays)
            raise ValueError(f"training_data: expected arrays [N, ...] of one N, got {shapes}.")
        self._stream = None if data.stream is None else streaming.as_stream(data.stream)
        self._seeds = seeds
        self._batch_size = batch_size
        self._peeked: PyTree = None
        self.arrays = data.arrays
        self.on_devices = data.sampler or data.arrays
        self.from_host = data.source
        if self._stream and not data.source:
            self.from_host = Prefetcher(self._stream, seeds, batch_size)
        counted = data.sampler or self._stream
        self.size: int = sizes.pop()[0] if sizes else counted.size if counted else data.size

    def digest(self) -> str:
        """Hashes the arrays."""
        digest = hashlib.sha256()
        for path, array in trees.items(trees.to_nested({"data": self.arrays})):
            digest.update(f"{path}{array.shape}{array.dtype}".encode())
            digest.update(np.ascontiguousarray(array).tobytes())
        return digest.hexdigest()

    @functools.cached_property
    def example(self) -> PyTree:
        """Two training examples, for their shapes."""
        if self.arrays is not None:
            return jax.tree.map(lambda array: array[:2], self.arrays)
        if self._stream is not None:
            example = self._stream.read(0, np.random.default_rng(0))
            return jax.tree.map(lambda array: np.stack([array] * 2), example)
        if callable(self.from_host):
            self._peeked = self.read(0)
            return jax.tree.map(lambda array: array[0, :2], self._peeked)
        raise UsageError(
            "experiment: define training_data, training_stream or batch_source; or with a "
            "sampler, example_inputs."
        )

    def read(self, step: int) -> PyTree:
        """Returns a step's batch [S, rows, ...] from a stream or a function; otherwise None."""
        if step == 0 and self._peeked is not None:  # A source is asked for each step only once.
            batch = self._peeked
            self._peeked = None
            return batch
        if not callable(self.from_host):
            return None
        row_counts = self._batch_size, self._batch_size // hosts.count()
        return streaming.with_seed_axis(self.from_host(step), len(self._seeds), row_counts)

    def close(self) -> None:
        """Ends the workers that read ahead."""
        if isinstance(self.from_host, Prefetcher):
            self.from_host.close()
