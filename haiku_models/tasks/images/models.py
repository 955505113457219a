"""The image models, and the weights that they start from: pretrained, or an earlier run's."""

import dataclasses
import re
from typing import Any

from haiku_models import findings
from haiku_models.config import own_models
from haiku_models.data import safetensors_files
from haiku_models.data.images.views import INTERPOLATIONS, View
from haiku_models.errors import UsageError
from haiku_models.nets import byol, registry
from haiku_models.nets.resnet import torch_names
from haiku_models.runs.folder import RunFolder
from haiku_models.runs.trust import RunCode
from haiku_models.tasks.images.setup import Setup
from haiku_models.tasks.models import Models
from haiku_models.training import transfer
from haiku_models.training.state import Weights
from haiku_models.training.transfer import Start

logger = findings.logger(__name__)

# Other architectures, such as resnetblur50, have the same tensors but compute something else.
_PLAIN = re.compile(r"((tv|ssl|swsl|ig)_)?(resnet\d+|wide_resnet\d+_2|resnext\d+_\d+x\d+d)")
_TORCHVISION = {
    "input_size": (3, 224, 224),
    "crop_pct": 0.875,
    "interpolation": "bilinear",
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}
_USUAL = {"global_pool": "avg", "crop_mode": "center", "model_args": {}}
_IMAGENET_CLASSES = 1000
_HAS_IMAGENET_NAMES = "microsoft/resnet-50"


def open_start(name: str, kind: str, key: str) -> Start:
    """The weights that a config key names. For a BYOL run, the online encoder's weights."""
    if key == "pretrained":
        return pretrained(name)
    start = open_run(name, kind, key)
    if "online/projector/output" not in start.weights.params:
        return start
    return without_classes(start._replace(weights=Weights(*map(byol.encoder_of, start.weights))))


def open_run(run: str, kind: str, key: str) -> Start:
    """An earlier run's weights. Also loads the run's network, if a user wrote it."""
    start = transfer.earlier_run(run, kind, key)
    name = start.preprocessing["model"]["name"]
    if own_models.is_own(name) and not registry.knows(name):
        own_models.register(name, RunCode(RunFolder(run)).find(name))
    return start


def without_classes(start: Start) -> Start:
    """Drops the classes, so that the last layer is not kept."""
    fitted = {key: value for key, value in start.preprocessing.items() if key != "target"}
    return start._replace(preprocessing=fitted | {"classes": ()})


def pretrained(name: str, *, with_names: bool = False) -> Start:
    """A ResNet from timm or torchvision. Its classes are looked up only `with_names`."""
    checkpoint = safetensors_files.load("pretrained", name)
    # timm's older files have the preprocessing at the top.
    config = checkpoint.config.get("pretrained_cfg") or checkpoint.config
    try:
        architecture = str(checkpoint.config.get("architecture", "resnet0"))
        if not _PLAIN.fullmatch(architecture):
            raise ValueError(f"it is a {architecture}")
        for key, usual in _USUAL.items():
            value = (checkpoint.config | config).get(key) or usual
            if value != usual:
                raise ValueError(f"its config.json has {key}={value}")
        arguments, params, state = torch_names.convert(checkpoint.tensors)
    except ValueError as error:
        raise UsageError(
            f"pretrained: expected a ResNet, ResNeXt or wide ResNet in timm's or torchvision's "
            f"naming, such as timm/resnet50.a1_in1k. {name} is none: {error}."
        ) from error
    if "mean" not in config:
        logger.info("%s has no config.json of timm's beside it: taking torchvision's.", name)
    try:
        setup = _setup(arguments, _TORCHVISION | config)
    except (TypeError, ValueError) as error:
        raise UsageError(f"pretrained: the pretrained_cfg of {name} is wrong: {error}.") from error
    if with_names:
        head = params.get("resnet/logits", {})
        if "b" not in head:
            raise UsageError(f"{name}: has no last layer, so it can only be fine-tuned.")
        setup = dataclasses.replace(setup, classes=_class_names(checkpoint, len(head["b"])))
    preprocessing = {"kind": "images", **dataclasses.asdict(setup)}
    return Start(Weights(params, state), checkpoint.digest, preprocessing, "pretrained")


def _setup(arguments: dict[str, Any], config: dict[str, Any]) -> Setup:
    channels, height, width = map(int, config["input_size"])
    crop = float(config["crop_pct"])
    method = config["interpolation"]
    mean, std = ([255 * float(value) for value in config[key]] for key in ("mean", "std"))
    if method not in INTERPOLATIONS or not 0 < crop <= 1 or {len(mean), len(std)} != {channels}:
        raise ValueError({key: config[key] for key in _TORCHVISION})
    view = View(height, width, channels, "uint8", crop, method)
    return Setup({"name": "resnet", **arguments}, (), view, mean, std)


def _class_names(checkpoint: safetensors_files.Checkpoint, count: int) -> list[str]:
    """The config's `label_names`. timm's configs lack ImageNet's, so another model's are used."""
    names = checkpoint.config.get("label_names") or ()
    if len(names) == count:
        return [str(name) for name in (names.values() if isinstance(names, dict) else names)]
    is_imagenet = "in1k" in str(checkpoint.config.get("pretrained_cfg", {}).get("tag"))
    if checkpoint.from_hub and is_imagenet and count == _IMAGENET_CLASSES:
        try:
            file = safetensors_files.hub_file("class names", _HAS_IMAGENET_NAMES, "config.json")
            labels = safetensors_files.read_config(file)["id2label"]
            return [labels[str(index)] for index in range(count)]
        except (UsageError, KeyError) as error:
            logger.warning("%s", error)
    logger.info("The classes are given by number: a config.json could list them as label_names.")
    return [str(index) for index in range(count)]


MODELS = Models(
    family="image",
    last_layer="logits",
    start_keys=("init_from", "pretrained"),
    open_start=open_start,
)
