"""A model's graph at the level of its modules, as SVG that needs no Graphviz."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from haiku_models.battery import arrays, jaxprs, variants
from haiku_models.battery.subject import Subject
from haiku_models.templates import markup

MAX_NODES = 600
_ROW = 58
_BOX = 40
_MARGIN = 12
_CHARACTER = 7.3
_TRACK = 16


@dataclasses.dataclass(eq=False)
class Node:
    """An input, an output, a layer, or an operation that joins the results of several nodes."""

    kind: str
    label: str
    shape: str = ""
    module: str | None = None
    sources: list["Node"] = dataclasses.field(default_factory=list)

    def add_sources(self, sources: Sequence["Node"]) -> None:
        """Adds edges from `sources`."""
        self.sources += [node for node in sources if node is not self and node not in self.sources]


class _Origins(jaxprs.Flow[Node | None]):
    """Tracks the node that last produced each array. Parameters have no node."""

    def __init__(self, layers: set[str]) -> None:
        self._layers = layers
        self._made: dict[object, Node] = {}
        self.nodes: list[Node] = []

    def constant(self, value: Any) -> None:
        return None

    def either(self, facts: Sequence[Node | None]) -> Node | None:
        return next(filter(None, reversed(facts)), None)

    def result(
        self, op: jaxprs.Operation, operands: Sequence[Node | None], index: int
    ) -> Node | None:
        sources = list(dict.fromkeys(filter(None, operands)))
        if not sources:
            return None
        if op.module in self._layers:
            node = self._node(op.module, Node("layer", str(op.module), module=op.module))
        else:
            for join in sources:  # Further work on a node's result belongs to the same node.
                inside = join.kind == "join" and join.module == op.module
                if set(sources) <= {join, *(join.sources if inside else ())}:
                    return join
            node = self._node(tuple(op.place), Node("join", op.name, module=op.module))
        node.add_sources(sources)
        result = op.equation.outvars[index].aval
        node.shape = arrays.describe(result) if hasattr(result, "dtype") else node.shape
        return node

    def _node(self, key: object, new: Node) -> Node:
        if self._made.setdefault(key, new) is new:
            self.nodes.append(new)
        return self._made[key]


def nodes(subject: Subject) -> list[Node]:
    """The nodes between the inputs and the outputs, in the order in which they run."""
    jaxpr, shapes, visited = subject.traced
    point = subject.initial
    parents = {site.caller for site in visited if site.role == "output"}
    flow = _Origins({*point.params, *({site.module for site in visited} - parents)})
    named = zip(subject.inputs.names, point.arrays, strict=True)
    given = [Node("input", name, arrays.describe(array)) for name, array in named]
    facts = flow.run(jaxpr, [*[None] * len(jax.tree.leaves(point[:3])), *given, None])
    outputs = [
        Node("output", str(leaf), arrays.describe(shape), sources=[fact] if fact else [])
        for (leaf, shape), fact in zip(variants.leaves(shapes).items(), facts, strict=True)
        if leaf.part == "output"
    ]
    last = {site.module: site.spec for site in visited if site.role == "output"}
    reached = set()
    pending = list(outputs)
    while pending:
        node = pending.pop()
        if node not in reached:
            reached.add(node)
            pending += node.sources
            node.shape = last.get(node.label, node.shape)
    return [node for node in (*given, *flow.nodes, *outputs) if node in reached]


def svg(graph: Sequence[Node], at_fault: set[str]) -> markup.Html:
    """Draws the nodes from the top down. An edge that skips nodes passes them on the right."""
    width = round(_CHARACTER * max(len(t) for n in graph for t in (n.label, n.shape))) + 2 * _MARGIN
    row = {node: index for index, node in enumerate(graph)}
    edges = [(row[source], row[node]) for node in graph for source in node.sources]
    right = _MARGIN + width
    middle = _MARGIN + width / 2
    tracks: list[list[range]] = []
    paths = []
    for start, end in sorted(edges, key=lambda edge: abs(edge[1] - edge[0])):
        top, bottom = (_MARGIN + _ROW * index for index in (start, end))
        if end == start + 1:
            paths.append(f"M{middle} {top + _BOX}V{bottom}")
            continue
        span = range(min(start, end), max(start, end))
        free = (i for i, used in enumerate(tracks) if not any({*span} & {*other} for other in used))
        track = next(free, len(tracks))
        if track == len(tracks):
            tracks.append([])
        tracks[track].append(span)
        out = right + _TRACK * (track + 1.5)
        paths.append(f"M{right} {top + _BOX * 0.7}H{out}V{bottom + _BOX * 0.3}H{right}")
    boxes = []
    for node, index in row.items():
        kind = "fault" if node.kind == "layer" and node.module in at_fault else node.kind
        boxes.append((node, kind, _MARGIN + _ROW * index))
    return markup.render(
        "graph.svg",
        paths=paths,
        boxes=boxes,
        left=_MARGIN,
        middle=middle,
        box_width=width,
        box_height=_BOX,
        width=right + _TRACK * (len(tracks) + 2),
        height=_ROW * len(graph) + _MARGIN,
    )
