"""What matters to an op that cannot be opened, found by running it on changed operands."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from graphloupe.diagnose.causes.case import Case, Clue, Trouble
from graphloupe.diagnose.causes.growth import explain_size
from graphloupe.diagnose.causes.zeros import explain_zero
from graphloupe.diagnose.search.evidence import element_at
from graphloupe.diagnose.wording import naming
from graphloupe.ir.dtypes import FLOAT64, cast
from graphloupe.record.diagnosis import Cause
from graphloupe.record.graph import Node
from graphloupe.record.notation import Array, epsilon, float_limits, is_float, number

_MOST_ELEMENTS = 1 << 24
_MOST_IN_A_WEIGHT = 1 << 16
_MOST_PROBES = 96
_MOST_WORK = 1 << 28
"""In all, the probes of one op may read about this many elements."""


class _Change(NamedTuple):
    """One way to change an operand, and what it shows if the result becomes finite."""

    apply: Callable[[Array, float], Array]
    """Takes the operand in float64, and a step that its own dtype can resolve."""
    cause: Cause
    fault: str


def _nudged(x: Array, step: float) -> Array:
    """Every element moved by a small amount of its own, which parts those that are equal."""
    return x * (1 - step * np.random.default_rng(0).uniform(0.5, 1, x.shape))


def _shrunk(x: Array, step: float) -> Array:
    return np.where(np.abs(x) > 10, np.sign(x) * (1 + np.log1p(np.abs(x)) / 100), x)


def _raised(x: Array, step: float) -> Array:
    return np.where((x != 0) & (np.abs(x) < 1e-3), np.sign(x) * 0.1, x)


_CHANGES = (
    _Change(
        lambda x, _: np.where(np.isinf(x), np.sign(x) * 50, x), Cause.INDETERMINATE, "infinite"
    ),
    _Change(lambda x, _: np.where(x == 0, 0.01, x), Cause.DIVISION_BY_ZERO, "0"),
    _Change(_nudged, Cause.DIVISION_BY_ZERO, "on a singular point"),
    _Change(_shrunk, Cause.OVERFLOW, "too large"),
    _Change(lambda x, _: np.abs(x), Cause.DOMAIN, "negative"),
    _Change(_raised, Cause.UNDERFLOW, "too small"),
    _Change(lambda x, _: np.clip(x, -0.9, 0.9), Cause.DOMAIN, "beyond ±1"),
)


class _Prober:
    """Runs one op, and says whether one element of its result is finite."""

    def __init__(self, case: Case, clue: Clue) -> None:
        self._native, self._element = case.evidence.native, clue.element
        node = self._native.node(clue.element.id)
        self._native.prefetch([node.id, *node.args])
        size = sum(math.prod(self._native.node(id).shape) for id in (node.id, *node.args))
        self.left = min(_MOST_PROBES, max(_MOST_WORK // size, 8))

    def mends(self, operands: dict[int, Array]) -> bool:
        if self.left <= 0:
            return False
        self.left -= 1
        try:
            result = self._native.recomputed(self._element.id, operands)
        except Exception:  # The op is the user's, and may refuse the changed operand in any way.
            return False
        return math.isfinite(result[self._element.at])

    def fewest(self, position: int, old: Array, new: Array) -> Array:
        """A short run of the changed positions that is enough, found by halving."""
        places = np.flatnonzero(old != new)
        while len(places) > 1:
            for half in np.array_split(places, 2):
                trial = old.copy()
                trial.flat[half] = new.flat[half]
                if self.mends({position: trial}):
                    places = half
                    break
            else:
                break
        return places


def probe(case: Case, clue: Clue) -> bool:
    """Blame the operand elements which, when changed, make a shut op's bad element finite."""
    evidence, clue = case.evidence, case.enclosing(clue)
    op, prober = evidence.whole(clue.node), _Prober(case, clue)
    if prober.mends({}):
        case.notes.append(f"Run again on the same operands, {op.label} gave a finite value.")
        return False
    nodes = [evidence.native.node(arg) for arg in op.args]
    # In a backward op the incoming gradient is the first operand, and the least likely at fault.
    order = sorted(range(len(nodes)), key=lambda at: nodes[at].phase == "backward")
    arrays = {
        at: np.array(evidence.tensor(nodes[at].id).numpy())
        for at in order
        if _can_change(nodes[at])
    }
    for change in _CHANGES:
        for position, old in arrays.items():
            with np.errstate(all="ignore"):
                step = max(16 * epsilon(old.dtype), 1e-3)
                new = cast(np.asarray(change.apply(cast(old, FLOAT64), step)), old.dtype)
            if (old != new).any() and prober.mends({position: new}):
                places = prober.fewest(position, old, new)
                _report(case, clue, position, places, float(new.flat[places[0]]), change)
                return True
    if prober.left > 0 and arrays and len(arrays) == sum(is_float(each.dtype) for each in nodes):
        case.notes.append(f"No small change to one operand of {op.label} made the element finite.")
    return False


def _can_change(operand: Node) -> bool:
    """Whether an operand may be copied to the host. A large weight never is."""
    most = _MOST_IN_A_WEIGHT if operand.is_state else _MOST_ELEMENTS
    return is_float(operand.dtype) and 0 < math.prod(operand.shape) <= most


def _report(
    case: Case, clue: Clue, position: int, places: Array, instead: float, change: _Change
) -> None:
    evidence = case.evidence
    op = evidence.whole(clue.node)
    operand = evidence.native.node(op.args[position])
    culprit = case.add(element_at(operand, int(places[0])), clue)
    value, cause = evidence.value(culprit.element), change.cause
    result = evidence.value(clue.element)
    if cause is Cause.OVERFLOW and not _may_overflow(value, result, op):
        cause = Cause.DOMAIN
    is_complex = bool(operand.attrs.get("complex"))
    name = case.element_name(culprit)
    kind = "zero-magnitude" if is_complex and change.fault == "0" else "probed"
    case.origin = clue
    case.trouble = Trouble(kind, op, position, {"fault": change.fault, "element": culprit.element})
    case.blame(clue, cause, f"{name} is {change.fault}")
    function = naming.function_name(op)
    if op.source and naming.sides(op.source):  # An operator has no name but its expression.
        function = op.source.expression
    case.what = f"{function} gave {number(result)}"
    if cause is Cause.OVERFLOW:
        case.what = f"{function} overflowed {op.dtype}"
    if op.phase == "backward":
        case.what = f"the gradient through {function} is {number(result)}"
        if cause is Cause.DIVISION_BY_ZERO and evidence.forward_is_finite(op):
            case.blame(clue, Cause.SINGULAR_GRADIENT)
    known = len(case.because)
    with case.digging():
        if value == 0:
            explain_zero(case, culprit)
        elif cause is Cause.OVERFLOW:
            explain_size(case, culprit)
    if len(case.because) == known:
        figure = "" if value == 0 else f" ({naming.figure(evidence, culprit.element)})"
        case.because.append(f"{name} is {change.fault}{figure}")
    others = f", and the like in {len(places) - 1:,} more places," if len(places) > 1 else ""
    text = f"With {naming.precise(instead)} there{others} it gives a finite value."
    case.say(clue, f"{function} fails because {name} is {number(value)}.", text)


def _may_overflow(operand: float, result: float, op: Node) -> bool:
    """Whether the result is Inf, or the operand's exponential is beyond the dtype."""
    return math.isinf(result) or abs(operand) > math.log(float_limits(op.dtype)[2])
