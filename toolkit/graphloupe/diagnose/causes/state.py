"""State at fault: memory that was never written, and running statistics that were spoilt."""

from __future__ import annotations

import re

import numpy as np

from graphloupe.diagnose.causes.case import Case, Clue, Trouble
from graphloupe.diagnose.wording import naming, places
from graphloupe.record.diagnosis import Cause
from graphloupe.record.graph import Node
from graphloupe.record.notation import float_limits, is_float, listed, number
from graphloupe.record.values import LOWEST_EXPONENT

_RUNNING = re.compile(r"running_(mean|var)|batch_stats|moving_(mean|var)")
_OPTIMIZERS = re.compile(r"exp_avg|momentum|square_avg|\bgrad\b|\b[mn]u\b")
_MOST_LEAVES = 8


def check_uninitialised(case: Case) -> None:
    """Blame a tensor behind the fault that was never written, or that looks like stray bits."""
    suspects = [case.origin, *reversed(case.swollen), *case.clues]
    leaves = [clue for clue in dict.fromkeys(suspects) if not clue.node.args]
    for clue in leaves[:_MOST_LEAVES]:
        node, name = clue.node, case.call(clue)
        if node.attrs.get("unwritten"):
            state, proof = "was never written", "It holds whatever was in its memory before."
            if node.source and node.source.target:
                name = naming.indexed(node.source.target, clue.element.at)
        elif node.given and (found := _garbage(case, node)):
            state, proof = "looks uninitialised", found
        else:
            continue
        case.blame(clue, Cause.BAD_INPUT, state)
        case.trouble = Trouble("uninitialised", node)
        if clue is case.origin and not node.given:
            case.what, case.because, case.reasons = f"{name} {state}", [], []
        else:
            case.because = [f"{name} {state}"]
        case.say(clue, f"{name} {state}.", proof, first=True)
        return


def _garbage(case: Case, node: Node) -> str | None:
    """Why a tensor seems to hold stray bits: they span the dtype, as computed values never do."""
    if not is_float(node.dtype) or node.id in case.evidence.failing.poisoners:
        return None
    if _OPTIMIZERS.search(node.name or ""):  # Squared gradients do span many powers of ten.
        return None
    value = case.evidence.tensor(node.id)
    counts, stats = value.exponents(), value.stats()
    exponents = np.flatnonzero(counts) + LOWEST_EXPONENT
    if not len(exponents):
        return None
    _, normal, largest = float_limits(node.dtype)
    if largest < 1e5:
        # Sound float16 values reach both ends too, but are not spread evenly between them.
        high, low = (counts[at - LOWEST_EXPONENT :][:8].sum() for at in (8, -16))
        stray = len(exponents) >= 16 and min(high, low) > 0.08 * counts.sum()
    else:
        tiny = counts[: int(np.log2(normal) * 0.8) - LOWEST_EXPONENT].sum()
        huge = exponents[-1] > 40 and len(exponents) > 2
        # A few stray bits may miss the dtype's very ends, but no weight spans so many powers of 2.
        is_wide = node.is_state and exponents[0] < -60 and exponents[-1] > 60
        stray = ((tiny or is_wide) and huge) or (not stats.finite and 4 * tiny > counts.sum())
    if not stray:
        return None
    nans = f", with {stats.nan:,} NaN" if stats.nan else ""
    return (
        f"Its magnitudes run from {number(2.0 ** exponents[0], 1)} to "
        f"{number(2.0 ** exponents[-1], 1)}{nans}, as in memory that was never filled."
    )


def check_running_statistics(case: Case) -> None:
    """Say that a fault got into running statistics, which no skipped update takes back."""
    evidence, graph = case.evidence, case.evidence.native.graph
    if case.origin.node.is_state and _RUNNING.search(case.origin.node.name or ""):
        _spoilt_earlier(case, case.origin)
        return
    running = {id: graph[each].label for each, id in graph.updates.items()}
    if case.dialect == "jax":  # The step returns them.
        titles = (title.removeprefix("the new ") for title in evidence.native.titles)
        running = dict(zip(graph.results, titles, strict=True))
    scaled = any("non_finite_check" in node.label for node in graph)
    spoilt = [
        id
        for id, name in running.items()
        # Whatever the forward pass writes is beyond the scaler's reach, as a codebook's average is.
        if _RUNNING.search(name) or (scaled and graph[id].phase == "forward")
        if not evidence.stats(graph[id]).finite
    ]
    if not spoilt or case.origin.node.phase != "forward":
        return
    names = [places.in_model(case.recording, running[id]) for id in spoilt]
    text = "They are updated in the forward pass, and every later evaluation reads them."
    if scaled:
        text = f"GradScaler skips the optimizer's step, but does not protect them. {text}"
    if case.dialect == "jax":
        text += " A skipped update of the weights does not protect them."
    elif scaled or case.symptom.node.id in running:
        case.what += f", which poisoned {listed(names, 2)}"
    if case.trouble is None:
        facts = {"buffers": names, "scaled": scaled}
        case.trouble = Trouble("poisoned-statistics", graph[spoilt[0]], facts=facts)
    case.say(case.origin, f"It poisoned {listed(names, 3)}.", text)


def _spoilt_earlier(case: Case, clue: Clue) -> None:
    if case.trouble is None:
        case.trouble = Trouble(
            "poisoned-statistics", clue.node, facts={"buffers": [clue.node.label]}
        )
        text = (
            "It is updated in the forward pass, so one bad batch spoils it for good, even if "
            "GradScaler or the loop then skips the optimizer's step."
        )
        case.say(clue, f"{naming.call(case.recording, clue.node)} is a running statistic.", text)
