"""Fixes that keep an operand away from where its op fails: bounds and epsilons."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from graphloupe.diagnose.causes.case import Case
from graphloupe.diagnose.causes.masks import is_count, is_parameter
from graphloupe.diagnose.fixes.editing import (
    Proposal,
    around_operand,
    around_part,
    at_its_source,
    is_native,
    retyping,
    retyping_all,
    written_nodes,
)
from graphloupe.diagnose.fixes.literals import small_literal
from graphloupe.diagnose.fixes.positive import made_positive
from graphloupe.diagnose.fixes.rewording import in_library, part_for, typed_operand
from graphloupe.diagnose.fixes.syntax import is_literal, is_variable, site_of
from graphloupe.diagnose.search.evidence import Element, reads_data
from graphloupe.diagnose.wording import naming
from graphloupe.diagnose.wording.printing import atom, code, typed
from graphloupe.ir.dtypes import cast
from graphloupe.ir.op import OPS
from graphloupe.record.diagnosis import Cause
from graphloupe.record.edits import Expression, Named, X, apply
from graphloupe.record.graph import Node, topological
from graphloupe.record.notation import DType, epsilon, float_limits, is_float
from graphloupe.record.source import Source
from graphloupe.record.traits import Trait, has

_USUAL_EPSILON = 1e-6
_USUAL_CAP = 10
_DEEPEST = 8
_MANY = 8
_AT_AN_EDGE = ("zero-magnitude", "probed")


def off_the_edge(case: Case) -> Iterator[Proposal]:
    """Keep an operand inside its domain, or away from its pole."""
    hazard = case.evidence.hazard(case.origin.element)
    nodes = written_nodes(case, case.origin.node)
    if hazard is None or hazard.cause == Cause.INDETERMINATE or Cause.LOST_CONSTANT in case.causes:
        return
    if not nodes or not nodes[0].args or not is_float(nodes[0].dtype):
        return
    node, backward = nodes[0], case.origin.node.phase == "backward"
    position = int(node.op == "divide") if backward else hazard.blame[0]
    operand = case.recording.written[node.args[position]]
    divides = (node.op, position) in (("divide", 1), ("reciprocal", 0), ("power", 0))
    if divides and (from_one := _counted_from_one(case, node, position)):
        yield from_one
        return
    counted = _less_a_correction(case, operand)
    if divides and (is_count(case.evidence, counted) or _is_length(case, node, counted)):
        yield around_operand(case, node, position, apply("maximum", X, 1), changes_maths=True)
    if (node.op, position) == ("divide", 1) and _is_unscorable(case, operand):
        yield _left_out(case, node)
    if not reads_data(case.recording.written, operand.id):
        # Sizes and literals alone put it there, and no epsilon added to a tensor makes that right.
        yield from _floored_number(case, node, position) if divides else ()
        return
    domain = getattr(OPS[node.op], "domain", None)
    low, high = domain or (0, math.inf)
    outside = hazard.cause == Cause.DOMAIN
    # Clipping away what only rounding put outside leaves the exact result as it is.
    exact = outside and Cause.ROUNDING in case.causes
    # Values that are truly outside more often mean a bug upstream, which a clip would only hide.
    suspect = outside and not exact
    caveat = ", but only if values outside the domain are to be expected" if suspect else ""

    def propose(new: Expression, changes_maths: bool = True) -> Proposal:
        proposal = around_operand(case, node, position, new, caveat, changes_maths=changes_maths)
        return replace(proposal, moves_data=not backward and _is_given_data(case, operand))

    margin = _margin(node.dtype)
    if math.isfinite(high):
        if outside:
            yield propose(_clipped(low, high, node.dtype), not exact)
        yield propose(_clipped(low + margin, high - margin, node.dtype))
        return
    tiny = small_literal(node.dtype) if low == 0 else margin
    if suspect and low <= 0 and is_native(case):
        yield from made_positive(case, node, position)
    stats = case.evidence.stats(case.origin.node)
    if suspect and _MANY <= stats.size == stats.nan:
        return  # A bound would leave nothing of the values.
    # A difference that is 0 now may round to below 0 next time, where an added epsilon is no help.
    may_cross = operand.op == "subtract" and domain is not None and low == 0
    if outside:
        yield propose(apply("maximum", X, low), not exact)
    if outside or may_cross:
        has_pole = node.op not in ("sqrt", "power")  # A root of 0 is 0, which rewards nothing.
        milder = propose(apply("maximum", X, low + tiny * 100)) if suspect and has_pole else None
        yield replace(propose(apply("maximum", X, low + tiny)), milder=milder)
        return
    # A tiny epsilon may leave an enormous gradient, which a larger one does not.
    for size in (tiny, _USUAL_EPSILON) if is_native(case) and tiny < _USUAL_EPSILON else (tiny,):
        shifted = apply("add", X, size)
        is_norm = node.source and node.source.caller and _never_negative(case, operand)
        shift = "maximum" if is_norm and divides else "add"
        near, far = (propose(apply(shift, X, each)) for each in (size, size * 100))
        shifts = [_with_farther(case, near, far)]
        if operand.op == "sqrt":
            # Under the root, an epsilon also keeps the root's own gradient finite.
            by_hand = operand.source is not None and not in_library(operand)
            under = around_operand(case, operand, 0, shifted, changes_maths=True)
            shifts.insert(0 if by_hand else 1, under)
        yield from shifts
        for root in (operand, node):
            yield from _under_the_root(case, root, size)


def _is_unscorable(case: Case, divisor: Node) -> bool:
    """Whether a few zeros of the data make the loss infinite, so that an epsilon makes it huge."""
    evidence, onward = case.evidence, case.origin.ancestry()
    if not is_native(case) or case.symptom.node.shape or case.causes != [Cause.DIVISION_BY_ZERO]:
        return False
    stays_infinite = all(math.isinf(evidence.value(clue.element)) for clue in onward)
    stats = evidence.stats(case.origin.node)
    return stays_infinite and stats.nan + stats.inf < stats.size and _is_given_data(case, divisor)


def _left_out(case: Case, quotient: Node) -> Proposal:
    """Make a quotient 0 where its divisor is, and its gradient too."""
    infinity = Named(math.inf, "torch.inf" if case.dialect == "torch" else "jnp.inf")
    divisor = apply("where", Named(None, "{x} != 0"), X, infinity)
    purpose = ", so that the zeros, which it cannot score, count as 0"
    return around_operand(case, quotient, 1, divisor, purpose, changes_maths=True)


def _with_farther(case: Case, near: Proposal, far: Proposal) -> Proposal:
    """Pair a bound on data with a wider one, if no layer stands between the data and the loss."""
    onward = (clue.node for clue in case.origin.ancestry() if clue.node.phase == "forward")
    is_direct = not any(node.op in ("matmul", "conv2d", "foreign") for node in onward)
    return replace(near, farther=far.changes) if near.moves_data and is_direct else near


def _less_a_correction(case: Case, divisor: Node) -> Node:
    """The n of a divisor n − 1; any other divisor itself."""
    graph, node = case.recording.written, divisor
    while has(node.op, Trait.CAST | Trait.LAYOUT):
        node = graph[node.args[0]]
    corrected = node.op == "subtract" and graph[node.args[1]].attrs.get("written") == 1
    return graph[node.args[0]] if corrected else divisor


def _counted_from_one(case: Case, node: Node, position: int) -> Proposal | None:
    """For a bias correction 1 − β ** t at t = 0, count the steps from 1. No epsilon mends that."""
    found = typed_operand(case.recording, node, position) if is_native(case) else None
    divisor = found and (found[1].definition() or found[1])
    match divisor and divisor.code:
        case ast.BinOp(ast.Constant(1), ast.Sub(), ast.BinOp(_, ast.Pow(), exponent)) if divisor:
            count = divisor.text_of(exponent)
        case _:
            return None
    if Cause.ROUNDING in case.causes or not is_variable(exponent):
        return None
    powers = [
        (divisor.at(each), divisor.at(each).replacing(each.right, f"{count} + 1"))
        for each in ast.walk(divisor.function)
        if isinstance(each, ast.BinOp) and isinstance(each.op, ast.Pow)
        if divisor.text_of(each.right) == count
    ]
    wording = f"write ({count} + 1) in place of each exponent {count}, so that steps count from 1"
    return retyping_all(case, powers, wording)


def _floored_number(case: Case, node: Node, position: int) -> Iterator[Proposal]:
    """Floor a Python number that divides: a count of steps at 1, a temperature just above 0."""
    found = typed_operand(case.recording, node, position) if is_native(case) else None
    divisor = case.recording.written[node.args[position]]
    if found is None or is_literal(found[1].code) or not divisor.literal:
        return
    is_whole = isinstance(divisor.attrs.get("written"), int)
    floor = typed(1 if is_whole else max(small_literal(node.dtype), _USUAL_EPSILON))
    floored = Named(None, f"max({found[1].text}, {floor})")
    yield replace(around_part(case, *found, floored), changes_maths=True)


def _is_given_data(case: Case, node: Node) -> bool:
    """Whether a value is made with no weight, so that no training can move it."""
    graph = case.recording.written
    behind = (graph[id] for id in topological([node.id], lambda id: graph[id].args))
    return not any(is_parameter(case.evidence, each) for each in behind if each.given)


def _margin(dtype: DType) -> float:
    """The smallest power of ten that is not lost beside 1."""
    return float(f"1e{math.ceil(math.log10(epsilon(dtype)))}")


def _never_negative(case: Case, node: Node) -> bool:
    return (case.evidence.trace.value(node.id).stats().min or 0) >= 0


def _is_length(case: Case, quotient: Node, divisor: Node) -> bool:
    """Whether the user's divisor is a tensor of integers that count up from 0."""
    while has(divisor.op, Trait.CAST | Trait.LAYOUT):
        divisor = case.recording.written[divisor.args[0]]
    is_tensor = divisor.op != "constant" or bool(divisor.shape)
    whole = is_tensor and divisor.dtype.kind in "iu" and not in_library(quotient)
    return whole and _never_negative(case, divisor)


