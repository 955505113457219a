"""The lines that tell a user how each column of the training table was understood."""

from collections.abc import Mapping, Sequence

from haiku_models.data.tables import cells
from haiku_models.data.tables.encoder import TableEncoder
from haiku_models.data.tables.targets import ClassTarget, NumberTargets
from haiku_models.errors import listing

_COLUMNS_SHOWN = 40


def of_columns(encoder: TableEncoder, ignored: Mapping[str, str]) -> str:
    """Describes the targets, the inputs, and the columns that are `ignored` for a reason."""
    target = encoder.target
    if isinstance(target, ClassTarget):
        about = "classification: " + listing([cells.quoted(value) for value in target.classes])
    else:
        about = "regression" + ("" if target.transform == "none" else f", {target.transform} scale")
        about += _describe_limits(target)
    roles = dict.fromkeys(target.names, ("target", about))
    roles |= {name: ("ignored", why) for name, why in ignored.items() if name not in roles}
    roles |= {feature.name: (feature.kind, feature.describe()) for feature in encoder.features}
    return of_roles(encoder.columns, roles)


def of_roles(names: Sequence[str], roles: Mapping[str, tuple[str, str]]) -> str:
    """Writes the first `roles`, each a column's kind and a remark, in the order of `names`."""
    shown = set(list(roles)[:_COLUMNS_SHOWN])
    width = min(max(map(len, shown)), 30)
    lines = [
        f"  {name:<{width}}  {roles[name][0]:<8}  {roles[name][1]}"
        for name in names
        if name in shown
    ]
    if len(roles) > len(shown):
        lines.append(f"  and {len(roles) - len(shown):,} more; see the run's preprocessing.json")
    return "\n".join(lines)


def _describe_limits(target: NumberTargets) -> str:
    if len(target.limits) != 1:
        return ""
    sides = zip(("below", "above"), target.limits[0], strict=True)
    return "".join(f"; never predicted {side} {end:g}" for side, end in sides if end is not None)
