"""Converting a `Servable` to an ONNX graph.

jax2onnx converts the function of numbers. A few nodes around it take texts and float64 days, draw
any noise, and give classes their labels.

Axes: B rows.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax2onnx
import numpy as np
import onnx
from jax.extend import core
from onnx import TensorProto, helper, numpy_helper
from onnxscript import ir, optimizer

from haiku_models.inference.onnx import rewriting
from haiku_models.training.servable import OTHER, Port, Servable
from haiku_models.training.task import by_row

_OPSET = 21
_ML = helper.make_opsetid("ai.onnx.ml", 2)
_BATCH = "batch"
_INSIDE = "haiku_models/"  # Before all other names, so that no column's name is taken.


def converted(model: Servable) -> onnx.ModelProto:
    """Returns the graph, whose inputs are the ports and whose outputs are the function's."""
    (batch,) = jax.export.symbolic_shape(_BATCH)
    examples = {port.name: port.for_function(port.trial[:1]) for port in model.ports}
    shapes = [
        jax.ShapeDtypeStruct((batch, *leaf.shape[1:]), leaf.dtype)
        for port in model.ports
        for leaf in jax.tree.leaves(examples[port.name])
    ]
    names: list[str] = []

    def function(*leaves: jax.Array) -> list[jax.Array]:
        remaining = iter(leaves)
        given = {name: jax.tree.map(lambda _: next(remaining), x) for name, x in examples.items()}
        outputs = model.function(given)
        names[:] = outputs
        return list(outputs.values())

    jaxpr, noise = rewriting.rewritten(jax.make_jaxpr(by_row(function))(*shapes))
    inner = jax2onnx.to_onnx(
        core.jaxpr_as_fun(jaxpr), [*shapes, *noise], opset=_OPSET, return_mode="ir"
    )
    optimizer.optimize(inner)  # It removes most of the nodes that only compute shapes.
    for graph in inner.graphs():
        results = (value for node in graph for value in node.outputs)
        for value in dict.fromkeys([*graph.inputs, *graph.initializers.values(), *results]):
            value.name = _INSIDE + value.name
    whole = ir.to_proto(inner)
    _surround(whole.graph, model, names, jaxpr.out_avals, noise)
    whole.opset_import.append(_ML)
    return whole


def output_name(name: str, ports: Sequence[Port]) -> str:
    """An output cannot have the name of an input."""
    taken = {port.name for port in ports}
    while name in taken:
        name = f"output_{name}"
    return name


def callers_dtype(dtype: Any) -> np.dtype:
    """The dtype at the file's inputs and outputs. Whole numbers are int64, as NumPy's are."""
    return np.dtype(np.int64 if dtype == np.int32 else dtype)


def _surround(
    graph: onnx.GraphProto, model: Servable, names: Sequence[str], results: Any, noise: Any
) -> None:
    before = _Nodes("input")
    values = [value for port in model.ports for value in _read(before, port)]
    batch = before.add("Shape", model.ports[0].name, start=0, end=1)
    values += [_draw(before, batch, shape) for shape in noise]
    for value, inner in zip(values, graph.input, strict=True):
        before.add("Identity", value, to_name=inner.name)
    after = _Nodes("output")
    outputs = []
    for name, inner, result in zip(names, graph.output, results, strict=True):
        labels = model.labels.get(name)
        dtype = _element_type(result.dtype if labels is None else labels.dtype)
        outer = output_name(name, model.ports)
        if labels is None:
            after.add("Cast", inner.name, to=dtype, to_name=outer)
        else:
            after.add("Gather", after.constant(labels), inner.name, to_name=outer)
        outputs.append(helper.make_tensor_value_info(outer, dtype, [_BATCH, *result.shape[1:]]))
    inputs = [
        helper.make_tensor_value_info(
            port.name,
            _element_type(port.trial.dtype),
            [_BATCH, *port.trial.shape[1:]],
            port.meaning,
        )
        for port in model.ports
    ]
    nodes = [*before.nodes, *graph.node, *after.nodes]
    for field, content in {"node": nodes, "input": inputs, "output": outputs}.items():
        graph.ClearField(field)
        getattr(graph, field).extend(content)


class _Nodes:
    """A list of nodes, each with one result."""

    def __init__(self, stage: str) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._names = (f"{_INSIDE}{stage}/{index}" for index in itertools.count())

    def add(self, operator: str, *inputs: str, to_name: str = "", **attributes: Any) -> str:
        """Returns the name of the node's result."""
        name = to_name or next(self._names)
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def constant(self, array: np.ndarray) -> str:
        """Returns the name of a constant."""
        return self.add("Constant", value=numpy_helper.from_array(array))


def _read(nodes: _Nodes, port: Port) -> list[str]:
    """Adds nodes that do as `port.for_function` does."""
    if port.codes is not None:
        codes: Mapping[str, Any] = {"keys_strings": list(port.codes), "default_float": OTHER}
        floats = list(map(float, port.codes.values()))
        return [
            nodes.add("LabelEncoder", port.name, domain=_ML.domain, values_floats=floats, **codes)
        ]
    if port.is_time:
        rounded = nodes.add("Cast", port.name, to=TensorProto.FLOAT)
        rest = nodes.add("Sub", port.name, nodes.add("Cast", rounded, to=TensorProto.DOUBLE))
        return [rounded, nodes.add("Cast", rest, to=TensorProto.FLOAT)]
    dtype = port.for_function(port.trial[:1]).dtype
    return [nodes.add("Cast", port.name, to=helper.np_dtype_to_tensor_dtype(dtype))]


def _draw(nodes: _Nodes, batch: str, like: Any) -> str:
    sizes = [
        batch if jax.export.is_symbolic_dim(size) else nodes.constant(np.array([size]))
        for size in like.shape
    ]
    zeros = nodes.add("ConstantOfShape", nodes.add("Concat", *sizes, axis=0))
    return nodes.add("RandomUniformLike", zeros, dtype=helper.np_dtype_to_tensor_dtype(like.dtype))


def _element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(callers_dtype(dtype))
