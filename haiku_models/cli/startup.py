"""Settings of the Python interpreter that make a command start sooner.

Only a command that has the process to itself may change them.
"""

import argparse
import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")


def collect_rarely() -> None:
    """Importing, tracing and reading rows make many objects, and few cycles."""
    gc.set_threshold(100_000, 20, 20)


@contextlib.contextmanager
def importing_libraries(arguments: argparse.Namespace) -> Iterator[None]:
    """Keeps what is imported inside out of the garbage collector's sight, for good.

    Searching the libraries' objects, as they are made and again at exit, would take most of a
    second. A user's code must be loaded later, so that its objects are still finalised.
    """
    if not arguments.owns_process:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def in_a_large_frame(function: Callable[[], T]) -> T:
    """Calls `function` with a megabyte of Python's stack to spare.

    Python maps and unmaps memory whenever a call crosses the end of its 16 KB chunk of frames, as
    the deep calls of JAX's tracing do all the time. A larger frame gets a larger chunk.
    """
    return function()


in_a_large_frame.__code__ = in_a_large_frame.__code__.replace(co_stacksize=2**17)
