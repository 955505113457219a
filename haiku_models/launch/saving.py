"""Saving a run as it trains: the log, the checkpoint and the best weights, in that order."""

import contextvars
from collections.abc import Mapping
from concurrent import futures
from typing import Any

from haiku_models.hardware import hosts
from haiku_models.launch.job import Job
from haiku_models.runs import store
from haiku_models.runs.checkpointer import DiskCheckpointer
from haiku_models.runs.metrics import MetricsLog
from haiku_models.training import selection
from haiku_models.training.selection import Checkpoints


class RunCheckpointer(DiskCheckpointer):
    """The checkpointer of a job's folder.

    Where it can, `save` only starts a copy of the state on the devices. A second thread then
    fetches, checks and writes that copy, while training goes on.
    """

    def __init__(self, job: Job, log: MetricsLog) -> None:
        super().__init__(
            job.folder.checkpoints,
            job.config.max_checkpoints_to_keep,
            in_memory_too=job.driver.saves_in_memory_too,
            upload=job.folder.upload,
        )
        self._job = job
        self._log = log
        self._fetching: futures.Future[None] | None = None
        self._holds_unlogged_step = False  # Such a step may be saved again once it is validated.

    def save(self, ckpt_series: str) -> None:
        self._await_fetch()
        state = dict(self.get_experiment_state(ckpt_series).items())
        experiment = self._job.experiment
        # Several hosts exchange their shares of a snapshot, which only one thread may do.
        frozen = experiment.frozen() if experiment and hosts.count() == 1 else None
        if frozen is None:
            self.write(ckpt_series, state)
            return
        store.orbax_library()  # Threads that import at once may see each other's modules half made.
        thread = futures.ThreadPoolExecutor(1, "checkpoint-fetcher")
        state["experiment_module"] = frozen
        in_context = contextvars.copy_context().run  # so that the run's findings are gathered
        self._fetching = thread.submit(in_context, self.write, ckpt_series, state)
        thread.shutdown(wait=False)

    def write(self, ckpt_series: str, jaxline_state: Mapping[str, Any]) -> None:
        experiment = jaxline_state["experiment_module"]
        self._job.driver.before_save(experiment, jaxline_state["global_step"])
        self._log.sync()
        self._job.folder.lock.check()
        if self._holds_unlogged_step:
            self.series(ckpt_series).outdate()
        super().write(ckpt_series, jaxline_state)
        trainer = experiment.trainer if self._job.experiment else None
        self._holds_unlogged_step = bool(trainer and trainer.has_unlogged_step)
        best_checkpoints = trainer.selection.best if trainer else []
        # A finished run's best may be from its very last step, which its selection does not hold.
        if best_checkpoints and hosts.is_chief() and not self._job.folder.result.exists():
            self.save_best(best_checkpoints)

    def save_best(self, best_checkpoints: Checkpoints) -> None:
        """Starts to write each seed's best weights."""
        # Patience is left out: it would make the content depend on when the save happened.
        stored = selection.to_nested([best._replace(stale=0) for best in best_checkpoints])
        self.series("best").save(max(best.step for best in best_checkpoints), stored)

    def restore(self, ckpt_series: str) -> None:
        super().restore(ckpt_series)
        experiment = self._job.experiment
        self._holds_unlogged_step = bool(experiment and experiment.trainer.has_unlogged_step)

    def check(self) -> None:
        if self._fetching is None or self._fetching.done():
            self._await_fetch()
            super().check()

    def wait_for_checkpointing_to_finish(self) -> None:
        try:
            self._await_fetch()
        finally:
            super().wait_for_checkpointing_to_finish()

    def _await_fetch(self) -> None:
        """Raises the second thread's error, once."""
        fetching = self._fetching
        self._fetching = None
        if fetching is not None:
            fetching.result()
