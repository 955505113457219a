"""A CNN-LSTM that classifies the texts in a table.

Axes: N texts, T tokens, K classes.
"""

import collections
import dataclasses
import functools
import logging
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from haiku_models import hosts, platform
from haiku_models.data.tables.targets import ClassTarget
from haiku_models.data.text import labelled
from haiku_models.data.text.spec import LabelledSpec
from haiku_models.data.text.vocabulary import BEGIN, UNKNOWN
from haiku_models.errors import counted
from haiku_models.nets import registry
from haiku_models.nets.text import cnn_lstm
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks import classification, portable
from haiku_models.tasks.classification import Classification
from haiku_models.tasks.rows import Rows
from haiku_models.tasks.text.experiment import TOKENS, TextExperiment
from haiku_models.training.definition import Exportable
from haiku_models.training.experiment import mean_metrics
from haiku_models.training.selection import Best
from haiku_models.training.state import PyTree, Weights

logger = logging.getLogger(__name__)

_EPOCHS = 8


class TextClassifier(TextExperiment):
    """BEGIN frames each text, so that the model's windows cover its first and last words."""

    SPEC = LabelledSpec
    KIND = "labelled texts"
    MODELS = "sentence", "classification"
    EXAMPLE = "--config.data.path=TABLE, with a column of texts and one of classes"
    VALIDATIONS_A_RUN = 25

    @functools.cached_property
    def dataset(self) -> labelled.LabelledTexts:
        """The texts, divided into parts."""
        return labelled.load(self.spec)

    def fit(self) -> dict[str, Any]:
        return {
            "vocabulary": self.vocabulary_for(self.dataset.parts["train"].texts),
            "column": self.dataset.column,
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
        return {"inputs": inputs, "targets": self.dataset.parts["train"].labels}

    def example_inputs(self) -> PyTree:
        return np.ones((1, 1), np.int32)

    def default_steps(self) -> int:
        """Eight epochs, within limits."""
        return self.steps_of_epochs(_EPOCHS, 300, 30_000)

    def forward(self, inputs: jax.Array, is_training: bool) -> jax.Array:
        classes = len(self.fitted["target"]["classes"])
        info = {"num_classes": classes, "vocab_size": self.vocabulary.size}
        return registry.build(data_info=info, **self.config.model)(inputs, is_training)

    def loss(self, outputs: jax.Array, batch: PyTree) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(outputs, batch["targets"])

    def validate(self, weights: Weights) -> Mapping[str, float]:
        return self._score(self._probabilities(weights, self._tokens["validation"]), "validation")

    def test(self, best: Best) -> Mapping[str, float]:
        if "test" not in self._tokens:
            return {}
        return self._score(self._pooled([best], self._tokens["test"]), "test")

    def baselines(self) -> Mapping[str, Mapping[str, float]]:
        """The linear one is on tf-idf weights of the same tokens."""
        from sklearn.feature_extraction.text import TfidfVectorizer

        weigher = TfidfVectorizer(analyzer=np.ndarray.tolist, norm=None, binary=True)
        inputs = weigher.fit_transform(self._tokens["train"])
        scale = 4 / np.sqrt(inputs.power(2).sum() / inputs.shape[0])
        scores: dict[str, dict[str, float]] = collections.defaultdict(dict)
        labels = self.dataset.parts["train"].labels
        for name, predict in self._task.baselines(inputs * scale, labels).items():
            for part, rows in list(self._tokens.items())[1:]:
                found = self._score(predict(weigher.transform(rows) * scale), part)
                scores[name] |= mean_metrics(part, [found])
        return dict(scores)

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
            each = [jax.nn.softmax(self.outputs(best.weights, tokens)) for best in bests]
            return portable.classes(sum(each[1:], each[0]) / len(each))

        example = self._framed(np.zeros(self.spec.max_length, np.int32))[None]
        how = "1, 1, the text's tokens, 1 until their number divides by 4, then 1, 1, then zeros"
        about = {"tokens": f"{how}. {TOKENS}", "classes": self.fitted["target"]["classes"]}
        return Exportable(function, (example,), about)

    def illustrations(self, bests: Sequence[Best]) -> Mapping[str, Any] | None:
        if (part := self.dataset.parts.get("test")) is None or hosts.count() > 1:
            return None
        found = self._pooled(bests, self._tokens["test"])
        worst = classification.worst_mistakes(found.argmax(axis=1), found.max(axis=1), part.labels)
        return {"texts": {str(part.rows[row]): part.texts[row][:500] for row in worst}}

    @functools.cached_property
    def _task(self) -> Classification:
        return Classification(ClassTarget(**self.fitted["target"]))

    @functools.cached_property
    def _tokens(self) -> dict[str, list[np.ndarray]]:
        parts = self.dataset.parts.items()
        return {name: list(map(self.vocabulary.encode, part.texts)) for name, part in parts}

    def _score(self, probabilities: np.ndarray, part: str) -> dict[str, float]:
        return self._task.score(probabilities, self.dataset.parts[part].labels)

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

    def _probabilities(self, weights: Weights, rows: Sequence[np.ndarray]) -> np.ndarray:
        """Returns [N, K]. Texts are padded to a few widths, so that few programs are compiled."""
        framed = list(map(self._framed, rows))
        widths = np.array([max(2 ** (len(row) - 1).bit_length(), 64) for row in framed])
        logits = np.zeros((len(rows), len(self.fitted["target"]["classes"])))
        for width in np.unique(widths):
            inputs = _padded([framed[row] for row in np.flatnonzero(widths == width)], width)
            logits[widths == width] = self.map_examples(self.outputs, weights, inputs)
        return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))

    def _pooled(self, bests: Sequence[Best], rows: Sequence[np.ndarray]) -> np.ndarray:
        return self._task.pool([self._probabilities(best.weights, rows) for best in bests])


def _padded(rows: Sequence[np.ndarray], width: int) -> np.ndarray:
    return np.stack([np.pad(row, (0, width - len(row))) for row in rows])


if __name__ == "__main__":
    platform.main(TextClassifier, sys.argv)
