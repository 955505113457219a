"""What a stored run may import or call. No other module decides that.

A run folder may be a stranger's, and its JSON may name any function with any arguments. Without
`--trust_run_code`, the Python that a run names is loaded only if the user has vouched for it:

- this user has trained a run that names the same code with the same arguments; or
- a file of the user's defines it, lies outside the run folder, and is as the run was trained on.
"""

import contextlib
import hashlib
import json
import logging
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from haiku_models import stores
from haiku_models.config import env_names, resolve, sources
from haiku_models.errors import UsageError
from haiku_models.runs import files, identity
from haiku_models.runs.folder import SWEEP_FILE, RunFolder

logger = logging.getLogger(__name__)

_CONSENT = "open the run with --trust_run_code (in Python, trust_run_code=True)"


class RunCode:
    """The code that a run folder names.

    Args:
      folder: the run folder.
      is_trusted: whether the user has consented to all of it.
    """

    def __init__(self, folder: RunFolder, *, is_trusted: bool = False) -> None:
        self._folder = folder
        self._is_trusted = is_trusted
        self._config = folder.read_config()
        self._announced: set[str] = set()
        self._approved: set[str] = set()  # A pickled model keeps these, but not its run folder.

    def experiment(self) -> str:
        """Returns the run's experiment class, as `find` would. A bundled class needs no trust."""
        reference = str(self._config["experiment"])
        return reference if _is_bundled(reference) else self.find(reference)

    def find(self, reference: str) -> str:
        """Returns a stored `FILE.py:NAME` or `MODULE:NAME` as it can be loaded now, or refuses it.

        A file that has moved is looked for in the working folder, and then in the run folder.
        """
        run = self._folder.path
        where, _, name = reference.rpartition(":")
        is_file = where.endswith(".py")
        found = [self._moved_file(Path(where))] if is_file else _imported_files(where)
        if not (self._is_trusted or reference in self._approved):
            for file in found:
                if _lies_in(run, file) and not self._was_trained_here(file, where):
                    raise UsageError(
                        f"{run}: opening it would run {file}, a Python file that lies in the run "
                        "folder. If you trust that file, copy it to a working folder outside, or "
                        f"{_CONSENT}."
                    )
            if not (_receipt(self._folder).exists() or self._are_users_files(found, name)):
                raise UsageError(
                    f"{run}: opening it would run {reference}, with arguments from the run's "
                    "config.json. That code is not a file of yours as the run was trained with it, "
                    f"and the run was not trained here. If you trust the run, {_CONSENT}."
                )
        self._approved.add(reference)
        code = str(found[-1]) if found else where
        if code not in self._announced:
            self._announced.add(code)
            logger.warning("%s names Python code, which now runs: %s.", run, code)
        return f"{found[0]}:{name}" if is_file else reference

    def check_checkpoints(self) -> None:
        """Refuses checkpoints that name classes, which restoring them would construct."""
        if self._is_trusted or _receipt(self._folder).exists():
            return
        for file in self._folder.path.glob("**/checkpoints/latest/*/values.json"):
            if "class" in _keys_in(files.read_json(file)):
                raise UsageError(
                    f"{file}: names Python classes, which resuming would construct. If you trust "
                    f"the run, {_CONSENT}."
                )

    def _moved_file(self, file: Path) -> Path:
        run = self._folder.path
        # Training stores a resolved path. Any other could lead to a file that came with the run.
        original = [file] if file == file.resolve() else []
        places = [
            place for place in (*original, Path(file.name), run / file.name) if place.is_file()
        ]
        if places:
            return min(places, key=lambda place: _lies_in(run, place))
        raise UsageError(
            f"{run}: needs a file of yours, which was {file}. "
            f"Put {file.name} in the working folder, or in the run folder with --trust_run_code."
        )

    def _was_trained_here(self, file: Path, stored_path: str) -> bool:
        """Whether this user has trained the run with this very file, which is unchanged."""
        is_same_file = stored_path == str(file.resolve()) and self._has_hash(_hash(file))
        return is_same_file and _receipt(self._folder).exists()

    def _are_users_files(self, found: list[Path], name: str) -> bool:
        if not found or not all(sources.is_users(file.resolve()) for file in found):
            return False
        file = found[-1].resolve()
        if sources.is_imported(file, name):  # The name may stand for any installed function.
            return False
        return self._has_hash(_hash(file)) or self._has_hash(sources.hash_of(file, name))

    def _has_hash(self, digest: str) -> bool:
        recorded = list(self._config["identity"].values())
        with contextlib.suppress(UsageError):
            recorded += files.read_json(self._folder.environment).get("code_hashes", [])
        return identity.content(digest) in recorded


