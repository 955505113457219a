"""The floating-point types of a run."""

import contextlib

import jax
import jmp
import numpy as np

from haiku_models.errors import check_choice, require

_POLICIES = {
    "float32": "params=float32,compute=float32,output=float32",
    "bfloat16": "params=float32,compute=bfloat16,output=float32",
    "float16": "params=float32,compute=float16,output=float32",
    "float64": "params=float64,compute=float64,output=float64",
}


class Precision:
    """A jmp policy by name. In half precision, parameters and losses stay float32."""

    def __init__(self, name: str) -> None:
        check_choice("precision", name, _POLICIES)
        self.name = name
        self.policy = jmp.get_policy(_POLICIES[name])
        self.dtype = np.dtype(self.policy.param_dtype)
        self.scales_loss = name == "float16"  # Small gradients would otherwise round to zero.

    def require_full(self, learner: str) -> None:
        """Refuses half precision for a `learner`, such as "a GLN", that cannot use it."""
        expected = f"float32 or float64 for {learner}"
        require(self.name in ("float32", "float64"), "precision", expected, self.name)

    def scope(self) -> contextlib.AbstractContextManager[object]:
        """Turns JAX's 64-bit mode on or off, for this thread and until the context ends."""
        return jax.enable_x64(self.name == "float64")
