"""The models for clips."""

from typing import Any

import numpy as np

from haiku_models.nets.case import Case
from haiku_models.nets.cases import CLASSES, Build
from haiku_models.nets.entries.entry import CLASSIFICATION, REGRESSION, DataInfo, Entry, num_outputs
from haiku_models.nets.video import s3d

_STARTS = "temporal_conv_startat", "gating_startat"


def _build(info: DataInfo, norm: str, **arguments: Any) -> s3d.S3DClassifier:
    # A config key of text cannot be None, so "none" stands for that.
    arguments |= {key: None for key in _STARTS if str(arguments[key]).lower() == "none"}
    if norm != "none":
        arguments.setdefault("normalize_fn", s3d.get_normalize_fn(norm))
    return s3d.S3DClassifier(num_outputs(info), **arguments)


def _cases(build: Build) -> dict[str, Case]:
    def up_to(endpoint: str) -> Case:
        def forward(x: Any, is_training: bool) -> Any:
            model = build(
                CLASSES, norm="cross_replica_batch_norm", final_endpoint=endpoint, **small
            )
            return model(x, is_training)

        return Case(forward, (clips, True), axis_name="i")

    small = {"width_multiplier": 1 / 32, "first_temporal_kernel_size": 3, "dropout_rate": 0.0}
    clips = np.random.default_rng(0).normal(size=(4, 4, 10, 18, 3)).astype(np.float32)
    # The first has every kind of layer, and the second sets them side by side.
    return {"training": up_to("Conv2d_2c_3x3"), "with a mixed block": up_to("Mixed_3b")}


ENTRIES = {
    "s3d": Entry(
        "S3D-G: separable 3-D convolutions with gates, for clips",
        "video",
        REGRESSION + CLASSIFICATION,
        _build,
        {
            "width_multiplier": 1.0,
            "final_endpoint": "Embeddings",
            "norm": "batch_norm",
            "first_temporal_kernel_size": 7,
            **dict.fromkeys(_STARTS, "Conv2d_2c_3x3"),
            "dropout_rate": 0.2,
        },
        _cases,
        ("normalize_fn",),
    )
}
