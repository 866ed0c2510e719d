"""Why an element is 0: underflow, a lost literal, a mask, cancellation, or simply the data."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import partial
from itertools import takewhile

import numpy as np

from graphloupe.diagnose.causes.case import Case, Clue, Trouble
from graphloupe.diagnose.causes.growth import follow_decay, follow_size
from graphloupe.diagnose.causes.masks import (
    check_all_masked,
    copies_behind,
    masking,
    through_copies,
)
from graphloupe.diagnose.causes.matrices import check_spectrum
from graphloupe.diagnose.causes.precision import check_rounding
from graphloupe.diagnose.search.evidence import Element, Evidence, spread
from graphloupe.diagnose.search.unrolling import template_of
from graphloupe.diagnose.wording import naming
from graphloupe.ir.dtypes import BOOL
from graphloupe.record.diagnosis import Cause, lost_literal
from graphloupe.record.graph import Node
from graphloupe.record.notation import float_limits, number
from graphloupe.record.recording import Recording
from graphloupe.record.steps import Step
from graphloupe.record.traits import Trait, has

_MOST_CLUES = 2_000
_LONGEST_FORMULA = 6
_KEEPS_COMPLEX_ZERO = ("mul", "conj", "conj_physical", "clone")


def explain_zero(case: Case, start: Clue) -> Clue | None:
    """Follow a zero to all of its roots. If one is a non-finite value, that is returned."""
    evidence = case.evidence
    absorbed, plain, gradients = None, [], []
    stack = [start]
    seen: set[Clue] = set()
    dropped = _dropped_literals(case.recording)
    late: list[tuple[Clue, Step | None, Node]] = []
    while stack and len(seen) < _MOST_CLUES:
        if (clue := stack.pop()) in seen:
            continue
        seen.add(clue)
        element, node = clue.element, clue.node
        late += [
            (clue, *each)
            for each in dropped.get(template_of(node).id, ())
            if _on_path(clue, each[0])
        ]
        with case.digging():
            if evidence.lost(element):
                late.append((clue, None, node))
            elif not node.args or node.dtype == BOOL:  # What a test compared is not why it failed.
                plain.append(clue)
            elif _is_far_gradient(evidence, clue):
                gradients.append(clue)
            elif evidence.underflowed(element):
                _underflow(case, clue)
            elif check_all_masked(case, clue) or _unindexed(case, clue):
                pass
            elif following := _zero_operands(evidence, element):
                stack += reversed([case.add(each, clue) for each in following])
            elif infinite := evidence.terms(element).elements(np.isinf, 1):
                absorbed = absorbed or case.add(infinite[0], clue)
            elif not check_rounding(case, clue, 0.0):
                plain.append(clue)
    if stack:
        case.notes.append(
            f"The zero was followed for {_MOST_CLUES:,} nodes, and goes back farther."
        )
    for clue, step, literal in late:
        _lost(case, clue, step, literal)
    explained = {Cause.UNDERFLOW, Cause.ROUNDING, Cause.ALL_MASKED}.intersection(case.causes)
    # A zero within a derivative's own formula is nothing that the user wrote.
    plain = [
        clue
        for clue in plain
        if clue.node.phase != "backward" and (clue.node.op != "constant" or clue.node.shape)
    ]
    if case.origin.node.phase == "update":  # An optimizer's state is 0 only as its gradient is.
        plain.sort(key=lambda clue: clue.node.is_state)
    if plain and absorbed is None and not explained and not check_spectrum(case, plain[0]):
        _truly_zero(case, plain[0])
    for clue in plain if explained else ():
        if clue.node.given and re.search(r"\beps\b", clue.node.label):  # As optax may keep it.
            case.because.append(f"{case.call(clue)} is 0 in {clue.node.dtype}")
    if not plain and not gradients and case.origin.node.phase != "backward":
        gradients = [clue for clue in case.clues if clue in seen and clue.node.phase == "backward"]
    if gradients and absorbed is None and not explained:
        case.because.insert(0, "its gradient is 0 there")
        case.say(gradients[0], "The gradient is exactly 0 there.")
    return absorbed


def _is_far_gradient(evidence: Evidence, clue: Clue) -> bool:
    """Whether an update read this gradient, in a call too large to follow it back through."""
    read_by_update = clue.parent is not None and clue.parent.node.phase == "update"
    return (
        bool(evidence.route and evidence.route.large and read_by_update)
        and clue.node.phase == "backward"
    )


def _unindexed(case: Case, clue: Clue) -> bool:
    """If an indexed sum is 0 since no index fell there, as for an empty group, say so."""
    evidence, node = case.evidence, clue.node
    if node.op != "scatter_add" or node.phase == "backward":
        return False
    start, *added = (each for each in evidence.terms(clue.element).operands if len(each.values))
    if added or evidence.node(through_copies(evidence, start.element())).op != "constant":
        return False
    name = case.element_name(clue)
    case.because.append(f"nothing was added to {name}")
    case.say(clue, f"{name} is 0.", "No index points there, so that group is empty.")
    return True


def _truly_zero(case: Case, clue: Clue) -> None:
    """Name a zero that precision does not explain; for the terms of a sum, name them all."""
    evidence = case.evidence
    if clue.node.op == "foreign" or not clue.node.args:
        clue = case.as_the_user_sees(clue)
    above = [clue, *takewhile(lambda each: each is not case.origin, clue.ancestry()[1:])]
    folds = (at for at, each in enumerate(above) if at and _fold_name(evidence, each))
    at = next(folds, 0)
    ends = _all_terms(evidence, above[at::-1]) if at else []
    alike = len(set(ends)) > 1 and all(each.id == clue.node.id for each in ends)
    if not (constant := alike and _unvarying(case, clue, ends)):
        case.state_value(clue, innocent=True)
    if constant:
        fact = f"{constant} does not vary"
        case.say(above[at], f"{fact},", "so its spread is 0.")
    elif zeros_given := (_zero_block(evidence, clue) if at else []) or (ends if alike else []):
        fact = f"{naming.part(case.recording, clue.node, zeros_given)} is all 0"
        case.say(above[at], f"{fact},", f"so {_total(case, above[: at + 1])} is 0.")
        if clue.node.is_state and case.trouble is None and _is_normalised(case):
            case.trouble = Trouble("zero-weights", clue.node)
    else:
        fact = f"{case.element_name(clue)} is {'False' if clue.node.dtype == BOOL else 0}"
        if (given := named_operand(case, clue) or variable_behind(case, clue)) is not None:
            fact = f"{case.element_name(given)} is {naming.figure(evidence, given.element)}"
        if len(set(ends)) > 1:
            fact = f"every term of the {_fold_name(evidence, above[at])} is 0 (in one, {fact})"
    case.because.insert(0, fact)


def _unvarying(case: Case, clue: Clue, ends: Sequence[Element]) -> str | None:
    """If these zeros are equal values less their mean, inside a library: the name of the values."""
    evidence = case.evidence
    if clue.node.op != "subtract" or naming.quote(case.recording, clue.node):
        return None
    values = [through_copies(evidence, evidence.operands(each)[0]) for each in ends]
    if len({(each.id, evidence.value(each)) for each in values}) > 1 or len(set(values)) < 2:
        return None
    return naming.part(case.recording, evidence.node(values[0]), values)


def _zero_block(evidence: Evidence, clue: Clue) -> list[Element]:
    """The corners of the whole tensor, or of the argument's sample, that is all 0; else none."""
    (id, at), node = clue.element, clue.node
    if not node.given or len(node.shape) < 2:
        return []
    stats, last = evidence.stats(node), tuple(size - 1 for size in node.shape)
    first = (0,) * len(last)
    if stats.zeros == stats.size:
        return [Element(id, first), Element(id, last)]
    share = stats.size // node.shape[0]
    if not node.is_data or not 1 < share <= stats.zeros:
        return []
    if evidence.tensor(id).take(at[0] * share + np.arange(share)).any():
        return []
    return [Element(id, (at[0], *first[1:])), Element(id, (at[0], *last[1:]))]