def _under_the_root(case: Case, node: Node, size: float) -> Iterator[Proposal]:
    """Write a norm or a standard deviation as a root, so that an epsilon can go under it."""
    site = site_of(node.source) if is_native(case) else None
    if site is None or site.callee not in ("norm", "vector_norm", "std") or not site.operands:
        return
    data, *rest = map(site.text_of, site.operands)
    options = {key: site.text_of(value) for key, value in site.keywords.items()}
    if site.callee == "std":
        before, _, after = site.text.rpartition("std(")
        inner = f"{before}var({after}"
    elif {*rest[:1], options.pop("ord", "2"), options.pop("p", "2")} <= {"2", "None"}:
        along = [*rest[1:], *(f"{key}={value}" for key, value in options.items())]
        inner = f"({atom(data)} ** 2).sum({', '.join(along)})"
    else:
        return
    root = code(apply("sqrt", apply("add", X, size)), case.dialect, inner)
    yield retyping(case, site, root, changes_maths=True)


def inside_the_support(case: Case) -> Iterator[Proposal]:
    """Keep what is passed to a library function off the 0 or the ±1 at which it failed."""
    node = case.origin.node
    poles = {Cause.DIVISION_BY_ZERO, Cause.SINGULAR_GRADIENT, Cause.ROUNDING}
    if Cause.DIVISION_BY_ZERO in case.origin.causes and (site := site_of(node.source)):
        match site.code:  # A quotient that is more than one op of ours, as a complex one is.
            case ast.BinOp(_, ast.Div(), divisor) if case.trouble is not None:
                shifted = apply("add", X, max(small_literal(node.dtype), _USUAL_EPSILON))
                yield replace(
                    around_part(case, site, site.at(divisor), shifted), changes_maths=True
                )
    called = site_of(node.source and node.source.caller)
    if not is_native(case) or not (in_library(node) or called):
        return
    has_own_fix = case.trouble is not None and case.trouble.kind not in _AT_AN_EDGE
    if has_own_fix or Cause.ALL_MASKED in case.causes or naming.optimizer(node.source):
        return
    for element in _given_at_an_edge(case) if poles.intersection(case.causes) else ():
        given = case.evidence.node(element)
        positive, margin = _never_negative(case, given), _margin(given.dtype)
        least = max(small_literal(given.dtype), _USUAL_EPSILON)
        if case.evidence.value(element):
            gaps = (margin, min(margin * 100, 0.25))
            bounds = [_clipped(gap if positive else gap - 1, 1 - gap, given.dtype) for gap in gaps]
        else:
            bounds = [
                apply("maximum" if positive else "add", X, gap) for gap in (least, least * 100)
            ]
        for near, far in zip(*(_passed_as(case, given, each) for each in bounds), strict=True):
            yield _with_farther(case, near, far)


