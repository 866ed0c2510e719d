"""Finite but wrong: one call beside its float64 shadow. A finding needs evidence of harm."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from graphloupe.diagnose.causes.case import Case
from graphloupe.diagnose.causes.precision import check_rounding
from graphloupe.diagnose.causes.zeros import explain_zero
from graphloupe.diagnose.compare import error_against, largest_finite, wide
from graphloupe.diagnose.lint import lint
from graphloupe.diagnose.search.composites import faults_inside
from graphloupe.diagnose.search.evidence import Evidence, element_at
from graphloupe.diagnose.search.fetching import in_order, leaves_of
from graphloupe.diagnose.search.shadow import Wide
from graphloupe.diagnose.search.unrolling import template_of
from graphloupe.diagnose.wording import naming
from graphloupe.ir.evaluation import Schedule, interpret
from graphloupe.record.diagnosis import Audit, Cause, Finding
from graphloupe.record.errors import BoundsError
from graphloupe.record.graph import Graph, Node, topological
from graphloupe.record.notation import Array, epsilon, float_limits, is_float, listed, number
from graphloupe.record.scopes import node_names, path_of
from graphloupe.record.trace import Trace
from graphloupe.record.traits import Trait, has

_MOST_OVERFLOWS = 8
_HEADROOM = 4
_WRONG = 0.1
_NOISE_UNITS = 32
_GUARD_SHARE = 0.9
"""A bound so near the largest number of a dtype is there only to keep Inf out."""


@dataclass(frozen=True)
class _Survey:
    """What one pass over every node, beside its shadow, found."""

    errors: dict[int, float]
    overflows: list[tuple[Node, int, Array]]
    """Nodes where an Inf was born, each with its first position and that Inf's true value."""
    near: list[tuple[Node, float]]
    results: dict[int, tuple[Array, Array]]
    """The actual and the true value of each result."""


class _Unguarded(Wide):
    """The wide run, in which a clamp at the end of a narrow dtype's range stops only an Inf.

    Otherwise it would cut off the true value too, and so hide the overflow that it absorbs.
    """

    def __init__(self, nodes: Sequence[Node]) -> None:
        super().__init__(nodes)
        self._limits = {float_limits(node.dtype)[2] for node in nodes if is_float(node.dtype)}

    def __call__(self, node: Node, operands: Sequence[Array]) -> Array:
        value = super().__call__(node, operands)
        if node.op not in ("clip", "minimum", "maximum") or not is_float(node.dtype):
            return value
        bounds = [each for each in operands if each.size == 1 and self._is_guard(each.item())]
        data = [each for each in operands if not any(each is bound for bound in bounds)]
        if not bounds or not data:
            return value
        unclamped = self.widen(data[0])
        for bound in bounds:
            value = np.where((value == bound) & np.isfinite(wide(unclamped)), unclamped, value)
        return value

    def _is_guard(self, bound: float) -> bool:
        return any(_GUARD_SHARE * each <= abs(bound) <= each for each in self._limits)


def audit(trace: Trace) -> Audit:
    """Find what makes a call's results wrong, though they may be finite."""
    evidence, evaluator = Evidence(trace), _Unguarded(trace.graph.nodes)
    findings = [*_failures(evidence), *lint(trace)]
    try:
        survey = _survey(trace, evaluator)
    except BoundsError:
        message = "in float64 an index falls out of range, so the call could not be compared."
        return Audit([*findings, Finding(Cause.ROUNDING.value, message, None, None)], {})
    absorbed = list(_absorbed(evidence, survey, evaluator))
    findings += [*absorbed, *_lost_updates(trace, survey), *_near_overflows(evidence, survey)]
    if not absorbed:
        findings += _wrong_outputs(evidence, survey)
    return Audit(_grouped(findings), survey.errors, node_names(trace.recording))


def _survey(trace: Trace, evaluator: Wide) -> _Survey:
    graph, leaves = trace.graph, leaves_of(trace)
    survey, results = _Survey({}, [], [], {}), set(graph.results)
    shadow = Schedule(graph, leaves, list(graph.table)).run(leaves, evaluator)
    spoilt: set[int] = set()
    large: set[int] = set()
    written = _written_numbers(graph)
    for (node, actual), (_, true) in zip(in_order(trace), shadow, strict=True):
        if not is_float(node.dtype):
            continue
        actual, true = wide(actual), wide(true)
        survey.errors[node.id] = error_against(actual, true)
        if node.id in results:
            survey.results[node.id] = (actual, true)
        if (overflowed := np.isinf(actual) & np.isfinite(true)).any():
            spoilt.add(node.id)
            if not spoilt.intersection(node.args):
                first = int(np.argmax(overflowed))
                survey.overflows.append((node, first, true.reshape(-1)[first]))
        peak, limit = largest_finite(actual), float_limits(node.dtype)[2]
        if peak > limit / _HEADROOM:
            # A large literal, or a hugely negative argument, is a mask's fill, chosen to fit.
            high = float(np.max(actual, initial=0, where=np.isfinite(actual)))
            fill = node.op in ("input", "astype") and high <= limit / _HEADROOM
            chosen = node.id in written or fill
            if not (chosen or node.id in spoilt or large.intersection(node.args)):
                survey.near.append((node, peak))
            large.add(node.id)
    return survey


