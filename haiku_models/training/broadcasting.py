"""Catching a loss that sets each row against every other, as [B, 1] minus [B] does.

Its result may have the right shape again, after a mean. So the loss is traced once more, for a
number of rows that no other axis is likely to have, and JAX reports the ranks that it promotes.
"""

import contextlib
import re
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from haiku_models.errors import UsageError
from haiku_models.training.state import PyTree

_ROWS = 1009
_ROWS_AGAINST_ROWS = re.compile(rf"for (\w+) on shapes (?=.*\({_ROWS}, 1\))(?=.*\({_ROWS},\))")


def check(loss: Callable[..., Any], outputs: PyTree, batch: PyTree, rows: int) -> None:
    """Refuses a `loss` of `outputs` and `batch`, of so many `rows`, that broadcasts over rows."""

    def resized(array: Any) -> jax.ShapeDtypeStruct:
        shape = jnp.shape(array)
        shape = (_ROWS, *shape[1:]) if shape[:1] == (rows,) else shape
        return jax.ShapeDtypeStruct(shape, jnp.result_type(array))

    def traces() -> bool:
        with contextlib.suppress(Exception):  # It may also be written for one size of batch.
            jax.eval_shape(lambda *both: loss(*both), *jax.tree.map(resized, (outputs, batch)))
            return True
        return False

    with jax.numpy_rank_promotion("raise"):
        if traces():
            return
    # Without jit, since a jitted function warns only the first time that it is traced.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with jax.numpy_rank_promotion("warn"), jax.disable_jit():
            traces()
    for warning in caught:
        if match := _ROWS_AGAINST_ROWS.search(str(warning.message)):
            raise UsageError(
                f"loss: `{match[1]}` is given shapes [{rows}, 1] and [{rows}], which broadcast to "
                f"[{rows}, {rows}]: every row meets every other row's value. Give both one shape, "
                "as with outputs[:, 0]. For pairs of rows, write x[:, None] and y[None, :]."
            )
