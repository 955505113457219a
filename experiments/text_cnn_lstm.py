"""A CNN-LSTM that classifies or scores the texts in a table.

Axes: N texts, T tokens, K outputs: one for each class, or one for a score.
"""

import dataclasses
import functools
import logging
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from haiku_models import hosts, platform
from haiku_models.data.tables.targets import TARGET_KINDS, ClassTarget, Target
from haiku_models.data.text import labelled
from haiku_models.data.text.spec import LabelledSpec
from haiku_models.data.text.vocabulary import BEGIN, UNKNOWN
from haiku_models.errors import counted
from haiku_models.nets import registry
from haiku_models.nets.text import cnn_lstm
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks import classification, portable
from haiku_models.tasks.regression import Gaussians
from haiku_models.tasks.rows import Rows
from haiku_models.tasks.targets import baseline_scores, task_of
from haiku_models.tasks.text.experiment import TOKENS, TextExperiment
from haiku_models.training.definition import Exportable
from haiku_models.training.selection import Best
from haiku_models.training.state import PyTree, Weights

logger = logging.getLogger(__name__)

_EPOCHS = 8


class TextClassifier(TextExperiment):
    """BEGIN frames each text, so that the model's windows cover its first and last words."""

    SPEC = LabelledSpec
    KIND = "labelled texts"
    MODELS = "sentence", "classification"
    EXAMPLE = "--config.data.path=TABLE, with a column of texts and one of classes or scores"
    VALIDATIONS_A_RUN = 25
    RESUMES_AS_FITTED = True

    @functools.cached_property
    def dataset(self) -> labelled.LabelledTexts:
        """The texts, divided into parts."""
        stored = None if self.stored_preprocessing is None else self._target
        return labelled.load(self.spec, stored)

    def fit(self) -> dict[str, Any]:
        return {
            "vocabulary": self.vocabulary_for(self.dataset.parts["train"].texts),
            "column": self.dataset.column,
            "task": self.dataset.target.task,
            "target": dataclasses.asdict(self.dataset.target),
        }

    def text_fingerprints(self) -> dict[str, str]:
        return self.dataset.fingerprints

    def is_fresh(self, module: str) -> bool:
        return module.endswith("/output")

    def training_data(self) -> PyTree:
        rows, most = self._tokens["train"], self.spec.max_length
        if cut := sum(len(row) > most for row in rows):
            count = counted(cut, "training text")
            logger.warning("%s: only the last %d tokens are read (data.max_length).", count, most)
        self.check_model()
        framed = list(map(self._framed, rows))
        inputs = _padded(framed, max(map(len, framed)))
        return {
            "inputs": inputs,
            "targets": self._target.encode(self.dataset.parts["train"].labels),
        }

    def example_inputs(self) -> PyTree:
        return np.ones((1, 1), np.int32)

    def default_steps(self) -> int:
        """Eight epochs, within limits."""
        return self.steps_of_epochs(_EPOCHS, 300, 30_000)

    def forward(self, inputs: jax.Array, is_training: bool) -> jax.Array:
        info = {"num_classes": self._num_outputs, "vocab_size": self.vocabulary.size}
        return registry.build(data_info=info, **self.config.model)(inputs, is_training)

    def loss(self, outputs: jax.Array, batch: PyTree) -> jax.Array:
        if not isinstance(self._target, ClassTarget):
            return (outputs - batch["targets"]) ** 2
        return optax.softmax_cross_entropy_with_integer_labels(outputs, batch["targets"])

    def validate(self, weights: Weights) -> Mapping[str, float]:
        predicted = self._predicted(weights, self._tokens["validation"])
        return self._task.validate(predicted, self.dataset.parts["validation"].labels)

    def test(self, best: Best) -> Mapping[str, float]:
        if "test" not in self._tokens:
            return {}
        predicted = self._pooled([best], self._tokens["test"])
        return self._task.score(predicted, self.dataset.parts["test"].labels)

    def baselines(self) -> Mapping[str, Mapping[str, float]]:
        """The linear one is on tf-idf weights of the same tokens."""
        from sklearn.feature_extraction.text import TfidfVectorizer

        weigher = TfidfVectorizer(analyzer=np.ndarray.tolist, norm=None, binary=True)
        inputs = weigher.fit_transform(self._tokens["train"])
        scale = 4 / np.sqrt(inputs.power(2).sum() / inputs.shape[0])
        parts = {}
        for name, part in self.dataset.parts.items():
            weighted = inputs if name == "train" else weigher.transform(self._tokens[name])
            parts[name] = weighted * scale, part.labels
        return baseline_scores(self._task, parts)

    def test_predictions(self, bests: Sequence[Best]) -> Predictions | None:
        if (part := self.dataset.parts.get("test")) is None:
            return None
        columns = self._task.columns(self._pooled(bests, self._tokens["test"]))
        return {"id": part.rows.tolist(), **columns, **self._task.truth_columns(part.labels)}

    def predict(self, bests: Sequence[Best], path: str, keep: Sequence[str]) -> Predictions:
        self.require_stored_preprocessing()
        table, texts = labelled.to_predict(path, self.spec, self.fitted["column"])
        kept, rows = table.columns_named("--keep", keep), list(map(self.vocabulary.encode, texts))
        unreadable = {row: ["there is no text"] for row, own in enumerate(rows) if not len(own)}
        unreadable |= {row: [why] for row, why in table.broken.items()}
        notes = {row: note for row, own in enumerate(rows) if (note := self._notes(own))}
        answer = Rows(table, kept, np.empty((len(rows), 0)), unreadable, notes).answer
        return answer(self._task.columns(self._pooled(bests, rows)))

    def input_columns(self) -> Sequence[Sequence[str]]:
        return [[self.fitted["column"] or "text"]]

    def exportable(self, bests: Sequence[Best]) -> Exportable:
        def function(tokens: jax.Array) -> dict[str, jax.Array]:
            outputs = jnp.stack([self.outputs(best.weights, tokens) for best in bests])
            if isinstance(target, ClassTarget):
                return portable.classes(jax.nn.softmax(outputs).mean(axis=0))
            scales = jnp.array([best.metrics["interval_scale"] for best in bests])
            return portable.numbers(target, outputs.mean(axis=0), jnp.mean(scales**2))

        target = self._target
        example = self._framed(np.zeros(self.spec.max_length, np.int32))[None]
        how = "1, 1, the text's tokens, 1 until their number divides by 4, then 1, 1, then zeros"
        about: dict[str, Any] = {"tokens": f"{how}. {TOKENS}"}
        about |= {"classes": target.classes} if isinstance(target, ClassTarget) else {}
        return Exportable(function, (example,), about)

    def illustrations(self, bests: Sequence[Best]) -> Mapping[str, Any] | None:
        part = self.dataset.parts.get("test")
        if part is None or hosts.count() > 1 or not isinstance(self._target, ClassTarget):
            return None
        found = self._pooled(bests, self._tokens["test"])
        worst = classification.worst_mistakes(found.argmax(axis=1), found.max(axis=1), part.labels)
        return {"texts": {str(part.rows[row]): part.texts[row][:500] for row in worst}}

    @functools.cached_property
    def _target(self) -> Target:
        return TARGET_KINDS[self.fitted.get("task", "classification")](**self.fitted["target"])

    @functools.cached_property
    def _task(self) -> Any:
        return task_of(self._target)

    @property
    def _num_outputs(self) -> int:
        return len(self._target.classes) if isinstance(self._target, ClassTarget) else 1

    @functools.cached_property
    def _tokens(self) -> dict[str, list[np.ndarray]]:
        parts = self.dataset.parts.items()
        return {name: list(map(self.vocabulary.encode, part.texts)) for name, part in parts}

    def _notes(self, tokens: np.ndarray) -> list[str]:
        most, unknown = self.spec.max_length, int((tokens == UNKNOWN).sum())
        notes = [f"only the last {most} of {len(tokens):,} tokens were read"] * (len(tokens) > most)
        return notes + [f"{unknown} of {len(tokens)} tokens are unknown"] * (
            2 * unknown > len(tokens)
        )

    def _framed(self, tokens: np.ndarray) -> np.ndarray:
        tokens, margin = tokens[-self.spec.max_length :], cnn_lstm.KERNEL // 2
        return np.pad(
            tokens, (margin, margin + -len(tokens) % cnn_lstm.POOL), constant_values=BEGIN
        )

    def _predicted(self, weights: Weights, rows: Sequence[np.ndarray]) -> Any:
        """Probabilities [N, K], or `Gaussians`. Padding to a few widths compiles few programs."""
        framed = list(map(self._framed, rows))
        widths = np.array([max(2 ** (len(row) - 1).bit_length(), 64) for row in framed])
        logits = np.zeros((len(rows), self._num_outputs))
        for width in np.unique(widths):
            inputs = _padded([framed[row] for row in np.flatnonzero(widths == width)], width)
            logits[widths == width] = self.map_examples(self.outputs, weights, inputs)
        if not isinstance(self._target, ClassTarget):
            return Gaussians(logits, np.ones_like(logits))
        return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))

    def _pooled(self, bests: Sequence[Best], rows: Sequence[np.ndarray]) -> Any:
        task = self._task
        return task.pool(
            [task.calibrate(self._predicted(b.weights, rows), b.metrics) for b in bests]
        )


def _padded(rows: Sequence[np.ndarray], width: int) -> np.ndarray:
    return np.stack([np.pad(row, (0, width - len(row))) for row in rows])


if __name__ == "__main__":
    platform.main(TextClassifier, sys.argv)
