"""A labelled image set: opened, checked, and divided into parts. No pixels are kept.

Axes: N images of a part, H height, W width, C channels.
"""

import dataclasses
import hashlib
import itertools
import logging
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from haiku_models.data import parallel, splits
from haiku_models.data.images import opening, survey
from haiku_models.data.images.arrays import Arrays
from haiku_models.data.images.decoding import UnreadableError
from haiku_models.data.images.depth import Span
from haiku_models.data.images.sources import NO_LABEL, Source
from haiku_models.data.images.spec import SetSpec
from haiku_models.data.images.survey import Survey
from haiku_models.data.images.views import View
from haiku_models.errors import RunError, UsageError, check_choice, counted, listing, require

logger = logging.getLogger(__name__)

_MOST_NAMED = 20

Opener = Callable[[str, str, Any, bool], dict[str, Source]]
"""As `opening.parts`."""


@dataclasses.dataclass(frozen=True)
class Part:
    """The images `indices` [N] of a source, with their `labels` [N] among the training classes."""

    source: Source
    indices: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, rows: np.ndarray) -> "Part":
        """Some of these."""
        return Part(self.source, self.indices[rows], self.labels[rows])

    def image(
        self, row: int, view: View, crop: tuple[float | None, np.random.Generator] | None = None
    ) -> np.ndarray:
        """Returns one image's centre [H, W, C], or a random `crop` of at least the given area."""
        index = int(self.indices[row])
        try:
            stored, _ = self.source.read(index)
            return view.centre(stored) if crop is None else view.random(stored, *crop)
        except UnreadableError as error:
            place = self.source.place(index)
            raise RunError(f"{place} {error}, though it was whole at the start.") from error

    def images(self, view: View, workers: int) -> Iterator[np.ndarray]:
        """Yields every image's centre."""
        workers = 1 if isinstance(self.source, Arrays) else workers
        rows, chunk = range(len(self)), -(-self.source.AT_ONCE // 4)
        return parallel.in_threads(lambda row: self.image(row, view), rows, workers, chunk)

    def stacked(self, view: View, workers: int) -> np.ndarray:
        """Returns every image's centre, [N, H, W, C]."""
        images = parallel.tracked(
            self.images(view, workers), len(self), f"Loading {self.source.NOUN}s"
        )
        return np.fromiter(images, np.dtype((view.dtype, view.shape)), len(self))


@dataclasses.dataclass(frozen=True)
class ImageDataset:
    """What `load` found.

    Attributes:
      parts: by their names in `splits.PARTS`; there may be no test part.
      classes: the training set's.
      survey: of the set that the training part is from.
      scale: what its numbers were multiplied by, if it is an array of other than bytes.
      fingerprints: hashes of the content, by the config key that named it.
      unseen: the test images of the classes that `data.classes` leaves out.
    """

    parts: Mapping[str, Part]
    classes: Sequence[str]
    survey: Survey
    scale: float | None
    fingerprints: dict[str, str]
    unseen: Part | None = None


def load(
    spec: SetSpec, open_parts: Opener = opening.parts, *, needs_labels: bool = True
) -> ImageDataset:
    """Opens the sets that `spec` names, and splits off the parts that they lack.

    Unless it `needs_labels`, images without one are kept, with `NO_LABEL`.
    """
    sources, keys = _open(spec, open_parts, needs_labels)
    train = sources["train"]
    scale = train.scale if isinstance(train, Arrays) and train.images.dtype != np.uint8 else None
    surveys = {}
    for name, source in sources.items():
        rescale(source, array_spans(train))
        surveys[name] = survey.of(source, spec.threads)
    _report_corrupt(sources, surveys, spec.skip_corrupt)
    for name, found in surveys.items():
        require_channels(sources[name].title, found.channels, surveys["train"].channels)

    parts = {}
    for name, source in sources.items():
        lack = f"{source.title} has no readable {source.NOUN}" + " with a label" * needs_labels
        if len(part := _part(source, surveys[name], train, needs_labels)):
            parts[name] = part
        elif name == "train" or keys[name] != "data.path":
            raise UsageError(f"{keys[name]}: {lack}.")
        else:
            logger.warning("%s: it is left out.", lack)
    if needs_labels and len(np.unique(parts["train"].labels)) < 2:
        only = train.classes[parts["train"].labels[0]]
        raise UsageError(f"data.path: expected 2 or more classes; {train.title} has only {only!r}.")

    digests = {key: hashlib.sha256() for key in keys.values()}
    for name in sorted(sources):
        digests[keys[name]].update(f"{name} {surveys[name].digest}".encode())
    fingerprints = {key: digest.hexdigest() for key, digest in digests.items()}
    parts = _split(parts, spec)
    _warn_of_copies(parts, {sources[name]: found.hashes for name, found in surveys.items()})
    whole = ImageDataset(parts, train.classes, surveys["train"], scale, fingerprints)
    return whole if spec.classes is None else _only(whole, spec.classes)


def require_channels(title: str, found: int, wanted: int) -> None:
    """Refuses images whose channels cannot be made the model's. Grey and RGB can."""
    if found and found != wanted and {found, wanted} != {1, 3}:
        raise UsageError(
            f"{title}: has {counted(found, 'channel')}, where the model takes {wanted}. Save it "
            "with those, as images[..., :3] drops transparency."
        )


def array_spans(source: Source) -> dict[str, Span]:
    """Black and white in an array of other than bytes, by the type of its numbers."""
    if isinstance(source, Arrays) and source.kind != "uint8":
        return {source.kind: source.span}
    return {}


def rescale(source: Source, spans: Mapping[str, Span]) -> None:
    """Makes an array's numbers mean what those of its type did in training."""
    if isinstance(source, Arrays):
        source.span = spans.get(source.kind, spans.get("any", source.span))


def _open(
    spec: SetSpec, open_parts: Opener, needs_labels: bool
) -> tuple[dict[str, Source], dict[str, str]]:
    """Returns each part's source, and the key that names it."""
    if spec.path is None:
        raise UsageError(
            "This recipe needs images: give --config.data.path=FOLDER, with a folder for each "
            "class in it, or tfds:NAME."
        )
    sources = open_parts("data.path", spec.path, spec, needs_labels)
    if "train" not in sources:
        raise UsageError(f"data.path: {spec.path} has only {' and '.join(sources)} examples.")
    keys = dict.fromkeys(sources, "data.path")
    for name in ("validation", "test"):
        if (path := getattr(spec, f"{name}_path")) is not None:
            keys[name] = f"data.{name}_path"
            found = open_parts(keys[name], path, spec, needs_labels)
            if name not in found and len(found) > 1:
                raise UsageError(f"{keys[name]}: {path} has {' and '.join(found)} parts. Name one.")
            sources[name] = found.get(name) or next(iter(found.values()))
    return sources, keys


def _report_corrupt(
    sources: Mapping[str, Source], surveys: Mapping[str, Survey], skip: bool
) -> None:
    lines = [
        f"\n  {sources[name].place(index)} {reason}"
        for name, found in surveys.items()
        for index, reason in found.unreadable.items()
    ]
    named = "".join(lines[:_MOST_NAMED])
    named += f"\n  and {len(lines) - _MOST_NAMED:,} more" if len(lines) > _MOST_NAMED else ""
    count = counted(len(lines), f"corrupt {sources['train'].NOUN}")
    if lines and skip:
        logger.warning("Skipping %s:%s", count, named)
    elif lines:
        raise UsageError(
            f"Found {count}:{named}\nMend or remove them, or give "
            "--config.data.skip_corrupt to leave them out."
        )


def _part(source: Source, found: Survey, train: Source, needs_labels: bool) -> Part:
    indices = np.flatnonzero((found.labels != NO_LABEL) | (not needs_labels))
    indices = np.setdiff1d(indices, list(found.unreadable)).astype(np.int32)
    if len(indices) and (unlabelled := len(source) - len(indices) - len(found.unreadable)):
        logger.warning(
            "%s: leaving out %s with no label.", source.title, counted(unlabelled, source.NOUN)
        )
    if not train.classes:
        return Part(source, indices, np.full(len(indices), NO_LABEL, np.int32))
    numbers = {name: number for number, name in enumerate(train.classes)}
    if unknown := [
        source.classes[n]
        for n in np.unique(found.labels[indices])
        if n != NO_LABEL and source.classes[n] not in numbers
    ]:
        raise UsageError(
            f"{source.title}: has classes that {train.title} lacks: {listing(unknown)}. Those are "
            f"{listing(train.classes)}. Rename or remove them."
        )
    return Part(source, indices, _renumbered(found.labels[indices], source.classes, numbers))


def _renumbered(labels: np.ndarray, classes: Sequence[str], new: Mapping[str, int]) -> np.ndarray:
    return np.array([*(new.get(name, NO_LABEL) for name in classes), NO_LABEL], np.int32)[labels]


def _only(whole: ImageDataset, names: str) -> ImageDataset:
    """Keeps some classes. It comes after the split, so that an image's part stays the same."""
    wanted = {unicodedata.normalize("NFC", name.strip()) for name in names.split(",")}
    for name in sorted(wanted):
        check_choice("data.classes", name, whole.classes)
    require(len(wanted) > 1, "data.classes", "2 or more names, separated by commas", names)
    numbers = {name: n for n, name in enumerate(c for c in whole.classes if c in wanted)}
    parts, unseen = {}, None
    for name, part in whole.parts.items():
        part = dataclasses.replace(part, labels=_renumbered(part.labels, whole.classes, numbers))
        parts[name] = part.take(is_kept := part.labels != NO_LABEL)
        require(is_kept.any(), "data.classes", f"classes that the {name} part has", names)
        unseen = part.take(~is_kept) if name == "test" and not is_kept.all() else unseen
    return dataclasses.replace(whole, parts=parts, classes=tuple(numbers), unseen=unseen)


def _warn_of_copies(parts: Mapping[str, Part], hashes: Mapping[Source, np.ndarray]) -> None:
    own = {name: hashes[part.source][part.indices] for name, part in parts.items()}
    for earlier, later in itertools.combinations([name for name in splits.PARTS if name in own], 2):
        if len(copies := np.flatnonzero(np.isin(own[later], own[earlier]))):
            part = parts[later]
            logger.warning(
                "%s of the %s %s %ss are also in the %s part, which flatters the score. One is %s.",
                *(f"{len(copies):,}", f"{len(part):,}", later, part.source.NOUN, earlier),
                part.source.place(int(part.indices[copies[0]])),
            )


def _split(given: Mapping[str, Part], spec: SetSpec) -> dict[str, Part]:
    whole = given["train"]
    fractions = (
        0.0 if "validation" in given else spec.validation_fraction,
        0.0 if "test" in given else spec.test_fraction,
    )
    assigned = splits.at_random(len(whole), fractions, spec.split_seed)
    parts = {name: whole.take(assigned == index) for index, name in enumerate(splits.PARTS)}
    parts = {name: part for name, part in parts.items() if name == "train" or len(part)}
    parts |= {name: part for name, part in given.items() if name != "train"}
    if not len(parts["train"]) or "validation" not in parts:
        raise UsageError(
            f"data.path: {counted(len(whole), whole.source.NOUN)} are too few to split. Add more, "
            "or give data.validation_path and data.test_path."
        )
    return parts
