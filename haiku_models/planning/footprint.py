"""A run's real update, compiled for some devices, and what it needs of each."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies
from ml_collections import ConfigDict

from haiku_models import backends
from haiku_models.config import loading
from haiku_models.errors import UsageError, check_choice, require
from haiku_models.launch import job
from haiku_models.planning import hlo
from haiku_models.planning.gpus import GPUS, MOST_GPUS
from haiku_models.training import devices
from haiku_models.training.experiment import Experiment


class Machine(NamedTuple):
    """Devices of one kind, with the bytes that JAX may use on each, and all that each has."""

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
        """State that is not donated is there twice."""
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
    check_choice("--gpu", gpu, GPUS)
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
    experiment = _built(config, 1)
    with contextlib.closing(experiment):
        settings = experiment.config
        parts = settings.get("accumulation_steps", 1)
        devices.require_division(settings.batch_size, parts, len(planned))
        experiment.devices = type(experiment.devices)(planned, is_planned=True)
        _ = experiment.data
        experiment.composition.task.check_model()
        return experiment.composition.trainer.lower(platform)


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
        collectives=hlo.collectives(text),
        host_calls=hlo.host_calls(text),
    )


def of_run(config: ConfigDict, planned: Sequence[Any]) -> Footprint:
    """Compiles a run's update, and reads it."""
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
