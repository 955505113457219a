"""Checking a run: a few of its real steps, taken in several ways that should agree."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from haiku_models.battery import layouts, modes, report, tolerance, variants
from haiku_models.battery.properties.devices import SPLIT_HINT
from haiku_models.battery.report import Report, Skip
from haiku_models.battery.variants import Comparison, Variant
from haiku_models.compat import patches
from haiku_models.errors import counted
from haiku_models.launch import continuing, job, stepping
from haiku_models.runs import identity
from haiku_models.runs.checkpointer import DiskCheckpointer
from haiku_models.training.devices import Devices
from haiku_models.training.experiment import Experiment
from haiku_models.training.stored_run import StoredRun

STEPS = 3

_EAGER_HINT = (
    "Compiled, Python code runs once, on arrays with no values. Look for NumPy's or Python's "
    "random numbers, and for counters and other side effects."
)
_FINITE_HINT = "The run diverges here. Launching it again names the first bad module or input."
_REPEAT_HINT = (
    "Draw random numbers from the step's key alone. On a GPU, also set "
    "XLA_FLAGS=--xla_gpu_deterministic_ops=true, as `train --deterministic` does."
)


def check_run(
    run: str,
    device_count: int | None = None,
    steps: int = STEPS,
    announce: Callable[[str], None] = lambda name: None,
    *,
    trust_run_code: bool = False,
) -> Report:
    """Replays `steps` of the first seed from the newest checkpoint, and writes nothing.

    Each step starts from the same state in every way, so that rounding cannot add up.
    """
    experiment, start, remarks = _open(StoredRun(run, trust_run_code=trust_run_code), device_count)
    seed = experiment.seeds[0]
    several = experiment.devices
    single = Devices(several.list[:1])
    relative = tolerance.resolution([experiment.precision.coarsest(several.list[0].platform)])

    def variant(label: str, devices: Devices, eagerly: bool = False) -> Variant:
        plain = stepping.step_variant(
            label, experiment, seed, devices, eagerly=eagerly, gradients=True
        )
        return plain if eagerly else Variant(label, modes.optimised, plain)

    compiled = variant("the compiled step on one device", single)
    split = variant(f"the step on {len(several)} devices", several) if len(several) > 1 else None
    first = split or compiled

    @functools.cache
    def step_states() -> list[stepping.StepState]:
        states = [stepping.current_state(experiment, seed, start)]
        while True:
            named = compiled.named(f"step {states[-1].step + 1}")
            variants.require_finite(
                named, states[-1], ("gradient", "update", "metric"), _FINITE_HINT
            )
            if len(states) == steps:
                return states
            state = compiled(states[-1])["training state"]
            step = states[-1].step + 1
            batch = stepping.host_batch(experiment, seed, step)
            states.append(stepping.StepState(state, step, batch))

    def agree(
        reference: Variant, other: Variant | None, hint: str, **options: object
    ) -> Iterator[str]:
        if other is None:
            raise Skip("there is one device, or no other number of them divides the batch")
        if other is split and experiment.config.get("batch_norm") == "per_device":
            raise Skip("with batch_norm=per_device, the number of devices is meant to matter")
        settings = {"relative": relative, "hint": hint, "names_result": True} | options
        comparison = Comparison(reference, other, **settings)  # type: ignore[arg-type]
        for before in step_states():
            summary = f"at step {before.step + 1}, {other.label} differs from {reference.label}"
            yield from comparison.check(before, summary)

    checks = {
        "jit": (
            "compiled equals eager",
            lambda: agree(compiled, variant("the eager step", single, eagerly=True), _EAGER_HINT),
        ),
        "pmap": (
            f"{len(several)} devices equal one",
            lambda: agree(
                compiled, split, SPLIT_HINT, judge=layouts.in_any_order, join=layouts.joined
            ),
        ),
        "repeat": (
            "traced and run again, it gives the same bits",
            lambda: agree(
                first,
                variant("a second go", several),
                _REPEAT_HINT,
                relative=0.0,
                measured=False,
            ),
        ),
    }
    results = []
    precision = experiment.precision
    with contextlib.closing(experiment), precision.scope(), modes.checking(precision.matmul):
        for name, (claim, check) in checks.items():
            announce(name)
            results.append(report.outcome(name, claim, check))
    title = f"{counted(steps, 'step')} of {run}, from step {start:,} of seed {seed}"
    return Report(title, tuple(results), " ".join([tolerance.explanation(relative), *remarks]))


def _open(run: StoredRun, device_count: int | None) -> tuple[Experiment, int, list[str]]:
    """Returns the run's experiment at its newest checkpoint, that step, and what has changed."""
    patches.apply()
    folder = run.folder
    config, cls = continuing.from_run(run, {})
    prepared = job.prepare(config, cls, device_count)
    prepared = job.resumed(prepared)
    experiment = prepared.experiment
    step = 0
    assert experiment is not None
    # Edited code is allowed, as it may be the fix. So is other data, if the weights still fit.
    changed = [
        line.partition(": ")[0] for line in identity.differences(run.identity, prepared.identity)
    ]
    remarks = [f"Changed since the run was trained: {', '.join(changed)}."] if changed else []
    checkpointer = DiskCheckpointer(folder.checkpoints, keep=1)
    if checkpointer.can_be_restored("latest"):
        state = checkpointer.get_experiment_state("latest")
        state.experiment_module = experiment
        checkpointer.restore("latest")
        step = int(state.global_step)
    return experiment, step, remarks
