"""Repeating a watched call, so that nothing shows in the user's model, optimizer or variables."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from graphloupe.frameworks.common.authorship import Witness
from graphloupe.frameworks.common.code_names import names_in
from graphloupe.frameworks.common.errors import UnsupportedError
from graphloupe.frameworks.common.interrupts import finish
from graphloupe.frameworks.common.muting import muted
from graphloupe.frameworks.common.outcome import Logs
from graphloupe.frameworks.common.parameters import Parameters
from graphloupe.frameworks.torch import compat, nests
from graphloupe.frameworks.torch.arrays import is_plain
from graphloupe.frameworks.torch.monitor.intake import Intake
from graphloupe.frameworks.torch.monitor.outcome import results_of
from graphloupe.frameworks.torch.monitor.peaks import not_finite
from graphloupe.frameworks.torch.monitor.snapshot import Snapshot, training_state
from graphloupe.frameworks.torch.reach import Reach, tensors_in
from graphloupe.frameworks.torch.trace.limits import is_distributed
from graphloupe.frameworks.torch.trace.native import TorchTrace, trace_call
from graphloupe.frameworks.torch.trace.observer import Observer
from graphloupe.frameworks.torch.trace.recorded_call import RealCall
from graphloupe.frameworks.torch.translate.importing import imported
from graphloupe.monitor.adapter import Captured, Traced
from graphloupe.monitor.measurements import Measurements
from graphloupe.record.errors import UnavailableError
from graphloupe.record.notation import counted
from graphloupe.record.recording import Recording
from graphloupe.record.trace import MEMORY_BUDGET

_FAST_PATH = (
    "But untraced, it fails again in PyTorch's fast path for attention, which gives NaN to a "
    "sample whose keys are all masked. It is finite after "
    "torch.backends.mha.set_fastpath_enabled(False), which was tried."
)


class Rehearsal:
    """A `Repeatable` call, from the state in `start` and the data in `intake`.

    `history` has the peaks of earlier calls: a result's by its path, and a tensor's by its id.
    `names` has the user's names for the state, where `start` lacks them.
    """

    def __init__(
        self,
        step: Callable[..., Any],
        args: Sequence[Any],
        named: Mapping[str, Any],
        start: Snapshot,
        intake: Intake | None = None,
        history: Measurements | None = None,
        names: Reach | None = None,
    ) -> None:
        self.saw_all = False
        """Whether the call was traced to its end, so that all of its writes are known."""
        self.unreached = 0
        """How many tensors it changed that the search for state had not found."""
        self._step, self._args, self._named = step, args, named
        self._stage = _Stage(start, intake or Intake(start, thorough=False))
        self._names = names or start.reach
        self._history = history or Measurements()
        self._trace: TorchTrace | None = None
        self._is_compiled = False

    def traced(self, options: Mapping[str, Any]) -> Traced:
        stage, step, args, named = self._stage, self._step, self._args, self._named
        start = stage.require_start()
        bound = nests.leaves(Parameters(nests.signed(step)).bind(args, named))
        stage.arguments |= {k: v for k, v in bound.items() if isinstance(v, torch.Tensor | float)}
        kept = [each for each in start.copies.kept.values() if not each.is_old]
        for each in kept:
            each.is_lent = True
        self._trace = trace = trace_call(
            lambda: stage.run(step, args, named),
            arguments=stage.arguments,
            reach=self._names,
            staged=stage.staged,
            copies=[(each.memory, each.values) for each in kept],
            name=options["name"],
            call=options.get("call"),
            budget=options.get("memory_budget"),
            seconds=options.get("timeout"),
        )
        storages = {compat.storage_id(each.memory) for each in start.copies.kept.values()}
        storages.update(map(compat.storage_id, filter(is_plain, stage.arguments.values())))
        trace.remarks = stage.intake.remarks()
        self.unreached = trace.footprint.changed_outside(storages, set(start.copies.kept))
        self.saw_all = not trace.cut_short
        if options.get("call") is not None and self.saw_all:
            self._require_same_data(trace)
        self._is_compiled = compat.has_compiled() and stage.met_compiled
        earlier = self._history.select(trace.result_keys)
        return Traced(trace, earlier, doubts=self._doubts, recorded=self._recorded)

    def _require_same_data(self, trace: TorchTrace) -> None:
        """A failure on data that was not kept counts only if yet another run has that data too."""
        intake, stats = self._stage.intake, trace.stats()
        if all(stats[id].finite for id in trace.graph.results):
            return
        is_unchecked = intake.was_cut_short or trace.reads_strangers(in_modules=intake.thorough)
        if is_unchecked and not trace.takes_the_same_data():
            raise UnavailableError(
                "each run takes in other data, and the failing call's could not be kept.",
                "Pass the batch as an argument, or fetch it with next().",
            )

    def _doubts(self) -> list[str]:
        """Why a call that had failed may be finite when it is traced."""
        assert self._trace is not None
        return self._trace.doubts() + [_FAST_PATH] * self._fails_only_when_fused(self._trace)

    def _fails_only_when_fused(self, trace: TorchTrace) -> bool:
        """Whether the fault is in attention's fast path, which a trace never takes."""
        layers = (
            each for _, each in trace.modules if isinstance(each, torch.nn.MultiheadAttention)
        )
        switch, failed = torch.backends.mha, []
        if all(each.training for each in layers) or not switch.get_fastpath_enabled():
            return False
        try:
            for enabled in (True, False):
                switch.set_fastpath_enabled(enabled)
                with warnings.catch_warnings(action="ignore"), muted(), trace.staged():
                    failed.append(self._fails())
        finally:
            switch.set_fastpath_enabled(True)
        return failed == [True, False]

    def _recorded(self) -> Recording | None:
        """`torch.compile` at work on the call, if the call fails when it is run as compiled."""
        trace = self._trace
        if trace is None or trace.cut_short or is_distributed() or not self._is_compiled:
            return None
        from graphloupe.frameworks.torch.passes.recorder import record_call

        with warnings.catch_warnings(action="ignore"), muted():
            with trace.staged(compiled=True):
                if not self._fails():
                    return None
            with trace.staged(compiled=True), contextlib.suppress(UnavailableError):
                return record_call(self._fails, trace.recording.name)
        return None

    def _fails(self) -> bool:
        """Make the call untraced, and say whether a result or some changed state is bad."""
        start = self._stage.require_start()
        results = self._stage.run(self._step, self._args, self._named).values()
        state = training_state(start.reach)
        gradients = [each.grad for each, _ in start.gradients if not start.reach.scalers]
        spoilt = filter(start.copies.changed, not_finite([*state, *gradients]))
        return bool(not_finite(list(results)) or list(spoilt))

    def imported(self, options: Mapping[str, Any]) -> Captured:
        assert self._trace is not None
        with self._trace.staged():
            call = RealCall(self._step, self._args, self._named, self._stage.observing)
            torch.cuda.empty_cache()  # The import needs the card's memory that activations had.
            return Captured(imported(call, options), (), call.arguments.again)

    def retire(self) -> None:
        start, trace = self._stage.start, self._trace
        if start is None or trace is None or self._stage.is_small:
            return
        with contextlib.suppress(Exception):  # Asking for it again shows the error.
            trace.diagnosis()
        trace.give_back_copies()
        for each in start.copies.kept.values():
            each.is_lent = False
        self._stage.let_go()


