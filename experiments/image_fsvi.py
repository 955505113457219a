"""Variational inference for a ResNet, in function space (Rudner et al. 2022) or in weight space.

Axes: B batch, M context inputs, G images for each context input, F features, K classes.
"""

import dataclasses
import sys
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import optax

from haiku_models import platform
from haiku_models.data.images.dataset import Images
from haiku_models.errors import check_choice, require, require_positive
from haiku_models.nets import dropout
from haiku_models.nets.resnet import stochastic
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks.heads.classification import ClassSummary
from haiku_models.tasks.images.encoder import ImageEncoder
from haiku_models.tasks.images.models import MODELS
from haiku_models.tasks.supervised import Supervised
from haiku_models.training.gradient import GradientExperiment
from haiku_models.training.state import AXIS, Metrics, PyTree

_CONTEXTS = ("blend", "noise", "image")
_MOST_SAMPLES = 1000


class StochasticClassifier(GradientExperiment):
    """Descends the cross-entropy under one draw of the weights, plus a KL divergence from a prior.

    If only the last layer is stochastic, the divergence is between the logits at context inputs.
    """

    TIES_GO_TO_LATER = True
    VALIDATIONS_PER_RUN = 10

    def make_task(self) -> Supervised:
        models = dataclasses.replace(MODELS, family="stochastic")
        return _WithEntropy(self, Images, ImageEncoder, models)

    def check_config(self) -> None:
        super().check_config()
        config = self.config
        require_positive(config, "prior_variance", "context.every", "num_samples")
        count = config.num_samples
        require(count <= _MOST_SAMPLES, "num_samples", f"at most {_MOST_SAMPLES:,}", count)
        require(config.kl_scale >= 0, "kl_scale", "0 or more", config.kl_scale)
        check_choice("context.kind", config.context.kind, _CONTEXTS)
        name = config.model.name
        require(":" not in name, "model.name", "resnet_fsvi or resnet50_fsvi", name)
        rate = config.model.dropout_rate
        has_dropout = config.model.dropout
        require(has_dropout or not rate, "model.dropout_rate", "0, or model.dropout=True", rate)

    def forward(self, inputs: jax.Array, is_training: bool) -> Any:
        """In evaluation, the log of the mean probabilities. In training, logits and the penalty."""
        model = self.task.build_model()
        options = self.config.model
        if not is_training:
            count = self.config.num_samples if options.stochastic_parameters else 1
            return jnp.log(model.sample(inputs, count).mean)
        trains_backbone = not self.config.freeze_backbone
        if hk.running_init() or not options.stochastic_parameters:
            return model(inputs, trains_backbone), jnp.zeros(())
        prior = self.config.prior_variance
        dtype = self.precision.dtype
        if not options.linear_model:
            logits = model(inputs, trains_backbone)
            weights = optax.tree.cast(model.distributions(), dtype)
            return logits, stochastic.weight_space_kl(weights, prior) / self.batches.size

        # Contexts join the batch, so that batch norm treats them as it does any other image.
        contexts, context_rows = self._contexts(inputs)
        with dropout.global_rows(jnp.concatenate([dropout.rows_of(inputs), context_rows])):
            features, last = model.linearised(jnp.concatenate([inputs, contexts]), trains_backbone)
        at_contexts = jax.lax.all_gather(features[len(inputs) :], AXIS, tiled=True)  # [M, F + 1]
        kl = stochastic.function_space_kl(
            at_contexts.astype(dtype), optax.tree.cast(last, dtype), prior
        )
        return features[: len(inputs)] @ last.draw(True), kl / len(at_contexts)

    def loss(self, outputs: PyTree, batch: PyTree) -> jax.Array:
        logits, kl = outputs
        return optax.softmax_cross_entropy(logits, batch["targets"]) + self.config.kl_scale * kl

    def measures(self, outputs: PyTree, batch: PyTree) -> Metrics:
        logits, kl = outputs
        return {"nll": optax.softmax_cross_entropy(logits, batch["targets"]).mean(), "kl": kl}

    def training_data(self) -> PyTree:
        config = self.config
        if config.model.stochastic_parameters and config.model.linear_model:
            share = config.batch_size // self.devices.num_shards // config.accumulation_steps
            expected = f"a divisor of the {share} images that a device takes at once"
            every = config.context.every
            require(share % every == 0, "context.every", expected, every)
        return super().training_data()

    def _contexts(self, inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Makes a context input from each G images, with a row index beyond the batch's."""
        every = self.config.context.every
        kind = self.config.context.kind
        rows = self.config.batch_size + dropout.rows_of(inputs)[::every]
        groups = inputs.reshape(-1, every, *inputs.shape[1:])  # [M, G, ...]
        if kind == "noise":
            keys = jax.vmap(jax.random.fold_in, (None, 0))(hk.next_rng_key(), rows)
            draw = jax.vmap(lambda key: jax.random.normal(key, inputs.shape[1:], jnp.float32))
            return draw(keys).astype(inputs.dtype), rows
        if kind == "blend":  # The square root keeps the contrast that a mean would lose.
            return groups.sum(axis=1) / every**0.5, rows
        return groups[:, 0], rows


class _WithEntropy(Supervised):
    def columns(self, predicted: ClassSummary) -> Predictions:
        return {**super().columns(predicted), "entropy": predicted.entropy.tolist()}


if __name__ == "__main__":
    platform.main(StochasticClassifier, sys.argv)