def _total(case: Case, path: Sequence[Clue]) -> str:
    """What to call the 0 that ends a path: "its sum", unless other tensors went into it."""
    evidence, fold = case.evidence, path[-1]
    name = _fold_name(evidence, fold)
    tensors = ({id for id in each.node.args if evidence.trace.node(id).shape} for each in path[:-1])
    if any(len(each) > 1 for each in tensors):
        return naming.quote(case.recording, fold.node) or f"the {name} made from it"
    return f"its {name}"


def _is_normalised(case: Case) -> bool:
    """Whether the origin divides a weight, and not something that was computed from the data."""
    origin = case.evidence.whole(case.origin.node)
    return origin.phase == "forward" and origin.id not in case.evidence.from_arguments


def named_operand(case: Case, clue: Clue) -> Clue | None:
    """For a step of a library's with no name, such as `1 − x`, the user's own tensor `x`."""
    evidence, node = case.evidence, clue.node
    if not has(node.op, Trait.SUM) or node.name or naming.quote(case.recording, node):
        return None
    operands = [copies_behind(evidence, each)[-1] for each in evidence.operands(clue.element)]
    tensors = [each for each in operands if evidence.node(each).op != "constant"]
    return case.add(tensors[0], clue) if len(tensors) == 1 and evidence.opened else None


