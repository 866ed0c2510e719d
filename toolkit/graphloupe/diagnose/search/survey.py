"""From bad results back to where their NaN or Inf was born, one element at a time.

It starts from the results, never from the first non-finite node: masks hold −Inf on purpose.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from graphloupe.diagnose.search.evidence import Element, Evidence, element_at
from graphloupe.record.graph import Node
from graphloupe.record.traits import Trait, has
from graphloupe.record.values import Value

Path = list[Element]
"""From a symptom to the element where its non-finite value first appears."""

_MOST_SCANNED = 1 << 18
_VISITS_PER_NODE = 4
_MOST_BRANCH_VISITS = 20_000


def bad_elements(node: Node, value: Value, *, nan: bool = True, inf: bool = True) -> list[Element]:
    """The first bad element of a tensor, then a sample of the others: both kinds, far apart."""
    size = math.prod(node.shape)
    first = value.next_bad(nan_only=not inf) if size and (nan or inf) else None
    if first is None:
        return []
    found = [first]
    if inf and math.isnan(value.element(element_at(node, first).at)) and value.stats().inf:
        sample = np.linspace(0, size - 1, min(size, _MOST_SCANNED)).astype(np.int64)
        found += sample[np.isinf(value.take(sample))][:1].tolist()
    for after in (size, size // 2):
        position = value.next_bad(after, backwards=after == size, nan_only=not inf)
        found.append(first if position is None else position)
    found.append(value.next_bad(nan_only=True) or first)
    elements = [element_at(node, position) for position in dict.fromkeys(found)]
    return [each for each in elements if nan or not math.isnan(value.element(each.at))]


def carriers(evidence: Evidence, element: Element) -> list[Element]:
    """The non-finite elements that a non-finite one owes its state to; none if it was born here."""
    value, terms = evidence.value(element), evidence.terms(element)
    if math.isnan(value) and (found := terms.elements(np.isnan, 2)):
        return found
    if terms.how == "opaque" and not math.isnan(value):
        return terms.elements(np.isnan, 1) + terms.elements(np.isinf, 1)
    if terms.how == "pick":
        return terms.elements(lambda values: values == value, 2)
    # Both signs, as it may take one of each to make a NaN.
    found = terms.elements(np.isposinf, 2) + terms.elements(np.isneginf, 2)
    order = [operand.node.id for operand in terms.operands]
    return sorted(found, key=lambda each: order.index(each.id))


def _hidden_infinities(evidence: Evidence, element: Element) -> list[Element]:
    """The Infs that would spoil a sum even if its NaN were mended."""
    terms = evidence.terms(element)
    adds = terms.how == "add" or has(evidence.node(element).op, Trait.SUM)
    return terms.elements(np.isinf, 2) if adds and terms.elements(np.isnan, 1) else []


def _passes_inf(evidence: Evidence, element: Element) -> bool:
    op, how = evidence.node(element).op, evidence.terms(element).how
    linear = has(op, Trait.SUM | Trait.CAST) or op in ("multiply", "negative")
    return linear or how in ("copy", "add", "dot")


def path_from(evidence: Evidence, element: Element) -> Path:
    """One path, by the first carrier at each node."""
    path = [element]
    while following := carriers(evidence, path[-1]):
        path.append(following[0])
    return path


def survey(evidence: Evidence, symptoms: Sequence[Element]) -> Iterator[Path]:
    """A path to each birth behind the symptoms, the first symptom's first.

    Every branch is taken, but only a few elements of any one node, so the work is linear. In a
    large call it stops early, and marks the evidence as `cut_short`.
    """
    parents: dict[Element, Element | None] = {}
    visits: Counter[int] = Counter()
    stack: list[tuple[Element, Element | None]] = [(each, None) for each in reversed(symptoms)]
    replays = None  # How many there had been when the first birth was found.
    linear: set[Element | None] = {None}  # From these, an Inf is sure to reach the symptom.
    while stack:
        if replays is not None and (
            len(parents) > _MOST_BRANCH_VISITS or not evidence.can_afford(since=replays)
        ):
            evidence.cut_short = True
            return
        element, parent = stack.pop()
        # A mask's one fill may come out as it is by one way, and as NaN by another.
        is_known = element in parents and evidence.node(element).op != "constant"
        if is_known or visits[element.id] >= _VISITS_PER_NODE:
            continue
        if replays is not None and not evidence.at_hand(element):
            continue
        parents[element] = parent
        visits[element.id] += 1
        if following := carriers(evidence, element):
            if parent in linear and _passes_inf(evidence, element):
                linear.add(element)
                following += _hidden_infinities(evidence, element)
            stack += [(each, element) for each in reversed(following)]
            continue
        replays = evidence.trace.runs if replays is None else replays
        path = [element]
        while (parent := parents[path[-1]]) is not None:
            path.append(parent)
        yield path[::-1]


def turning_point(evidence: Evidence, path: Path) -> int | None:
    """The position on a path at which an Inf was turned into NaN, if it was."""
    if math.isnan(evidence.value(path[-1])):
        return None
    nans = (at for at in reversed(range(len(path))) if math.isnan(evidence.value(path[at])))
    turn = next(nans, None)
    return None if turn is None or _hidden_infinities(evidence, path[turn]) else turn
