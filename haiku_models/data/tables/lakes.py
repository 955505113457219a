"""Folders of Parquet files in which a log says which files are current: Delta Lake and its peers.

The log is replayed as https://github.com/delta-io/delta/blob/master/PROTOCOL.md describes.
"""

import json
import re
import urllib.parse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from haiku_models.errors import UsageError, listing

_DELTA_LOG = "_delta_log"
_SIGNS = {
    _DELTA_LOG: "a Delta Lake",
    "metadata/*.metadata.json*": "an Iceberg",
    ".hoodie": "a Hudi",
    "snapshot/snapshot-*": "a Paimon",
}
_COMMIT = re.compile(r"([0-9]{20})\.json")
_CHECKPOINT = re.compile(r"([0-9]{20})\.checkpoint(?:\.[0-9]{10}\.([0-9]{10}))?\.parquet")
_READ_FEATURES = {
    *("timestampNtz", "typeWidening", "vacuumProtocolCheck", "variantType"),
    *("columnMapping", "deletionVectors"),  # These two are refused only where they are in use.
}
_ADVICE = "Export its current rows as one Parquet file, or give them as a frame in Python."


class DeltaTable(NamedTuple):
    """The current version of a table."""

    columns: list[str]
    files: Mapping[Path, Mapping[str, str | None]]  # each with the values of the partition columns


def delta_table(source: str, folder: Path) -> DeltaTable | None:
    """Returns None for a plain folder. Refuses any other whose files may hold deleted rows."""
    if not (folder / _DELTA_LOG).is_dir():
        _require_plain(source, folder)
        return None
    try:
        return _replayed(source, folder)
    except UsageError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, pa.ArrowException) as error:
        raise UsageError(f"{source}: has a damaged Delta Lake log ({error!r}).") from error


def _require_plain(source: str, folder: Path) -> None:
    """A table's root may be below the folder, or above it if the folder is one partition."""
    root = folder.resolve()
    while "=" in root.name or (root.name == "data" and not _kind_of(root)):
        root = root.parent
    for place in (root, folder, *folder.rglob("*/")):
        if kind := _kind_of(place):
            advice = f"Give {place} itself." if kind == _SIGNS[_DELTA_LOG] else _ADVICE
            raise UsageError(
                f"{source}: its files belong to {kind} table, and may hold rows that have been "
                f"deleted or replaced. {advice}"
            )


def _kind_of(folder: Path) -> str | None:
    return next((kind for sign, kind in _SIGNS.items() if any(folder.glob(sign))), None)


def _replayed(source: str, folder: Path) -> DeltaTable:
    live: dict[str, Mapping[str, Any]] = {}
    latest: dict[str, Any] = {}
    for actions in _versions(source, folder / _DELTA_LOG):
        # A commit may remove a file and add it again, with other rows deleted.
        for action in sorted(actions, key=lambda action: not action.get("remove")):
            if removed := action.get("remove"):
                live.pop(urllib.parse.unquote(removed["path"]), None)
            if added := action.get("add"):
                live[urllib.parse.unquote(added["path"])] = added
            latest |= {key: action[key] for key in ("protocol", "metaData") if action.get(key)}
    unread = set(latest["protocol"].get("readerFeatures") or ()) - _READ_FEATURES
    settings = dict(latest["metaData"].get("configuration") or {})
    if settings.get("delta.columnMapping.mode", "none") != "none":
        unread.add("column mapping")
    if any(added.get("deletionVector") for added in live.values()):
        unread.add("deletion vectors")
    if any(re.search(r"^/|^\w+:/|(^|/)\.\./", path) for path in live):
        unread.add("files outside its folder")
    if unread:
        features = listing(sorted(unread))
        raise UsageError(f"{source}: is a Delta Lake table with {features}. {_ADVICE}")
    fields = json.loads(latest["metaData"]["schemaString"])["fields"]
    files = {folder / path: dict(added["partitionValues"]) for path, added in live.items()}
    if absent := [file.name for file in files if not file.is_file()]:
        raise UsageError(f"{source}: its Delta Lake log lists {listing(absent, 3)}, now gone.")
    return DeltaTable([field["name"] for field in fields], files)


def _versions(source: str, log: Path) -> Iterator[list[dict[str, Any]]]:
    """Yields the actions of the last whole checkpoint, and then those of each later commit."""
    names = sorted(file.name for file in log.iterdir())
    commits = {int(match[1]): match[0] for match in map(_COMMIT.fullmatch, names) if match}
    checkpoints: dict[tuple[int, int], list[str]] = {}
    for match in filter(None, map(_CHECKPOINT.fullmatch, names)):
        checkpoints.setdefault((int(match[1]), int(match[2] or 1)), []).append(match[0])
    whole = {key[0]: parts for key, parts in checkpoints.items() if len(parts) == key[1]}
    start = max(whole, default=-1)
    for part in whole.get(start, []):
        yield pq.read_table(log / part).to_pylist()
    for version in range(start + 1, max(commits, default=0) + 1):
        if version not in commits:
            raise UsageError(f"{source}: its Delta Lake log lacks version {version}. {_ADVICE}")
        lines = (log / commits[version]).read_text("utf-8").split("\n")
        yield [json.loads(line) for line in lines if line.strip()]
