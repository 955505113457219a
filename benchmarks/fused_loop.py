"""Steps a second of the fused loop against jaxline's own loop, on the same experiment.

    .venv/bin/python benchmarks/fused_loop.py --devices=4

Both are whole runs of table_mlp with a 50-50 MLP on builtin:diabetes. Each logs every 100 steps,
validates every 1,000 and saves a checkpoint every two seconds. Timing starts at the first
validation, when everything has been compiled, and ends at the last. Use an idle machine.
"""

import argparse
import logging
import statistics
import tempfile
import time
from collections.abc import Mapping

from jaxline.experiment import AbstractExperiment

from haiku_models.config import resolve
from haiku_models.experiments.table_mlp import TableMLP
from haiku_models.launch import job, modes
from haiku_models.training.state import Weights

VALIDATION_INTERVAL = 1000
SETTINGS = {
    "model.name": "mlp_regression",
    "model.hidden_sizes": (50, 50),
    "validation_interval": VALIDATION_INTERVAL,
    "save_checkpoint_interval": 2,
}


class Fused(TableMLP):
    """The experiment as it ships, noting the time of each validation."""

    times: list[float]

    def validate(self, weights: Weights) -> Mapping[str, float]:
        metrics = super().validate(weights)
        self.times.append(time.perf_counter())
        return metrics


class Stepwise(Fused):
    """The same, driven by jaxline's loop: one dispatch a step."""

    train_loop = AbstractExperiment.train_loop


def steps_per_second(cls: type[Fused], steps: int, devices: int) -> float:
    """Trains for `steps`, and returns the rate after the first validation."""
    with tempfile.TemporaryDirectory() as folder:
        settings = SETTINGS | {"training_steps": steps, "checkpoint_dir": folder}
        prepared = job.prepare(resolve.resolve("table_mlp", settings), cls, devices)
        times = prepared.experiment.times = []
        modes.run(prepared)
    return VALIDATION_INTERVAL * (len(times) - 1) / (times[-1] - times[0])


def main() -> None:
    """Alternates the two loops, and prints their median rates and the ratios."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    logging.getLogger("haiku_models").setLevel(logging.ERROR)
    count = arguments.devices
    pairs = [
        (steps_per_second(Fused, 40_000 // count, count), steps_per_second(Stepwise, 4000, count))
        for _ in range(arguments.repeats)
    ]
    fused, stepwise = map(statistics.median, zip(*pairs, strict=True))
    ratios = ", ".join(f"{first / second:.1f}" for first, second in pairs)
    print(
        f"{count} device(s): fused {fused:,.0f} steps/s, jaxline {stepwise:,.0f}; ratios {ratios}"
    )


if __name__ == "__main__":
    main()
