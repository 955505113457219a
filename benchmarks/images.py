"""Pretrained accuracy, the ImageNet recipe's first steps, and the memory of a streamed set.

    .venv/bin/python benchmarks/images.py pretrained SAMPLE
    .venv/bin/python benchmarks/images.py imagenet SAMPLE
    .venv/bin/python benchmarks/images.py memory SAMPLE

SAMPLE is a folder with images.tar.gz, of ImageNet photographs, and labels.csv, with their `file`,
`class_index` and `wnid`.
"""

import argparse
import csv
import tarfile
import tempfile
from pathlib import Path

from timing import command

Labels = list[dict[str, str]]


def pretrained(scratch: Path, labels: Labels) -> None:
    """Counts the photographs that each model classifies rightly."""
    import haiku_models as hm

    for name in ("timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"):
        model = hm.load(f"hub:{name}")
        found = model.predict(scratch / "images")
        classes = model.experiment.task.encoder.setup.classes
        truth = {row["file"]: classes[int(row["class_index"])] for row in labels}
        right = sum(truth[f] == p for f, p in zip(found["id"], found["prediction"], strict=True))
        print(f"{name}: {right} of {len(truth)}")


def imagenet(scratch: Path, labels: Labels) -> None:
    """Takes three steps of the recipe at a batch that a CPU can hold, and evaluates."""
    folder = class_folders(scratch, labels, copies=1)
    train(
        scratch, "image_imagenet", folder, "training_steps=3", "batch_size=16", "eval_batch_size=32"
    )


def memory(scratch: Path, labels: Labels) -> None:
    """Streams sets of two sizes through a small model, with a tenth of each for validation."""
    flags = ("model.name=resnet1", "precision=float32", "batch_size=32", "eval_batch_size=32")
    for copies in (10, 100):
        folder = class_folders(scratch, labels, copies)
        flags_here = (*flags, "data.stream=True", "training_steps=60", "validation_interval=60")
        train(scratch, "image_imagenet", folder, *flags_here)


def class_folders(scratch: Path, labels: Labels, copies: int) -> Path:
    """Links each photograph into its class's folder, `copies` times."""
    root = scratch / f"{copies * len(labels)} images"
    for row in labels:
        (root / row["wnid"]).mkdir(parents=True)
        for copy in range(copies):
            (root / row["wnid"] / f"{copy}.jpg").symlink_to(scratch / "images" / row["file"])
    return root


def train(scratch: Path, recipe: str, data: Path, *settings: str) -> None:
    """Runs the command, and prints its time and peak memory."""
    flags = [f"--config.{setting}" for setting in (f"data.path={data}", *settings)]
    flags.append(f"--config.checkpoint_dir={scratch}/run on {data.name}")
    cost = command("train", f"--config={recipe}", *flags, HAIKU_MODELS_CACHE=f"{scratch}/cache")
    print(f"{data.name}: {cost}")


def main() -> None:
    """Unpacks the sample, and runs one benchmark."""
    benchmarks = {function.__name__: function for function in (pretrained, imagenet, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("sample", type=Path)
    arguments = parser.parse_args()
    labels = list(csv.DictReader((arguments.sample / "labels.csv").read_text().splitlines()))
    with tempfile.TemporaryDirectory() as scratch:
        with tarfile.open(arguments.sample / "images.tar.gz") as archive:
            archive.extractall(Path(scratch, "images"), filter="data")
        benchmarks[arguments.benchmark](Path(scratch), labels)


if __name__ == "__main__":
    main()
