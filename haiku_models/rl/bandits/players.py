"""The learner of a contextual bandit: its player, and the baselines that play beside the player.

Two baselines have a Bayesian linear model of each action's reward, with the prior of Riquelme et
al. (2018). The third plays uniformly.

Axes: B contexts of a step, A actions, D features (and a constant, in a linear model).
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.data.bandits import Payoffs
from haiku_models.rl.bandits.glcb import GLCB
from haiku_models.training.learner import Learner, cast_like
from haiku_models.training.state import AXIS, Context, Metrics, PyTree, State, Weights

LINEAR = ("linear_thompson", "epsilon_greedy")
PRIOR_PRECISION = 0.25
PRIOR_SHAPE = PRIOR_SCALE = 6.0
FORCED_PULLS = 2


@dataclasses.dataclass
class Players(Learner):
    """All players see the same contexts, and only the rewards of what they choose themselves.

    Attributes:
      player: the model that is trained.
      payoffs: what the actions pay.
      example: a context [D].
      epsilon: the ε-greedy baseline's share of random actions.
    """

    player: GLCB
    payoffs: Payoffs
    example: np.ndarray
    epsilon: float

    def hyperparameters(self) -> dict[str, Any]:
        return {"epsilon": self.epsilon}

    def start_from(self, shared: PyTree, given: Weights) -> PyTree:
        """The baselines start afresh, and so does the count of regret."""
        return shared | {"player": cast_like(given, shared["player"])}

    def init(self, key: jax.Array) -> State:
        prior = linear_prior(len(self.payoffs.actions), len(self.example))
        totals = {name: jnp.zeros(()) for name in ("model", *LINEAR, "uniform", "reward")}
        return State(
            {
                "player": self.player.init(key, jnp.asarray(self.example)),
                "linear": dict.fromkeys(LINEAR, prior),
                "totals": totals | {"count": jnp.int32(0)},
            }
        )

    def update(self, state: State, batch: PyTree, ctx: Context) -> tuple[State, Metrics]:
        old = state.shared
        payoffs = self.payoffs
        # Rewards are learned from one after another, so every device needs them all.
        batch = jax.lax.all_gather(batch, AXIS, tiled=True)
        contexts = batch["inputs"]
        rows = jnp.arange(len(contexts))
        means = jnp.asarray(payoffs.means, float)[batch["classes"]]
        spreads = jnp.asarray(payoffs.spreads, float)[batch["classes"]]
        for_noise, for_thompson, for_greedy = jax.random.split(ctx.key, 3)
        noise = jax.random.normal(for_noise, means.shape)
        rewards = means + spreads * (noise if payoffs.normal else jnp.sign(noise))  # [B, A]
        of_thompson, of_greedy = (old["linear"][name] for name in LINEAR)
        actions = {
            "model": self.player.choose(old["player"], contexts, ctx),
            LINEAR[0]: thompson(of_thompson, contexts, for_thompson),
            LINEAR[1]: epsilon_greedy(of_greedy, contexts, for_greedy, ctx.hyper["epsilon"]),
        }

        def learn(index: jax.Array, players: PyTree) -> PyTree:
            outcomes = {
                name: (contexts[index], chosen[index], rewards[index, chosen[index]])
                for name, chosen in actions.items()
            }
            return {
                "player": self.player.learn(players["player"], *outcomes["model"], ctx),
                "linear": {
                    k: update_posterior(v, *outcomes[k]) for k, v in players["linear"].items()
                },
            }

        new = jax.lax.fori_loop(
            0, len(contexts), learn, {key: old[key] for key in ("player", "linear")}
        )
        regrets = means.max(axis=1, keepdims=True) - means
        sums = {name: regrets[rows, chosen].sum() for name, chosen in actions.items()}
        sums |= {"uniform": regrets.mean(axis=1).sum(), "count": jnp.int32(len(contexts))}
        sums["reward"] = rewards[rows, actions["model"]].sum()
        new["totals"] = jax.tree.map(jnp.add, old["totals"], sums)
        metrics = {"regret_per_choice": sums["model"], "reward": sums["reward"]}
        return State(new), {name: total / len(contexts) for name, total in metrics.items()}

    def weights(self, shared: PyTree) -> Weights:
        player = shared["player"]
        return Weights(player.params, {**player.state, "totals": shared["totals"]})


class Posterior(NamedTuple):
    """Normal-inverse-gamma, over each action's weights and noise."""

    mean: jax.Array  # [A, D]
    covariance: jax.Array  # [A, D, D], in units of the noise's variance
    pulls: jax.Array  # [A]
    scale: jax.Array  # [A]


def linear_prior(num_actions: int, num_features: int) -> Posterior:
    """Returns the linear baselines' posterior before any reward."""
    size = num_features + 1
    covariance = jnp.tile(jnp.eye(size)[None] / PRIOR_PRECISION, (num_actions, 1, 1))
    zeros = jnp.zeros(num_actions)
    return Posterior(jnp.zeros((num_actions, size)), covariance, zeros, zeros + PRIOR_SCALE)


def update_posterior(
    old: Posterior, context: jax.Array, action: jax.Array, reward: jax.Array
) -> Posterior:
    """Updates the posterior with one reward in a context [D], by a rank-one update."""
    x = _with_constant(context[None])[0]
    gain = jnp.dot(old.covariance[action], x, precision="highest")
    spread = 1 + jnp.sum(x * gain)
    error = reward - jnp.sum(x * old.mean[action])
    return Posterior(
        old.mean.at[action].add(gain * error / spread),
        old.covariance.at[action].add(-jnp.outer(gain, gain) / spread),
        old.pulls.at[action].add(1),
        old.scale.at[action].add(error**2 / spread / 2),
    )


def thompson(posterior: Posterior, contexts: jax.Array, key: jax.Array) -> jax.Array:
    """Plays, in each context, the best action of a draw from the posterior: [B].

    Only the draw's reward in that context matters, which is Student's t: no matrix is factorised.
    """
    x = _with_constant(contexts)
    shape = PRIOR_SHAPE + posterior.pulls / 2
    leverage = jnp.einsum("bi,aij,bj->ba", x, posterior.covariance, x, precision="highest")
    spread = jnp.sqrt(jnp.maximum(leverage, 0) * (posterior.scale / shape)[None])
    noise = jax.random.t(key, jnp.broadcast_to(2 * shape[None], spread.shape), spread.shape)
    return _best(posterior, x @ posterior.mean.T + spread * noise)


def epsilon_greedy(
    posterior: Posterior, contexts: jax.Array, key: jax.Array, epsilon: jax.Array
) -> jax.Array:
    """Plays the best action of the posterior's mean or, with chance `epsilon`, any: [B]."""
    chance, choice = jax.random.uniform(key, (2, len(contexts)))
    count = len(posterior.pulls)
    at_random = jnp.minimum(choice * count, count - 1).astype(jnp.int32)
    best = _best(posterior, _with_constant(contexts) @ posterior.mean.T)
    return jnp.where(chance < epsilon, at_random, best)


def _best(posterior: Posterior, rewards: jax.Array) -> jax.Array:
    untried = posterior.pulls.min() < FORCED_PULLS
    return jnp.where(untried, posterior.pulls.argmin(), rewards.argmax(axis=1)).astype(jnp.int32)


def _with_constant(contexts: jax.Array) -> jax.Array:
    return jnp.pad(contexts, ((0, 0), (0, 1)), constant_values=1)
