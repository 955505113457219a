"""Working through many items on all cores, in order, with a progress bar."""

import collections
import concurrent.futures
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import rich.console
import rich.progress

from haiku_models import findings

logger = findings.logger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")
_SECONDS_BETWEEN_LINES = 10.0


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int, chunk: int = 16
) -> Iterator[Result]:
    """Yields `function` of each item, and holds only a few chunks of results at a time."""
    pending: collections.deque[concurrent.futures.Future[list[Result]]] = collections.deque()
    remaining = iter(items)
    pool = concurrent.futures.ThreadPoolExecutor(workers)
    try:
        while some := list(itertools.islice(remaining, chunk)):
            pending.append(pool.submit(lambda part: list(map(function, part)), some))
            if len(pending) > 2 * workers:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def tracked(
    items: Iterable[Item], total: int, doing: str, size: Callable[[Item], int] = lambda item: 1
) -> Iterator[Item]:
    """Yields items whose sizes add up to `total`, with a progress bar or periodic log lines."""
    if sys.stderr.isatty():
        console = rich.console.Console(stderr=True)
        with rich.progress.Progress(console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(doing, total=total)
            for item in items:
                bar.advance(task, size(item))
                yield item
        return
    done, last_line = 0, time.monotonic()
    for item in items:
        done += size(item)
        if time.monotonic() > last_line + _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            logger.info("%s: %s of %s", doing, f"{done:,}", f"{total:,}")
        yield item
