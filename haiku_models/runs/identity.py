"""What makes two launches the same run: settings, data and code, but not length or devices."""

import hashlib
import json
import re
import types
from collections.abc import Mapping
from typing import Any

from haiku_models import redaction

Identity = dict[str, Any]

SHORT_HASH_GLOB = "[0-9a-f]" * 10
_SOURCE = "source file "
_INSIDE = "inside of "
_DEEPEST = 6
_NOT_IDENTITY = frozenset(
    {
        # Length and place
        *("training_steps", "epochs", "env.steps", "recipe", "checkpoint_dir"),
        # Intervals
        *("interval_type", "logging_interval_type", "checkpoint_interval_type"),
        *("save_checkpoint_interval", "log_tensors_interval", "log_train_data_interval"),
        *("validation_interval", "regression_patience", "periodic_action_growth_ratios"),
        # What is logged, kept and evaluated
        *("log_async", "log_all_hosts", "log_all_train_data", "max_checkpoints_to_keep"),
        *("save_initial_train_checkpoint", "train_checkpoint_all_hosts"),
        *("best_checkpoint_all_hosts", "eval_initial_weights", "one_off_evaluate"),
        *("eval_batch_size", "eval_wait_seconds", "env.subprocesses", "env.workers"),
        *("profile_start", "profile_steps", "log_histograms"),
        # How the settings came about
        *("given_keys", "maybe_given_keys", "defaults_budget"),
        # How data is found and fed
        *("data.tfds_dir", "data.stream", "data.workers", "data.skip_corrupt", "parallelism"),
        *("data.processes", "fused_attention", "env.timeout"),
    }
)


def identify(
    settings: Mapping[str, Any], data: Mapping[str, str], sources: Mapping[str, str]
) -> Identity:
    """Returns a run's identity.

    Unset keys are left out, so that adding an optional key renames no run. So are secrets, so that
    a run resumes with a new password.

    Args:
      settings: the resolved config's plain values, by dotted key.
      data: hashes of the data. A hash under a config key, such as "data.path", replaces its value.
      sources: hashes of the user's own source files, by name.
    """
    identity = redaction.settings(
        {k: v for k, v in settings.items() if is_part(k) and v is not None}
    )
    identity["experiment"] = identity["experiment"].rpartition(":")[2]  # Its file may be moved.
    hashes = {**data, **{_SOURCE + name: digest for name, digest in sources.items()}}
    return identity | {key: content(digest) for key, digest in hashes.items()}


def is_part(key: str) -> bool:
    """Whether another value of a dotted config key makes another run."""
    return key not in _NOT_IDENTITY


def opaque_values(settings: Mapping[str, Any]) -> dict[str, str]:
    """Hashes the values whose repr hides their content, such as a schedule's closure."""
    return {
        inside(key): content(hashlib.sha256(repr(_contents(value, 0)).encode()).hexdigest())
        for key, value in settings.items()
        if " at 0x" in repr(value) and not isinstance(value, str)
    }


def inside(key: str) -> str:
    """The identity's key for what lies behind a config key. A run that lacks it still resumes."""
    return _INSIDE + key


def notebook_code(hashes: Mapping[str, str]) -> dict[str, str]:
    """The part of an identity for classes that have no file. A run that lacks it still resumes."""
    return {inside(f"class {name}"): content(digest) for name, digest in hashes.items()}


def _contents(value: Any, depth: int) -> Any:
    """Collects the numbers and strings in a value. Deeper ones may be caches, and are left out."""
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
    return [_contents(item, depth + 1) for item in held] if depth < _DEEPEST else []


def short_hash(identity: Identity) -> str:
    """The part of a default run folder's name that tells it from the recipe's other runs."""
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:10]


def differences(stored: Identity, given: Identity) -> list[str]:
    """Describes each key in which two identities differ."""
    return [
        f"{key}: {stored.get(key)} there, {given.get(key)} here"
        for key in sorted({*stored, *given})
        if stored.get(key) != given.get(key)
        and ((key in stored and key in given) or not key.startswith(_INSIDE))
    ]


def changed_data(stored: Identity, data: Mapping[str, str]) -> list[str]:
    """Names the keys whose data has changed since the run was trained."""
    return [key for key, digest in data.items() if stored.get(key) != content(digest)]


def edited_sources(stored: Identity, sources: Mapping[str, str]) -> list[str]:
    """Names the user's source files that have changed since the run was trained."""
    return [name for name, hash_ in sources.items() if stored.get(_SOURCE + name) != content(hash_)]


def is_content(value: Any) -> bool:
    """Whether an identity's value is a hash, which stands in for a file's path."""
    return str(value).startswith(content(""))


def content(digest: str) -> str:
    """How an identity holds a hash."""
    return f"content {digest[:16]}"
