"""Freed memory is kept, until the heap has had to grow past it."""

import json
import platform

import pytest

from support import environment, python

PROGRAM = """
import ctypes, json, pathlib
from haiku_models import heap

libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
resident = []

def note():
    resident.append(int(pathlib.Path("/proc/self/statm").read_text().split()[1]) / 256)

heap.keep_freed_memory()
block = libc.malloc(200 << 20)
heap.trim_if_grown()
ctypes.memset(block, 1, 200 << 20)
libc.malloc(1 << 20)
libc.free(ctypes.c_void_p(block))
heap.trim_if_grown()
note()
libc.malloc(210 << 20)
heap.trim_if_grown()
note()
print(json.dumps(resident))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(("own", "is_kept"), [({}, True), ({"MALLOC_ARENA_MAX": "4"}, False)])
def test_a_hole_that_is_too_small_is_given_back(own, is_kept):
    usual = {k: v for k, v in environment().items() if not k.startswith(("MALLOC_", "GLIBC_"))}
    freed, grown = json.loads(python("-c", PROGRAM, env=usual | own).stdout)
    assert (freed > 200) == is_kept
    assert grown < 100
