"""Fine-tuning a pretrained ResNet on your own images, with a new head.

    haiku-models train --config=image_finetune --config.data.path=FOLDER
        [--config.pretrained=NAME | FILE.safetensors] [--config.freeze_backbone]

The model and its preprocessing come with the weights, so there is no `model` section.
"""

from ml_collections import ConfigDict

from haiku_models.config import base, rules
from haiku_models.config.rules import Draft
from haiku_models.data.images.spec import ImageSpec
from haiku_models.tasks.images import setup


def get_config() -> ConfigDict:
    """Returns the recipe."""
    config = base.image_config("haiku_models.experiments.image_resnet:ImageClassifier")
    settings = config.experiment_kwargs.config
    settings.data = base.section(ImageSpec(path=None))
    settings.pretrained = "timm/resnet18.a1_in1k"
    settings.batch_size = settings.eval_batch_size = 32
    settings.label_smoothing = 0.1
    settings.optimizer.learning_rate = 5e-4
    settings.optimizer.weight_decay = 0.01
    return rules.finish(config, _choose_rate, setup.regression_defaults)


def _choose_rate(draft: Draft) -> None:
    if draft["freeze_backbone"]:
        draft.suggest({"optimizer.learning_rate": 1e-2})
