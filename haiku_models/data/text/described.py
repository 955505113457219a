"""Graphs and the texts that describe them: checked, divided into parts, and turned into arrays.

Axes: G graphs, N nodes of a graph, E triples of a graph, W words of a node or predicate.
"""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from haiku_models import findings
from haiku_models.data import hashing, splits
from haiku_models.data.split_plan import Plan
from haiku_models.data.text import sources, triples
from haiku_models.data.text.spec import TriplesSpec
from haiku_models.data.text.tokenizing import WordsAndMarks
from haiku_models.data.text.triples import Entry
from haiku_models.data.text.vocabulary import Vocabulary
from haiku_models.errors import UsageError, counted

logger = findings.logger(__name__)

MAX_NAME_WORDS = 64
_MOST_NAME_TOKENS = 20_000
_WORD_BREAK = re.compile(r'[_"]|(?<=[a-z])(?=[A-Z])')


@dataclasses.dataclass(frozen=True)
class GraphWords:
    """The words of nodes' names and of predicates: "cityServed" has "city" and "served"."""

    nodes: Vocabulary
    edges: Vocabulary

    @classmethod
    def fit(cls, entries: Sequence[Entry]) -> Self:
        """Counts the words of the training graphs."""
        empty = Vocabulary(WordsAndMarks(), lowercase=True)
        nodes = (name for entry in entries for name in _nodes(entry))
        edges = (triple[1] for entry in entries for triple in entry.triples)
        fitted = (empty.fit_texts(map(_spaced, x), 2, _MOST_NAME_TOKENS) for x in (nodes, edges))
        return cls(*fitted)

    def arrays(self, entries: Sequence[Entry]) -> dict[str, np.ndarray]:
        """Returns "nodes" [G, N, W], "edges" [G, E, W] and "ends" [G, E, 2], padded with 0."""
        names = list(map(_nodes, entries))
        ends = [
            [[nodes.index(triple[0]), nodes.index(triple[2])] for triple in entry.triples]
            for entry, nodes in zip(entries, names, strict=True)
        ]
        predicates = [[triple[1] for triple in entry.triples] for entry in entries]
        return {
            "nodes": _padded([[_words(self.nodes, name) for name in row] for row in names]),
            "edges": _padded([[_words(self.edges, name) for name in row] for row in predicates]),
            "ends": _padded(ends),
        }

    def unknown(self, entry: Entry) -> list[str]:
        """The words of a graph that training did not have."""
        nodes = " ".join(_nodes(entry))
        edges = " ".join(triple[1] for triple in entry.triples)
        return self.nodes.unknown(_spaced(nodes)) + self.edges.unknown(_spaced(edges))

    def to_json(self) -> dict[str, Any]:
        """Returns what `from_json` takes."""
        return {"nodes": self.nodes.to_json(), "edges": self.edges.to_json()}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """The inverse of `to_json`."""
        return cls(Vocabulary.from_json(stored["nodes"]), Vocabulary.from_json(stored["edges"]))


def load(spec: TriplesSpec, plan: Plan) -> tuple[dict[str, list[Entry]], dict[str, str]]:
    """Returns each part's entries, and their hashes. A split keeps a graph's texts together."""
    paths = sources.by_part(spec.path or "", spec.validation_path, spec.test_path)
    parts = {
        part: usable(triples.read(items, spec.encoding), spec) for part, items in paths.items()
    }
    digests = {
        part: hashlib.sha256(json.dumps([entry[1:] for entry in items]).encode()).hexdigest()
        for part, items in parts.items()
    }
    validation = spec.validation_fraction * ("validation" not in parts)
    fractions = validation, spec.test_fraction * ("test" not in parts)
    if any(fractions):
        whole = parts["train"]
        keys = hashing.of_texts([repr(sorted(map(tuple, entry.triples))) for entry in whole])
        assigned = splits.Units(keys, None, plan.by_position).parts(fractions, plan.seed)
        for index, part in enumerate(splits.PARTS):
            if index == splits.TRAIN or fractions[index - 1]:
                parts[part] = [whole[row] for row in np.flatnonzero(assigned == index)]
    empty = [part for part, items in parts.items() if not items]
    if empty:
        raise UsageError(
            f"{spec.path}: the {empty[0]} part gets no graph. Give more of them, or change "
            "data.validation_fraction and data.test_fraction."
        )
    parts = {part: parts[part] for part in splits.PARTS if part in parts}
    sizes = (f"{sum(len(e.texts) for e in items):,} {part}" for part, items in parts.items())
    graphs = counted(sum(map(len, parts.values())), "graph")
    logger.info("%s: %s texts, about %s.", spec.path, ", ".join(sizes), graphs)
    return parts, sources.fingerprints(digests, spec)


def checked(entry: Entry, spec: TriplesSpec) -> Entry:
    """Sets the `error` of an entry that is too large."""
    sizes = {
        "max_edges": (len(entry.triples), "triples"),
        "max_nodes": (len(_nodes(entry)), "nodes"),
    }
    for key, (size, noun) in sizes.items():
        if size > getattr(spec, key):
            return entry._replace(error=f"has {size:,} {noun}; data.{key} is {getattr(spec, key)}")
    for name in (name for triple in entry.triples for name in triple if len(name) > MAX_NAME_WORDS):
        if len(WordsAndMarks().split(_spaced(name))) > MAX_NAME_WORDS:
            problem = f"has a name of over {MAX_NAME_WORDS} words, the limit: {name[:30]!r}"
            return entry._replace(error=problem)
    return entry


def refuse_unusable(entries: Sequence[Entry]) -> None:
    """Raises an error that names the entries with an `error`."""
    bad = [entry for entry in entries if entry.error]
    if bad:
        lines = [f"  {entry.place}: {entry.error}" for entry in bad[:10]]
        lines += [f"  and {len(bad) - 10:,} more"] * (len(bad) > 10)
        head = f"Cannot use {len(bad):,} of {counted(len(entries), 'graph')}:"
        raise UsageError("\n".join([head, *lines, "Mend or remove them, or raise the limit."]))


def usable(entries: Sequence[Entry], spec: TriplesSpec) -> list[Entry]:
    """Returns the entries that can be learnt from or scored, and reports the others."""
    refuse_unusable([checked(entry, spec) for entry in entries])
    textless = [entry for entry in entries if not entry.texts]
    if textless:
        if len(textless) == len(entries):
            raise UsageError(
                f"{textless[0].place}: has no text, nor has any other. Expected {triples.EXAMPLE}"
            )
        count = counted(len(textless), "graph")
        logger.warning("Leaving out %s with no text, from %s on.", count, textless[0].place)
    return [entry for entry in entries if entry.texts]


def _nodes(entry: Entry) -> list[str]:
    return list(dict.fromkeys(name for triple in entry.triples for name in triple[::2]))


def _spaced(name: str) -> str:
    return _WORD_BREAK.sub(" ", name)


def _words(vocabulary: Vocabulary, name: str) -> Sequence[int]:
    """A name's tokens: at least one, as a row of zeros is padding."""
    return vocabulary.encode(_spaced(name).strip() or name).tolist()


def _padded(graphs: Sequence[Sequence[Iterable[int]]]) -> np.ndarray:
    rows = [[list(row) for row in graph] for graph in graphs]
    width = max(len(row) for graph in rows for row in graph)
    array = np.zeros((len(rows), max(map(len, rows)), width), np.int16)
    for padded_graph, graph in zip(array, rows, strict=True):
        for place, row in zip(padded_graph, graph, strict=False):
            place[: len(row)] = row
    return array
