"""ResNet-20's training step in plain PyTorch, for resnet_step.py. It needs only torch.

Prints the median milliseconds of a step.
"""

import statistics
import sys
import time

import torch
from torch import nn


class Block(nn.Module):
    """Two 3x3 convolutions, with biases as in `resnet20`."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.branch = nn.Sequential(
            *(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU(True)),
            *(nn.Conv2d(outputs, outputs, 3, 1, 1), nn.BatchNorm2d(outputs)),
        )
        projection = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))
        self.shortcut = nn.Identity() if stride == 1 else projection

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.branch(x) + self.shortcut(x))


def main(steps: int) -> None:
    """Times `steps` steps of batch 128, after three to warm up."""
    widths = [16] * 4 + [32] * 3 + [64] * 3
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, 1, 1), nn.BatchNorm2d(16), nn.ReLU(True)),
        *map(Block, widths, widths[1:]),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
    ).to(memory_format=torch.channels_last)
    assert sum(parameter.numel() for parameter in model.parameters()) == 273_258
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    images = torch.randn(128, 3, 32, 32).to(memory_format=torch.channels_last)
    labels = torch.randint(10, (128,))
    times = []
    for _ in range(3 + steps):
        began = time.perf_counter()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        times.append(time.perf_counter() - began)
    print(1000 * statistics.median(times[3:]))


if __name__ == "__main__":
    main(int(sys.argv[1]))
