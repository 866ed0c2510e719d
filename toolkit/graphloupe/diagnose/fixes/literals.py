"""Fixes that change a literal: to one that the dtype can hold, or to a finite fill for a mask."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from graphloupe.diagnose.causes.case import Case, Clue
from graphloupe.diagnose.causes.masks import through_copies
from graphloupe.diagnose.fixes.editing import (
    Proposal,
    instruction,
    is_native,
    reassigning,
    repeats,
    retyping,
)
from graphloupe.diagnose.fixes.rewording import in_library
from graphloupe.diagnose.fixes.switches import as_option
from graphloupe.diagnose.fixes.syntax import Site, is_infinity, is_variable, site_of
from graphloupe.diagnose.search.unrolling import template_of
from graphloupe.diagnose.wording import naming
from graphloupe.diagnose.wording.printing import atom, code, typed
from graphloupe.ir.dtypes import FLOAT16
from graphloupe.ir.user_code import is_installed
from graphloupe.record.diagnosis import Cause, as_written
from graphloupe.record.edits import Edit, Expression, Named, ValueOf, X, apply
from graphloupe.record.graph import Node
from graphloupe.record.notation import DType, float_limits

_EVENLY = ", which weights a fully masked row evenly"
_CONSTANT_NAME = re.compile("eps|inf|fill|neg|tiny|small|large|big|value|min", re.IGNORECASE)


def representable_literal(case: Case) -> Iterator[Proposal]:
    """Replace a literal that became 0 or Inf with one that its dtype can hold."""
    clue = case.blamed(Cause.LOST_CONSTANT)
    if clue is None or template_of(clue.node).id not in case.recording.written:
        return
    node, became = clue.node, case.evidence.value(clue.element)
    if became == 0 and node.shape:
        return
    # A kernel may hold a huge literal in a wider dtype, and lose it only in its result.
    dtype = case.origin.node.dtype if became and math.isfinite(became) else node.dtype
    size = small_literal(dtype) if became == 0 else _large(dtype)
    value = math.copysign(size, became if node.shape else as_written(node))
    yield _replace_literal(case, clue, value, f", which {dtype} can hold")


def finite_fill(case: Case) -> Iterator[Proposal]:
    """Replace a mask's Inf, which was turned into NaN, with a large finite number."""
    if Cause.INDETERMINATE not in case.origin.causes and Cause.ALL_MASKED not in case.causes:
        return
    if pooled := _empty_pool(case):
        yield pooled
        return
    for clue in chain(case.clues, _chosen_fills(case)):
        node, value = clue.node, case.evidence.value(clue.element)
        deliberate = math.isinf(value) and case.evidence.deliberate(clue.element)
        if deliberate and node.op == "constant" and template_of(node).id in case.recording.written:
            if not node.shape and node.source is not None and node.source.via == "attention":
                yield from _additive_mask(case, node)
                continue
            effect = _EVENLY if Cause.ALL_MASKED in case.causes else ""
            yield _replace_literal(case, clue, math.copysign(_large(node.dtype), value), effect)
            return


def _empty_pool(case: Case) -> Proposal | None:
    """Make the maximum of nothing 0, where it is a feature. A finite fill would be a huge one."""
    clue = case.blamed(Cause.ALL_MASKED)
    if clue is None or clue.node.op != "max" or case.origin.node.op == "subtract":
        return None  # What a softmax subtracts is no feature.
    site = site_of(clue.node.source) if is_native(case) else None
    if site is None or site.callee not in ("max", "amax"):
        return None
    match site.statement:
        case ast.Assign([ast.Name(name), *_] | [ast.Tuple([ast.Name(name), *_])]):
            zeroed = apply("where", apply("isneginf", X), 0, X)
            purpose = ", so that a fully masked row gives 0"
            added = reassigning(case, site.at(site.statement), name, zeroed, purpose)
            return added and replace(added, changes_maths=True)
    return None


def _chosen_fills(case: Case) -> Iterator[Clue]:
    """What emptied a row. The way there follows the mask's condition, and passes its fill by."""
    for clue in case.clues if Cause.ALL_MASKED in case.causes else ():
        if clue.node.op == "where":
            fill = through_copies(case.evidence, clue.element)
            yield Clue(fill, case.evidence.node(fill), clue)


def _replace_literal(case: Case, clue: Clue, value: float, effect: str) -> Proposal:
    node = clue.node
    old = float(as_written(node)[clue.element.at] if node.shape else as_written(node))
    edit = None if is_native(case) else Edit(_with_literal(case, clue, value))
    if (optimizer := naming.optimizer(node.source)) and abs(value) < 1:
        return Proposal(f"Pass eps={typed(value)} to {optimizer}.", node.source, edit, True)
    part = _literal_part(node, old)
    if part is not None and (is_native(case) or "inf" not in part.text.lower()):
        proposal = retyping(case, part, typed(value), effect, changes_maths=True)
        if is_installed(part.source.file):
            proposal = as_option(case, proposal, part, typed(value), effect)
        site = site_of(node.source)
        if site is not None and site.code in part.outward():  # A monitor repeats only whole ops.
            whole = site.retyped(site.replacing(part.code, typed(value)))
            proposal = replace(proposal, changes=(whole,))
        return replace(proposal, edit=edit)
    shown = typed(old)
    if math.isinf(old) and node.source and "inf" not in node.source.text.lower():
        if in_library(node) and not (node.source.via or "").islower():
            return Proposal("", None)  # It is a library's own, on no line of the user's.
        shown = "the mask's infinite fill"
    text = instruction(case, node.source, f"write {typed(value)} in place of {shown}{effect}")
    return Proposal(text, node.source, edit, changes_maths=True)


