"""The least time that a recipe's step could take here: its products at NumPy's best rate.

limits.py RECIPE SETTINGS_AS_JSON
"""

import json
import math
import os
import sys
import timeit
from typing import Any

# This would hold NumPy to an older processor's kernels, at half the rate.
os.environ.pop("OPENBLAS_CORETYPE", None)

import jax
import numpy as np
from jax.extend import core
from timing import tell

from haiku_models.config import resolve
from haiku_models.launch import job

SIDE = 2048


def flops_a_second() -> float:
    """Of a large float32 matrix product, on all cores."""
    matrix = np.ones((SIDE, SIDE), np.float32)
    return 2 * SIDE**3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=10))


def flops(jaxpr: Any) -> float:
    """Of the matrix products and convolutions. A loop of unknown length counts once."""
    return sum(map(_flops_of, jaxpr.eqns))


def _flops_of(equation: Any) -> float:
    name = equation.primitive.name
    params = equation.params
    if name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        terms = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
        return 2 * terms * equation.outvars[0].aval.size
    if name == "conv_general_dilated":
        kernel = equation.invars[1].aval
        terms = kernel.size / kernel.shape[params["dimension_numbers"].rhs_spec[0]]
        return 2 * terms * equation.outvars[0].aval.size / math.prod(params["lhs_dilation"])
    inner = [flops(jaxpr) for jaxpr in core.jaxprs_in_params(params)]
    # Of a conditional's branches, such as each platform's way to do the same, the cheapest counts.
    return min(inner) if name == "cond" else params.get("length", 1) * sum(inner)


def main(recipe: str, settings: str) -> None:
    """Prints it in seconds."""
    experiment: Any = job.prepare(resolve.resolve(recipe, json.loads(settings))).experiment
    steps, arguments = experiment.trainer.program.blank_call(experiment.trainer.host_batch(0))
    tell(flops(jax.make_jaxpr(steps)(*arguments).jaxpr) / flops_a_second())


if __name__ == "__main__":
    main(*sys.argv[1:])
