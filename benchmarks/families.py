"""BYOL, the stochastic ResNet, S3D and point clouds, each against its control, as whole commands.

    .venv/bin/python benchmarks/families.py byol|stochastic CIFAR_FOLDER
    .venv/bin/python benchmarks/families.py video|points

The runs stay in runs/, so a second call resumes them.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from timing import command

from haiku_models.data.points import shapes

FIVE_CLASSES = "airplane,automobile,bird,cat,deer"


def train(recipe: str, name: str, *settings: str) -> str:
    """Trains, prints the time, the memory and the last part's metrics, and returns the folder."""
    flags = [f"--config.{word}" for word in (*settings, f"checkpoint_dir=runs/{name}")]
    cost = command("train", f"--config={recipe}", *flags)
    metrics = json.loads(Path("runs", name, "result.json").read_text())["metrics"]
    part = "test/" if "test/count" in metrics else "validation/"
    scores = ", ".join(f"{key} {value:.4g}" for key, value in metrics.items() if part in key)
    print(f"{name}: {cost}; {scores}", flush=True)
    return f"runs/{name}"


def byol(folder: str) -> None:
    """A linear head on the pre-trained encoder, and on a random encoder."""
    data = f"data.path={folder}"
    run = train("image_byol", "byol", data, "views.size=24", "training_steps=1500")
    train("image_byol_eval", "linear", data, "epochs=10", f"checkpoint_to_evaluate={run}")
    train("image_byol_eval", "random", data, "epochs=10", "allow_train_from_scratch=True")


def stochastic(folder: str) -> None:
    """With and without a distribution over the last layer, on much data and on little."""
    data = f"data.path={folder}", f"data.classes={FIVE_CLASSES}"
    scarce = "data.validation_fraction=0.6", "augment.pad=0", "augment.flip=False"
    for suffix, more in {"": (), "-scarce": scarce}.items():
        train("image_fsvi", f"stochastic{suffix}", *data, *more)
        train(
            "image_fsvi",
            f"deterministic{suffix}",
            *data,
            *more,
            "model.stochastic_parameters=False",
        )


def video() -> None:
    """Generated clips, and the control of one frame from each."""
    train("video_s3d", "motion")
    train("video_s3d", "one-frame", "data.frames=1")


def points() -> None:
    """The default run twice, and some steps on ten times the points."""
    logs = [Path(train("points_chamfer", f"cloud-{k}"), "metrics.jsonl").read_text() for k in "ab"]
    print("The two logs are", "the same." if logs[0] == logs[1] else "DIFFERENT.")
    for shape in (shapes.sphere, shapes.torus):
        np.save(f"runs/{shape.__name__}.npy", shape(50_000, np.random.default_rng(0)))
    clouds = "data.path=runs/sphere.npy", "data.target_path=runs/torus.npy"
    train("points_chamfer", "large-cloud", *clouds, "batch_size=50000", "training_steps=10")


def main() -> None:
    """Runs the chosen benchmark."""
    benchmarks = {function.__name__: function for function in (byol, stochastic, video, points)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("folder", nargs="*")
    arguments = parser.parse_args()
    benchmarks[arguments.benchmark](*arguments.folder)


if __name__ == "__main__":
    main()
