"""Refusing an `--output` that would write over a run or over what a command reads."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from haiku_models import stores
from haiku_models.errors import UsageError
from haiku_models.runs.folder import SWEEP_FILE, TRIAL_FILE, WINNER_FILE, RunFolder

_HEADER_BYTES = 2**12


def check(output: str | Path, run: str | None = None, inputs: Iterable[str] = ()) -> None:
    """Refuses a path that belongs to any run, or holds the `inputs` or the sources of `run`."""
    stores.require_local("--output", output)
    path = Path(output).expanduser().resolve()
    for folder in map(RunFolder, path.parents):
        if folder.reserves(path) and folder.is_run():
            raise UsageError(
                f"--output: {output} belongs to the run in {folder.path}, which would be damaged. "
                "Name another file."
            )
    in_sweep = any((folder / SWEEP_FILE).exists() for folder in path.parents[:2])
    if in_sweep and path.name in (SWEEP_FILE, TRIAL_FILE, WINNER_FILE):
        raise UsageError(f"--output: {output} belongs to a sweep. Name another file.")
    if not path.is_file():
        return
    if any(_holds(source, path) for source in inputs):
        raise UsageError(
            f"--output: {output} is the input, which would be lost. Name another file."
        )
    if run is not None and any(_holds(source, path) for source in RunFolder(run).sources()):
        raise UsageError(
            f"--output: {run} was made from {output}, which would be lost. Name another file."
        )


def _holds(source: str, file: Path) -> bool:
    """Whether `file` is the source, or is in its folder and is not an earlier output."""
    place = Path(source).expanduser()
    with contextlib.suppress(OSError):
        if place.is_dir():
            return file.is_relative_to(place.resolve()) and not _is_predictions(file)
        return place.samefile(file)
    return False


def _is_predictions(file: Path) -> bool:
    with file.open("rb") as opened:
        names = opened.readline(_HEADER_BYTES).strip().split(b",")
    return names[0] == b"id" and b"note" in names
