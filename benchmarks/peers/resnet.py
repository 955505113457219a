"""ResNet-20's training step in plain PyTorch, on a fixed batch with plain momentum."""

import torch
from timing import peer_settings, step_seconds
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


def main() -> None:
    """Prints the seconds of a step."""
    widths = [16] * 4 + [32] * 3 + [64] * 3
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, 1, 1), nn.BatchNorm2d(16), nn.ReLU(True)),
        *map(Block, widths, widths[1:]),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
    ).to(memory_format=torch.channels_last)
    size = peer_settings(model)["batch_size"]
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    images = torch.randn(size, 3, 32, 32).to(memory_format=torch.channels_last)
    labels = torch.randint(10, (size,))

    def step(_: int) -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    print(step_seconds(step, 12))


if __name__ == "__main__":
    main()
