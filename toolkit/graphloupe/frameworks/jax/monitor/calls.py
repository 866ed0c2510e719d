"""One call of a watched JAX step, with the state before it, so that it can be repeated."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import jax

from graphloupe.frameworks.common.interrupts import finish
from graphloupe.frameworks.common.parameters import Parameters
from graphloupe.frameworks.common.slots import Slot
from graphloupe.frameworks.jax.monitor.outcome import Outcome
from graphloupe.frameworks.jax.nests import mapped, named_leaves, with_records_opened
from graphloupe.frameworks.jax.passes.programs import suspects
from graphloupe.frameworks.jax.passes.recorder import recording
from graphloupe.frameworks.jax.trace import tracing
from graphloupe.frameworks.jax.trace.native import JaxTrace, trace_call
from graphloupe.frameworks.jax.trace.state import State
from graphloupe.frameworks.jax.trace.titles import Titles
from graphloupe.frameworks.jax.trace.tracing import Naming
from graphloupe.frameworks.jax.trace.values import is_finite, value_of
from graphloupe.frameworks.jax.translate.importing import imported
from graphloupe.monitor.adapter import Captured, Traced
from graphloupe.monitor.host_state import HostState
from graphloupe.monitor.measurements import Measurements
from graphloupe.record.errors import UnavailableError
from graphloupe.record.graph import Phase
from graphloupe.record.recording import Recording
from graphloupe.record.values import Stats

_PASS_THE_BATCH = "Fetch the batch and any seed outside the step, and pass them as arguments."


class Past(NamedTuple):
    """What watching knows of the calls before."""

    paths: Sequence[str]
    """The path of each leaf of the call's results and changed state."""
    peaks: Measurements
    """By the position of each such leaf."""
    previous: Sequence[Any]
    """A weak reference to each such leaf of the last healthy call, or False."""
    scalars: Mapping[int, float]
    """Those of the call's own leaves that are single floats, by position."""
    meant: Collection[str]
    """The titles of the call's other values that are not finite on purpose."""


class JaxCall:
    """With `rebound`, those slots and whatever the step changes in its arguments are results too.

    `before` and `host` are None for a jitted step, which keeps no state.
    """

    def __init__(
        self,
        step: Callable[..., Any],
        args: Sequence[Any],
        named: Mapping[str, Any],
        before: State | None,
        host: HostState | None,
        rebound: Sequence[Slot] | None,
        past: Past | None,
    ) -> None:
        self._before, self._host, self._past = before, host, past
        self._function, self._arguments = step, (args, named)
        self._title: Naming | None = None
        if before is not None:
            before.stores.settle()
        with self._rewound():
            given = Parameters(step).bind(args, named)
            self._state = State(step, given)
            if before is not None:
                self._state.fetches, self._state.stores = before.fetches, before.stores
            if rebound is not None:
                outside = _outside(given, rebound)
                values = given | {name: slot.value for name, slot in outside.items()}
                pure = _Pure(
                    step, given, len(args), outside, self._state, past.meant if past else ()
                )
                self._function, self._title = pure.call, pure.title
                # Containers of our own, as the user's may change again.
                self._arguments = (), mapped(lambda _path, leaf: leaf, values)

    @contextmanager
    def _rewound(self) -> Iterator[None]:
        """The user's variables, counters included, as they were before the call."""
        if self._before is None or self._host is None:
            yield
            return
        moved, host = self._before.moved(), self._before.host()
        present = [Slot.of(slot.name, slot.holder, slot.key) for slot in moved]

        def return_to_present() -> None:
            for slot in present:
                slot.put_back()
            host.restore()

        try:
            for slot in moved:
                slot.put_back()
            self._host.restore()
            yield
        finally:
            finish(return_to_present)

    def traced(self, options: Mapping[str, Any]) -> Traced:
        trace = trace_call(
            self._function,
            *self._arguments,
            name=options["name"],
            call=options["call"],
            budget=options.get("memory_budget"),
            seconds=options["timeout"],
            title=self._title,
            state=self._state,
            staged=self._rewound,
            lasting=True,
        )
        self._arguments = trace.traced.call
        if self._before is not None:
            self._vouch_for(trace)
        earlier, carried = _history(trace, self._past) if self._past else ((), {})
        return Traced(trace, earlier, carried, recorded=partial(_recorded, trace))

    def _vouch_for(self, trace: JaxTrace) -> None:
        """Refuse a trace of other data than the call had. A look only goes without its trials."""
        with self._rewound():
            changing = trace.unrepeatable_outputs()
        stats = trace.stats()
        bad = {at for at, id in enumerate(trace.graph.outputs) if not stats[id].finite}
        # A metric may well read the clock, so what the bad values do not read may change.
        if changing and (changing & bad or not bad or trace.cut_short):
            fact = "the step reads other data each time that it runs."
            trace.unrepeatable = UnavailableError(fact, _PASS_THE_BATCH)
            if self._past is not None:
                raise trace.unrepeatable
        if self._past is not None and (title := _first_unlike(trace, self._past, changing)):
            fact = f"run again, the step gave another value for {title}, so it read other data."
            raise UnavailableError(fact, _PASS_THE_BATCH)

    def imported(self, options: Mapping[str, Any]) -> Captured:
        with self._rewound():
            found = imported(
                self._function, *self._arguments, options, title=self._title, state=self._state
            )
        return Captured(found, *self._arguments)

    def retire(self) -> None:
        """A JAX array never changes, so the state was not copied in the first place."""


