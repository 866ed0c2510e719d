"""Single elements of a call: their values, and the elements that they were made from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from graphloupe.diagnose.search.fetching import fetched
from graphloupe.diagnose.search.loop_shadow import LoopShadow
from graphloupe.diagnose.search.opening import Opened
from graphloupe.diagnose.search.route import Leap, Route, is_workspace
from graphloupe.diagnose.search.shadow import (
    NearShadow,
    Real,
    Shadow,
    elementwise,
    has_long_double,
    real,
    reals,
)
from graphloupe.diagnose.search.slices import feed_of
from graphloupe.diagnose.search.unrolling import Unrolled
from graphloupe.ir.dtypes import FLOAT64, cast
from graphloupe.ir.leaves import lost_elements
from graphloupe.ir.op import OPS, Feed, Hazard
from graphloupe.ops.primitives.elementwise import Elementwise
from graphloupe.record.diagnosis import Cause, as_written
from graphloupe.record.graph import Graph, Node
from graphloupe.record.notation import Array, Index, float_limits, is_float
from graphloupe.record.queries import Failing
from graphloupe.record.trace import Trace
from graphloupe.record.traits import Trait, has
from graphloupe.record.values import Stats, Value

_MOST_OPAQUE = 1 << 12
_OPTIONAL_BYTES = 4 << 30
"""Replays that only look for more faults may compute about this much in all."""
_MOST_IN_SOFTWARE = 1 << 14
"""With no long double, a sum of more terms than this is judged in float64."""


class Element(NamedTuple):
    id: int
    at: Index


class Operand(NamedTuple):
    """The elements of one operand that feed some element."""

    node: Node
    positions: Array
    values: Array
    """In float64."""

    def element(self, term: int | np.integer[Any] = 0) -> Element:
        return element_at(self.node, int(self.positions[term]))


class Terms(NamedTuple):
    """A `Feed` with its values. A `where` or a maximum is a "copy" of what it chose."""

    how: str
    operands: Sequence[Operand]

    def summands(self) -> Array:
        """The products of a dot product; for any other op, all its operands' values."""
        values = [operand.values for operand in self.operands]
        with np.errstate(all="ignore"):
            return values[0] * values[1] if self.how == "dot" else np.concatenate([[], *values])

    def elements(self, wanted: Any, most: int) -> list[Element]:
        """Up to `most` elements of each operand whose values pass the test, spread evenly."""
        return [
            operand.element(term)
            for operand in self.operands
            for term in spread(np.flatnonzero(wanted(operand.values)), most)
        ]


def element_at(node: Node, position: int) -> Element:
    return Element(node.id, tuple(map(int, np.unravel_index(position, node.shape))))


def spread(items: Array, most: int) -> Array:
    """The first, the last, and evenly between them."""
    return items if len(items) <= most else items[np.linspace(0, len(items) - 1, most).astype(int)]


def reads_data(graph: Graph, id: int) -> bool:
    """Whether a node depends on an argument or on state, and not only on sizes and literals."""
    pending, seen = [id], {id}
    for each in pending:  # It grows as it is read: a breadth-first search.
        if graph[each].given:
            return True
        pending += set(graph[each].args) - seen
        seen.update(graph[each].args)
    return False


def _start_like(element: Element, node: Node, other: Value) -> int:
    """Where the element's sample would begin in another tensor, going by their first axes."""
    if not node.shape or not other.shape:
        return 0
    row = element.at[0] * other.shape[0] // node.shape[0]
    return int(row * math.prod(other.shape[1:]))


def _sample(operand: Value, element: Element, node: Node) -> Array:
    """The positions in an opaque op's operand that stand for all: any bad ones are among them."""
    size = math.prod(operand.shape)
    if size <= _MOST_OPAQUE:
        # Most ops keep samples apart, so a bad element of the same one is the likeliest.
        return np.roll(np.arange(size), -_start_like(element, node, operand))
    after = _start_like(element, node, operand) - 1
    bad = [operand.next_bad(after, nan_only=only) for only in (True, False)]
    evenly = np.linspace(0, size - 1, _MOST_OPAQUE).astype(int)
    return np.array([*(each for each in bad if each is not None), *evenly])


