"""What a contextual bandit needs beside its own rule: contexts, rewards, regret and baselines.

Axes: B contexts of a step, D features, A actions.
"""

import abc
import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.data import bandits, labels
from haiku_models.data.tables import dataset
from haiku_models.data.tables.encoder import TableEncoder
from haiku_models.data.tables.spec import TableSpec
from haiku_models.data.tables.targets import ClassTarget
from haiku_models.errors import UsageError, check_choice, listing, require
from haiku_models.rl import linear_bandits
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks import portable
from haiku_models.tasks.rows import Rows
from haiku_models.training.definition import Exportable
from haiku_models.training.experiment import Experiment
from haiku_models.training.selection import Best
from haiku_models.training.state import AXIS, Context, Metrics, PyTree, State, Weights

logger = logging.getLogger(__name__)

LINEAR = ("linear_thompson", "epsilon_greedy")
MAX_COVARIANCE_ENTRIES = 50_000_000
_MOST_HELD_OUT = 2000


class BanditExperiment(Experiment):
    """A player that sees `batch_size` contexts a step, and only the rewards of what it chooses.

    The baselines play the same contexts beside it. Regret is against the best expected reward.
    """

    RESUMES_AS_FITTED = True

    @abc.abstractmethod
    def init_player(self, key: jax.Array) -> Weights:
        """Returns the player's first weights."""

    @abc.abstractmethod
    def estimates(self, weights: Weights, contexts: jax.Array) -> jax.Array:
        """Maps contexts [B, D] to expected rewards [B, A]."""

    @abc.abstractmethod
    def choose(self, weights: Weights, contexts: jax.Array, ctx: Context) -> jax.Array:
        """Returns exploring actions [B]."""

    @abc.abstractmethod
    def learn(
        self,
        weights: Weights,
        context: jax.Array,
        action: jax.Array,
        reward: jax.Array,
        ctx: Context,
    ) -> Weights:
        """Takes in the reward of one action in one context [D]."""

    def check_config(self) -> None:
        super().check_config()
        config, bandit = self.config, self.config.bandit
        require(config.ema_decay is None, "ema_decay", "None for a bandit", config.ema_decay)
        self.precision.require_full("a bandit")
        require(0 <= bandit.epsilon <= 1, "bandit.epsilon", "0 to 1", bandit.epsilon)
        require(0 < bandit.wheel_delta < 1, "bandit.wheel_delta", "0 to 1", bandit.wheel_delta)
        check_choice("bandit.rewards", bandit.rewards or "classes", ("classes", "mushroom"))

    def hyperparameters(self) -> dict[str, float]:
        return super().hyperparameters() | {"epsilon": self.config.bandit.epsilon}

    # The problem.

    @functools.cached_property
    def payoffs(self) -> bandits.Payoffs:
        """What the actions pay."""
        if self._is_wheel:
            return bandits.wheel_payoffs()
        target = self._encoder.target
        if not isinstance(target, ClassTarget):
            raise UsageError(f"data.task: a bandit needs classes, got {target.task}.")
        classes = labels.typed(target.classes, target.label_type)
        return bandits.class_payoffs(classes, self.config.bandit.rewards)

    def training_data(self) -> PyTree:
        contexts, actions = self._parts["train"], self.payoffs.actions
        if (entries := len(actions) * contexts.inputs.shape[1] ** 2) > MAX_COVARIANCE_ENTRIES:
            raise UsageError(
                f"{self._spec.path}: {len(actions):,} actions times {contexts.inputs.shape[1]:,} "
                f"features squared is {entries:,}, and the linear baselines take up to "
                f"{MAX_COVARIANCE_ENTRIES:,}. Use fewer columns, or lower data.max_categories."
            )
        low, high = self.payoffs.bounds
        logger.info("Actions: %s. Rewards run from %.3g to %.3g.", listing(actions), low, high)
        return {"inputs": contexts.inputs.astype(self.precision.dtype), "classes": contexts.classes}

    def data_fingerprint(self) -> dict[str, str]:
        return {} if self._is_wheel else self._table.fingerprints

    def preprocessing(self) -> Any:
        return None if self._is_wheel else self._encoder.to_json()

    # Playing.

    def init(self, key: jax.Array) -> State:
        prior = linear_bandits.prior(len(self.payoffs.actions), self.data["inputs"].shape[1])
        totals = {name: jnp.zeros(()) for name in ("model", *LINEAR, "uniform", "reward")}
        return State(
            {
                "player": self.init_player(key),
                "linear": dict.fromkeys(LINEAR, prior),
                "totals": totals | {"count": jnp.int32(0)},
            }
        )

    def update(self, state: State, batch: PyTree, ctx: Context) -> tuple[State, Metrics]:
        old, payoffs = state.shared, self.payoffs
        # Rewards are learned from one after another, so every device needs them all.
        batch = jax.lax.all_gather(batch, AXIS, tiled=True)
        contexts, everyone = batch["inputs"], jnp.arange(len(batch["classes"]))
        means, spreads = (jnp.asarray(x, float)[batch["classes"]] for x in payoffs[1:3])
        luck, for_thompson, for_greedy = jax.random.split(ctx.key, 3)
        noise = jax.random.normal(luck, means.shape)
        rewards = means + spreads * (noise if payoffs.normal else jnp.sign(noise))  # [B, A]
        thompson, greedy = (old["linear"][name] for name in LINEAR)
        actions = {
            "model": self.choose(old["player"], contexts, ctx),
            LINEAR[0]: linear_bandits.thompson(thompson, contexts, for_thompson),
            LINEAR[1]: linear_bandits.epsilon_greedy(
                greedy, contexts, for_greedy, ctx.hyper["epsilon"]
            ),
        }

        def learn(index: jax.Array, players: PyTree) -> PyTree:
            seen = {
                name: (contexts[index], chosen[index], rewards[index, chosen[index]])
                for name, chosen in actions.items()
            }
            return {
                "player": self.learn(players["player"], *seen["model"], ctx),
                "linear": {
                    k: linear_bandits.learn(v, *seen[k]) for k, v in players["linear"].items()
                },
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

    # Judging.

    def validate(self, weights: Weights) -> Mapping[str, float]:
        totals = weights.state["totals"]
        baselines = {f"regret_{name}": totals[name] for name in (*LINEAR, "uniform")}
        return {"regret": totals["model"], **self._held_out(weights, "validation"), **baselines}

    def test(self, best: Best) -> Mapping[str, float]:
        totals = best.weights.state["totals"]
        return {
            "regret": totals["model"],
            "regret_share": _share(totals["model"], totals["uniform"]),
            "reward": totals["reward"],
            **(self._held_out(best.weights, "test") if "test" in self._parts else {}),
            "count": totals["count"],
        }

    def baselines(self) -> Mapping[str, Mapping[str, float]]:
        seeds = self.program.shared(lambda shared: shared["totals"])
        return {
            name: {
                "test/regret": float(np.mean([totals[name] for totals in seeds])),
                "test/regret_share": float(np.mean([_share(t[name], t["uniform"]) for t in seeds])),
            }
            for name in (*LINEAR, "uniform")
        }

    def predict(self, bests: Sequence[Best], path: str, keep: Sequence[str]) -> Predictions:
        if self._is_wheel:
            rows = Rows.of_numbers(path, keep, bandits.WHEEL_COLUMNS)
            inputs = bandits.wheel_features(rows.values).astype(self.precision.dtype)
        else:
            self.require_stored_preprocessing()
            rows = Rows.encoded(path, keep, self._encoder, self._spec, self.precision.dtype)
            inputs = rows.values
        each = [self.map_examples(self.estimates, best.weights, inputs) for best in bests]
        estimates = np.mean(each, axis=0, dtype=np.float64)
        chosen = [self.payoffs.actions[action] for action in estimates.argmax(axis=1)]
        answers = {"prediction": chosen, "reward": estimates.max(axis=1).round(6).tolist()}
        return rows.answer(answers)

    def input_columns(self) -> Sequence[Sequence[str]]:
        return [bandits.WHEEL_COLUMNS] if self._is_wheel else self._encoder.layouts

    def exportable(self, bests: Sequence[Best]) -> Exportable | None:
        if self._is_wheel:  # It is a benchmark, with nothing to deploy.
            return None

        def function(raw: jax.Array) -> dict[str, jax.Array]:
            inputs = portable.encode(self._encoder, raw)
            rewards = jnp.mean(
                jnp.stack([self.estimates(b.weights, inputs) for b in bests]), axis=0
            )
            return {"prediction": rewards.argmax(axis=1), "rewards": rewards}

        about = {"columns": portable.columns(self._encoder), "actions": self.payoffs.actions}
        example = np.zeros((1, len(self._encoder.features)), self.precision.dtype)
        return Exportable(function, (example,), about)

    def _held_out(self, weights: Weights, part: str) -> dict[str, float]:
        """The regret of a choice without exploring, on contexts that were never played."""
        inputs, classes = (array[:_MOST_HELD_OUT] for array in self._parts[part])
        chosen = self.map_examples(self.estimates, weights, inputs.astype(self.precision.dtype))
        means = self.payoffs.means[classes]
        lost = means.max(axis=1) - means[np.arange(len(means)), chosen.argmax(axis=1)]
        return {"greedy_regret": float(lost.mean())}

    @property
    def _is_wheel(self) -> bool:
        return self.config.data.path == bandits.WHEEL

    @functools.cached_property
    def _spec(self) -> TableSpec:
        spec = TableSpec.from_section(self.config.data)
        return dataclasses.replace(spec, task=spec.task or "classification")

    @functools.cached_property
    def _table(self) -> dataset.TableDataset:
        stored = None if self.stored_preprocessing is None else self._encoder
        return dataset.load(self._spec, dtype=self.precision.dtype, encoder=stored)

    @functools.cached_property
    def _encoder(self) -> TableEncoder:
        stored = self.stored_preprocessing
        return self._table.encoder if stored is None else TableEncoder.from_json(stored)

    @functools.cached_property
    def _parts(self) -> dict[str, bandits.Contexts]:
        if self._is_wheel:
            return bandits.wheel_contexts(self.config.bandit.wheel_delta, self._spec.split_seed)
        return {k: bandits.Contexts(v.inputs, v.targets) for k, v in self._table.parts.items()}


def _share(regret: float, uniform: float) -> float:
    return float(regret / uniform) if uniform else 0.0
