"""One path, from its symptom through its origin to the root causes."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import numpy as np

from graphloupe.diagnose.causes.case import HIDDEN, Case, Clue, Trouble
from graphloupe.diagnose.causes.functions import (
    check_alignment,
    check_masked_label,
    check_one_sample,
    note_solver,
    solver_of,
)
from graphloupe.diagnose.causes.growth import dominant, explain_size
from graphloupe.diagnose.causes.library import check_answer
from graphloupe.diagnose.causes.literals import explain_literal
from graphloupe.diagnose.causes.masks import (
    check_all_masked,
    check_ignored,
    copies_behind,
    through_copies,
)
from graphloupe.diagnose.causes.matrices import check_matrix, check_spectrum
from graphloupe.diagnose.causes.precision import check_rounding
from graphloupe.diagnose.causes.probing import probe
from graphloupe.diagnose.causes.state import check_running_statistics, check_uninitialised
from graphloupe.diagnose.causes.wrapping import check_wrapping
from graphloupe.diagnose.causes.zeros import (
    explain_zero,
    named_operand,
    report_lost,
    variable_behind,
)
from graphloupe.diagnose.search.evidence import Element, Evidence, Operand, reads_data
from graphloupe.diagnose.search.survey import Path, carriers, path_from, turning_point
from graphloupe.diagnose.wording import naming, places
from graphloupe.ir.dtypes import compute_dtype
from graphloupe.ir.op import OPS, Hazard
from graphloupe.record.diagnosis import Cause, lost_literal
from graphloupe.record.graph import Node, topological
from graphloupe.record.notation import brackets, counted, float_limits, is_float, number
from graphloupe.record.traits import Trait, has

_DIVISIONS = ("divide", "floor_divide", "remainder")
_SHORT_TRAIL = 8
_MOST_REBIRTHS = 20


def investigate(evidence: Evidence, path: Path) -> Case:
    """The case for a path that `survey` found."""
    case = Case(evidence, path[0])
    case.extend(path[1:], case.symptom)
    clues = list(case.clues)
    turn = turning_point(evidence, path)
    end = clues[-1]

    accident = not evidence.deliberate(end.element) or (turn is None and end.node.op != "constant")
    suspect = end if accident or turn is None else clues[turn]
    if suspect.node.op == "constant":  # A library function may answer with a NaN of its own.
        choices = (clue for clue in reversed(clues) if clue.node.op == "where")
        suspect = next(choices, suspect)
    if recognised := check_answer(case, clues) or _is_recognised(case, suspect):
        turn = None if case.origin is clues[turn or 0] else turn
    elif accident:
        _birth(case, end)
    elif turn is None:
        explain_literal(case, clues)
        check_masked_label(case, clues)
    else:
        case.origin = clues[turn]
    _note_gaps(case, clues)
    with case.digging():
        for clue in clues[turn or 0 :]:
            check_all_masked(case, clue, is_root=not accident)
    if turn is not None:
        _turn(case, clues[turn])
    with case.digging():
        # A `where` within the library function is no mask of the user's.
        outside = [clue for clue in clues if clue.node.source != suspect.node.source]
        check_ignored(case, outside if recognised else clues)
        note_solver(case)
        check_uninitialised(case)
    check_running_statistics(case)
    return case


def _is_recognised(case: Case, clue: Clue) -> bool:
    """Whether the element was born in a library function, for a reason of its own."""
    checks = (check_matrix, check_alignment, check_one_sample)
    return bool(clue.node.args) and any(check(case, clue) for check in checks)


def _note_gaps(case: Case, clues: Sequence[Clue]) -> None:
    """Say where the path was not followed element by element."""
    guessed, route, mixed = [], case.evidence.route, False
    for clue in clues[:-1]:
        if leap := case.evidence.leap(clue.element):
            clue.note = f"spread through {counted(leap.length, 'op')}"
            mixed |= route is not None and route.is_mixed(leap.landing)
            continue
        # Behind a shut op with only one fault, any path leads to that fault.
        matters = route is None or route.is_mixed(case.evidence.whole(clue.node).id)
        if clue.node.op == "foreign" and clue is not case.origin and matters:
            guessed.append(clue.node.label)
    if mixed:
        case.notes.append(
            "Several faults mix on the way, and the call is too large to follow one element. "
            "This one is real, but a mask further on may keep it from the result."
        )
    if guessed:
        case.notes.append(f"The path through {guessed[0]} is a guess: its own framework runs it.")


def _birth(case: Case, clue: Clue, rebirths: int = 0) -> None:
    """Say how a non-finite element arose from finite ones, or came in from outside."""
    evidence, node = case.evidence, clue.node
    case.origin = clue
    if node.given:
        _bad_input(case, clue)
    elif node.op == "constant":
        report_lost(case, clue)
        case.because.pop()
        case.what = lost_literal(node, clue.element.at).partition(",")[0]
    elif node.op == "foreign":
        _shut(case, clue)
    elif hazard := evidence.hazard(clue.element):
        _singularity(case, clue, hazard, rebirths)
    elif _overflowed(evidence, clue):
        _overflow(case, clue)
    elif node.op == "mean" and not len(evidence.terms(clue.element).operands[0].values):
        case.blame(clue, Cause.DIVISION_BY_ZERO, "0 / 0")
        case.what = "a mean was taken over no elements"
        case.because += _empty_selection(evidence, node)
        case.say(clue, "The mean of no elements is 0 / 0,", "which is NaN.")
    elif evidence.opened:
        _shut(case, clue)  # Its kernel does not compute it as its formula says.
    else:
        value, device = naming.figure(evidence, clue.element), case.recording.device
        case.what = (
            f"{case.call(clue)} gave {value} from finite operands, for no reason that is known"
        )
        case.notes.append(
            f"The evidence ends here: {naming.formula(evidence, clue.element)} should be "
            f"{number(evidence.exact(clue.element))}, but {device} gave {value}. "
            "gl.bisect checks the generated code."
        )


def _shut(case: Case, clue: Clue) -> None:
    """A birth inside an op that only its framework can run."""
    op = case.evidence.whole(clue.node)
    # What mends a whole program, when it is changed, says nothing of what went wrong in it.
    if op.args and (naming.op_name(op) in ("shard_map", "xla_pmap") or not probe(case, clue)):
        case.notes.append(f"The evidence ends here: graphloupe cannot see inside {op.operation}.")
    if case.trouble is None:
        case.what = f"{op.operation}, which its own framework runs, gave it from finite operands"


def _empty_selection(evidence: Evidence, mean: Node) -> list[str]:
    """A clause on the earliest empty tensor behind a mean that the user's code names, if any."""
    node, mean = evidence.native.node, evidence.whole(mean)  # A translation drops what is empty.
    behind = topological([mean.id], lambda id: [a for a in node(id).args if 0 in node(a).shape])
    for id in behind:
        if id != mean.id and (name := naming.quote(evidence.recording, node(id))):
            return [f"{name} has the shape {brackets(node(id).shape)}"]
    return []


