"""What spares time both in pytest's process and in the processes that processes.py forks."""

import functools

import jax
from jax._src.interpreters import mlir

from haiku_models.cli import startup
from haiku_models.templates import markup
from haiku_models.training import devices


def trace_quickly():
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Only a profiler would show them.
    mlir.make_ir_context = functools.cache(mlir.make_ir_context)  # a third of a small lowering
    devices.FOR_ONE_CALL["xla_backend_optimization_level"] = 0  # Models here are small.
    startup.collect_rarely()


def caption_only(title, note, draw, wide=False):
    """Stands in for `charts.figure` where no test reads the report: a chart takes 50 ms."""
    return markup.tag("figure", markup.tag("figcaption", title, note))
