"""Whether two results differ by more than rounding, and one step's value on both of its sides."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from graphloupe.diagnose.search.fetching import fetched
from graphloupe.ir.dtypes import FLOAT64, cast
from graphloupe.ir.evaluation import Evaluator, evaluate, interpret
from graphloupe.record.errors import BoundsError, UnavailableError
from graphloupe.record.graph import Node, ordered_graph
from graphloupe.record.notation import Array, counted, epsilon, is_float, number
from graphloupe.record.queries import StepValues
from graphloupe.record.steps import Step
from graphloupe.record.trace import Trace
from graphloupe.record.values import HostValue


def wide(array: Array) -> Array:
    return array if array.dtype == np.longdouble else cast(array, FLOAT64)


def identical(a: Array, b: Array) -> Array:
    """Equal elements. A NaN equals a NaN here."""
    return np.asarray((a == b) | ((a != a) & (b != b)))


def kind_differs(a: Array, b: Array) -> Array:
    """Where the two disagree on being finite, NaN, +Inf or −Inf."""
    return np.asarray(~identical(a, b) & ~(np.isfinite(a) & np.isfinite(b)))


def largest_finite(*arrays: Array) -> float:
    return max(float(np.max(np.abs(a), initial=0, where=np.isfinite(a))) for a in arrays)


def changed(a: Array, b: Array, truth: Array | None = None) -> Array:
    """The elements that differ by more than rounding can account for.

    A small element is not held to its own size, as it may be what is left of a cancellation, unless
    `truth` shows that one side had it right to the last digits.
    """
    if not is_float(a.dtype):
        return np.asarray(a != b)
    unit = epsilon(a.dtype)
    a, b = wide(a), wide(b)
    with np.errstate(all="ignore"):
        gap = np.abs(a - b)
        found = kind_differs(a, b) | (gap > min(1024 * unit, unit**0.5) * largest_finite(a, b))
        if truth is not None:
            nearest = np.minimum(np.abs(a - truth), np.abs(b - truth))
            exact = (nearest <= 4 * unit * np.abs(truth)) & (truth != 0)
            found |= exact & (gap > max(unit**0.5, 32 * unit) * np.abs(truth))
    return found


def error_against(value: Array, truth: Array) -> float:
    """The largest difference over the largest true magnitude; Inf if a NaN or Inf is misplaced."""
    value = wide(value)
    if kind_differs(value, truth).any():
        return float("inf")
    with np.errstate(all="ignore"):
        gap = largest_finite(np.asarray(value - truth))
    scale = largest_finite(truth)
    return gap / scale if scale else float(gap > 0)


def ancestors(definitions: Mapping[int, Node], root: int) -> dict[int, Node]:
    """Those of the definitions that the root is computed from, itself among them."""
    found, pending = {}, [root]
    while pending:
        if (id := pending.pop()) in definitions and id not in found:
            found[id] = definitions[id]
            pending += found[id].args
    return found


def evaluate_fragment(
    trace: Trace, definitions: Mapping[int, Node], root: int, evaluator: Evaluator = evaluate
) -> Array:
    """The root's value by these definitions, from the call's values for all that lies outside."""
    nodes = {
        id: trace.compiler.sized(node) if trace.compiler else node
        for id, node in definitions.items()
        if node.op not in ("input", "shared", "grad")
    }
    outside = [id for node in nodes.values() for id in node.args if id not in nodes]
    if root not in nodes:
        outside.append(root)
    table = {id: trace.node(id) for id in outside} | nodes
    given = {id: fetched(trace, id).numpy() for id in outside}
    return interpret(ordered_graph(table, [root]), given, [root], evaluator)[0]


def sides(trace: Trace, step: Step, evaluator: Evaluator = evaluate) -> tuple[Array, Array]:
    """An applied step's value before and after it, from the same operands."""
    before, after = (
        evaluate_fragment(trace, ancestors(graph.table, root), root, evaluator)
        for graph, root in ((step.before, step.root), (step.after, step.result))
    )
    return before, after


def compare_step(trace: Trace, step_number: int) -> StepValues:
    steps = trace.recording.steps
    if not 1 <= step_number <= len(steps):
        raise BoundsError(
            f"there is no rewrite {step_number}.", f"They run from 1 to {len(steps)}."
        )
    step = steps[step_number - 1]
    if step.status != "applied":
        raise UnavailableError(f"rewrite {step.number} was not applied, so no value changed.")
    return step_values(*sides(trace, step))


def step_values(before: Array, after: Array) -> StepValues:
    """Two sides of a rewrite, with a few words on how they differ."""
    if not (differing := ~identical(before, after)).any():
        return StepValues(HostValue(before), HostValue(after), "identical")
    summary = f"differ in {int(differing.sum()):,} of {counted(before.size, 'element')}"
    if special := int(kind_differs(wide(before), wide(after)).sum()):
        summary += f", {special:,} of them in being NaN or Inf"
    else:
        with np.errstate(all="ignore"):
            gap = largest_finite(np.asarray(wide(before) - wide(after)))
        summary += f", by at most {number(gap, 2)}"
    return StepValues(HostValue(before), HostValue(after), summary)
