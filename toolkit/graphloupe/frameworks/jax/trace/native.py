"""The `Trace` of a JAX call, answered by JAX itself.

The call's jaxpr runs one equation at a time on its own device, and only the statistics of each
result are kept. A value is computed again when it is asked for. So the values are those of the
program as written: XLA neither fuses nor rewrites anything across equations.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from time import monotonic
from typing import Any

import jax

from graphloupe.diagnose.snapshot import Diagnosable
from graphloupe.frameworks.jax import compat
from graphloupe.frameworks.jax.arrays import from_host, to_host
from graphloupe.frameworks.jax.meshes import NO_MESHES, Meshes, untyped
from graphloupe.frameworks.jax.trace.editing import retraced, run_trial
from graphloupe.frameworks.jax.trace.measuring import Measures
from graphloupe.frameworks.jax.trace.nodes import Nodes
from graphloupe.frameworks.jax.trace.opening import open_step
from graphloupe.frameworks.jax.trace.replaying import replay
from graphloupe.frameworks.jax.trace.shards import needs_unsharding, unsharded
from graphloupe.frameworks.jax.trace.sites import Site
from graphloupe.frameworks.jax.trace.spares import Spares, return_freed_memory
from graphloupe.frameworks.jax.trace.state import State
from graphloupe.frameworks.jax.trace.steps import Ran, Variable
from graphloupe.frameworks.jax.trace.tracing import Naming, Traced
from graphloupe.frameworks.jax.trace.values import is_finite, value_of
from graphloupe.frameworks.jax.trace.walking import Walk
from graphloupe.frameworks.jax.translate.running import as_called, settings
from graphloupe.ir import progress
from graphloupe.ir.provenance import here
from graphloupe.record.diagnosis import Diagnosis
from graphloupe.record.edits import Change, Recast
from graphloupe.record.errors import UnavailableError
from graphloupe.record.graph import Graph
from graphloupe.record.health import assess, with_accidental_inf
from graphloupe.record.notation import Array, counted, is_float
from graphloupe.record.recording import Recording
from graphloupe.record.trace import MEMORY_BUDGET, Retried, Seen
from graphloupe.record.values import Health, Stats, Value

_AGAIN = "computing values again"
Staging = Callable[[], AbstractContextManager[Any]]


def trace_call(
    fn: Callable[..., Any],
    args: Sequence[Any],
    named: Mapping[str, Any] | None = None,
    *,
    name: str | None = None,
    call: int | None = None,
    budget: int | None = None,
    seconds: float | None = None,
    title: Naming | None = None,
    state: State | None = None,
    staged: Staging = nullcontext,
    lasting: bool = False,
) -> JaxTrace:
    """Trace `fn(*args, **named)`, healthy or not. The user's variables are left as they were.

    `seconds` is how long the run, and then a diagnosis, may take before what is known is given.
    `title` gives a result's name from its path in the pytree, and `state` is as for `Traced`.
    `staged()` sets the user's variables as the call found them, whenever its Python has to run.
    A `lasting` trace is read after training has gone on, and so copies its batch.
    """
    name = name or getattr(fn, "__name__", type(fn).__name__).strip("<>")
    with staged(), progress.showing(name, "Tracing"):
        traced = Traced(fn, args, named or {}, state)
        trace = JaxTrace(traced, name, title, staged, seconds or math.inf, lasting=lasting)
    trace.call, trace.budget = call, budget or MEMORY_BUDGET
    return trace


class JaxTrace(Diagnosable):
    """One call of a JAX function. Its nodes are JAX's own primitives."""

    dialect = "jax"
    cut_short = ""
    unrepeatable: UnavailableError | None = None
    """Why another run of the call's Python would prove nothing."""

    def __init__(
        self,
        traced: Traced,
        name: str,
        title: Naming | None,
        staged: Staging,
        seconds: float = math.inf,
        *,
        lasting: bool = False,
    ) -> None:
        self.traced, self.staged = traced, staged
        self.call: int | None = None
        return_freed_memory()
        self.operands = traced.operands(list(traced.batch_on_the_cpu()) if lasting else ())
        """An array for each input of the jaxpr."""
        self.given = {id(leaf): node for node, leaf in enumerate(traced.arguments.examples)}
        """The input node of each of the call's leaves, by its `id`."""
        self._seconds, self._deadline = seconds, monotonic() + seconds
        self._wide = compat.has_wide_types()
        self._meshes = Meshes.now()
        self._is_unsharded = needs_unsharding(traced.closed)
        self._measures = Measures()
        self._kept: dict[int, Any] = {}
        self._opened: dict[int, Graph | None] = {}
        self._walk = self._walked()
        self._spares = Spares(self.operands, traced.donated())  # Not beside the walk's arrays.
        self.operands = self._spares.arrays
        traced.keep(self.operands)
        self._leaves = self._walk.leaves(self.operands)
        self._nodes = Nodes(traced, self._walk, traced.arguments.names)
        self._shown = [] if self.cut_short else self._name_results(title)
        self.paths = [([None] * len(traced.reads) + traced.results.paths)[at] for at in self._shown]
        """Each result's path in what the function returned. One that Python read has none."""
        outputs = tuple(self._nodes.outputs[at] for at in self._shown)
        self.graph = Graph(tuple(self._nodes.table), outputs)
        self.titles = [self._title(position) for position in range(len(outputs))]
        if self.cut_short:
            self._end_at_the_latest_bad_value()
        device = next((x.devices() for x in self.operands), None) or jax.devices()
        platform = next(iter(device)).platform
        self.recording = Recording(name, platform, "jax", self.graph, self.graph, [], {})

    def _walked(self) -> Walk:
        walk, source = Walk(self._measure), here().source
        site = Site(source and replace(source, span=None, via=None))
        try:
            with self._running():
                closed = unsharded(self.traced.closed) if self._is_unsharded else self.traced.closed
                operands = list(map(untyped, self.operands))
                walk.run(closed, operands, site)
                if walk.is_lopsided:
                    self._measures = Measures()
                    walk.run(closed, operands, site)
        except UnavailableError as error:
            walk.cut()
            self.cut_short = f"{self._measures.ending(error.fact)} {error.remedy}"
        self._deadline = math.inf
        return walk

    def _end_at_the_latest_bad_value(self) -> None:
        """Make a stopped walk's latest NaN its result, or else its latest Inf that is no mask's."""
        nans = [id for id, stats in self._stats.items() if stats.nan]
        if ends := nans or with_accidental_inf(self.graph, self._stats):
            self.graph = Graph(self.graph.nodes, (max(ends),))
            self.titles, self.paths = ["the latest bad value that was seen"], [None]
            self.cut_short += " That this value reached the call's results was not seen."

    def _keep_time(self, doing: str) -> None:
        progress.report(doing)
        if monotonic() > self._deadline:
            fact = f"time was up after {self._seconds:g} s."
            raise UnavailableError(fact, "A larger timeout lets it go on.")

    @cached_property
    def _diagnosis(self) -> Diagnosis | None:
        self._deadline = monotonic() + self._seconds
        try:
            with self._meshes.in_force(), self._spares.set_aside():
                return super()._diagnosis
        finally:
            self._deadline = math.inf

    def _measure(self, step: Ran, operands: Sequence[Any], arrays: Sequence[Any]) -> None:
        self._measures.note(step, operands, arrays)
        self._keep_time(counted(len(self._measures.stats), "value"))

    def _name_results(self, title: Naming | None) -> list[int]:
        """Name the jaxpr's outputs, and give the positions of those that are the call's results."""
        nodes, reads, paths = self._nodes, self.traced.reads, self.traced.results.paths
        # A NaN that Python has read goes on as a constant, so it is watched where it was read.
        shown = [at for at in range(len(reads)) if is_float(nodes.table[nodes.outputs[at]].dtype)]
        for id, read in zip(nodes.outputs, reads, strict=False):
            if not ((source := nodes.table[id].source) and source.target):
                nodes.name(id, read.title)
        for id, path in zip(nodes.outputs[len(reads) :], paths, strict=True):
            node = nodes.table[id]
            is_assigned = bool(node.source and node.source.target and node.phase == "forward")
            nodes.name(
                id,
                title(self.traced, path, node.phase)
                if title
                else self.traced.title(path, is_assigned, node.phase),
            )
        return [*shown, *range(len(reads), len(nodes.outputs))]

    def unrepeatable_outputs(self) -> set[int]:
        """The positions of the outputs that read data which changes from run to run."""
        unlike = self.traced.unrepeatable_outputs()
        return {position for position, at in enumerate(self._shown) if at in unlike}

    def _title(self, position: int) -> str:
        node = self.graph[self.graph.outputs[position]]
        assigned = node.source.target if node.source and node.phase != "backward" else None
        plain = f"output {position}" if len(self.graph.outputs) > 1 else "the output"
        return node.name or assigned or self.traced.code_of(self.paths[position]) or plain

    @contextmanager
    def _running(self, *, whole: bool = False) -> Iterator[None]:
        """The context for running steps, or if `whole`, for running the user's call itself."""
        meshes = NO_MESHES if self._is_unsharded and not whole else self._meshes
        try:
            with settings(self._wide), meshes.in_force():
                yield
        except (jax.errors.JaxRuntimeError, MemoryError) as error:
            if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
                raise
            self.release()
            fact = "memory ran out."
            raise UnavailableError(fact, "Free some memory, or try a smaller batch.") from None

    def stats(self, at: int | None = None) -> Mapping[int, Stats]:
        return self._stats

    @cached_property
    def _stats(self) -> dict[int, Stats]:
        return {
            id: self._measures.stats.get(variable) or self.value(id).stats()
            for id, variable in enumerate(self._nodes.variables)
        }

    def health(self, at: int | None = None) -> Mapping[int, Health]:
        return self._health

    @cached_property
    def _health(self) -> Mapping[int, Health]:
        return assess(self.graph, self._stats)

    def value(self, node: int, at: int | None = None) -> Value:
        held = self.graph[node].attrs.get("value")
        return value_of(self.array(node) if held is None else held)

    def array(self, node: int) -> Any:
        """A node's value as JAX has it."""
        if (variable := self._nodes.variables[node]) in self._leaves:
            return untyped(self._alive(variable))
        if node not in self._kept:
            self._fetch([node])
        self._kept[node] = array = self._kept.pop(node)  # The most recently used comes last.
        return array

    def _alive(self, leaf: Variable) -> Any:
        array = self._leaves[leaf]
        if isinstance(array, jax.Array) and array.is_deleted():
            name = self.graph[self._nodes.variables.index(leaf)].label
            raise UnavailableError(
                f"{name} has since been donated to a jitted function, which deleted it.",
                "Look at the values before training goes on.",
            )
        return array

    def holds(self, nodes: Collection[int]) -> bool:
        return all(id in self._kept or id not in self._nodes.steps for id in nodes)

    def prefetch(self, nodes: Collection[int]) -> None:
        room, chosen = self.budget, []
        for id in dict.fromkeys(nodes):
            if id in self._nodes.steps and self.graph[id].nbytes <= room:
                chosen.append(id)
                room -= self.graph[id].nbytes
        self._fetch(chosen)

    def _fetch(self, ids: Collection[int]) -> None:
        wanted = set(ids)
        excess = sum(self.graph[id].nbytes for id in wanted | self._kept.keys()) - self.budget
        for id in list(self._kept):
            if excess > 0 and id not in wanted:
                excess -= self.graph[id].nbytes
                del self._kept[id]
        self._kept |= self._replay(wanted - self._kept.keys(), lambda _, array: array)

    def release(self) -> None:
        self._kept = {}

    def scan(self, nodes: Collection[int], look: Callable[[int, Value], Seen]) -> dict[int, Seen]:
        seen = {id: look(id, self.value(id)) for id in nodes if self.holds([id])}
        rest = [id for id in nodes if id not in seen]
        return seen | self._replay(rest, lambda id, array: look(id, value_of(array)))

    def _replay(self, ids: Collection[int], look: Callable[[int, Any], Seen]) -> dict[int, Seen]:
        if not ids:
            return {}
        self.runs += 1
        variables = self._nodes.variables
        wanted = {variables[id]: id for id in ids}
        known = {leaf: untyped(self._alive(leaf)) for leaf in self._leaves}
        known |= {variables[id]: array for id, array in self._kept.items()}
        with self._running():
            made = replay(self._walk.steps, known, wanted, partial(self._keep_time, _AGAIN))
            checked = ((wanted[x], self._as_before(wanted[x], array)) for x, array in made)
            return {id: look(id, array) for id, array in checked}

    def _as_before(self, node: int, array: Any) -> Any:
        """Refuse a value that has lost the NaN or the Inf that it had when the call was walked."""
        before = self._measures.stats.get(self._nodes.variables[node])
        if before is not None and not before.finite and is_finite(array):
            raise UnavailableError(
                f"{self.graph[node].label} was not finite, but is when it is computed again.",
                "A NumPy array that the call read may have been written to since.",
            )
        return array

    def opened(self, node: int) -> Graph | None:
        if node not in self._opened and (step := self._nodes.steps.get(node)):
            operands = [self.graph[arg] for arg in self.graph[node].args]
            flushing = step in self._measures.flushed
            self._opened[node] = open_step(step, self.graph[node], operands, flushing=flushing)
        return self._opened.get(node)

    def recomputed(self, node: int, operands: Mapping[int, Array]) -> Array:
        step, args = self._nodes.steps[node], self.graph[node].args
        self.prefetch([arg for position, arg in enumerate(args) if position not in operands])
        arrays = []
        for position, (arg, variable) in enumerate(zip(args, step.operands, strict=True)):
            if position in operands:
                arrays.append(from_host(operands[position], variable.aval.dtype))
            elif variable.aval.dtype != variable.original.aval.dtype:  # A key, or its data.
                arrays.append(from_host(to_host(self.array(arg)), variable.aval.dtype))
            else:
                arrays.append(self.array(arg))
        with self._running():
            return to_host(step.run(*arrays)[self.graph[node].attrs.get("result", 0)])

    def retried(self, changes: Sequence[Change]) -> Retried:
        if self.cut_short:
            raise UnavailableError("the call itself could not be run to its end.")
        if self.unrepeatable is not None:
            raise self.unrepeatable
        self._keep_time("trying fixes")
        wide = any(isinstance(each, Recast) and each.dtype == "float64" for each in changes)
        with self._running(whole=True), settings(wide or self._wide):
            with self.staged():
                again = retraced(self.traced, changes)
            first = len(self.titles) - len(self.traced.results.paths)
            nodes = [self.graph[id] for id in self.graph.outputs[first:]]
            return_freed_memory()
            failed, readings = run_trial(again, self.titles[first:], nodes)
        return Retried(failed, readings, partial(self._trace_of, again))

    def _trace_of(self, changed: Traced) -> JaxTrace:
        with self._meshes.in_force():
            left = self._deadline - monotonic()
            return JaxTrace(changed, self.recording.name, None, self.staged, left)

    def as_called(self) -> list[Any]:
        """An array for each title, from the call's jaxpr, compiled where it is jitted."""
        with self._running(whole=True):
            made = as_called(self.traced.closed, list(map(self._alive, self._walk.inputs)))
        return [made[at] for at in self._shown]
