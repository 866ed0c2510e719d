"""What a watched step has to look at: a failing call, a healthy one, or why there is none."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from graphloupe.api.function import Function
from graphloupe.diagnose.snapshot import Diagnosable
from graphloupe.formats.loupe.subject import KeptSubject, Missing
from graphloupe.ir.watch import Alarm, Watch, objections
from graphloupe.monitor.adapter import Repeatable, Traced
from graphloupe.record import queries
from graphloupe.record.diagnosis import Diagnosis
from graphloupe.record.errors import NonFiniteError, UnavailableError
from graphloupe.record.graph import ordered_graph
from graphloupe.record.notation import float_limits, is_float
from graphloupe.record.queries import Failing, Series, Status, Timeline
from graphloupe.record.recording import Recording
from graphloupe.record.trace import Trace
from graphloupe.record.values import Stats

Look = tuple[Function, Sequence[Any], Mapping[str, Any]]


class KeptCall:
    """One call of a step, traced natively. It is imported whole only if that is asked for.

    `options` are those of `gl.function`.
    """

    def __init__(
        self, call: Repeatable, options: Mapping[str, Any], number: int | None, timeout: float
    ) -> None:
        self._call = call
        self._options = options
        self.traced: Traced = call.traced({**options, "call": number, "timeout": timeout})
        self.trace: Diagnosable = self.traced.trace
        self.timeline = _timeline(self.traced)
        self.trace.failing = Failing(timeline=self.timeline, carried=self.traced.carried)

    def show_as(self, status: Status) -> KeptCall:
        self.trace.show(status, self.timeline)
        return self

    def blame_compiler(self) -> bool:
        """For a call that ran finite: whether it fails when compiled. It is then shown as that."""
        if (recording := self.traced.recorded()) is None:
            return False
        recording.subject.call = self.trace.call
        if recording.subject.failure() is None:
            change = recording.subject.bisect()
            raise UnavailableError(
                "it is finite without compiling and not with it, but no rewrite gives the NaN.",
                "" if change is None else f"This change may lead to it. {change}",
            )
        self.trace = recording.subject
        return True

    def imported(self) -> Look:
        """The call as a function, with the step's earlier calls for its history."""
        compiled, args, named = self._call.imported(self._options)
        f, rows = (
            Function(compiled),
            {title: at for at, title in enumerate(self.traced.trace.titles)},
        )
        places = [rows.get(title) for title in compiled.titles]
        f.runner.history.adopt(
            (number, [None if at is None else peaks[at] for at in places])
            for number, peaks in self.traced.earlier
        )
        return f, args, named

    def retire(self) -> None:
        self._call.retire()


@dataclass(frozen=True)
class FailedCall:
    """A failing call of a step, kept if it failed again, or else with the `trouble`."""

    fact: str
    status: Status
    kept: KeptCall | None
    trouble: str = ""

    @classmethod
    def of(cls, kept: KeptCall, watch: Watch, fact: str, status: Status) -> FailedCall:
        """The failure, given the second run of its call."""
        trace = kept.trace
        if (alarm := _alarm(trace, watch)) is None:
            if kept.blame_compiler():
                return cls(fact, status, kept)
            return cls(fact, status, None, _why_unseen(kept))
        trace.failing = replace(
            trace.failing,
            nodes=alarm.nodes,
            seen=alarm.describe(watch),
            nan=watch.nan,
            inf=watch.inf,
            big=watch.big,
        )
        summary = queries.FailedCall(status.calls, status.failure or "NaN", status.failures)
        return cls(fact, status, kept.show_as(replace(status, kept=(summary,))))

    def repeated(self) -> KeptCall:
        if self.kept is None:
            raise UnavailableError(self.fact, self.trouble)
        return self.kept

    def explain(self) -> Diagnosis | None:
        return self.repeated().trace.diagnosis()

    @cached_property
    def function(self) -> Function | None:
        """The call as a function that has just failed in the same way."""
        if self.kept is None:
            return None
        f, args, named = self.kept.imported()
        f.runner.calls = self.status.calls - 1
        f.runner.failures.count = self.status.failures - 1
        with contextlib.suppress(NonFiniteError):
            f(*args, **named)
        return f


def _alarm(trace: Trace, watch: Watch) -> Alarm | None:
    """What the watch objects to among a trace's results."""
    stats, results = trace.stats(), zip(trace.graph.results, trace.titles, strict=True)
    found = [(id, title, objections(watch, stats[id])) for id, title in results]
    found = [each for each in found if each[2] and is_float(trace.graph[each[0]].dtype)]
    if not found:
        return None
    kinds = sorted({kind for _, _, kinds in found for kind in kinds})
    return Alarm(kinds, [id for id, _, _ in found], [title for _, title, _ in found])


def _why_unseen(kept: KeptCall) -> str:
    if ending := kept.trace.cut_short:
        return (
            f"Run again, that call was finite as far as it got, so its cause is unknown. {ending}"
        )
    fact = (
        "Run again from the same state, that call was finite, so its cause is unknown, and the "
        "evidence ends at its results."
    )
    general = "It may depend on state that cannot be put back, or on the order of a kernel's sums."
    return " ".join([fact, *(kept.traced.doubts() or [general])])


def _timeline(traced: Traced) -> Timeline:
    """The peak of each result in the earlier calls, and in the traced one if it has a number."""
    trace, rows = traced.trace, list(traced.earlier)
    nodes = [trace.graph[id] for id in trace.graph.results]
    if trace.call is not None and not (rows and rows[-1][0] >= trace.call):
        stats = trace.stats()
        rows.append((trace.call, [_peak(stats[node.id]) for node in nodes]))
    scalars, magnitudes = [], []
    for at, (node, title) in enumerate(zip(nodes, trace.titles, strict=True)):
        peaks = [peaks[at] for _, peaks in rows]
        if at < len(trace.graph.outputs) and not node.shape and None not in peaks:
            scalars.append(Series(title, [peak or 0.0 for peak in peaks]))
        if is_float(node.dtype):
            sizes = [abs(peak or 0.0) for peak in peaks]
            magnitudes.append(Series(title, sizes, float_limits(node.dtype)[2]))
    return Timeline([call for call, _ in rows], scalars, magnitudes)


def _peak(stats: Stats) -> float:
    """A single number itself, or else the largest magnitude."""
    if not stats.finite:
        return math.nan if stats.nan else math.inf if stats.posinf else -math.inf
    low, high = stats.min or 0.0, stats.max or 0.0
    return high if stats.size == 1 else max(-low, high)


def blank_recording(name: str, status: Status, why: str) -> Recording:
    """A recording with no graph, which gives `why` in answer to every question."""
    graph = ordered_graph({}, [])
    recording = Recording(name, "numpy", "fast_compile", graph, graph, [], {})
    subject = KeptSubject(recording, status, kept_snapshot=Missing(why), kept_kernels=Missing(why))
    recording.subject = subject
    return recording