def code_named(key: str, name: object) -> str | None:
    """The file or module that an experiment's, a model's or an environment's name has, if any."""
    if "env" in key:
        return env_names.code_in(str(name))
    return str(name) if ":" in str(name) or str(name).endswith(".py") else None


def record_training(folder: RunFolder) -> None:
    """Notes, outside the run folder, that this user has launched the code that the run names."""
    if _references(folder):
        receipt = _receipt(folder)
        with contextlib.suppress(OSError):  # The run then opens by its hashes, or with consent.
            receipt.parent.mkdir(parents=True, exist_ok=True)
            receipt.touch()


def code_hashes(folder: RunFolder) -> list[str]:
    """Hashes the user's files that a run names, by which another machine recognises them."""
    found: list[Path] = []
    for where in (reference.rpartition(":")[0] for reference in _references(folder)):
        found += [Path(where)] if where.endswith(".py") else _imported_files(where)
    return sorted({identity.content(_hash(file)) for file in found if file.is_file()})


def _named_code(folder: RunFolder) -> dict[str, Any]:
    """Every stored value that can lead to an import or a call."""
    keys = resolve.short_keys(folder.read_config() | {"identity": None})
    named = {k: v for k, v in keys.items() if k.startswith("env.kwargs")}
    named |= {key: keys.get(key) for key in ("experiment", "model.name", "env.name")}
    fitted = folder.read_preprocessing()
    if isinstance(fitted, Mapping):
        fitted = resolve.short_keys(fitted)
        named |= {f"fitted {key}": fitted.get(key) for key in ("model.name", "environment")}
    return named


def _references(folder: RunFolder) -> list[str]:
    named = _named_code(folder)
    names = [code_named(key, name) for key, name in named.items() if "kwargs" not in key]
    return [name for name in names if name and not _is_bundled(name)]


def _receipt(folder: RunFolder) -> Path:
    """The empty file that exists if this user has trained a run that names the same code."""
    digest = hashlib.sha256(json.dumps(_named_code(folder), sort_keys=True).encode())
    return stores.cache_folder() / "trained-here" / digest.hexdigest()


def _is_bundled(reference: str) -> bool:
    module = reference.rpartition(":")[0]
    name = module.removeprefix(f"{sources.EXPERIMENTS}.")
    return name != module and name.isidentifier() and name != "py"


def _hash(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def _imported_files(module: str) -> list[Path]:
    """The files that importing a dotted name may run, found without running any."""
    parts = module.split(".")
    roots = [*sys.path, "."]  # An environment's module is also looked for in the working folder.
    stems = [Path(root, *parts[:end]) for end in range(1, len(parts) + 1) for root in roots]
    forms = [Path(f"{stem}.pyc") for stem in stems]
    forms += [form for stem in stems for form in (Path(f"{stem}.py"), stem / "__init__.py")]
    return [form for form in forms if form.is_file()]


def _lies_in(run: Path, file: Path) -> bool:
    """A fold or a trial came with the folder around it. The file may be a link that leads out."""
    whole = run.resolve()
    for parent in whole.parents:
        if not (RunFolder(parent).is_run() or (parent / SWEEP_FILE).exists()):
            break
        whole = parent
    return any(place.resolve().is_relative_to(whole) for place in (file, file.parent))


def _keys_in(value: Any) -> set[str]:
    """The keys at any depth of some JSON, and of the JSON that its strings hold."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with contextlib.suppress(ValueError):
            return _keys_in(json.loads(value))
    if isinstance(value, dict):
        return set(value).union(*map(_keys_in, value.values()))
    return set().union(*map(_keys_in, value)) if isinstance(value, list) else set()