def _bad_input(case: Case, clue: Clue) -> None:
    element, value = case.element_name(clue), naming.figure(case.evidence, clue.element)
    case.blame(clue, Cause.BAD_INPUT, f"{value} came in")
    if clue.node.op == "input":
        subject = element if element.startswith("the ") else f"the argument {element}"
        case.what = f"{subject} was already {value}"
    else:
        case.what = f"{element} was already {value} before the call"
    scheduler = clue.node.attrs.get("scheduler")
    text = f"Its scheduler is {scheduler}." if scheduler else _extent(case, clue).strip()
    case.say(clue, f"{element} came in as {value}.", text)


def _singularity(case: Case, clue: Clue, hazard: Hazard, rebirths: int) -> None:
    """A pole or a domain error: find why the operand lay there."""
    evidence, node = case.evidence, clue.node
    operands = evidence.operands(clue.element)
    formula, value = naming.formula(evidence, clue.element), naming.figure(evidence, clue.element)
    case.blame(clue, hazard.cause, f"{formula} = {value}")
    written = naming.sides(node.source) if evidence.opened else None
    if node.phase == "backward" and not naming.is_by_hand(case.recording, node):
        case.what = f"{case.call(clue)} met {hazard.text}"
    elif (node.op == "reciprocal" and written) or (node.op in _DIVISIONS and hazard.blame == (1,)):
        case.what = f"{written[0] if written else case.call(operands[0])} was divided by 0"
        case.what += f" ({written[1]})" if written else ""
        if within := re.fullmatch(r"the [a-z ]+ in ([\w.]+) was divided by 0", case.what):
            case.what = f"{within[1]} divided by 0"  # Its own steps mean nothing to its caller.
        elif evidence.opened and not written and evidence.node(operands[0]).literal:
            function = naming.function_name(evidence.whole(node))
            case.what = case.what if "div" in function else f"{function} met its pole"
    else:
        where = (
            naming.place(node.source, node.source)
            if node.source and node.source.line
            else "the graph"
        )
        case.what = f"{where} computed {formula}"

    culprit = case.add(operands[hazard.blame[0]], clue)
    at = evidence.value(culprit.element)
    via = node.source.via if node.source else None
    spread = node.op == "divide" and via in ("var", "std", "var_mean", "std_mean")
    if at == 0 and spread and not reads_data(evidence.graph, culprit.node.id):
        case.because.append(f"{via} has too few elements for its correction")
        case.say(clue, f"{via} divides by n less its correction,", "which is 0 here.")
    else:
        with case.digging():
            _explain_operand(case, clue, culprit, rebirths)
    if Cause.ALL_MASKED in case.causes and evidence.whole(node).label.startswith("nll_loss"):
        case.what = f"{node.source.via if node.source else 'the loss'} averaged over no targets"
    _singular_gradient(case, clue)
    case.say(clue, f"{formula} = {value},", f"{hazard.text}.{_extent(case, clue)}")


