"""Checking the parts into which examples of any kind were split.

Axes: N examples.
"""

from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd

from haiku_models import findings
from haiku_models.data import copies
from haiku_models.data.examples import Examples
from haiku_models.data.tables.spec import TableSpec
from haiku_models.errors import UsageError, counted

logger = findings.logger(__name__)

_MOST_NAMED = 100
_COPIES_NAMED = 5
_FEW_GROUPS = 10


def check_size(part: str, count: int, whole: Examples, spec: TableSpec, noun: str) -> None:
    """Refuses a part that gets too few examples: `count` of the `whole` file's."""
    if count < (2 if part == "train" else 1):
        units = "groups" if spec.group else "different times" if spec.time else f"{noun}s"
        keys = ("" if whole.groups is None else "data.split, ") + "data.validation_fraction"
        raise UsageError(
            f"{whole.source}: the {part} part gets {counted(count, f'usable {noun}')} of "
            f"{len(whole):,}, which are too few to split. Give more {units}, or change "
            f"{keys} and data.{'folds' if spec.folds else 'test_fraction'}."
        )


def warn_of_few_groups(parts: Mapping[str, Examples]) -> None:
    """Many rows of a few groups make a score look surer than it is."""
    name = "test" if "test" in parts else "validation"
    count = len(np.unique(parts[name].unit_of_each.keys))
    if count < min(_FEW_GROUPS, len(parts[name])):
        logger.warning(
            "The %s score is of only %s, so it is rough. data.folds=5 tests every group.",
            *(name, counted(count, "group")),
        )


def report_unreadable(files: Collection[Examples], noun: str, skip: bool) -> None:
    """Refuses the examples that cannot be used, or with `skip` only warns of them."""
    bad = [(file, row) for file in files for row in sorted(file.errors)]
    if not bad:
        return
    lines = [f"\n  {file.locate(row)} {file.errors[row]}" for file, row in bad[:_MOST_NAMED]]
    if len(bad) > _MOST_NAMED:
        lines.append(f"\n  and {len(bad) - _MOST_NAMED:,} more")
    total = sum(len(file.errors) + int(file.is_readable.sum()) for file in files)
    named = f"{len(bad):,} of {counted(total, noun)}:{''.join(lines)}"
    if any(file.columns and not file.is_readable.any() for file in files):
        raise UsageError(f"Cannot use {named}\nCheck data.column.")
    if not skip:
        raise UsageError(
            f"Cannot use {named}\nMend or remove them, or give --config.data.skip_corrupt to "
            "leave them out."
        )
    logger.warning("Leaving out %s", named)


def without_copies(parts: Mapping[str, Examples], noun: str) -> dict[str, Examples]:
    """Takes the copies of training examples out of the validation part, where they would mislead.

    Copies in a test file are only reported, as the user chose those rows and benchmarks have them.
    """
    kept = dict(parts)
    train = parts["train"]
    if train.digests is None:
        return kept
    trained = pd.Series(train.digests[train.rows])
    if copies.are_few(trained.to_numpy()):
        return kept
    for name, part in parts.items():
        if name == "train" or part.digests is None:
            continue
        digests = pd.Series(part.digests[part.rows])
        is_copy = digests.isin(trained).to_numpy()
        if not is_copy.any():
            continue
        pairs = [
            f"{part.name(int(part.rows[index]))} = "
            f"{train.name(int(train.rows[np.argmax(trained == digests[index])]))}"
            for index in np.flatnonzero(is_copy)[:_COPIES_NAMED]
        ]
        pairs += ["..."] * bool(is_copy.sum() > _COPIES_NAMED)
        outcome = "which can flatter the score"
        if name == "validation" and not is_copy.all() and not train.unit_of_each.by_position:
            kept[name] = part.take(~is_copy)
            outcome = "and are left out"
        logger.warning(
            "%s: %s of the %s %s %ss repeat a training %s, %s. The first is %s. Copies by id: %s.",
            *(part.source, f"{is_copy.sum():,}", f"{len(part):,}", name, noun, noun, outcome),
            part.locate(int(part.rows[is_copy][0])).removeprefix(f"{part.source}, "),
            ", ".join(pairs),
        )
    return kept
