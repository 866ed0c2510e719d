"""Sorting a call's many bad elements into faults: independent ones apart, repeats together."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

from graphloupe.diagnose.causes.case import Case
from graphloupe.diagnose.causes.investigate import investigate
from graphloupe.diagnose.search.evidence import Element, Evidence
from graphloupe.diagnose.search.survey import Path, bad_elements, survey, turning_point
from graphloupe.diagnose.search.unrolling import template_of
from graphloupe.diagnose.wording import naming
from graphloupe.record.diagnosis import Cause
from graphloupe.record.graph import Node, topological
from graphloupe.record.notation import counted, listed

_MOST_FAULTS = 6
_MOST_SAMPLES = 6
_HUGE = 10.0


def find_faults(evidence: Evidence, nodes: Sequence[int]) -> list[Case]:
    """One case for each independent fault behind the nodes, the first bad element's first."""
    trace, failing = evidence.trace, evidence.failing
    if (route := evidence.route) is not None:
        route.prefetch()
        nodes = route.symptoms
    bad = trace.scan(
        set(nodes),
        lambda id, value: bad_elements(trace.graph[id], value, nan=failing.nan, inf=failing.inf),
    )
    failed = [id for id in dict.fromkeys(nodes) if bad[id]]
    if not failed:
        return []
    if route is None:
        # Each variable's update has nodes of its own, which would otherwise take one replay each.
        trace.prefetch(topological(failed, lambda id: _update_args(trace.graph[id])))
    found_paths = list(survey(evidence, [each for id in failed for each in bad[id]]))
    groups = _grouped(evidence, _earliest_first(evidence, found_paths))

    cases: dict[Hashable, Case] = {}
    replays = 0
    for paths in groups[: _MOST_FAULTS * 2]:
        if cases and not (evidence.can_afford(since=replays) and evidence.at_hand(paths[0][-1])):
            evidence.cut_short = True
            break
        case = _best_example(evidence, paths)
        replays = replays if cases else trace.runs
        _note_repeats(case, paths)
        named = case.trouble and (
            case.trouble.kind,
            case.trouble.node.source or case.trouble.node.id,
        )
        cases.setdefault(named or case.recurrence or _kind(evidence, case.origin.element), case)
    found = _without_sequels(list(cases.values()))
    if len(found) > _MOST_FAULTS:
        found[0].notes.append(f"Only the first {_MOST_FAULTS} independent faults are listed.")
    elif evidence.cut_short:
        results = counted(len(failed), "result")
        found[0].notes.append(f"{results} failed. The call is large, so not all were followed.")
    return found[:_MOST_FAULTS]


def _without_sequels(cases: list[Case]) -> list[Case]:
    """Count the overflows that one huge value led to as the one fault that they are."""

    def huge(case: Case) -> set[int]:
        trail = case.swollen if Cause.OVERFLOW in case.origin.causes else []
        made = (clue for clue in trail if clue.node.args)
        return {clue.node.id for clue in made if abs(case.evidence.value(clue.element)) > _HUGE}

    first, *others = cases
    behind, kept = huge(first), [first]
    for case in others:
        if behind & huge(case):
            behind |= huge(case)
        else:
            kept.append(case)
    if sequels := len(cases) - len(kept):
        first.notes.append(f"The same large values overflow in {counted(sequels, 'more place')}.")
    return kept


def _earliest_first(evidence: Evidence, paths: list[Path]) -> list[Path]:
    """Put the paths that end in one loop into the order in which its iterations ran."""
    if evidence.loops is None:
        return paths
    moments = [evidence.loops.moment(evidence.node(path[-1])) for path in paths]
    ordered = list(paths)
    for loop in {moment[0] for moment in moments if moment}:
        places = [at for at, moment in enumerate(moments) if moment[:1] == (loop,)]
        for place, source in zip(places, sorted(places, key=moments.__getitem__), strict=True):
            ordered[place] = paths[source]
    return ordered


def _update_args(node: Node) -> Sequence[int]:
    return node.args if node.phase == "update" else ()


def _grouped(evidence: Evidence, paths: Sequence[Path]) -> list[list[Path]]:
    accidental = {each for path in paths if not evidence.deliberate(path[-1]) for each in path}
    groups: dict[Hashable, list[Path]] = {}
    for path in paths:
        origin = path[-1]
        if evidence.deliberate(origin) and math.isinf(evidence.value(origin)):
            if (turn := turning_point(evidence, path)) is not None:
                origin = path[turn]
            # A mask's Inf is at fault only where it spoils the result unaided.
            if origin in accidental or (
                turn is None and evidence.stats(evidence.node(path[0])).nan
            ):
                continue
        groups.setdefault(_kind(evidence, origin), []).append(path)
    return list(groups.values()) or [[path] for path in paths[:1]]


def _kind(evidence: Evidence, element: Element) -> Hashable:
    """What repeats of one fault share: the code in the program, and the hazard."""
    node = evidence.node(element)
    if node.op == "shared":
        return "poisoned" if node.id in evidence.failing.poisoners else node.id
    if node.op == "input" or node.source is None:
        return node.id
    source, hazard = node.source, evidence.hazard(element)
    code = source.expression if source.text else source.span or node.id
    return source.file, source.line, code, hazard and hazard.cause


def _best_example(evidence: Evidence, paths: Sequence[Path]) -> Case:
    """The first bad element, unless another of the same node shows an underflow more clearly."""
    if evidence.opened and evidence.node(paths[0][-1]).phase == "forward":
        # Of the layers that share a fault, the first is the one to name.
        alike = [path for path in paths if path[0].id == paths[0][0].id]
        paths = sorted(alike, key=lambda path: evidence.whole(evidence.node(path[-1])).id) + [
            path for path in paths if path not in alike
        ]
    best = investigate(evidence, paths[0])
    if Cause.DIVISION_BY_ZERO not in best.origin.causes:
        return best
    for path in [path for path in paths[1:] if path[-1].id == paths[0][-1].id][:_MOST_SAMPLES]:
        # x / 0 says more than 0 / 0, whose numerator has a story of its own.
        if Cause.UNDERFLOW in best.causes and math.isinf(evidence.value(best.origin.element)):
            break
        case = investigate(evidence, path)
        plainer = math.isinf(evidence.value(case.origin.element))
        if Cause.UNDERFLOW in case.causes and (plainer or Cause.UNDERFLOW not in best.causes):
            best = case
    return best


def _note_repeats(case: Case, paths: Sequence[Path]) -> None:
    origins = [case.evidence.whole(case.evidence.node(path[-1])) for path in paths]
    if case.evidence.opened:  # An op's several results, and its gradient, are one place.
        places = {node.args for node in origins if node.phase == origins[0].phase}
    else:
        places = {(template_of(node).id,) for node in origins}
    if len(places) < 2 or not case.origin.node.args:
        return
    route = case.evidence.route
    least = "at least " if case.evidence.cut_short or (route and route.leaps) else ""
    note = f"The same fault occurs in {least}{counted(len(places), 'place')}"
    affected = list(dict.fromkeys(naming.title(case.evidence, path[0]) for path in paths))
    case.notes.append(f"{note}, and reaches {listed(affected, 4)}." if affected[1:] else f"{note}.")
