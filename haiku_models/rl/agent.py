"""What the algorithms share: their interface, their view of an observation, and a gradient step.

Axes: B environments on one device, T steps of a rollout, U updates, N transitions, A choices.
"""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from haiku_models.nets.control import with_unit_weights
from haiku_models.rl import loops, networks, normalizers, torso, transitions
from haiku_models.rl.actions import Actions
from haiku_models.rl.approximators import Approximator, CategoricalQ
from haiku_models.rl.envs.spaces import Observation
from haiku_models.rl.hindsight import Goals
from haiku_models.rl.loops import LearningContext
from haiku_models.rl.networks import Networks, Scope
from haiku_models.rl.observations import Observations
from haiku_models.rl.torso import Features, Torso
from haiku_models.rl.transitions import Transitions
from haiku_models.training import optimizers, schedule
from haiku_models.training.state import Context, Metrics, PyTree, Weights, device_mean

ENVIRONMENT, _NOISE, SAMPLING, LEARNING, _ACTING, _NETWORKS = range(6)
"""The random streams that are folded into a step's key."""
_TORSO = 2**31 - 1  # the torso's stream of the init key; the approximators' count from 0
_AFTER_EVERY_SCHEDULE = 2**30


class AgentState(NamedTuple):
    """An agent's shared state. The weights' state holds the normalisers' statistics."""

    weights: Weights
    optimizer: Any  # the `opt_state`, or one for each of `Agent.parts` by name
    target: PyTree  # the parameters of the target networks, if there are any


class View(NamedTuple):
    """What an algorithm acts on."""

    inputs: jax.Array  # [B, ...], for the approximators: normalised, and through the torso
    mask: jax.Array | None  # [B, A], true at the legal choices


class Style(NamedTuple):
    """How a trained agent plays: by `greedy`, or by `act` with the noise of the end of training.

    Attributes:
      weights: the agent's.
      is_sampled: whether to play by `act`. A flag is traced, and None compiles only `greedy`.
      seed: of the noise.
      hyper: the numbers of `ctx.hyper`.
      rows: [B], the index by which each row draws its noise. By default, 0 to B - 1.
    """

    weights: Weights
    is_sampled: Any = None
    seed: Any = None
    hyper: Any = None
    rows: Any = None


