"""The `Trace` of a PyTorch call, from one more run of it in PyTorch.

That run keeps a few numbers for each op. A value is had later by running the ops behind it again.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import torch

from graphloupe.diagnose.snapshot import Diagnosable
from graphloupe.frameworks.common import interrupts
from graphloupe.frameworks.common.muting import muted
from graphloupe.frameworks.torch.arrays import Ref, Whole, from_host, is_plain, to_host
from graphloupe.frameworks.torch.reach import Reach
from graphloupe.frameworks.torch.trace.editing import Trial
from graphloupe.frameworks.torch.trace.limits import (
    NO_MEMORY,
    SECONDS_BETWEEN_REPORTS,
    Limits,
    examining,
    memory_errors,
)
from graphloupe.frameworks.torch.trace.nodes import Nodes, is_from_numpy
from graphloupe.frameworks.torch.trace.observer import eagerly, plainly
from graphloupe.frameworks.torch.trace.opening import Opener
from graphloupe.frameworks.torch.trace.plain_run import PlainRun
from graphloupe.frameworks.torch.trace.recipes import OpCall, Outside, Unseen, laid_out
from graphloupe.frameworks.torch.trace.replaying import Replayer
from graphloupe.frameworks.torch.trace.tape import Event
from graphloupe.frameworks.torch.trace.traced_run import TracedRun
from graphloupe.frameworks.torch.trace.values import TorchValue, dense
from graphloupe.ir import progress
from graphloupe.ir.dtypes import cast
from graphloupe.record.diagnosis import Diagnosis
from graphloupe.record.edits import Change
from graphloupe.record.errors import NodeError, UnavailableError
from graphloupe.record.graph import Graph, Node
from graphloupe.record.health import assess
from graphloupe.record.notation import Array
from graphloupe.record.recording import Recording
from graphloupe.record.trace import Retried, Seen
from graphloupe.record.values import Health, HostValue, Stats, Value

Staging = Callable[[], AbstractContextManager[Any]]

_TRYING = "Trying a fix on"
_LEAST_BUDGET = 32 << 20
_SHARE_OF_PEAK = 0.2


class ModuleCall(NamedTuple):
    """One call of a module. They are listed in the order in which they returned."""

    path: str
    module: Any
    inputs: Sequence[int]
    outputs: Sequence[int]


def trace_call(
    function: Callable[[], Any],
    *,
    modules: Sequence[tuple[str, Any]] = (),
    arguments: dict[str, Any] | None = None,
    reach: Reach | None = None,
    staged: Staging = nullcontext,
    copies: Iterable[tuple[Any, Any]] = (),
    name: str = "step",
    call: int | None = None,
    budget: int | None = None,
    seconds: float | None = None,
) -> TorchTrace:
    """Run `function` once inside `staged()`, and take back what it does to PyTorch's state.

    modules, arguments: the models and the inputs, by the user's names for them. The function
        may add inputs as it runs.
    reach: all the state that has a name. By default it is searched for.
    copies: pairs of a tensor and its values before the call, which `staged` sets and puts back.
    budget: the most bytes of values to hold. By default, a fifth of what the call itself uses.
    seconds: how long the run, and then a diagnosis, may take before what is known is given.
    """
    arguments = {} if arguments is None else arguments
    reach = reach or Reach(function, {**dict(modules), **arguments})
    lent = {Ref(tensor).key: values for tensor, values in copies if is_plain(tensor)}
    with examining(), memory_errors(), progress.showing(name, "Tracing"):
        for room in (budget, 0):  # With too little memory to reach a fault, it keeps no copies.
            run = TracedRun(reach, arguments, lent, room, Limits(seconds))
            with staged():
                run.trace(function)
            if run.limits.reason != NO_MEMORY or run.results.outputs or room == 0:
                break
        return TorchTrace(run, function, staged, name, call, budget)


class TorchTrace(Diagnosable):
    """A call as PyTorch's own ops, with PyTorch's own values. `trace_call` makes one."""

    dialect = "torch"
    remarks: Sequence[str] = ()
    """Notes for its diagnosis, on how the call was repeated."""

    def __init__(
        self,
        run: TracedRun,
        function: Callable[[], Any],
        staged: Staging,
        name: str,
        call: int | None,
        budget: int | None,
    ) -> None:
        self.call = call
        self.function = function
        """Repeats the call. Run it inside `staged()`."""
        self.footprint = run.footprint
        self._reach, self._arguments, self._lent = run.reach, run.arguments, run.lent
        self._staged, self._report_due = staged, 0.0
        self._values = values = run.flow.values
        self._seconds, self._deadline = run.limits.seconds, math.inf
        nodes, results = Nodes(values, run.results, self._run_on_host), run.results
        self.graph, self.titles, self._numbers = nodes.graph, nodes.titles, nodes.numbers
        devices = {made.ref.device.type for made in values} - {"cpu"}
        self.recording = Recording(
            name, min(devices, default="cpu"), "fast_compile", self.graph, self.graph, [], {}
        )
        self.gradients: Mapping[str, int] = results.gradients
        """The gradients that the call leaves behind, by such names as "fc.weight.grad"."""
        self.result_keys: Sequence[Hashable] = results.keys()
        """For each result: its path in what was returned, or the id of the tensor that it is."""
        self._titles_by_name = results.titles_by_name(self.titles)
        self._talks_to_ranks = run.tracer.talks_to_ranks
        self.modules = [(path, module) for module, path in results.paths.items()]
        self.module_calls = [
            ModuleCall(results.paths[module], module, inputs, outputs)
            for module, inputs, outputs in run.tracer.module_runs
        ]
        self.cut_short = run.cut_short
        if budget is None:
            largest = max((made.ref.nbytes for made in values if made.args), default=0)
            budget = max(_LEAST_BUDGET, 3 * largest, int(_SHARE_OF_PEAK * run.tracer.peak_bytes))
        self.budget = budget
        self._replayer = Replayer(values, budget, self._pulse, self._describe)
        self._opener = Opener(values, lambda id: self.value(id).numpy())
        self._looked_at: dict[int, Value] | None = None
        """During a diagnosis, the values that are held and have been asked for."""
        self._opened: dict[int, Graph | None] = {}

    @property
    def runs(self) -> int:  # type: ignore[override]
        return self._replayer.runs

    @contextmanager
    def staged(self, *, compiled: bool = False) -> Iterator[None]:
        """Set the state as the call found it. On leaving, the present state is back."""
        with self._staged(), self.footprint.revisited(), nullcontext() if compiled else eagerly():
            yield

    def diagnosis(self) -> Diagnosis | None:
        self._deadline, self._looked_at = time.monotonic() + self._seconds, {}
        try:
            with examining(), self._replayer.undisturbed():
                return super().diagnosis()
        finally:
            self._deadline, self._looked_at = math.inf, None

    @cached_property
    def _diagnosis(self) -> Diagnosis | None:
        found = super()._diagnosis
        return found and replace(found, notes=[*found.notes, *self.remarks])

    def doubts(self) -> list[str]:
        """For a finite run of a call that had failed: a sentence on what may have differed."""
        if not any(node.attrs.get("unwritten") for node in self.graph):
            return []
        try:
            again = self._again(self.function, nullcontext, "Tracing", poisoned=True)
        except Exception:  # A NaN may well make the step raise.
            return []
        sources = [node for node in again.graph if again.health()[node.id] == "born"]
        source = next((node for node in sources if node.attrs.get("unwritten")), None)
        if source is None:
            return []
        reader = source
        while reader is source or reader.attrs.get("view"):
            users = [id for id in again.graph.users[reader.id] if again.stats()[id].nan]
            if not users:
                break
            reader = again.graph[users[0]]
        where = f" ({source.source})" if source.source else ""
        return [
            f"But {_in_module(reader.label, reader)} reads memory that nothing has written, from "
            f"{source.label}{where}. With NaN in that memory, the call fails."
        ]

    def reads_strangers(self, *, in_modules: bool) -> bool:
        """Whether the call read data that was neither an argument nor found beforehand."""
        given = set(map(id, self._arguments.values()))
        return any(
            isinstance(leaf := made.recipe, Outside)
            and not (leaf.copy_is_lent or id(leaf.tensor) in given or leaf.tensor.requires_grad)
            and (not leaf.literal or is_from_numpy(made))
            and made.event is not None
            and made.event.site.phase == "forward"
            and (made.event.site.module is not None or not in_modules)
            for made in self._values
        )

    def takes_the_same_data(self) -> bool:
        """Whether one more run finds the same statistics in all that it reads from outside."""
        try:
            with examining():
                again = self._again(self.function, nullcontext, "Tracing")
        except UnavailableError:
            raise
        except Exception:  # Its source may have run dry.
            return False
        return self.outside_stats() == again.outside_stats()

    def outside_stats(self) -> list[Stats]:
        """Those of each tensor from outside, in the order in which ops first read them."""
        read = {arg: None for made in self._values for arg in made.args}
        return [
            self._values[id].stats for id in read if isinstance(self._values[id].recipe, Outside)
        ]

    def give_back_copies(self) -> None:
        """Let go of the lent copies. What depends on a tensor that then changes cannot be had."""
        for made in self._values:
            if isinstance(leaf := made.recipe, Outside) and leaf.copy_is_lent:
                leaf.copy = None
        self._lent.clear()

    def retried(self, changes: Sequence[Change]) -> Retried:
        """The run is traced only if its trace is asked for, or its results alone leave doubt."""

        @cache
        def traced() -> TorchTrace:
            trial = Trial(changes, self.modules, self._reach, self._arguments)
            return self._again(partial(trial.run, self.function), trial.converted, _TRYING)

        trial = Trial(changes, self.modules, self._reach, self._arguments)
        run = PlainRun(self._lent.keys() | self.footprint.written, self._limits())
        paths = {module: path for path, module in self.modules}
        with self._once_more(trial.converted, _TRYING, run.limits):
            function = partial(trial.run, self.function)
            failed = run.spoilt(function, self._reach, paths, self._arguments, self._titles_by_name)
        if failed is None:
            results = zip(traced().graph.results, traced().titles, strict=True)
            failed = [title for id, title in results if not traced().stats()[id].finite]
        return Retried(failed, trial.readings, traced, trial.remark)

    def _again(
        self, function: Callable[[], Any], setting: Staging, work: str, poisoned: bool = False
    ) -> TorchTrace:
        """The trace of another whole run."""
        run = TracedRun(self._reach, self._arguments, self._lent, self.budget, self._limits())
        run.tracer.poisons = poisoned
        with self._once_more(setting, work, run.limits):
            run.trace(function)
        return TorchTrace(run, self.function, self._staged, self.recording.name, None, self.budget)

    def _limits(self) -> Limits:
        return Limits(self._seconds, self._deadline)

    @contextmanager
    def _once_more(self, setting: Staging, work: str, limits: Limits) -> Iterator[None]:
        """Surround another whole run, which has to reach its end. Its printing is dropped."""
        if self._talks_to_ranks:
            raise UnavailableError("the call talks to other ranks, which would have to join in.")
        self._pulse()
        try:
            line = progress.showing(self.recording.name, work)
            with memory_errors(), self.staged(), setting(), muted(), line:
                yield
        except MemoryError:
            limits.reason = NO_MEMORY
        if limits.reason:
            raise UnavailableError(f"{limits.reason}.")

    def event(self, node: int) -> Event | None:
        """The op that made a node's value, with its site."""
        return self._values[node].event if node < len(self._values) else None

    def stats(self, at: int | None = None) -> Mapping[int, Stats]:
        return self._stats

    @cached_property
    def _stats(self) -> Mapping[int, Stats]:
        count = len(self._values)
        return {
            id: self._values[id].stats if id < count else self.value(id).stats()
            for id in self.graph.table
        }

    def health(self, at: int | None = None) -> Mapping[int, Health]:
        return self._health

    @cached_property
    def _health(self) -> Mapping[int, Health]:
        return assess(self.graph, self._stats)

    def value(self, node: int, at: int | None = None) -> Value:
        self._pulse("following the values")
        if node not in self.graph:
            raise NodeError(f"{self.recording.name} has no node {node!r}.")
        if self._looked_at is not None and node in self._looked_at:
            return self._looked_at[node]
        if node in self._numbers:
            return HostValue(self._numbers[node])
        if self.graph[node].op == "constant":
            return HostValue(self.graph[node].attrs["value"])
        if isinstance(self._values[node].ref, Whole) and self.graph[node].nbytes > self.budget:
            raise UnavailableError(
                f"{self._describe(node)} is too large to look at as a dense tensor.",
                "A larger memory_budget allows it.",
            )
        with self._replaying(), plainly():
            value = TorchValue(self.tensor(node), self._values[node].stats)
        if self._looked_at is not None and not isinstance(self._values[node].ref, Whole):
            self._looked_at[node] = value
        return value

    def tensor(self, node: int) -> Any:
        """A node's value as a tensor on its own device. Do not write to it."""
        if node in self._numbers:
            return torch.tensor(self._numbers[node])
        self.prefetch([node])
        with self._replaying():
            return self._replayer.tensor(node)

    def holds(self, nodes: Collection[int]) -> bool:
        return all(map(self._replayer.holds, self._traced(nodes)))

    def prefetch(self, nodes: Collection[int]) -> None:
        if not self.holds(nodes):
            self._look_away()
            with self._replaying(), progress.showing(self.recording.name, "Looking at"):
                self._replayer.fetch(self._traced(nodes))

    def release(self) -> None:
        self._look_away()
        self._replayer.release()

    def _look_away(self) -> None:
        if self._looked_at is not None:
            self._looked_at.clear()

    def scan(self, nodes: Collection[int], look: Callable[[int, Value], Seen]) -> dict[int, Seen]:
        with self._replaying():
            seen = {
                id: look(id, TorchValue(tensor, self._values[id].stats))
                for id, tensor in self._replayer.stream(self._traced(nodes))
            }
        return {id: seen[id] if id in seen else look(id, self.value(id)) for id in nodes}

    def opened(self, node: int) -> Graph | None:
        if node not in self._opened and self.graph[node].op == "foreign":
            operands = [self.graph[arg] for arg in self.graph[node].args]
            self._opened[node] = self._opener.opened(self.graph[node], operands)
        return self._opened.get(node)

    def recomputed(self, node: int, operands: Mapping[int, Array]) -> Array:
        recipe = self._values[node].recipe if self.graph[node].op == "foreign" else None
        if recipe is None or isinstance(recipe, Outside | Unseen):
            raise UnavailableError(f"{self._describe(node)} cannot be run on other operands.")
        made = self._values[node]
        self.prefetch([arg for at, arg in enumerate(made.args) if at not in operands])
        with self._replaying(), plainly():
            tensors = [
                self._as_tensor(arg, operands[at]) if at in operands else self.tensor(arg)
                for at, arg in enumerate(made.args)
            ]
            try:
                with memory_errors():
                    results = self._replayer.compute(made, tensors)
            except (RuntimeError, IndexError, ValueError) as error:
                fact = f"{self._describe(node)} refuses those operands: {error}"
                raise UnavailableError(fact) from None
            position = recipe.results.index(node) if isinstance(recipe, OpCall) else 0
            return to_host(dense(results[position]), copy=False)

    def _as_tensor(self, node: int, array: Array) -> Any:
        ref = self._values[node].ref
        if isinstance(ref, Whole):
            return from_host(cast(array, ref.dtype), ref).to_sparse()
        return laid_out(from_host(cast(array, ref.dtype), ref, copy=False), ref)

    def _run_on_host(self, node: int, *arrays: Array) -> Array:
        if isinstance(self._values[node].recipe, Unseen):
            return self.value(node).numpy()
        return self.recomputed(node, dict(enumerate(arrays)))

    def _traced(self, nodes: Collection[int]) -> list[int]:
        return [id for id in nodes if id < len(self._values)]

    @contextmanager
    def _replaying(self) -> Iterator[None]:
        try:
            with memory_errors():
                yield
        except MemoryError:
            self.release()
            raise UnavailableError(
                "memory ran out while the call's values were being computed again.",
                "A smaller memory_budget holds fewer of them at once.",
            ) from None

    def _pulse(self, doing: str = "computing values again") -> None:
        interrupts.deliver()
        if (now := time.monotonic()) > self._report_due:
            self._report_due = now + SECONDS_BETWEEN_REPORTS
            progress.report(doing)
        if now > self._deadline:
            raise UnavailableError(
                f"time was up after {self._seconds:g} s.", "A larger timeout lets it go on."
            )

    def _describe(self, id: int) -> str:
        node = self.graph[id]
        return _in_module(node.name or f"the result of {node.label}", node)


def _in_module(what: str, node: Node) -> str:
    return f"{what} in {module}" if (module := node.attrs.get("module")) else what
