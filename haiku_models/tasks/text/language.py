"""Training and scoring a language model whose rows each carry a memory.

The training text is a ring of segments. The rows start evenly spaced on it, and each step moves
every row on by one segment, so a batch depends on the seed and the step alone.

Axes: B rows, S segments, T tokens of a segment, N texts, V words.
"""

import abc
import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models import findings
from haiku_models.data.text.spec import TextSpec
from haiku_models.data.text.vocabulary import PADDING, UNKNOWN, Vocabulary
from haiku_models.errors import UsageError, require
from haiku_models.nets import registry
from haiku_models.runs import files
from haiku_models.tasks.text import fusing, vocabularies
from haiku_models.tasks.text.writing import Options, Writer
from haiku_models.training import program
from haiku_models.training.batches import TrainingSet
from haiku_models.training.selection import Checkpoints
from haiku_models.training.state import PyTree, Weights
from haiku_models.training.task import Runner, Task

logger = findings.logger(__name__)

MAX_LENGTH = 2**14
_MOST_TOKENS_ON_DEVICES = 2**26
_LEAST_TOKENS_PER_DEVICE = 2048


class Ring(NamedTuple):
    """The training text.

    Attributes:
      tokens: [S, T].
      labels: [S, T]; PADDING is not learnt from.
      condition_ids: [S], each segment's index into `conditions`.
      conditions: arrays with a common first axis, or None.
    """

    tokens: Any
    labels: Any
    condition_ids: Any = None
    conditions: PyTree = None

    def batch(self, segments: Any) -> PyTree:
        """Returns the batch of these segments [B], from NumPy or JAX arrays."""
        inputs = {name: getattr(self, name)[segments].astype("i4") for name in ("tokens", "labels")}
        if self.conditions is not None:
            ids = self.condition_ids[segments]
            inputs["condition"] = jax.tree.map(lambda array: array[ids], self.conditions)
        return {"inputs": inputs}


class Text(NamedTuple):
    """Tokens to feed, and their labels. A PADDING label is not scored."""

    tokens: np.ndarray
    labels: np.ndarray


class LanguageModel(Runner, Protocol):
    """A `Runner` whose model carries a memory from one segment to the next."""

    def forward(self, inputs: PyTree, is_training: bool) -> jax.Array:
        """The untransformed model, for drawing text a token at a time."""

    def outputs_and_state(self, weights: Weights, inputs: PyTree) -> tuple[PyTree, PyTree]:
        """As `outputs`, with the memory that the call leaves."""


