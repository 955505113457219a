"""An MLP, or an ensemble of them, on a table.

`GradientExperiment` transforms `forward`, and training/objective.py takes `jax.grad` of `loss`.
training/program.py runs that update under `jax.pmap`, with the state donated. For another loss,
subclass this experiment and override `loss`, as docs/architecture.md shows.

Axes: B batch, D encoded inputs, T targets, E ensemble members, O outputs.
"""

import functools
import sys
from typing import Any

import jax
import optax

from haiku_models import platform
from haiku_models.data.tables.dataset import Tables
from haiku_models.errors import require
from haiku_models.nets import table_ensemble
from haiku_models.tasks.models import Models
from haiku_models.tasks.supervised import Supervised
from haiku_models.tasks.table import TableInputs
from haiku_models.training.gradient import GradientExperiment, Loss
from haiku_models.training.optimizers import Hyper
from haiku_models.training.state import PyTree, Weights


class TableMLP(GradientExperiment):
    """Each member minimises its negative log-likelihood, and predictions are their mixture."""

    task: Supervised

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self._is_table_ensemble:
            # This model fits in a few epochs. The best of more validations would often be luck.
            self.VALIDATIONS_PER_RUN = 20

    def check_config(self) -> None:
        super().check_config()
        for key in ("input_penalty", "reference_steps"):
            value = self.config.get(key)
            require((value or 0) >= 0, key, "0 or more, or None", value)
        patience = self.config.get("regression_patience")
        require(patience is None or patience > 0, "regression_patience", "1 or more", patience)

    def make_task(self) -> Supervised:
        """`Tables` reads and splits the file, and encodes each row as numbers [D]."""
        model = self.config.model
        is_ensemble = model.name in ("table_ensemble", "mlp_ensemble") and model.num_members > 1
        can_cross_fit = is_ensemble and self._keeps("forward", "training_data", "validate", "test")
        models = Models(
            "mlp",
            follows_head=self._keeps("forward", "loss", "training_data", "validate", "test"),
            cross_fits=bool(self.config.get("cross_fit")) and can_cross_fit,
        )
        return Supervised(self, Tables, TableInputs, models)

    def forward(self, inputs: jax.Array, is_training: bool) -> jax.Array:
        """Maps rows [B, D] to [B, E, O]: logits, or T means and then T raw scales.

        With a `regression_loss` other than nll or laplace there are only the means, or their logs.
        """
        ensemble = self.task.build_model()  # `config.model`: by default a `nets.TableEnsemble`
        outputs = ensemble(inputs, is_training and not self.config.get("freeze_backbone"))
        return outputs.reshape(len(outputs), -1, outputs.shape[-1])

    def loss(self, outputs: jax.Array, batch: PyTree) -> jax.Array | Loss:
        """The members' Gaussian negative log-likelihoods [B, E, T] of scaled "targets" [B, T].

        `regression_loss` chooses another. For classes it is cross-entropy [B, E], of indices [B].
        """
        return self.head.loss(outputs, batch)  # tasks/heads/regression.py or classification.py

    def make_optax_optimizer(
        self, learning_rate: Any, hyper: Hyper
    ) -> optax.GradientTransformation:
        """The config's optimiser, after the gradient of `input_penalty` is added."""
        optimizer = super().make_optax_optimizer(learning_rate, hyper)
        if "input_penalty" not in hyper:
            return optimizer
        add = functools.partial(
            table_ensemble.with_penalty_on_scales, strength=hyper["input_penalty"]
        )
        return optax.chain(optax.stateless(add), optimizer)

    def hyperparameters(self) -> dict[str, Any]:
        """Adapts the peak rate to the run's length, and `input_penalty` to the number of rows."""
        hyper = super().hyperparameters()
        if steps := self.config.get("reference_steps"):
            hyper["learning_rate"] *= min(steps / self.horizon, 1) ** 0.5
        if self._is_table_ensemble and (penalty := self.config.get("input_penalty")):
            hyper["input_penalty"] = penalty / self.batches.size
        return hyper

    def default_steps(self) -> int:
        """Some tens of epochs, within limits that suit small and large tables."""
        if self._is_table_ensemble:
            least = min(max(3 * self.batches.size, 100), 400)
            return self.steps_of_epochs(
                35, least, 10_000 if self.config.batch_size < 1024 else 5000
            )
        return self.steps_of_epochs(30, 2000, 20_000, digits=-3)

    @property
    def stopping_patience(self) -> int | None:
        """A classifier's validation loss often rises and then falls again, so it trains on."""
        is_regression = self.task.target.task == "regression"
        usual = self.config.get("regression_patience") if is_regression else None
        return super().stopping_patience or usual

    def initial_weights(self) -> Weights | None:
        """The weights of `init_from`, or else only bin edges, fitted to the training rows."""
        earlier = super().initial_weights()
        if earlier is not None or not self._is_table_ensemble:
            return earlier
        state = self.weight_shapes().state
        return Weights({}, table_ensemble.fitted_edges(state, self.data["inputs"]))

    def _keeps(self, *hooks: str) -> bool:
        """Whether no subclass has replaced any of these hooks."""
        return all(getattr(type(self), hook) is getattr(TableMLP, hook) for hook in hooks)

    @property
    def _is_table_ensemble(self) -> bool:
        return bool(self.config.model.name == "table_ensemble")


if __name__ == "__main__":
    platform.main(TableMLP, sys.argv)