class Evidence:
    """What the device computed in one call, element by element."""

    def __init__(self, trace: Trace, failing: Failing | None = None) -> None:
        self.failing = failing = failing or Failing()
        self.native = trace
        """The trace as it was given, in which a framework's own ops are still shut."""
        self.route: Route | None = None
        self.opened: Opened | None = None
        if trace.compiler is None:
            nodes = failing.nodes or trace.graph.results
            self.route = Route(trace, nodes, nan=failing.nan, inf=failing.inf)
            trace = self.opened = Opened(trace, self.route.fetch, self.route.is_leapt)
        self.loops: Unrolled | None = None
        if trace.compiler is not None and trace.graph.regions:
            trace = self.native = self.loops = Unrolled(trace)
        self.trace = trace
        self.graph = trace.graph
        self.recording = trace.recording
        self.cut_short = False
        """Whether the search for further faults was given up."""
        self._terms: dict[Element, Terms] = {}
        self._scalars: dict[Element, Any] = {}

    def can_afford(self, since: int) -> bool:
        """Whether optional work may go on, given the replays made since the count was `since`."""
        return (self.trace.runs - since) * self._bytes <= _OPTIONAL_BYTES

    def at_hand(self, element: Element) -> bool:
        """Whether the next step back from an element is cheap enough to take on a side branch."""
        if self.route is None or not self.route.large:
            return True
        leap = self.leap(element)
        return self.native.holds([leap.landing] if leap else self.whole(self.node(element)).args)

    def rationed(self) -> AbstractContextManager[None]:
        """Inside, a value that would cost too much raises `OutOfReachError`."""
        return self.route.rationed() if self.route else nullcontext()

    def whole(self, node: Node) -> Node:
        """The framework's own op that a node is, or is a part of."""
        return self.native.graph[self.opened.owner(node.id)] if self.opened else node

    def stats(self, node: Node) -> Stats:
        """The statistics of a node; for one inside a framework's op, those of that op."""
        if self.opened:
            return self.native.stats()[self.whole(node).id]
        return self.tensor(node.id).stats()

    def forward_is_finite(self, node: Node) -> bool:
        """Whether the expression that a node belongs to gave finite values in the forward pass."""
        graph = self.native.graph
        own = {each.id for each in graph if each.source == node.source and each.phase == "forward"}
        read = {
            arg
            for each in graph
            if each.phase == "forward" and each.id not in own
            for arg in each.args
        }
        return all(self.stats(graph[id]).finite for id in own & {*read, *graph.results})

    def leap(self, element: Element) -> Leap | None:
        """The stretch that is crossed in one step from a bad element, if there is one."""
        if self.route is None or not self.route.leaps or math.isfinite(self.value(element)):
            return None
        return self.route.leap(element.id, "nan" if math.isnan(self.value(element)) else "inf")

    @cached_property
    def from_arguments(self) -> set[int]:
        """The nodes of the trace as given that depend on the call's data."""
        found: set[int] = set()
        for node in self.native.graph:
            if node.is_data or found.intersection(node.args):
                found.add(node.id)
        return found

    @cached_property
    def _bytes(self) -> int:
        return sum(node.nbytes for node in self.native.graph)

    @cached_property
    def shadow(self) -> Shadow | NearShadow | LoopShadow:
        if self.loops:
            return LoopShadow(self.loops)
        return NearShadow(self.opened) if self.opened else Shadow(self.trace)

    def node(self, element: Element) -> Node:
        return self.trace.node(element.id)

    def tensor(self, id: int) -> Value:
        """A node's whole value. The nodes behind it are likely to be asked for next."""
        return self.trace.value(id) if self.opened else fetched(self.trace, id)

    def scalar(self, element: Element) -> Any:
        """The element, in its own dtype."""
        if element not in self._scalars:
            self._scalars[element] = self.tensor(element.id).element(element.at)
        return self._scalars[element]

    def value(self, element: Element) -> float:
        return float(self.scalar(element))

    def operands(self, element: Element) -> list[Element]:
        """For an elementwise node, the one element of each operand."""
        found = []
        for arg in self.node(element).args:
            shape = self.trace.node(arg).shape
            aligned = zip(element.at[len(element.at) - len(shape) :], shape, strict=True)
            found.append(Element(arg, tuple(at if size != 1 else 0 for at, size in aligned)))
        return found

    def terms(self, element: Element) -> Terms:
        """The elements that this one's value depends on."""
        if (terms := self._terms.get(element)) is None:
            terms = self._read(element)
            if sum(len(operand.values) for operand in terms.operands) <= 64:
                self._terms[element] = terms
        return terms

    def _read(self, element: Element) -> Terms:
        node = self.node(element)
        if leap := self.leap(element):
            return Terms("opaque", [self._single(self._landing(element, leap.landing))])
        if self.loops and (node.regions or node.op in ("carry", "row")):
            source = self.loops.source(node, element.at)
            return Terms("copy", [self._single(Element(*source))] if source else [])
        if has(node.op, Trait.ELEMENTWISE):
            # One element of each is enough, and spares a device the copy of whole operands.
            elements = self.operands(element)
            if node.op == "where":
                chosen = elements[1] if self.value(elements[0]) else elements[2]
                return Terms("copy", [self._single(chosen)])
            how = "pick" if has(node.op, Trait.PICK) else "apply"
            return Terms(how, [*map(self._single, elements)])
        values = [self.tensor(arg) for arg in node.args]
        if node.op == "foreign":
            samples = [_sample(value, element, node) for value in values]
            read = [at for at, id in enumerate(node.args) if not is_workspace(self.trace.node(id))]
            how, feeds = Feed("opaque", [(at, samples[at]) for at in read])
        else:
            how, feeds = feed_of(node, element.at, values)
        operands = [
            Operand(
                self.trace.node(node.args[position]),
                flat,
                cast(values[position].take(flat), FLOAT64),
            )
            for position, flat in feeds
        ]
        return Terms(how, operands)

    def _landing(self, element: Element, id: int) -> Element:
        """A bad element of another node, of the same kind, and if it can be, the same sample."""
        value, node = self.tensor(id), self.trace.node(id)
        is_nan = math.isnan(self.value(element))
        start = _start_like(element, self.node(element), value)
        if math.prod(node.shape) == math.prod(self.node(element).shape):
            start = int(self._single(element).positions[0])
        position = value.next_bad(start - 1, nan_only=is_nan)
        landing = element_at(node, position or 0)
        if not is_nan and math.isnan(self.value(landing)):
            return element_at(node, int(np.argmax(np.isinf(value.numpy()))))
        return landing

    def _single(self, element: Element) -> Operand:
        node = self.node(element)
        position = np.ravel_multi_index(element.at, node.shape) if node.shape else 0
        return Operand(node, np.array([position]), np.array([self.value(element)]))

    def copied_from(self, element: Element) -> Element | None:
        """The element that this one merely repeats: moved, chosen, or cast with no change."""
        node, terms = self.node(element), self.terms(element)
        if not terms.operands or not len(terms.operands[0].values):
            return None
        first = terms.operands[0]
        unchanged = node.op == "astype" and first.values[0] == self.value(element)
        return first.element() if terms.how == "copy" or unchanged else None

    def exact(self, element: Element, values: Sequence[Array] | None = None) -> Real:
        """The node's result from its real operands (or from `values`), before rounding."""
        node, terms = self.node(element), self.terms(element)
        given = [operand.values for operand in terms.operands] if values is None else values
        few = sum(map(len, given)) <= _MOST_IN_SOFTWARE
        wide = [reals(each) for each in given] if few or has_long_double() else list(given)
        op = OPS[node.op]
        with np.errstate(all="ignore"):
            if not wide or not is_float(node.dtype) or terms.how == "opaque":
                return real(self.value(element))
            if terms.how == "copy" or node.op == "astype":
                return wide[0][0]
            if isinstance(op, Elementwise):
                return elementwise(op, wide).reshape(-1)[0]
            if terms.how == "dot":
                return np.sum(wide[0] * wide[1])
            joined = np.concatenate(wide)
            if terms.how == "add":
                total = real(joined.sum())
                return total / (len(joined) or math.nan) if node.op == "mean" else total
            return joined.prod() if terms.how == "multiply" else getattr(np, node.op)(joined)

    def hazard(self, element: Element) -> Hazard | None:
        """The declared way in which the node's op gives NaN or Inf here, if one fits."""
        op = OPS[self.node(element).op]
        if not op.hazards:
            return None
        values = [np.float64(self.value(operand)) for operand in self.operands(element)]
        with np.errstate(all="ignore"):
            fitting = (each for each in op.hazards if each.applies(*values))
            return next((each for each in fitting if each.cause != Cause.UNDERFLOW), None)

    def underflowed(self, element: Element) -> bool:
        """Whether a 0 stands for a result that is not 0, and is too small for its dtype."""
        node = self.node(element)
        if not is_float(node.dtype) or not node.args:
            return False
        exact = self.exact(element)
        if exact != 0:
            if self.opened and self._is_subnormal(element):
                return True  # XLA, and some of PyTorch's kernels, flush such a result to 0.
            return node.op == "flush" or bool(cast(np.asarray(np.float64(exact)), node.dtype) == 0)
        vanishing = [each for each in OPS[node.op].hazards if each.cause == Cause.UNDERFLOW]
        values = [operand.values[0] for operand in self.terms(element).operands if vanishing]
        return any(hazard.applies(*values) for hazard in vanishing)

    def _is_subnormal(self, element: Element) -> bool:
        """Whether the exact result, or every product in it, is below the dtype's normal range."""
        terms, normal = self.terms(element), float_limits(self.node(element).dtype)[1]
        exact = abs(self.exact(element))
        if terms.how == "dot":
            exact = min(exact, np.abs(terms.operands[0].values * terms.operands[1].values).max())
        return bool(exact < normal)

    def lost(self, element: Element) -> bool:
        """Whether this is an element of a constant that became 0 or Inf in its dtype."""
        node = self.node(element)
        if node.op != "constant" or not node.shape:
            return node.lost
        return bool(lost_elements(as_written(node)[element.at], node.attrs["value"][element.at]))

    def deliberate(self, element: Element) -> bool:
        """Whether a non-finite element is meant: a literal, or in a mask of only 0 and −Inf."""
        node = self.node(element)
        if node.given and self.value(element) == -np.inf:
            stats = self.stats(node)
            return stats.zeros > 0 and stats.zeros + stats.neginf == stats.size
        return node.op == "constant" and not self.lost(element)
