"""What a call's statistics alone say of a failure, for when its values cannot be had."""

from __future__ import annotations

import math

from graphloupe.diagnose.search.evidence import Evidence
from graphloupe.diagnose.search.route import magnitude
from graphloupe.diagnose.wording import naming, places
from graphloupe.record.diagnosis import Diagnosis, Link, Reason
from graphloupe.record.graph import Node
from graphloupe.record.notation import is_float, listed, number
from graphloupe.record.values import Stats


def outline(evidence: Evidence, why: str) -> Diagnosis | None:
    """Name the module, op and line at which a NaN or Inf began, and no cause.

    None if the statistics show none. `why` says why there is no more to tell.
    """
    trace, route = evidence.native, evidence.route
    stats = trace.stats()
    if route is None or not (origins := route.origins or route.unexplained()):
        return None
    origin = trace.graph[origins[0]]
    ends = [trace.graph[id] for id in dict.fromkeys([*route.symptoms[:1], origin.id])]
    chain = [
        Link(
            node,
            (0,) * len(node.shape),
            _worst(stats[node.id]),
            (),
            at - 1 if at else None,
            note="by its statistics; no element was read",
            operation=naming.op_name(node),
        )
        for at, node in enumerate(ends)
    ]
    kind = number(_worst(stats[origin.id]))
    where = f" in {path}" if (path := places.module_path(trace.recording, origin)) else ""
    began = f"{kind} first appears in {_describe(origin)}{where}"
    if origin.given:
        began = f"{origin.label} came in holding {kind}"
    symptom = "The call failed"
    if route.symptoms:
        title = (
            trace.titles[trace.graph.results.index(ends[0].id)]
            if ends[0].id in trace.graph.results
            else ends[0].label
        )
        symptom = f"{title} became {number(chain[0].value)}"
    on_call = f" on call {trace.call}" if trace.call else ""
    sizes = [number(magnitude(stats[id])) for id in origin.args if is_float(trace.graph[id].dtype)]
    text = f"Its operands' largest finite magnitudes are {listed(sizes)}." if sizes else ""
    found = stats[origin.id]
    lead = f"{found.nan + found.inf:,} of {found.size:,} elements there are NaN or Inf."
    return Diagnosis(
        f"{symptom}{on_call}: {began}.",
        chain,
        chain[-1],
        [],
        [Reason(lead, text, origin.source, origin.id)],
        notes=[f"The evidence ends here, so no cause is named: {why}"],
        call=trace.call,
    )


def _worst(stats: Stats) -> float:
    return math.nan if stats.nan else math.inf if stats.posinf else -math.inf


def _describe(node: Node) -> str:
    name = naming.function_name(node)
    return f"the gradient through {name}" if node.phase == "backward" else name