def _written_numbers(graph: Graph) -> set[int]:
    """The literals, and what only chooses among them, negates them or converts them."""
    found: set[int] = set()
    for node in graph:
        operands = node.args[1:] if node.op == "where" else node.args
        passes = node.op in ("where", "negative") or has(node.op, Trait.CAST | Trait.MOVE)
        if node.op == "constant" or (passes and found.issuperset(operands)):
            found.add(node.id)
    return found


def _failures(evidence: Evidence) -> Iterator[Finding]:
    """An audit that kept quiet about a NaN in the results would mislead."""
    for case in faults_inside(evidence, evidence.graph.results):
        diagnosis, node = case.described(), case.origin.node
        for cause in diagnosis.causes[:1]:
            yield Finding(cause, diagnosis.headline, node.source, node)


def _absorbed(evidence: Evidence, survey: _Survey, evaluator: Wide) -> Iterator[Finding]:
    """An overflow is at fault if putting it, and nothing else, into the float64 run does harm."""
    trace, graph = evidence.trace, evidence.graph
    by_source: dict[object, list[tuple[Node, int, Array]]] = {}
    for each in survey.overflows:
        by_source.setdefault(each[0].source or each[0].id, []).append(each)
    for repeats in list(by_source.values())[:_MOST_OVERFLOWS]:
        ids = {node.id for node, _, _ in repeats}

        def overflowing(node: Node, operands: Sequence[Array], ids: set[int] = ids) -> Array:
            value = evaluator(node, operands)
            if node.id not in ids:
                return value
            actual = wide(trace.value(node.id).numpy())
            return np.where(np.isinf(actual), actual, value)

        harmed = interpret(graph, leaves_of(trace), graph.results, overflowing)
        for position, (id, value) in enumerate(zip(graph.results, harmed, strict=True)):
            if id not in survey.results:
                continue
            actual, true = survey.results[id]
            wrong = _wrong(wide(value), true, graph[id]) & _wrong(actual, true, graph[id])
            if wrong.any():
                node, first, exact = repeats[0]
                formula = (
                    naming.formula(evidence, element_at(node, first)) if node.args else node.label
                )
                harm = np.abs(actual[wrong] - true[wrong])
                at = element_at(graph[id], int(np.flatnonzero(wrong)[np.argmax(harm)])).at
                if paths := [path_of(each) for each, _, _ in repeats if each.scope]:
                    formula += f" in {listed(list(dict.fromkeys(paths)), 3)}"
                message = (
                    f"{formula} overflowed {node.dtype} (it is {number(exact)}), and the Inf was "
                    f"absorbed: {trace.titles[position]}{naming.at(at)} is "
                    f"{number(actual[at])} rather than {number(true[at])}. "
                    "Compute it in a wider dtype."
                )
                yield Finding("absorbed-overflow", message, node.source, node)
                break


def _wrong(value: Array, true: Array, node: Node) -> Array:
    """Finite elements that are off by far more than their dtype explains."""
    unit, tiny = epsilon(node.dtype), 16 * float_limits(node.dtype)[1]
    floor = max(tiny, 4 * unit * largest_finite(true))
    with np.errstate(all="ignore"):
        gap = np.abs(value - true)
        return np.asarray(np.isfinite(gap) & (gap > floor) & (gap > math.sqrt(unit) * np.abs(true)))


