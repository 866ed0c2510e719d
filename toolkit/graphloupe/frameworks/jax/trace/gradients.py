"""Finding each step's phase, and for a derivative the forward step that it differentiates.

JAX has differentiated before we see the program, and says only that an equation is transposed and
which source span it came from. It also computes a derivative's factors, such as 0.5 / sqrt(x),
beside the forward value and under the same span. Both kinds are linked back by span and dataflow.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace

from graphloupe.frameworks.jax.compat import frames_of, traced_together
from graphloupe.frameworks.jax.trace.sites import numpy_name, users_line
from graphloupe.frameworks.jax.trace.steps import Step, Variable
from graphloupe.ir.provenance import Origin
from graphloupe.record.graph import Phase
from graphloupe.record.source import Source

_OWNERS = {
    "select_n": ("select_n",),
    "div": ("log", "log1p", "div"),
    "mul": ("mul", "exp", "exp2", "expm1", "tanh", "logistic"),
}
"""For a derivative's equation, the primitives whose rules have it read their own values."""
_MOVES = ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose")


def origins(steps: Sequence[Step], outputs: Sequence[Variable]) -> dict[Step, Origin]:
    """Each step's origin, in order. A derivative's `gradient_of` is the forward `Variable`."""
    _place_hoisted(steps)
    linker = _Linker(steps, outputs)
    after_backward: set[Step] = set()
    found = {}
    for step in steps:
        site, forward = step.site, linker.link(step)
        if site.backward or not after_backward.isdisjoint(linker.makers(step)):
            after_backward.add(step)
        phase: Phase = "forward"
        if forward is not None or site.backward:
            phase = "backward"
        elif site.updating or (step in after_backward and not site.differentiated):
            phase = "update"
        found[step] = Origin(site.source, site.scope, phase, forward and forward.results[0])
    return found


def _place_hoisted(steps: Sequence[Step]) -> None:
    """Give its reader's line to a step that has none, as JAX took it out of a library's loop."""
    lines: dict[Variable, Source] = {}
    for step in reversed(steps):
        source = step.site.source
        if not (source and source.span):
            is_hoisted = step.results and step.results[0] in lines
            if not is_hoisted or (step.equation and users_line(frames_of(step.equation))):
                continue
            step.site = replace(step.site, source=(source := lines[step.results[0]]))
        lines.update(dict.fromkeys(step.operands, source))


def _operands(step: Step) -> list[Variable]:
    return [each.original for each in step.operands]


def _computes(step: Step) -> bool:
    return step.results[0].repeats is None


def _opens_derivative(step: Step, value: Step) -> bool:
    """Whether a step starts JAX's formula for the derivative of one that has a pole there.

    Dataflow alone cannot tell when the value is the loss itself, which only its derivative reads.
    """
    ours, theirs, result = _operands(step), _operands(value), value.results[0]
    # A Python loop over the powers of x has one span too, but a traceback for each.
    same_call = traced_together(step.equation, value.equation)
    match value.primitive, step.primitive:
        case "sqrt", "div":
            return bool(ours[0].scalar == 0.5) and ours[1] is result
        case "rsqrt", "div":
            return ours == [result, theirs[0]]
        case ("pow", "pow") | ("integer_pow", "integer_pow"):
            return ours[0] is theirs[0] and same_call
        case "div", "integer_pow":
            return ours[0] is theirs[1] and same_call
        case "cbrt", "integer_pow":
            return ours[0] is result
    return False


class _Linker:
    def __init__(self, steps: Sequence[Step], outputs: Sequence[Variable]) -> None:
        steps = list(filter(_computes, steps))
        self._position = {step: at for at, step in enumerate(steps)}
        self._maker = {result: step for step in steps for result in step.results}
        readers: dict[Step, set[Step]] = {step: set() for step in steps}

        # A jaxpr keeps the loss even where nothing reads it, so the forward pass as a rule ends
        # somewhere other than in the backward pass. A derivative's factor never does.
        returned = {self._maker.get(variable.original) for variable in outputs}
        self._for_backward: set[Step] = set()
        for step in reversed(steps):
            if step.equation is None and not readers[step] and step not in returned:
                continue
            only_backward = readers[step] and readers[step] <= self._for_backward
            if step.site.backward or (only_backward and step not in returned):
                self._for_backward.add(step)
            for maker in self.makers(step):
                readers[maker].add(step)

        self._derives: dict[Step, Step] = {}
        self._on_span: dict[Source | None, list[Step]] = {}
        self._touching: dict[tuple[Source | None, Variable], list[Step]] = {}
        self._cursor = len(steps)

    def makers(self, step: Step) -> list[Step]:
        """The steps that computed its operands."""
        return [self._maker[each] for each in _operands(step) if each in self._maker]

    def link(self, step: Step) -> Step | None:
        """The forward step that this one differentiates. Give it the steps in order."""
        site = step.site
        if step.equation is None or not _computes(step):
            return None
        if not site.backward and not site.differentiated:
            return None
        forward = self._transposed_from(step) if site.backward else self._factor_of(step)
        if forward is not None:
            self._derives[step] = forward
        elif not site.backward:
            self._on_span.setdefault(site.source, []).append(step)
            for variable in (*_operands(step), *step.results):
                self._touching.setdefault((site.source, variable), []).append(step)
        return forward

    def _neighbours(self, step: Step) -> list[Step]:
        """The forward steps of its span that read or made one of its operands."""
        source = step.site.source
        return [each for x in _operands(step) for each in self._touching.get((source, x), ())]

    def _in_order(self, steps: Sequence[Step]) -> list[Step]:
        return sorted(steps, key=self._position.__getitem__)

    def _inherited(self, step: Step, *, backward: bool) -> Step | None:
        for maker in reversed(self._in_order(self.makers(step))):
            same = maker.site.source == step.site.source and maker.site.backward == backward
            if same and maker in self._derives:
                return self._derives[maker]
        return None

    def _factor_of(self, step: Step) -> Step | None:
        neighbours = self._neighbours(step)
        for each in reversed(neighbours):
            if _opens_derivative(step, each):
                return each
        if step in self._for_backward:
            if found := self._inherited(step, backward=False):
                return found
            values = [each for each in neighbours if each not in self._for_backward]
            # A factor is traced right after the value that it belongs to.
            if computed := [each for each in values if each.primitive not in _MOVES]:
                return self._in_order(computed)[-1]
        # In forward mode nothing is transposed. But `jnp.sqrt(x)` is one equation, so whatever
        # else reads x or the root under that span is its derivative.
        via = step.site.source and step.site.source.via
        for each in neighbours:
            whole = len(each.operands) == 1 and numpy_name(each.primitive) == via
            if whole and each.primitive not in (*_MOVES, step.primitive):
                return each
        return None

    def _transposed_from(self, step: Step) -> Step | None:
        wanted = _OWNERS.get(step.primitive, (step.primitive,))
        neighbours = self._neighbours(step)
        owners = [each for each in neighbours if each.primitive in wanted]
        found = self._inherited(step, backward=False) if step.primitive != "select_n" else None
        found = found or self._nearest(self._in_order(owners or neighbours))
        if found is not None:
            self._cursor = self._position[found]
            return found
        found = self._inherited(step, backward=True)
        return found or self._nearest(self._on_span.get(step.site.source, []))

    def _nearest(self, ordered: Sequence[Step]) -> Step | None:
        """The backward pass meets a loop's repeats in reverse: each is just before the last."""
        at = bisect_right(ordered, self._cursor, key=self._position.__getitem__)
        return ordered[at - 1] if ordered else None
