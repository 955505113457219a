"""Sets that tensorflow-datasets has prepared, in either file format, read without TensorFlow.

The library supplies the metadata and the split syntax. We give it only local folders, since its
search by name asks Google's cloud.
"""

import itertools
import json
import os
import re
import resource
import shlex
from pathlib import Path
from typing import Any

import numpy as np

from haiku_models import stores
from haiku_models.data.examples import UnreadableError
from haiku_models.data.images import tfrecord
from haiku_models.data.images.sources import NO_LABEL, Source, files_stamp
from haiku_models.data.images.spec import ImageSpec
from haiku_models.data.splits import PART_NAMES
from haiku_models.errors import UsageError, check_choice, listing, nearest

PREFIX = "tfds:"
_OPEN_FILES = 10_240
_INFO = "dataset_info.json"
_VERSION = re.compile(r"[0-9]+\.[0-9]+\.[0-9]+")


class Split(Source):
    """The examples that a split such as "train[:80%]" selects."""

    IS_ON_DISK = True

    def __init__(
        self, key: str, builder: Any, split: str, target: str | None, needs_labels: bool
    ) -> None:
        self.title = f"{PREFIX}{builder.name} {split}"
        self._image_key, self._label_key = _keys(builder, target, needs_labels)
        self.classes = tuple(
            builder.info.features[self._label_key].names if self._label_key else ()
        )
        try:
            self._shards = builder.info.splits[split].file_instructions
        except (ValueError, KeyError, AssertionError, NotImplementedError) as error:
            raise UsageError(
                f"{key}: {str(error).splitlines()[0].partition(' See format')[0]} Write a split as "
                "train, train[:80%], train[100:200] or train+test."
            ) from error
        if min((shard.take for shard in self._shards), default=0) < 1:
            raise UsageError(f"{key}: {split!r} selects no example of {builder.name}.")
        missing = [s.filename for s in self._shards if not Path(s.filename).is_file()]
        if missing:
            raise UsageError(f"{key}: {listing(missing, 3)}: missing. Copy the whole set.")
        self._files = [_records(shard) for shard in self._shards]
        self._starts = np.cumsum([0, *(shard.take for shard in self._shards)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, index: int) -> tuple[bytes, int]:
        from tensorflow_datasets.proto import tf_example_pb2  # A module cannot be pickled.

        shard = int(np.searchsorted(self._starts, index, "right")) - 1
        row = int(index - self._starts[shard]) + self._shards[shard].skip
        try:
            features = tf_example_pb2.Example.FromString(self._files[shard][row]).features.feature
            label = features[self._label_key].int64_list.value[0] if self._label_key else NO_LABEL
            return features[self._image_key].bytes_list.value[0], max(label, NO_LABEL)
        except UnreadableError:
            raise
        except Exception as error:
            name = Path(self._shards[shard].filename).name
            raise UnreadableError(f"is damaged in {name} ({error})") from error

    def stamp(self) -> str:
        files = files_stamp(Path(shard.filename) for shard in self._shards)
        return f"{self._shards} {self._image_key} {self._label_key} {files}"


def parts(key: str, path: str, spec: ImageSpec, needs_labels: bool) -> dict[str, Source]:
    """Returns the splits that `spec` names, and for other parts the set's split of that name."""
    builder = _builder(key, _folder(key, path.removeprefix(PREFIX), spec.tfds_dir))
    names = list(builder.info.splits)
    splits = {PART_NAMES[name]: name for name in names if name in PART_NAMES}
    if len(names) == 1:
        splits = {"train": names[0]}
    given = {part: getattr(spec, f"{part}_split") for part in ("train", "validation", "test")}
    given = {part: split for part, split in given.items() if split}
    # A split that the user's splits draw from is not also used as a part.
    used = {name for split in given.values() for name in re.findall(r"[A-Za-z_][\w-]*", split)}
    splits = {
        part: name for part, name in splits.items() if part == "train" or not used & {name, "all"}
    } | given
    if "train" not in splits:
        raise UsageError(f"{key}: {path} has the splits {listing(names)}. Set data.train_split.")
    target = None if spec.target is None else str(spec.target)
    opened = {
        part: Split(f"data.{part}_split", builder, split, target, needs_labels)
        for part, split in splits.items()
    }
    _refuse_overlap(opened)
    return dict(opened)


def _refuse_overlap(opened: dict[str, Split]) -> None:
    spans = [
        (part, shard.filename, shard.skip, shard.skip + shard.take)
        for part, split in opened.items()
        for shard in split._shards
    ]
    spans.sort(key=lambda span: span[1:])
    for (part, file, _, stop), (other, next_file, start, _) in itertools.pairwise(spans):
        if file == next_file and start < stop:
            raise UsageError(
                f"data.{part}_split and data.{other}_split share examples ({opened[part].title}; "
                f"{opened[other].title}). Give each its own, as train[:90%] and train[90%:]."
            )


def _folder(key: str, name: str, given_dir: str | None) -> Path:
    """Finds FOLDER, or NAME[/CONFIG][:VERSION] in the data folder, at its newest version."""
    home = given_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    data_dir = stores.local(home)
    stem, _, version = name.partition(":")
    for start in (data_dir / stem, stores.local(stem)) if stem else ():
        if (start / _INFO).is_file():
            return start
        default = start / ".config" / "metadata.json"
        configs = sorted({info.parents[1] for info in start.glob(f"*/*/{_INFO}")})
        if default.is_file():
            start = start / json.loads(default.read_bytes()).get("default_config_name", "")
        elif len(configs) == 1:
            start = configs[0]
        found = [info.parent for info in start.glob(f"{version or '*'}/{_INFO}")]
        found = [folder for folder in found if _VERSION.fullmatch(folder.name)]
        if found:
            return max(found, key=lambda folder: [int(n) for n in folder.name.split(".")])
        if len(configs) > 1:
            options = listing([f"{PREFIX}{stem}/{config.name}" for config in configs])
            raise UsageError(f"{key}: {PREFIX}{name} is not one prepared set. Choose {options}.")
    present = [info.parent.relative_to(data_dir) for info in data_dir.glob(f"*/*/{_INFO}")]
    close = nearest(name, [f"{p.parent}:{p.name}" if version else str(p.parent) for p in present])
    raise UsageError(
        f"{key}: {PREFIX}{name} is not prepared in {data_dir}. "
        + (f"Did you mean {PREFIX}{close}? " if close else "")
        + "If it is elsewhere, set data.tfds_dir or give tfds:FOLDER. Preparing a set needs "
        "TensorFlow and the network, so do that once in another environment:\n"
        "  pip install tensorflow tensorflow-datasets\n"
        f"  tfds build {shlex.quote(name)} --data_dir={shlex.quote(str(data_dir))}"
    )


def _builder(key: str, folder: Path) -> Any:
    import tensorflow_datasets

    try:
        return tensorflow_datasets.builder_from_directory(str(folder.absolute()))
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(f"{key}: {folder} cannot be opened: {cause}. Prepare it again.") from error


def _keys(builder: Any, target: str | None, needs_labels: bool) -> tuple[str, str]:
    """The names of the image feature and the class feature, which is "" if there is none."""
    import tensorflow_datasets

    features = builder.info.features
    kinds = tensorflow_datasets.features
    images, labels = (
        [name for name, feature in features.items() if isinstance(feature, kind)]
        for kind in (kinds.Image, kinds.ClassLabel)
    )
    if not images or (needs_labels and not labels):
        raise UsageError(
            f"{PREFIX}{builder.name}: expected an Image and a ClassLabel among its features, got "
            f"{listing([f'{name} ({type(f).__name__})' for name, f in features.items()])}."
        )
    if target is not None:
        check_choice("data.target", target, labels)
    usual = [*(builder.info.supervised_keys or ()), "image", "label"]
    image, label = (
        next((n for n in usual + names if n in names), "") for names in (images, labels)
    )
    return image, target or label


def _records(shard: Any) -> Any:
    path = Path(shard.filename)
    if ".tfrecord" in path.name:
        return tfrecord.Records(path, shard.examples_in_shard)
    if ".array_record" not in path.name:
        raise UsageError(f"{path}: expected the file format tfrecord or array_record.")
    from array_record.python.array_record_data_source import ArrayRecordDataSource

    # Each shard stays open, and ImageNet has more of them than the usual soft limit allows.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (_OPEN_FILES if hard < 0 else min(_OPEN_FILES, hard), hard)
        )
    try:
        records = ArrayRecordDataSource(str(path))
        if len(records) != shard.examples_in_shard:
            raise ValueError(f"expected {shard.examples_in_shard:,} records, got {len(records):,}")
    except (RuntimeError, ValueError) as error:
        raise UsageError(f"{path}: is damaged: {error}. Copy or prepare it again.") from error
    return records
