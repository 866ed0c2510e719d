"""From a failing call to its `Diagnosis`: choose the faults, and put each into words."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NoReturn

import numpy as np

from graphloupe.diagnose.bisect import rewrite_behind
from graphloupe.diagnose.causes.case import Case
from graphloupe.diagnose.causes.divergence import check_divergence
from graphloupe.diagnose.causes.growth import explain_size
from graphloupe.diagnose.causes.investigate import follow_finite, investigate
from graphloupe.diagnose.causes.recurrence import note_entry
from graphloupe.diagnose.fixes.choosing import tried_fixes
from graphloupe.diagnose.outline import outline
from graphloupe.diagnose.search import composites
from graphloupe.diagnose.search.evidence import Element, Evidence, element_at
from graphloupe.diagnose.search.route import magnitude
from graphloupe.diagnose.search.survey import survey
from graphloupe.diagnose.wording import naming
from graphloupe.ir import progress
from graphloupe.ir.dtypes import FLOAT64, cast
from graphloupe.record.diagnosis import Cause, Diagnosis, Fix, Link
from graphloupe.record.errors import BoundsError, UnavailableError
from graphloupe.record.notation import Index, brackets, number
from graphloupe.record.queries import Failing, Subject
from graphloupe.record.trace import Trace


def explain(
    trace: Trace, failing: Failing | None = None, subject: Subject | None = None
) -> Diagnosis | None:
    """Say why a call gave NaN or Inf; None if it gave none. `subject` is for the explorer."""
    with progress.showing(trace.recording.name, "Diagnosing"):
        evidence = Evidence(trace, failing)
        try:
            diagnosis = _explain(evidence)
        except Exception as error:  # Whatever stopped the search, the statistics still stand.
            if (diagnosis := outline(evidence, _why_stopped(error))) is None:
                raise
        if diagnosis is None and trace.cut_short:
            diagnosis = outline(evidence, trace.cut_short) or _unfinished(evidence)
    if diagnosis is None:
        return None
    others = [replace(other, subject=subject) for other in diagnosis.others]
    return replace(diagnosis, subject=subject, others=others)


def _why_stopped(error: Exception) -> str:
    if isinstance(error, UnavailableError):
        return error.fact
    return "memory ran out." if isinstance(error, MemoryError) else f"the search raised {error!r}."


def _unfinished(evidence: Evidence) -> NoReturn:
    fact = f"only a part of the call could be looked at: {evidence.trace.cut_short}"
    raise UnavailableError(fact, "That part is finite.")


def _explain(evidence: Evidence) -> Diagnosis | None:
    failing = evidence.failing
    nodes = failing.nodes or evidence.graph.results
    cases = composites.faults_inside(evidence, nodes)
    if not cases and failing.big is not None:
        cases = composites.search_inside(partial(_too_large, big=failing.big), evidence, nodes)
    if not cases:
        return _not_reproduced(evidence) if failing.seen and not evidence.trace.cut_short else None

    first = cases[0]
    if first.swollen and failing.timeline is not None:
        check_divergence(first, failing.timeline, failing.carried)
    if first.diverged_at is not None:
        # Weights that have blown up overflow in many places, and those are no separate faults.
        cases = [first, *(case for case in cases[1:] if Cause.OVERFLOW not in case.causes)]
    if evidence.trace.compiler and composites.scores_fit(evidence.trace):
        rewrite_behind(first)
    inherited = _poisoning(first)
    for case in cases:
        note_entry(case)
    first.notes += filter(None, [evidence.trace.cut_short])
    diagnosis, *others = (case.described() for case in cases)
    progress.report("trying fixes")
    first.evidence.trace.release()  # Each trial makes a replay of its own, within the same budget.
    try:
        fixes = tried_fixes(first, cases[1:]) if inherited is None else inherited
    except Exception as error:  # Out of memory, say. The diagnosis stands without its fixes.
        fixes = []
        first.notes.append(f"The fixes could not be tried: {error!r}")
    return replace(diagnosis, fixes=fixes, others=others, notes=first.notes)


def _too_large(evidence: Evidence, nodes: Sequence[int], big: float) -> list[Case]:
    for id in nodes:
        if magnitude(evidence.stats(evidence.native.node(id))) <= big:
            continue
        sizes = np.abs(cast(evidence.trace.value(id).numpy(), FLOAT64))
        sizes = np.where(np.isfinite(sizes), sizes, 0)
        if sizes.size and sizes.max() > big:
            case = Case(evidence, element_at(evidence.graph[id], int(np.argmax(sizes))))
            explain_size(case, case.symptom)
            large = [clue for clue in case.clues if abs(evidence.value(clue.element)) > big]
            case.origin = large[-1]
            name, limit = case.element_name(case.origin), f"the watched limit of {number(big)}"
            value = naming.figure(evidence, case.origin.element)
            if case.origin.node.op == "input":
                case.what = f"the argument {name} came in as {value}, above {limit}"
            elif case.origin.node.op == "shared":
                case.what = f"{name} was already {value} before the call, above {limit}"
            elif case.origin is case.symptom:
                formula = naming.formula(evidence, case.origin.element)
                case.what = f"{formula} is above {limit}"
            else:
                case.what = f"{name} was the first to pass {limit}, at {value}"
            return [case]
    return []


def _not_reproduced(evidence: Evidence) -> Diagnosis:
    call, failing = evidence.trace.call, evidence.failing
    link = Link(
        evidence.native.graph[(failing.nodes or evidence.graph.results)[0]], (), math.nan, ()
    )
    headline = (
        f"Call {call} gave {failing.seen}, but a replay of it did not, so the cause is unknown."
    )
    note = (
        "Something outside the graph may have written to an argument or to state during the call."
    )
    return Diagnosis(headline, [link], link, [], [], notes=[note], call=call)


def _poisoning(case: Case) -> Sequence[Fix] | None:
    """For state that came in bad, point to the call that spoilt it, and give that call's fixes."""
    node = case.origin.node
    if node.op != "shared" or Cause.BAD_INPUT not in case.causes:
        return None
    name, poisoning = case.call(case.origin), case.evidence.failing.poisoners.get(node.id)
    if poisoning is None:
        case.notes.append(
            f'No watched call wrote it: {name} was set so, or updated with watch="off".'
        )
        return None
    culprit = poisoning.function
    case.because.append(f"call {poisoning.call} of {culprit} poisoned it")
    earlier = poisoning.diagnosis()
    text = earlier.headline if earlier else "That call was not kept."
    case.say(case.origin, f"Call {poisoning.call} of {culprit} poisoned {name}.", text, first=True)
    outcome = f"It was tried on call {poisoning.call}; {name} must also be restored."
    fixes = earlier.fixes if earlier else ()
    return [replace(fix, verified=False, outcome=outcome) for fix in fixes if fix.verified]


def explain_element(trace: Trace, id: int, index: Index) -> Diagnosis:
    """Say where one chosen element came from, finite or not."""
    evidence = Evidence(composites.best_for(trace, id))
    id = id if id in evidence.graph else evidence.recording.resolve(id)
    if id not in evidence.graph:
        raise UnavailableError(
            f"%{id} was removed by the optimizer, so its elements have no path.",
            'Compile with mode="fast_compile" to keep the graph as written.',
        )
    node = evidence.graph[id]
    sizes = list(zip(index, node.shape, strict=False))
    if len(index) != len(node.shape) or not all(-size <= at < size for at, size in sizes):
        raise BoundsError(
            f"{brackets(index)} is not an element of {node.label}{brackets(node.shape)}.",
            "Give one index for each axis, within its size.",
        )
    element = Element(id, tuple(int(at) % size for at, size in sizes))
    if math.isfinite(evidence.value(element)):
        case = follow_finite(evidence, element)
    else:
        paths = list(survey(evidence, [element]))
        accidental = (path for path in paths if not evidence.deliberate(path[-1]))
        case = investigate(evidence, next(accidental, paths[0]))
    composites.admit_unopened(case)
    return case.described()
