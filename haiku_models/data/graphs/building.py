"""Turning many crystals or molecules into graphs: in processes, and cached by content."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from haiku_models.data import cache, parallel
from haiku_models.data.examples import UnreadableError
from haiku_models.data.graphs.store import Graph, Graphs

CHUNK = 256
_LEAST_FOR_PROCESSES = 4 * CHUNK  # Starting processes takes as long as building this many.

Content = bytes | UnreadableError
"""An entry's text, or why it has none."""


class Builder(Protocol):
    """Makes a graph of an entry's text. Its `repr` names all that the result depends on."""

    def __call__(self, content: bytes) -> Graph:
        """Raises `UnreadableError` for a bad entry."""


def chunks(
    builder: Builder, contents: Iterable[Content], count: int, workers: int | None, *, cached: bool
) -> Iterator[Graphs]:
    """Yields the graphs of `count` entries in order, a chunk at a time, with few in memory."""
    import joblib

    method = repr(builder)

    def look_up(chunk: Sequence[Content]) -> tuple[Sequence[Content], str | None, Graphs | None]:
        key = f"{method} {digest(chunk)}" if cached else None
        found = cache.get("graphs", key) if key else None
        return chunk, key, Graphs.from_arrays(found) if found else None

    def rounds() -> Iterator[Graphs]:
        remaining = iter(contents)
        looked_up = map(look_up, iter(lambda: list(itertools.islice(remaining, CHUNK)), []))
        jobs = (workers or parallel.cores()) if count >= _LEAST_FOR_PROCESSES else 1
        # joblib's processes do not import the user's script again, and need no fork beside JAX.
        with joblib.Parallel(jobs, batch_size=1) as pool:
            while batch := list(itertools.islice(looked_up, 8 * jobs)):
                uncached = [chunk for chunk, _, found in batch if found is None]
                work = [joblib.delayed(_build)(builder, chunk) for chunk in uncached]
                built = iter(pool(work) if work else ())
                for _, key, found in batch:
                    graphs = next(built) if found is None else found
                    if key and found is None:
                        cache.put("graphs", key, graphs.to_arrays())
                    yield graphs

    return parallel.tracked(rounds(), count, "Building graphs", size=len)


def digest(contents: Iterable[Content]) -> str:
    """Hashes entries, in order."""
    total = hashlib.sha256()
    for content in contents:
        total.update(hashlib.sha256(content if isinstance(content, bytes) else b"").digest())
        total.update(b"" if isinstance(content, bytes) else str(content).encode(errors="replace"))
    return total.hexdigest()


def _build(builder: Builder, contents: Sequence[Content]) -> Graphs:
    def build_graph(content: Content) -> Graph | str:
        try:
            return builder(content) if isinstance(content, bytes) else str(content)
        except UnreadableError as error:
            return str(error)

    return Graphs.of([build_graph(content) for content in contents])
