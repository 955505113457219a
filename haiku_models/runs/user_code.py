"""Finding the user's Python that a run folder names, which opening the run will execute.

A run folder may be a stranger's. So each file is named before it runs, and one that came with the
folder runs only with consent.
"""

import hashlib
import logging
import sys
from pathlib import Path

from haiku_models.errors import UsageError
from haiku_models.runs import identity
from haiku_models.runs.folder import RunFolder

logger = logging.getLogger(__name__)

_OWN_MODULES = "haiku_models."


def find(run: Path, reference: str, *, trusted: bool = False) -> str:
    """Returns `FILE.py:NAME` or `MODULE:NAME` as it can be loaded now.

    A file that has moved is looked for in the working folder, and then in the `run` folder.
    """
    where, _, name = reference.rpartition(":")
    if where.startswith(_OWN_MODULES) and not where.endswith(".py"):
        return reference
    if where.endswith(".py"):
        files = [_moved(run, Path(where))]
        reference = f"{files[0]}:{name}"
    else:
        files = _imported(where)
    for file in files:
        if _lies_in(run, file) and not trusted and not _was_trained_there(run, file, where):
            raise UsageError(
                f"{run}: opening it would run {file}, a Python file that lies in the run folder. "
                "If you trust that file, copy it to a working folder outside, or open the run with "
                "--trust_run_code (in Python, trust_run_code=True)."
            )
    logger.warning("%s names Python code, which now runs: %s.", run, files[-1] if files else where)
    return reference


def _moved(run: Path, file: Path) -> Path:
    places = [own for own in (file.expanduser(), Path(file.name), run / file.name) if own.is_file()]
    if places:
        return min(places, key=lambda place: _lies_in(run, place))
    raise UsageError(
        f"{run}: needs a file of yours, which was {file}. "
        f"Put {file.name} in the working folder, or in the run folder with --trust_run_code."
    )


def _imported(module: str) -> list[Path]:
    """The files that importing a dotted name may run, found without running any."""
    parts = module.split(".")
    roots = [*sys.path, "."]  # An environment's module is also looked for in the working folder.
    stems = [Path(root, *parts[:end]) for end in range(1, len(parts) + 1) for root in roots]
    forms = [form for stem in stems for form in (Path(f"{stem}.py"), stem / "__init__.py")]
    forms += [Path(f"{stem}.pyc") for stem in stems]
    return [form for form in forms if form.is_file()]


def _lies_in(run: Path, file: Path) -> bool:
    """A fold or a trial came with the folder around it. The file may be a link that leads out."""
    whole = run.resolve()
    for parent in whole.parents:
        if not (RunFolder(parent).is_run() or (parent / "sweep.json").exists()):
            break
        whole = parent
    return any(place.resolve().is_relative_to(whole) for place in (file, file.parent))


def _was_trained_there(run: Path, file: Path, stored_path: str) -> bool:
    """Whether the run is where it was trained, beside the very file that it was trained with."""
    stored = RunFolder(run).read_config()
    place = Path(stored.get("checkpoint_dir") or "").expanduser().parts
    is_unmoved = not place or run.resolve().parts[-len(place) :] == place
    if not is_unmoved or stored_path != str(file.resolve()):
        return False
    digest = hashlib.sha256(file.read_bytes()).hexdigest()
    return not identity.edited_sources(stored["identity"], {file.name: digest})