def variable_behind(case: Case, clue: Clue) -> Clue | None:
    """For a formula of one variable and literals, as `n − 1` or `1 − 0.9**t`, that variable."""
    evidence, path = case.evidence, [clue.element]
    while evidence.opened and len(path) <= _LONGEST_FORMULA:
        node = evidence.node(path[-1])
        if node.given or (naming.quote(case.recording, node) or "").isidentifier():
            return case.extend(path[1:], clue) if path[1:] else None
        if (terms := evidence.terms(path[-1])).how not in ("apply", "copy"):
            return None
        if node.op == "relu":  # That its operand is negative does not say why a 0 mattered.
            return None
        operands = [each.element() for each in terms.operands if len(each.values)]
        tensors = [
            x for x in operands if evidence.node(through_copies(evidence, x)).op != "constant"
        ]
        if len(tensors) != 1:
            return None
        path += tensors
    return None


def _fold_name(evidence: Evidence, clue: Clue) -> str | None:
    """What to call a 0 that was made from many elements; None for any other element."""
    if evidence.value(clue.element) != 0:
        return None
    if (
        clue.node.op in ("sum", "mean", "max", "matmul", "conv2d")
        or naming.noun(clue.node) == "FFT"
    ):
        via = clue.node.source.via if clue.node.source else None
        return "norm" if via in ("norm", "vector_norm", "normalize") else naming.noun(clue.node)
    return None


def _all_terms(evidence: Evidence, path: Sequence[Clue]) -> list[Element]:
    """Follow a sample of a sum's terms down the path that one of them took."""
    fold, below = path[0].element, path[1].node.id
    if evidence.terms(fold).how == "opaque":
        ends = _signal(evidence, fold)
    else:
        terms = evidence.terms(fold).elements(np.isfinite, 16)
        ends = [each for each in terms if each.id == below or path[0].node.op != "matmul"]
    if any(map(evidence.value, ends)):
        return []
    for clue in path[2:]:
        zeros = [_zero_operands(evidence, each) or [each] for each in ends]
        ends = [min(each, key=lambda zero: zero.id != clue.node.id) for each in zeros]
    return ends