def _literal_part(node: Node, old: float) -> Site | None:
    """The code on a constant's line that gives its value: a literal, or a variable for one."""
    if (site := site_of(node.source)) is None:
        return None
    given = [site.at(each) for each in (*site.operands, *site.keywords.values())]
    parts = [
        site.at(each)
        for part in given
        for each in ast.walk(part.code)
        if isinstance(each, ast.expr)
    ]
    for part in parts:
        made = part.definition() or part
        if is_infinity(made.code) if math.isinf(old) else _equals(made, old):
            return made
    named = [part for part in given if _CONSTANT_NAME.search(part.text) and is_variable(part.code)]
    return named[-1] if named else None


def _equals(part: Site, value: float) -> bool:
    try:
        return bool(math.isclose(ast.literal_eval(part.code), value, rel_tol=1e-6))
    except (ValueError, TypeError):
        return False


def _with_literal(case: Case, clue: Clue, value: float) -> dict[int, Expression]:
    """New values for a constant, and for its repeats."""
    node, became = clue.node, case.evidence.value(clue.element)
    values = {}
    for other in repeats(case.recording.written, node):
        if (other.dtype, other.shape) != (node.dtype, node.shape):
            continue
        if node.shape:
            array = other.attrs["value"]
            mended = np.where(array == became, np.asarray(value, array.dtype), array)
            values[other.id] = apply("constant", mended)
        elif as_written(other) == as_written(node):
            values[other.id] = apply("constant", value, node.dtype)
    return values


def floored_mask(case: Case) -> Iterator[Proposal]:
    """Floor a sum that overflowed because a mask had already put it at the dtype's very end."""
    clue, evidence = case.origin, case.evidence
    node = clue.node
    if Cause.OVERFLOW not in clue.causes or node.op not in ("add", "subtract"):
        return
    largest = float_limits(node.dtype)[2]
    filled = any(abs(evidence.value(each)) == largest for each in evidence.operands(clue.element))
    if not filled or evidence.value(clue.element) > 0 or (site := site_of(node.source)) is None:
        return
    module = {"torch": "torch", "jax": "jnp"}.get(case.dialect, "np")
    floored = apply("maximum", X, Named(-largest, f"{module}.finfo({module}.{node.dtype}).min"))
    if isinstance(site.code, ast.AugAssign):
        target, other = map(site.text_of, site.operands)
        total = f"{target} {'+' if node.op == 'add' else '-'} {atom(other)}"
        new = f"{target} = {code(floored, case.dialect, total)}"
    else:
        new = code(floored, case.dialect, site.text)
    purpose = ", to floor the masked scores at the lowest finite value"
    values = {each.id: floored for each in repeats(case.recording.written, node)}
    proposal = retyping(case, site, new, purpose, changes_maths=True)
    yield replace(proposal, edit=Edit(values), in_a_copy=False)  # It is no last resort, even there.


def _additive_mask(case: Case, fill: Node) -> Iterator[Proposal]:
    """Pass `gl.nn.attention` its bool mask as floats, since its −Inf is not the user's to edit."""
    written, source = case.recording.written, fill.source
    selections = [node for node in written if node.op == "where" and node.source == source]
    # What `causal` hides stays hidden.
    causal = {node.id for node in written if node.op == "less_equal" and node.source == source}
    maskings = [node for node in selections if node.args[0] not in causal]
    if not maskings:
        return
    values = {}
    for node in maskings:
        bias = apply("astype", apply("where", ValueOf(node.args[0]), 0, -1e9), node.dtype)
        values[node.id] = apply("add", ValueOf(node.args[1]), bias)
    mask = written[maskings[0].args[0]]
    name = (mask.source != source and naming.quote(case.recording, mask)) or "mask"
    change = f"pass {code(apply('where', X, 0, -1e9), case.dialect, name)} as the mask{_EVENLY}"
    yield Proposal(instruction(case, source, change), source, Edit(values), changes_maths=True)


def _large(dtype: DType) -> float:
    """A fill that swamps any score, and leaves room to subtract another."""
    return 1e4 if dtype == FLOAT16 else 1e9


def small_literal(dtype: DType) -> float:
    """The smallest power of ten that the dtype holds with all its digits, down to 1e-12."""
    return max(float(f"1e{math.ceil(math.log10(float_limits(dtype)[1]))}"), 1e-12)
