"""Fixtures that spare the tests of nets/ and battery/ much of JAX's compiling."""

import collections
import functools
import gc
import math
import re

import jax
import numpy as np
import pytest
from jax._src import compiler
from jax._src.random import prng

from haiku_models.nets.dropout import scrambled

_NAMES = re.compile(r'^module @\S+|jax\.result_info = "[^"]*"')
_MAX_PROGRAMS = 1500  # Each holds memory mappings, of which Linux allows a process 65,530.


@functools.partial(jax.jit, static_argnums=(1, 2))
def _hashes(key, shape, salt):
    counters = jax.lax.iota(np.uint32, math.prod(shape)).reshape(shape)
    return scrambled(counters * np.uint32(0x9E3779B9) + (key[0] + key[1] * np.uint32(salt)))


_GENERATOR = prng.prngs["threefry2x32"]._replace(
    split=lambda key, shape: _hashes(key, (*shape, 2), 3),
    random_bits=lambda key, width, shape: _hashes(key, tuple(shape), 5).astype(f"uint{width}"),
    fold_in=lambda key, number: _hashes(key + number, (2,), 7),
    name="quick",
    tag="quick",
)


@pytest.fixture
def quick_random_numbers(monkeypatch):
    """Replaces JAX's generator, each use of which is a loop to compile, with a short hash.

    It is for tests that need arbitrary weights and masks, not for tests of a distribution. Typed
    keys that were made before the test keep JAX's generator.
    """
    monkeypatch.setitem(prng.prngs, "threefry2x32", _GENERATOR)


@pytest.fixture(scope="module", autouse=True)
def shared_programs():
    """Programs that differ only in their names, which JAX's caches tell apart, compile once."""
    compile_anew = compiler.compile_or_get_cached
    programs = collections.OrderedDict()

    def compile_once(backend, module, devices, options, callbacks, *rest):
        if callbacks:
            return compile_anew(backend, module, devices, options, callbacks, *rest)
        key = _NAMES.sub("", str(module)), options.SerializeAsString()
        if key not in programs:
            programs[key] = compile_anew(backend, module, devices, options, callbacks, *rest)
        programs.move_to_end(key)
        if len(programs) > _MAX_PROGRAMS:
            programs.popitem(last=False)
        return programs[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "compile_or_get_cached", compile_once)
        yield
    programs.clear()


@pytest.fixture(autouse=True)
def earlier_tests_objects_are_not_searched():
    """`jax.checking_leaks` runs the garbage collector after every trace."""
    gc.collect()
    gc.freeze()
