"""Choosing how many processes step a run's environments, where `env.workers` does not say.

The choice goes by the clock, which is safe because no result depends on it.
"""

import contextlib
import logging
import multiprocessing
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from haiku_models.data import parallel
from haiku_models.errors import HaikuModelsError
from haiku_models.rl.hosted import HostedEnvironments
from haiku_models.rl.stepper import Record
from haiku_models.rl.workers import Layout

logger = logging.getLogger(__name__)

MOST_PROCESSES = 16
LEAST_SECONDS_OF_A_SHARE = 200e-6  # A message there and back takes half of that.
LEAST_SECONDS_OF_A_RUN = 10.0  # A process takes one or two to start.


def if_worthwhile(
    make: Callable[[int, Layout], HostedEnvironments],
    glimpse: Callable[[HostedEnvironments], Any],
    count: int,
    steps: int,
    is_users: bool,
) -> HostedEnvironments:
    """Returns `count` environments, in as many processes as pay for a run of so many `steps`.

    Another process does not know what the user's script has registered or changed. So others are
    used only if their environments are described as this one's, and repeat a `glimpse` of it.
    A script may change an environment that `is_users` at any time, so only the command spreads one.
    """
    most = min(count, parallel.cores(), MOST_PROCESSES)
    if most == 1 or multiprocessing.current_process().daemon:  # which may have no children
        return make(count, Layout())
    with contextlib.closing(make(1, Layout())) as trial:
        glimpse(trial)
        (record,) = trial.records()
        (description,) = trial.descriptions()
        seconds = min(_seconds_of_a_step(trial, record) for _ in range(2))
    processes = min(most, int(count * seconds / LEAST_SECONDS_OF_A_SHARE))
    if processes < 2 or steps * seconds < LEAST_SECONDS_OF_A_RUN:
        return make(count, Layout())
    if is_users and not _is_the_command():
        logger.info("env.workers=%d would step the environments side by side.", processes)
        return make(count, Layout())
    with contextlib.suppress(HaikuModelsError), contextlib.ExitStack() as unless_alike:
        spread = make(count, Layout(processes))
        unless_alike.callback(spread.close)
        if set(spread.descriptions()) == {description} and not spread.replay([record] * count):
            unless_alike.pop_all()
            return spread
    logger.info("The environments stay in this process, as in another they were not the same.")
    return make(count, Layout())


def _is_the_command() -> bool:
    program = Path(sys.argv[0])
    return program.name == "haiku-models" or program.parent.name == "haiku_models"


def _seconds_of_a_step(environment: HostedEnvironments, record: Record) -> float:
    began = time.perf_counter()
    environment.replay([record])
    return (time.perf_counter() - began) / len(record.checksums)
