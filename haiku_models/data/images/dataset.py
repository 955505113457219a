"""Images, as a dataset: sets with classes, or a table of files and targets. No pixels are kept.

Axes: N images.
"""

import dataclasses
import hashlib
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from haiku_models import findings
from haiku_models.data import listed, parts, splits
from haiku_models.data.dataset import KEYS, Dataset, Loaded
from haiku_models.data.examples import Examples
from haiku_models.data.images import folders, lazy, opening, survey
from haiku_models.data.images.lazy import LazyImages
from haiku_models.data.images.sources import NO_LABEL, Source
from haiku_models.data.images.spec import ImageSpec
from haiku_models.data.tables import choose_target, targets
from haiku_models.data.tables.targets import AnyTarget, ClassTarget
from haiku_models.errors import UsageError, check_choice, counted, listing, require

logger = findings.logger(__name__)

_KEYS_OF_TABLES = ("column", "target_transform", "target_bounds", "group", "time", "weight")


class Images(Dataset):
    """The examples' inputs are `LazyImages`.

    Without `needs_labels`, unlabelled images are kept, with `NO_LABEL`.
    """

    NOUN = "image"
    SPEC: ClassVar[type] = ImageSpec
    EXAMPLE = "--config.data.path=FOLDER, with a folder for each class in it, or tfds:NAME"
    FILES: ClassVar[type[folders.Files]] = folders.Files

    def __init__(
        self,
        config: Mapping[str, Any],
        stored: Mapping[str, Any] | None = None,
        needs_labels: bool = True,
    ) -> None:
        super().__init__(config, stored)
        self.needs_labels = needs_labels
        self._keys: dict[str, str] = {}  # by part, the config key that named it
        self._digests: dict[str, str] = {}  # by part, including parts that are left out

    @property
    def classes(self) -> Sequence[str]:
        """The training set's classes; empty for regression."""
        return getattr(self.loaded.target, "classes", ())

    def has_numeric_target(self) -> bool:
        """Whether loading would find a regression target. It decodes no image and logs nothing.

        Every listed image is taken to be readable.
        """
        stored = self.stored_target()
        if stored is not None:
            return stored.task == "regression"
        if self.spec.path is None or not listed.is_table(self.spec.path):
            return False
        with findings.muted():
            examples = self._in_table(self.spec.path, labelled=True)
            if (columns := examples.columns) is None:
                return False
            names = self.target_names(examples)
            task = choose_target.choose_task(columns, self.spec.table, names, examples.rows)
        return task == "regression"

    def open_sets(self, key: str, path: str) -> dict[str, Source]:
        """Returns the parts that the set at `path` comes in, by their names in `splits.PARTS`."""
        return opening.parts(key, path, self.spec, self.needs_labels)

    def open_inputs(self, path: str) -> Source:
        """Opens what `predict` is given."""
        view = self.layout["view"]
        return opening.unlabelled(path, (view["height"], view["width"], view["channels"]))

    def read(self, path: str, labelled: bool) -> Examples:
        if labelled:
            found = self._open("INPUT", path)
            return self._surveyed(found.get("test") or found.get("validation") or found["train"])
        if listed.is_table(path):
            return self._in_table(path, labelled=False)
        return _as_examples(self.open_inputs(path))

    def read_parts(self) -> dict[str, Examples]:
        opened = self._open("data.path", self.spec.path)
        if "train" not in opened:
            raise UsageError(
                f"data.path: {self.spec.path} has only {' and '.join(opened)} examples."
            )
        self._keys = dict.fromkeys(opened, "data.path")
        self.note_layout(opened["train"])
        for part, path in list(self.paths().items())[1:]:
            self._keys[part] = KEYS[part]
            found = self._open(KEYS[part], path)
            if part not in found and len(found) > 1:
                raise UsageError(f"{KEYS[part]}: {path} has {' and '.join(found)} parts. Name one.")
            opened[part] = found.get(part) or next(iter(found.values()))
        spans = lazy.array_spans(opened["train"].inputs.source)
        for examples in opened.values():
            lazy.rescale(examples.inputs.source, spans)
        files = {part: self._surveyed(opened[part]) for part in splits.PARTS if part in opened}
        self._digests = {part: examples.fingerprint for part, examples in files.items()}
        return self._without_empty_parts(files)

    def load(self) -> Loaded:
        loaded = super().load()
        return loaded if self.spec.classes is None else _keep_classes(loaded, self.spec.classes)

    def fingerprints(self, files: Mapping[str, Examples]) -> dict[str, str]:
        digests = {key: hashlib.sha256() for key in self._keys.values()}
        for part, digest in sorted(self._digests.items()):
            digests[self._keys[part]].update(f"{part} {digest}".encode())
        return {key: digest.hexdigest() for key, digest in digests.items()}

    def fit_target(self, examples: Examples, rows: np.ndarray) -> AnyTarget:
        if examples.columns is not None:
            return super().fit_target(examples, rows)
        for key in _KEYS_OF_TABLES:
            given = getattr(self.spec, key)
            require(given is None, f"data.{key}", "None, as data.path is no table of files", given)
        if self.spec.task == "regression":
            raise UsageError(
                f"data.task: {examples.source} has classes. For regression, give a table with a "
                "column of files and one of numbers."
            )
        source = examples.inputs.source
        labels = np.unique(examples.inputs.survey.labels[examples.rows])
        if self.needs_labels and len(labels) < 2:
            only = source.classes[labels[0]]
            raise UsageError(
                f"data.path: expected 2 or more classes; {source.title} has only {only!r}."
            )
        return ClassTarget([targets.CLASS], source.classes, source.label_type)

    def read_targets(self, examples: Examples, target: AnyTarget) -> tuple[np.ndarray, np.ndarray]:
        if examples.columns is not None:
            if isinstance(target, ClassTarget) and list(target.names) == [targets.CLASS]:
                target = dataclasses.replace(target, names=self.target_names(examples))
            return super().read_targets(examples, target)
        if not isinstance(target, ClassTarget):
            raise UsageError(
                f"{examples.source}: expected a table of files with {listing(target.names)}, as "
                "training had; got classes."
            )
        source = examples.inputs.source
        labels = examples.inputs.survey.labels[examples.rows]
        present = [source.classes[label] for label in np.unique(labels) if label != NO_LABEL]
        keeps_some_classes = self.stored and self.spec.classes is not None
        unknown = [name for name in present if name not in target.classes]
        if unknown and target.classes and not keeps_some_classes:
            raise UsageError(
                f"{source.title}: has classes that the training part lacks: {listing(unknown)}. "
                f"Those are {listing(target.classes)}. Rename or remove them."
            )
        labels = _renumbered(labels, source.classes, target.classes)
        return labels, (labels != NO_LABEL) | (not self.needs_labels)

    def to_json(self, target: AnyTarget) -> dict[str, Any]:
        named: dict[str, Any] = {"classes": ()}
        if isinstance(target, ClassTarget):
            named = {"classes": target.classes, "label_type": target.label_type}
        return super().to_json(target) | named

    def stored_target(self) -> AnyTarget | None:
        """`data.classes` applies after the split, so loading needs all the classes again."""
        return None if self.spec.classes is not None else super().stored_target()

    def describe(self, train: Examples, target: AnyTarget) -> str:
        if isinstance(target, ClassTarget) and train.columns is None:
            count = len(target.classes)
            return f"They are in {count} classes." if count else "They have no labels."
        return super().describe(train, target)

    def _open(self, key: str, path: str) -> dict[str, Examples]:
        if listed.is_table(path):
            return {"train": self._in_table(path, labelled=True)}
        return {part: _as_examples(source) for part, source in self.open_sets(key, path).items()}

    def _in_table(self, path: str, labelled: bool) -> Examples:
        wanted = self.spec.column if labelled else None
        found = listed.in_table(path, self.spec.table, wanted, self.layout.get("column"), labelled)
        source = self.FILES(found.root, found.names, [NO_LABEL] * len(found.names))
        examples = dataclasses.replace(_as_examples(source), source=path, column=found.column)
        if labelled and not self.needs_labels:
            return examples
        return dataclasses.replace(examples, columns=self.columns_of(found.table))

    def _surveyed(self, examples: Examples) -> Examples:
        """Decodes every image. For a set with classes, keeps only the usable images."""
        source = examples.inputs.source
        found = survey.of(source, self.spec.threads)
        examples = dataclasses.replace(
            examples,
            inputs=LazyImages(source, examples.inputs.indices, found),
            fingerprint=found.digest + (examples.table.fingerprint() if examples.columns else ""),
            digests=found.hashes,
            errors=found.unreadable,
        )
        if examples.columns is not None:
            return examples
        is_wanted = (found.labels != NO_LABEL) | (not self.needs_labels)
        kept = examples.take(is_wanted & examples.is_readable)
        unlabelled = len(examples) - len(kept) - len(found.unreadable)
        if len(kept) and unlabelled:
            count = counted(unlabelled, self.NOUN)
            logger.warning("%s: leaving out %s with no label.", source.title, count)
        return kept

    def _without_empty_parts(self, files: dict[str, Examples]) -> dict[str, Examples]:
        """Leaves out an empty part that came with the set, such as a test part with no labels."""
        channels = files["train"].inputs.survey.channels
        for part, examples in list(files.items()):
            lazy.require_channels(examples.source, examples.inputs.survey.channels, channels)
            if len(examples):
                continue
            parts.report_unreadable([examples], self.NOUN, self.spec.skip_corrupt)
            lack = f"{examples.source} has no readable {self.NOUN}"
            lack += " with a label" * self.needs_labels
            if part == "train" or self._keys[part] != "data.path":
                raise UsageError(f"{self._keys[part]}: {lack}.")
            logger.warning("%s: it is left out.", lack)
            del files[part]
        return files


