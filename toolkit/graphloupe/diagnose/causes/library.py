"""An Inf or a NaN with which one of JAX's functions answers, where its user wrote no literal."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from graphloupe.diagnose.causes.case import Case, Clue, Trouble
from graphloupe.diagnose.causes.masks import through_copies
from graphloupe.diagnose.causes.precision import check_rounding
from graphloupe.diagnose.causes.zeros import explain_zero
from graphloupe.diagnose.search.evidence import Element
from graphloupe.diagnose.wording import naming
from graphloupe.record.diagnosis import Cause

QUANTILES = ("ndtri", "ppf", "isf")
_DENSITIES = ("logpdf", "logpmf")
_OF_TWO = ("rel_entr", "kl_div")
"""They test their arguments in several choices."""
_PARTIAL = (*QUANTILES, *_DENSITIES, *_OF_TWO, "pdf", "pmf", "logcdf", "logsf", "entr")
_SEGMENTS = ("segment_max", "segment_min")
_REFUSALS = {
    "logsumexp": "its weights b make the sum negative",
    "expm": "the matrix's norm needs more squarings than max_squarings",
}
"""The one reason for which each of these gives a NaN of its own."""
_MOST_SEARCHED = 60
_MOST_NAMED = 3


def check_answer(case: Case, path: Sequence[Clue]) -> bool:
    """Blame the arguments of the function whose own literal a path ends at."""
    source = path[-1].node.source
    if case.dialect != "jax" or path[-1].node.op != "constant" or source is None:
        return False
    if path[-1].node.shape:  # It is an array that the function was given.
        return False
    inside = [clue for clue in path if clue.node.source == source]
    if source.via in _SEGMENTS:
        return _empty_segment(case, inside, source.via)
    if source.via in _REFUSALS and math.isnan(case.evidence.value(path[-1].element)):
        _refusal(case, inside[0], source.via)
        return True
    named = re.match(r"(?:\w+\.)*?((?:\w+\.)?\w+)\(", source.expression)
    function = named[1] if named else source.via or ""
    return source.via in _PARTIAL and _outside_the_support(case, inside, function)


def _empty_segment(case: Case, inside: Sequence[Clue], function: str) -> bool:
    evidence, result = case.evidence, inside[0]
    ops = (evidence.whole(clue.node) for clue in inside)
    scatter = next((op for op in ops if naming.op_name(op).startswith("scatter")), None)
    if scatter is None or evidence.stats(evidence.trace.node(scatter.args[-1])).inf:
        return False  # The segment may hold only masked values.
    value = naming.figure(evidence, result.element)
    case.origin, case.trouble = result, Trouble("empty-segment", result.node)
    case.blame(result, Cause.ALL_MASKED, "an empty segment")
    case.what = f"{function} gave {value}{naming.at(result.element.at)}"
    case.because.append("that segment is empty")
    case.say(
        result, "No id points to that segment.", f"For an empty one, {function} gives {value}."
    )
    return True


def _refusal(case: Case, result: Clue, function: str) -> None:
    case.origin = result
    case.trouble = Trouble("refused", result.node, facts={"function": function})
    case.blame(result, Cause.DOMAIN, f"{function} gives NaN")
    case.what = f"{function} gave NaN"
    case.because.append(_REFUSALS[function])
    case.say(result, f"{function} gives NaN if {_REFUSALS[function]}.", "JAX raises no error.")


def _outside_the_support(case: Case, inside: Sequence[Clue], function: str) -> bool:
    evidence, result = case.evidence, inside[0]
    choices = [clue for clue in inside if clue.node.op == "where"]
    via, value = result.node.source and result.node.source.via, evidence.value(result.element)
    choices = choices if via in _OF_TWO else choices[-1:]
    given = [case.add(each, result) for each in _tested(case, choices)]
    if not given:
        return False
    facts = {"function": function, "argument": given[0].element}
    case.origin, case.trouble = result, Trouble("outside-support", result.node, facts=facts)
    case.blame(result, Cause.DOMAIN, "no finite value there")
    figure = naming.figure(evidence, result.element)
    if via in _DENSITIES and value == -math.inf:
        case.what = f"{function} was given a value outside its support"
    else:
        case.what = f"{function} has no finite value at its argument{'s' * (len(given) > 1)}"
    with case.digging():
        for clue in given:
            _explain(case, clue)
    case.say(result, f"{function} is {figure} there.", "JAX raises no error for that.")
    return True


def _explain(case: Case, argument: Clue) -> None:
    """Name an argument's value, and blame precision if that is what put it on an edge."""
    evidence, known = case.evidence, list(case.because)
    value, is_computed = evidence.value(argument.element), bool(argument.node.args)
    if is_computed and value == 0:
        explain_zero(case, argument)
    elif not (is_computed and value == 1 and check_rounding(case, argument, 1, -1)):
        case.state_value(case.add(through_copies(evidence, argument.element), argument))
    is_spoilt = {Cause.UNDERFLOW, Cause.ROUNDING}.intersection(case.causes)
    deeper = [each for each in case.because if is_spoilt and each not in known]
    name = case.element_name(argument)
    if argument.node.op == "sum" and _is_inside(argument, case.origin):
        name = f"the sum of {case.call(Element(argument.node.args[0], ()))}"
    case.because = [*known, f"{name} is {naming.figure(evidence, argument.element)}", *deeper]


def _is_inside(clue: Clue, call: Clue) -> bool:
    return clue.node.source == call.node.source


def _tested(case: Case, choices: Sequence[Clue]) -> list[Element]:
    """The arguments' elements that the conditions of a function's choices read, or their sums."""
    evidence, found = case.evidence, list[Element]()
    pending = [evidence.operands(clue.element)[0] for clue in reversed(choices)]
    for element in pending:  # It grows as it is read: a breadth-first search.
        node = evidence.node(element)
        if node.op == "constant" or len(pending) > _MOST_SEARCHED:
            continue
        if node.given or node.source != choices[0].node.source or node.op == "sum":
            found.append(element)
            continue
        terms = evidence.terms(element)
        if node.op in ("logical_and", "logical_or"):
            value = evidence.value(element)
            read = terms.elements(lambda values, v=value: values == v, 1)
        else:
            read = [each.element() for each in terms.operands if len(each.values) == 1]
        pending += [each for each in read if each not in pending]
    return sorted(found, key=lambda each: not each.at)[:_MOST_NAMED]
