"""Crystals and molecules as inputs: kept on the devices, and packed there for each batch.

Axes: B graphs of a batch or pack, N atoms of a pack, K elements of a site, I atom features,
T targets.
"""

import abc
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from haiku_models import findings
from haiku_models.data.crystals import elements
from haiku_models.data.graphs.store import Graphs
from haiku_models.data.molecules import features
from haiku_models.errors import require
from haiku_models.nets.graphs import segments
from haiku_models.tasks.encoder import Encoder
from haiku_models.tasks.graphs import packing, strata
from haiku_models.tasks.graphs.packing import NO_GRAPH, Capacity, Pack
from haiku_models.tasks.models import Models
from haiku_models.training.batches import TrainingSet
from haiku_models.training.devices import Devices
from haiku_models.training.evaluation import ExampleMapper, Function
from haiku_models.training.program import Sampler
from haiku_models.training.state import AXIS, Context, PyTree, Weights

logger = findings.logger(__name__)

_LEAST_ROWS_PER_DEVICE = 128
_ATOMS_AT_ONCE = 2048


def models(family: str) -> Models:
    """Describes the registry's networks for crystals, or for molecules."""
    return Models(
        family,
        regression_loss="mse",
        last_layer="output",
        unfrozen="(hidden|output).*",
        keeps_last_layer=False,
        has_members=True,
    )


class Field(NamedTuple):
    """An array [B, nodes or edges, ...] that an exported program takes.

    Attributes:
      axes: the trailing axes, each a size or the name of a symbolic size.
      dtype: int or float.
      meaning: the array's description in export.json.
    """

    axes: tuple[int | str, ...]
    dtype: type
    meaning: str


_ENDS = Field((2,), int, "each edge's sender and receiver, among its graph's nodes; -1 for padding")


