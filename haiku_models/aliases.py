"""Names that a release has offered, and where they are now. They are imported only when asked for.

A module that is gone is made from its row. One that still exists says
`__getattr__ = aliases.of_module(__name__)`.
"""

import importlib.abc
import importlib.machinery
import pkgutil
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

_PACKAGE = "haiku_models."

MOVED: dict[str, dict[str, str]] = {
    "battery.locating": {
        "joined": "battery.layouts:joined",
        "in_any_order": "battery.layouts:in_any_order",
    },
    "battery.properties.symmetry": {
        "padding": "battery.properties.padding:padding",
        "permutation": "battery.properties.permutation:permutation",
    },
    "battery.slopes": {
        "Slopes": "battery.differences:FiniteDifferences",
        "*": "battery.differences",
    },
    "battery.ways": {"Way": "battery.variants:Variant", "*": "battery.variants"},
    "data.tables.dates": {"ORDERS": "data.tables.options:DATE_ORDERS"},
    "nets.cases": {"grid": "nets.entries.agents:grid_cases"},
    "nets.graphs.cgcnn": {"call": "nets.graphs.cgcnn:CGCNN.on_batch"},
    "reports.markup": {"*": "markup"},
    "rl.compiled": {"Situation": "rl.compiled:EnvState"},
    "runs.summary": {
        "chosen_metric": "runs.directions:chosen_metric",
        "is_higher_better": "runs.directions:is_higher_better",
    },
    "tasks.portable": {"columns": "tasks.table:raw_columns", "encode": "tasks.table:encode_raw"},
    "compat": {"*": "patches"},
    "training.definition": {
        "Definition": "training.experiment:Experiment",
        "Exportable": "training.task:Exportable",
        "SampleRequest": "training.task:SampleRequest",
    },
    "training.experiment": {
        "by_seed": "runs.metrics:by_seed",
        "mean_metrics": "runs.metrics:mean_metrics",
    },
    "training.gradient": {"Learner": "training.descent:TrainState"},
    "training.transfer": {"Earlier": "training.transfer:Start"},
    "rl.agent": {"Learner": "rl.agent:AgentState"},
    "tasks.regression": {"*": "tasks.heads.regression"},
    "tasks.classification": {"*": "tasks.heads.classification"},
    "tasks.points": {"PointExperiment": "experiments.points_chamfer:ChamferRegression"},
    "tasks.images.experiment": {"ImageExperiment": "experiments.image_resnet:ImageClassifier"},
    "tasks.images.scoring": {"Verdicts": "tasks.heads.classification:Verdicts"},
    "tasks.graphs.packing": {"Room": "tasks.graphs.packing:Capacity"},
}
"""By module and name, inside the package. The name "*" gives the module that has all others."""


def of_module(module: str) -> Callable[[str], Any]:
    """Returns a module's `__getattr__`."""
    row = MOVED[module.removeprefix(_PACKAGE)]

    def find(name: str) -> Any:
        if name in row:
            return pkgutil.resolve_name(_PACKAGE + row[name])
        if "*" in row and not name.startswith("__"):
            return pkgutil.resolve_name(f"{_PACKAGE}{row['*']}:{name}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """It comes last, so it is asked only for modules that have no file."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        is_moved = fullname.startswith(_PACKAGE) and fullname.removeprefix(_PACKAGE) in MOVED
        return importlib.machinery.ModuleSpec(fullname, self) if is_moved else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = of_module(module.__name__)


def install() -> None:
    """Lets the modules that are gone be imported."""
    sys.meta_path.append(_Finder())
