"""Seeding a fault: one edit to a copy of the package, and the battery's verdict on that copy.

The right layer is found without the battery. It is any module in which an edited line runs.
"""

import contextlib
import dataclasses
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from types import FrameType
from typing import Any

import haiku as hk
import jax
from jax.extend import source_info_util

import haiku_models
from haiku_models import battery
from haiku_models.battery import sites
from haiku_models.hardware import backends
from haiku_models.nets import registry

PACKAGE = Path(haiku_models.__file__).parent


@dataclasses.dataclass(frozen=True)
class Seed:
    """A fault.

    Attributes:
      what: the mistake, in a few words.
      case: a registry entry and one of its cases, as "cgcnn: training".
      file: under haiku_models/nets/.
      old: text that occurs once in it.
      new: what takes its place.
    """

    what: str
    case: str
    file: str
    old: str
    new: str

    def edited(self) -> tuple[str, range]:
        """Returns the file's new text, and the numbers of the edited lines."""
        text = (PACKAGE / "nets" / self.file).read_text(encoding="utf-8")
        if text.count(self.old) != 1:
            raise ValueError(
                f"{self.what}: {self.file} has {self.old!r} {text.count(self.old)} times."
            )
        first = text[: text.index(self.old)].count("\n") + 1
        return text.replace(self.old, self.new), range(first, first + self.new.count("\n") + 1)


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What the battery said.

    Attributes:
      failed: the first property that found a fault, or else the first with a strict note.
      named: the module that it named. "" is the code outside any.
      edited: the modules in which the edited lines ran.
      is_note: whether it would have been only a note, if the case were not strict.
      text: the finding.
    """

    failed: str | None
    named: str
    edited: list[str]
    is_note: bool = False
    text: str = ""

    @property
    def is_right(self) -> bool:
        """Whether it named a module that was edited."""
        return self.failed is not None and self.named in self.edited

    def __str__(self) -> str:
        if self.failed is None:
            return "MISSED"
        caught = self.failed + " (a strict note)" * self.is_note
        if self.is_right:
            return f"{caught}, in {self.named or 'no module'}"
        return f"{caught}, ELSEWHERE than {self.edited}. {self.text.partition(' hint: ')[0]}"


def read(name: str) -> list[Seed]:
    """The faults of a TOML file in this folder."""
    text = Path(__file__).with_name(f"{name}.toml").read_text(encoding="utf-8")
    return [Seed(**fields) for fields in tomllib.loads(text)["seed"]]


def verdict(seed: Seed) -> Verdict:
    """Runs the battery on a copy of the package that has the fault, in a process of its own."""
    text, lines = seed.edited()
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "haiku_models")
        shutil.copytree(PACKAGE, copy)
        file = copy / "nets" / seed.file
        file.write_text(text, encoding="utf-8")
        words = [seed.case, str(file), str(lines.start), str(lines.stop)]
        done = subprocess.run(
            [sys.executable, "-P", __file__, *words],
            env=os.environ | {"PYTHONPATH": scratch},
            stdout=subprocess.PIPE,
            check=True,
        )
    return Verdict(**json.loads(done.stdout))


def _modules_that_run(case: battery.Case, file: str, lines: range) -> list[str]:
    """Follows Python line by line while the model and its gradients are traced, on two devices."""
    found = set()

    def on_line(frame: FrameType, event: str, _: Any) -> Any:
        if frame.f_code.co_filename != file:
            return None
        if event == "line" and frame.f_lineno in lines:
            found.add(_current_module())
        return on_line

    subject = battery.Battery(case).subject

    def trace(point: Any) -> Any:
        params, state = subject.init()(point).values()
        apply = subject.with_gradients(subject.apply(alone=False))
        on_each = functools.partial(apply, point._replace(params=params, state=state))
        with sites.visiting():
            return jax.vmap(on_each, axis_name=case.axis_name, axis_size=2)()

    jax.clear_caches()
    sys.settrace(on_line)
    with contextlib.suppress(Exception):  # The fault may be that it cannot be traced.
        jax.eval_shape(trace, subject.start)
    sys.settrace(None)
    return sorted(name for name in found if name is not None)


def _current_module() -> str | None:
    try:
        return hk.current_name().removeprefix("~")
    except ValueError:  # The backward pass comes after the transform, under JAX's scopes.
        return sites.module_of(source_info_util.current_name_stack())


def _judge(reference: str, file: str, lines: range) -> Verdict:
    entry, kind = reference.split(": ")
    case = registry.cases(entry)[kind]
    edited = _modules_that_run(case, file, lines)
    checks = battery.Battery(case)
    first = Verdict(None, "", edited)
    for name in battery.PROPERTIES:
        result = checks.result(name)
        if result.status != "failed":
            continue
        finding = result.finding
        is_note = finding in result.noted
        found = Verdict(name, finding.module or "", edited, is_note, " ".join(finding.lines()))
        if not is_note:
            return found
        first = first if first.failed else found
    return first


if __name__ == "__main__":
    backends.start(cpu_devices=4)
    own_case, own_file, start, stop = sys.argv[1:]
    print(json.dumps(dataclasses.asdict(_judge(own_case, own_file, range(int(start), int(stop))))))
