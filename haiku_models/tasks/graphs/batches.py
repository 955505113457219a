"""An experiment on packed graphs: how they reach the devices, in training and in evaluation.

Axes: G graphs, B graphs of a batch or pack, T targets, O outputs.
"""

import abc
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.data.graphs.store import Graphs
from haiku_models.errors import require
from haiku_models.tasks.graphs import packing, strata
from haiku_models.tasks.graphs.packing import NO_GRAPH, Pack, Room
from haiku_models.training.evaluation import ExampleMapper
from haiku_models.training.gradient import GradientExperiment
from haiku_models.training.program import Sampler
from haiku_models.training.state import AXIS, Context, PyTree, Weights


class PackedExperiment(GradientExperiment):
    """Keeps the training graphs on the devices, and packs each batch there.

    A batch is a dict of the "inputs" that `model_inputs` makes, "targets" [B, T] and their
    "weights" [B, T], which are 0 for a missing label and for a row with no graph.
    """

    @abc.abstractmethod
    def training_graphs(self) -> tuple[Graphs, np.ndarray]:
        """Returns G graphs, and their targets [G, T] on the model's scale, NaN where missing."""

    @abc.abstractmethod
    def model_inputs(self, pack: Pack, largest: int | None) -> PyTree:
        """Makes what `forward` takes, on the device. In training, `largest` bounds the nodes."""

    @abc.abstractmethod
    def evaluation_room(self) -> Room:
        """How much of graphs one device evaluates at once."""

    def check_config(self) -> None:
        super().check_config()
        steps = self.config.accumulation_steps
        require(steps == 1, "accumulation_steps", "1, as a batch of graphs is packed whole", steps)

    @functools.cached_property
    def strata(self) -> strata.Strata:
        """The training graphs, by size."""
        graphs = self._training[0]
        return strata.Strata(graphs.num_nodes, graphs.num_edges, self.config.batch_size)

    def training_data(self) -> PyTree:
        return None

    def sampler(self) -> Sampler:
        return self._sampler

    def example_inputs(self) -> PyTree:
        graph = self._training[0].take(np.array([0]))
        room = Room(int(graph.num_nodes[0]), max(int(graph.num_edges[0]), 1))
        pack = packing.pack(packing.arrays(graph), np.array([0, NO_GRAPH]), room)
        return self.model_inputs(jax.tree.map(jnp.asarray, pack), room.nodes)

    def loss_and_gradients(self, weights: Weights, batch: PyTree, ctx: Context, scaler: Any) -> Any:
        stored, ids = batch["stored"], batch["ids"]
        targets = stored["targets"][ids]
        is_known = ~jnp.isnan(targets) & (ids != NO_GRAPH)[:, None]
        labels = {
            "targets": jnp.where(is_known, targets, 0),
            "weights": is_known.astype(targets.dtype),
        }
        # Which row a stratum has depends on the device count, so dropout goes by the stratum.
        ctx, inner = ctx._replace(rows=batch["strata"]), super().loss_and_gradients
        largest = int(self._training[0].num_nodes.max())

        def packed_into(room: Room) -> Any:
            inputs = self.model_inputs(packing.pack(stored, ids, room), largest)
            return inner(weights, {"inputs": inputs, **labels}, ctx, scaler)

        rooms = self.strata.plan(jax.lax.axis_size(AXIS)).rooms
        if len(rooms) == 1:
            return packed_into(rooms[0])
        need = jnp.stack([packing.counts(stored[kind], ids).sum() for kind in Room._fields])
        fits = (jax.lax.pmax(need, AXIS)[None] <= np.array(rooms)).all(axis=1)
        return jax.lax.switch(fits.argmax(), [functools.partial(packed_into, r) for r in rooms])

    def graph_outputs(self, weights: Weights, graphs: Graphs, num_outputs: int) -> np.ndarray:
        """Evaluates each graph once, whatever its size: [G, O], zeros for an unreadable entry."""
        outputs, stored = np.zeros((len(graphs), num_outputs)), packing.arrays(graphs)
        usual, size = self.evaluation_room(), self.config.eval_batch_size
        with self.precision.scope():
            for room, same in itertools.groupby(
                packing.in_order(graphs, usual, size), lambda p: p[1]
            ):
                ids = np.stack([ids if room == usual else ids[:1] for ids, _ in same])
                packs = jax.tree.map(
                    lambda *xs: np.stack(xs), *(packing.pack(stored, i, room) for i in ids)
                )
                found = self._mapper(weights, packs)
                outputs[ids[ids != NO_GRAPH]] = found[ids != NO_GRAPH]
        return outputs

    @functools.cached_property
    def _training(self) -> tuple[Graphs, np.ndarray]:
        return self.training_graphs()

    @functools.cached_property
    def _sampler(self) -> Sampler:
        graphs, targets = self._training
        extra = {"targets": targets.astype(self.precision.dtype), "table": self.strata.table}

        def draw(stored: PyTree, keys: jax.Array, step: jax.Array, rows: jax.Array) -> PyTree:
            own = jnp.asarray(self.strata.plan(jax.lax.axis_size(AXIS)).strata, jnp.int32)[rows]
            ids = strata.draw(stored["table"], keys, step, own)
            return {"stored": stored, "ids": ids, "strata": own}

        return Sampler(len(graphs), packing.arrays(graphs) | extra, draw)

    @functools.cached_property
    def _mapper(self) -> ExampleMapper:
        def one_pack(weights: Weights, packs: Pack) -> jax.Array:
            pack = jax.tree.map(lambda array: array[0], packs)
            return self.outputs(weights, self.model_inputs(pack, None))[None]

        return ExampleMapper(one_pack, self.devices, len(self.devices))
