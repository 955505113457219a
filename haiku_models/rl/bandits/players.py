"""The learner of a contextual bandit: its player, and the baselines that play beside it.

Axes: B contexts of a step, A actions.
"""

import dataclasses
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.data.bandits import Payoffs
from haiku_models.rl.bandits import linear
from haiku_models.training.learner import Learner, cast_like
from haiku_models.training.state import AXIS, Context, Metrics, PyTree, State, Weights

LINEAR = ("linear_thompson", "epsilon_greedy")


class Player(Protocol):
    """A rule for choosing actions, and for learning from their rewards."""

    def init(self, key: jax.Array, context: jax.Array) -> Weights:
        """Returns the first weights, for contexts like this one [D]."""

    def choose(self, weights: Weights, contexts: jax.Array, ctx: Context) -> jax.Array:
        """Returns exploring actions [B]."""

    def learn(
        self,
        weights: Weights,
        context: jax.Array,
        action: jax.Array,
        reward: jax.Array,
        ctx: Context,
    ) -> Weights:
        """Takes in the reward of one action in one context [D]."""


@dataclasses.dataclass
class Players(Learner):
    """All players see the same contexts, and only the rewards of what they choose themselves.

    Attributes:
      player: the one that is trained.
      payoffs: what the actions pay.
      example: a context [D].
      epsilon: the ε-greedy baseline's share of random actions.
    """

    player: Player
    payoffs: Payoffs
    example: np.ndarray
    epsilon: float

    def hyperparameters(self) -> dict[str, Any]:
        return {"epsilon": self.epsilon}

    def start_from(self, shared: PyTree, given: Weights) -> PyTree:
        """The baselines start afresh, and so does the count of regret."""
        return shared | {"player": cast_like(given, shared["player"])}

    def init(self, key: jax.Array) -> State:
        prior = linear.prior(len(self.payoffs.actions), len(self.example))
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
        everyone = jnp.arange(len(contexts))
        means, spreads = (jnp.asarray(x, float)[batch["classes"]] for x in payoffs[1:3])
        for_noise, for_thompson, for_greedy = jax.random.split(ctx.key, 3)
        noise = jax.random.normal(for_noise, means.shape)
        rewards = means + spreads * (noise if payoffs.normal else jnp.sign(noise))  # [B, A]
        thompson, greedy = (old["linear"][name] for name in LINEAR)
        actions = {
            "model": self.player.choose(old["player"], contexts, ctx),
            LINEAR[0]: linear.thompson(thompson, contexts, for_thompson),
            LINEAR[1]: linear.epsilon_greedy(greedy, contexts, for_greedy, ctx.hyper["epsilon"]),
        }

        def learn(index: jax.Array, players: PyTree) -> PyTree:
            seen = {
                name: (contexts[index], chosen[index], rewards[index, chosen[index]])
                for name, chosen in actions.items()
            }
            return {
                "player": self.player.learn(players["player"], *seen["model"], ctx),
                "linear": {k: linear.learn(v, *seen[k]) for k, v in players["linear"].items()},
            }

        new = jax.lax.fori_loop(
            0, len(contexts), learn, {key: old[key] for key in ("player", "linear")}
        )
        lost = means.max(axis=1, keepdims=True) - means
        sums = {name: lost[everyone, chosen].sum() for name, chosen in actions.items()}
        sums |= {"uniform": lost.mean(axis=1).sum(), "count": jnp.int32(len(contexts))}
        sums["reward"] = rewards[everyone, actions["model"]].sum()
        new["totals"] = jax.tree.map(jnp.add, old["totals"], sums)
        metrics = {"regret_per_choice": sums["model"], "reward": sums["reward"]}
        return State(new), {name: total / len(contexts) for name, total in metrics.items()}

    def weights(self, shared: PyTree) -> Weights:
        player = shared["player"]
        return Weights(player.params, {**player.state, "totals": shared["totals"]})
