"""The task of writing a text that describes a graph.

Axes: B graphs, N nodes of a graph, E its triples, W words of a name, S segments, T tokens.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models import findings, stores
from haiku_models.data.split_plan import Plan
from haiku_models.data.text import described, triples
from haiku_models.data.text.spec import TriplesSpec
from haiku_models.data.text.triples import Entry
from haiku_models.data.text.vocabulary import BEGIN, PADDING, UNKNOWN
from haiku_models.errors import UsageError, counted, require
from haiku_models.nets import GraphsTuple
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks.text import language, vocabularies, writing
from haiku_models.tasks.text.language import LanguageTask, Ring, Text
from haiku_models.tasks.text.vocabularies import unknown_note
from haiku_models.training.selection import Checkpoint, Checkpoints
from haiku_models.training.state import PyTree, Weights
from haiku_models.training.task import SampleRequest

logger = findings.logger(__name__)

_EPOCHS = 3
_FEWEST_TOKENS = 500_000
_MOST_TOKENS = 50_000_000
_TEXTS_AT_ONCE = 32


class _Encoded(NamedTuple):
    texts: list[Text]
    graph_ids: np.ndarray  # each text's graph
    graphs: dict[str, np.ndarray]

    @property
    def conditions(self) -> dict[str, np.ndarray]:
        """The `graphs`, with a row for each text."""
        return {name: array[self.graph_ids] for name, array in self.graphs.items()}


class DescribedGraphs(LanguageTask):
    """A text starts from BEGIN and ends by predicting it. A long text takes several segments."""

    SPEC = TriplesSpec
    RESUMES_AS_FITTED = True
    kind = "graphs with texts"
    MODELS = "language", "triples"
    EXAMPLE = "--config.data.path=FILE, WebNLG's XML or JSON Lines of triples and text"

    @functools.cached_property
    def words(self) -> described.GraphWords:
        """What the graphs' tokens mean."""
        self.require_stored()
        return described.GraphWords.from_json(self.fitted["graph_words"])

    def fit(self) -> dict[str, Any]:
        train = self._loaded[0]["train"]
        if self.inherited:
            words = {key: self.inherited[key] for key in ("vocabulary", "graph_words")}
            return words | self._plan.to_json()
        texts = (text for entry in train for text in entry.texts)
        return {
            "vocabulary": vocabularies.fit_vocabulary(self.spec, texts),
            "graph_words": described.GraphWords.fit(train).to_json(),
            **self._plan.to_json(),
        }

    def fingerprints(self) -> dict[str, str]:
        return self._loaded[1] | super().fingerprints()

    @functools.cached_property
    def ring(self) -> Ring:
        texts, graph_ids, graphs = self._parts["train"]
        length = self.config.sequence_length
        order = np.random.PCG64(self.spec.split_seed).random_raw(len(texts)).argsort()
        padded = [np.pad(texts[i], [(0, 0), (0, -len(texts[i].tokens) % length)]) for i in order]
        tokens, labels = np.concatenate(padded, axis=1).reshape(2, -1, length)
        graph_ids = np.repeat(graph_ids[order], [text.shape[1] // length for text in padded])
        return Ring(tokens, labels, graph_ids.astype(np.int32), graphs)

    def default_steps(self) -> int:
        """Three epochs, within limits."""
        tokens = _EPOCHS * self.ring.tokens.size
        return self.steps_for(np.clip(tokens, _FEWEST_TOKENS, _MOST_TOKENS))

    def conditioning(self, inputs: PyTree) -> tuple[dict[str, Any], dict[str, Any]]:
        """Counts each name's words, and packs the graphs. A triple is an edge in each direction."""
        condition = inputs["condition"]
        dtype = self.precision.policy.compute_dtype
        nodes = _word_counts(condition["nodes"], self.words.nodes.size, dtype)  # [B, N, words]
        edges = _word_counts(condition["edges"], self.words.edges.size, dtype)  # [B, E, words]
        is_node, is_edge = (condition[name][..., 0] != PADDING for name in ("nodes", "edges"))
        sizes = is_node.sum(axis=1)
        dummy = is_node.size  # the index of an extra node, at which padding edges end
        ends = condition["ends"] + (jnp.cumsum(sizes) - sizes)[:, None, None]
        ends = jnp.where(is_edge[..., None], ends, dummy).reshape(-1, 2)
        (order,) = jnp.nonzero(is_node.ravel(), size=dummy + 1)
        forwards = edges.reshape(len(ends), -1)
        graphs = GraphsTuple(
            nodes=nodes.reshape(dummy, -1)[order],
            edges=jax.scipy.linalg.block_diag(forwards, forwards),
            receivers=jnp.concatenate([ends[:, 1], ends[:, 0]]),
            senders=jnp.concatenate([ends[:, 0], ends[:, 1]]),
            globals=None,
            n_node=jnp.append(sizes, dummy + 1 - sizes.sum()),
            n_edge=None,
        )
        bow = jnp.concatenate([nodes.sum(axis=1), edges.sum(axis=1)], axis=1)
        return {"graphs": graphs, "bow": bow}, {"max_nodes": is_node.shape[1]}

    def validate(self, weights: Weights) -> Mapping[str, float]:
        return self._score(weights, self._parts["validation"])

    def test(self, best: Checkpoint) -> Mapping[str, float]:
        return self._test(best.weights, self._parts["test"]) if "test" in self._parts else {}

    def test_on(self, best_checkpoints: Checkpoints, path: str) -> Sequence[Mapping[str, float]]:
        entries = described.usable(triples.read([path], self.spec.encoding), self.spec)
        encoded = self._encoded(entries)
        return [self._test(best.weights, encoded) for best in best_checkpoints]

    def baselines(self) -> Mapping[str, Mapping[str, float]]:
        return language.unigram_baseline({k: self._label_counts(v) for k, v in self._parts.items()})

    def predict(self, best_checkpoints: Checkpoints, path: str, keep: Sequence[str]) -> Predictions:
        require(set(keep) <= {"text"}, "--keep", "text, which copies each text", ",".join(keep))
        given = triples.read([path], self.spec.encoding)
        entries = [described.checked(entry, self.spec) for entry in given]
        rows = [(entry, text) for entry in entries for text in entry.texts or [""]]
        scored = [i for i, (entry, text) in enumerate(rows) if text and not entry.error]
        values = np.full(len(rows), np.nan)
        sizes = {}
        if scored:
            encoded = self._encoded([entry for entry in entries if not entry.error])
            conditions = encoded.conditions
            values[scored] = self.mean_log_probs(best_checkpoints, encoded.texts, conditions)
            sizes = {i: len(text.labels) for i, text in zip(scored, encoded.texts, strict=True)}
        return {
            "id": range(len(rows)),
            "prediction": values.tolist(),
            "tokens": [sizes.get(index) for index in range(len(rows))],
            "note": [self._note(entry, text) for entry, text in rows],
            **({"text": [text for _, text in rows]} if keep else {}),
        }

    def sample(self, best_checkpoints: Checkpoints, request: SampleRequest) -> str:
        options = writing.Options.of(request, length=100)
        if not options.graph:
            raise UsageError(
                "This run describes graphs: give --graph='subject | predicate | object; ...', or "
                "--graph=FILE for a text about each graph in it."
            )
        if "|" in options.graph and not _exists(options.graph):
            given = [triples.from_text(options.graph)]
        else:
            given = triples.read([options.graph], None)
        entries = [described.checked(entry, self.spec) for entry in given]
        described.refuse_unusable(entries)
        unseen = [note for e in entries if (note := unknown_note(self.words.unknown(e)))]
        if unseen:
            logger.warning("--graph: %s with words %s.", counted(len(unseen), "graph"), unseen[0])
        writer = self.writer(best_checkpoints, options, request.seed, banned=(PADDING, UNKNOWN))
        graphs = self.words.arrays(entries)
        size = min(len(entries), _TEXTS_AT_ONCE)
        texts = []
        for start in range(0, len(entries), size):
            rows = np.arange(start, start + size) % len(entries)
            texts += writer.write([BEGIN], {name: array[rows] for name, array in graphs.items()})
        lines = [" ".join(text.split("\n")) for text in texts[: len(entries)]]
        return writing.save_or_return("\n".join(lines), request.output)

    def samples(self, best_checkpoints: Checkpoints) -> list[dict[str, str]]:
        entries = self._loaded[0]["validation"]
        entries = entries[:: max(len(entries) // 5, 1)][:5]
        options = writing.Options(100, temperature=0)
        writer = self.writer(best_checkpoints, options, seed=0, banned=(PADDING, UNKNOWN))
        texts = writer.write([BEGIN], self.words.arrays(entries))
        given = ("; ".join(map(" | ".join, entry.triples)) for entry in entries)
        return [{"given": g, "text": t} for g, t in zip(given, texts, strict=True)]

    @functools.cached_property
    def _loaded(self) -> tuple[dict[str, list[Entry]], dict[str, str]]:
        return described.load(self.spec, self._plan)

    @property
    def _plan(self) -> Plan:
        plan = Plan.stored_in(self.stored) or Plan.stored_in(self.inherited) or Plan()
        return plan.with_seed(self.spec.split_seed)

    @functools.cached_property
    def _parts(self) -> dict[str, _Encoded]:
        return {part: self._encoded(entries) for part, entries in self._loaded[0].items()}

    def _encoded(self, entries: Sequence[Entry]) -> _Encoded:
        rows = [self.vocabulary.encode(text) for entry in entries for text in entry.texts]
        texts = [Text(np.insert(row, 0, BEGIN), np.append(row, np.int32(BEGIN))) for row in rows]
        graph_ids = np.repeat(np.arange(len(entries)), [len(entry.texts) for entry in entries])
        return _Encoded(texts, graph_ids, self.words.arrays(entries))

    def _label_counts(self, encoded: _Encoded) -> np.ndarray:
        labels = np.concatenate([text.labels for text in encoded.texts])
        return np.bincount(labels, minlength=self.vocabulary.size)

    def _score(self, weights: Weights, encoded: _Encoded) -> dict[str, float]:
        log_probs = self.log_probs(weights, encoded.texts, encoded.conditions)
        return language.scores(log_probs.sum(), self._label_counts(encoded))

    def _test(self, weights: Weights, encoded: _Encoded) -> dict[str, float]:
        """Also scores each text with another text's graph, to show how much the graphs help."""
        order = np.random.PCG64(0).random_raw(len(encoded.graphs["nodes"])).argsort()
        others = np.roll(order, 1)[order.argsort()]
        shuffled = self._score(weights, encoded._replace(graph_ids=others[encoded.graph_ids]))
        return self._score(weights, encoded) | {"loss_shuffled": shuffled["loss"]}

    def _note(self, entry: Entry, text: str) -> str:
        if entry.error or not text:
            return f"{entry.place} {entry.error or 'has no text to score; sample writes one'}"
        unknown = self.vocabulary.unknown(text) + self.words.unknown(entry)
        return unknown_note(list(dict.fromkeys(unknown)))


def _word_counts(words: jax.Array, size: int, dtype: Any) -> jax.Array:
    """Maps tokens [B, N, W] to each name's count of each word [B, N, size]."""
    flat = words.reshape(-1, words.shape[-1])
    zeros = jnp.zeros((len(flat), size), dtype)
    rows = jnp.arange(len(flat))[:, None]
    return zeros.at[rows, flat].add((flat != PADDING).astype(dtype)).reshape(*words.shape[:2], size)


def _exists(path: str) -> bool:
    try:
        return stores.local(path).exists()
    except (OSError, RuntimeError):  # Too long for a file's name, or an unknown ~user.
        return False