class Agent(abc.ABC):
    """An algorithm, split into acting and learning so that its environment can live anywhere.

    Args:
      config: the experiment's.
      observations: translates the environment's observations.
      actions: translates the environment's actions.
      functions: the approximators by role, on the torso's outputs and `actions.agent_space`.
      make_optimizer: builds the optimiser of a step.
      shared_torso: the layers before the approximators.

    Attributes:
      goals: the environment's, which the experiment sets if replay is to relabel them.
    """

    SECTION: ClassVar[str]
    """The config's section with this algorithm's keys."""
    TAKES_HEADS: ClassVar[bool] = False
    """Whether the logits or values go through `actions.by_head`, which also applies masks."""
    TAKES_MEMORY: ClassVar[bool] = False
    """Whether the algorithm learns from sequences of steps, and gives `encode` their carry."""
    SQUASHES: ClassVar[bool] = False
    """Whether the continuous actions never leave -1 to 1."""
    IS_OFF_POLICY: ClassVar[bool] = False
    """Whether the algorithm can learn from older weights' rollouts, which allows `env.overlap`."""
    RELABELS_GOALS: ClassVar[bool] = False
    """Whether the algorithm replays with hindsight, given `goals`."""

    def __init__(
        self,
        config: ConfigDict,
        observations: Observations,
        actions: Actions,
        functions: Mapping[str, Approximator],
        make_optimizer: optimizers.Factory,
        shared_torso: Torso,
    ) -> None:
        self.goals: Goals | None = None
        self._has_value_range = any(isinstance(f, CategoricalQ) for f in functions.values())
        self._make_optimizer = make_optimizer
        self.config = config
        self.settings = config.get(self.SECTION, ConfigDict())
        self.observations = observations
        self.observation_space = observations.space
        self.actions = actions
        self.torso = shared_torso
        self.roles = tuple(functions)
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
        self, shared: AgentState, buffer: PyTree, rollout: Transitions, ctx: Context
    ) -> tuple[AgentState, PyTree, Metrics]:
        """Learns from a rollout. Returns the new shared state, the new buffer, and metrics."""

    def memory(self) -> PyTree:
        """Returns the first `buffer`: what each environment stores, as arrays [batch_size, ...]."""
        return None

    def target(self, params: PyTree) -> PyTree:
        """Picks the parameters that have a target copy."""
        return None

    def parts(self, params: PyTree) -> dict[str, PyTree] | None:
        """Divides the parameters into named parts, if each has a separate optimiser state."""
        return None

    def more_params(self) -> PyTree:
        """Returns initial parameters that belong to no approximator."""
        return {}

    # What the experiment calls.

    def init(self, key: jax.Array, hyper: Mapping[str, Any]) -> tuple[AgentState, PyTree]:
        """Returns the shared state, and the state [batch_size, ...] of the environments' rows."""
        params, state = self._networks.init(key)
        params |= self.more_params() | self.torso.init(jax.random.fold_in(key, _TORSO))
        state |= normalizers.init(self.config, self.observations, self._has_value_range)
        init_optimizer = functools.partial(optimizers.init, self._make_optimizer, hyper)
        parts = self.parts(params)
        if parts:
            opt_state = {name: init_optimizer(part) for name, part in parts.items()}
        else:
            opt_state = init_optimizer(params)
        shared = AgentState(Weights(params, state), opt_state, self.target(params))
        scores = transitions.empty_scores(self.config.batch_size)
        return shared, {"scores": scores, "memory": self.memory()}

    def initial_carry(self, count: int) -> PyTree:
        """Returns the torso's recurrent state [B, ...] before any step, or None without one."""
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
        self, style: Style, carry: PyTree, observation: Observation, first: Any, time: Any = 0
    ) -> tuple[jax.Array, PyTree]:
        """Returns the environment's actions [B, ...] at step `time` of a game, and the carry."""
        weights = style.weights
        view, carry = self._view(weights, carry, observation, first)
        with networks.within(Scope(weights.state, jax.random.key(0))):
            actions = self.greedy(weights, view)
            if style.is_sampled is not None:
                key = jax.random.fold_in(jax.random.key(style.seed), time)
                rows = jnp.arange(len(actions)) if style.rows is None else style.rows
                ctx = Context(jnp.int32(_AFTER_EVERY_SCHEDULE), key, rows, style.hyper)
                noise = jax.tree.map(lambda array: array[:, 0], self.rollout_noise(ctx))
                actions = jnp.where(style.is_sampled, self.act(weights, view, noise), actions)
        return self.actions.for_environment(actions), carry

    def preferences(self, weights: Weights, carry: PyTree, observation: Observation) -> PyTree:
        """Returns what actions are chosen by: the policy's parameters, or Q's `values`."""
        first = jnp.zeros(len(observation[0]), bool)
        view, _ = self._view(weights, carry, observation, first)
        roles = ("policy", "q") if self.actions.discrete else ("policy",)
        role = next((role for role in roles if role in self.roles), None)
        with networks.within(Scope(weights.state, jax.random.key(0))):
            found = self.run(role, weights.params, view.inputs) if role else {}
        found = found if isinstance(found, Mapping) else {"values": found}
        if not self.actions.discrete or not self.TAKES_HEADS:
            return found
        return {name: self.actions.by_head(array, view.mask) for name, array in found.items()}

    def learn(
        self, shared: AgentState, row_state: PyTree, rollout: Transitions, ctx: Context
    ) -> tuple[AgentState, PyTree, Metrics]:
        """Scores a rollout, calls `improve`, and updates the normalisers."""
        new_scores, returns = transitions.update_scores(
            row_state["scores"], rollout, ctx.hyper["discount"], self._has_value_range
        )
        shared = with_state(shared, normalizers.add_returns(shared.weights.state, returns))
        with self.learning(shared, ctx) as ctx:
            shared, buffer, metrics = self.improve(shared, row_state["memory"], rollout, ctx)
        # Updated last, so that learning normalises the rollout as acting did.
        observation = flatten(rollout.observation)
        state = self.add_observations(shared.weights.state, observation)
        state = normalizers.update(state, {normalizers.STATES: flatten(rollout.state)})
        totals = transitions.score_totals(new_scores, rollout) | self._dead_ends(observation)
        row_state = {"scores": new_scores, "memory": buffer}
        return with_state(shared, state), row_state, transitions.mean_over_devices(metrics, totals)

    @contextlib.contextmanager
    def learning(self, shared: AgentState, ctx: Context) -> Iterator[LearningContext]:
        """Opens the networks' scope for a step's updates, and gives their `ctx`."""
        key = jax.random.fold_in(ctx.key, _NETWORKS)
        with networks.within(Scope(shared.weights.state, key, ctx.rows)):
            yield LearningContext(*ctx)

    def add_observations(self, state: PyTree, observation: Observation) -> PyTree:
        """Adds observations [N, ...] to the statistics that normalise them."""
        if self.goals:
            observation = self.goals.with_achieved_as_desired(observation)
        return normalizers.update(state, self.observations.blocks(observation))

    # For algorithms to use.

    def features(self, weights: Weights, observation: Observation) -> Features:
        """Normalises an observation [N, ...], for `encode`."""
        blocks = self.observations.blocks(observation).items()
        standardize = functools.partial(normalizers.standardize, weights.state)
        return torso.features_of({name: standardize(name, block) for name, block in blocks})

    def whole_state(self, weights: Weights, state: jax.Array | None) -> jax.Array | None:
        """Normalises `Transitions.state` [N, S], if there is any."""
        name = normalizers.STATES
        return None if state is None else normalizers.standardize(weights.state, name, state)

    def encode(
        self, params: PyTree, features: Features, carry: PyTree = None, first: Any = None
    ) -> jax.Array:
        """Maps features [N, ...] through the torso, to the approximators' inputs.

        With a memory, the rows are a sequence of steps from each environment in turn, which begins
        with its `carry` [B, ...]. `first` [N] marks the beginnings of episodes.
        """
        return self.torso.apply(params, features, carry, first)[0]

    def rewards(self, weights: Weights, rewards: jax.Array) -> jax.Array:
        """Scales rewards [N], if they are normalised. They are never centred."""
        return normalizers.scale_rewards(weights.state, rewards)

    def run(self, role: str, params: PyTree, *batches: jax.Array) -> Any:
        """Runs an approximator: in training mode if `params` is the object given to a loss."""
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

        If the agent has `parts`, only the named `part` moves.
        """
        key = networks.present_scope().next_key()
        all_params = shared.weights.params
        trained = all_params if part is None else (self.parts(all_params) or {})[part]
        opt_state = shared.optimizer if part is None else shared.optimizer[part]

        def objective(trained: PyTree) -> tuple[jax.Array, tuple[Metrics, PyTree]]:
            params = all_params | trained
            with networks.within(Scope(shared.weights.state, key, ctx.rows, params)) as scope:
                value, metrics = loss(params)
            return value, (metrics, scope.state)

        def value_and_grad(trained: PyTree) -> tuple[jax.Array, PyTree]:
            (value, _), grads = jax.value_and_grad(objective, has_aux=True)(trained)
            return device_mean((value, grads))

        (value, (metrics, state)), grads = jax.value_and_grad(objective, has_aux=True)(trained)
        loss_and_grads = device_mean((value, grads))
        optimizer = self._make_optimizer(schedule.learning_rate(ctx), ctx.hyper)
        trained, opt_state = optimizers.step(
            optimizer, trained, opt_state, loss_and_grads, value_and_grad
        )
        opt_state = opt_state if part is None else shared.optimizer | {part: opt_state}
        weights = Weights(all_params | with_unit_weights(trained), state)
        shared = shared._replace(weights=weights, optimizer=opt_state)
        return shared, {"loss": value, **metrics}

    repeat = staticmethod(loops.repeat)
    """`repeat(update, shared, minibatches)` calls `update` on each of `minibatches` [U, ...]."""
    every = staticmethod(loops.every)
    """`every(period, update, shared, ctx)` calls `update` once in `period` updates."""

    def _view(
        self, weights: Weights, carry: PyTree, observation: Observation, first: Any
    ) -> tuple[View, PyTree]:
        features = self.features(weights, observation)
        inputs, carry = self.torso.apply(weights.params, features, carry, first)
        return View(inputs, self.observations.mask(observation)), carry

    def _dead_ends(self, observation: Observation) -> dict[str, transitions.Total]:
        """Reports a state with no legal action as a NaN metric: a compiled program cannot raise."""
        mask = self.observations.mask(observation)
        if mask is None:
            return {}
        count = jnp.sum(~self.actions.has_choice(mask), dtype=float)
        return {"state_with_no_legal_action": (jnp.where(count > 0, jnp.nan, 0), count)}


def row_keys(ctx: Context, stream: int) -> jax.Array:
    """Returns a key [B] for each of this device's environments, the same on any device count."""
    key = jax.random.fold_in(ctx.key, stream)
    return jax.vmap(lambda row: jax.random.fold_in(key, row))(ctx.rows)


def flatten(tree: PyTree) -> PyTree:
    """Merges the first two axes."""
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), tree)


def with_state(shared: AgentState, state: PyTree) -> AgentState:
    """Replaces the weights' state."""
    return shared._replace(weights=shared.weights._replace(state=state))
