"""LeNet-5 as Izmailov et al. (2021) use it."""

import haiku as hk
import jax

from haiku_models.nets.convolution import Conv2D
from haiku_models.nets.pooling import max_pool


class LeNet(hk.Module):
    """Maps images [B, H, W, C] to logits [B, K]: pooled convolutions, then two linear layers.

    With no `num_classes`, the result is the hidden layer.
    """

    def __init__(
        self,
        num_classes: int | None,
        channels: tuple[int, ...] = (6, 16, 120),
        hidden_size: int = 84,
        name: str = "lenet",
    ) -> None:
        super().__init__(name=name)
        if min(*channels, hidden_size) < 1:
            raise ValueError(f"Expected positive sizes, got {channels} and {hidden_size}.")
        self._num_classes, self._channels, self._hidden_size = num_classes, channels, hidden_size

    def __call__(self, inputs: jax.Array, is_training: bool) -> jax.Array:
        min_side = 2 ** (len(self._channels) + 1) - 1
        if min(inputs.shape[1:3]) < min_side:
            raise ValueError(
                f"lenet: expected images of at least {min_side} by {min_side}, got "
                f"{list(inputs.shape)}. Resize them, or take fewer layers of channels."
            )
        x = inputs
        for index, channels in enumerate(self._channels):
            x = max_pool(jax.nn.relu(Conv2D(channels, 5, name=f"conv_{index}")(x)), 3, 2)
        x = jax.nn.relu(hk.Linear(self._hidden_size, name="hidden")(x.reshape(len(x), -1)))
        return x if self._num_classes is None else hk.Linear(self._num_classes, name="logits")(x)
