"""Haiku's tools for looking at a model, applied to a case."""

from collections.abc import Callable, Sequence
from typing import Any

import haiku as hk
import jax

from haiku_models.battery.subject import Point, Subject
from haiku_models.compat import patches

_jaxpr_info = hk.experimental.jaxpr_info


def invocations(subject: Subject) -> Sequence[hk.experimental.MethodInvocation]:
    """Each call of a module, from `eval_summary`."""
    return _summarised(subject, hk.experimental.eval_summary)


def table(subject: Subject) -> str:
    """The summary that `tabulate` writes."""
    return _summarised(subject, hk.experimental.tabulate)


def dot(subject: Subject, *, abstract: bool) -> str:
    """The graph of every operation, in Graphviz's language."""
    tool = hk.experimental.abstract_to_dot if abstract else hk.to_dot
    with patches.working_to_dot():
        return tool(_apply(subject))(*jax.device_put(subject.initial[:4]))


def operations_page(subject: Subject) -> str:
    """The HTML page of `jaxpr_info`."""
    info = _jaxpr_info.make_model_info(_apply(subject), include_module_info=False)
    return _jaxpr_info.as_html_page(info(*subject.initial[:4]))


def _apply(subject: Subject) -> Callable[..., Any]:
    def model(params: Any, state: Any, key: Any, values: list[Any]) -> Any:
        # As a list: `to_dot` cannot label the fields of a registered class.
        return jax.tree.leaves(subject.apply()(Point(params, state, key, values, 0)))

    return model


def _summarised(subject: Subject, tool: Callable[..., Any]) -> Any:
    """Runs one of the tools that transform a function themselves, and return no array."""
    results = []

    def run(values: list[Any]) -> None:
        results.append(tool(lambda values: subject.forward(values))(values))

    subject.on_one_device(run)(subject.start.arrays)
    return results[0]
