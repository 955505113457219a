"""Small generated image sets."""

import io
from pathlib import Path

import numpy as np
from PIL import Image


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def tinted(count, size=(8, 8), classes=3, seed=0):
    """Noise in which class k is brighter in channel k, and the labels."""
    labels = np.arange(count) * classes // count
    noise = np.random.default_rng(seed).integers(0, 150, (count, *size, 3))
    return (noise + 100 * np.eye(3, dtype=int)[labels][:, None, None]).astype(np.uint8), labels


def class_folders(root, count=30, names=("blue", "green", "red"), **options):
    images, labels = tinted(count, classes=len(names), **options)
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        path = Path(root, names[label], f"{index:04}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded(image))
    return images, labels
