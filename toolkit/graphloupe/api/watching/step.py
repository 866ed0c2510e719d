"""The watched step. A healthy call costs one check of its results; all else waits for a failure."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import MethodType
from typing import Any

from graphloupe.api.framework_choice import adapter_for
from graphloupe.api.function import Function
from graphloupe.api.watching import pickling
from graphloupe.api.watching.following import StepModel, health_by_layer, subject_of_trace
from graphloupe.api.watching.kept_calls import FailedCall, KeptCall, Look, blank_recording
from graphloupe.api.watching.runs import JournalRun, LiveModel
from graphloupe.diagnose.snapshot import Diagnosable
from graphloupe.frameworks.common import interrupts
from graphloupe.ir import events
from graphloupe.ir.dispatch import boundary
from graphloupe.ir.provenance import global_name, warn
from graphloupe.ir.watch import Alarm, Kind, Watch, objections
from graphloupe.monitor.adapter import Adapter, Distributed, Repeatable, Step, running
from graphloupe.monitor.journal import Failure, Journal
from graphloupe.monitor.supervisor import Supervisor
from graphloupe.record import queries
from graphloupe.record.diagnosis import Diagnosis
from graphloupe.record.errors import (
    MonitorWarning,
    NonFiniteError,
    NonFiniteWarning,
    UnavailableError,
)
from graphloupe.record.model import LayerHistory
from graphloupe.record.notation import Array
from graphloupe.record.queries import Status
from graphloupe.record.recording import Recording
from graphloupe.record.values import HostValue

_LEAST_SECONDS = 120.0
_MOST_CALLS = 30
"""By default, a failure may take the time of so many calls to explain."""


@dataclass
class _Returned:
    """A call's result. A bad one is taken out, or the error's traceback would hold its memory."""

    value: Any


class Watched:
    """A step that runs natively, and is traced when it fails or is looked at."""

    __module__ = "graphloupe"

    def __init__(self, step: Callable[..., Any], watch: Watch, options: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, step, updated=())
        self.calls = 0
        self._step = step
        self._watch = watch
        own_name = getattr(step, "__name__", type(step).__name__).strip("<>")
        self._name: str = options.get("name") or own_name
        self._options: dict[str, Any] = {
            **options,
            "name": self._name,
            "watch": replace(watch, action="raise"),
        }
        self._timeout: float | None = self._options.pop("timeout", None)
        self._every: int | None = self._options.pop("every", None)
        self._journal = Journal(self._every, watched=watch.action != "off")
        self._run: Callable[[], JournalRun | None] = lambda: None
        self._distributed: Distributed | None = None
        self._samples = True
        self._seconds = 0.0
        """How long the latest call took."""
        self._limit = min(watch.big or sys.float_info.max, sys.float_info.max)
        self._quiet = watch.action == "off"
        self._adapter: Step | None = None
        self._failed: FailedCall | None = None
        self._failures = 0
        self._passed = 0
        """The number of the latest call that ran natively, if it was checked and passed."""
        self._holding: dict[bool, KeptCall] = {}
        """The calls that still have their copy of the state, by whether they were only looks."""
        self._healthy: KeptCall | None = None
        self._explained: KeptCall | None = None
        """The call in which `gl.explain` found a fault, if no call has come since."""

    @property
    def function(self) -> Function | None:
        """The latest failing call, imported."""
        return self._failed.function if self._failed else None

    @property
    def history(self) -> LayerHistory:
        """Each layer's statistics at the sampled calls, as a monitor's are.

        >>> pandas.DataFrame(step.history.to_dict())
        """
        return self._journal.layers.history()

    @property
    def __code__(self) -> Any:
        """The step's own. Lightning reads it to find out which methods are overridden."""
        return self._step.__code__

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._step)

    @property
    def recording(self) -> Recording:
        """As `f.recording`, for the latest failing call, or with none, for the latest call.

        After `gl.explain(step, *args)` has found a fault, it shows that until the next call.

        >>> step.recording.to_html("step.html")
        """
        try:
            if self._distributed is not None:
                return self.__graphloupe_run__().subject().recording
            recording = (self._explained or self._kept()).trace.recording
        except UnavailableError as error:
            status = self._failed.status if self._failed else Status(self.calls, watched=False)
            recording = blank_recording(self._name, status, f"{error.fact} {error.remedy}")
        recording.model = self.__graphloupe_run__().model()
        return recording

    @property
    def _variable(self) -> str:
        """What to type for this watch, which `step = gl.watch(train)` does not call `train`."""
        return global_name(self, self._name)

    def __get__(self, owner: object, _kind: type | None = None) -> Any:
        return self if owner is None else _Method(self, owner)

    def __repr__(self) -> str:
        return f"<watched {self._name}, {self.calls} calls>"

    @boundary
    def __call__(self, /, *args: Any, **named: Any) -> Any:
        events.announce(self._name)
        if self._quiet:
            self._journal.calls = self.calls = self.calls + 1
            self._journal.watched = False
            return self._step(*args, **named)
        adapter = self._adapter_for(args, named)
        if adapter.is_traced(args, named):
            return self._step(*args, **named)
        self.calls += 1
        if events.training.listeners:
            events.training.send(self.__graphloupe_run__())
        self._distributed = self._distributed or adapter.together(self._supervisor)
        if self._distributed is not None:
            return self._distributed.call(self.calls, args, named)
        try:
            return self._checked_call(adapter, args, named)
        finally:
            self._journal.speak()

    def _supervisor(self) -> Supervisor:
        supervisor = Supervisor(self._journal, self._watch, self._watch.action, None, self._name)
        supervisor.owner = weakref.ref(self)
        return supervisor

    def _checked_call(self, adapter: Step, args: Sequence[Any], named: Mapping[str, Any]) -> Any:
        if sampled := self._samples and self._journal.wants_sample:
            adapter.want_sample()
        self._journal.calls = self.calls
        self._passed, self._healthy, self._explained = 0, None, None
        while self._holding:
            self._holding.popitem()[1].retire()
        token, start = running.set(True), time.monotonic()
        try:
            returned = _Returned(adapter.call(args, named))
        except Exception as error:
            self._annotate(adapter, error)
            raise
        except KeyboardInterrupt as interrupt:
            interrupts.close_abandoned_blocks(interrupt)
            raise
        finally:
            running.reset(token)
            self._seconds = time.monotonic() - start
        try:
            self._check(adapter, returned, self._name, partial(self._note, adapter, sampled))
        except NonFiniteError:
            adapter.watch_updates(self._check_update)  # Earlier calls' gradients may still be used.
            raise
        adapter.watch_updates(self._check_update)
        self._passed = self.calls
        self._journal.changed.send()
        return returned.value

    def _note(self, adapter: Step, sampled: bool, result: Any) -> None:
        try:
            adapter.note_in(self._journal, result, sampled=sampled)
        except Exception as error:  # The check matters more than the history.
            if self._samples:
                text = f"{self._name}'s layers will not be sampled again, after a fault: {error!r}."
                self._journal.warn_later(MonitorWarning(text))
            self._samples = False

    def _adapter_for(self, args: Sequence[Any], named: Mapping[str, Any]) -> Step:
        self._adapter = self._adapter or adapter_for(self._step, (args, named))
        return self._adapter

    def _annotate(self, adapter: Step, error: Exception) -> None:
        """The step's own error stays what it is, and gains the diagnosis of a NaN beside it."""
        with contextlib.suppress(Exception):  # Nothing may take that error's place.
            if self._watch.nan and adapter.stopped_at_nan(error):
                fact = f"{self._name} raised {type(error).__name__} at a NaN on call {self.calls}."
                if diagnosis := self._repeat(adapter, self._name, fact, "NaN").explain():
                    error.add_note(
                        f"gl.watch traced the cause of this error.\n{diagnosis}\n"
                        f"gl.explore({self._variable}) shows the values of this call."
                    )

    def _check_update(self, adapter: Adapter, name: str) -> None:
        if not self._quiet:
            self._check(adapter, _Returned(None), name)

    def _check(
        self,
        adapter: Adapter,
        returned: _Returned,
        name: str,
        note: Callable[[Any], None] = lambda result: None,
    ) -> None:
        """Pass the call that has just run, or else undo it, trace it and report it."""
        alarm = None
        try:
            alarm = self._alarm(adapter, returned.value)
            note(returned.value)
            if alarm:
                if self._watch.action == "raise":
                    returned.value = None
                with interrupts.kept_out_of_cleanup():
                    self._fail(adapter, alarm, name)
            else:
                adapter.passed(self.calls)
        except KeyboardInterrupt as interrupt:
            interrupts.close_abandoned_blocks(interrupt)
            self._wind_up(adapter, returned.value, name, alarm, interrupt)

    def _alarm(self, adapter: Adapter, result: Any) -> Alarm | None:
        alarm = self._alarm_among(adapter.suspects(result, self._limit))
        return alarm or self._alarm_among(adapter.leftovers())

    def _alarm_among(self, suspects: Iterable[tuple[str, Array]]) -> Alarm | None:
        kinds: set[Kind] = set()
        titles = []
        for title, array in suspects:
            if found := objections(self._watch, HostValue(array).stats()):
                kinds.update(found)
                titles.append(title)
        return Alarm(sorted(kinds), [], titles) if titles else None

    def _fact(self, alarm: Alarm, name: str) -> str:
        when = f"on call {self.calls}"
        if name != self._name:
            when = f"after call {self.calls} of {self._name}"
        return f"{name} gave {alarm.describe(self._watch)} {when}."

    def _undo(self, adapter: Adapter, name: str) -> list[str]:
        """Undo the call, and say how far that went."""
        if name == self._name:
            return adapter.undo().sentences(f"call {self.calls}")
        update = f"This was {name}(), after call {self.calls} of {self._name}."
        sentences = adapter.undo().sentences("that update")
        return [f"{update} Its gradients have been dropped.", *sentences]

    def _fail(self, adapter: Adapter, alarm: Alarm, name: str) -> None:
        fact = self._fact(alarm, name)
        failed = self._repeat(adapter, name, fact, alarm.kinds[0], self._watch.action == "raise")
        if self._watch.action != "raise":
            self._quiet = True
            advice = failed.trouble or f"gl.explain({self._variable}) says why."
            warn(NonFiniteWarning(f"{fact} {advice} It will not warn again."))
            return
        advice = failed.trouble or f"gl.explore({self._variable}) shows the values of this call."
        remedy = "\n".join([*self._undo(adapter, name), advice])
        raise NonFiniteError(fact, remedy, explain=None if failed.trouble else failed.explain)

    def _repeat(
        self, adapter: Adapter, name: str, fact: str, kind: str, undo: bool = False
    ) -> FailedCall:
        """Trace the failing call and keep it. Until that is done, its cause counts as unknown."""
        status = self._count_failure(kind)
        self._keep(FailedCall(fact, status, None, _INTERRUPTED))
        if undo:  # Then there is no present state to set aside while the call runs again.
            interrupts.finish(adapter.undo)
        try:
            kept = self._traced(adapter.capture(), self.calls, name)
            failed = FailedCall.of(kept, self._watch, fact, status)
        except Exception as error:  # The failure itself is the news, and must not be lost.
            trouble = f"That call could not be run again, so its cause is unknown: {error}"
            failed = FailedCall(fact, status, None, trouble)
        self._keep(failed)
        if failed.kept is not None:
            with contextlib.suppress(Exception):
                failed.kept.trace.recording.model = self.__graphloupe_run__().model()
        self._journal.changed.send()
        return failed

    def _traced(self, call: Repeatable, number: int | None, name: str) -> KeptCall:
        timeout = self._timeout or max(_LEAST_SECONDS, _MOST_CALLS * self._seconds)
        if earlier := self._holding.pop(number is None, None):
            earlier.retire()
        kept = KeptCall(call, {**self._options, "name": name}, number, timeout)
        self._holding[number is None] = kept
        return kept

    def _count_failure(self, kind: str) -> Status:
        self._failures = self._journal.count_failure(kind).ordinal
        return Status(self.calls, self.calls, kind, failures=self._failures, latest_failure=kind)

    def _keep(self, failed: FailedCall) -> None:
        self._failed, self._explained = failed, None
        summary = queries.FailedCall(self.calls, failed.status.failure or "NaN", self._failures)
        failure = Failure(
            summary, failed.explain, lambda: subject_of_trace(failed.repeated().trace)
        )
        self._journal.keep(failure, health_by_layer(failed.kept.trace) if failed.kept else {})
        events.failed.send(events.Failed(self, self._name, self.calls, failed.explain))

    def _wind_up(
        self,
        adapter: Adapter,
        result: Any,
        name: str,
        alarm: Alarm | None,
        interrupt: KeyboardInterrupt,
    ) -> None:
        """After a Ctrl-C, finish the check and any rollback, and raise it with a note of both."""

        def work() -> None:
            nonlocal alarm
            if alarm is None and (alarm := self._alarm(adapter, result)):
                status = self._count_failure(alarm.kinds[0])
                self._keep(FailedCall(self._fact(alarm, name), status, None, _INTERRUPTED))
            if alarm is not None:
                sentences = self._undo(adapter, name) if self._watch.action == "raise" else []
                believed = [] if interrupts.gave_up(interrupt) else sentences
                interrupt.add_note(" ".join([self._fact(alarm, name), *believed]))

        interrupts.finish(work, interrupt)

    def __graphloupe_run__(self) -> JournalRun:
        """It is held weakly, since a cycle would keep the step's copies and hooks alive."""
        run = self._run() or JournalRun(self._name, self._journal, self._live_model)
        self._run = weakref.ref(run)
        return run

    def _live_model(self) -> LiveModel:
        if self._distributed is not None:
            loop: LiveModel = self._distributed.loop
            return loop
        return StepModel(
            lambda: self._adapter or adapter_for(self._step, ()), lambda: self._latest().trace
        )

    def __graphloupe_trace__(self, args: Sequence[Any], named: Mapping[str, Any]) -> Diagnosable:
        """The step traced at these arguments; with none, the failing or else the latest call."""
        return (self._look(args, named) if args or named else self._kept()).trace

    def __graphloupe_look__(self, args: Sequence[Any], named: Mapping[str, Any]) -> Look:
        """The same call, imported whole."""
        return (self._look(args, named) if args or named else self._kept()).imported()

    def __graphloupe_explain__(
        self, args: Sequence[Any], named: Mapping[str, Any]
    ) -> Diagnosis | None:
        if args or named:
            kept = self._look(args, named)
            diagnosis = self._explain(kept)
            self._explained = None if diagnosis is None else kept
            return diagnosis
        if (failure := self._journal.failure()) is not None:
            return failure.explain()
        if (
            self._distributed is not None
            and self._journal.watched
            and self._watch.nan
            and self._watch.inf
        ):
            return None
        self._require_a_call()
        return None if self._watch.nan and self._watch.inf else self._explain(self._kept())

    def _explain(self, kept: KeptCall) -> Diagnosis | None:
        diagnosis = kept.trace.diagnosis()
        if diagnosis is None and kept.trace.cut_short:
            fact = f"{self._name} was finite as far as it could be followed."
            raise UnavailableError(fact, kept.trace.cut_short)
        if diagnosis is None and kept.blame_compiler():
            return kept.trace.diagnosis()
        return diagnosis

    def _look(self, args: Sequence[Any], named: Mapping[str, Any]) -> KeptCall:
        call = self._adapter_for(args, named).look(args, named)
        return self._traced(call, None, self._name).show_as(Status(0))

    def _kept(self) -> KeptCall:
        if self._failed is not None:
            return self._failed.repeated()
        return self._latest()

    def _latest(self) -> KeptCall:
        if self._failed is not None and self._failed.status.calls == self.calls:
            return self._failed.repeated()
        self._require_a_call()
        if self._healthy is None:
            assert self._adapter is not None
            kept = self._traced(self._adapter.capture(), self._passed, self._name)
            self._healthy = kept.show_as(Status(self._passed))
        return self._healthy

    def _require_a_call(self) -> None:
        if self._passed:
            return
        fact = f"call {self.calls} of {self._name} did not finish, so it was not checked."
        if not self.calls:
            fact = f"{self._name} has not been called yet, so there is nothing to look at."
        elif self._distributed is not None:
            fact = f"{self._name} runs on several ranks, so one of them cannot repeat it whole."
        elif self._quiet:
            fact = f'{self._name} is watched with "off", so no call was checked or kept.'
        remedy = f"Look again after a call, or give arguments: gl.explain({self._name}, *args)."
        raise UnavailableError(fact, remedy)

    def __getstate__(self) -> tuple[Any, ...]:
        """A copy is a new watch of the step, which has seen no call."""
        options = {key: value for key, value in self._options.items() if key != "watch"}
        own = {"timeout": self._timeout, "every": self._every}
        return self._step, self._watch, options | {k: v for k, v in own.items() if v}

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Watched.__init__(self, *state)

    def __copy__(self) -> Watched:
        return Watched(*self.__getstate__())

    def __deepcopy__(self, memo: dict[int, Any]) -> Watched:
        twin = memo[id(self)] = object.__new__(Watched)  # The step's owner may hold this wrapper.
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def __reduce__(self) -> str | tuple[Any, ...]:
        if not pickling.pickles_code():
            if name := pickling.importable_name(self):
                return name
            pickling.check_picklable(self._step, self._name)
        return _unpickled, (), self.__getstate__()


