"""A table's encoding and its targets' decoding once more, in JAX, for an exported program.

Axes: B rows, F features, D encoded inputs, T targets.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.data.tables import targets
from haiku_models.data.tables.encoder import TableEncoder
from haiku_models.data.tables.features import CategoryFeature, DateFeature
from haiku_models.tasks import regression

_MEANINGS = {
    "number": "the number, or NaN if it is missing",
    "date": "days since 1970-01-01, or NaN if it is missing",
    "category": "an index into `values`, or -1 for any other",
}
_INVERSES: dict[str, Callable[[jax.Array], jax.Array]] = {
    "none": lambda z: z,
    "log": jnp.exp,
    "log1p": lambda z: jnp.expm1(jnp.maximum(z, 0)),
    "logit": lambda z: jnp.clip((jax.nn.sigmoid(z) - targets.EDGE) / (1 - 2 * targets.EDGE), 0, 1),
}


def columns(encoder: TableEncoder) -> list[dict[str, Any]]:
    """Says what each of the F raw values is. They are in the training table's order."""
    return [
        {"name": feature.name, "give": _MEANINGS[feature.kind]}
        | ({"values": feature.values} if isinstance(feature, CategoryFeature) else {})
        for feature in sorted(encoder.features, key=lambda f: encoder.columns.index(f.name))
    ]


def encode(encoder: TableEncoder, raw: jax.Array) -> jax.Array:
    """Maps raw values [B, F] to what `encoder.encode` gives, [B, D]."""
    continuous, flags = [], []
    places = {name: index for index, name in enumerate(encoder.layouts[0])}
    for feature in encoder.features:
        x = raw[:, places[feature.name], None]
        if isinstance(feature, CategoryFeature):
            one_hot = x == jnp.arange(len(feature.values))[None]
            centred = one_hot - jnp.array([feature.shares])
            flags.append(jnp.where(one_hot.any(axis=1, keepdims=True), centred, 0))
            continue
        missing = ~jnp.isfinite(x)
        x = jnp.where(missing, feature.median, x)
        squashed = jnp.arcsinh((x - feature.median) / (2 * feature.spread))
        continuous.append((squashed - feature.mean) / feature.std)
        if isinstance(feature, DateFeature):
            periods = jnp.array([feature.periods], x.dtype)
            angles = 2 * np.pi * (x % periods) / periods
            continuous += [jnp.sin(angles), jnp.cos(angles) - 1]
        flags += [missing - feature.missing_share] if feature.missing_share else []
    return jnp.concatenate(continuous + flags, axis=1).astype(raw.dtype)


def numbers(target: targets.NumberTargets, mean: jax.Array, variance: jax.Array) -> dict[str, Any]:
    """Maps Gaussians [B, T] on the model's scale to `predict`'s columns, each [B, T]."""
    low, high = target.bounds

    def at(deviations: float | jax.Array) -> jax.Array:
        encoded = mean + deviations * jnp.sqrt(variance)
        line = encoded * jnp.array([target.scale]) + jnp.array([target.center])
        return low + (high - low) * _INVERSES[target.transform](line)

    weights = (regression.NODE_WEIGHTS / regression.NODE_WEIGHTS.sum())[:, None, None]
    values = jax.vmap(at)(jnp.asarray(regression.NODES)) - at(0)[None]
    spread = values - (values * weights).sum(axis=0, keepdims=True)
    std = jnp.sqrt((spread**2 * weights).sum(axis=0))
    return {"prediction": at(0), "std": std, "lower": at(-regression.Z), "upper": at(regression.Z)}


def classes(probabilities: jax.Array) -> dict[str, jax.Array]:
    """The likeliest class's index [B], and every class's probability [B, K]."""
    return {"prediction": probabilities.argmax(axis=1), "probabilities": probabilities}
