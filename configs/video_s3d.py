"""Video classification with a narrow S3D-G, trained from scratch.

    haiku-models train --config=video_s3d [--config.data.path=FOLDER]

With no flags it learns the direction of motion in generated clips, within 6 minutes on two CPU
cores, to a test accuracy of 95% or more. `--config=video_s3d:full` is the published network on 64
frames of 224 pixels, for accelerators; it has not been run to the end.
"""

import functools

from ml_collections import ConfigDict

from haiku_models.config import base, rules
from haiku_models.data.video.dataset import Clips
from haiku_models.data.video.spec import VideoSpec
from haiku_models.errors import check_choice
from haiku_models.tasks.images import setup


def get_config(size: str = "narrow") -> ConfigDict:
    """Returns the recipe."""
    check_choice("--config=video_s3d:SIZE", size, ("narrow", "full"))
    config = base.image_config("haiku_models.experiments.video_s3d:VideoClassifier")
    settings = config.experiment_kwargs.config
    del settings["pretrained"]
    settings.data = base.section(VideoSpec())
    settings.model = base.model_section("s3d")
    settings.batch_size = settings.eval_batch_size = 16
    settings.augment.flip = False  # A mirror would turn left into right.
    settings.optimizer.learning_rate = 3e-3
    settings.optimizer.weight_decay = 0.05
    settings.model.width_multiplier = 0.25
    settings.model.final_endpoint = "Mixed_3c"
    rules.finish(config, functools.partial(setup.regression_defaults, dataset=Clips))
    if size == "full":
        settings.model.update(base.model_section("s3d"))
        settings.data.update(frames=64, frame_rate=25.0, size=224, crop_fraction=0.875)
        settings.augment.least_area = 0.3
        settings.optimizer.learning_rate = 1e-3
    return config
