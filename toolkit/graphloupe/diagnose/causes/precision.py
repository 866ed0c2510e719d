"""Whether rounding put a value on or across a singular point, and at which node it did."""

from __future__ import annotations

import numpy as np

from graphloupe.diagnose.causes.case import Case, Clue
from graphloupe.diagnose.causes.growth import follow_size
from graphloupe.diagnose.causes.masks import through_copies
from graphloupe.diagnose.search.evidence import Element, Evidence, spread
from graphloupe.diagnose.search.shadow import Real, as_decimal, real, reals
from graphloupe.diagnose.wording import naming
from graphloupe.ir.op import OPS
from graphloupe.ops.primitives.elementwise import Elementwise
from graphloupe.record.diagnosis import Cause, lost_literal
from graphloupe.record.graph import topological
from graphloupe.record.notation import epsilon, is_float, number
from graphloupe.record.traits import Trait, has

_DEEPEST = 200
_MOST_TERMS = 4096
_MOST_SEARCHED = 24
_SATURATING = ("tanh", "sigmoid", "erf")
_LINEAR = ("astype", "negative", "multiply", "divide", "square", "absolute")


def check_rounding(case: Case, clue: Clue, edge: float, inward: int = 0) -> bool:
    """Blame rounding if, in wider arithmetic, the element is clear of the singular point `edge`.

    With `inward` +1 or −1, the edge is a domain's, and the good side is above or below it.
    """
    evidence = case.evidence
    if not is_float(clue.node.dtype) or _meets_its_copy(evidence, clue):
        return False
    true = evidence.shadow.element(*clue.element)
    if true is None or not abs(true) < np.inf:
        return False
    actual = real(evidence.value(clue.element))
    if true == actual == edge:
        return _check_saturation(case, clue)
    if inward and actual != edge:
        # The wide run rounds too, so it may overstep the edge by a far smaller amount.
        if (edge - true) * inward > abs(actual - edge) / 512:
            return False
    elif abs(true - edge) <= _scale(evidence, clue.element) * epsilon(clue.node.dtype) * 1e-6:
        # That is the wide run's own noise, unless it is the tail of a function that saturated.
        sides = evidence.terms(clue.element).elements(lambda values: abs(values) == 1, 2)
        if sum(evidence.node(each).op in _SATURATING for each in sides) != 1:
            return False
    _locate(case, clue, true)
    return True


def _meets_its_copy(evidence: Evidence, clue: Clue) -> bool:
    """Whether a difference is 0 because the call was given the very value that it also computes.

    A wide run recomputes only one side, and would take that side's rounding for a true gap.
    """
    if not evidence.opened or clue.node.op != "subtract" or evidence.value(clue.element) != 0:
        return False
    sides = [through_copies(evidence, each) for each in evidence.operands(clue.element)]
    given = [each for each in sides if evidence.node(each).is_data]
    if len(given) != 1 or abs(evidence.value(given[0])) in (0, 1):  # Those are saturation's ends.
        return False
    graph = evidence.native.graph
    [computed] = (evidence.whole(evidence.node(each)) for each in sides if each not in given)
    return given[0].id not in topological([computed.id], lambda id: graph[id].args)


def _check_saturation(case: Case, start: Clue) -> bool:
    """sigmoid(50) is 1 in float64 too, though in truth it never gets there. That is rounding."""
    evidence = case.evidence
    difference = evidence.value(start.element) == 0 and _is_sum(evidence, start.element)
    sides = [start.element]
    if difference:
        sides = evidence.terms(start.element).elements(lambda values: values != 0, 2)
    found = [path for side in sides if (path := _to_saturation(evidence, side))]
    if len(found) != 1:  # Two sides that both saturate may well be truly equal.
        return False
    [path] = found
    clue = case.extend(path if difference else path[1:], start)
    formula, value = naming.formula(evidence, clue.element), naming.figure(evidence, clue.element)
    case.blame(clue, Cause.ROUNDING, f"{formula} → {value}")
    follow_size(case, clue)
    case.because.append(f"{case.call(clue)} saturated at {value}")
    text = f"{naming.sentence(formula)} is not {value}, but rounds to it even in float64."
    case.say(clue, f"{case.call(clue)} saturated.", text)
    if difference:
        formula = naming.formula(evidence, start.element)
        case.blame(start, Cause.CANCELLATION, f"{formula} = 0")
        case.say(start, "A subtraction cancelled its digits.", f"{formula} left exactly 0.")
    return True


