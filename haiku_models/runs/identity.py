"""What makes two launches the same run: settings, data and code, but not length or devices."""

import hashlib
import json
import re
import types
from collections.abc import Mapping
from typing import Any

Identity = dict[str, Any]

_SOURCE = "source file "
_INSIDE = "inside of "
_DEEPEST = 6
# Preparing a job may change these.
_SETTLED_LATER = ("experiment", "model.name", "best_model_eval_metric", "optimizer.clip_norm")
_NOT_IDENTITY = frozenset(
    {
        # Length and place
        *("training_steps", "epochs", "env.steps", "recipe", "checkpoint_dir"),
        # Intervals
        *("interval_type", "logging_interval_type", "checkpoint_interval_type"),
        *("save_checkpoint_interval", "log_tensors_interval", "log_train_data_interval"),
        *("validation_interval", "periodic_action_growth_ratios"),
        # What is logged, kept and evaluated
        *("log_async", "log_all_hosts", "log_all_train_data", "max_checkpoints_to_keep"),
        *("save_initial_train_checkpoint", "train_checkpoint_all_hosts"),
        *("best_checkpoint_all_hosts", "eval_initial_weights", "one_off_evaluate"),
        *("eval_batch_size", "eval_wait_seconds", "env.subprocesses", "env.workers"),
        *("profile_start", "profile_steps", "log_histograms", "defaults_version"),
        "defaults_budget",
        # How data is found and fed
        *("data.tfds_dir", "data.stream", "data.workers", "data.skip_corrupt", "parallelism"),
        *("data.processes", "fused_attention"),
    }
)


def identify(
    settings: Mapping[str, Any], data: Mapping[str, str], sources: Mapping[str, str]
) -> Identity:
    """Returns a run's identity.

    Unset keys are left out, so that a release can add an optional key without renaming old runs.

    Args:
      settings: the resolved config's plain values, by dotted key.
      data: hashes of the data. One under a config key, such as "data.path", takes its place.
      sources: hashes of the user's own source files, by name.
    """
    identity = {k: v for k, v in settings.items() if k not in _NOT_IDENTITY and v is not None}
    identity["experiment"] = identity["experiment"].rpartition(":")[2]  # Its file may be moved.
    hashes = {**data, **{_SOURCE + name: digest for name, digest in sources.items()}}
    return identity | {key: _content(digest) for key, digest in hashes.items()}


def insides(settings: Mapping[str, Any]) -> dict[str, str]:
    """Hashes the values that do not show what they hold, such as a schedule with its rate."""
    return {
        _INSIDE + key: _content(hashlib.sha256(repr(_opened(value, 0)).encode()).hexdigest())
        for key, value in settings.items()
        if " at 0x" in repr(value) and not isinstance(value, str)
    }


def notebook_code(hashes: Mapping[str, str]) -> dict[str, str]:
    """The part of an identity for classes that have no file. A run that lacks it still resumes."""
    return {f"{_INSIDE}class {name}": _content(digest) for name, digest in hashes.items()}


def without_notebook_code(identity: Identity) -> Identity:
    """The identity that format 1 first gave such a run."""
    return {key: value for key, value in identity.items() if not key.startswith(f"{_INSIDE}class ")}


def _opened(value: Any, depth: int) -> Any:
    """Only plain numbers and words count, and only near the top: the rest may be a cache."""
    held: Any = ()
    if isinstance(value, types.FunctionType):
        cells = [
            cell.cell_contents for cell in value.__closure__ or () if "empty" not in repr(cell)
        ]
        held = [*cells, *(value.__defaults__ or ())]
    elif isinstance(value, list | tuple):
        held = value
    elif isinstance(value, dict):
        held = list(value.items())
    elif type(value).__repr__ is object.__repr__ and depth < 2:
        held = list(getattr(value, "__dict__", {}).items())
    elif isinstance(value, int | float | str) or depth == 0:
        return re.sub(r" at 0x[0-9a-f]+", "", repr(value))
    return [_opened(item, depth + 1) for item in held] if depth < _DEEPEST else []


def short_hash(identity: Identity) -> str:
    """The part of a default run folder's name that tells it from the recipe's other runs."""
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:10]


def differences(stored: Identity, given: Identity) -> list[str]:
    """Describes each key in which two identities differ."""
    return [
        f"{key}: {stored.get(key)} there, {given.get(key)} here"
        for key in sorted({*stored, *given})
        if stored.get(key) != given.get(key) and (key in stored or not key.startswith(_INSIDE))
    ]


def has_settings(stored: Identity, settings: Mapping[str, Any]) -> bool:
    """Whether a run has these settings, whatever its data and its code are."""
    return all(
        stored.get(key) == value or str(stored.get(key)).startswith(_content(""))
        for key, value in settings.items()
        if key not in (*_NOT_IDENTITY, *_SETTLED_LATER)
    )


def changed_data(stored: Identity, data: Mapping[str, str]) -> list[str]:
    """Names the keys whose data is not as the run had it."""
    return [key for key, digest in data.items() if stored.get(key) != _content(digest)]


def edited_sources(stored: Identity, sources: Mapping[str, str]) -> list[str]:
    """Names the user's source files that are not as the run had them."""
    return [
        name for name, hash_ in sources.items() if stored.get(_SOURCE + name) != _content(hash_)
    ]


def _content(digest: str) -> str:
    return f"content {digest[:16]}"
