"""Records the array at every site, and its gradient, however the model is run.

A traced array passes through a host callback that returns it unchanged. That works inside jit,
vmap, scan and pmap alike, and keeps the record in the order of data flow. It also stops
the compiler from fusing across sites, so recording only locates a fault that is already known.
"""

import collections
import contextlib
import contextvars
import functools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from haiku_models.battery import arrays, sites
from haiku_models.battery.sites import Site

_SHARD: contextvars.ContextVar[Any] = contextvars.ContextVar("shard", default=0)


class Event(NamedTuple):
    """One value at a site.

    Attributes:
      site: where it was recorded.
      backward: whether it is the gradient.
      shard: the index of its device, or of its point among several.
      visit: how many values this site recorded before it, as in a loop.
    """

    site: Site
    backward: bool
    shard: int
    visit: int


Record = dict[Event, np.ndarray]
"""In the order of arrival."""


@contextlib.contextmanager
def shard(index: Any) -> Iterator[None]:
    """Records the events inside as shard `index`, a scalar that may be traced or mapped."""
    token = _SHARD.set(index)
    try:
        yield
    finally:
        _SHARD.reset(token)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Keeps what is traced or run inside out of any record."""
    with shard(None):
        yield


class Recorder:
    """Collects the events of whatever is traced or run under `watching`.

    Args:
      backward: whether to record gradients too. That rules out forward-mode differentiation.
    """

    def __init__(self, backward: bool = True) -> None:
        self._backward = backward
        self._lock = threading.Lock()
        self._record: Record = {}
        self._visits: collections.Counter[tuple[Site, bool, int]] = collections.Counter()

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """A context in which every module's sites are recorded."""
        return sites.visiting(self._tap)

    def take(self) -> Record:
        """Returns the events since the last call. Wait for the run's results first."""
        jax.effects_barrier()
        with self._lock:
            record, self._record = self._record, {}
            self._visits.clear()
        return record

    def _tap(self, site: Site, array: Any) -> Any:
        index = _SHARD.get()
        if index is None or arrays.is_key(array) or not array.size:
            return array
        if getattr(array, "weak_type", False):  # A callback's result would promote differently.
            store: Any = functools.partial(self._store, site, False)
            jax.debug.callback(store, array, index)
            return array
        if _is_traced(index) and not isinstance(array, jax.Array) and site.role == "input":
            return array  # The module may need a concrete array.
        if not (arrays.is_float(array) and _is_traced(array)):
            return self._pass_through(site, False, array, index)

        @jax.custom_jvp
        def forward(value: Any, index: Any) -> Any:
            return self._pass_through(site, False, value, index)

        forward.defjvp(lambda primals, tangents: (forward(*primals), tangents[0]))

        @jax.custom_vjp
        def backward(value: Any, index: Any) -> Any:
            return value

        backward.defvjp(
            lambda value, index: (value, index),
            lambda index, gradient: (self._pass_through(site, True, gradient, index), None),
        )
        array = forward(array, index)
        return backward(array, index) if self._backward else array

    def _pass_through(self, site: Site, backward: bool, array: Any, index: Any) -> Any:
        store = functools.partial(self._store, site, backward)
        if not (_is_traced(array) or _is_traced(index)):
            store(array, index)
            return array
        shape = jax.ShapeDtypeStruct(array.shape, jax.dtypes.canonicalize_dtype(array.dtype))
        return jax.pure_callback(store, shape, array, index, vmap_method="broadcast_all")

    def _store(self, site: Site, backward: bool, array: Any, index: Any) -> np.ndarray:
        array, index = np.array(array), np.array(index)
        mapped = index.min() != index.max()  # Then the outermost vmap is over the shards.
        with self._lock:
            for part, where in zip(array, index, strict=True) if mapped else [(array, index)]:
                key = site, backward, int(where.flat[0])
                self._record[Event(*key, self._visits[key])] = np.asarray(part)
                self._visits[key] += 1
        return array


def _is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)
