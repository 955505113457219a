"""BYOL's two random views of each image, made on the device (Grill et al. 2020, appendix B).

Colour changes are defined as torchvision and Pillow define them. Inside, images are planes from 0
to 1, since a CPU is slow along an axis of three channels.

Axes: B batch, H height, W width, C channels, S the side of a view.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import random

from haiku_models.data.images.views import LUMA, MOST_STRETCH
from haiku_models.errors import require

_JITTER = (0.4, 0.4, 0.2, 0.1)  # brightness, contrast, saturation, hue
_JITTERED = 0.8
_GREY = 0.2
_BLURRED = (1.0, 0.1)  # the chance in each view
_SOLARISED = (0.0, 0.2)
_SIGMAS = (0.1, 2.0)


@dataclasses.dataclass(frozen=True)
class Views:
    """The `views` section of a recipe. docs/byol.md explains each key."""

    size: int | None = None
    least_area: float = 0.08
    flip: bool | None = None
    colour: float = 1.0
    blur: bool = True

    def __post_init__(self) -> None:
        require(self.size is None or self.size >= 1, "views.size", "1 or more", self.size)
        require(0 < self.least_area <= 1, "views.least_area", "above 0, up to 1", self.least_area)
        require(0 <= self.colour <= 2.5, "views.colour", "0 to 2.5", self.colour)

    def __call__(
        self,
        key: jax.Array,
        rows: jax.Array,
        images: jax.Array,
        black: float = 0,
        white: float = 255,
    ) -> jax.Array:
        """Maps pixels [B, H, W, C] to [B, 2, S, S, C]. Draws depend on `key` and the global row."""

        def both(row: jax.Array, image: jax.Array) -> jax.Array:
            planes = (jnp.moveaxis(image, 2, 0).astype(jnp.float32) - black) / (white - black)
            chances = jnp.array([_BLURRED, _SOLARISED], jnp.float32).T
            keys = random.split(random.fold_in(key, row))
            return jax.vmap(self._view, (0, 0, None))(keys, chances, planes)

        return black + (white - black) * jnp.moveaxis(jax.vmap(both)(rows, images), 2, 4)

    def _view(self, key: jax.Array, chances: jax.Array, x: jax.Array) -> jax.Array:
        draws = random.uniform(key, (18,), jnp.float32)
        (mirror, jitters, greys, blurs, solarises, sigma) = draws[:6]
        rest = draws[6:].reshape(3, 4)
        # Grey images are often of writing, which a mirror changes.
        flips = len(x) > 1 if self.flip is None else self.flip
        box = _box(rest[0], x.shape[1], x.shape[2], self.least_area)
        x = resized(x, box, self.size or min(x.shape[1:]), flips & (mirror < 0.5))
        if self.colour:
            changes = (2 * rest[1] - 1) * self.colour * jnp.array(_JITTER, x.dtype)
            x = jittered(x, changes * (jitters < _JITTERED), jnp.argsort(rest[2]))
            x = jnp.where(greys < _GREY, _grey(x), x)
        if self.blur:
            sigma = _SIGMAS[0] + sigma * (_SIGMAS[1] - _SIGMAS[0])
            x = blurred(x, jnp.where(blurs < chances[0], sigma, 1e-3))
        return jnp.where((solarises < chances[1]) & (x >= 0.5), 1 - x, x) if self.colour else x


def _box(draws: jax.Array, height: int, width: int, least_area: float) -> jax.Array:
    """Top, left, height and width, from four uniform numbers. What would stick out is cut off."""
    area = height * width * (least_area + draws[0] * (1 - least_area))
    stretch = jnp.exp((draws[1] - 0.5) * math.log(MOST_STRETCH))
    whole = jnp.array([height, width], draws.dtype)
    sides = jnp.minimum(jnp.sqrt(area) * jnp.stack([1 / stretch, stretch]), whole)
    return jnp.concatenate([draws[2:] * (whole - sides), sides])


def resized(x: jax.Array, box: jax.Array, side: int, mirror: jax.Array | bool) -> jax.Array:
    """Resamples a `box` of [C, H, W] to [C, S, S], bicubically."""

    def matrix(length: int, start: jax.Array, extent: jax.Array) -> jax.Array:
        scale = side / extent[None]
        identity = jnp.eye(length, dtype=x.dtype)
        return jax.image.scale_and_translate(
            identity, (side, length), (0,), scale, -start * scale, "cubic"
        )

    down = matrix(x.shape[1], *box[::2])
    across = matrix(x.shape[2], *box[1::2])
    return _filtered(x, down, jnp.where(mirror, across[::-1], across)).clip(0, 1)


def blurred(x: jax.Array, sigma: jax.Array) -> jax.Array:
    """Blurs [C, S, S] with a Gaussian, cut off at about a tenth of the side and at the edges."""
    places = jnp.arange(x.shape[1], dtype=x.dtype)
    apart = jnp.abs(places[:, None] - places[None])
    weights = jnp.exp(-((apart / sigma) ** 2) / 2) * (apart <= max(x.shape[1] // 20, 1))
    weights /= weights.sum(axis=1, keepdims=True)
    return _filtered(x, weights, weights)


def jittered(x: jax.Array, changes: jax.Array, order: jax.Array) -> jax.Array:
    """Applies `changes` [4] of brightness, contrast, saturation and hue to [C, S, S], in `order`.

    The first three blend with something, so one form serves them all. Only the hue is costly: it is
    turned once, with the blends on either side of it.
    """

    def blend(x: jax.Array, which: jax.Array, is_due: jax.Array) -> jax.Array:
        grey = _grey(x)
        other = jnp.where(which == 2, grey, (which == 1) * grey.mean())
        return (x + is_due * changes[which] * (x - other)).clip(0, 1)

    hue_place = jnp.argmax(order)
    for place in range(3):
        x = blend(x, order[place], place < hue_place)
    x = _turned(x, changes[3]) if len(x) == len(LUMA) else x
    for place in range(1, 4):
        x = blend(x, order[place], place > hue_place)
    return x


def _turned(x: jax.Array, turn: jax.Array) -> jax.Array:
    """Turns the hue by a share of the colour circle, and keeps HSV's saturation and value."""
    red, green, blue = x
    value = jnp.maximum(jnp.maximum(red, green), blue)
    chroma = value - jnp.minimum(jnp.minimum(red, green), blue)
    sixths = jnp.where(
        value == red,
        green - blue,
        jnp.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma),
    ) / jnp.maximum(chroma, 1e-12)
    places = (sixths + 6 * turn)[None] + jnp.array([5, 3, 1], x.dtype)[:, None, None]
    places -= 6 * jnp.floor(places / 6)
    return value[None] - chroma[None] * jnp.minimum(places, 4 - places).clip(0, 1)


def _grey(x: jax.Array) -> jax.Array:
    if len(x) != len(LUMA):
        return x
    return (LUMA[0] * x[0] + LUMA[1] * x[1] + LUMA[2] * x[2])[None]


def _filtered(x: jax.Array, down: jax.Array, across: jax.Array) -> jax.Array:
    return jnp.einsum("yh,chw,xw->cyx", down, x, across)
