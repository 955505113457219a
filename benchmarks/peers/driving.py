"""Times a PyTorch model's training step, on a GPU if there is one, with its usual fast settings.

A peer is run as `PEER.py FOLDER [compiled]`, where peer_inputs.py has filled FOLDER.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from timing import peer_settings, step_seconds, tell

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"


def batches() -> dict[str, torch.Tensor]:
    """The arrays that peer_inputs.py wrote, on the device."""
    stored = np.load(f"{sys.argv[1]}/batches.npz")
    return {name: torch.from_numpy(array).to(DEVICE) for name, array in stored.items()}


def time_steps(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    batch: Callable[[int], Sequence[Any]],
    count: int,
    clip_norm: float | None = None,
) -> None:
    """Trains a `model`, which maps a step's `batch` to its loss, and prints the time of a step."""
    is_half = peer_settings(model)["precision"] == "bfloat16"
    if ON_GPU:
        torch.set_float32_matmul_precision("high")  # TensorFloat-32, as JAX has by default
        torch.backends.cudnn.benchmark = True
    is_compiled = sys.argv[2:] == ["compiled"]
    forward = torch.compile(model) if is_compiled else model

    def step(number: int) -> None:
        if ON_GPU and number == 3:  # The search for kernels is over.
            torch.cuda.reset_peak_memory_stats()
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=is_half):
            loss = forward(*batch(number))
        loss.backward()
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        optimizer.step()

    if is_compiled:
        step(0)
        step(1)  # A model with a memory is compiled again once that has the steps' type.
        torch.cuda.empty_cache()
    seconds = step_seconds(step, count, torch.cuda.synchronize if ON_GPU else lambda: None)
    tell(seconds, torch.cuda.max_memory_allocated() if ON_GPU else None)
