"""A run's real update, compiled for some devices, and the memory and collectives that it needs."""

import collections
import contextlib
import functools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies
from ml_collections import ConfigDict

from haiku_models.config import loading
from haiku_models.errors import UsageError, require
from haiku_models.hardware import backends
from haiku_models.launch import job
from haiku_models.planning.gpus import GPUS, MOST_GPUS
from haiku_models.training import blocks, devices
from haiku_models.training.experiment import Experiment

_COMPUTATION = re.compile(r"^(ENTRY )?%?(\S+) \(.*\{\n((?:.+\n)*?)\}", re.MULTILINE)
_COLLECTIVE = re.compile(
    r" (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute|collective-broadcast)"
    r"(?:-start)?\("
)
_CALLED = re.compile(r"\b(?:body|condition|calls|to_apply)=%?([\w.-]+)")
_BRANCHES = re.compile(r"branch_computations=\{([^}]*)\}|(?:true|false)_computation=([%\w.-]+)")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_HOST_CALL = re.compile(r'custom_call_target="[^"]*callback| (?:infeed|outfeed)\(|is_host_transfer')


def collectives(text: str) -> dict[str, int]:
    """Counts the collectives of each kind in a program's HLO text, as often as they run.

    A loop whose length is known only when it runs, like the loop over steps, counts as one turn.
    Of a conditional, the branch with the most collectives counts.
    """
    found = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in found}

    @functools.cache
    def count(name: str) -> collections.Counter[str]:
        total = collections.Counter[str]()
        for line in bodies[name].splitlines():
            if " async-done(" in line or " async-update(" in line:  # The start was counted.
                continue
            if f"/{blocks.SCOPE}/" in line or f"({blocks.SCOPE})/" in line:  # the same steps again
                continue
            total.update(_COLLECTIVE.findall(line)[:1])
            trips = _TRIPS.search(line)
            times = int(trips[1]) if trips else 1
            for called in _CALLED.findall(line):
                total.update({kind: times * number for kind, number in count(called).items()})
            branches = re.findall(r"[\w.-]+", str(_BRANCHES.findall(line)))
            total.update(max(map(count, branches), key=collections.Counter.total, default={}))
        return total

    (entry,) = (name for is_entry, name, _ in found if is_entry)
    return dict(sorted((+count(entry)).items()))


def host_calls(text: str) -> int:
    """Counts where a program's HLO calls Python, or exchanges arrays with the host."""
    return sum(bool(_HOST_CALL.search(line)) for line in text.splitlines())


class Machine(NamedTuple):
    """Devices of one kind, with each device's bytes: the `limit` for JAX, and all its `memory`."""

    devices: Sequence[Any]
    name: str
    limit: int
    memory: int

    def __str__(self) -> str:
        return f"{len(self.devices)} x {self.name}"


class Footprint(NamedTuple):
    """The bytes of one device, and what a step exchanges."""

    state: int
    donated: int
    data: int  # and every other argument
    scratch: int
    collectives: dict[str, int]
    host_calls: int

    @property
    def total(self) -> int:
        """All bytes. State that is not donated is there twice."""
        return 2 * self.state - self.donated + self.data + self.scratch


def machine(count: int | None, gpu: str | None, platform: str | None = None) -> Machine:
    """Starts JAX, and returns `count` GPUs of a kind that need not be here, or local devices."""
    if gpu is None:
        local = devices.request(count, platform)[:count]
        stats = local[0].memory_stats()
        if stats:
            limit = stats["bytes_limit"]
            return Machine(local, local[0].device_kind, limit, limit)
        share = backends.host_memory() // len(local)
        return Machine(local, "CPU device", share, share)
    count = 1 if count is None else count
    require(1 <= count <= MOST_GPUS, "--devices", f"1 to {MOST_GPUS}", count)
    kind = GPUS[gpu]
    with backends.without_driver():
        backends.start(platform="cpu")
        topology = topologies.get_topology_desc(
            gpu, "cuda", target_config=kind.target_config(), topology=f"1x1x{count}"
        )
    limit = int(kind.memory * backends.memory_fraction())
    return Machine(topology.devices, kind.name, limit, kind.memory)


def lower(
    config: ConfigDict, planned: Sequence[Any], platform: str | None = None
) -> tuple[jax.stages.Lowered, Any]:
    """Loads a run's data, and does as `Trainer.lower` for `planned` devices."""
    with backends.planning_for(planned), contextlib.closing(_built(config, 1)) as experiment:
        settings = experiment.config
        parts = settings.get("accumulation_steps", 1)
        devices.require_division(settings.batch_size, parts, len(planned))
        experiment.devices = type(experiment.devices)(planned, is_planned=True)
        experiment.prepare_training()
        return experiment.trainer.lower(platform)


def measure(compiled: jax.stages.Compiled, state: Any) -> Footprint:
    """Reads a compiled update, given its state's shapes."""
    memory: Any = compiled.memory_analysis()
    text = compiled.as_text() or ""
    state_bytes = sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(state)
    )
    return Footprint(
        state=state_bytes,
        donated=min(memory.alias_size_in_bytes, state_bytes),  # A TPU pads arrays.
        data=max(memory.argument_size_in_bytes - state_bytes, 0),
        scratch=memory.temp_size_in_bytes,
        collectives=collectives(text),
        host_calls=host_calls(text),
    )


def of_run(config: ConfigDict, planned: Sequence[Any]) -> Footprint:
    """Compiles a run's update for the `planned` devices, and measures it."""
    lowered, state = lower(config, planned)
    with backends.without_driver():
        compiled = lowered.compile()
    return measure(compiled, state)


def default_count(config: ConfigDict) -> int:
    """How many of this machine's devices a run takes without `--devices`."""
    with contextlib.closing(_built(config, None)) as experiment:
        return len(experiment.devices)


def _built(config: ConfigDict, count: int | None) -> Experiment:
    cls = loading.load_class(config.experiment) if config.experiment else None
    if cls is None or not issubclass(cls, Experiment):
        raise UsageError(
            f"{config.recipe}: plan needs a recipe that names one of this project's experiments, "
            "or one built on them. A plain jaxline experiment has no update to compile."
        )
    return job.build(cls, "train", config, devices=count)