class GraphEncoder(Encoder, abc.ABC):
    """A subclass turns a `Pack` into the model's inputs.

    A batch has these "inputs", "targets" [B, T] and their "weights" [B, T], which are 0 for a
    missing label and for a row with no graph.
    """

    def __init__(self, config: ConfigDict) -> None:
        super().__init__(config)
        self._over_packs: dict[Function, Function] = {}

    @abc.abstractmethod
    def model_inputs(self, pack: Pack, largest: int | None) -> PyTree:
        """Makes what `forward` takes, on the device. In training, `largest` bounds the nodes."""

    @abc.abstractmethod
    def evaluation_capacity(self) -> Capacity:
        """How many nodes and edges one device evaluates at once."""

    @abc.abstractmethod
    def export_fields(self) -> tuple[dict[str, Field], dict[str, Field]]:
        """The arrays of nodes and of edges that `model_inputs` needs, other than "ends"."""

    def check_config(self) -> None:
        steps = self.config.accumulation_steps
        require(steps == 1, "accumulation_steps", "1, as a batch of graphs is packed whole", steps)

    def encode(self, inputs: Graphs) -> Graphs:
        return inputs

    def to_json(self, inputs: Graphs) -> dict[str, Any]:
        return {}

    def example_inputs(self) -> PyTree:
        graph = self._graphs.take(np.array([0]))
        capacity = Capacity(int(graph.num_nodes[0]), max(int(graph.num_edges[0]), 1))
        pack = packing.pack(packing.arrays(graph), np.array([0, NO_GRAPH]), capacity)
        return self.model_inputs(jax.tree.map(jnp.asarray, pack), capacity.nodes)

    # Training.

    @functools.cached_property
    def strata(self) -> strata.Strata:
        """The training graphs, by size."""
        return strata.Strata(self._graphs.num_nodes, self._graphs.num_edges, self.config.batch_size)

    def training_set(self, devices: Devices) -> TrainingSet:
        plan = self.strata.plan(len(devices))
        shapes = " or ".join(f"{capacity.nodes:,}" for capacity in plan.capacities)
        logger.info(
            "Each device gets room for %s atoms a step: %.0f%% is padding.",
            shapes,
            100 * plan.padding,
        )

        def draw(stored: PyTree, keys: jax.Array, step: jax.Array, rows: jax.Array) -> PyTree:
            of_rows = self.strata.plan(jax.lax.axis_size(AXIS)).strata
            chosen = jnp.asarray(of_rows, jnp.int32)[rows]
            ids = strata.draw(stored["table"], keys, step, chosen)
            return {"stored": stored, "ids": ids, "strata": chosen}

        labels = {name: array.astype(self.precision.dtype) for name, array in self.labels.items()}
        stored = packing.arrays(self._graphs) | {"labels": labels, "table": self.strata.table}
        return TrainingSet(sampler=Sampler(len(self.train), stored, draw))

    def with_batch(
        self, batch: PyTree, ctx: Context, function: Callable[[PyTree, Context], PyTree]
    ) -> PyTree:
        stored = batch["stored"]
        ids = batch["ids"]
        labels = {name: array[ids] for name, array in stored["labels"].items()}
        targets = labels["targets"]
        is_known = ~jnp.isnan(targets) & (ids != NO_GRAPH)[:, None]
        labels |= {
            "targets": jnp.where(is_known, targets, 0),
            "weights": is_known.astype(targets.dtype),
        }
        # A stratum's row depends on the device count, so dropout is keyed by the stratum.
        ctx = ctx._replace(rows=batch["strata"])
        largest = int(self._graphs.num_nodes.max())

        def packed_into(capacity: Capacity) -> PyTree:
            inputs = self.model_inputs(packing.pack(stored, ids, capacity), largest)
            return function({"inputs": inputs, **labels}, ctx)

        capacities = self.strata.plan(jax.lax.axis_size(AXIS)).capacities
        if len(capacities) == 1:
            return packed_into(capacities[0])
        need = jnp.stack([packing.counts(stored[kind], ids).sum() for kind in Capacity._fields])
        fits = (jax.lax.pmax(need, AXIS)[None] <= np.array(capacities)).all(axis=1)
        branches = [functools.partial(packed_into, capacity) for capacity in capacities]
        return jax.lax.switch(fits.argmax(), branches)

    def least_rows_per_device(self) -> int:
        return _LEAST_ROWS_PER_DEVICE

    def least_validation_interval(self, num_validation: int) -> int:
        """Long enough that validating takes about a tenth of the time at most."""
        return 3 * num_validation // self.config.batch_size

    # Evaluation.

    def map(
        self, mapper: ExampleMapper, model: Function, seeds: Sequence[Weights], encoded: Graphs
    ) -> Iterator[list[PyTree]]:
        """Evaluates each graph once, whatever its size."""
        seeds = list(map(mapper.upload, seeds))
        stored = packing.arrays(encoded)
        usual = self.evaluation_capacity()
        planned = packing.in_order(encoded, usual, self.config.eval_batch_size)
        order = []
        results = []
        for capacity, group in itertools.groupby(planned, lambda pair: pair[1]):
            ids = np.stack([ids if capacity == usual else ids[:1] for ids, _ in group])
            packs = [packing.pack(stored, row, capacity) for row in ids]
            batch = jax.tree.map(lambda *arrays: np.stack(arrays), *packs)
            function = self._over_packs.setdefault(model, functools.partial(self._one_pack, model))
            by_seed = [mapper.map(function, w, batch, len(mapper.devices)) for w in seeds]
            is_graph = ids != NO_GRAPH
            order.append(ids[is_graph])
            results.append(jax.tree.map(lambda array, mask=is_graph: array[mask], by_seed))
        unsort = np.concatenate(order).argsort()
        yield jax.tree.map(lambda *arrays: np.concatenate(arrays)[unsort], *results)

    def linear_features(self, parts: Mapping[str, Any]) -> None:
        return None

    # Exporting.

    def export_inputs(self) -> tuple[PyTree, dict[str, Any]]:
        """The caller pads the graphs to one size, of any value."""
        example = {"num_nodes": np.ones(1, int)}
        about = {"num_nodes": "how many of a graph's nodes, from the first, are no padding"}
        for _, name, field in self._fields():
            sizes = [size if isinstance(size, int) else 1 for size in field.axes]
            example[name] = np.zeros((1, 1, *sizes), field.dtype)
            about[name] = field.meaning
        return example, {"arrays": about}

    def export_shapes(self) -> PyTree:
        shapes = {
            name: ", ".join(["batch", kind, *map(str, field.axes)])
            for kind, name, field in self._fields()
        }
        return (shapes | {"num_nodes": "batch"},)

    def from_export(self, given: PyTree) -> PyTree:
        """Takes one graph at a time."""
        arrays: dict[str, dict[str, jax.Array]] = {"nodes": {}, "edges": {}}
        for kind, name, _ in self._fields():
            arrays[kind][name] = given[name][0]
        places = jnp.arange(next(iter(arrays["nodes"].values())).shape[0])
        graph = (places >= given["num_nodes"][0]).astype(jnp.int32)
        return self.model_inputs(Pack(**arrays, graph=graph, num_nodes=given["num_nodes"]), None)

    def _fields(self) -> Iterator[tuple[str, str, Field]]:
        nodes, edges = self.export_fields()
        for kind, fields in {"nodes": nodes, "edges": edges | {"ends": _ENDS}}.items():
            for name, field in fields.items():
                yield kind, name, field

    @property
    def _graphs(self) -> Graphs:
        return self.train.inputs

    def _one_pack(self, model: Function, weights: Weights, packs: Pack) -> PyTree:
        """Runs the model on the one pack that a device gets."""
        pack = jax.tree.map(lambda array: array[0], packs)
        results = model(weights, self.model_inputs(pack, None))
        return jax.tree.map(lambda array: array[None], results)