def _explain_operand(case: Case, clue: Clue, culprit: Clue, rebirths: int) -> None:
    """Find why an operand lies on or across a singular point."""
    at = case.evidence.value(culprit.element)
    if check_wrapping(case, culprit):
        return
    if at == 0:
        absorbed = explain_zero(case, culprit)
        if absorbed is not None and rebirths < _MOST_REBIRTHS:
            _through_absorption(case, absorbed, rebirths)
    elif not check_rounding(case, culprit, *_edge(clue, at)):
        _plain_value(case, culprit)


def _edge(clue: Clue, at: float) -> tuple[float, int]:
    """The singular point nearest to an operand's value, and the direction of the domain from it."""
    low, high = getattr(OPS[clue.node.op], "domain", None) or (0, math.inf)
    return (high, -1) if at >= high else (low, 1)


def _through_absorption(case: Case, infinite: Clue, rebirths: int) -> None:
    """The zero came from an Inf, as in 1 / Inf. If that was an accident, it is the true origin."""
    evidence = case.evidence
    path = path_from(evidence, infinite.element)
    end = case.extend(path[1:], infinite)
    assert infinite.parent is not None
    if not evidence.deliberate(end.element):
        later, case.because = case.what, []
        _birth(case, end, rebirths + 1)
        case.what += f", and in the end {later}"
    formula = naming.formula(evidence, infinite.parent.element)
    infinite.parent.note = f"{formula} = 0"
    case.say(infinite.parent, f"{formula} = 0,", "which hid the Inf for a while.")


def _plain_value(case: Case, clue: Clue) -> None:
    """Rounding is not to blame for an operand: show where its value comes from."""
    evidence = case.evidence
    end = case.extend(copies_behind(evidence, clue.element)[1 : _SHORT_TRAIL + 1], clue)
    if check_spectrum(case, end):
        return
    given = _negative_factor(case, end)
    if given is None and end.node.op in ("add", "multiply"):
        given = named_operand(case, end) if end.node.op == "add" else variable_behind(case, end)
    if given is not None and evidence.value(given.element) * evidence.value(end.element) > 0:
        end = given
    end = case.as_the_user_sees(end)
    if end.node.op != "constant" or end.node.shape:
        case.because.append(f"{case.element_name(end)} is {naming.figure(evidence, end.element)}")
        case.state_value(end, innocent=True)


def _negative_factor(case: Case, clue: Clue) -> Clue | None:
    """The stored factor, such as a learnt gain, that alone makes an element negative."""
    evidence, path = case.evidence, [clue.element]
    while evidence.opened and evidence.value(path[-1]) < 0 and len(path) <= _SHORT_TRAIL:
        node = evidence.node(path[-1])
        if not node.args:
            return case.extend(path[1:], clue) if node.is_state else None
        terms = evidence.terms(path[-1])
        if terms.how != "copy" and node.op not in ("add", "multiply", "divide", "astype"):
            return None
        signed = [each for each in terms.operands if _may_be_negative(evidence, each)]
        if len(signed) != 1:
            return None
        path.append(signed[0].element())
    return None


def _may_be_negative(evidence: Evidence, operand: Operand) -> bool:
    """Whether any element of an operand's tensor is below 0."""
    if not len(operand.values):
        return False
    source = through_copies(evidence, operand.element())
    if (node := evidence.node(source)).op == "constant":
        return evidence.value(source) < 0
    return (evidence.stats(node).min or 0) < 0