def _wrong_outputs(evidence: Evidence, survey: _Survey) -> Iterator[Finding]:
    """Outputs that lost their first digit. Updates are left out: tiny gradients may change sign."""
    graph = evidence.graph
    for position, id in enumerate(graph.outputs):
        if not _WRONG < survey.errors.get(id, 0) < math.inf:
            continue
        actual, true = survey.results[id]
        with np.errstate(all="ignore"):
            element = element_at(graph[id], int(np.nanargmax(np.abs(actual - true))))
        if abs(true[element.at]) < float_limits(graph[id].dtype)[1]:
            continue  # No arithmetic could do better in this dtype.
        if abs(actual[element.at] - true[element.at]) <= _input_noise(evidence, id):
            continue
        case = Case(evidence, element)
        if actual[element.at] == 0:
            explain_zero(case, case.symptom)
        else:
            check_rounding(case, case.symptom, float(actual[element.at]))
        order = [Cause.CANCELLATION, Cause.UNDERFLOW, Cause.LOST_CONSTANT]
        if graph[id].phase != "backward":  # At a kink or a tie, any rounding makes a gradient jump.
            order.append(Cause.ROUNDING)
        for cause in [cause for cause in order if cause in case.causes][:1]:
            # Only the first clue to be blamed for a cause has a sentence.
            blamed = {template_of(c.node).id: c for c in case.clues if cause in c.causes}
            reason = next(each for each in reversed(case.reasons) if each.node in blamed)
            assert reason.node is not None
            clue = blamed[reason.node]
            title = naming.indexed(evidence.trace.titles[position], element.at)
            message = (
                f"{title} is {number(actual[element.at])}, but {number(true[element.at])} in "
                f"float64. {reason.lead} {reason.text}"
            )
            yield Finding(cause.value, message, clue.node.source, template_of(clue.node))


def _input_noise(evidence: Evidence, id: int) -> float:
    """An error as small as the rounding of the data itself. A result near 0 is all such noise."""
    graph = evidence.graph
    behind = [graph[each] for each in topological([id], lambda each: graph[each].args)]
    data = [node for node in behind if node.given and is_float(node.dtype)]
    sizes = [largest_finite(wide(evidence.trace.value(node.id).numpy())) for node in data]
    return _NOISE_UNITS * epsilon(graph[id].dtype) * max(sizes, default=0)


def _carried_state(trace: Trace) -> Iterator[tuple[int, int]]:
    """Each variable with its new value. JAX passes state in and returns it: `old + increment`."""
    graph = trace.graph
    yield from graph.updates.items()

    def bare(node: Node) -> Node:
        while has(node.op, Trait.CAST | Trait.IDENTITY):
            node = graph[node.args[0]]
        return node

    for id in graph.outputs if trace.dialect == "jax" else ():
        step = bare(graph[id])
        operands = [bare(graph[arg]) for arg in step.args if has(step.op, Trait.SUM)]
        like = [old for old in operands if old.op == "input" and old.type == graph[id].type]
        yield from ((old.id, id) for old in like[:1])


def _lost_updates(trace: Trace, survey: _Survey) -> Iterator[Finding]:
    for target, id in _carried_state(trace):
        if id not in survey.results:
            continue
        (new, true), old = survey.results[id], wide(trace.value(target).numpy())
        with np.errstate(all="ignore"):
            step = np.abs(true - old)
            # Below this, the increment is the float64 run's own noise.
            meant = np.isfinite(step) & (step > np.abs(old) * float(np.finfo(true.dtype).eps) * 512)
            lost = meant & (new == old) & (step < np.abs(old) * epsilon(trace.graph[id].dtype))
        if 2 * lost.sum() > meant.sum():
            node, at = trace.graph[id], element_at(trace.graph[id], int(np.argmax(lost))).at
            name = naming.call(trace.recording, trace.node(target))
            counts = f" in {int(lost.sum()):,} of {int(meant.sum()):,} elements"
            share = counts if lost.size > 1 else ""
            message = (
                f"the update of {name} is rounded away{share}: {number(old[at])} + "
                f"{number(true[at] - old[at])} is still {number(old[at])} in {node.dtype}. "
                f"Keep {name} in a wider dtype."
            )
            yield Finding("lost-update", message, node.source, node)


def _near_overflows(evidence: Evidence, survey: _Survey) -> Iterator[Finding]:
    for node, peak in survey.near:
        limit = float_limits(node.dtype)[2]
        message = (
            f"{naming.call(evidence.recording, node)} reaches {number(peak)}, {peak / limit:.0%} "
            f"of the largest {node.dtype}. Scale it down, or compute it in a wider dtype."
        )
        yield Finding("near-overflow", message, node.source, node)


def _grouped(findings: Sequence[Finding]) -> list[Finding]:
    """One finding for each code and place in the program."""
    groups: dict[object, list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.code, finding.source or id(finding)), []).append(finding)
    return [
        first
        if not rest
        else Finding(
            first.code, f"{first.message} ({len(rest) + 1} places)", first.source, first.node
        )
        for first, *rest in groups.values()
    ]
