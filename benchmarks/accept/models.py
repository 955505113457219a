"""The main models, each small for the checks and at a size that fills a GPU for the benchmarks."""

import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Settings = dict[str, Any]


class Work(NamedTuple):
    """A recipe with settings. Their paths are within the folder that `write_data` fills."""

    recipe: str
    settings: Settings

    def flags(self, changes: Settings | None = None) -> list[str]:
        """Returns the command-line flags for these settings."""
        given = self.settings | (changes or {})
        return [f"--config={self.recipe}", *(f"--config.{k}={v}" for k, v in given.items())]


class Model(NamedTuple):
    """One model's checks and benchmarks.

    Attributes:
      entries: the registry entries that the battery checks.
      small: trains in seconds anywhere.
      on_cpu: is timed where there is no accelerator.
      large: is timed on an accelerator.
      fused: how many steps the bare loop takes in a dispatch on an accelerator.
      peer: its script in benchmarks/peers, if PyTorch has such a model.
      variants: other settings of ours to time, by name.
    """

    entries: tuple[str, ...]
    small: Work
    on_cpu: Work
    large: Work
    fused: int
    peer: str | None
    variants: Mapping[str, Settings] = types.MappingProxyType({})


PLAIN_CGCNN: Settings = {
    "graph.merge_equivalent": None,
    "regression_loss": "mae",
    "batch_size": 32,
    "optimizer.name": "adamw",
    "optimizer.learning_rate": 1e-2,
    "optimizer.weight_decay": 0.01,
    "optimizer.beta2": 0.99,
}
"""The work that the PyTorch peer does: every atom, the absolute error, and AdamW."""

_ICONS = {"data.path": "icons.npz"}
_CRYSTALS = PLAIN_CGCNN | {"data.path": "crystals"}
_BOOK = {"data.path": "book.txt"}
_FEW_POLES = {"batch_size": 8, "rollout_length": 32, "minibatch_size": 128}
_RESNET_50 = {
    "data.path": "photos.npz",
    "data.stream": False,
    "data.crop_fraction": 1.0,
    "augment.least_area": None,
    "augment.pad": 0,
}
_BASE_TRANSFORMER = {  # the 12 layers with which Dai et al. (2019) model enwik8
    "model.num_layers": 12,
    "model.emb_dim": 512,
    "model.num_heads": 8,
    "model.dense_dim": 2048,
    "model.dropout_prob": 0.1,
    "sequence_length": 512,
    "memory_length": 512,
    "eval_memory_length": 512,
    "batch_size": 16,
    "precision": "bfloat16",
    "optimizer.learning_rate": 2.5e-4,
}
MODELS = {
    "resnet": Model(
        entries=("resnet20",),
        # At the recipe's rate, with no warm-up, so small a batch multiplies rounding errors by a
        # thousand in five steps.
        small=Work("image_cifar10", _ICONS | {"batch_size": 16, "optimizer.learning_rate": 1e-3}),
        on_cpu=Work("image_cifar10", _ICONS),
        large=Work("image_imagenet", _RESNET_50),
        fused=10,
        peer="resnet",
    ),
    "gln": Model(
        entries=("gaussian_gln", "bernoulli_gln"),
        small=Work("table_gln", {}),
        on_cpu=Work("table_gln", {}),
        large=Work("table_gln", {}),
        fused=100,
        peer=None,
    ),
    "cgcnn": Model(
        entries=("cgcnn",),
        small=Work("crystal_cgcnn", _CRYSTALS),
        on_cpu=Work("crystal_cgcnn", _CRYSTALS),
        large=Work("crystal_cgcnn", _CRYSTALS | {"batch_size": 256}),
        fused=100,
        peer="cgcnn",
    ),
    "transformer_xl": Model(
        entries=("transformer_xl",),
        small=Work("text_transformer_xl", _BOOK | {"model.dropout_prob": 0.1}),
        on_cpu=Work("text_transformer_xl", _BOOK),
        large=Work("text_transformer_xl", _BOOK | _BASE_TRANSFORMER),
        fused=10,
        peer="transformer",
        variants={"harness, with XLA's attention": {"fused_attention": False}},
    ),
    "ppo": Model(
        entries=(),
        small=Work("rl_ppo", _FEW_POLES),
        on_cpu=Work("rl_ppo", _FEW_POLES),
        large=Work("rl_ppo", {"batch_size": 2048, "rollout_length": 32, "minibatch_size": 8192}),
        fused=10,
        peer=None,
    ),
}


def write_data(folder: Path, works: list[Work]) -> None:
    """Generates the data that `works` read."""
    writers = {
        "icons.npz": lambda path: write_images(path, 640, 32),
        "photos.npz": lambda path: write_images(path, 320, 224),
        "crystals": lambda path: write_crystals(path, 1280),
        "book.txt": lambda path: write_book(path, 100_000),
    }
    for name in {work.settings.get("data.path") for work in works} & set(writers):
        writers[name](folder / name)


def write_images(path: Path, count: int, side: int) -> None:
    """Noise, whose brightness tells ten classes apart."""
    labels = np.arange(count) % 10
    noise = np.random.default_rng(0).integers(0, 160, (count, side, side, 3), np.uint8)
    np.savez(path, images=noise + 10 * labels.astype(np.uint8)[:, None, None, None], labels=labels)


def write_crystals(folder: Path, count: int) -> None:
    """Shaken grids of 4 to 48 atoms of three elements, as POSCAR files."""
    rng = np.random.default_rng(0)
    folder.mkdir()
    targets = []
    for index in range(count):
        shape = rng.integers([1, 2, 2], [4, 5, 5])
        spacing = rng.uniform(2.2, 3.2)
        grid = np.indices(shape).reshape(3, -1).T
        places = rng.permutation(grid + rng.uniform(0.3, 0.7, grid.shape)) / shape
        elements = rng.choice(["Li", "O", "Mg", "Si", "S", "Fe", "Cu", "Ba"], 3, replace=False)
        counts = [len(part) for part in np.array_split(places, 3)]
        rows = [
            ["generated"],
            [1],
            *np.diag(shape * spacing),
            elements,
            counts,
            ["Direct"],
            *places,
        ]
        text = "".join(" ".join(map(str, row)) + "\n" for row in rows)
        (folder / f"c{index}.vasp").write_text(text)
        targets.append(f"c{index},{spacing - ('O' in elements):.4f}\n")
    (folder / "id_prop.csv").write_text("".join(targets))


def write_book(path: Path, count: int) -> None:
    """Lines of ten made-up words, which are drawn by Zipf's law."""
    rng = np.random.default_rng(0)
    letters = list("abcdefghijklmnopqrstuvwxyz")
    words = np.array(["".join(rng.choice(letters, rng.integers(2, 9))) for _ in range(2000)])
    lines = words[rng.zipf(1.3, (count // 10, 10)) % len(words)]
    path.write_text("".join(" ".join(line) + "\n" for line in lines))
