"""A trained agent as a pure function, for a JAX program or an ONNX file.

Axes: B batch, N rows of a trial, A choices of an action, M the numbers of a memory.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from haiku_models.rl.agent import Agent, Style
from haiku_models.rl.envs import containers, spaces
from haiku_models.rl.envs.containers import MASK_KEY, gym_spaces
from haiku_models.rl.envs.spaces import Observation
from haiku_models.training.servable import TRIAL_ROWS, Port, Servable, as_columns
from haiku_models.training.state import PyTree
from haiku_models.training.task import Exportable

_MEMORY = "memory"
_STEPS_TO_FILL_A_MEMORY = 3


def exportable(agent: Agent, style: Style) -> Exportable:
    """Takes each part of an observation, then any mask, then any memory [B, M]."""
    paths = [path for path, _ in containers.parts(agent.observation_space)]
    names = ["/".join(map(str, ("observation", *path))) for path in paths]
    examples = agent.observations.blank(1)
    if agent.observations.mask_parts:
        examples = examples[:-1]
    elif agent.observations.mask_size:
        names.append(MASK_KEY)
    about: dict[str, Any] = {"arguments": names}
    if agent.torso.has_memory:
        names.append(_MEMORY)
        examples.append(ravel_pytree(agent.initial_carry(1))[0][None])
        about[_MEMORY] = "zeros at an episode's first step, and then the last call's"
    about["actions"] = "sampled anew at each call" if style.is_sampled else "greedy"

    def act(*arguments: jax.Array) -> dict[str, jax.Array]:
        observation, carry = _unpacked(agent, arguments)
        seeded = style._replace(seed=_fresh_seed(observation[0])) if style.is_sampled else style
        actions, carry = agent.play(seeded, carry, observation, jnp.zeros(len(arguments[0]), bool))
        flat = [array.reshape(len(actions), -1) for array in jax.tree.leaves(carry)]
        return {"prediction": actions} | ({_MEMORY: jnp.concatenate(flat, axis=1)} if flat else {})

    return Exportable(act, tuple(examples), about)


def servable(agent: Agent, style: Style, map_rows: Callable[[Style, Observation], Any]) -> Servable:
    """As `exportable`, by name, and with what the actions are chosen by.

    The trial's observations are random, as exporting makes no environment. `map_rows` gives
    `predict`'s actions for an agent with no memory.
    """
    act, examples, about, _ = exportable(agent, style)
    rng = np.random.default_rng(0)
    ports = []
    for path, part in containers.parts(agent.observation_space):
        name = containers.joined(path, "observation")
        ports.append(Port(name, _random(part, rng), f"an observation of {part}"))
    if size := agent.observations.mask_size:
        ports = _with_masks(agent, ports, rng.random((TRIAL_ROWS, size)) < 0.7)
    if agent.torso.has_memory:
        memory = np.zeros((TRIAL_ROWS, examples[-1].shape[1]), examples[-1].dtype)
        for step in range(_STEPS_TO_FILL_A_MEMORY):
            earlier = (np.roll(port.trial, step + 1, axis=0) for port in ports)
            memory = np.array(jax.jit(act)(*earlier, memory)[_MEMORY])
        memory[::2] = 0
        ports.append(Port(_MEMORY, memory, "zeros as an episode begins, and then `next_memory`"))

    def function(given: Mapping[str, Any]) -> dict[str, jax.Array]:
        arguments = [given[port.name] for port in ports]
        acted = act(*arguments)
        observation, carry = _unpacked(agent, arguments)
        outputs = as_columns("prediction", acted["prediction"])
        outputs |= agent.preferences(style.weights, carry, observation)
        return outputs | ({"next_memory": acted[_MEMORY]} if _MEMORY in acted else {})

    trial = {port.name: port.trial for port in ports}
    drawn = []
    predicted = {}
    if style.is_sampled:
        drawn = [name for name in jax.eval_shape(function, trial) if name.startswith("prediction")]
    elif not agent.torso.has_memory:
        predicted["prediction"] = map_rows(style, _unpacked(agent, [*trial.values()])[0])
    return Servable(function, ports, predicted, drawn=drawn, about={"actions": about["actions"]})


def _unpacked(agent: Agent, arguments: Any) -> tuple[Observation, PyTree]:
    """Returns the observation, ending in any mask, and the carry."""
    parts = list(arguments)
    carry = None
    if agent.torso.has_memory:
        _, unravel = ravel_pytree(agent.initial_carry(1))
        carry = jax.tree.map(lambda array: array[:, 0], jax.vmap(unravel)(parts.pop()))
    if agent.observations.mask_parts:
        parts.append(agent.observations.mask_among(parts) > 0)
    return parts, carry


def _random(space: Any, rng: np.random.Generator) -> np.ndarray:
    """Returns N values of one part of a space."""
    shape = TRIAL_ROWS, *space.shape
    dtype = jax.dtypes.canonicalize_dtype(spaces.dtype_of(space))
    if isinstance(space, gym_spaces.Box):
        values = rng.integers(0, 256, shape) if dtype.kind != "f" else rng.normal(0, 1, shape)
        return values.clip(space.low, space.high).astype(dtype)
    if isinstance(space, gym_spaces.MultiBinary):
        return rng.integers(0, 2, shape).astype(dtype)
    count: Any = space.n if isinstance(space, gym_spaces.Discrete) else space.nvec
    return (space.start + rng.integers(0, count, shape)).astype(dtype)


def _with_masks(agent: Agent, ports: list[Port], masks: np.ndarray) -> list[Port]:
    """Adds `masks` [N, A] to the trial, as a further port or within the observation."""
    masks |= ~np.asarray(agent.actions.has_choice(jnp.asarray(masks)))[:, None]
    indices = agent.observations.mask_parts
    if not indices:
        return [*ports, Port(MASK_KEY, masks, "true at the legal choices")]
    ends = np.cumsum([ports[index].trial[0].size for index in indices])
    for index, flags in zip(indices, np.split(masks, ends[:-1], axis=1), strict=True):
        trial = ports[index].trial
        ports[index] = ports[index]._replace(trial=flags.reshape(trial.shape).astype(trial.dtype))
    return ports


@jax.custom_batching.custom_vmap
def _fresh_seed(row: jax.Array) -> jax.Array:
    """A seed that is new at each call, and under `vmap` for each `row`, whose values are not used.

    The seed comes from XLA's generator, which has a state. So an exported policy takes the same
    arguments whether validation chose to sample or not.
    """
    return jax.lax.rng_uniform(jnp.uint32(0), jnp.uint32(2**32 - 1), ())


@_fresh_seed.def_vmap
def _fresh_seeds(size: Any, is_batched: Any, rows: jax.Array) -> tuple[jax.Array, bool]:
    return jax.random.bits(jax.random.key(_fresh_seed(rows)), (size,), jnp.uint32), True
