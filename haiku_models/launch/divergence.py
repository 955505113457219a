"""Finding where a run's numbers stopped being finite, by replaying it from its last checkpoint.

The training program only notes the step, which costs nothing. A step depends on the state, the
seed and its number alone, so it can be taken again with every module's arrays recorded.
"""

import logging
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from haiku_models.battery import arrays, locating, variants
from haiku_models.errors import DivergedError, RunError
from haiku_models.hardware import hosts
from haiku_models.launch import stepping
from haiku_models.launch.job import Job
from haiku_models.launch.stopping import StopRequest
from haiku_models.training.batches import Interaction
from haiku_models.training.experiment import Experiment
from haiku_models.training.pacing import Pacing
from haiku_models.training.program import NO_STEP
from haiku_models.training.streaming import Prefetcher

logger = logging.getLogger(__name__)

_ADVICE = (
    "Lower optimizer.learning_rate, or set optimizer.clip_norm. If that does not help, look for a "
    "log, a root or a division."
)
_RESULTS = ("metric", "update", "state", "training state")


def explained(
    error: DivergedError, job: Job, checkpointer: Any, stop: StopRequest
) -> DivergedError:
    """Returns the error with its first bad step, module or input, and the last good checkpoint."""
    experiment = job.experiment
    step = error.step
    details: list[str] = []
    if experiment is None:
        return error
    kept = checkpointer.restore_path("latest")
    try:
        if hosts.count() > 1:
            raise RunError("that takes a replay, which a launch on one host would make.")
        if not isinstance(experiment.batches.from_host, Interaction | Prefetcher | None):
            raise RunError(f"batches from a live source cannot be made again. {_ADVICE}")
        with experiment.precision.scope():
            start = _rewind(experiment, checkpointer)
            logger.info("Step %d is not finite. Replaying from step %d to find why.", step, start)
            step = _run_up_to_fault(job, experiment, error, start, stop)
            details.extend(_examine(experiment, error.seed, step))
    except Exception as failure:  # The run's own error matters more.
        details.append(f"Its cause was not found: {failure}")
    closing = f"The last good checkpoint is {kept}." if kept else "No checkpoint was saved yet."
    return DivergedError(step, error.seed, error.symptom, [*details, closing])


def _rewind(experiment: Experiment, checkpointer: Any) -> int:
    if not checkpointer.can_be_restored("latest"):
        experiment.trainer.initialize()
        return 0
    checkpointer.restore("latest")
    return int(checkpointer.get_experiment_state("latest").global_step)


def _run_up_to_fault(
    job: Job, experiment: Experiment, error: DivergedError, good: int, stop: StopRequest
) -> int:
    """Bisects to the first bad step, returns its number from 1, and leaves the state before it."""
    program = experiment.trainer.program
    bad = error.step
    snapshot = experiment.snapshot_state()
    probe = bad - 1  # Mostly, the first probe settles it.
    while bad - good > 1:
        pacing = Pacing(job.jaxline_config(), probe, probe)
        step = good
        while step < probe:
            if stop.signal_number is not None:
                raise RunError("the replay was stopped.")
            until = pacing.begin(step)
            experiment.trainer.run_steps(step, until)
            first_bad_steps = program.metrics()[1]
            pacing.end(until)
            step = until
        index = experiment.seeds.index(error.seed)
        if program.non_finite()[index] is None and first_bad_steps[index] == NO_STEP:
            good = probe
            snapshot = experiment.snapshot_state()
        else:
            bad = probe
            experiment.restore_from_snapshot(snapshot)
        probe = (good + bad) // 2
    return bad


def _examine(experiment: Experiment, seed: int, step: int) -> Iterator[str]:
    before = stepping.current_state(experiment, seed, step - 1)
    variant = stepping.step_variant("the step", experiment, seed, experiment.devices)
    bad_input = _bad_input(experiment, seed, variant, before)
    if bad_input:
        yield f"First bad input: {bad_input}."
        yield "Mend that example, or leave it out."
        return
    records = variant.records([before])
    if not records:
        raise RunError("the step could not be run with its modules watched.")
    results, record = records[0]
    shown = _newly_bad(experiment, before, results)
    if shown:
        yield from _origin(results, locating.first_not_finite(record), shown)
        yield _ADVICE
    else:
        yield "The step is finite when it is taken again with its modules watched."
        yield "So it hangs on rounding, or the run does not repeat, which `check --run` would show."


def _newly_bad(
    experiment: Experiment, before: stepping.StepState, results: variants.Results
) -> tuple[variants.Leaf, str] | None:
    old = {"state": experiment.weights(before.state.shared).state, "training state": before.state}
    excused = {leaf for leaf, array in variants.leaves(old).items() if locating.not_finite(array)}
    found = variants.leaves({part: results[part] for part in _RESULTS})
    texts = ((leaf, locating.not_finite(x)) for leaf, x in found.items() if leaf not in excused)
    return next(((leaf, text) for leaf, text in texts if text), None)


def _origin(
    results: variants.Results, place: locating.Place | None, shown: tuple[variants.Leaf, str]
) -> Iterator[str]:
    loss = results["metric"].get("loss", 0.0)
    if not np.isfinite(loss) and (place is None or place.event.backward):
        yield f"First bad value: the loss is {loss}, though every module's output is finite."
    elif place is None:
        yield f"First bad value: {shown[0]} {shown[1]}, though every module's arrays are finite."
    if place is not None and place.module is not None:
        yield f"First bad module: {place.module}: {place.text}."
    elif place is not None:
        yield f"First bad array: {place.text}."


def _bad_input(
    experiment: Experiment, seed: int, variant: variants.Variant, before: stepping.StepState
) -> str | None:
    """Names a value of the batch without which the step is finite. A masked NaN is not one."""
    if experiment.data is None:
        return None
    examples = experiment.trainer.program.examples(seed, before.step)
    named, structure = jax.tree.flatten_with_path(experiment.data)
    batch = arrays.to_host([array[examples] for _, array in named])
    suspects = [index for index, array in enumerate(batch) if locating.not_finite(array)]
    trials = [[index] for index in suspects]
    if len(suspects) > 1:
        trials.append(suspects)
    for mended in trials:
        other = [_mended(array) if i in mended else array for i, array in enumerate(batch)]
        trial = before._replace(batch=jax.tree.unflatten(structure, other))
        if _newly_bad(experiment, before, variant(trial)) is None:
            texts = zip(examples, map(locating.not_finite, batch[mended[0]]), strict=True)
            example, text = next(pair for pair in texts if pair[1])
            name = jax.tree_util.keystr(named[mended[0]][0])
            return f"batch{name}: training example {example} (from 0) {text}"
    return None


def _mended(array: np.ndarray) -> np.ndarray:
    finite = np.isfinite(array)
    return np.where(finite, array, array[finite][0] if finite.any() else 1).astype(array.dtype)
