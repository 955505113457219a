"""The task of predicting a class or numbers from an image or a clip."""

import dataclasses
from typing import Any

from haiku_models.data.images.dataset import Images
from haiku_models.tasks.images import starting
from haiku_models.tasks.images.encoder import ImageEncoder
from haiku_models.tasks.models import Models
from haiku_models.tasks.supervised import Supervised

MODELS = Models(
    family="image",
    last_layer="logits",
    # Unclipped, a regression diverges at the rates that suit a classifier.
    for_numbers={
        "best_model_eval_metric": ("accuracy", "loss"),
        "optimizer.clip_norm": (None, 1.0),
    },
    start_keys=("init_from", "pretrained"),
    open_start=starting.opened,
)


def image_task(experiment: Any, dataset: type[Images] = Images, **changes: Any) -> Supervised:
    """Returns the task. `changes` are to `MODELS`."""
    return Supervised(experiment, dataset, ImageEncoder, dataclasses.replace(MODELS, **changes))
