"""Running code that was written for jaxline and for older JAX.

This package is a pytest plugin too: `pytest -p haiku_models.compat` patches before any test.
Its functions import JAX only when they are called, so that `--help` stays quick.
"""

import importlib
from collections.abc import Sequence
from typing import Any


def mend_kfac() -> None:
    """Lets kfac-jax 0.0.8 replay a jaxpr, whose equations JAX binds differently since 0.9.2."""

    def evaluate(equation: Any, inputs: Sequence[Any]) -> list[Any]:
        primitive = equation.primitive
        outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
        return list(outputs) if primitive.multiple_results else [outputs]

    vars(importlib.import_module("kfac_jax._src.tag_graph_matcher"))["eval_jaxpr_eqn"] = evaluate


def pytest_configure() -> None:
    """Applies every patch, and has the launcher stand in for `jaxline.platform`."""
    from haiku_models.compat import patches

    patches.apply()
    patches.restore_legacy_names()
    importlib.import_module("haiku_models.platform")
