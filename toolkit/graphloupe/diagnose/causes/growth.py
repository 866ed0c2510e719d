"""Why an element is huge: its growth within the call."""

from __future__ import annotations

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from graphloupe.diagnose.causes.case import Case, Clue, Trouble
from graphloupe.diagnose.causes.recurrence import follow_carry, is_carry
from graphloupe.diagnose.search.evidence import Element, Evidence
from graphloupe.diagnose.search.route import magnitude
from graphloupe.diagnose.search.unrolling import Instance
from graphloupe.diagnose.wording import naming, places
from graphloupe.record.diagnosis import Cause
from graphloupe.record.graph import Node
from graphloupe.record.notation import counted, number

_ORDINARY = 10.0
_LONGEST_TRAIL = 20_000
_SHORTEST_FOLD = 5
_MOST_LOOPS = 8
_EXPONENTIALS = ("exp", "exp2", "expm1", "sinh", "cosh")


def dominant(
    evidence: Evidence, element: Element, *, small: bool = False
) -> tuple[Element, bool] | None:
    """The operand element that most makes this one large (or small), and whether by being small."""
    node, terms = evidence.node(element), evidence.terms(element)
    operands = [operand for operand in terms.operands if len(operand.values)]
    if not operands or terms.how == "opaque":
        return None
    if terms.how == "dot":
        with np.errstate(all="ignore"):
            term = np.argmax(np.abs(operands[0].values * operands[1].values))
        sizes = [abs(operand.values[term]) for operand in operands]
        return operands[int(np.argmin(sizes) if small else np.argmax(sizes))].element(term), small
    if terms.how == "pick":
        value = evidence.value(element)
        equal = terms.elements(lambda values: values == value, 1)
        return (equal[0], small) if equal else None
    if node.op in ("divide", "reciprocal"):
        product = math.prod(abs(operand.values[0]) for operand in operands)
        if node.op == "reciprocal" or (product > 1 if small else product < 1):
            return operands[-1].element(), not small
        return operands[0].element(), small
    if node.op == "power":
        base, exponent = (operand.values[0] for operand in operands)
        if abs(exponent) <= max(abs(base), _ORDINARY):
            return operands[0].element(), small != (exponent < 0)
        return operands[1].element(), False
    least = small and (terms.how == "multiply" or node.op == "multiply")
    choose = np.argmin if least else np.argmax
    picks = [(operand, choose(np.abs(operand.values))) for operand in operands]
    operand, term = picks[int(choose([abs(each.values[term]) for each, term in picks]))]
    return operand.element(term), small and node.op not in _EXPONENTIALS


def explain_size(case: Case, start: Clue) -> None:
    """Say where a huge element got its size."""
    trail, small = _trail(case, start)
    for _ in range(_MOST_LOOPS):
        if not is_carry(trail[-1]):
            break
        if (landing := follow_carry(case, trail, small=small)) is None:
            return
        trail, small = _trail(case, landing, small=small)
        trail.insert(0, landing)  # Unlike the first start, it is yet to be described.
    if not _fold(case, trail) and len(trail) > 1:
        _name_the_root(case, trail, small)


def follow_size(case: Case, start: Clue) -> None:
    """If a function saturated or vanished because its argument is huge, follow that argument."""
    operands = case.evidence.terms(start.element).operands
    if (
        len(operands) == 1
        and len(operands[0].values) == 1
        and abs(operands[0].values[0]) > _ORDINARY
    ):
        explain_size(case, start)


def follow_decay(case: Case, start: Clue) -> None:
    """If what underflowed in a loop is its carry, say how that dwindled."""
    evidence, path = case.evidence, [start.element]
    while isinstance(node := evidence.node(path[-1]), Instance) and node.op != "carry":
        if (found := dominant(evidence, path[-1], small=True)) is None or not found[1]:
            return
        path.append(found[0])
    if node.op == "carry":
        trail = case.extend(path[1:], start).ancestry()[: len(path)]
        follow_carry(case, trail[::-1], small=True)


def _trail(case: Case, start: Clue, *, small: bool = False) -> tuple[list[Clue], bool]:
    """Follow the dominant operand until values are ordinary again. Also: whether it ends small."""
    evidence, trail = case.evidence, [start]
    sources = {start.node.source}
    while len(trail) < _LONGEST_TRAIL and not is_carry(trail[-1]):
        found, reached = None, False
        with case.digging():
            found, reached = dominant(evidence, trail[-1].element, small=small), True
        if found is None:
            if not reached and not small:
                _estimate_root(case, trail[-1])
            break
        element, small = found
        node, size = evidence.node(element), abs(evidence.value(element))
        if node.op == "constant" and not node.shape:
            # A loop's own factor can outweigh its value early on. The value is the one to follow.
            operands = evidence.terms(trail[-1].element).elements(np.isfinite, 1)
            others = [each for each in operands if each != element]
            looping = [each for each in others if evidence.node(each).source in sources]
            if looping and evidence.node(looping[0]).args:
                element, node = looping[0], evidence.node(looping[0])
        ordinary = size >= 1 / _ORDINARY if small else size <= _ORDINARY
        if element in case or (ordinary and node.op == "carry"):
            break
        trail.append(case.add(element, trail[-1]))
        if ordinary and node.source not in sources:
            break
        sources.add(node.source)
    case.swollen += trail
    return trail, small


