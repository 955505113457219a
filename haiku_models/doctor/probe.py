"""The part of `doctor` that runs JAX, in a separate process, as a bad library may crash.

Each line of output is JSON: `begin` before each stage, then that stage's `lines` or `error`.
"""

import json
import sys
from collections.abc import Callable, Sequence
from typing import Any

from haiku_models.hardware import backends

CPU_DEVICES = 4
CHECKS = ("convolution", "lstm", "collectives")
# float32 at full precision errs by about 1e-7. TensorFloat-32, which must be off here, by 1e-3.
_ALLOWED = 1e-5
_SETTINGS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_numpy_rank_promotion",
    "jax_numpy_dtype_promotion",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_disable_jit",
    "jax_debug_nans",
)


def compare(computation: Any) -> dict[str, Any]:
    """Returns the largest errors of a `Computation`, as shares of each array's largest value."""
    import numpy as np

    def error(found: Sequence[Any], expected: Sequence[Any]) -> float:
        pairs = zip(map(np.asarray, found), map(np.asarray, expected), strict=True)
        return float(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs]))

    eager = computation.eager()
    compiled = computation.compiled()
    errors = {
        "compiled against NumPy": error(compiled, computation.expected),
        "eager against NumPy": error(eager, computation.expected),
        "compiled against eager": error(compiled, eager),
    }
    text = ", ".join(f"{name} {value:.0e}" for name, value in errors.items())
    if all(value <= _ALLOWED for value in errors.values()):
        return {"lines": {"errors": text}}
    return {"error": f"its numbers are wrong: {text}, where {_ALLOWED:g} is allowed"}


def _settings() -> dict[str, Any]:
    import jax

    values = {name: jax.config.values[name] for name in _SETTINGS}
    return {"lines": {name: str(getattr(value, "value", value)) for name, value in values.items()}}


def _devices(platform: str | None) -> dict[str, Any]:
    devices = backends.start(CPU_DEVICES, platform)
    kinds = [device.device_kind for device in devices]
    text = ", ".join(f"{kinds.count(kind)} x {kind}" for kind in dict.fromkeys(kinds))
    if devices[0].platform == "cpu":
        text += " (made for these checks; --devices=N makes N for a run)"
    return {"lines": {"platform": devices[0].platform, "devices": text}}


def _check(name: str) -> dict[str, Any]:
    import jax

    from haiku_models.doctor import computations

    with jax.default_matmul_precision("highest"), jax.enable_x64(False):
        return compare(getattr(computations, name)())


def _stage(name: str, work: Callable[..., dict[str, Any]], *args: Any) -> bool:
    print(json.dumps({"begin": name}), flush=True)
    try:
        result = work(*args)
    except Exception as error:
        result = {"error": str(error).strip().partition("\n")[0] or type(error).__name__}
    print(json.dumps({"end": name} | result), flush=True)
    return "error" not in result


def main(platform: str | None = None) -> None:
    """Runs each stage. The checks need JAX to have started."""
    if _stage("settings", _settings) and _stage("devices", _devices, platform):
        for name in CHECKS:
            _stage(name, _check, name)


if __name__ == "__main__":
    main(*sys.argv[1:])
