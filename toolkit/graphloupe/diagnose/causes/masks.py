"""Masks: reductions with nothing left in them, and values that a mask should have kept out."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from graphloupe.diagnose.causes.case import Case, Clue, Mask
from graphloupe.diagnose.search.evidence import Element, Evidence, spread
from graphloupe.diagnose.wording import naming
from graphloupe.ir.dtypes import BOOL
from graphloupe.record.diagnosis import Cause
from graphloupe.record.graph import Graph, Node
from graphloupe.record.notation import is_float
from graphloupe.record.traits import Trait, has

_DEEPEST = 24
_MOST_TERMS = 64
_PARAMETERS = re.compile(r"\b(weight|bias)(_[gv])?\b")
_MASKS = re.compile(r"(mask|keep|valid|causal|tril|adj)\w*$")
_KEEPS_ZERO = ("multiply", "divide", "negative", "square", "absolute", "sqrt", "astype")
_PASSES = Trait.VIEW | Trait.CAST | Trait.IDENTITY
_ONE_BY_ONE = ("apply", "copy", "pick")
_COMBINES = ("multiply", "negative", "absolute", "concatenate", "max", "min")


class Masking(NamedTuple):
    path: list[Element]
    """From a masked element to the element of the mask."""
    boolean: bool
    """False for a mask that holds 0 or −Inf itself."""


def masking(evidence: Evidence, element: Element) -> Masking | None:
    """How a mask made this element 0 or −Inf; None if it came by that value in another way."""
    path = [element]
    for _ in range(_DEEPEST):
        here = path[-1]
        node, value = evidence.node(here), evidence.value(here)
        if node.dtype == BOOL:
            return Masking(path + _back_to_name(evidence, here), True)
        if not node.args:
            weights = value == 0 and _is_weight(evidence, node)
            return Masking(path, False) if weights or value == -math.inf else None
        # A mask made by arithmetic, such as `same − eye`, has no one condition behind it.
        made = value == 0 and node.op in ("subtract", "add", "multiply", "scatter_set")
        if made and is_indicator(evidence, node):
            return Masking(path, False)
        if node.op == "where" and _chose_fill(evidence, here):
            path.append(evidence.operands(here)[0])
            continue
        if (following := evidence.copied_from(here)) is None:
            terms = evidence.terms(here)
            found = terms.elements(np.isneginf, 1) if terms.how == "apply" else []
            if (value == 0 and node.op in _KEEPS_ZERO) or (node.op == "log" and not found):
                found = terms.elements(lambda values: values == 0, 1)
            if not found:
                return None
            following = found[0]
        path.append(following)
    return None


def _chose_fill(evidence: Evidence, where: Element) -> bool:
    """Whether a `where` itself chose a constant, and did not just pass on another one's choice."""
    chosen = evidence.terms(where).operands[0].element()
    while evidence.node(chosen).op != "where" and (source := evidence.copied_from(chosen)):
        chosen = source
    return evidence.node(chosen).op == "constant"


def through_copies(evidence: Evidence, element: Element) -> Element:
    while (source := evidence.copied_from(element)) is not None:
        element = source
    return element


def copies_behind(evidence: Evidence, element: Element) -> list[Element]:
    """An element and those that it repeats. In a framework's call, they end at one with a name."""
    path = [element]
    while not (evidence.opened and evidence.node(path[-1]).name):
        if (source := evidence.copied_from(path[-1])) is None:
            break
        path.append(source)
    return path


def _back_to_name(evidence: Evidence, element: Element) -> list[Element]:
    """A condition, followed back through reshaping to the tensor that the user knows."""
    path = [element]
    while (node := evidence.node(path[-1])).args and not node.name:
        if has(node.op, _PASSES) or node.op == "logical_not":
            path.append(evidence.terms(path[-1]).operands[0].element())
        else:
            break
    return path[1:]


