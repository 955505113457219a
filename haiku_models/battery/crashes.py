"""Turns a model's exception into a finding: the module, the line, and a known cause."""

import re
import sysconfig
import textwrap
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import haiku as hk
from haiku._src.base import JaxUsageError  # Haiku raises it, but does not export it.

from haiku_models.battery.report import Finding

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib"))
_BATTERY = str(Path(__file__).parent)
_MAX_CHARACTERS = 300

# By the name of JAX's function on the stack. Transforms that call other transforms come first.
_REPLACEMENTS = {
    "fori_loop": ("jax.lax.fori_loop", "hk.fori_loop"),
    "map": ("jax.lax.map", "hk.map"),
    "scan": ("jax.lax.scan", "hk.scan"),
    "while_loop": ("jax.lax.while_loop", "hk.while_loop"),
    "switch": ("jax.lax.switch", "hk.switch"),
    "cond": ("jax.lax.cond", "hk.cond"),
    "fun_remat": ("jax.remat", "hk.remat"),
    "vmap_f": ("jax.vmap", "hk.vmap"),
    "value_and_grad_f": ("jax.grad", "hk.grad"),
}

# By a pattern in the exception's type and message. The first match is used.
_HINTS = {
    "TracerBoolConversionError": (
        "Python's `if`, `while`, `and` and `or` need a value, and a traced array has none yet. "
        "Use jnp.where or hk.cond. Pass a flag such as is_training as a Python bool."
    ),
    "TracerArrayConversionError": (
        "NumPy was given a traced array. Use jax.numpy, and call jnp.asarray on a NumPy table "
        "before indexing it."
    ),
    "NonConcreteBooleanIndexError": (
        "The shape of x[mask] depends on the data. Keep the shape, with jnp.where(mask, x, 0)."
    ),
    "ConcretizationTypeError|TracerIntegerConversionError|Shapes must be 1D": (
        "A traced array was used as a Python number or a shape. Keep it an array, or pass a "
        "Python number in its place."
    ),
    "UnexpectedTracerError|Leaked trace": (
        "An array outlived the transform that traced it. Return it, or keep it with hk.set_state, "
        "not in a global, a cache or an object made outside the function."
    ),
    "unbound axis name": (
        "The model names a device axis. Declare it, as in Case(..., axis_name='i'), and leave its "
        "collectives out while hk.running_init()."
    ),
    "rank_promotion": (
        "An array was broadcast to a higher rank, which turns [B] against [B, 1] into [B, B] "
        "without a word. Add the axes, as in b[None, :], or use jnp.broadcast_to."
    ),
    "NotImplementedError.*bfloat16|nsupported dtype bfloat16": (
        "This operation has no bfloat16 form. Cast to float32 around it."
    ),
    "read-only": "The model writes into its argument. Write `x = x * 2` in place of `x *= 2`.",
    "'numpy.ndarray' object has no attribute": "Call jnp.asarray on the argument first.",
    "Reverse-mode differentiation does not work": (
        "A while loop has no gradient. Use hk.scan for a fixed number of steps, and mask the rest."
    ),
    "No value for .* perhaps set an init function": (
        "State is read before anything makes it. Batch norm must be training during init: pass "
        "`is_training or hk.running_init()`."
    ),
    "must be initialized inside an `hk.transform`|must be used as part of an `hk.transform`": (
        "Construct modules inside the function, and call Haiku only while it runs."
    ),
}


def explain(summary: str, error: BaseException) -> Finding:
    """Describes an exception that came out of a model."""
    frames = list(_frames(error))
    kind = type(error).__name__
    message = textwrap.shorten(str(error).strip().partition("\n")[0], _MAX_CHARACTERS)
    where = line_of(error)
    hints = (hint for pattern, hint in _HINTS.items() if re.search(pattern, f"{kind}: {error}"))
    return Finding(summary, f"{kind}: {message}{where}", _innermost_module(frames), next(hints, ""))


def explain_misuse(summary: str, error: JaxUsageError) -> Finding:
    """Describes a call of Haiku inside a JAX transform."""
    frames = list(_frames(error))
    called = re.search(r"`(hk\.\w+)` has a side effect", str(error))
    used, replacement = _enclosing_transform(frames)
    return Finding(
        summary,
        f"{called[1] if called else 'Haiku'} is called inside {used}, which knows nothing of "
        "Haiku's parameters, state and keys",
        _innermost_module(frames),
        f"Use {replacement} in place of {used}.",
    )


def line_of(error: Any) -> str:
    """The `user_line` at which an exception was raised."""
    frames = reversed(list(_frames(error)))
    return user_line((frame.f_code.co_filename, line) for frame, line in frames)


def user_line(stack: Iterable[tuple[str, int]]) -> str:
    """Formats the first frame of the model's code, innermost first, as " (FILE, line N)"."""
    for file, line in stack:
        if file.startswith(_BATTERY) and Path(file).name == "subject.py":
            break  # The frames further out called the battery.
        if not file.startswith((*_LIBRARIES, _BATTERY, "<frozen")):
            return f" ({Path(file).name}, line {line})"
    return ""


def _frames(error: BaseException) -> Iterator[tuple[FrameType, int]]:
    """Outermost first. Haiku re-raises some of JAX's errors, so the cause's frames follow."""
    yield from traceback.walk_tb(error.__traceback__)
    if type(error.__cause__) is type(error) and error.__cause__ is not None:
        yield from _frames(error.__cause__)


def _innermost_module(frames: list[tuple[FrameType, int]]) -> str | None:
    owners = (frame.f_locals.get("self") for frame, _ in reversed(frames))
    named = (getattr(o, "module_name", None) for o in owners if isinstance(o, hk.Module))
    return next(filter(None, named), None)


def _enclosing_transform(frames: list[tuple[FrameType, int]]) -> tuple[str, str]:
    """Searches the innermost JAX frames, which JAX has filtered from the traceback."""
    names: set[str] = set()
    for frame, _ in traceback.walk_stack(frames[-1][0]):
        module = frame.f_globals.get("__name__", "")
        if module.startswith(("jax._src.lax.control_flow", "jax._src.api", "jax._src.ad_check")):
            names.add(frame.f_code.co_name)
        elif not module.startswith("jax.") and names & _REPLACEMENTS.keys():
            break
    found = (pair for name, pair in _REPLACEMENTS.items() if name in names)
    return next(found, ("jax.jit", "a jit around the whole transformed function"))