def _as_examples(source: Source) -> Examples:
    rows = np.arange(len(source), dtype=np.int32)
    images = LazyImages(source, rows)
    return Examples(
        source.title, images, rows, errors=images.errors, name=source.name, place=source.place
    )


def _renumbered(labels: np.ndarray, old: Sequence[str], new: Sequence[str]) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(new)}
    return np.array([*(numbers.get(name, NO_LABEL) for name in old), NO_LABEL], np.int32)[labels]


def _keep_classes(whole: Loaded, names: str) -> Loaded:
    """Keeps some classes. This runs after the split, so that an image's part stays the same."""
    target = whole.target
    if not isinstance(target, ClassTarget):
        raise UsageError(f"data.classes: expected None, as the target is numbers; got {names!r}.")
    wanted = {unicodedata.normalize("NFC", name.strip()) for name in names.split(",")}
    for name in sorted(wanted):
        check_choice("data.classes", name, target.classes)
    require(len(wanted) > 1, "data.classes", "2 or more names, separated by commas", names)
    classes = tuple(name for name in target.classes if name in wanted)
    kept = {}
    unseen = None
    for name, part in whole.parts.items():
        part = dataclasses.replace(part, targets=_renumbered(part.targets, target.classes, classes))
        is_kept = part.targets != NO_LABEL
        require(is_kept.any(), "data.classes", f"classes that the {name} part has", names)
        kept[name] = part.take(is_kept)
        if name == "test" and not is_kept.all():
            unseen = part.take(~is_kept)
    sizes = ", ".join(f"{len(part):,} {name}" for name, part in kept.items())
    logger.info("data.classes keeps %d classes, with these examples: %s.", len(classes), sizes)
    target = dataclasses.replace(target, classes=classes)
    return whole._replace(parts=kept, target=target, unseen=unseen)