def _zero_operands(evidence: Evidence, element: Element) -> list[Element]:
    """The zeros that make this element 0; none if it comes from values that are not 0."""
    node, terms = evidence.node(element), evidence.terms(element)
    if terms.how == "opaque":
        return _zeros_behind_shut(evidence, element)
    if naming.op_name(whole := evidence.whole(node)) == "sign" and whole.shape == node.shape:
        return [Element(whole.args[0], element.at)]  # Its own comparisons mean nothing to a user.
    if terms.how == "dot":
        left, right = terms.operands
        if not len(left.values) or (left.values * right.values).any():
            return []
        # The side that is 0 throughout explains every term at once.
        side = right if left.values.any() and not right.values.any() else left
        return [side.element(np.argmin(side.values != 0))] if not side.values.all() else []
    zeros = terms.elements(lambda values: values == 0, 1)
    if terms.how == "add" or node.op in ("add", "subtract", "hypot"):
        if any(operand.values.any() for operand in terms.operands):
            return []
        return [_most_telling(evidence, element, at) for at in range(len(zeros))]
    if node.op in ("divide", "power", "remainder", "fmod"):
        return zeros[:1] if terms.operands[0].values[0] == 0 else []
    if terms.how == "pick":  # Under a floor of 0, as in a ReLU, the element itself is the news.
        is_floor = [evidence.node(each).literal and not evidence.lost(each) for each in zeros]
        return [] if all(is_floor) else zeros
    return sorted(zeros, key=partial(_weakness, evidence))[:1] if zeros[1:] else zeros


def _weakness(evidence: Evidence, factor: Element) -> tuple[bool, bool, int, bool]:
    """Rank the zero factors of a product, of which any one is enough.

    One that is truly 0 clears the others of blame. A mask, or a factor that is broadcast, also
    explains the neighbouring elements, as a chance zero from a ReLU does not.
    """
    source = through_copies(evidence, factor)
    node = evidence.node(source)
    spoilt = evidence.lost(source) or evidence.underflowed(source)
    return spoilt, masking(evidence, factor) is None, math.prod(node.shape), bool(node.args)


