"""What the config's `model` section makes: an agent's torso, and the networks on top of it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ml_collections import ConfigDict

from haiku_models import findings
from haiku_models.config import torso_keys
from haiku_models.errors import UsageError, check_choice
from haiku_models.nets import memory, registry
from haiku_models.nets.control import NATURE_SIDE, NORMS
from haiku_models.rl.agent import Agent
from haiku_models.rl.envs import containers, pictures
from haiku_models.rl.observations import Observations
from haiku_models.rl.torso import Torso

logger = findings.logger(__name__)

_MEMORIES: dict[str, tuple[Any, dict[str, int]]] = {
    "none": (None, {}),
    "gru": (memory.GRU, {"memory_size": 128}),
    "transformer_xl": (
        memory.GatedTransformerXL,
        {"memory_size": 64, "memory_steps": 64, "memory_layers": 2, "memory_heads": 4},
    ),
}


class Model:
    """Builds an agent's networks from the config's `model` section.

    `convolves` is `ControlExperiment.CONVOLVES`. If false, or for a user's network, a lone picture
    goes to the approximators, and is transposed only if its channels are known.
    """

    def __init__(self, section: ConfigDict, convolves: bool) -> None:
        self._name = section.name
        self._convolves = convolves
        torso_settings = torso_keys.among(section, registry.entry(section.name).defaults)
        self._arguments = {k: v for k, v in section.items() if k not in ("name", *torso_settings)}
        self._memory = torso_settings.pop("memory", None) or "none"
        self._convolutions = torso_settings.pop("convolutions", None)
        self._norm = torso_settings.pop("norm", None) or "none"
        self._unit_weights = bool(torso_settings.pop("unit_weights", None))
        self._sizes = {key: value for key, value in torso_settings.items() if value is not None}

    def check(self, agent: type[Agent]) -> None:
        """Refuses a norm or a memory that is unknown, or that does not suit the algorithm."""
        check_choice("model.norm", self._norm, NORMS)
        if self._norm != "none" and self._name not in registry.MODELS:
            logger.warning(
                "model.norm=%s does not reach inside your network, and %s may need it there. Once "
                "it has its own, set model.norm=none.",
                self._norm,
                agent.__name__,
            )
        if self._unit_weights and (self._name != "rl_mlp" or self._norm == "none"):
            raise UsageError("model.unit_weights: needs model.name=rl_mlp, and a model.norm.")
        check_choice("model.memory", self._memory, _MEMORIES)
        if self._memory != "none" and not agent.TAKES_MEMORY:
            raise UsageError(
                f"model.memory: {agent.__name__} learns from single steps, so it can have none. "
                "Use rl_ppo or rl_pqn, or stack frames with a wrapper."
            )
        for key in self._sizes.keys() - _MEMORIES[self._memory][1].keys():
            raise UsageError(f"model.{key}: does nothing with model.memory={self._memory}.")

    def pictures(
        self, space: Any, stacks: Sequence[pictures.Stack | None], channels: str | None
    ) -> tuple[list[pictures.Axes | None], bool]:
        """Returns a new run's `EnvSpec.axes` and `convolved`. `channels` is `env.channels`."""
        parts = [part for _, part in containers.parts(space)]
        pairs = zip(parts, stacks, strict=True)
        axes = [pictures.axes_of(part, channels, stack) for part, stack in pairs]
        sides = pictures.sides_of(parts, axes)
        if self._convolutions and not sides:
            raise UsageError(
                f"model.convolutions: expected a picture in the observations, {space}."
            )
        network = self._name if self._convolves and self._name in registry.MODELS else "custom"
        convolved = self._convolutions
        if convolved is None:
            convolved = bool(sides) and self._needs_convolutions(network, len(parts), max(sides))
        if convolved or (network == "rl_conv" and len(parts) == 1 and sides):
            return axes, convolved
        is_box = len(parts) == 1 and isinstance(parts[0], containers.gym_spaces.Box)
        if not is_box or len(parts[0].shape) != 3:
            return [None] * len(parts), False
        is_transposed = network != "custom" or stacks[0] or channels
        return [axes[0] if axes[0] and is_transposed else (0, 1, 2)], False

    def torso(self, observations: Observations) -> Torso:
        """Builds the torso. If the network is `rl_conv`, its keys give the convolutions."""
        layers = None
        if self._name == "rl_conv":
            size = self._arguments["kernel_size"]
            stride = self._arguments["stride"]
            layers = [(channels, size, stride) for channels in self._arguments["channels"]]
        return Torso(observations.shapes, self._make_memory(), layers, self._norm)

    def network(self, name: str, num_outputs: int, output_gain: float, convolved: bool) -> Any:
        """Builds a network, in a Haiku transform. `rl_conv` is an MLP if the torso `convolved`."""
        info = {"name": name, "num_outputs": num_outputs, "output_gain": output_gain}
        if self._name == "rl_conv" and convolved:
            sizes = self._arguments["hidden_sizes"]
            return registry.build(
                "rl_mlp", info, hidden_sizes=sizes, activation="relu", norm=self._norm
            )
        options: dict[str, Any] = {"norm": self._norm} if self._name in registry.MODELS else {}
        options |= {"unit_weights": True} if self._unit_weights else {}
        return registry.build(self._name, info, **self._arguments, **options)

    def _needs_convolutions(self, network: str, parts: int, side: int) -> bool:
        """Whether the torso takes the pictures. A lone small grid is quicker to learn flat."""
        has_memory = self._memory != "none"
        if network == "rl_conv":
            return parts > 1 or has_memory
        return (network == "rl_mlp" or has_memory) and (parts > 1 or side >= NATURE_SIDE)

    def _make_memory(self) -> Callable[[], Any] | None:
        kind, sizes = _MEMORIES[self._memory]
        if kind is None:
            return None
        return functools.partial(kind, *(sizes | self._sizes).values())
