"""The main jobs as a user launches them, on this machine's devices and on its CPU."""

import json
import time
from pathlib import Path
from typing import NamedTuple

from accept.bench import Bench, FailedError
from accept.models import Work
from haiku_models.runs import directions


class Job(NamedTuple):
    """A recipe's run, whose `metric` may be worse than the CPU's by a share of `slack`."""

    work: Work
    metric: str
    slack: float


# Rounding makes two runs part as two seeds do, so each slack is the spread of seeds and a margin.
JOBS = {
    "table_mlp": Job(Work("table_mlp", {"data.path": "builtin:terrain"}), "test/rmse", 0.05),
    "rl_ppo": Job(Work("rl_ppo", {"env.name": "Acrobot-v1"}), "test/return", 0.15),
    "rl_sac": Job(Work("rl_sac", {"env.name": "Pendulum-v1"}), "test/return", 0.15),
}


def chosen(table: list[str] | None) -> dict[str, Job]:
    """The jobs, with any `table` of the user's: its file and its target."""
    if table is None:
        return JOBS
    work = Work("table_mlp", {"data.path": Path(table[0]).absolute(), "data.target": table[1]})
    return JOBS | {"table_mlp": JOBS["table_mlp"]._replace(work=work)}


def compared(bench: Bench, name: str, job: Job, platform: str) -> str:
    """Returns both scores, and the seconds of both commands with nothing compiled."""
    scores = {}
    texts = []
    for where in dict.fromkeys([platform, "cpu"]):
        folder = bench.folder / f"job-{name}-{where}"
        began = time.monotonic()
        bench.command("train", *job.work.flags({"checkpoint_dir": folder}), f"--platform={where}")
        seconds = time.monotonic() - began
        scores[where] = json.loads((folder / "result.json").read_text())["metrics"][job.metric]
        texts.append(f"{scores[where]:,.5g} in {seconds:.0f} s on the {where.upper()}")
    text = f"{job.metric} {', and '.join(texts)}"
    if not is_as_good(job, scores[platform], scores["cpu"]):
        raise FailedError(f"{text}: worse by over {job.slack:.0%}")
    return text


def is_as_good(job: Job, score: float, on_cpu: float) -> bool:
    """Whether a `score` is better than the CPU's, or within the job's slack."""
    sign = 1 if directions.is_higher_better(job.metric) else -1
    return sign * (on_cpu - score) <= job.slack * abs(on_cpu)