def _recorded(trace: JaxTrace) -> Recording | None:
    """XLA at work on a call that it compiles to give NaN or Inf; None if it gives none."""
    if trace.cut_short or all(map(is_finite, trace.as_called())):
        return None
    name = trace.recording.name
    with trace.staged():
        programs = suspects(trace.traced, trace.operands, trace.titles, name)
        return recording(trace.traced, programs, name)


def _first_unlike(trace: JaxTrace, past: Past, changing: Collection[int]) -> str | None:
    """The title of a number that the call gave as finite, and that its jaxpr gives otherwise."""
    given = {past.paths[at]: value for at, value in past.scalars.items() if math.isfinite(value)}
    stats, outputs = trace.stats(), trace.graph.outputs

    def differs(at: int, again: Stats) -> bool:
        value = again.max if again.finite and again.max is not None else math.nan
        return not math.isclose(value, given[trace.paths[at] or ""], rel_tol=0.01, abs_tol=1e-5)

    computed = [at for at, id in enumerate(outputs) if trace.graph[id].args and at not in changing]
    doubtful = [
        at for at in computed if trace.paths[at] in given and differs(at, stats[outputs[at]])
    ]
    if not doubtful:
        return None
    compiled = trace.as_called()  # XLA's rewrites may account for the difference.
    return next(
        (trace.titles[at] for at in doubtful if differs(at, value_of(compiled[at]).stats())), None
    )


def _history(trace: JaxTrace, past: Past) -> tuple[Any, dict[int, int]]:
    """`Traced.earlier` and `Traced.carried`."""
    positions = {path: at for at, path in enumerate(past.paths)}
    keys = [None if path is None else positions.get(path) for path in trace.paths]
    previous = {at: id(leaf()) for at, leaf in enumerate(past.previous) if leaf}
    fed = {key: trace.given[leaf] for key, leaf in previous.items() if leaf in trace.given}
    carried = {at: fed[key] for at, key in enumerate(keys) if key in fed}
    return past.peaks.select(keys), carried


def _outside(given: Mapping[str, Any], rebound: Sequence[Slot]) -> dict[str, Slot]:
    """The slots that do not lie within the step's arguments, by name."""
    held = {id(leaf) for leaf in jax.tree.leaves(given)}
    within = tuple(name + mark for name in given for mark in ".[")
    return {
        slot.name: slot
        for slot in rebound
        if not slot.name.startswith(within)
        or not held.issuperset(map(id, jax.tree.leaves(slot.value)))
    }


class _Pure:
    """A step that rebinds variables, as a function from their old values to their new ones."""

    def __init__(
        self,
        step: Callable[..., Any],
        given: Mapping[str, Any],
        by_position: int,
        slots: Mapping[str, Slot],
        state: State,
        meant: Collection[str],
    ) -> None:
        self._step, self._names, self._by_position = step, list(given), by_position
        self._slots, self._state, self._meant = slots, state, meant
        self._titles: Titles | None = None

    def call(self, /, **values: Any) -> Any:
        """The step's result, and its new state and other values by their titles."""
        names, slots = self._names, self._slots
        given = {name: values[name] for name in names}
        before = dict(each for name in names for each in named_leaves(name, given[name]))
        outcome = Outcome(self._step, self._state)
        try:
            for name, slot in slots.items():
                slot.set(values[name])
            args = [given[name] for name in names[: self._by_position]]
            result = self._step(*args, **{name: given[name] for name in names[len(args) :]})
            state = {name: slot.get() for name, slot in slots.items()} | given
            after = [each for name, value in state.items() for each in named_leaves(name, value)]
            written = {name: leaf for name, leaf in after if leaf is not before.get(name)}
            old = {*self._state.seen, *map(id, before.values())}
            others = outcome.others(with_records_opened(result), list(written.values()), old)
        finally:
            for slot in slots.values():
                slot.set(slot.value)
        return result, written | {key: x for key, x in others.items() if key not in self._meant}

    def title(self, traced: tracing.Traced, path: str, phase: Phase) -> str:
        """That of a leaf of the step's result, at "[0]…", or of another, at "[1]['name']"."""
        if not path.startswith("[0]"):
            return str(ast.literal_eval(path[4:-1]))
        if self._titles is None:
            shapes = {at[3:]: shape for at, shape in traced.shapes().items() if at[:3] == "[0]"}
            given = {name: traced.call[1][name] for name in self._names}
            self._titles = Titles(self._step, shapes, given)
        return self._titles.of(path[3:], phase)
