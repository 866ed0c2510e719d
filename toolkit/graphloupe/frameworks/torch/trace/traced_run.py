"""One traced run of a call, within limits of time and memory. All that it does is taken back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from graphloupe.frameworks.common.interrupts import finish
from graphloupe.frameworks.torch import compat
from graphloupe.frameworks.torch.reach import Reach
from graphloupe.frameworks.torch.trace import naming
from graphloupe.frameworks.torch.trace.dataflow import Dataflow
from graphloupe.frameworks.torch.trace.limits import NO_MEMORY, Limits, memory_errors
from graphloupe.frameworks.torch.trace.observer import plainly
from graphloupe.frameworks.torch.trace.recipes import Outside
from graphloupe.frameworks.torch.trace.results import Results, held_by, local
from graphloupe.frameworks.torch.trace.tracer import Tracer
from graphloupe.frameworks.torch.trace.undoing import Bindings, Footprint
from graphloupe.record.trace import MEMORY_BUDGET

_MOST_VALUES = 1_000_000


class TracedRun:
    """The one traced run."""

    results: Results
    footprint: Footprint

    def __init__(
        self,
        reach: Reach,
        arguments: dict[str, Any],
        lent: dict[Any, Any],
        budget: int | None,
        limits: Limits,
    ) -> None:
        self.flow = flow = Dataflow(lent, MEMORY_BUDGET if budget is None else budget)
        self.reach, self.arguments, self.lent = reach, arguments, lent
        self.limits = limits
        self.tracer = Tracer(flow, self._pulse)

    @property
    def cut_short(self) -> str:
        """Where and why the run ended early, if it did."""
        if not self.limits.reason:
            return ""
        if (latest := self.tracer.latest) is None:
            return f"The evidence ends before the call's first op, as {self.limits.reason}."
        module, phase = self.results.paths.get(latest.site.module), latest.site.phase
        where = f"{latest.name} in {module}" if module else latest.name
        when = "the update" if phase == "update" else f"the {phase} pass"
        ending = f"The evidence ends at {where}, in {when}, where {self.limits.reason}."
        unsure = " That this value reached the call's results was not seen."
        return ending + unsure * bool(self.results.outputs)

    def trace(self, function: Callable[[], Any]) -> None:
        compat.load_compiler()
        reach, flow, arguments = self.reach, self.flow, self.arguments
        paths = naming.module_paths(reach.modules)
        places = naming.places(reach, paths, reach.optimizers, arguments)
        tensors = [each for place in places if (each := place.get()) is not None]
        bindings = Bindings(tensors, reach.optimizers)
        try:
            with plainly():
                before, inputs = held_by(places, flow), self._inputs(arguments)
                for place, ref in before:
                    if isinstance(weight := place.get(), torch.nn.Parameter):
                        flow.expect_weight(local(weight), ref)
            result = self.limits.call(self.tracer, function)
            with plainly():
                inputs = self._inputs(arguments) | inputs
                self.tracer.peak_bytes = max(self.tracer.peak_bytes, flow.bytes_in_use())
                self.results = Results(self.tracer, reach, arguments, inputs, before)
                self._note_results(result)
        finally:
            finish(lambda: self._take_back(bindings))

    def _note_results(self, result: Any) -> None:
        if not self.limits.reason:
            try:
                with memory_errors():
                    self.results.note_returned(result)
                    self.results.note_state()
            except MemoryError:
                self.limits.reason = NO_MEMORY
        self.flow.backlog.settle()
        if self.limits.reason:
            self.results.note_loose_ends()

    def _inputs(self, arguments: dict[str, Any]) -> dict[int, str]:
        inputs: dict[int, str] = {}
        for name, value in arguments.items():
            if (tensor := local(value)) is not None:
                id = self.flow.bring_in(tensor, self.flow.ref(tensor), None)
                if id not in inputs and isinstance(leaf := self.flow.values[id].recipe, Outside):
                    inputs[id], leaf.tensor = name, tensor
        return inputs

    def _pulse(self) -> None:
        self.limits.pulse()
        if len(self.flow.values) > _MOST_VALUES:
            self.limits.stop(f"it had made {_MOST_VALUES:,} values")

    def _take_back(self, bindings: Bindings) -> None:
        if not hasattr(self, "footprint"):
            self.footprint = Footprint(self.tracer, bindings)
        self.footprint.take_back()