def _to_saturation(evidence: Evidence, element: Element) -> list[Element]:
    """The path to a nearby node that swallowed a non-zero operand whole; empty if there is none."""
    paths = [[element]]
    for path in paths:  # It grows as it is read: a breadth-first search.
        node, terms = evidence.node(path[-1]), evidence.terms(path[-1])
        if not node.args or not is_float(node.dtype) or terms.how == "opaque":
            continue
        if _saturates(evidence, path[-1]):
            return path
        # The norm of a saturated value times a unit vector is 1 for the same reason.
        in_a_norm = node.op in ("sqrt", "sum") and "norm" in naming.function_name(node)
        linear = terms.how in ("copy", "pick") or node.op in _LINEAR or in_a_norm
        if linear and len(paths) < _MOST_SEARCHED:
            value = evidence.value(path[-1])
            wanted = (lambda v, v0=value: v == v0) if terms.how == "pick" else np.isfinite
            paths += [[*path, each] for each in terms.elements(wanted, 1)]
    return []


def _saturates(evidence: Evidence, element: Element) -> bool:
    terms, op = evidence.terms(element), OPS[evidence.node(element).op]
    if _is_sum(evidence, element) and terms.how != "dot":
        sizes = np.abs(terms.summands())
        if not len(sizes) or abs(evidence.exact(element)) != sizes.max():
            return False
        zeros = terms.elements(lambda values: values == 0, 4)
        absorbed = np.count_nonzero(sizes) > 1 and sizes.sum() == sizes.max()
        return bool(absorbed or (sizes.max() and any(map(evidence.underflowed, zeros))))
    # A smooth function that does not move when its operand does has run out of digits.
    if not (
        isinstance(op, Elementwise) and op.typing == "float" and op.arity == 1 and op.gradients
    ):
        return False
    operand = terms.operands[0].values
    moved = evidence.exact(element, [operand * 1.01])
    return bool(np.isfinite(operand[0]) and operand[0] and float(moved) == evidence.value(element))


def _scale(evidence: Evidence, element: Element) -> float:
    """The size of what went into an element. The wide run's own noise is a tiny part of that."""
    terms = evidence.terms(element)
    if not _is_sum(evidence, element):
        return 0.0
    return float(np.max(np.abs(terms.summands()), initial=0))


def _is_sum(evidence: Evidence, element: Element) -> bool:
    op = evidence.node(element).op
    return has(op, Trait.SUM) or evidence.terms(element).how in ("add", "dot")


