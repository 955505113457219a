"""jaxline's in-memory checkpoints, which published scripts fill before a run and read after it."""

import contextlib
import threading
from collections.abc import Mapping
from typing import Any

import jax
from jaxline import utils
from ml_collections import ConfigDict

_MIRRORED = -1  # the id of a snapshot that no script has put there


def given(series: str) -> dict[str, Any] | None:
    """The state that a script wants to start from, with a snapshot as its "experiment_module"."""
    history = getattr(utils.GLOBAL_CHECKPOINT_DICT.get(series), "history", ())
    if not history or history[-1].id == _MIRRORED:
        return None
    state = dict(history[-1].pickle_nest.items())
    module = state["experiment_module"]  # Older releases of jaxline kept the experiment itself.
    snapshot = module.snapshot_state() if hasattr(module, "snapshot_state") else module
    plain = snapshot.to_dict() if isinstance(snapshot, ConfigDict) else snapshot
    return state | {"experiment_module": plain}


def mirror(series: str, state: Mapping[str, Any]) -> None:
    """Puts the newest checkpoint where a script may look for it."""
    with contextlib.suppress(TypeError, ValueError, KeyError):  # jaxline could not hold it either.
        snapshot = utils.SnapshotNT(_MIRRORED, ConfigDict(jax.device_get(dict(state))))
        utils.GLOBAL_CHECKPOINT_DICT[series] = utils.CheckpointNT(threading.local(), [snapshot])