def _singular_gradient(case: Case, clue: Clue) -> None:
    """A pole in a backward node is a singular gradient if the forward value is finite there."""
    node, evidence = clue.node, case.evidence
    if node.phase != "backward" or node.gradient_of is None or solver_of(node):
        return
    forward = evidence.trace.node(node.gradient_of)
    if naming.is_by_hand(case.recording, node):
        if evidence.forward_is_finite(forward):
            case.blame(clue, Cause.SINGULAR_GRADIENT)
            if case.origin is clue:
                case.what += " in a backward pass that was written by hand"
        return
    aligned, at = forward.shape == node.shape, Element(forward.id, clue.element.at)
    shown = aligned and forward.op != "foreign"
    if evidence.opened and not shown and not evidence.forward_is_finite(forward):
        return
    if math.isfinite(evidence.value(at)) if aligned else evidence.stats(forward).finite:
        case.blame(clue, Cause.SINGULAR_GRADIENT)
        what = naming.formula(evidence, at) if shown else naming.function_name(forward)
        if case.origin is clue:
            case.what = f"{what} is finite, but its derivative is not"
        case.say(clue, f"{what} has no finite derivative.", "The forward value is finite.")
    elif shown and case.origin is clue:
        what = f"{naming.formula(evidence, at)} is {naming.figure(evidence, at)}"
        scalars = (x for x in evidence.native.graph if x.phase == "forward" and not x.shape)
        # A JAX step need not return its loss, which is then no symptom though it is not finite.
        is_hidden = all(evidence.stats(each).finite for each in scalars if each.args)
        case.what = what + (HIDDEN if is_hidden else ", and spoils the gradient")
    is_unary = len(forward.args) == 1 and has(forward.op, Trait.ELEMENTWISE)
    if shown and evidence.opened and is_unary and not case.because:
        with case.digging():
            argument = case.add(evidence.operands(at)[0], clue)
            if naming.quote(case.recording, argument.node):
                value = naming.figure(evidence, argument.element)
                case.because.append(f"{case.element_name(argument)} is {value}")


def _overflowed(evidence: Evidence, clue: Clue) -> bool:
    """Whether the result, or a partial sum or product on the way to it, is beyond the dtype."""
    terms, dtype = evidence.terms(clue.element), clue.node.dtype
    largest = float_limits(dtype)[2]
    if not abs(evidence.exact(clue.element)) < largest * (1 - 1e-5):
        return any(len(operand.values) for operand in terms.operands)
    sizes = np.abs(terms.summands())
    with np.errstate(all="ignore"):
        if terms.how == "multiply":
            bound = np.prod(np.maximum(sizes, 1))
        elif terms.how in ("add", "dot"):
            bound = np.sum(sizes)
        else:
            return False
    return bool(bound >= float_limits(compute_dtype(dtype))[2] * 0.99)


def _overflow(case: Case, clue: Clue) -> None:
    evidence, dtype = case.evidence, clue.node.dtype
    formula, largest = naming.formula(evidence, clue.element), float_limits(dtype)[2]
    case.blame(clue, Cause.OVERFLOW, f"{formula} → {naming.figure(evidence, clue.element)}")
    written = clue.node.phase != "backward" or naming.is_by_hand(case.recording, clue.node)
    short = len(formula) <= 24 and written and clue.node.op != "astype"
    module = places.stock_module(case.recording, clue.node) if clue.node.phase == "forward" else ""
    case.what = f"{module or (formula if short else case.call(clue))} overflowed {dtype}"
    with case.digging():
        if not _is_huge_literal(case, clue):
            explain_size(case, clue)
    exact = evidence.exact(clue.element)
    if abs(exact) < largest * (1 - 1e-5):
        fact = f"A partial result of {formula} is"
    elif clue.node.op == "astype" or naming.wide_number(exact) is None:
        fact = f"{naming.sentence(formula)} is"
    else:
        fact = f"{naming.sentence(formula)} = {naming.wide_number(exact)}, which is"
    lead = f"{module or case.call(clue)} overflowed."
    case.say(clue, lead, f"{fact} beyond {dtype}'s {number(largest)}.{_extent(case, clue)}")


def _is_huge_literal(case: Case, clue: Clue) -> bool:
    """Blame a literal that a kernel holds in a wider dtype, and that its result cannot hold."""
    evidence, dtype = case.evidence, clue.node.dtype
    inside = evidence.operands(clue.element)[0] if clue.node.op == "astype" else clue.element
    if not evidence.opened or evidence.node(inside).op not in ("add", "subtract", "multiply"):
        return False
    for operand in (through_copies(evidence, each) for each in evidence.operands(inside)):
        node, value = evidence.node(operand), evidence.value(operand)
        if node.op == "constant" and not node.shape and abs(value) > float_limits(dtype)[2]:
            literal = case.add(operand, case.add(inside, clue))
            case.blame(literal, Cause.LOST_CONSTANT, f"beyond {dtype}")
            case.because.append(f"the literal {number(value)} is beyond {dtype}")
            return True
    return False