class LanguageTask(Task, abc.ABC):
    """Predicting the next token. The inputs are "tokens", "labels" and maybe a "condition"."""

    SPEC: ClassVar[type[TextSpec]]
    MODELS: ClassVar[tuple[str, str]]
    """The registry's family and task."""
    EXAMPLE: ClassVar[str]
    """The flags to suggest when `data.path` is missing."""
    REQUIRED_HOOKS = ("forward", "loss")
    takes_texts = True
    runner: LanguageModel

    def __init__(self, runner: LanguageModel) -> None:
        super().__init__(runner)
        self.spec: Any = self.SPEC(**self.config.data)

    @abc.abstractmethod
    def fit(self) -> dict[str, Any]:
        """Returns, as JSON, the "vocabulary" and whatever else is fitted to the training part."""

    @property
    @abc.abstractmethod
    def ring(self) -> Ring:
        """The training text."""

    @abc.abstractmethod
    def samples(self, best_checkpoints: Checkpoints) -> list[dict[str, str]]:
        """Generates texts for the report."""

    def conditioning(self, inputs: PyTree) -> tuple[dict[str, Any], dict[str, Any]]:
        """Turns any "condition" of the inputs into more inputs and `DataInfo`, on the device."""
        return {}, {}

    def check_config(self) -> None:
        registry.check_fits(self.config.model.name, *self.MODELS)
        if self.spec.path is None:
            raise UsageError(f"This recipe needs {self.kind}: give {self.EXAMPLE}.")
        for key in ("sequence_length", "memory_length", "eval_memory_length"):
            length = self.config[key]
            require(1 <= length <= MAX_LENGTH, key, f"1 to {MAX_LENGTH:,} tokens", length)
        if self.config.get("fused_attention") and (unmet := fusing.unmet_needs(self.config)):
            raise UsageError(
                f"fused_attention: needs {', and '.join(unmet)}. Set that, or unset it."
            )

    def check_model(self, weight_shapes: Callable[[], Weights]) -> None:
        shapes = weight_shapes()  # A model that cannot be built is refused too.
        super().check_model(lambda: shapes)
        if self.config.get("fused_attention"):
            fusing.warn_if_refused(self.config)

    # What is fitted.

    @property
    def inherited(self) -> dict[str, Any]:
        """What was fitted in the `init_from` run, if any."""
        return self.start.preprocessing if self.start else {}

    @functools.cached_property
    def fitted(self) -> dict[str, Any]:
        """What the run saves as preprocessing.json."""
        if self.stored is not None:
            return self.stored
        return {"kind": self.kind, "model": files.plain(self.config.model)} | self.fit()

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        """What the tokens mean."""
        self.require_stored()
        return Vocabulary.from_json(self.fitted["vocabulary"])

    def fingerprints(self) -> dict[str, str]:
        return vocabularies.fingerprints(self.fitted["vocabulary"])

    def preprocessing(self) -> Any:
        return self.fitted

    # The training data.

    def steps_for(self, tokens: float) -> int:
        """The number of steps that train on this many tokens."""
        return max(round(tokens / (self.config.batch_size * self.config.sequence_length)), 1)

    def least_rows_per_device(self) -> int:
        return _LEAST_TOKENS_PER_DEVICE // self.config.sequence_length

    def example_inputs(self) -> PyTree:
        return self.ring.batch(np.zeros(1, int))["inputs"]

    def load_training_set(self) -> TrainingSet:
        def draw(ring: Ring, keys: jax.Array, step: jax.Array, rows: jax.Array) -> PyTree:
            return ring.batch(self._segments(keys, step, jnp.asarray(self._starts)[rows]))

        def read(step: int) -> PyTree:
            starts = self._starts[self.runner.mapper.devices.share(len(self._starts))]
            by_seed = [self._segments(keys, np.uint32(step), starts) for keys in self._keys]
            return self.ring.batch(np.stack(by_seed))

        count = len(self.ring.tokens)
        if self._is_streamed:
            return TrainingSet(source=read, size=count)
        return TrainingSet(sampler=program.Sampler(count, self.ring, draw))

    # Judging and using weights.

    def illustrations(self, best_checkpoints: Checkpoints) -> Mapping[str, Any] | None:
        devices = self.runner.mapper.devices
        if devices.num_shards < len(devices):  # One device may not hold the weights.
            return None
        return {"samples": self.samples(best_checkpoints)}

    def writer(
        self, best_checkpoints: Checkpoints, options: Options, seed: int, banned: Sequence[int]
    ) -> Writer:
        """Returns a `Writer` with the weights of the lowest validation loss."""
        best = min(best_checkpoints, key=lambda checkpoint: checkpoint.metrics["loss"])
        params = best.weights.params
        forward = self.runner.forward
        return Writer(forward, params, self.vocabulary, self.precision, options, seed, banned)

    def log_probs(
        self, weights: Weights, texts: Sequence[Text], conditions: PyTree = None
    ) -> np.ndarray:
        """Returns each text's summed log-probability [N], from an empty memory.

        A text's padding depends only on its length, so other texts do not change its result.
        """
        length = self.config.sequence_length
        weights = self.runner.mapper.upload(weights)
        sums = np.zeros(len(texts))
        groups = collections.defaultdict(list)  # by the number of segments, as a power of 2
        for index, text in enumerate(texts):
            groups[2 ** (max(len(text.tokens) - 1, 0) // length).bit_length()].append(index)
        for count, chosen in groups.items():
            padded = np.zeros((2, len(chosen), count * length), np.int32)
            for row, index in enumerate(chosen):
                padded[:, row, : len(texts[index].tokens)] = texts[index]
            tokens, labels = padded.reshape(2, len(chosen), count, length)
            condition = jax.tree.map(lambda array, rows=chosen: array[rows], conditions)
            inputs = tokens, labels, condition
            by_segment = self.runner.mapper.map(self._segment_log_probs, weights, inputs)
            sums[chosen] = by_segment.sum(axis=1, dtype=np.float64)
        return sums

    def mean_log_probs(
        self, best_checkpoints: Checkpoints, texts: Sequence[Text], conditions: PyTree = None
    ) -> np.ndarray:
        """As `log_probs`, for the mean of the seeds' probabilities."""
        by_seed = [self.log_probs(best.weights, texts, conditions) for best in best_checkpoints]
        return np.logaddexp.reduce(by_seed) - np.log(len(by_seed))

    def _segment_log_probs(self, weights: Weights, inputs: PyTree) -> jax.Array:
        """Feeds segments [B, S, T] in turn, and returns their summed log-probabilities [B, S]."""
        tokens, labels, condition = inputs
        fixed = {} if condition is None else {"condition": condition}

        def step(memory: PyTree, segment: PyTree) -> tuple[PyTree, jax.Array]:
            log_probs, memory = self.runner.outputs_and_state(
                weights._replace(state=memory), segment | fixed
            )
            return memory, jnp.where(segment["labels"] != PADDING, log_probs, 0).sum(axis=1)

        segments = {"tokens": tokens.swapaxes(0, 1), "labels": labels.swapaxes(0, 1)}
        first = jax.tree.map(lambda array: array[0], segments)
        empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, {}, first)[0])
        return jax.lax.scan(step, empty, segments)[1].T

    @property
    def _is_streamed(self) -> bool:
        asked = self.config.data.get("stream", False)
        return self.ring.tokens.size > _MOST_TOKENS_ON_DEVICES if asked is None else asked

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        size = self.config.batch_size
        return (np.arange(size) * len(self.ring.tokens) // size).astype(np.uint32)

    @functools.cached_property
    def _keys(self) -> list[np.ndarray]:
        first = self.config.random_seed
        return [program.shuffle_keys(first + index) for index in range(self.config.seeds)]

    def _segments(self, keys: Any, step: Any, starts: Any) -> Any:
        """Each row's segment [B] at a step. A seed's first key turns the ring."""
        count = np.uint32(len(self.ring.tokens))
        return ((keys[0] % count + step.astype("u4") % count) % count + starts) % count


def scores(log_prob: float, counts: np.ndarray) -> dict[str, float]:
    """The metrics of a part that has each token `counts` [V] times."""
    count = int(counts.sum())
    with np.errstate(over="ignore"):
        perplexity = float(np.exp(-log_prob / count))
    unknown = counts[UNKNOWN] / count
    return {"loss": -log_prob / count, "perplexity": perplexity, "unknown": unknown, "count": count}


def unigram_baseline(counts: Mapping[str, np.ndarray]) -> dict[str, dict[str, float]]:
    """Scores the held-out parts by how often the training part has each token, plus one."""
    log_probs = np.log((counts["train"] + 1) / (counts["train"] + 1).sum())
    metrics = {
        f"{part}/{name}": value
        for part, held_out in counts.items()
        if part != "train"
        for name, value in scores(held_out @ log_probs, held_out).items()
    }
    return {"unigram": metrics}
