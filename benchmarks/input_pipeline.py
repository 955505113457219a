"""Training images a second from JPEG files, beside PyTorch's DataLoader.

    .venv/bin/python benchmarks/input_pipeline.py FOLDER [--peer=PYTHON] [--workers=1,2]

FOLDER has JPEG files at any depth. Each side decodes them, cuts ImageNet's random crop of 224
pixels, and makes batches of 256 in worker processes. Ours mirrors and normalises on the device, so
the peer is timed both without those two ("bytes") and with them ("floats", its usual recipe).
"""

import argparse
import functools
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from timing import process

BATCH = 256
SECONDS = 5.0


def rate(batch: Callable[[int], Any], ahead: int) -> float:
    """Images a second, once the `ahead` batches that were read during the start are used up."""
    for step in range(ahead):
        batch(step)
    began = time.perf_counter()
    count = 0
    while time.perf_counter() - began < SECONDS or count % ahead:
        batch(ahead + count)
        count += 1
    return count * BATCH / (time.perf_counter() - began)


def ours(files: list[Path], workers: int, in_processes: bool) -> float:
    """The reader and the prefetcher that a run has."""
    import numpy as np

    from haiku_models.data.images import folders, lazy, views
    from haiku_models.training import streaming

    labels = np.zeros(len(files), np.int32)
    source = folders.Files(Path(), list(map(str, files)), labels.tolist())
    images = lazy.LazyImages(source, np.arange(len(files)))
    read = lazy.Reader(images, labels, views.View(224, 224, 3), True, 0.08)
    stream = streaming.Stream(len(files), read, workers, in_processes)
    prefetcher = streaming.Prefetcher(stream, [0], BATCH)
    found = rate(prefetcher, 3)
    prefetcher.close()
    return found


def pytorch(files: list[Path], workers: int, as_floats: bool) -> float:
    """torchvision's ImageFolder does the same for each file."""
    from PIL import Image
    from torch.utils import data
    from torchvision import transforms

    last = [transforms.PILToTensor()]
    if as_floats:
        normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        last = [transforms.RandomHorizontalFlip(), transforms.ToTensor(), normalise]
    transform = transforms.Compose([transforms.RandomResizedCrop(224), *last])

    class Images(data.Dataset):
        def __len__(self) -> int:
            return 10**6

        def __getitem__(self, index: int) -> Any:
            return transform(Image.open(files[index % len(files)]).convert("RGB")), 0

    batches = iter(data.DataLoader(Images(), BATCH, num_workers=workers))
    return rate(lambda step: next(batches), 2 * workers)


SIDES = {
    "processes": functools.partial(ours, in_processes=True),
    "threads": functools.partial(ours, in_processes=False),
    "PyTorch, bytes": functools.partial(pytorch, as_floats=False),
    "PyTorch, floats": functools.partial(pytorch, as_floats=True),
}


def main() -> None:
    """Prints a line for each count of workers. Each side runs in a process of its own."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peer")
    parser.add_argument("--workers", default="1,2")
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        files = sorted(arguments.folder.rglob("*.[jJ][pP]*[gG]"))
        print(SIDES[arguments.side](files, int(arguments.workers)))
        return
    for workers in arguments.workers.split(","):
        rates = []
        for side in SIDES:
            python = arguments.peer if side.startswith("PyTorch") else sys.executable
            if python:
                flags = f"--side={side}", f"--workers={workers}"
                found = process(python, __file__, arguments.folder, *flags, JAX_PLATFORMS="cpu")
                rates.append(f"{side} {float(found.printed):,.0f}")
        print(f"{workers} workers: {'; '.join(rates)}", flush=True)


if __name__ == "__main__":
    main()
