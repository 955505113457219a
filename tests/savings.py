"""What spares time both in pytest's process and in the processes that processes.py forks."""

import functools
import gc

import jax
from jax._src.interpreters import mlir

from haiku_models.templates import markup


def trace_quickly():
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Only a profiler would show them.
    mlir.make_ir_context = functools.cache(mlir.make_ir_context)  # a third of a small lowering
    gc.set_threshold(100_000, 20, 20)  # Tracing makes many objects, and JAX's caches keep them.


def in_a_large_frame(function):
    return function()


# Before 3.13, Python maps and unmaps memory whenever a call crosses the end of its 16 KB chunk of
# frames, as JAX's deep stacks do all the time. This frame gets a chunk with a megabyte to spare.
in_a_large_frame.__code__ = in_a_large_frame.__code__.replace(co_stacksize=2**17)


def caption_only(title, note, draw, wide=False):
    """Stands in for `charts.figure` where no test reads the report: a chart takes 50 ms."""
    return markup.tag("figure", markup.tag("figcaption", title, note))