def _estimate_root(case: Case, last: Clue) -> None:
    """Where elements can no longer be had, say where the statistics show large values to begin."""
    evidence = case.evidence
    assert evidence.route is not None
    for root in evidence.route.swelling(evidence.whole(last.node).id)[-1:]:
        name, path = case.call(root), places.module_path(case.recording, root)
        where = f" in {path}" if path not in name else ""
        size = number(magnitude(evidence.stats(root)))
        case.notes.append(
            f"By each op's largest value, the growth begins at {name}{where} ({size})."
        )


def _fold(case: Case, trail: Sequence[Clue]) -> bool:
    """Say of a long repetitive trail how fast it grew."""
    evidence = case.evidence
    gains: defaultdict[tuple[object, str], float] = defaultdict(float)
    sizes = [max(abs(evidence.value(clue.element)), 1e-300) for clue in trail]
    if not math.isfinite(sizes[0]):
        sizes[0] = float(min(abs(evidence.exact(trail[0].element)), 1e308))
    members: dict[tuple[object, str], list[int]] = {}
    for at, clue in enumerate(trail[:-1]):
        key = (clue.node.source, clue.node.op)
        members.setdefault(key, []).append(at)
        gains[key] += math.log(sizes[at] or 1e-300) - math.log(sizes[at + 1])
    repeated = (key for key in gains if len(members[key]) >= _SHORTEST_FOLD)
    steepest = max(repeated, key=gains.__getitem__, default=None)
    if steepest is None or not gains[steepest] > 0:
        return False
    repeats = members[steepest]
    first, last, count = repeats[0], repeats[-1] + 1, len(repeats)
    node = trail[first].node
    rate = math.exp(min((math.log(sizes[first]) - math.log(sizes[last])) / count, 700))
    noun = "product" if node.op in ("multiply", "matmul") else naming.noun(node)
    where = f" on {naming.place(node.source, node.source)}" if node.source else ""
    if weight := _common_weight(evidence, [trail[at].node for at in (repeats[0], repeats[-1])]):
        where = f" with {case.call(weight)}"
        case.trouble = case.trouble or Trouble("repeated-factor", weight)
    steps = [math.log(sizes[a]) - math.log(sizes[b]) for a, b in itertools.pairwise(repeats)]
    steady = statistics.pstdev(steps) <= max(abs(statistics.fmean(steps)), 0.1)
    how = f"about {number(rate, 2)}× in each of" if steady else "ever faster through"
    phrase = f"grew {how} {counted(count, noun)}{where}"
    start = case.clues.index(trail[first + 1])
    case.folds[start, start + last - first - 1] = phrase
    if Cause.OVERFLOW in trail[0].causes or not trail[0].causes:
        case.because.append(f"it {phrase}")
    subject = "The gradient" if node.phase == "backward" else "It"
    case.say(trail[first], f"{subject} {phrase},", f"from {number(sizes[last])}.")
    return True


def _common_weight(evidence: Evidence, products: Sequence[Node]) -> Node | None:
    """The weight that each of some matrix products reads, as the steps of a recurrent layer do."""

    def weights(node: Node) -> Iterator[Node]:
        for operand in map(evidence.trace.node, node.args):
            if operand.is_state:
                yield operand
            elif len(operand.args) == 1 and operand.id not in evidence.from_arguments:
                yield from weights(operand)

    if not evidence.opened or any(node.op != "matmul" for node in products):
        return None
    first, *others = ({each.id: each for each in weights(node)} for node in products)
    return next((each for id, each in first.items() if all(id in rest for rest in others)), None)


def _name_the_root(case: Case, trail: Sequence[Clue], small: bool) -> None:
    """Point at the deepest element that is already out of the ordinary."""
    evidence = case.evidence
    for clue in reversed(trail[1:]):
        size = abs(evidence.value(clue.element))
        if (size < 1 / _ORDINARY if small else size > _ORDINARY) and clue.node.op != "constant":
            case.state_value(clue)
            break
    if (raised := next((clue for clue in trail[1:] if clue.node.op == "exp"), None)) and not small:
        formula = naming.formula(evidence, raised.element)
        value = naming.figure(evidence, raised.element)
        case.say(raised, f"{case.call(raised)} made it huge.", f"{formula} = {value}.")
        if Cause.OVERFLOW in trail[0].causes:
            case.because.append(f"it grew from {formula}")
