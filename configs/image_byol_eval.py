"""A linear head on a BYOL run's encoder, or fine-tuning of it, on labelled images.

    haiku-models train --config=image_byol_eval --config.checkpoint_to_evaluate=RUN
        [--config.data.path=FOLDER] [--config.freeze_backbone=False]

With `--config.allow_train_from_scratch` in place of a run, the encoder is random. On 15,000 images
of CIFAR-10 a linear head takes a minute on two CPU cores, to about 50%, or 30% if random.
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from haiku_models.config import base, rules
from haiku_models.config.rules import Draft
from haiku_models.configs import image_byol
from haiku_models.data.images.spec import ImageSpec
from haiku_models.tasks.images import setup


def get_config() -> ConfigDict:
    """Returns the recipe."""
    config = base.image_config("haiku_models.experiments.image_byol_eval:ByolEvaluation")
    settings = config.experiment_kwargs.config
    del settings["pretrained"]
    settings.data = base.section(ImageSpec())
    settings.model = image_byol.encoder()
    settings.checkpoint_to_evaluate = placeholder(str)
    settings.allow_train_from_scratch = False
    settings.freeze_backbone = True
    settings.optimizer.update(name="nesterov", learning_rate=0.2, reference_batch_size=256)
    settings.optimizer.update(warmup_steps=0, final_fraction=0.0)
    return rules.finish(config, _choose_rate, setup.regression_defaults)


def _choose_rate(draft: Draft) -> None:
    if not draft["freeze_backbone"]:
        draft.suggest({"optimizer.learning_rate": 0.05})