_INTERRUPTED = "Its second run was interrupted, so its cause is unknown."


def _unpickled() -> Watched:
    return object.__new__(Watched)


class _Method:
    """A watched method of one object. Unlike a bound method's, its type has the hooks to look."""

    def __init__(self, watched: Watched, owner: object) -> None:
        self.__wrapped__ = MethodType(watched, owner)
        self._watched = watched
        self._owner = owner

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        return self.__wrapped__(*args, **named)

    def _bound(self, args: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
        return (self._owner, *args) if args or named else ()

    def __graphloupe_trace__(self, args: Sequence[Any], named: Mapping[str, Any]) -> Diagnosable:
        return self._watched.__graphloupe_trace__(self._bound(args, named), named)

    def __graphloupe_look__(self, args: Sequence[Any], named: Mapping[str, Any]) -> Look:
        return self._watched.__graphloupe_look__(self._bound(args, named), named)

    def __graphloupe_explain__(
        self, args: Sequence[Any], named: Mapping[str, Any]
    ) -> Diagnosis | None:
        return self._watched.__graphloupe_explain__(self._bound(args, named), named)

    def __graphloupe_run__(self) -> JournalRun:
        return self._watched.__graphloupe_run__()

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._owner, self.__name__)

    def __getattr__(self, name: str) -> Any:
        if name in ("__copy__", "__deepcopy__", "__signature__"):  # Those know of no owner.
            raise AttributeError(name)
        return getattr(object.__getattribute__(self, "_watched"), name)
