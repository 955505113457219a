"""Crystals or molecules, built into graphs.

Axes: G graphs, T targets.
"""

import abc
import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from haiku_models.data import splits
from haiku_models.data.dataset import Dataset
from haiku_models.data.examples import Examples
from haiku_models.data.graphs import building
from haiku_models.data.graphs.listings import Listing
from haiku_models.data.graphs.spec import GraphSpec
from haiku_models.data.graphs.store import Graphs
from haiku_models.data.tables import choose_target
from haiku_models.data.tables.spec import TableSpec
from haiku_models.data.tables.targets import AnyTarget, SeparateTargets, Target


class GraphDataset(Dataset):
    """The examples' inputs are `Graphs`. Any single value of the targets [G, T] may be missing."""

    SPEC = GraphSpec
    keeps_gaps = True

    @abc.abstractmethod
    def list_entries(self, path: str, labelled: bool) -> Listing:
        """Finds the entries at a path."""

    @abc.abstractmethod
    def builder(self, labelled: bool) -> building.Builder:
        """Returns the builder of the entries' graphs."""

    @abc.abstractmethod
    def symbol(self, atomic_number: int) -> str:
        """An element's symbol."""

    @property
    def featurisation(self) -> dict[str, Any]:
        """How entries become graphs, as JSON."""
        return {}

    def read(self, path: str, labelled: bool) -> Examples:
        entries = self.list_entries(path, labelled)
        digest = hashlib.sha256(entries.table.fingerprint().encode())

        def hashed(content: building.Content) -> building.Content:
            digest.update(hashlib.sha256(content if isinstance(content, bytes) else b"").digest())
            return content

        contents = map(hashed, entries.contents())
        count = len(entries.table)
        builder = self.builder(labelled)
        chunks = building.chunks(builder, contents, count, self.spec.workers, cached=labelled)
        graphs = Graphs.joined(list(chunks))
        return dataclasses.replace(
            self._examples(entries, graphs, 0),
            fingerprint=digest.hexdigest(),
            digests=graphs.digests,
            groups=None if self.spec.split in (None, "random") else graphs.groups,
        )

    def unlabelled(self, path: str, in_parts: bool) -> Iterator[Examples]:
        entries = self.list_entries(path, labelled=False)
        seen = set(self.layout["elements"])
        builder = self.builder(labelled=False)
        count = len(entries.table)
        done = 0
        contents = entries.contents()
        for graphs in building.chunks(builder, contents, count, self.spec.workers, cached=False):
            notes = {}
            for row, elements in enumerate(graphs.elements(), done):
                unseen = [self.symbol(z) for z in elements.tolist() if z not in seen]
                if unseen:
                    notes[row] = [f"no training {self.NOUN} has {', '.join(unseen)}"]
            examples = dataclasses.replace(self._examples(entries, graphs, done), notes=notes)
            yield self.weighting.of_unlabelled(examples, examples.columns)
            done += len(graphs)

    def fingerprints(self, files: Mapping[str, Examples]) -> dict[str, str]:
        featurisation = building.digest([repr(self.featurisation).encode()])
        return super().fingerprints(files) | {"featurisation": featurisation}

    def assign(self, examples: Examples, spec: TableSpec) -> np.ndarray:
        assigned = super().assign(examples, spec)
        assert examples.units is not None
        if self.spec.split == "scaffold" and not spec.folds:
            readable = examples.is_readable
            scaffolds = pd.factorize(examples.units.keys[readable])[0]
            assigned[readable] = splits.largest_groups_first(scaffolds, spec.fractions)
        if self.spec.train_size is None:
            return assigned
        columns = examples.columns
        assert columns is not None
        labels = [
            columns.text(name, classes=not columns.holds_numbers(name))
            for name in self.target_names(examples)
        ]
        has_label = np.any([label != "" for label in labels], axis=0)
        train = np.flatnonzero((assigned == splits.TRAIN) & has_label)
        order = examples.units.take(train).shuffled(spec.split_seed + 1)
        assigned[train[order[self.spec.train_size :]]] = splits.NO_PART
        return assigned

    def fit_target(self, examples: Examples, rows: np.ndarray) -> SeparateTargets:
        """If any column is a regression, every column is."""
        columns = examples.columns
        names = self.target_names(examples)

        def fit(task: str | None) -> list[Target]:
            assert columns is not None
            spec = dataclasses.replace(self.spec.table, task=task)
            return [
                choose_target.choose_target(columns, spec, [n], rows, "standard") for n in names
            ]

        each = fit(self.spec.task)
        is_one_task = len({target.task for target in each}) == 1
        return SeparateTargets(each if is_one_task else fit("regression"))

    def to_json(self, target: AnyTarget) -> dict[str, Any]:
        seen = set(np.unique(self.parts["train"].inputs.nodes["elements"]).tolist())
        seen.update(self.earlier.get("elements", ()))
        graph_keys = {"elements": sorted(seen), "featurisation": self.featurisation}
        return super().to_json(target) | graph_keys

    def explain(self, error: str) -> str:
        return f"the entry {error}"

    def _examples(self, entries: Listing, graphs: Graphs, first: int) -> Examples:
        source = entries.table.source
        return Examples(
            source,
            graphs,
            np.arange(first, first + len(graphs)),
            columns=self.columns_of(entries.table),
            column=entries.column,
            errors={row: str(error) for row, error in enumerate(graphs.errors, first) if error},
            name=entries.ids.__getitem__,
            place=lambda row: f"{source}, {entries.place(row)}",
        )
