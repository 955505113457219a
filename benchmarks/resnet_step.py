"""ResNet-20's training step at batch 128: through the harness, in stock Haiku, and in PyTorch.

    .venv/bin/python benchmarks/resnet_step.py [--peer=PYTHON_WITH_TORCH] [--rounds=3]

Each is timed in a process of its own, in turn. The harness's step includes drawing and augmenting
the batch, weight decay and metrics; the others have a fixed batch and plain momentum.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

STEPS = 10
IMAGES = np.random.default_rng(0).integers(0, 256, (640, 32, 32, 3), np.uint8)
LABELS = np.arange(640) % 10
# PyTorch gains from the setting that the harness makes for itself, so it is given it too.
KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": "2000000000", "MALLOC_MMAP_THRESHOLD_": "1000000000"}


def harness(devices: int) -> Callable[[int], Any]:
    """Returns a function that takes a step of the CIFAR-10 recipe and waits for it."""
    from haiku_models.config.resolve import resolve
    from haiku_models.launch import job

    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := f"{folder}/images.npz", images=IMAGES, labels=LABELS)
        experiment = job.prepare(
            resolve("image_cifar10", {"data.path": path}), None, devices
        ).experiment
    return lambda step: (experiment.run_steps(step, step + 1), experiment.program.metrics())


def stock() -> Callable[[int], Any]:
    """The same network from `hk.Conv2D` and `hk.BatchNorm`, under plain jit."""
    import haiku as hk
    import jax
    import optax

    def layer(x: jax.Array, channels: int, size: int = 3, stride: int = 1) -> jax.Array:
        return hk.BatchNorm(True, True, 0.9)(hk.Conv2D(channels, size, stride)(x), True)

    @hk.transform_with_state
    def loss(x: jax.Array, y: jax.Array) -> jax.Array:
        x = jax.nn.relu(layer(x, 16))
        for channels in [16] * 3 + [32] * 3 + [64] * 3:
            stride = channels // x.shape[-1]
            branch = layer(jax.nn.relu(layer(x, channels, 3, stride)), channels)
            x = jax.nn.relu(branch + (x if stride == 1 else layer(x, channels, 1, stride)))
        logits = hk.Linear(10)(x.mean(axis=(1, 2)))
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    def update(params: Any, state: Any, momentum: Any, batch: Any) -> Any:
        gradients, state = jax.grad(loss.apply, has_aux=True)(params, state, None, *batch)
        changes, momentum = optimizer.update(gradients, momentum)
        return optax.apply_updates(params, changes), state, momentum

    batch = jax.device_put((IMAGES[:128].astype(np.float32) / 64 - 2, LABELS[:128]))
    optimizer, compiled = optax.sgd(0.1, 0.9), jax.jit(update, donate_argnums=(0, 1, 2))
    params, state = jax.jit(loss.init)(jax.random.key(0), *batch)
    assert hk.data_structures.tree_size(params) == 273_258
    carry = [params, state, optimizer.init(params)]

    def step(_: int) -> None:
        carry[:] = jax.block_until_ready(compiled(*carry, batch))

    return step


def milliseconds(step: Callable[[int], Any]) -> float:
    """The median time of a step, after three to warm up."""
    times = []
    for number in range(3 + STEPS):
        began = time.perf_counter()
        step(number)
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times[3:])


def main() -> None:
    """Prints each one's median, range and ratio to the harness."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", type=int, help="time the harness on N devices, or with 0 Haiku")
    arguments = parser.parse_args()
    if arguments.only is not None:
        print(milliseconds(harness(arguments.only) if arguments.only else stock()))
        return
    names = {"harness": 1, "harness, 2 CPU devices": 2, "stock Haiku": 0}
    commands = {name: [sys.executable, __file__, f"--only={n}"] for name, n in names.items()}
    if arguments.peer:
        peer = Path(__file__).with_name("resnet_step_peer.py")
        commands["PyTorch"] = [arguments.peer, str(peer), str(STEPS)]
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(arguments.rounds):
        for name, command in commands.items():
            environment = os.environ | (KEEP_MEMORY if name == "PyTorch" else {})
            times[name].append(float(subprocess.check_output(command, env=environment)))
    for name, found in times.items():
        middle = statistics.median(found)
        ratio = middle / statistics.median(times["harness"])
        print(f"{name:24}{middle:6.0f} ms ({min(found):.0f} to {max(found):.0f})  {ratio:.2f}")


if __name__ == "__main__":
    main()
