"""The task of a contextual bandit: its contexts, rewards and regret.

Axes: B contexts of a step, D features, A actions.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models import findings
from haiku_models.data import bandits, labels
from haiku_models.data.tables import numeric
from haiku_models.data.tables.dataset import Tables
from haiku_models.data.tables.raw import RawEncoder
from haiku_models.data.tables.targets import ClassTarget
from haiku_models.errors import UsageError, check_choice, listing, require
from haiku_models.rl.bandits.players import LINEAR
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks import answers, table_ports
from haiku_models.tasks.encoder import Encoder
from haiku_models.training.batches import TrainingSet
from haiku_models.training.selection import Checkpoint, Checkpoints
from haiku_models.training.servable import Servable, Serving, label_array
from haiku_models.training.state import Weights
from haiku_models.training.task import Exportable, Task

logger = findings.logger(__name__)

MAX_COVARIANCE_ENTRIES = 50_000_000
_MOST_HELD_OUT = 2000
_COLUMNS = ("prediction", "reward")


class Bandit(Task):
    """The contexts and rewards that `config.data` and `config.bandit` name.

    The model's outputs are expected rewards [B, A]. Regret is against the best expected reward.
    """

    REQUIRED_HOOKS = ("outputs",)
    RESUMES_AS_FITTED = True
    kind = "bandits"

    def check_config(self) -> None:
        config = self.config
        bandit = config.bandit
        require(config.ema_decay is None, "ema_decay", "None for a bandit", config.ema_decay)
        for key in ("weight", "exposure", "increasing", "decreasing"):
            value = config.data.get(key)
            require(value is None, f"data.{key}", "None for a bandit", value)
        self.precision.require_full("a bandit")
        require(0 <= bandit.epsilon <= 1, "bandit.epsilon", "0 to 1", bandit.epsilon)
        require(0 < bandit.wheel_delta < 1, "bandit.wheel_delta", "0 to 1", bandit.wheel_delta)
        check_choice("bandit.rewards", bandit.rewards or "classes", ("classes", "mushroom"))

    # The problem.

    @functools.cached_property
    def payoffs(self) -> bandits.Payoffs:
        """What the actions pay."""
        if self._is_wheel:
            return bandits.wheel_payoffs()
        target = self._tables.encoder.target
        if not isinstance(target, ClassTarget):
            raise UsageError(f"data.task: a bandit needs classes, got {target.task}.")
        classes = labels.typed(target.classes, target.label_type)
        return bandits.class_payoffs(classes, self.config.bandit.rewards)

    def least_rows_per_device(self) -> int:
        """Every device would learn from the whole batch, so more devices gain nothing."""
        return self.config.batch_size

    def load_training_set(self) -> TrainingSet:
        contexts = self._parts["train"]
        actions = self.payoffs.actions
        width = contexts.inputs.shape[1]
        entries = len(actions) * width**2
        if entries > MAX_COVARIANCE_ENTRIES:
            raise UsageError(
                f"{self.config.data.path}: {len(actions):,} actions times {width:,} "
                f"features squared is {entries:,}, and the linear baselines take up to "
                f"{MAX_COVARIANCE_ENTRIES:,}. Use fewer columns, or lower data.max_categories."
            )
        low, high = self.payoffs.bounds
        logger.info("Actions: %s. Rewards run from %.3g to %.3g.", listing(actions), low, high)
        inputs = contexts.inputs.astype(self.precision.dtype)
        return TrainingSet({"inputs": inputs, "classes": contexts.classes})

    def fingerprints(self) -> dict[str, str]:
        return {} if self._is_wheel else self._tables.loaded.fingerprints

    def starts_afresh(self, module: str) -> bool:
        return module == "totals"

    def preprocessing(self) -> Any:
        if self._is_wheel:
            return None
        return self.stored or self._tables.encoder.to_json() | self._tables.plan.to_json()

    # Judging.

    def validate(self, weights: Weights) -> Mapping[str, float]:
        totals = weights.state["totals"]
        baselines = {f"regret_{name}": totals[name] for name in (*LINEAR, "uniform")}
        return {"regret": totals["model"], **self._held_out(weights, "validation"), **baselines}

    def test(self, best: Checkpoint) -> Mapping[str, float]:
        totals = best.weights.state["totals"]
        return {
            "regret": totals["model"],
            "regret_share": _share(totals["model"], totals["uniform"]),
            "reward": totals["reward"],
            **(self._held_out(best.weights, "test") if "test" in self._parts else {}),
            "count": totals["count"],
        }

    def baseline_regrets(self, last: Sequence[Weights]) -> Mapping[str, Mapping[str, float]]:
        """Returns the baselines' metrics, which each seed's `last` weights have summed."""
        seeds = [weights.state["totals"] for weights in last]
        return {
            name: {
                "test/regret": float(np.mean([totals[name] for totals in seeds])),
                "test/regret_share": float(np.mean([_share(t[name], t["uniform"]) for t in seeds])),
            }
            for name in (*LINEAR, "uniform")
        }

    def test_on(self, best_checkpoints: Checkpoints, path: str) -> Sequence[Mapping[str, float]]:
        if self._is_wheel:
            return super().test_on(best_checkpoints, path)
        rows = self._tables.read(path, labelled=True)
        rows = rows.take(rows.targets >= 0)
        contexts = bandits.Contexts(rows.inputs, rows.targets)
        return [
            self._regret(best.weights, contexts) | {"count": len(rows)} for best in best_checkpoints
        ]

    def predict(self, best_checkpoints: Checkpoints, path: str, keep: Sequence[str]) -> Predictions:
        def columns(inputs: np.ndarray, exposure: Any = None) -> Predictions:
            inputs = inputs.astype(self.precision.dtype)
            by_seed = [self._estimates(best.weights, inputs) for best in best_checkpoints]
            estimates = np.mean(by_seed, axis=0, dtype=np.float64)
            chosen = [self.payoffs.actions[action] for action in estimates.argmax(axis=1)]
            return {"prediction": chosen, "reward": estimates.max(axis=1).round(6).tolist()}

        if self._is_wheel:
            rows = numeric.read(path, bandits.WHEEL_COLUMNS, keep)
            return answers.of_numbers(rows, columns(bandits.wheel_features(rows.values)))
        self.require_stored()
        examples = self._tables.read(path, labelled=False)
        encoder = Encoder(self.config)
        return answers.of(examples, keep, self._tables, encoder, columns, lambda: _COLUMNS)

    def input_columns(self) -> Sequence[Sequence[str]]:
        return [bandits.WHEEL_COLUMNS] if self._is_wheel else self._tables.encoder.layouts

    def exportable(self, best_checkpoints: Checkpoints) -> Exportable | None:
        if self._is_wheel:  # The wheel is a benchmark, with nothing to deploy.
            return None
        encoder = RawEncoder(self._tables.encoder, self._tables.spec.read_options)

        def function(raw: jax.Array) -> dict[str, jax.Array]:
            rewards = self._traced(best_checkpoints, encoder.encode(raw))
            return {"prediction": rewards.argmax(axis=1), "rewards": rewards}

        about = {"columns": encoder.about(), "actions": self.payoffs.actions}
        example = np.zeros((1, len(self._tables.encoder.features)), self.precision.dtype)
        return Exportable(function, (example,), about)

    def servable(self, best_checkpoints: Checkpoints, serving: Serving) -> Servable:
        if self._is_wheel:
            return super().servable(best_checkpoints, serving)
        options = self._tables.spec.options_for_new_rows
        inputs = table_ports.inputs(self._tables.encoder, options, None)

        def function(given: Mapping[str, Any]) -> dict[str, jax.Array]:
            rewards = self._traced(best_checkpoints, inputs.joined(given))
            best = {"prediction": rewards.argmax(axis=1), "reward": rewards.max(axis=1)}
            return best | {"rewards": rewards}

        actions = {"prediction": label_array(self.payoffs.actions)}
        return Servable(function, inputs.ports, serving.predict(inputs.frame), labels=actions)

    def _traced(self, best_checkpoints: Checkpoints, inputs: jax.Array) -> jax.Array:
        """The seeds' mean rewards [B, A], in JAX."""
        by_seed = [self.runner.outputs(best.weights, inputs) for best in best_checkpoints]
        return jnp.mean(jnp.stack(by_seed), axis=0)

    def _held_out(self, weights: Weights, part: str) -> dict[str, float]:
        contexts = bandits.Contexts(*(array[:_MOST_HELD_OUT] for array in self._parts[part]))
        return self._regret(weights, contexts)

    def _estimates(self, weights: Weights, inputs: np.ndarray) -> np.ndarray:
        return self.runner.mapper.map(self.runner.outputs, weights, inputs)

    def _regret(self, weights: Weights, contexts: bandits.Contexts) -> dict[str, float]:
        """Returns the mean regret of greedy choices, on contexts that were never played."""
        estimates = self._estimates(weights, contexts.inputs.astype(self.precision.dtype))
        means = self.payoffs.means[contexts.classes]
        regrets = means.max(axis=1) - means[np.arange(len(means)), estimates.argmax(axis=1)]
        return {"greedy_regret": float(regrets.mean())}

    @property
    def _is_wheel(self) -> bool:
        return self.config.data.path == bandits.WHEEL

    @functools.cached_property
    def _tables(self) -> Tables:
        data = {**self.config.data, "task": self.config.data.task or "classification"}
        tables = Tables({"data": data, "precision": self.config.precision}, self.stored)
        if self.stored is None and self.start:
            tables.earlier = self.start.preprocessing
        return tables

    @functools.cached_property
    def _parts(self) -> dict[str, bandits.Contexts]:
        if self._is_wheel:
            return bandits.wheel_contexts(
                self.config.bandit.wheel_delta, self._tables.spec.split_seed
            )
        return {k: bandits.Contexts(v.inputs, v.targets) for k, v in self._tables.parts.items()}


def _share(regret: float, uniform: float) -> float:
    return float(regret / uniform) if uniform else 0.0