class _Stage:
    """Sets the state as it was before a call, and afterwards puts the present state back."""

    _witness: Witness
    _containers: Sequence[Any]

    def __init__(self, start: Snapshot, intake: Intake) -> None:
        self.start: Snapshot | None = start
        self.intake = intake
        self.arguments: dict[str, Any] = {}
        """The call's inputs by name. A run adds those that the step takes in by itself."""
        sizes = [each.values.nbytes for each in start.copies.kept.values()]
        self.is_small = sum(sizes) <= MEMORY_BUDGET
        self._made: set[int] = set()
        self._has_run = False

    @property
    def met_compiled(self) -> bool:
        """Whether the latest run called a compiled function."""
        return self._witness.may_have_run(compat.enters_compiled)

    def let_go(self) -> None:
        self.start = None
        del self.intake

    def require_start(self) -> Snapshot:
        if self.start is None:
            raise UnavailableError(
                "the state before this call was too large to keep once the next call began.",
                "Look at a failure before you train on.",
            )
        return self.start

    @contextlib.contextmanager
    def staged(self) -> Iterator[None]:
        start = self.require_start()
        present = Snapshot(start.reach, alike=start)
        if count := present.uncopied:
            raise UnsupportedError(
                f"running the step would change {counted(count, 'parameter')} that cannot be put "
                "back, as sharded, quantized, sparse and lazy ones cannot.",
                "Use dense parameters, and call a lazy model once before you look at it.",
            )
        self._witness = witness = Witness(self._holds_new_tensor)
        self._containers = present.variables.containers
        try:
            start.rewind(witness, present)
            yield
        finally:
            finish(lambda: present.restore(witness))

    def run(
        self, step: Callable[..., Any], args: Sequence[Any], named: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Make the call, and give its results by their paths."""
        start = self.require_start()
        logs = Logs(start.reach, start.reach.queues)
        with self.observing():
            result = step(*args, **named)
        return results_of(result, start, lambda: self.intake.data((args, named)), logs)

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        """Surround the step as its call was, and note which changes to variables are its own."""
        observers = [mode for mode in compat.dispatch_modes() if isinstance(mode, Observer)]
        self._made = observers[0].made if observers else set()
        with (
            self.require_start().ambient.entered(),
            self.intake.during(self.arguments),
            self._witnessing(),
        ):
            yield

    def _witnessing(self) -> contextlib.AbstractContextManager[None]:
        """A witness hears of every Python call, ours too, so it is called only if it can help."""
        codes = self.require_start().reach.codes
        may_start_thread = any("start" in names_in(code) for code in codes)
        asks_after_compiler, self._has_run = compat.has_compiled() and not self._has_run, True
        if self._witness.alone and not may_start_thread and not asks_after_compiler:
            return contextlib.nullcontext()
        return self._witness.observing(self._containers)

    def _holds_new_tensor(self, value: Any) -> bool:
        tensors = filter(is_plain, tensors_in(value))
        return any(compat.storage_id(tensor) in self._made for tensor in tensors)
