"""The task of modelling running text.

Axes: N tokens, V words.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from haiku_models.data.text import corpus, reading
from haiku_models.data.text.corpus import Corpus
from haiku_models.data.text.spec import CorpusSpec
from haiku_models.data.text.vocabulary import BEGIN, PADDING, RESERVED, UNKNOWN, Vocabulary
from haiku_models.errors import UsageError, require
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks.text import language, vocabularies, writing
from haiku_models.tasks.text.language import LanguageTask, Ring, Text
from haiku_models.tasks.text.vocabularies import unknown_note
from haiku_models.training.selection import Checkpoint, Checkpoints
from haiku_models.training.state import Weights
from haiku_models.training.task import Exportable, SampleRequest

_FEWEST_TOKENS = 1_536_000
_MOST_TOKENS = 50_000_000
_PASSAGE_TOKENS = 4096
_PASSAGES_AT_ONCE = 256


class RunningText(LanguageTask):
    """Predicts each token of a corpus from those before it in the same file."""

    SPEC = CorpusSpec
    kind = "running text"
    MODELS = "language", "text"
    EXAMPLE = "--config.data.path=FILE, a text file or a folder of them"

    @functools.cached_property
    def corpus(self) -> Corpus:
        """The tokens, divided into parts."""
        given = (self.stored or self.inherited).get("vocabulary")
        return corpus.load(self.spec, given and Vocabulary.from_json(given))

    def fit(self) -> dict[str, Any]:
        return {"vocabulary": self.corpus.vocabulary.to_json()}

    def fingerprints(self) -> dict[str, str]:
        return self.corpus.fingerprints | super().fingerprints()

    @functools.cached_property
    def ring(self) -> Ring:
        tokens = self.corpus.parts["train"]
        length = self.config.sequence_length
        size = (len(tokens) - 1) // length * length
        if not size:
            raise UsageError(
                f"{self.spec.path}: the training part has {len(tokens) - 1} tokens, fewer than "
                f"sequence_length, {length}. Give more text, or lower that."
            )
        return Ring(tokens[:size].reshape(-1, length), tokens[1 : size + 1].reshape(-1, length))

    def default_steps(self) -> int:
        """One and a half epochs of characters, or six of words or subwords, within limits."""
        epochs = 1.5 if self.vocabulary.tokenizer.name == "characters" else 6
        return self.steps_for(np.clip(epochs * self.ring.tokens.size, _FEWEST_TOKENS, _MOST_TOKENS))

    def least_validation_interval(self) -> int:
        """Long enough that validating takes about a tenth of the time at most."""
        return self.steps_for(5 * len(self.corpus.parts["validation"]))

    def validate(self, weights: Weights) -> Mapping[str, float]:
        return self._score(weights, self.corpus, "validation")

    def test(self, best: Checkpoint) -> Mapping[str, float]:
        return self._score(best.weights, self.corpus, "test") if "test" in self.corpus.parts else {}

    def test_on(self, best_checkpoints: Checkpoints, path: str) -> Sequence[Mapping[str, float]]:
        text = corpus.held_out(path, self.spec, self.vocabulary)
        return [self._score(best.weights, text, "test") for best in best_checkpoints]

    def baselines(self) -> Mapping[str, Mapping[str, float]]:
        return language.unigram_baseline({p: _counts(self.corpus, p) for p in self.corpus.parts})

    def predict(self, best_checkpoints: Checkpoints, path: str, keep: Sequence[str]) -> Predictions:
        require(set(keep) <= {"text"}, "--keep", "text, which copies each line", ",".join(keep))
        documents = reading.documents([path], self.spec.encoding)
        lines = [line for document in documents for line in reading.lines(*document)]
        rows = [np.append(self._opening, self.vocabulary.encode(line + "\n")) for line in lines]
        texts = [Text(tokens[:-1], tokens[1:]) for tokens in rows]
        return {
            "id": range(len(lines)),
            "prediction": self.mean_log_probs(best_checkpoints, texts).tolist(),
            "tokens": [len(text.labels) for text in texts],
            "note": [unknown_note(self.vocabulary.unknown(line)) for line in lines],
            **({"text": lines} if keep else {}),
        }

    def sample(self, best_checkpoints: Checkpoints, request: SampleRequest) -> str:
        options = writing.Options.of(request, length=500)
        if options.graph is not None:
            raise UsageError("--graph: this run was trained without graphs. Give a --prompt.")
        writer = self.writer(best_checkpoints, options, request.seed, banned=RESERVED)
        return writing.save_or_return(writer.write([self._opening])[0], request.output)

    def exportable(self, best_checkpoints: Checkpoints) -> Exportable:
        weights = self.best_weights(best_checkpoints)
        example = np.zeros((1, self.config.eval_memory_length), np.int32)
        how = f"{self._opening}, then the text's tokens, then zeros"
        return Exportable(
            lambda tokens: {"log_probs": self.runner.outputs(weights, {"tokens": tokens})},
            (example,),
            {"tokens": f"{how}. {vocabularies.MEANING}"},
        )

    def samples(self, best_checkpoints: Checkpoints) -> list[dict[str, str]]:
        length = 300 if self.vocabulary.tokenizer.name == "characters" else 80
        writer = self.writer(best_checkpoints, writing.Options(length), seed=0, banned=RESERVED)
        return [{"text": writer.write([self._opening])[0]} for _ in range(3)]

    @functools.cached_property
    def _opening(self) -> int:
        """The token to feed before a line: a newline, as training sees few starts of files."""
        tokens = self.vocabulary.encode("\n")
        return int(tokens[-1]) if len(tokens) and tokens[-1] != UNKNOWN else BEGIN

    def _score(self, weights: Weights, text: Corpus, part: str) -> dict[str, float]:
        passages = self._passages(text.parts[part])
        weights = self.runner.mapper.upload(weights)
        total = 0.0
        while batch := list(itertools.islice(passages, _PASSAGES_AT_ONCE)):
            total += self.log_probs(weights, batch).sum()
        return language.scores(total, _counts(text, part))

    def _passages(self, tokens: np.ndarray) -> Iterator[Text]:
        """Cuts tokens [N] into texts of one length, which can be scored side by side.

        Each token is a label once. A passage starts with unscored tokens that fill the memory.
        """
        context = self.config.eval_memory_length
        length = self.config.sequence_length
        size = length * 2 ** (max(_PASSAGE_TOKENS, 4 * context) // length).bit_length() // 2
        start = 0
        while start < len(tokens):
            first = max(start - context, 0)
            labels = tokens[first : first + size].astype(np.int32)
            fed = np.append(tokens[first - 1] if first else self._opening, labels[:-1])
            labels[: start - first] = PADDING
            labels[labels == BEGIN] = PADDING
            padding = (0, size - len(labels)) if start else (0, 0)
            yield Text(np.pad(fed, padding), np.pad(labels, padding))
            start = first + size


def _counts(text: Corpus, part: str) -> np.ndarray:
    """How often a part has each token [V]. BEGIN is not counted."""
    counts = text.counts[part]
    return np.where(np.arange(len(counts)) == BEGIN, 0, counts)