def _extent(case: Case, clue: Clue) -> str:
    """A sentence on how much of the node is bad, with a space before it."""
    stats = case.evidence.stats(clue.node)
    bad = stats.nan + stats.inf
    if stats.size == 1:
        return ""
    return f" {bad:,} of {stats.size:,} elements there {'is' if bad == 1 else 'are'} NaN or Inf."


def _turn(case: Case, clue: Clue) -> None:
    """The node that made NaN of an Inf."""
    evidence = case.evidence
    if clue.node.op == "foreign":
        if case.origin is clue and probe(case, clue):
            return
        case.what = case.what or f"{clue.node.label}, which its own framework runs, made NaN of Inf"
        return
    hazard = evidence.hazard(clue.element)
    formula = naming.formula(evidence, clue.element)
    if evidence.terms(clue.element).how != "apply":
        formula = f"a {naming.noun(clue.node)} with Inf − Inf or 0 · Inf among its terms"
    case.blame(clue, hazard.cause if hazard else Cause.INDETERMINATE, f"{formula} = NaN")
    # The other Inf of the pair may be the one that shows an emptied reduction.
    for other in carriers(evidence, clue.element):
        if other not in case:
            branch = path_from(evidence, other)
            ends = [at for at, each in enumerate(branch) if evidence.node(each).op == "max"]
            for at in ends[:1]:
                if (evidence.terms(branch[at]).operands[0].values == -math.inf).all():
                    emptied = case.extend(branch[: at + 1], clue)
                    if not check_all_masked(case, emptied, is_root=case.origin is clue):
                        _emptied_row(case, emptied)
    if case.origin is clue:
        case.what = f"{formula} is NaN"
        whole = evidence.whole(clue.node)
        function = naming.function_name(whole)
        is_a_step = whole.id != clue.node.id or function != naming.op_name(whole)
        is_plain = function in (clue.node.op, "addmm", "mm", "bmm")
        if evidence.opened and is_a_step and not is_plain:
            case.what += f" inside {function}"
        fill = case.evidence.node(path_from(evidence, clue.element)[-1])
        written = fill.source if fill.op == "constant" else None
        elsewhere = written and clue.node.source and written.line != clue.node.source.line
        place = f", from {naming.place(written, clue.node.source)}" if written and elsewhere else ""
        zeros = evidence.terms(clue.element).elements(lambda values: values == 0, 1)
        if evidence.opened and clue.node.op == "multiply" and zeros and not case.because:
            factor = case.add(through_copies(evidence, zeros[0]), clue)
            case.because.append(f"{case.element_name(factor)} is 0 where a mask put the Inf")
        case.say(clue, f"{formula} is NaN.", f"The Inf itself is there on purpose{place}.")
    else:
        case.say(clue, "The Inf became NaN,", f"in {formula}.")


def _emptied_row(case: Case, maximum: Clue) -> None:
    """Say that a whole row became −Inf by accident, which leaves a softmax nothing to weigh."""
    if Cause.ALL_MASKED not in case.causes and Cause.OVERFLOW in case.origin.causes:
        function = naming.function_name(maximum.node)
        if case.evidence.value(case.origin.element) == -math.inf:
            case.what += f" across a whole row that {function} reads"
        case.trouble = case.trouble or Trouble("emptied-row", maximum.node)
        case.say(maximum, "Every element of the row became −Inf,", f"so {function} has no answer.")


def follow_finite(evidence: Evidence, element: Element) -> Case:
    """The case for an element that is finite: where its value chiefly comes from."""
    case = Case(evidence, element)
    start, value = case.symptom, evidence.value(element)
    if value == 0 and is_float(start.node.dtype):
        if (absorbed := explain_zero(case, start)) is not None:
            case.what = "it is 0"
            _through_absorption(case, absorbed, 0)
            case.what = case.what.removesuffix(", and in the end it is 0")
        return case
    if abs(value) > 100:
        explain_size(case, start)
    else:
        clue = start
        for _ in range(_SHORT_TRAIL * 3):
            if (found := dominant(evidence, clue.element)) is None:
                break
            clue = case.add(found[0], clue)
    case.origin = case.clues[-1]
    if start.node.args:
        formula = naming.formula(evidence, element)
        case.say(start, f"It is {formula}.", "The chain follows the largest operand at each node.")
    return case
