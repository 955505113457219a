"""What the algorithms share: their interface, their view of an observation, and a gradient step.

Axes: B environments on one device, T steps of a rollout, U updates, N transitions, A choices.
"""

import abc
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from haiku_models.rl import moments, networks, normalizers, scores, torso
from haiku_models.rl.actions import Actions
from haiku_models.rl.approximators import Approximator
from haiku_models.rl.envs.spaces import Observation
from haiku_models.rl.networks import Networks, Scope
from haiku_models.rl.observations import Observations
from haiku_models.rl.torso import Features, Torso
from haiku_models.rl.transitions import Transitions
from haiku_models.training import optimizers, schedule
from haiku_models.training.state import Context, Metrics, PyTree, Weights, device_mean

ENVIRONMENT, _NOISE, SAMPLING, LEARNING, _ACTING, _NETWORKS = range(6)
"""The streams of a step's key."""
_TORSO = 2**31 - 1  # of the first key, beyond the approximators'


class AgentState(NamedTuple):
    """An agent's shared state. The weights' state holds the normalisers, so they are frozen too."""

    weights: Weights
    optimizer: Any  # the `opt_state`, or one for each of `Agent.parts` by name
    target: PyTree  # the parameters of the target networks, if there are any


class View(NamedTuple):
    """What an algorithm acts on."""

    inputs: jax.Array  # [B, ...], for the approximators: normalised, and through the torso
    mask: jax.Array | None  # [B, A], true at the legal choices


