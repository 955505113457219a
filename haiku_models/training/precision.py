"""The floating-point types of a run."""

import contextlib
from collections.abc import Iterator
from typing import Any, Self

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
_FAST_PRODUCTS = {"gpu": "float16", "tpu": "bfloat16"}  # TensorFloat-32 has float16's digits.


class Precision:
    """A jmp policy by name. In half precision, parameters and losses stay float32."""

    def __init__(self, name: str, matmul: str | None = None) -> None:
        check_choice("precision", name, _POLICIES)
        if matmul is not None:
            check_choice("matmul_precision", matmul, ("default", "highest"))
        self.name = name
        self.matmul = matmul
        self.policy = jmp.get_policy(_POLICIES[name])
        self.dtype = np.dtype(self.policy.param_dtype)
        self.scales_loss = name == "float16"  # Small gradients would otherwise round to zero.

    @classmethod
    def from_config(cls, config: Any) -> Self:
        """Reads an experiment's `precision` and `matmul_precision`."""
        return cls(config.precision, config.get("matmul_precision"))

    def require_full(self, learner: str) -> None:
        """Refuses half precision for a `learner`, such as "a GLN", that cannot use it."""
        expected = f"float32 or float64 for {learner}"
        require(self.name in ("float32", "float64"), "precision", expected, self.name)

    def coarsest(self, platform: str) -> np.dtype:
        """The dtype with as few digits as the least precise matrix product on a platform."""
        dtype = np.dtype(self.policy.compute_dtype)
        if dtype == np.float32 and self.matmul != "highest":
            return np.dtype(_FAST_PRODUCTS.get(platform, dtype))
        return dtype

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Sets JAX's 64-bit mode and matmul precision, for this thread."""
        matmul = self.matmul or jax.default_matmul_precision.value
        with jax.enable_x64(self.name == "float64"), jax.default_matmul_precision(matmul):
            yield