class CrystalEncoder(GraphEncoder):
    """Stores elements and distances, and expands them into features on the device."""

    @property
    def featurisation(self) -> PyTree:
        """The config's `graph` section, and each element's features."""
        return self.fitted["featurisation"]

    def evaluation_capacity(self) -> Capacity:
        return Capacity(_ATOMS_AT_ONCE, _ATOMS_AT_ONCE * (self.featurisation["max_neighbors"] + 2))

    def model_inputs(self, pack: Pack, largest: int | None) -> PyTree:
        radius = self.featurisation["radius"]
        step = self.featurisation["step"]
        centres = (step * np.arange(int(radius / step + 1e-6) + 1)).astype(self.precision.dtype)
        by_element = jnp.asarray(self._atom_features)[pack.nodes["elements"]]  # [N, K, I]
        offsets = pack.edges["distances"][:, None] - centres[None]
        counts = {"atom_counts": pack.nodes["counts"]} if "counts" in pack.nodes else {}
        return counts | {
            "edges": pack.edges["ends"].T,
            "edge_weights": pack.edges["weights"],
            "atom_features": (pack.nodes["occupancies"][..., None] * by_element).sum(axis=1),
            "bond_features": jnp.exp(-((offsets / step) ** 2)),
            "num_atoms": pack.num_nodes,
            "segment_ids": pack.graph,
        }

    def export_fields(self) -> tuple[dict[str, Field], dict[str, Field]]:
        nearest = "{max_neighbors} nearest within {radius:g} angstroms".format(**self.featurisation)
        nodes = {
            "elements": Field(("mixed",), int, "the atomic numbers at each site; 0 fills a row"),
            "occupancies": Field(("mixed",), float, "their shares of the site"),
        }
        edges = {
            "distances": Field((), float, f"to each site from its {nearest}, images included"),
            "weights": Field((), float, "1; neighbours that tie for the last places share them"),
        }
        return nodes, edges

    @functools.cached_property
    def _atom_features(self) -> np.ndarray:
        """The features [I] of each element, indexed by atomic number."""
        given = self.featurisation["atom_features"]
        rows = np.array(list(given.values()), self.precision.dtype)
        table = np.zeros((elements.HEAVIEST + 1, rows.shape[1]), rows.dtype)
        table[list(map(int, given))] = rows
        return table


class MoleculeEncoder(GraphEncoder):
    """Packs molecules as one list of edges, or as adjacency matrices to train `pad_gcn`."""

    def evaluation_capacity(self) -> Capacity:
        return Capacity(_ATOMS_AT_ONCE, _ATOMS_AT_ONCE * 9 // 4)  # An atom has about two edges.

    def export_fields(self) -> tuple[dict[str, Field], dict[str, Field]]:
        meaning = f"each heavy atom's, as {features.__name__}.MoleculeBuilder makes them"
        return {"features": Field((features.SIZE,), float, meaning)}, {}

    def model_inputs(self, pack: Pack, largest: int | None) -> PyTree:
        nodes = pack.nodes["features"].astype(self.precision.dtype)
        edges = pack.edges["ends"].T
        if largest is None or self.config.model.name != "pad_gcn":
            return {
                "node_feats": nodes,
                "adj": edges,
                "graph_idx": pack.graph,
                "num_nodes": pack.num_nodes,
            }
        count = len(pack.num_nodes)
        place = segments.positions(pack.graph)
        graph = jnp.where(edges[1] < 0, count, pack.graph[edges[1]])  # Row B is dropped.
        matrices = jnp.zeros((count, largest, largest), nodes.dtype)
        padded = jnp.zeros((count, largest, nodes.shape[1]), nodes.dtype)
        return {
            "node_feats": padded.at[pack.graph, place].set(nodes, mode="drop"),
            "adj": matrices.at[graph, place[edges[1]], place[edges[0]]].set(1, mode="drop"),
            "node_mask": jnp.arange(largest)[None] < pack.num_nodes[:, None],
        }
