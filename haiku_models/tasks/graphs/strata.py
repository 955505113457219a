"""Batches of graphs that are all nearly one size, so that they need little padding.

The graphs are sorted by size and cut into B strata, and a batch takes one graph from each. Each
stratum is shuffled separately. So an epoch has every graph once, a batch is the same on any device
count, and its size hardly varies. If a few large graphs do make it vary, the batches without them
are compiled for smaller shapes.

Axes: B rows of the global batch, S steps of an epoch, D devices.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from haiku_models.hardware import backends
from haiku_models.tasks.graphs.packing import NO_GRAPH, Capacity
from haiku_models.training import shuffling

MOST_SHAPES = 3
_ENOUGH_PADDING = 0.12  # A further shape takes as long to compile as the first.
_ENOUGH_ON_ACCELERATORS = 0.5  # Padding costs less there, and choosing a shape waits for the host.
_COST_OF_A_SHAPE = 0.01
_SIMULATED_STEPS = 512
_CUTS = 32


class Plan(NamedTuple):
    """How batches are divided among a number of devices.

    Attributes:
      strata: [B], the stratum that each row draws from.
      capacities: the shapes of one device's share, smallest first. The last fits any batch.
      padding: the share of nodes or of edges that is expected to be padding, whichever is more.
    """

    strata: np.ndarray
    capacities: list[Capacity]
    padding: float


class Strata:
    """The `table` [B, S] of graphs by stratum, for graphs with these numbers of nodes and edges."""

    def __init__(self, num_nodes: np.ndarray, num_edges: np.ndarray, batch_size: int) -> None:
        sizes = np.stack([num_nodes, num_edges], axis=1)
        self._weights = 1 / np.maximum(sizes.mean(axis=0), 1)
        ties = np.random.PCG64(0).random_raw(len(sizes))
        order = np.lexsort((ties, sizes @ self._weights))
        spare = np.full(-len(order) % batch_size, NO_GRAPH)
        self.table = np.concatenate([spare, order]).reshape(batch_size, -1).astype(np.int32)
        self._sizes = sizes[self.table] * (self.table != NO_GRAPH)[..., None]  # [B, S, 2]
        self.plan = functools.cache(self._plan)

    def _plan(self, devices: int) -> Plan:
        """Balances the devices for the largest batch or for the usual one, whichever pads less."""
        plans = (self._balanced(devices, f(self._sizes, axis=1)) for f in (np.max, np.median))
        return min(plans, key=lambda plan: plan.padding + _COST_OF_A_SHAPE * len(plan.capacities))

    def _balanced(self, devices: int, sizes: np.ndarray) -> Plan:
        largest = self._sizes.max(axis=1)
        shares: list[list[int]] = [[] for _ in range(devices)]
        loads = np.zeros(devices)
        # From the largest down, each stratum goes to the emptiest device that has a free row.
        for stratum in reversed(range(len(largest))):
            has_row = [len(share) < len(largest) // devices for share in shares]
            device = np.where(has_row, loads, np.inf).argmin()
            shares[device].append(stratum)
            loads[device] += sizes[stratum] @ self._weights
        strata = np.sort(shares, axis=1)  # [D, B/D]

        raw = np.random.PCG64(0).random_raw((_SIMULATED_STEPS, *strata.shape))
        needs = self._sizes[strata, raw % self._sizes.shape[1]].sum(axis=2).max(axis=1)
        needs = needs[np.argsort(needs @ self._weights, kind="stable")]  # [steps, 2]
        real = self._sizes.mean(axis=1).sum(axis=0) / devices

        def padding(capacities: list[np.ndarray]) -> float:
            room = np.array(capacities)
            chosen = room[(needs[:, None] <= room[None]).all(axis=2).argmax(axis=1)]
            return float((1 - real / np.maximum(chosen.mean(axis=0), 1))[real > 0].max())

        def with_capacity(capacity: np.ndarray) -> list[np.ndarray]:
            smaller = sorted([capacity, *capacities[:-1]], key=lambda room: room @ self._weights)
            return [*smaller, capacities[-1]]

        capacities = [largest[strata].sum(axis=1).max(axis=0)]
        candidates = np.maximum.accumulate(needs)[:: -_SIMULATED_STEPS // _CUTS]
        enough = _ENOUGH_ON_ACCELERATORS if backends.is_accelerated() else _ENOUGH_PADDING
        while len(capacities) < MOST_SHAPES and padding(capacities) > enough:
            better = min(map(with_capacity, candidates), key=padding)
            if padding(better) > padding(capacities) - _COST_OF_A_SHAPE:
                break
            capacities = better
        shapes = [Capacity(*np.maximum(room, 1).tolist()) for room in capacities]
        return Plan(strata.ravel(), shapes, padding(capacities))


def draw(table: Any, keys: Any, step: Any, strata: Any) -> Any:
    """The graphs of a step in the given `strata`, by a seed's shuffling `keys`."""
    stratum_keys = keys[:, None] ^ (strata.astype("uint32") * np.uint32(0x9E3779B9))[None]
    positions = step.astype("uint32") + 0 * stratum_keys[0]
    return table[strata, shuffling.example_indices(stratum_keys, positions, table.shape[1])]
