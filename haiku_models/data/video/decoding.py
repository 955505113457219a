"""A video file to the pictures that a player would show at given times, through PyAV."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from haiku_models.data.examples import UnreadableError
from haiku_models.errors import import_extra

MAX_FRAMES = 100_000
MAX_PIXELS = 2**25
FORMATS = ("MP4", "MOV", "AVI", "Matroska", "WebM", "MPEG", "FLV", "WMV", "Ogg", "GIF")
# Not all that FFmpeg knows: a playlist or a script would have it open other files and addresses.
_DEMUXERS = "mov,avi,matroska,mpeg,mpegts,mpegvideo,flv,asf,ogg,gif"
_INDEXED = ("mov", "matroska")
_LEAST_SEEK_SECONDS = 1.0
_USUAL_RATE = 25
_LEAST_SHARE = 0.9  # of the length that its header declares, which is often a frame or two out
_SLACK = 1e-6


class Timing(NamedTuple):
    """How many frames a clip has, and how many seconds they last."""

    frames: int
    seconds: float


def timing(path: Path) -> Timing:
    """Reads the packets' times, without decoding them."""
    with _opened(path) as (container, stream):
        packets = (packet for packet in container.demux(stream) if packet.size)
        stamps = [
            packet.dts if packet.pts is None else packet.pts
            for packet in itertools.islice(packets, MAX_FRAMES + 1)
            if not packet.is_discard
        ]
        if not stamps:
            raise UnreadableError("has no frames")
        if len(stamps) > MAX_FRAMES:
            raise UnreadableError(f"has over {MAX_FRAMES:,} frames: cut it into shorter clips")
        known = np.unique([s for s in stamps if s is not None]) * float(stream.time_base)
        if len(known) < max(len(stamps) // 2, 2):
            return Timing(len(stamps), len(stamps) / _rate(stream))
        found = Timing(len(stamps), float(np.ptp(known) + np.median(np.diff(known))))
        promised = stream.frames / _rate(stream)
        lacks_frames = found.frames + 2 < _LEAST_SHARE * stream.frames
        if lacks_frames and found.seconds < _LEAST_SHARE * promised:
            raise UnreadableError(f"is cut short, at frame {found.frames:,} of {stream.frames:,}")
        return found


def require_whole(path: Path) -> None:
    """Matroska, WebM and FLV declare no count of frames, only how long the longest stream lasts."""
    with _opened(path) as (container, stream):
        if not container.duration or not container.format.name.startswith(("matroska", "flv")):
            return
        timed = (packet for packet in container.demux() if packet.pts is not None)
        end = max((float((p.pts + (p.duration or 0)) * p.time_base) for p in timed), default=0)
        if end + 2 / _rate(stream) < _LEAST_SHARE * (promised := container.duration / 1e6):
            raise UnreadableError(f"is cut short, at {end:.1f} of {promised:.1f} seconds")


def pictures(
    path: Path, times: Sequence[float], convert: Callable[[np.ndarray], np.ndarray]
) -> list[np.ndarray]:
    """Converts the upright RGB picture that shows at each of the rising `times`, in seconds.

    The first frame is at 0, and the last frame lasts for ever. A time of infinity decodes them all.
    """
    found: list[np.ndarray] = []
    with _opened(path) as (container, stream):
        frames = _from_before(container, stream, times[0])
        for (_, frame), (ends, _) in itertools.pairwise(itertools.chain(frames, [(None, None)])):
            due = len(times) if ends is None else int(np.searchsorted(times, ends - _SLACK))
            if due > len(found):
                found += [convert(_as_shown(frame, stream))] * (due - len(found))
            if len(found) == len(times):
                return found
    raise UnreadableError("has no frame that can be decoded")


def _from_before(container: Any, stream: Any, time: float) -> Iterator[tuple[float, Any]]:
    """Yields frames with their times, from the last key frame before `time` if it can seek."""
    frames = container.decode(stream)
    first = next(frames, None)
    if first is None:
        return
    has_index = container.format.name.startswith(_INDEXED) and first.pts is not None
    landed = first
    # Frames that show just before a key frame may be stored after it, and are then skipped.
    # So if a seek lands too late, the next goes twice as far back.
    margin = _LEAST_SEEK_SECONDS
    while has_index and _LEAST_SEEK_SECONDS < time < math.inf:
        wanted = max(time - margin, 0)
        container.seek(first.pts + int(wanted / stream.time_base), stream=stream)
        frames = container.decode(stream)
        landed = next(frames, None)
        if not wanted or (landed is not None and landed.time - first.time <= time):
            break
        margin *= 2
    if landed is not None:
        yield from _timed(itertools.chain([landed], frames), _rate(stream), first.time)


def _timed(frames: Iterator[Any], rate: float, first: float | None) -> Iterator[tuple[float, Any]]:
    """Makes the times rise: frames come in display order, but an AVI file's times may not."""
    last = -1 / rate
    for frame in frames:
        first = frame.time if first is None else first
        stamped = None if frame.time is None else frame.time - first
        last = last + 1 / rate if stamped is None or stamped <= last else stamped
        yield last, frame


def _as_shown(frame: Any, stream: Any) -> np.ndarray:
    pixels = frame.to_ndarray(format="rgb24")
    stretch = stream.sample_aspect_ratio
    if stretch and stretch != 1 and 1 / 4 <= stretch <= 4:
        size = max(round(frame.width * stretch), 1), frame.height
        pixels = np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR))
    return np.rot90(pixels, round(frame.rotation / 90))


def _rate(stream: Any) -> float:
    return float(stream.average_rate or stream.guessed_rate or _USUAL_RATE)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    av = import_extra("av", "video")
    options = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "file"}
    try:
        if not path.stat().st_size:
            raise UnreadableError("is empty")
        try:
            container = av.open(f"file:{path}", options=options)
        except (av.InvalidDataError, av.ArgumentError, av.EOFError) as error:
            raise UnreadableError(f"is cut short, or none of {', '.join(FORMATS)}") from error
        with container:
            cover = av.stream.Disposition.attached_pic
            streams = [s for s in container.streams.video if not s.disposition & cover]
            if not streams:
                raise UnreadableError("has no video stream")
            codec = streams[0].cctx
            if codec is None:
                raise UnreadableError("has a codec that PyAV lacks: convert it to H.264")
            if codec.width * codec.height > MAX_PIXELS:
                raise UnreadableError(f"has over {MAX_PIXELS:,} pixels a frame: make it smaller")
            codec.thread_count = 1  # Clips are decoded side by side.
            yield container, streams[0]
    except OSError as error:
        raise UnreadableError(f"cannot be read ({error.strerror})") from error
    except av.FFmpegError as error:
        raise UnreadableError(f"is damaged ({error.strerror})") from error
