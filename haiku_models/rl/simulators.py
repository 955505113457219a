"""Loading the simulator that a registered environment needs. For workers, it has no JAX."""

import functools
import logging
import re
import warnings

from haiku_models.errors import import_extra

logger = logging.getLogger(__name__)

ATARI = re.compile(r"ALE/.*|\w+NoFrameskip-v\d")


def load_for(name: str) -> None:
    """Imports the one for a Gymnasium id, or names the extra that brings it."""
    if ATARI.fullmatch(name):
        ale = import_extra("ale_py", "atari")  # That registers its games.
        ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    spec = import_extra("gymnasium", "rl").registry.get(name)
    where = str(spec and spec.entry_point)
    if where.startswith("gymnasium.envs.box2d"):
        with warnings.catch_warnings():  # Where warnings are errors, its import crashes on one.
            warnings.simplefilter("ignore", DeprecationWarning)
            import_extra("Box2D", "box2d")
    if where.startswith("gymnasium.envs.mujoco"):
        mujoco = import_extra("mujoco", "mujoco")
        if mujoco.get_mju_user_warning() is None:  # It would write a log into the current folder.
            mujoco.set_mju_user_warning(_warn_once)


@functools.cache
def _warn_once(message: str) -> None:
    if "is deprecated" not in message:  # Gymnasium's own models are not the user's to mend.
        logger.warning("MuJoCo: %s", message)
