"""Fixes that use another formula for the same quantity, within the dtype's range and digits."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from graphloupe.diagnose.causes.case import Case
from graphloupe.diagnose.fixes.editing import (
    Proposal,
    around_operand,
    instruction,
    is_native,
    reassigning,
    repeats,
    written_nodes,
)
from graphloupe.diagnose.fixes.rewording import in_library
from graphloupe.diagnose.fixes.syntax import site_of
from graphloupe.diagnose.wording import naming
from graphloupe.diagnose.wording.printing import code
from graphloupe.record.diagnosis import Cause
from graphloupe.record.edits import Edit, Expression, ValueOf, X, apply
from graphloupe.record.graph import Graph, Node
from graphloupe.record.traits import Trait, has

_LINEAR_NEAR_ZERO = ("sin", "sinh", "tan", "tanh", "expm1", "log1p", "arcsin", "arctan", "arctanh")
_LONGEST_FORMULA = 8


def _out_of_range(case: Case, op: str) -> list[Node]:
    """The written nodes of this op that overflowed or underflowed."""
    blamed = (case.blamed(cause) for cause in (Cause.OVERFLOW, Cause.UNDERFLOW))
    found = [node for clue in blamed if clue for node in written_nodes(case, clue.node)[:1]]
    return [node for node in found if node.op == op]


def _along(axes: tuple[int, ...], node: Node) -> dict[str, Any]:
    """The option that reduces a node along these axes."""
    return {} if len(axes) == len(node.shape) else {"axis": axes[0] if len(axes) == 1 else axes}


def shifted_exponent(case: Case) -> Iterator[Proposal]:
    """Take each row's maximum off exponents whose exponentials are normalised later."""
    written = case.recording.written
    node = next((each for each in _out_of_range(case, "exp") if not in_library(each)), None)
    if node is None or (axes := _summed_axes(written, node)) is None:
        return
    along = _along(axes, node)
    peak = apply("max", X, **along, keepdims=True) if along else apply("max", X)
    if case.dialect in ("torch", "jax"):  # An imported gradient was made without the shift.
        peak = apply("stop_gradient", peak)
    shifted = apply("subtract", X, peak)
    farther = apply("subtract", shifted, 1)
    for near, far in zip(_shifts(case, node, shifted), _shifts(case, node, farther), strict=True):
        yield replace(near, cancels_out=True, farther=far.changes)


def _shifts(case: Case, node: Node, shifted: Expression) -> Iterator[Proposal]:
    """Shift the exponents where they are assigned, and else where they are raised."""
    written, purpose = case.recording.written, ": the shift cancels out"
    # In `s − log(Σ exp(s))` it cancels only if every reader of s sees it.
    scores = written[node.args[0]]
    source = scores.source if scores.args and len(written.users[scores.id]) > 1 else None
    if source is not None and (name := source.target):
        made = [each.id for each in repeats(written, scores) if each.phase == scores.phase]
        place = naming.place(source, node.source)
        text = f"After {place}, add {name} = {code(shifted, case.dialect, name)}{purpose}."
        site, edit = site_of(source), Edit(dict.fromkeys(made, shifted))
        added = site and reassigning(case, site.at(site.statement), name, shifted, purpose)
        yield replace(added or Proposal(text, source), edit=edit)
    yield around_operand(case, node, 0, shifted, purpose)


def _summed_axes(graph: Graph, node: Node) -> tuple[int, ...] | None:
    """The axes of the nearest sum of a node's elements, which may be weighted or masked first."""
    level = [node]
    for _ in range(4):
        level = [graph[id] for each in level for id in graph.users[each.id]]
        for each in level:
            if each.op in ("sum", "mean") and each.phase == node.phase and _normalises(graph, each):
                return tuple(each.attrs["axis"])
        level = [each for each in level if each.shape == node.shape]
    return None


def _normalises(graph: Graph, total: Node) -> bool:
    """Whether a sum soon becomes a divisor or is logged, as it must for a shift to cancel."""
    level = [total]
    for _ in range(4):
        read = {each.id for each in level}
        level = [graph[id] for each in level for id in graph.users[each.id]]
        level = [each for each in level if each.phase == total.phase]
        for each in level:
            is_divisor = each.op == "divide" and each.args[1] in read
            if is_divisor or each.op in ("reciprocal", "log", "power"):
                return True
    return False


