"""A NaN or Inf that the program spells out, and the condition that let it through."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from graphloupe.diagnose.causes.case import Case, Clue, Trouble
from graphloupe.diagnose.causes.masks import through_copies
from graphloupe.diagnose.causes.zeros import explain_zero
from graphloupe.diagnose.search.evidence import Element
from graphloupe.diagnose.wording import naming, places
from graphloupe.ir.dtypes import BOOL
from graphloupe.record.diagnosis import Cause
from graphloupe.record.notation import is_float


def explain_literal(case: Case, clues: Sequence[Clue]) -> None:
    """Say how a NaN or Inf that was written as such reached the result."""
    evidence, end = case.evidence, clues[-1]
    value = naming.figure(evidence, end.element)
    case.origin = end
    if name := _computed_number(case, end):
        case.blame(end, Cause.BAD_INPUT, f"{value} came in")
        case.what = f"the Python number {name} was already {value}"
        case.say(
            end,
            f"{name} came in as {value}.",
            "No tensor op made it, so its own cause is not known.",
        )
        return
    case.blame(end, Cause.LITERAL, "written in the program")
    case.what = f"the {value} written in the program reached it"
    choice = next((clue for clue in reversed(clues) if clue.node.op == "where"), None)
    if choice is None:
        case.say(end, f"The program holds a literal {value}.")
        return
    condition = case.add(evidence.operands(choice.element)[0], choice)
    test = _deciding(case, condition)
    if test.node.name == "the index's bounds check":
        _out_of_range(case, choice, test)
        return
    fact = f"{case.element_name(test)} is {naming.figure(evidence, test.element)}"
    detail = f" ({naming.formula(evidence, test.element)})" if test.node.args else ""
    is_fill = naming.function_name(choice.node).startswith("masked_fill")
    case.what = chosen = f"`{'masked_fill' if is_fill else 'where'}` chose the literal {value}"
    case.because.append(fact + detail)
    if test.node.op in ("equal", "not_equal"):
        _tested_zero(case, test)
    case.say(choice, f"{chosen},", f"as {fact}{detail}.")
    _masked_class(case, choice)


def _computed_number(case: Case, constant: Clue) -> str | None:
    """The variable of a NaN in code such as `loss * scale`, whose line spells no NaN."""
    evidence, source = case.evidence, constant.node.source
    written = naming.sides(source) if evidence.opened else None
    if source is None or written is None or "nan" in source.expression.lower():
        return None
    if constant.node.shape or not math.isnan(evidence.value(constant.element)):
        return None
    op = evidence.whole(case.enclosing(constant.parent or constant).node)
    tensors = {naming.quote(case.recording, evidence.trace.node(id)) for id in op.args}
    numbers = [side for side in written if side not in tensors]
    return numbers[0] if len(numbers) == 1 else None


def _masked_class(case: Case, choice: Clue) -> None:
    """Say why a cross-entropy read a class whose score a mask had made −Inf."""
    inside = [
        clue
        for clue in choice.ancestry()
        if clue.node.source and re.search("cross_?entropy|nll", clue.node.source.via or "", re.I)
    ]
    if not inside or case.dialect != "torch" or not case.evidence.opened:
        return
    name = inside[0].node.source and inside[0].node.source.via
    if any(case.evidence.whole(clue.node).label.startswith("nll_loss") for clue in inside):
        why = "the target is that very class"
    else:
        why = "label smoothing or a soft target gives every class a share"
        case.trouble = Trouble("masked-class", inside[0].node)
    case.what += f" for a class that {name} reads"
    case.because.append(why)
    case.say(inside[0], f"{name} reads that −Inf,", f"as {why}.")


def _out_of_range(case: Case, choice: Clue, test: Clue) -> None:
    """Blame an index beyond its axis, for which JAX gives a fill value and no error."""
    evidence = case.evidence
    index, bound = evidence.operands(test.element)
    given = case.add(through_copies(evidence, index), test)
    name, value = case.element_name(given), naming.figure(evidence, given.element)
    source = choice.node.source
    reader = (
        places.stock_module(case.recording, choice.node) or (source and source.via) or "indexing"
    )
    limit = (
        f"beyond the last, {evidence.scalar(bound)}" if test.node.op == "less_equal" else "below 0"
    )
    case.origin, case.trouble = choice, Trouble("out-of-range", given.node)
    case.what = f"{reader} was given an index that is out of range"
    case.because.append(f"{name} is {value}")
    text = f"JAX raises no error for that, and gives {naming.figure(evidence, choice.element)}."
    case.say(choice, f"The index {evidence.scalar(index)} is {limit}.", text)


def _tested_zero(case: Case, test: Clue) -> None:
    """If a comparison found a 0 that only underflow or rounding made, that is the root cause."""
    evidence = case.evidence
    operands = evidence.operands(test.element)
    computed = [each for each in operands if evidence.node(each).args]
    if any(map(evidence.value, operands)) or not computed:
        return
    if is_float(evidence.node(computed[0]).dtype):
        known = len(case.because)
        explain_zero(case, case.add(computed[0], test))
        case.because = case.because[known:] or case.because


def _deciding(case: Case, clue: Clue) -> Clue:
    """Follow a condition through logic to the comparison that settled it, and its operands."""
    evidence = case.evidence
    while clue.node.args and evidence.node(Element(clue.node.args[0], ())).dtype == BOOL:
        value = evidence.value(clue.element) != (clue.node.op == "logical_not")
        found = evidence.terms(clue.element).elements(lambda values, v=value: values == v, 1)
        if not found:
            break
        clue = case.add(found[0], clue)
    for operand in evidence.terms(clue.element).operands if clue.node.args else ():
        if len(operand.values) == 1 and (operand.node.op != "constant" or operand.node.shape):
            end = case.add(operand.element(), clue)
            while (source := evidence.copied_from(end.element)) is not None:
                end = case.add(source, end)
    return clue
