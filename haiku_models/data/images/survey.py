"""One pass over a set before training: its labels, its hash, and every image that is corrupt."""

import collections
import functools
import hashlib
import json
from typing import NamedTuple

import numpy as np
import PIL

from haiku_models.data import cache, parallel
from haiku_models.data.examples import UnreadableError
from haiku_models.data.images.depth import Levels, Span
from haiku_models.data.images.sources import NO_LABEL, ImageFacts, Source

_CACHE_VERSION = 4


class Survey(NamedTuple):
    """What a set holds.

    Attributes:
      labels: [N], with `NO_LABEL` for an image that has none or is unreadable.
      hashes: [N], 64 bits that only copies of an image share.
      unreadable: why, by index.
      digest: a hash of the images as they are stored and their classes, in order.
      shape: the height and width of all images, if they are equal.
      short_side: the median of their shorter sides.
      channels: the most channels of any image.
      is_deep: whether any image has more than 8 bits.
      spans: black and white in files of more than 8 bits, by their kind of sample.
    """

    labels: np.ndarray
    hashes: np.ndarray
    unreadable: dict[int, str]
    digest: str
    shape: tuple[int, int] | None
    short_side: int
    channels: int
    is_deep: bool
    spans: dict[str, Span]


def of(source: Source, workers: int) -> Survey:
    """Decodes every image, unless these very files have been surveyed before."""
    stamp = source.stamp()
    key = f"{_CACHE_VERSION} {PIL.__version__} {source.NOUN} {source.classes!r} {stamp!r}"
    found = _cached(source, workers, key) if stamp else _scan(source, 1)
    facts = json.loads(str(found["facts"]))
    facts["unreadable"] = dict(facts["unreadable"])
    facts["shape"] = facts["shape"] and tuple(facts["shape"])
    return Survey(found["labels"], found["hashes"], **facts)


def _cached(source: Source, workers: int, key: str) -> cache.Arrays:
    """The processes of one run, which start together, wait for the first to finish."""
    with cache.locked("images", key):
        found = cache.get("images", key)
        unreadable = json.loads(str(found["facts"]))["unreadable"] if found else []
        # A read error may have been temporary, as on a network disk.
        is_stale = any(isinstance(_examine(source, i), ImageFacts) for i, _ in unreadable)
        if found is None or is_stale:
            found = _scan(source, workers)
            cache.put("images", key, found)
    return found


def _examine(source: Source, index: int) -> ImageFacts | str:
    """Returns an image's facts, or why it is unreadable."""
    try:
        facts = source.examine(index)
    except UnreadableError as error:
        return str(error)
    if facts.label >= len(source.classes):
        return f"has the label {facts.label}, of {len(source.classes)} classes"
    return facts


def _scan(source: Source, workers: int) -> cache.Arrays:
    count = len(source)
    labels = np.full(count, NO_LABEL, np.int32)
    unreadable = []
    digest = hashlib.sha256()
    hashes = np.zeros(count, np.uint64)
    shapes: set[tuple[int, int]] = set()
    sides: collections.Counter[int] = collections.Counter()
    channels = 0
    is_deep = False
    levels: dict[str, Levels] = {}
    results = parallel.in_threads(
        functools.partial(_examine, source), range(count), workers, chunk=source.AT_ONCE
    )
    for index, result in enumerate(parallel.tracked(results, count, f"Checking {source.NOUN}s")):
        if isinstance(result, str):
            unreadable.append((index, result))
            continue
        labels[index] = result.label
        if result.levels is not None:
            kind = result.levels.kind
            levels[kind] = result.levels.joined(levels.get(kind, result.levels))
        digest.update(result.digest)
        hashes[index] = int.from_bytes((result.pixel_digest or result.digest)[:8])
        sides[min(result.shape)] += 1
        if len(shapes) < 2:
            shapes.add(result.shape)
        channels = max(channels, result.channels)
        is_deep = is_deep or result.is_deep
    digest.update(labels.tobytes() + repr((source.classes, len(shapes) == 1 and shapes)).encode())
    facts = {
        "unreadable": unreadable,
        "digest": digest.hexdigest(),
        "shape": shapes.pop() if len(shapes) == 1 else None,
        "short_side": int(np.median(list(sides.elements()) or [0])),
        "channels": channels,
        "is_deep": is_deep,
        "spans": {kind: whole.span for kind, whole in levels.items()},
    }
    return {"labels": labels, "hashes": hashes, "facts": np.array(json.dumps(facts))}