def _locate(case: Case, start: Clue, true: Real) -> None:
    """Walk down the operand that carries the error, to the node that made it."""
    evidence, clue, cancelled = case.evidence, start, None
    for _ in range(_DEEPEST):
        if cancelled is None and _cancels(evidence, clue.element):
            cancelled = clue
        if (carrier := _carrier(evidence, clue.element)) is None:
            break
        clue = case.across_loops(case.add(carrier, clue))

    dtype = clue.node.dtype
    shown = _apart(evidence.shadow.element(*clue.element), evidence.value(clue.element))
    case.blame(clue, Cause.ROUNDING, f"{shown[0]} → {shown[1]}")
    if abs(evidence.value(clue.element)) == 1:
        follow_size(case, clue)
    if evidence.lost(clue.element):
        case.blame(clue, Cause.LOST_CONSTANT)
        case.say(clue, "A literal was lost.", lost_literal(clue.node, clue.element.at) + ".")
    elif cancelled is None or evidence.value(cancelled.element) == 0:
        # Where a difference is merely noise, no one rounding is worth naming.
        name = "a literal" if clue.node.op == "constant" else case.call(clue)
        text = f"{shown[0]} became {shown[1]} in {dtype}."
        if clue.node.op in _SATURATING and abs(evidence.value(clue.element)) == 1:
            text = f"{naming.formula(evidence, clue.element)} saturated: {text}"
        case.say(clue, f"{name} was rounded.", text)

    truth, got = _apart(true, evidence.value(start.element))
    if cancelled is None:
        case.because.append(f"{dtype} rounding made it {got} rather than {truth}")
        return
    wanted = evidence.shadow.element(*cancelled.element)
    formula = naming.formula(evidence, cancelled.element, 8)
    result = naming.figure(evidence, cancelled.element)
    case.blame(cancelled, Cause.CANCELLATION, f"{result}, not {number(wanted)}")
    case.because.append(_loss_of_digits(case, cancelled, clue, shown))
    text = f"{naming.sentence(formula)} gave {result}; with more precision it is {number(wanted)}."
    case.say(cancelled, "A subtraction cancelled its digits.", text)


def _loss_of_digits(case: Case, cancelled: Clue, root: Clue, shown: tuple[str, str]) -> str:
    """The cause of a cancellation: the one rounding that left exactly 0, if there is such a one."""
    evidence, node = case.evidence, root.node
    if evidence.value(cancelled.element) == 0:
        if node.op == "constant" and not node.shape and evidence.value(root.element):
            return f"the literal {shown[0]} is {shown[1]} in {node.dtype}"
        if node.op in _SATURATING and abs(evidence.value(root.element)) == 1:
            return f"{naming.formula(evidence, root.element)} rounds to {shown[1]} in {node.dtype}"
    return f"{case.call(cancelled)} lost its digits to cancellation"


def _apart(true: Real | None, actual: float) -> tuple[str, str]:
    """Two numbers, with just enough digits to show how far apart they are."""
    true = real(actual) if true is None else true
    size, gap = max(abs(true), abs(actual)), abs(true - actual)
    digits = max(3, int(np.log10(float(size / gap))) + 2) if 0 < gap < np.inf else 3
    if digits > 16:
        return f"{as_decimal(true):.21g}", number(actual, 17)
    return number(true, digits), number(actual, digits)


def _cancels(evidence: Evidence, element: Element) -> bool:
    """Whether a sum is tiny beside its terms, and wrong in its first digit."""
    true, actual = evidence.shadow.element(*element), evidence.value(element)
    if true is None or not _is_sum(evidence, element):
        return False
    size = max(abs(true), abs(actual))
    return bool(size * 16 <= _scale(evidence, element) and abs(true - actual) * 2 >= abs(true))


def _carrier(evidence: Evidence, element: Element) -> Element | None:
    """The operand element whose error does most harm here; None if this node's rounding does."""
    terms, shadow = evidence.terms(element), evidence.shadow
    true, exact = shadow.element(*element), evidence.exact(element)
    if (
        true is None
        or terms.how == "opaque"
        or abs(exact - true) <= abs(exact - evidence.value(element))
    ):
        return None
    best, most = None, real(0)
    values = [operand.values for operand in terms.operands]
    for position, operand in enumerate(terms.operands):
        if not is_float(operand.node.dtype) or not 0 < len(operand.values) <= _MOST_TERMS:
            continue
        for term in spread(np.arange(len(operand.values)), 32):
            mended = reals(values[position]).copy()
            mended[term] = shadow.element(*operand.element(term)) or 0
            trial = [*values[:position], mended, *values[position + 1 :]]
            if (effect := abs(evidence.exact(element, trial) - exact)) > most:
                best, most = operand.element(term), effect
    return best
