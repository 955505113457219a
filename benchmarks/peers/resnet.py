"""A step of ResNet-20 or ResNet-50 in plain PyTorch, on a fixed batch with plain momentum."""

import itertools

import driving
import torch
from timing import peer_settings
from torch import nn


def layer(inputs: int, outputs: int, size: int, stride: int, bias: bool) -> nn.Module:
    """A convolution and its batch norm."""
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=bias)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    """A bottleneck, or two 3x3 convolutions with biases as in `resnet20`."""

    def __init__(self, inputs: int, outputs: int, stride: int, is_bottleneck: bool) -> None:
        super().__init__()
        width = outputs // 4
        shapes = [(inputs, outputs, 3, stride), (outputs, outputs, 3, 1)]
        if is_bottleneck:
            shapes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, outputs, 1, 1)]
        layers = [(layer(*shape, not is_bottleneck), nn.ReLU(True)) for shape in shapes]
        self.branch = nn.Sequential(*itertools.chain(*layers))[:-1]
        self.shortcut: nn.Module = nn.Identity()
        if inputs != outputs:
            self.shortcut = layer(inputs, outputs, 1, stride, not is_bottleneck)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.branch(x) + self.shortcut(x))


class Model(nn.Module):
    """Maps images and their labels, of ten classes, to the loss."""

    def __init__(self, is_resnet50: bool) -> None:
        super().__init__()
        width = 16
        groups = {16: 3, 32: 3, 64: 3}
        layers = [layer(3, width, 3, 1, True), nn.ReLU(True)]
        if is_resnet50:
            width = 64
            groups = {256: 3, 512: 4, 1024: 6, 2048: 3}
            layers = [layer(3, width, 7, 2, False), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
        for group, (outputs, depth) in enumerate(groups.items()):
            for index in range(depth):
                layers.append(Block(width, outputs, 2 if group and not index else 1, is_resnet50))
                width = outputs
        self.net = nn.Sequential(
            *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)
        )

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self.net(images), labels)


def main() -> None:
    """Prints the seconds of a step."""
    settings = peer_settings()
    size = settings["batch_size"]
    side = settings["data.size"] or 32
    placing = {"device": driving.DEVICE, "memory_format": torch.channels_last}
    model = Model(settings["model.name"] == "resnet50").to(**placing)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, fused=driving.ON_GPU)
    images = torch.randn(size, 3, side, side).to(**placing)
    labels = torch.randint(10, (size,), device=driving.DEVICE)
    driving.time_steps(model, optimizer, lambda number: (images, labels), 12)


if __name__ == "__main__":
    main()
