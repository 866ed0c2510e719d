"""Which values of a framework's own call to look at, chosen from its statistics alone.

Running the call again is dear, so the values are fetched together. In a large call, a stretch
through which a NaN or an Inf only spreads is crossed in one leap, with no value fetched.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple

from graphloupe.ir import progress
from graphloupe.record.errors import UnavailableError
from graphloupe.record.graph import Node
from graphloupe.record.health import has_workspaces, on_purpose
from graphloupe.record.notation import is_float
from graphloupe.record.trace import Trace
from graphloupe.record.values import Stats, Value

Kind = Literal["nan", "inf"]

_MOST_WALKED = 300
"""With more bad nodes than this, the walk leaps."""
_DETAIL = 8
"""A leap lands this many nodes before anything happens, to show a mask that was multiplied in."""
_MOST_RESULTS = 6
_MOST_BRANCHES = 3
_MOST_ANCESTORS = 400
_MOST_RUNS = 3
_ORDINARY = 10.0


class OutOfReachError(UnavailableError):
    """A value was wanted only for more detail, and would take one run too many."""


class Leap(NamedTuple):
    landing: int
    length: int
    """How many ops it passes."""


def magnitude(stats: Stats) -> float:
    """The largest finite magnitude."""
    return max(abs(stats.min or 0), abs(stats.max or 0))


def is_workspace(node: Node) -> bool:
    """Whether a node is what a kernel keeps for its backward pass, which may hold anything."""
    name = node.attrs.get("name", "") if node.op == "foreign" else ""
    return bool(node.attrs.get("result")) and has_workspaces(name)


class Route:
    """The way from some bad results to where their faults were born."""

    def __init__(self, trace: Trace, nodes: Sequence[int], *, nan: bool, inf: bool) -> None:
        self._trace, self._graph, self._stats = trace, trace.graph, trace.stats()
        self._births: dict[int, int] = {}
        """For each bad node, the accidents that may have spoilt it, as the bits of a number."""
        self._find_births()
        self._first_run = trace.runs
        self._rationed = False
        self.large = sum(node.nbytes for node in self._graph if not node.given) > trace.budget
        self.failed = [
            id for id in nodes if (nan and self._has(id, "nan")) or (inf and self._has(id, "inf"))
        ]
        """The bad ones among the nodes. A loss comes before the gradients and updates it spoils."""
        losses = {id for id in self._graph.outputs if self._graph[id].phase == "forward"}
        self.failed.sort(key=lambda id: id not in losses)
        too_large = 2 * sum(self._graph[id].nbytes for id in self._births) > trace.budget
        # Behind a result with one fault, any bad element leads to it, so a leap cannot go wrong.
        certain = not any(map(self.is_mixed, self.failed))
        self.leaps = too_large or (certain and len(self._births) > _MOST_WALKED)
        self.symptoms = self._distinct() if self.leaps else self.failed
        """Those of `failed` that are followed."""
        self.origins: list[int] = []
        """Where the statistics show a NaN or Inf to begin, the first symptom's first."""
        self._detail: dict[int, None] = {}
        self._plan()

    def is_mixed(self, id: int) -> bool:
        """Whether several faults have reached a node."""
        return self._births.get(id, 0).bit_count() > 1

    def _has(self, id: int, kind: Kind) -> bool:
        return id in self._births and bool(getattr(self._stats[id], kind))

    def _find_births(self) -> None:
        births = self._births
        born: set[int] = set()
        for node in self._graph:
            if node.id not in self._stats or self._stats[node.id].finite or is_workspace(node):
                continue
            bad = [arg for arg in node.args if arg in births]
            nans = [arg for arg in bad if self._has(arg, "nan")]
            births[node.id] = 0
            for arg in nans or bad:
                births[node.id] |= births[arg]
            only_a_mask = on_purpose(node) or (bad and not self._has(node.id, "nan"))
            if births[node.id] or only_a_mask or nans:
                continue
            if node.gradient_of in born:  # An op that fails has a bad gradient too.
                births[node.id] = births[node.gradient_of]
            else:
                births[node.id] = 1 << len(born)
                born.add(node.id)

    def _distinct(self) -> list[int]:
        """The first bad result, and those that have faults which no earlier one has."""
        chosen, covered = list[int](), 0
        for id in self.failed:
            if not chosen or (self._births[id] & ~covered and len(chosen) < _MOST_RESULTS):
                chosen.append(id)
                covered |= self._births[id]
        return chosen

    def _carriers(self, id: int, kind: Kind) -> list[int]:
        """The operands with this kind of bad value, a mask's last."""
        found = [arg for arg in dict.fromkeys(self._graph[id].args) if self._has(arg, kind)]
        return sorted(found, key=lambda arg: not self._births[arg])

    def _stretch(self, id: int, kind: Kind) -> Iterator[int]:
        """The nodes behind one, for as long as the same faults come in by one operand.

        It ends where the backward pass reads a bad forward value, since a mask may meet it there.
        """
        while True:
            same = (
                arg for arg in self._carriers(id, kind) if self._births[arg] == self._births[id]
            )
            if (behind := next(same, None)) is None:
                return
            if self._graph[id].phase == "backward" and self._graph[behind].phase == "forward":
                return
            yield (id := behind)

    def _plan(self) -> None:
        stack: list[tuple[int, Kind]] = [(id, self.kind(id)) for id in reversed(self.symptoms)]
        seen: set[tuple[int, Kind]] = set()
        while stack and len(self.origins) < 2 * _MOST_RESULTS:
            id, kind = stack.pop()
            stretch = [id, *self._stretch(id, kind)]
            if (end := (stretch[-1], kind)) in seen:
                continue
            seen.add(end)
            self._detail.update(dict.fromkeys(stretch[-_DETAIL:] if self.leaps else stretch))
            behind = [(arg, kind) for arg in self._carriers(end[0], kind)]
            if not behind and kind == "nan":
                accidents = [arg for arg in self._carriers(end[0], "inf") if self._births[arg]]
                behind = [(arg, "inf") for arg in accidents]
            if not behind:
                self.origins.append(end[0])
            stack += reversed(behind[:_MOST_BRANCHES])

    def unexplained(self) -> list[int]:
        """The nodes at which an accident began, whether or not it reached a result."""
        born = [id for id, births in self._births.items() if births]
        return [id for id in born if not any(map(self._births.get, self._graph[id].args))]

    def kind(self, id: int) -> Kind:
        """The kind of bad value that a node is followed for."""
        return "nan" if self._has(id, "nan") else "inf"

    def leap(self, id: int, kind: Kind) -> Leap | None:
        """Where a bad element of this node is followed to; None if it goes one op at a time."""
        if not self.leaps or id in self._detail or not self._has(id, kind):
            return None
        stretch = []
        for behind in self._stretch(id, kind):
            stretch.append(behind)
            if behind in self._detail:
                return Leap(behind, len(stretch))
        passed = len(stretch) - _DETAIL
        return Leap(stretch[passed - 1], passed) if passed > 0 else None

    def is_leapt(self, id: int) -> bool:
        """Whether a node need not be opened, as the walk leaps from it."""
        return id in self._births and self.leap(id, self.kind(id)) is not None

    def prefetch(self) -> None:
        """Fetch the way to each origin, then as much as fits of what led up to them."""
        graph, wanted = self._graph, list(self.symptoms)
        if not self.large:
            self._run(self._ancestors(self.symptoms, len(graph)))
            return
        for id in self._detail:
            wanted += [id, *graph[id].args]
        for id in self.origins:
            if (forward := graph[id].gradient_of) is not None and forward in graph:
                wanted += [forward, *graph[forward].args]
        swollen = [node for id in self.origins[:1] for node in self.swelling(id)]
        wanted += self._ancestors(self.origins, _DETAIL * 4)
        wanted += [each for node in swollen for each in (node.id, *node.args)]
        wanted += self._ancestors(self.origins, _MOST_ANCESTORS)
        if not self.leaps:
            wanted += [each for id in self._births for each in (id, *graph[id].args)]
        self._run(wanted)

    def _ancestors(self, ids: Sequence[int], most: int) -> list[int]:
        """Some nodes, and the nearest of those that they were computed from."""
        found, queue = dict[int, None](), deque(ids)
        while queue and len(found) < most:
            if (id := queue.popleft()) not in found:
                found[id] = None
                queue += self._graph[id].args
        return list(found)

    def swelling(self, id: int) -> list[Node]:
        """The nodes behind one, each the largest operand of the last, until they are ordinary."""
        trail = [self._graph[id]]
        while floats := [arg for arg in trail[-1].args if is_float(self._graph[arg].dtype)]:
            largest = max(floats, key=lambda arg: magnitude(self._stats[arg]))
            if magnitude(self._stats[largest]) <= _ORDINARY:
                break
            trail.append(self._graph[largest])
        return trail[1:]

    def _run(self, wanted: Sequence[int]) -> None:
        progress.report("running it again for the values on the way")
        trace = self._trace
        free = {id for id in wanted if self._graph[id].given and trace.holds([id])}
        trace.prefetch([id for id in dict.fromkeys(wanted) if id not in free])

    def fetch(self, id: int) -> Value:
        """A value. If that takes a run, those behind it are fetched by the same run."""
        if not self._trace.holds([id]):
            runs = self._trace.runs - self._first_run
            if self._rationed and self.large and runs >= _MOST_RUNS:
                raise OutOfReachError("to go farther back, the call would have to run many times.")
            beside = [arg for user in self._graph.users[id][:2] for arg in self._graph[user].args]
            swollen = [each for node in self.swelling(id) for each in (node.id, *node.args)]
            near, far = (self._ancestors([id], most) for most in (_DETAIL, _MOST_ANCESTORS))
            self._run([*near, *beside[:_DETAIL], *swollen, *far])
        return self._trace.value(id)

    @contextmanager
    def rationed(self) -> Iterator[None]:
        """Inside, a large call is run only a few times, and then `fetch` raises."""
        before, self._rationed = self._rationed, True
        try:
            yield
        finally:
            self._rationed = before