def sum_of_logs(case: Case) -> Iterator[Proposal]:
    """Write log(prod(x)) as sum(log(x)), which stays in the dtype's range far longer."""
    written = case.recording.written
    readers = [written[id] for each in _out_of_range(case, "prod") for id in written.users[each.id]]
    if (node := next((each for each in readers if each.op == "log"), None)) is None:
        return
    values = {
        each.id: apply("sum", apply("log", ValueOf(product.args[0])), **product.attrs)
        for each in repeats(written, node)
        if (product := written[each.args[0]]).op == "prod"
    }
    text = "take the sum of the logarithms, in place of the logarithm of the product"
    yield Proposal(instruction(case, node.source, text), node.source, Edit(values))


def removable_zero(case: Case) -> Iterator[Proposal]:
    """Move x off 0 in a quotient such as sin(x) / x, whose limit an epsilon below would make 0."""
    evidence, origin = case.evidence, case.origin
    if origin.node.op != "divide" or origin.node.phase != "forward" or not is_native(case):
        return
    operands = evidence.operands(origin.element)
    if any(map(evidence.value, operands)):
        return
    above, below = (_pointwise_behind(case.recording.written, each.id) for each in operands)
    shared = above.keys() & below.keys()
    curved = (each for id, each in (above | below).items() if id not in shared)
    if not any(each.op in _LINEAR_NEAR_ZERO for each in curved):
        return
    for clue in case.clues:
        name = naming.quote(case.recording, clue.node) or ""
        if clue.node.id not in shared or not name.isidentifier() or evidence.value(clue.element):
            continue
        site = site_of(clue.node.source) if clue.node.args else None
        shifted, purpose = apply("add", X, 1e-6), ", so that the quotient keeps its limit"
        if added := site and reassigning(case, site.at(site.statement), name, shifted, purpose):
            yield replace(added, changes_maths=True)


def _pointwise_behind(graph: Graph, id: int) -> dict[int, Node]:
    """The nodes from which a value is computed element by element, a few steps back."""
    found, level = dict[int, Node](), [graph[id]]
    for _ in range(_LONGEST_FORMULA):
        found |= {each.id: each for each in level}
        passing = (each for each in level if has(each.op, Trait.ELEMENTWISE | Trait.LAYOUT))
        level = [graph[arg] for each in passing for arg in each.args if arg not in found]
    return found


def two_pass_variance(case: Case) -> Iterator[Proposal]:
    """Write mean(x²) − mean(x)², which cancels, as mean((x − mean(x))²), which does not."""
    clue = case.blamed(Cause.CANCELLATION)
    nodes = written_nodes(case, clue.node) if clue else []
    written = case.recording.written
    if not nodes or (found := _one_pass(written, nodes[0])) is None:
        return
    values = {
        each.id: apply("var", ValueOf(match[0].id), **match[1].attrs)
        for each in repeats(written, nodes[0])
        if (match := _one_pass(written, each))
    }
    source, (x, average) = nodes[0].source, found
    options = _along(average.attrs["axis"], x)
    if average.attrs["keepdims"]:
        options["keepdims"] = True
    new = code(apply("var", X, **options), case.dialect, naming.quote(case.recording, x) or "x")
    old = source.expression if source else "mean(x²) − mean(x)²"
    text = f"write {new} in place of {old}: it subtracts the mean first"
    yield Proposal(instruction(case, source, text), source, Edit(values))


def _one_pass(graph: Graph, node: Node) -> tuple[Node, Node] | None:
    """For mean(x²) − mean(x)², the nodes x and mean(x²)."""

    def squared(id: int) -> Node | None:
        each = graph[id]
        by_itself = each.op == "multiply" and _same(graph, *each.args)
        by_power = each.op == "power" and graph[each.args[1]].attrs.get("written") == 2
        return graph[each.args[0]] if each.op == "square" or by_itself or by_power else None

    if node.op != "subtract" or graph[node.args[0]].op != "mean":
        return None
    average, mean = graph[node.args[0]], squared(node.args[1])
    x = squared(average.args[0])
    if x is None or mean is None or mean.op != "mean" or mean.args != (x.id,):
        return None
    return (x, average) if mean.attrs == average.attrs else None


def _same(graph: Graph, a: int, b: int) -> bool:
    first, second = graph[a], graph[b]
    return a == b or (
        first.op == second.op == "mean" and (first.args, first.attrs) == (second.args, second.attrs)
    )