def _passed_as(case: Case, given: Node, new: Expression) -> list[Proposal]:
    """Change a library function's argument where it is passed, or else where it is made."""
    source = case.origin.node.source
    site = site_of(source and source.caller) or site_of(source)
    made, found = site_of(given.source) if given.args else None, []
    if site and (part := part_for(case.recording, site, given)):
        found.append(around_part(case, site, part, new))
    if made is not None and isinstance(made.code, ast.expr):
        found.append(retyping(case, made, code(new, case.dialect, made.text)))
    is_data = _is_given_data(case, case.evidence.whole(given))
    return [replace(each, changes_maths=True, moves_data=is_data) for each in found]


def without_the_poles(case: Case) -> Iterator[Proposal]:
    """Leave data of 0 or 1 out of a log-likelihood, if no bound can keep it in."""
    site = site_of(case.origin.node.source) if is_native(case) else None
    if site is None or site.callee not in ("log", "log_prob") or not site.operands:
        return
    given = {case.evidence.value(clue.element) for clue in case.clues if clue.node.is_data}
    for element in _given_at_an_edge(case) if site.callee == "log_prob" else ():
        passed = case.evidence.node(element)  # The user's code may have computed it from the data.
        if _is_given_data(case, passed) and naming.quote(case.recording, passed):
            given.add(case.evidence.value(element))
    pole = 1 if site.callee == "log_prob" and 0 not in given else 0
    if Cause.DIVISION_BY_ZERO in case.origin.causes and pole in given:
        data = site.at(site.operands[-1])
        keep = Named(None, f"{atom(data.text)} != {pole}")
        inside = code(apply("where", keep, X, 0.5), case.dialect, data.text)
        new = code(apply("where", keep, X, 0), case.dialect, site.replacing(data.code, inside))
        purpose = f", so that the {('zeros', 'ones')[pole]}, which it cannot score, are left out"
        yield retyping(case, site, new, purpose, changes_maths=True)