class Agent(abc.ABC):
    """An algorithm, split into acting and learning so that its environment can live anywhere.

    Args:
      config: the experiment's.
      observations: the environment's.
      actions: its actions.
      functions: the approximators by role, on the torso's outputs and `actions.own_space`.
      make_optimizer: by default, the config's.
      shared_torso: by default, an empty one.
    """

    SECTION: ClassVar[str]
    """The config's section of this algorithm's own keys."""
    TAKES_HEADS: ClassVar[bool] = False
    """Whether its logits or values go through `actions.by_head`, which also applies masks."""
    TAKES_MEMORY: ClassVar[bool] = False
    """Whether it learns from runs of steps, and gives `encode` their carry."""
    SQUASHES: ClassVar[bool] = False
    """Whether its continuous actions never leave -1 to 1."""
    IS_OFF_POLICY: ClassVar[bool] = False
    """Whether it can learn from what earlier weights did, so that acting may overlap learning."""

    def __init__(
        self,
        config: ConfigDict,
        observations: Observations,
        actions: Actions,
        functions: Mapping[str, Approximator],
        make_optimizer: optimizers.Factory | None = None,
        shared_torso: Torso | None = None,
    ) -> None:
        default = functools.partial(optimizers.from_config, config.optimizer)
        self._make_optimizer = make_optimizer or default
        self.config = config
        self.settings = config.get(self.SECTION, ConfigDict())
        self.observations = observations
        self.observation_space = observations.space
        self.actions = actions
        self.torso = shared_torso or Torso(observations.shapes)
        self._networks = Networks(functions, dict.fromkeys(self.torso.modules, torso.ROLE))

    # What an algorithm fills in.

    @abc.abstractmethod
    def noise(self, key: jax.Array, ctx: Context) -> PyTree:
        """Returns the randomness of one environment's rollout, as arrays [T, ...]."""

    @abc.abstractmethod
    def act(self, weights: Weights, view: View, noise: PyTree) -> jax.Array:
        """Returns exploring actions [B, ...], given one step's noise [B, ...]."""

    @abc.abstractmethod
    def greedy(self, weights: Weights, view: View) -> jax.Array:
        """Returns the best actions [B, ...]."""

    @abc.abstractmethod
    def improve(
        self, shared: AgentState, memory: PyTree, seen: Transitions, ctx: Context
    ) -> tuple[AgentState, PyTree, Metrics]:
        """Learns from a rollout."""

    def memory(self) -> PyTree:
        """Returns what it keeps for each environment, such as replay: [batch_size, ...]."""
        return None

    def target(self, params: PyTree) -> PyTree:
        """Picks the parameters that have a target copy."""
        return None

    def parts(self, params: PyTree) -> dict[str, PyTree] | None:
        """Divides the parameters by name, if each part takes steps of its own."""
        return None

    def more_params(self) -> PyTree:
        """Returns first parameters that belong to no approximator."""
        return {}

    # What the experiment calls.

    def init(self, key: jax.Array, hyper: Mapping[str, Any]) -> tuple[AgentState, PyTree]:
        """Returns the shared state, and that of each environment."""
        params, state = self._networks.init(key)
        params |= self.more_params() | self.torso.init(jax.random.fold_in(key, _TORSO))
        if self.config.normalize_observations:
            state |= normalizers.init(self.observations.shapes)
        if self.config.normalize_rewards:
            state[normalizers.RETURNS] = moments.init()
        first = functools.partial(optimizers.init, self._make_optimizer, hyper)
        parts = self.parts(params)
        opt_state = {name: first(own) for name, own in parts.items()} if parts else first(params)
        shared = AgentState(Weights(params, state), opt_state, self.target(params))
        return shared, {"scores": scores.init(self.config.batch_size), "memory": self.memory()}

    def initial_carry(self, count: int) -> PyTree:
        """What it remembers [B, ...] before any step, or None if it has no memory."""
        return self.torso.initial_carry(count)

    def rollout_noise(self, ctx: Context) -> PyTree:
        """Returns the noise [B, T, ...] of this device's environments."""
        return jax.vmap(lambda key: self.noise(key, ctx))(row_keys(ctx, _NOISE))

    def explore(
        self,
        weights: Weights,
        ctx: Context,
        carry: PyTree,
        observation: Observation,
        first: jax.Array,
        noise: PyTree,
        time: jax.Array,
    ) -> tuple[jax.Array, PyTree]:
        """Returns the algorithm's actions [B, ...] at one `time` of a rollout, and the carry."""
        view, carry = self._view(weights, carry, observation, first)
        key = jax.random.fold_in(jax.random.fold_in(ctx.key, _ACTING), time)
        with networks.within(Scope(weights.state, key, ctx.rows)):
            return self.act(weights, view, noise), carry

    def play(
        self, weights: Weights, carry: PyTree, observation: Observation, first: Any, time: Any = 0
    ) -> tuple[jax.Array, PyTree]:
        """Returns the environment's best actions [B, ...], which are the same at any `time`."""
        view, carry = self._view(weights, carry, observation, first)
        with networks.within(Scope(weights.state, jax.random.key(0))):
            return self.actions.for_environment(self.greedy(weights, view)), carry

    def learn(
        self, shared: AgentState, rows: PyTree, seen: Transitions, ctx: Context
    ) -> tuple[AgentState, PyTree, Metrics]:
        """Takes in a rollout: scores it, improves on it, and updates the normalisers."""
        scored, discounted = scores.update(rows["scores"], seen, ctx.hyper["discount"])
        state = normalizers.update(shared.weights.state, {normalizers.RETURNS: discounted})
        with networks.within(Scope(state, jax.random.fold_in(ctx.key, _NETWORKS), ctx.rows)):
            shared, memory, metrics = self.improve(
                _with_state(shared, state), rows["memory"], seen, ctx
            )
        # Only now: a rollout is learned from as it was seen.
        observation = flatten(seen.observation)
        state = normalizers.update(shared.weights.state, self.observations.blocks(observation))
        totals = scores.totals(scored, seen) | self._dead_ends(observation)
        rows = {"scores": scored, "memory": memory}
        return _with_state(shared, state), rows, scores.over_devices(metrics, totals)

    # For algorithms to use.

    def features(self, weights: Weights, observation: Observation | View) -> Features:
        """Normalises an observation [N, ...], for `encode`. A view has been through both."""
        if isinstance(observation, View):
            return observation.inputs
        blocks = self.observations.blocks(observation)
        return torso.features_of(normalizers.standardize(weights.state, blocks))

    def encode(
        self, params: PyTree, features: Features, carry: PyTree = None, first: Any = None
    ) -> jax.Array:
        """Maps features [N, ...] through the torso, to the approximators' inputs.

        With a memory, they are a run of steps from each environment in turn, which begins with its
        `carry` [B, ...]. `first` [N] marks the beginnings of episodes.
        """
        return self.torso.apply(params, features, carry, first)[0]

    def rewards(self, weights: Weights, rewards: jax.Array) -> jax.Array:
        """Scales rewards [N], if they are normalised. They are never centred."""
        known = weights.state.get(normalizers.RETURNS)
        return rewards if known is None else moments.scale(known, rewards)

    def run(self, role: str, params: PyTree, *batches: jax.Array) -> Any:
        """Runs one of the approximators: in training mode if `params` are those of a loss."""
        return self._networks.run(role, params, *batches)

    def owned(self, params: PyTree, *roles: str) -> PyTree:
        """Picks the parameters of some approximators, or of "torso"."""
        return self._networks.owned(params, *roles)

    def descend(
        self,
        shared: AgentState,
        loss: Callable[[PyTree], tuple[jax.Array, Metrics]],
        ctx: Context,
        part: str | None = None,
    ) -> tuple[AgentState, Metrics]:
        """Takes one step down the mean over devices of `loss`, a function of all the parameters.

        If there are `parts`, it moves only the one that is named.
        """
        key = networks.present_scope().next_key()
        whole = shared.weights.params
        own = whole if part is None else (self.parts(whole) or {})[part]
        opt_state = shared.optimizer if part is None else shared.optimizer[part]

        def objective(own: PyTree) -> tuple[jax.Array, tuple[Metrics, PyTree]]:
            params = whole | own
            with networks.within(Scope(shared.weights.state, key, ctx.rows, params)) as scope:
                value, metrics = loss(params)
            return value, (metrics, scope.state)

        def value_and_grad(own: PyTree) -> tuple[jax.Array, PyTree]:
            (value, _), grads = jax.value_and_grad(objective, has_aux=True)(own)
            return device_mean((value, grads))

        (value, (metrics, state)), grads = jax.value_and_grad(objective, has_aux=True)(own)
        found = device_mean((value, grads))
        optimizer = self._make_optimizer(schedule.learning_rate(ctx), ctx.hyper)
        own, opt_state = optimizers.step(optimizer, own, opt_state, found, value_and_grad)
        opt_state = opt_state if part is None else shared.optimizer | {part: opt_state}
        shared = shared._replace(weights=Weights(whole | own, state), optimizer=opt_state)
        return shared, {"loss": value, **metrics}

    def repeat(
        self,
        update: Callable[[AgentState, PyTree], tuple[AgentState, Metrics]],
        shared: AgentState,
        minibatches: PyTree,
    ) -> tuple[AgentState, Metrics]:
        """Calls `update` on each of `minibatches` [U, ...], and averages its metrics."""
        outer = networks.present_scope()
        key = outer.next_key()

        def one(shared: AgentState, given: Any) -> tuple[AgentState, Metrics]:
            index, minibatch = given
            own_key = None if key is None else jax.random.fold_in(key, index)
            with networks.within(Scope(shared.weights.state, own_key, outer.rows)):
                return update(shared, minibatch)

        indices = jnp.arange(len(jax.tree.leaves(minibatches)[0]))
        shared, metrics = jax.lax.scan(one, shared, (indices, minibatches))
        return shared, jax.tree.map(jnp.mean, metrics)

    def _view(
        self, weights: Weights, carry: PyTree, observation: Observation, first: Any
    ) -> tuple[View, PyTree]:
        features = self.features(weights, observation)
        inputs, carry = self.torso.apply(weights.params, features, carry, first)
        return View(inputs, self.observations.mask(observation)), carry

    def _dead_ends(self, observation: Observation) -> dict[str, scores.Total]:
        """A program cannot raise, but a metric that is not finite stops the run, by its name."""
        mask = self.observations.mask(observation)
        if mask is None:
            return {}
        count = jnp.sum(~self.actions.has_choice(mask), dtype=float)
        return {"state_with_no_legal_action": (jnp.where(count > 0, jnp.nan, 0), count)}


def row_keys(ctx: Context, stream: int) -> jax.Array:
    """Returns a key for each of this device's environments, whichever device that is."""
    key = jax.random.fold_in(ctx.key, stream)
    return jax.vmap(lambda row: jax.random.fold_in(key, row))(ctx.rows)


def flatten(tree: PyTree) -> PyTree:
    """Merges the first two axes."""
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), tree)


def _with_state(shared: AgentState, state: PyTree) -> AgentState:
    return shared._replace(weights=shared.weights._replace(state=state))
