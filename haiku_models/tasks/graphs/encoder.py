"""Graphs as inputs: kept on the devices, and packed there for each batch.

Axes: G graphs, B graphs of a batch or pack, T targets.
"""

import abc
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from haiku_models.data.graphs.store import Graphs
from haiku_models.errors import require
from haiku_models.tasks.encoder import Encoder
from haiku_models.tasks.graphs import packing, strata
from haiku_models.tasks.graphs.packing import NO_GRAPH, Capacity, Pack
from haiku_models.tasks.models import Models
from haiku_models.training.batches import TrainingSet
from haiku_models.training.devices import Devices
from haiku_models.training.evaluation import ExampleMapper, Function
from haiku_models.training.program import Sampler
from haiku_models.training.state import AXIS, Context, PyTree, Weights

logger = logging.getLogger(__name__)

_LEAST_ROWS_PER_DEVICE = 128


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

        targets = self.train.targets.astype(self.precision.dtype)
        stored = packing.arrays(self._graphs) | {"targets": targets, "table": self.strata.table}
        return TrainingSet(sampler=Sampler(len(self.train), stored, draw))

    def with_batch(
        self, batch: PyTree, ctx: Context, function: Callable[[PyTree, Context], PyTree]
    ) -> PyTree:
        stored = batch["stored"]
        ids = batch["ids"]
        targets = stored["targets"][ids]
        is_known = ~jnp.isnan(targets) & (ids != NO_GRAPH)[:, None]
        labels = {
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
