"""Whole texts as inputs: tokens, framed for a convolution and padded.

Axes: N texts, T tokens.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from haiku_models import findings
from haiku_models.data.examples import Examples
from haiku_models.data.text.spec import LabelledSpec
from haiku_models.data.text.vocabulary import BEGIN, UNKNOWN, Vocabulary
from haiku_models.errors import counted
from haiku_models.nets.text import cnn_lstm
from haiku_models.tasks.encoder import Encoder
from haiku_models.tasks.text import vocabularies
from haiku_models.training.batches import TrainingSet
from haiku_models.training.devices import Devices
from haiku_models.training.evaluation import ExampleMapper, Function
from haiku_models.training.state import PyTree, Weights

logger = findings.logger(__name__)

_LEAST_WIDTH = 64
_LEAST_ROWS_PER_DEVICE = 128


class TextEncoder(Encoder):
    """BEGIN frames each text, so that the model's windows cover its first and last words."""

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        """What the tokens mean."""
        return Vocabulary.from_json(self.fitted["vocabulary"])

    def fit(self, inputs: Sequence[str]) -> dict[str, Any]:
        return {"vocabulary": vocabularies.fit_vocabulary(LabelledSpec(**self.config.data), inputs)}

    def refit(self, inputs: Sequence[str], earlier: Mapping[str, Any]) -> dict[str, Any]:
        return {"vocabulary": earlier["vocabulary"]}

    def encode(self, inputs: Sequence[str]) -> list[np.ndarray]:
        """Returns each text's tokens. They are padded later, when they are batched."""
        return list(map(self.vocabulary.encode, inputs))

    def notes(self, encoded: Sequence[np.ndarray]) -> dict[int, list[str]]:
        notes: dict[int, list[str]] = {}
        for index, tokens in enumerate(encoded):
            unknown = int((tokens == UNKNOWN).sum())
            if len(tokens) > self._max_length:
                notes[index] = [
                    f"only the last {self._max_length} of {len(tokens):,} tokens were read"
                ]
            if 2 * unknown > len(tokens):
                notes.setdefault(index, []).append(f"{unknown} of {len(tokens)} tokens are unknown")
        return notes

    def fingerprints(self) -> dict[str, str]:
        return vocabularies.fingerprints(self.fitted["vocabulary"])

    def data_info(self) -> dict[str, Any]:
        return {"vocab_size": self.vocabulary.size}

    def example_inputs(self) -> np.ndarray:
        return np.ones((1, 1), np.int32)

    def training_set(self, devices: Devices) -> TrainingSet:
        rows = self.encode(self.train.inputs)
        cut = sum(len(row) > self._max_length for row in rows)
        if cut:
            count = counted(cut, "training text")
            logger.warning(
                "%s: only the last %d tokens are read (data.max_length).", count, self._max_length
            )
        framed = list(map(self._framed, rows))
        inputs = _padded(framed, max(map(len, framed)))
        return TrainingSet({"inputs": inputs, **self.labels})

    def least_rows_per_device(self) -> int:
        return _LEAST_ROWS_PER_DEVICE

    def map(
        self,
        mapper: ExampleMapper,
        model: Function,
        seeds: Sequence[Weights],
        encoded: Sequence[np.ndarray],
    ) -> Iterator[list[PyTree]]:
        """Padding to a few widths compiles few programs."""
        seeds = list(map(mapper.upload, seeds))
        framed = list(map(self._framed, encoded))
        widths = np.array([max(2 ** (len(row) - 1).bit_length(), _LEAST_WIDTH) for row in framed])
        results = []
        for width in np.unique(widths):
            inputs = _padded([framed[row] for row in np.flatnonzero(widths == width)], width)
            results.append([mapper.map(model, weights, inputs) for weights in seeds])
        unsort = widths.argsort(kind="stable").argsort()
        yield jax.tree.map(lambda *arrays: np.concatenate(arrays)[unsort], *results)

    def linear_features(self, parts: Mapping[str, Sequence[str]]) -> dict[str, Any]:
        """The tf-idf weights of the same tokens."""
        from sklearn.feature_extraction.text import TfidfVectorizer

        tokens = {name: self.encode(texts) for name, texts in parts.items()}
        tfidf = TfidfVectorizer(analyzer=np.ndarray.tolist, norm=None, binary=True)
        train = tfidf.fit_transform(tokens.pop("train"))
        scale = 4 / np.sqrt(train.power(2).sum() / train.shape[0])
        held_out = {name: tfidf.transform(rows) * scale for name, rows in tokens.items()}
        return {"train": train * scale, **held_out}

    def illustrate(self, examples: Examples, indices: Sequence[int]) -> dict[str, Any]:
        ids = examples.ids
        return {"texts": {str(ids[index]): examples.inputs[index][:500] for index in indices}}

    def to_json(self, inputs: Any) -> dict[str, Any]:
        return {}

    def export_inputs(self) -> tuple[np.ndarray, dict[str, Any]]:
        how = "1, 1, the text's tokens, 1 until their number divides by 4, then 1, 1, then zeros"
        example = self._framed(np.zeros(self._max_length, np.int32))[None]
        return example, {"tokens": f"{how}. {vocabularies.MEANING}"}

    @property
    def _max_length(self) -> int:
        return self.config.data.max_length

    def _framed(self, tokens: np.ndarray) -> np.ndarray:
        tokens = tokens[-self._max_length :]
        margin = cnn_lstm.KERNEL // 2
        margins = margin, margin + -len(tokens) % cnn_lstm.POOL
        return np.pad(tokens, margins, constant_values=BEGIN)


def _padded(rows: Sequence[np.ndarray], width: int) -> np.ndarray:
    return np.stack([np.pad(row, (0, width - len(row))) for row in rows])
