"""What the algorithms share: their interface, normalisers, episode scores and a gradient step.

Axes: B environments on one device, T steps of a rollout, N transitions.
"""

import abc
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from haiku_models import aliases
from haiku_models.errors import UsageError
from haiku_models.rl import moments, spaces
from haiku_models.rl.actions import Actions
from haiku_models.rl.approximators import Approximator
from haiku_models.rl.spaces import Observation
from haiku_models.rl.transitions import Transitions
from haiku_models.training import optimizers, schedule
from haiku_models.training.state import AXIS, Context, Metrics, PyTree, Weights

__getattr__ = aliases.of_module(__name__)


class AgentState(NamedTuple):
    """An agent's shared state. The weights' state holds the normalisers, so they are frozen too."""

    weights: Weights
    optimizer: optax.OptState
    target: PyTree  # the parameters of the target networks, if there are any


class Scores(NamedTuple):
    """Each environment's returns, [B]."""

    running: jax.Array
    discounted: jax.Array
    last: jax.Array  # of its last whole episode
    has_last: jax.Array


class Agent(abc.ABC):
    """An algorithm, split into acting and learning so that its environment can live anywhere.

    Args:
      config: the experiment's.
      observation_space: the environment's.
      actions: its actions.
      functions: the approximators by role, on `spaces.feature_space` and `actions.own_space`.
      make_optimizer: by default, the config's.
    """

    SECTION: ClassVar[str]
    """The config's section of this algorithm's own keys."""

    def __init__(
        self,
        config: ConfigDict,
        observation_space: Any,
        actions: Actions,
        functions: Mapping[str, Approximator],
        make_optimizer: optimizers.Factory | None = None,
    ) -> None:
        default = functools.partial(optimizers.from_config, config.optimizer)
        self._make_optimizer = make_optimizer or default
        self.config, self.settings = config, config[self.SECTION]
        self.observation_space = observation_space
        self.actions = actions
        self._functions = functions
        owners: dict[str, str] = {}
        for role, function in functions.items():
            params, state = jax.eval_shape(function.init, jax.random.key(0))
            if state:
                raise UsageError(
                    f"{role}: expected a network without Haiku state, got state in "
                    f"{next(iter(state))}. Use layer norm in place of batch norm."
                )
            for module in params:
                if owners.setdefault(module, role) != role:
                    raise UsageError(
                        f"{role} and {owners[module]} both have a module {module!r}. Rename one."
                    )
        self._owners = owners

    # What an algorithm fills in.

    @abc.abstractmethod
    def noise(self, key: jax.Array, ctx: Context) -> PyTree:
        """Returns the randomness of one environment's rollout, as arrays [T, ...]."""

    @abc.abstractmethod
    def act(self, weights: Weights, observation: Observation, noise: PyTree) -> jax.Array:
        """Returns exploring actions [B, ...], given one step's noise [B, ...]."""

    @abc.abstractmethod
    def greedy(self, weights: Weights, observation: Observation) -> jax.Array:
        """Returns the best actions [B, ...]."""

    @abc.abstractmethod
    def improve(
        self, shared: AgentState, memory: PyTree, seen: Transitions, ctx: Context
    ) -> tuple[AgentState, PyTree, Metrics]:
        """Learns from a rollout."""

    def memory(self) -> PyTree:
        """Returns what it keeps for each environment, such as replay: [batch_size, ...]."""
        return None

    def migrate(self, memory: Any) -> Any:
        """Brings a checkpoint's `memory`, as nested dicts of [seeds, ...], to today's form."""
        return memory

    def target(self, params: PyTree) -> PyTree:
        """Picks the parameters that have a target copy."""
        return None

    def more_params(self) -> PyTree:
        """Returns first parameters that belong to no approximator."""
        return {}

    # What the experiment calls.

    def init(self, key: jax.Array, hyper: Mapping[str, Any]) -> tuple[AgentState, PyTree]:
        """Returns the shared state, and that of each environment."""
        params = self.more_params()
        for index, function in enumerate(self._functions.values()):
            params |= function.init(jax.random.fold_in(key, index))[0]
        state = {}
        if self.config.normalize_observations:
            state["observations"] = moments.init(spaces.feature_space(self.observation_space).shape)
        if self.config.normalize_rewards:
            state["returns"] = moments.init()
        opt_state = optimizers.init(self._make_optimizer, hyper, params)
        zeros = jnp.zeros(self.config.batch_size)
        scores = Scores(zeros, zeros, zeros, zeros.astype(bool))
        shared = AgentState(Weights(params, state), opt_state, self.target(params))
        return shared, {"scores": scores, "memory": self.memory()}

    def rollout_noise(self, ctx: Context) -> PyTree:
        """Returns the noise [B, T, ...] of this device's environments."""
        return jax.vmap(lambda key: self.noise(key, ctx))(row_keys(ctx, _NOISE))

    def learn(
        self, shared: AgentState, rows: PyTree, seen: Transitions, ctx: Context
    ) -> tuple[AgentState, PyTree, Metrics]:
        """Takes in a rollout: scores it, improves on it, and updates the normalisers."""
        scores, discounted = _score(rows["scores"], seen, ctx.hyper["discount"])
        state = dict(shared.weights.state)
        if "returns" in state:
            state["returns"] = moments.update(state["returns"], discounted.reshape(-1))
        shared = shared._replace(weights=shared.weights._replace(state=state))
        shared, memory, metrics = self.improve(shared, rows["memory"], seen, ctx)
        if "observations" in state:  # Only now: a rollout is learned from as it was seen.
            features = spaces.features(self.observation_space, flatten(seen.observation))
            state = state | {"observations": moments.update(state["observations"], features)}
        shared = shared._replace(weights=shared.weights._replace(state=state))
        own = {"return": jnp.where(scores.has_last, scores.last, scores.running).mean()}
        means = jax.lax.pmean({**metrics, **own}, AXIS)
        return shared, {"scores": scores, "memory": memory}, means

    # For algorithms to use.

    def features(self, weights: Weights, observation: Observation) -> jax.Array:
        """Maps an observation [N, ...] to what the networks take."""
        features = spaces.features(self.observation_space, observation)
        known = weights.state.get("observations")
        return features if known is None else moments.standardize(known, features)

    def rewards(self, weights: Weights, rewards: jax.Array) -> jax.Array:
        """Scales rewards [N], if they are normalised. They are never centred."""
        known = weights.state.get("returns")
        return rewards if known is None else moments.scale(known, rewards)

    def run(self, role: str, params: PyTree, *batches: jax.Array) -> Any:
        """Runs one of the approximators."""
        return self._functions[role].apply(params, {}, None, *batches)[0]

    def owned(self, params: PyTree, *roles: str) -> PyTree:
        """Picks the parameters of some approximators."""
        return {name: value for name, value in params.items() if self._owners.get(name) in roles}

    def descend(
        self, shared: AgentState, loss: Callable[[PyTree], tuple[jax.Array, Metrics]], ctx: Context
    ) -> tuple[AgentState, Metrics]:
        """Takes one step down the mean over devices of `loss`, a function of the parameters."""

        def value_and_grad(params: PyTree) -> tuple[jax.Array, PyTree]:
            (value, _), grads = jax.value_and_grad(loss, has_aux=True)(params)
            return jax.lax.pmean((value, grads), AXIS)

        params = shared.weights.params
        (value, metrics), grads = jax.value_and_grad(loss, has_aux=True)(params)
        found = jax.lax.pmean(value, AXIS), jax.lax.pmean(grads, AXIS)
        optimizer = self._make_optimizer(schedule.learning_rate(ctx), ctx.hyper)
        params, opt_state = optimizers.step(
            optimizer, params, shared.optimizer, found, value_and_grad
        )
        weights = shared.weights._replace(params=params)
        return shared._replace(weights=weights, optimizer=opt_state), {"loss": value, **metrics}


ENVIRONMENT, _NOISE, SAMPLING, LEARNING = range(4)
"""The streams of a step's key."""


def row_keys(ctx: Context, stream: int) -> jax.Array:
    """Returns a key for each of this device's environments, whichever device that is."""
    key = jax.random.fold_in(ctx.key, stream)
    return jax.vmap(lambda row: jax.random.fold_in(key, row))(ctx.rows)


def flatten(tree: PyTree) -> PyTree:
    """Merges the first two axes."""
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), tree)


def _score(scores: Scores, seen: Transitions, discount: jax.Array) -> tuple[Scores, jax.Array]:
    """Also returns the discounted sum of each episode's rewards so far, [T, B]."""

    def add(old: Scores, step: Any) -> tuple[Scores, jax.Array]:
        reward, first, last = step
        running = jnp.where(first, 0, old.running) + reward
        discounted = jnp.where(first, 0, old.discounted) * discount + reward
        new = Scores(running, discounted, jnp.where(last, running, old.last), old.has_last | last)
        return new, discounted

    return jax.lax.scan(
        add, scores, (seen.reward.T, seen.first.T, (seen.terminated | seen.truncated).T)
    )