def _is_weight(evidence: Evidence, leaf: Node) -> bool:
    """Whether a leaf holds only 0s and 1s, and multiplies another tensor, or is logged."""
    if not leaf.shape or leaf.op == "foreign" or is_parameter(evidence, leaf):
        return False
    if not _is_binary(evidence, leaf):
        return False
    graph = evidence.recording.written
    pending = [leaf.id] if leaf.id in graph else []
    while pending:
        id = pending.pop()
        for user in map(graph.table.__getitem__, graph.users[id]):
            others = [graph[arg] for arg in user.args if arg != id]
            if user.op == "log" or (user.op == "multiply" and any(each.shape for each in others)):
                return True
            inverts = user.op == "subtract" and others and others[0].attrs.get("written") == 1
            if has(user.op, _PASSES) or inverts:
                pending.append(user.id)
    return False


def is_parameter(evidence: Evidence, leaf: Node) -> bool:
    """Whether a leaf is a model's weight. One that starts at 0 is no mask."""
    if leaf.op == "shared":
        in_a_model = evidence.opened is not None and "." in leaf.label and not leaf.is_data
        weighs = in_a_model or _PARAMETERS.search(leaf.label) is not None
        is_written = leaf.id in evidence.graph.updates or is_learnt(evidence, leaf)
        return is_written or (weighs and not _MASKS.search(leaf.label))
    return leaf.is_state or (leaf.op == "input" and "param" in leaf.label)


def is_learnt(evidence: Evidence, leaf: Node) -> bool:
    """Whether a stored tensor gets an optimizer's update or a gradient, as a buffer does not."""
    graph = evidence.native.graph
    is_stepped = leaf.id in graph.updates and graph[graph.updates[leaf.id]].phase == "update"
    return is_stepped or f"{leaf.label}.grad" in evidence.native.titles


def _is_binary(evidence: Evidence, node: Node) -> bool:
    """Whether a tensor holds only 0s and 1s. One whose extremes say no is not copied."""
    value = evidence.tensor(node.id)
    stats = value.stats()
    return {stats.min, stats.max} <= {0, 1} and bool(np.isin(value.numpy(), (0, 1)).all())


def is_indicator(evidence: Evidence, node: Node) -> bool:
    """Whether a tensor holds only 0s and 1s because it is put together from masks."""
    pending, seen, masks = [node], {node.id}, 0
    while pending:
        each = pending.pop()
        if each.dtype == BOOL:
            masks += 1
            continue
        if not each.args and each.op != "constant":
            if not _is_weight(evidence, each):
                return False
            masks += 1
            continue
        if each.op in ("where", "scatter_set"):
            # The condition or the indices do the choosing, and the values must be plain.
            masks += 1
            operands = each.args[1:] if each.op == "where" else each.args[:2]
        elif each.op == "gather":
            operands = each.args[:1]
        elif (
            has(each.op, _PASSES | Trait.SUM | Trait.PICK) or each.op in _COMBINES or not each.args
        ):
            operands = each.args
        else:
            return False
        pending += [evidence.trace.node(id) for id in operands if id not in seen]
        seen.update(operands)
        if len(seen) > _MOST_TERMS:
            return False
    return bool(masks and _is_binary(evidence, node))


def is_count(evidence: Evidence, node: Node) -> bool:
    """Whether a written node counts things, so that it is 0 or else at least 1."""
    written = evidence.recording.written
    while has(node.op, _PASSES) or node.op == "gather":
        node = written[node.args[0]]
    if not is_float(node.dtype):
        return node.op in ("sum", "scatter_add")
    if node.op == "scatter_add":
        start, step = (_unmoved(written, id) for id in node.args[:2])
        plain = start.op == step.op == "constant"
        return plain and not start.attrs["value"].any() and bool((step.attrs["value"] == 1).all())
    if node.op != "sum":
        return False
    terms = evidence.trace.node(evidence.recording.resolve(node.args[0]))
    return terms.id in evidence.graph and is_indicator(evidence, terms)


def _unmoved(graph: Graph, id: int) -> Node:
    while has(graph[id].op, _PASSES):
        id = graph[id].args[0]
    return graph[id]


