"""Having glibc reuse the memory of a CPU's steps.

XLA allocates a step's scratch memory anew at every dispatch, and the kernel would map and zero it
each time: a quarter of a ResNet's step.
"""

import ctypes
import functools
import os
import platform

# M_TRIM_THRESHOLD, M_MMAP_MAX and M_ARENA_MAX. A thread's own arena would map each large block.
_MALLOC_OPTIONS = {-1: 2**31 - 1, -4: 0, -8: 1}
_GROWTH_BYTES = 2**26

_trimmed_at: int | None = None  # where the heap ended then; None unless memory is kept


def keep_freed_memory() -> None:
    """A user's own settings are left alone, and so are the arenas of threads that have begun."""
    global _trimmed_at
    chosen = "GLIBC_TUNABLES" in os.environ or any(key.startswith("MALLOC_") for key in os.environ)
    if _trimmed_at is None and platform.libc_ver()[0] == "glibc" and not chosen:
        for option, value in _MALLOC_OPTIONS.items():
            _libc().mallopt(option, value)
        _trimmed_at = _end()


def trim_if_grown() -> None:
    """Gives the freed memory back, if the heap has had to grow in spite of it.

    An aligned block does not always fit into the hole that it left. Call this just after a
    dispatch, when XLA has taken a new block and has yet to fill it.
    """
    global _trimmed_at
    if _trimmed_at is not None and (end := _end()) > _trimmed_at + _GROWTH_BYTES:
        _trimmed_at = end
        _libc().malloc_trim(0)


def _end() -> int:
    return _libc().sbrk(0)


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.sbrk.argtypes = [ctypes.c_ssize_t]
    libc.sbrk.restype = ctypes.c_size_t
    libc.malloc_trim.argtypes = [ctypes.c_size_t]
    return libc