def _zeros_behind_shut(evidence: Evidence, element: Element) -> list[Element]:
    """For a shut op: the zero under a complex product, cast or `abs`, or a silent signal."""
    node = evidence.node(element)
    if naming.op_name(node) in _KEEPS_COMPLEX_ZERO:
        alike = [evidence.whole(each) for each in map(evidence.trace.node, node.args)]
        numbers = [
            [Element(each.id, (*element.at[:-1], part)) for part in (0, 1)]
            for each in alike
            if each.attrs.get("complex") and each.shape == node.shape
        ]
        return [parts[0] for parts in numbers if not any(map(evidence.value, parts))][:1]
    if len(node.args) != 1:
        return []
    operand = evidence.whole(evidence.trace.node(node.args[0]))
    if operand.attrs.get("complex") and naming.op_name(node) == "abs":
        return [Element(operand.id, (*element.at, 0))]
    if evidence.whole(node).attrs.get("complex") and node.shape[:-1] == operand.shape:
        real = Element(operand.id, element.at[:-1])  # A real number that was made complex.
        return [real] if evidence.value(real) == 0 else []
    # At its ends, a frame may be 0 only because its window is.
    signal = _signal(evidence, element) if naming.noun(node) == "FFT" else []
    return signal[len(signal) // 2 :][:1]


def _signal(evidence: Evidence, element: Element) -> list[Element]:
    """A sample of what a real FFT transforms, if all of that is 0."""
    node = evidence.node(element)
    signal = evidence.trace.node(node.args[0])
    if len(signal.shape) != len(node.shape) - 1 or signal.shape[:-1] != node.shape[:-2]:
        return []
    row, size = element.at[:-2], signal.shape[-1]
    first = np.ravel_multi_index((*row, 0), signal.shape)
    if evidence.tensor(signal.id).take(first + np.arange(size)).any():
        return []
    return [Element(signal.id, (*row, at)) for at in spread(np.arange(size), 16).tolist()]


def _most_telling(evidence: Evidence, element: Element, position: int) -> Element:
    """Of a sum's many zero terms, one that underflowed, if a sample has one."""
    operand = [each for each in evidence.terms(element).operands if len(each.values)][position]
    sample = [operand.element(term) for term in spread(np.arange(len(operand.values)), 64)]
    if len(sample) > 1:
        for each in sample:
            below: Element | None = each
            for _ in range(4):
                if below is None or not evidence.node(below).args:
                    break
                if evidence.underflowed(below):
                    return each
                zeros = evidence.terms(below).elements(lambda values: values == 0, 1)
                below = zeros[0] if zeros else None
    return sample[0]


def _underflow(case: Case, clue: Clue) -> None:
    evidence, dtype = case.evidence, clue.node.dtype
    formula = naming.formula(evidence, clue.element)
    if case.blame(clue, Cause.UNDERFLOW, f"{formula} → 0"):
        follow_size(case, clue)
        follow_decay(case, clue)
        name = _nearest_name(case, clue)
        exact = naming.wide_number(evidence.exact(clue.element))
        if clue.node.op == "astype" or exact is None:
            fact = f"{formula} is 0 in {dtype}"
        else:
            fact = f"{formula} = {exact}, which is 0 in {dtype}"
        smallest = number(float_limits(dtype)[0], 2)
        if clue.node.op == "flush" or abs(evidence.exact(clue.element)) >= float_limits(dtype)[0]:
            flusher = "its kernel" if evidence.opened else "the imported program's compiler"
            fact = f"{formula} is subnormal, and {flusher} flushes it to 0"
            smallest = number(float_limits(dtype)[1], 2)
        case.because.append(f"{name} underflowed")
        case.say(clue, f"{name} underflowed.", f"{naming.sentence(fact)} (below {smallest}).")
    operands = evidence.terms(clue.element).elements(lambda values: values != 0, 1)
    for operand in operands:
        if evidence.node(operand).op != "constant":
            case.add(operand, clue)


def _nearest_name(case: Case, clue: Clue) -> str:
    """The first tensor that the user has named, from a zero up to the origin."""
    for each in clue.ancestry():
        if each is case.origin or case.evidence.value(each.element) != 0:
            break
        quoted = naming.quote(case.recording, each.node) if each.node.phase != "backward" else None
        if each.node.name or (quoted and quoted.isidentifier()):
            return case.call(each)
    return case.call(clue)


def _dropped_literals(recording: Recording) -> dict[int, list[tuple[Step, Node]]]:
    """For each node that took the place of one with a lost literal: the step, and that literal."""
    lost = {node.id for node in recording.nodes.values() if node.op == "constant" and node.lost}
    found: dict[int, list[tuple[Step, Node]]] = {}
    for step in recording.steps if lost else ():
        root = next((change for change in step.changes if change.id == step.root), None)
        if step.status != "applied" or root is None or root.before is None:
            continue
        holder = recording.resolve(step.result)
        kept = {recording.resolve(arg) for arg in recording.nodes[holder].args}
        for arg in root.before.args:
            if arg in lost and recording.resolve(arg) not in kept and root.before.op != "grad":
                found.setdefault(holder, []).append((step, recording.nodes[arg]))
    return found


def _on_path(clue: Clue, step: Step) -> bool:
    """The bare value may have other readers, which never had the literal added."""
    if step.result == step.root or clue.parent is None:
        return True
    reader = template_of(clue.parent.node)
    return reader.step > step.number or any(change.id == reader.id for change in step.changes)


def _lost(case: Case, clue: Clue, step: Step | None, literal: Node) -> None:
    if step is not None:
        clue = case.add(Element(literal.id, ()), clue.parent or clue)
        clue.removed_by = step.number
    report_lost(case, clue)


def report_lost(case: Case, clue: Clue) -> None:
    """Blame a literal that became 0 or Inf in its dtype."""
    fact = lost_literal(clue.node, clue.element.at)
    written, _, rest = fact.partition(" is ")
    removed = f"removed in step {clue.removed_by}" if clue.removed_by else ""
    if case.blame(clue, Cause.LOST_CONSTANT, removed or f"{written} → {rest.partition(' ')[0]}"):
        case.because.append(fact.partition(",")[0])
        adds = clue.removed_by or (
            clue.parent and clue.parent.node.op in ("add", "maximum", "clip")
        )
        tiny = math.isfinite(case.evidence.value(clue.element))
        lead = "The epsilon was lost." if adds and tiny else "A literal was lost."
        case.say(
            clue, lead, fact + (f", so step {clue.removed_by} removed it." if removed else ".")
        )