def check_all_masked(case: Case, clue: Clue, *, is_root: bool = True) -> bool:
    """If a mask made every term of a reduction 0 or −Inf, record that and name the mask."""
    evidence, node = case.evidence, clue.node
    if node.op not in ("sum", "mean", "max") or Cause.ALL_MASKED in case.causes:
        return False
    [operand] = evidence.terms(clue.element).operands
    fill = -math.inf if node.op == "max" else 0
    if not len(operand.values) or not (operand.values == fill).all():
        return False
    sample = spread(np.arange(len(operand.values)), _MOST_TERMS)
    found = [masking(evidence, operand.element(term)) for term in sample]
    maskings = [each for each in found if each is not None]
    if len(maskings) < len(found) or not _is_users(case, node, maskings[0].path[-1]):
        return False

    case.extend(maskings[0].path, clue)
    ends = list(dict.fromkeys(each.path[-1] for each in maskings))
    parts = [
        naming.part(case.recording, evidence.trace.node(id), [end for end in ends if end.id == id])
        for id in dict.fromkeys(end.id for end in ends)
    ]
    count = len(operand.values)
    if len(parts) > 1:
        state = f"{' and '.join(parts[:3])} leave nothing between them"
    else:
        boolean, end = maskings[0].boolean, ends[0]
        held = bool(evidence.value(end)) if boolean else naming.figure(evidence, end)
        state = f"{parts[0]} is all {held}" if len(ends) > 1 else f"{parts[0]} is {held}"
    case.blame(clue, Cause.ALL_MASKED, f"all {count:,} masked")
    if is_root:
        case.because.append(f"everything was masked out ({state})")
    else:
        case.what += f", and everything was masked out ({state})"
        case.because = []
    result = naming.figure(evidence, clue.element)
    text = f"{naming.sentence(state)}, so the {node.op} over {count:,} of them is {result}."
    case.say(clue, "Every element was masked out.", text)
    return True


def _is_users(case: Case, reduction: Node, end: Element) -> bool:
    """Whether a mask is the user's, and no test in a derivative's formula, as a ReLU's has."""
    mask = case.evidence.node(end)
    is_written = mask.phase == "forward" and naming.quote(case.recording, mask) is not None
    return reduction.phase == "forward" or not mask.args or is_written


def check_ignored(case: Case, path: Sequence[Clue]) -> None:
    """Look along a non-finite path for a zero that was meant to cancel the bad value."""
    evidence = case.evidence
    for clue, child in zip_longest(path, path[1:]):
        if not math.isnan(evidence.value(clue.element)):
            continue
        for zero in _zero_partners(evidence, clue, child, Cause.BAD_INPUT in case.causes):
            if clue.node.phase == "backward" and _masked_gradient(case, clue, zero):
                return
            # A zero can only have been meant for this element if nothing has mixed it with others.
            below = path[path.index(clue) + 1 :]
            alone = all(evidence.terms(each.element).how in _ONE_BY_ONE for each in below)
            if (
                clue.node.phase != "backward"
                and clue.node.op != "divide"
                and alone
                and not case.mask
            ):
                case.add(zero, clue)
                # The weights of a matrix product have another shape than what they leave out.
                case.mask = Mask(evidence.node(zero) if clue.node.op == "multiply" else None)
                _zero_does_not_cancel(case, clue, zero)


def _zero_does_not_cancel(case: Case, product: Clue, zero: Element) -> None:
    """Say that a mask was multiplied in, where that is why a bad or deliberate value got out."""
    let_out = Cause.BAD_INPUT in case.causes or case.origin is product
    if not let_out or masking(case.evidence, zero) is None:
        return
    if product.node.op != "multiply":
        case.what += ", and a mask's weight of 0 does not keep it out"
        case.say(product, "A weight of 0 masks nothing.", "In the matrix product, 0 · NaN is NaN.")
        return
    case.what += f", and multiplying by {case.call(zero)} does not mask it"
    if case.origin is not product:
        factor = naming.indexed(case.call(zero), zero.at)
        text = f"{factor} is 0, but {naming.formula(case.evidence, product.element)} is NaN."
        case.say(product, "Multiplying by 0 masks nothing.", text)


