"""An image model's preprocessing and classes: fitted to data, or inherited with weights.

Axes: C channels.
"""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from haiku_models import findings
from haiku_models.config.rules import Draft
from haiku_models.data.images import depth, lazy
from haiku_models.data.images.arrays import Arrays
from haiku_models.data.images.dataset import Images
from haiku_models.data.images.lazy import LazyImages
from haiku_models.data.images.spec import SetSpec
from haiku_models.data.images.survey import Survey
from haiku_models.data.images.views import View
from haiku_models.data.video.spec import VideoSpec
from haiku_models.data.video.views import ClipView
from haiku_models.errors import UsageError

logger = findings.logger(__name__)

_LARGEST_SIDE = 64
_LARGEST_IMAGENET_SIDE = 224
_LARGEST_CLIP_SIDE = 112
_SAMPLED_IMAGES = 500
_MOST_CONTRAST = 8


@dataclasses.dataclass(frozen=True)
class Setup:
    """What an encoder reads from preprocessing.json.

    Attributes:
      model: the registry entry's name and arguments.
      classes: the names, in the order of the logits.
      view: how an image becomes pixels.
      mean: [C], of pixels from 0 to 255.
      std: [C].
      array_spans: black and white in training, by the type of number, or for "any".
    """

    model: Mapping[str, Any]
    classes: Sequence[str]
    view: View
    mean: Sequence[float]
    std: Sequence[float]
    array_spans: Mapping[str, depth.Span] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Reads preprocessing.json."""
        names = {field.name for field in dataclasses.fields(cls)} - {"view"}
        fields = {key: value for key, value in stored.items() if key in names}
        view_class = ClipView if stored["kind"] == "clips" else View
        return cls(**fields, view=view_class(**stored["view"]))


def fit(
    train: LazyImages, spec: SetSpec, stem: str | None, earlier: Setup | None
) -> dict[str, Any]:
    """Returns the encoder's keys of preprocessing.json, for a model with this kind of `stem`.

    The view and the statistics are those of the `earlier` weights, or else come from the data.
    """
    survey = train.survey
    assert survey is not None
    view = earlier.view if earlier else _default_view(survey, spec, stem)
    given = {
        "height": spec.size,
        "width": spec.size,
        "crop_fraction": spec.crop_fraction,
        "interpolation": spec.interpolation,
        "dtype": "float32" if survey.is_deep else "uint8",
    } | {key: getattr(spec, key, None) for key in ("background", "frames", "frame_rate")}
    changes: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    source = train.source
    spans = survey.spans | lazy.array_spans(source)
    view = dataclasses.replace(view, **changes, spans={**spans, **view.spans})
    lazy.require_channels(str(spec.path), survey.channels, view.channels)
    mean, std = _moments(train, view, spec)
    if earlier:
        if not 1 / _MOST_CONTRAST < np.mean(std) / np.mean(earlier.std) < _MOST_CONTRAST:
            logger.warning(
                "These pixels have a mean of %.3g and a spread of %.3g, and the weights expect "
                "%.3g and %.3g. Scale the images to 0 to 255.",
                *map(np.mean, (mean, std, earlier.mean, earlier.std)),
            )
        mean = list(earlier.mean)
        std = list(earlier.std)
    scale = source.scale if isinstance(source, Arrays) and source.kind != "uint8" else None
    stored_view = dataclasses.asdict(view)
    return {"view": stored_view, "mean": mean, "std": std, "scale": scale, "array_spans": spans}


def regression_defaults(draft: Draft, dataset: type[Images] = Images) -> None:
    """A recipe's rule, for images whose target turns out to be numbers."""
    with contextlib.suppress(UsageError):  # Loading the data will say what is wrong with it.
        if draft["data.path"] and dataset(draft.settings).has_numeric_target():
            # Unclipped, a regression diverges at the rates that suit a classifier.
            draft.suggest({"optimizer.clip_norm": 1.0})
            if draft.config.best_model_eval_metric == "accuracy":
                draft.config.best_model_eval_metric = "loss"


def _default_view(survey: Survey, spec: SetSpec, stem: str | None) -> View:
    """The images' shape, if they share one and it is small enough, and else a square."""
    if isinstance(spec, VideoSpec):
        side = min(_LARGEST_CLIP_SIDE, survey.short_side)
        return ClipView(side, side, survey.channels)
    largest = _LARGEST_IMAGENET_SIDE if stem == "imagenet" else _LARGEST_SIDE
    side = min(largest, survey.short_side)
    shape = survey.shape if survey.shape and max(survey.shape) <= largest else (side, side)
    return View(*shape, survey.channels)


def _moments(train: LazyImages, view: View, spec: SetSpec) -> tuple[list[float], list[float]]:
    """Each channel's mean and standard deviation, over a fixed sample of the images."""
    order = np.random.PCG64(0).random_raw(len(train)).argsort()
    sample = train[order[: _SAMPLED_IMAGES // math.isqrt(math.prod(view.shape[:-3]))]]
    pixels = (
        image.reshape(-1, view.channels).astype(np.float64)
        for image in sample.images(view, spec.threads)
    )
    means, variances = np.array([(x.mean(axis=0), x.var(axis=0)) for x in pixels]).swapaxes(0, 1)
    std = np.sqrt(variances.mean(axis=0) + means.var(axis=0))
    return means.mean(axis=0).tolist(), np.where(std > 0, std, 1).tolist()