def _given_at_an_edge(case: Case) -> list[Element]:
    """Elements that reached the origin from outside its line's call, and are 0 or ±1."""
    evidence, source = case.evidence, case.origin.node.source
    level, found = [case.origin.element], dict[int, Element]()
    if case.trouble is not None and case.trouble.facts.get("fault") == "0":
        return [case.trouble.facts["element"]]  # Probing has found it.
    for _ in range(_DEEPEST):
        operands = [operand for each in level for operand in evidence.terms(each).operands]
        level = []
        for operand in (each for each in operands if len(each.values)):
            if _is_within(operand.node, source):
                level.append(operand.element())
            elif _is_forward_float(operand.node) and abs(operand.values[0]) in (0, 1):
                found.setdefault(operand.node.id, operand.element())
    return list(found.values())[:2]


def _is_within(node: Node, source: Source | None) -> bool:
    """Whether a node is made by the same call, on a line of the user's, as this source."""
    if node.is_data or node.source is None or source is None:
        return False
    return node.source.caller == source.caller if source.caller else node.source == source


def _is_forward_float(node: Node) -> bool:
    return node.phase == "forward" and node.op != "constant" and is_float(node.dtype)


def _clipped(low: float, high: float, dtype: DType) -> Expression:
    # The bounds as the dtype holds them, or float64 would judge a different clip.
    held = cast(np.array([low, high], float), dtype).astype(float).tolist()
    return apply("clip", X, Named(held[0], typed(low)), Named(held[1], typed(high)))


def capped_exponent(case: Case) -> Iterator[Proposal]:
    """Cap an exponent: the usual cure for a log-variance or a log-ratio that runs away."""
    raised = next((clue for clue in (case.origin, *case.swollen) if clue.node.op == "exp"), None)
    nodes = written_nodes(case, raised.node) if raised else []
    if not nodes or Cause.OVERFLOW not in case.origin.causes or (node := nodes[0]).op != "exp":
        return
    found = typed_operand(case.recording, node, 0)
    if in_library(node) and not found:
        return
    # Even the square of the result, which a gradient may hold, stays in range.
    cap = 5 * int(math.log(float_limits(node.dtype)[2]) / 10)
    for size in (cap, _USUAL_CAP) if is_native(case) and cap > _USUAL_CAP else (cap,):
        yield around_operand(case, node, 0, apply("minimum", X, size), changes_maths=True)
    if found and is_native(case):  # A log-variance has other readers, which must see the cap too.
        names = [each for each in ast.walk(found[1].code) if isinstance(each, ast.Name)]
        if len(names) == 1:
            yield from at_its_source(case, found[1].at(names[0]), apply("minimum", X, _USUAL_CAP))