def _zero_partners(
    evidence: Evidence, clue: Clue, child: Clue | None, bad_data: bool
) -> list[Element]:
    terms = evidence.terms(clue.element)
    if clue.node.op in ("multiply", "divide"):
        factors = terms.operands[: 1 if clue.node.op == "divide" else 2]
        return [operand.element() for operand in factors if operand.values[0] == 0]
    if terms.how == "dot" and child is not None and (clue.node.phase == "backward" or bad_data):
        for bad, other in (terms.operands, terms.operands[::-1]):
            spoilt = ~np.isfinite(bad.values)
            if spoilt.any() and not other.values[spoilt].any():
                return [other.element(np.argmax(spoilt))]
    return []


def _masked_gradient(case: Case, clue: Clue, zero: Element) -> bool:
    """Whether this zero gradient is the one that `where` gives to the branch it did not take."""
    evidence, nodes = case.evidence, case.recording.nodes
    path = [zero]
    for _ in range(_DEEPEST):
        node = evidence.node(path[-1])
        if node.phase != "backward" or not node.args:
            return False
        forward = nodes.get(node.gradient_of) if node.gradient_of is not None else None
        forward = case.recording.written.table.get(forward.id, forward) if forward else None
        chooses = node.op == "where" and forward is not None and forward.op == "where"
        if chooses and _chose_fill(evidence, path[-1]):
            break
        if forward is not None and _left_out(evidence, path[-1], forward):
            _skipped_gradient(case, clue, path, forward)
            return True
        zeros = evidence.terms(path[-1]).elements(lambda values: values == 0, 1)
        zeros = [each for each in zeros if evidence.node(each).phase == "backward"]
        if not zeros:
            return False
        path.append(zeros[0])
    else:
        return False

    assert forward is not None
    condition = evidence.operands(path[-1])[0]
    end = case.extend(path, clue)
    case.add(condition, end)
    case.blame(end, Cause.MASKED_GRADIENT, "0: branch not taken")
    written = Element(forward.args[0], condition.at)
    same_shape = evidence.node(written).shape == evidence.node(condition).shape
    taken = bool(evidence.value(written if same_shape else condition))
    case.mask = Mask(evidence.trace.node(forward.args[0]), taken, forward.source)
    case.say(
        end,
        f"The gradient went through a branch that {naming.selector(forward.source)} did not take.",
        f"That branch gets the gradient 0, but {naming.formula(evidence, clue.element)} is NaN.",
    )
    return True


def _left_out(evidence: Evidence, zero: Element, forward: Node) -> bool:
    """Whether this zero gradient is that of an element which the forward op passed over."""
    node, via = evidence.node(zero), forward.source.via if forward.source else None
    if via in ("nansum", "nanmean"):
        return node.dtype == BOOL
    if forward.op not in ("slice", "gather") and node.op not in ("scatter_add", "scatter_set"):
        return False
    fed_by = [each for each in evidence.terms(zero).operands if len(each.values)]
    sources = [evidence.node(through_copies(evidence, each.element())) for each in fed_by]
    return len(sources) < 2 and all(each.op == "constant" for each in sources)


def _skipped_gradient(case: Case, clue: Clue, path: list[Element], forward: Node) -> None:
    end = case.extend(path, clue)
    case.blame(end, Cause.MASKED_GRADIENT, "0: left out")
    case.mask = Mask(None, source=forward.source)
    code = (
        forward.source.expression
        if forward.source and forward.source.span
        else naming.op_name(forward)
    )
    formula = naming.formula(case.evidence, clue.element)
    case.say(
        end,
        f"The gradient went through an element that {code} left out.",
        f"That element gets the gradient 0, but {formula} is NaN.",
    )
