"""`gl.monitor`: watching a PyTorch training run whose code stays as it is."""

from __future__ import annotations

import atexit
import importlib.util
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from graphloupe.api.watching.kept_calls import blank_recording
from graphloupe.api.watching.runs import JournalRun
from graphloupe.frameworks.common.awaiting import OnImport
from graphloupe.frameworks.common.errors import MissingFrameworkError
from graphloupe.ir import events
from graphloupe.ir.dispatch import boundary
from graphloupe.ir.watch import Watch
from graphloupe.monitor.journal import Journal
from graphloupe.monitor.supervisor import Supervisor
from graphloupe.record.diagnosis import Diagnosis
from graphloupe.record.errors import ArgumentError, OptionError, UnavailableError
from graphloupe.record.model import LayerHistory
from graphloupe.record.notation import counted, suggestion
from graphloupe.record.recording import Recording

if TYPE_CHECKING:
    from graphloupe.frameworks.torch.monitor.loop import Loop

ACTIONS = ("raise", "skip", "warn", "off")
_open: list[Monitor] = []
"""The monitor that is open, if one is."""


@boundary
def monitor(
    model: Any = None,
    *,
    action: str | Watch = "raise",
    every: int | None = None,
    report: str | os.PathLike[str] | None = None,
) -> Monitor:
    """Watch PyTorch training from now on, in any loop or trainer, and explain its first NaN or Inf.

    `model` is a module, or a list or dict of them; with None, whatever trains is watched. A call is
    one `backward()`. It is bad if its loss, its gradients, a buffer or the update after it is not
    finite. Then "raise" takes it back and raises `gl.NonFiniteError`; "skip" warns, drops that
    update and trains on; "warn" changes nothing. `action` may also be a `gl.Watch`.

    Layer statistics are sampled `every` so many calls, by default as often as is cheap. `report` is
    a folder for each failure's HTML report. A new monitor closes the one before it.

    >>> run = gl.monitor(model)
    >>> trainer.train()
    """
    if not isinstance(action, Watch) and action not in ACTIONS:
        raise OptionError(f"action cannot be {action!r}.", suggestion(str(action), ACTIONS))
    watch = action if isinstance(action, Watch) else Watch()
    if watch.inside:
        raise ArgumentError(
            "a run that trains natively cannot be watched inside.",
            "Import one step with gl.from_torch, and pass this Watch there.",
        )
    if sys.modules.get("torch") is None and importlib.util.find_spec("torch") is None:
        raise MissingFrameworkError(
            "gl.monitor watches PyTorch, which is not installed.",
            "Install it with: pip install torch. For a JAX step, write step = gl.watch(step).",
        )
    chosen = action.action if isinstance(action, Watch) else action
    journal = Journal(every, watched=chosen != "off")
    return Monitor(Supervisor(journal, watch, chosen, _folder(report), "the run"), _models(model))


def _folder(report: Any) -> Path | None:
    if report is None:
        return None
    if not isinstance(report, str | os.PathLike):
        raise ArgumentError(f"report cannot be {report!r}.", 'Give a folder, such as "reports".')
    if (folder := Path(report).expanduser().absolute()).exists() and not folder.is_dir():
        raise OptionError(f"{report} is a file.", "Give a folder. Each failure gets a file in it.")
    return folder


def _models(given: Any) -> list[tuple[str, Any]]:
    """The modules to follow, each with its name if it was given one."""
    if given is None:
        return []
    module = getattr(getattr(sys.modules.get("torch"), "nn", None), "Module", ())
    models = [("", given)]
    if isinstance(given, dict):
        models = [(str(name), each) for name, each in given.items()]
    elif isinstance(given, list | tuple):
        models = [("", each) for each in given]
    elif not isinstance(given, module) and isinstance(getattr(given, "model", None), module):
        models = [("", given.model)]  # A trainer.
    if odd := [each for _, each in models if not isinstance(each, module)] or (
        not models and [given]
    ):
        remedy = "Give the model, or nothing. For a step function, write step = gl.watch(step)."
        if isinstance(odd[0], str | Watch):
            remedy = f"Write gl.monitor(action={odd[0]!r})."
        raise ArgumentError(
            f"gl.monitor needs a PyTorch module, not a {type(odd[0]).__name__}.", remedy
        )
    return models


def open_monitor() -> Monitor | None:
    return next((each for each in _open if not each.closed), None)


class Monitor:
    """A training run under watch, from `gl.monitor`. As a context manager, it closes at the end."""

    __module__ = "graphloupe"

    def __init__(self, supervisor: Supervisor, models: Sequence[tuple[str, Any]]) -> None:
        supervisor.owner = lambda: self
        self._supervisor = supervisor
        self._journal = supervisor.journal
        self._loop: Loop | None = None
        self._waiting: OnImport | None = None
        name = type(models[0][1]).__name__ if len(models) == 1 else "training"
        self._run = JournalRun(name, self._journal, lambda: self._loop)
        _close_all()
        _open.append(self)
        self._journal.changed.subscribe(lambda: events.training.send(self._run))
        if sys.modules.get("torch") is None:
            self._waiting = OnImport("torch", lambda: self._start(()))
        else:
            self._start(models)

    def _start(self, models: Sequence[tuple[str, Any]]) -> None:
        from graphloupe.frameworks.torch.monitor.interception import observe
        from graphloupe.frameworks.torch.monitor.loop import Loop

        self._loop, self._waiting = Loop(self._supervisor, models), None
        observe(self._loop)

    @property
    def calls(self) -> int:
        """How many times `backward()` has run."""
        return self._journal.calls

    @property
    def failures(self) -> list[Diagnosis]:
        """The diagnoses of the first failure and of the latest ones, eight at most."""
        return list(self._supervisor.diagnoses)

    @property
    def history(self) -> LayerHistory:
        """Each layer's statistics at the sampled calls.

        >>> pandas.DataFrame(run.history.to_dict())
        """
        return self._journal.layers.history()

    @property
    def recording(self) -> Recording:
        """As `f.recording`, for the latest failure, or else the latest batch run again.

        >>> run.recording.to_html("run.html")
        """
        try:
            return self._run.subject().recording
        except UnavailableError as error:
            why = f"{error.fact} {error.remedy}"
            recording = blank_recording(self._run.name, self._run.status(), why)
            recording.model = self._run.model()
            return recording

    @property
    def closed(self) -> bool:
        return self._waiting is None and (self._loop is None or self._loop.closed)

    def close(self) -> None:
        """Stop monitoring, and remove every hook. What has been seen can still be looked at."""
        if self._waiting is not None:
            self._waiting.cancel()
            self._waiting = None
        if self._loop is not None:
            self._loop.close()
        if self in _open:
            _open.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        counts = f"{counted(self.calls, 'call')}, {counted(self._journal.failures, 'failure')}"
        return f"<{'closed ' if self.closed else ''}monitor of {self._run.name}: {counts}>"

    def __deepcopy__(self, _memo: object) -> Self:
        return self

    def __reduce__(self) -> Any:
        raise ArgumentError(
            "cannot pickle a monitor, which belongs to its process.",
            "To keep what it has seen, write run.recording.save(path).",
        )

    def __graphloupe_run__(self) -> JournalRun:
        return self._run

    def __graphloupe_explain__(
        self, args: Sequence[Any], named: Mapping[str, Any]
    ) -> Diagnosis | None:
        if args or named:
            raise ArgumentError(
                "a monitor cannot be run on arguments.",
                "To look at one call, write gl.explain(gl.watch(step), *args).",
            )
        if (failure := self._journal.failure()) is not None:
            return failure.explain()
        if not self.calls:
            raise UnavailableError(
                "the monitor has seen no backward() yet, so there is nothing to explain.",
                "Start it before training.",
            )
        if not self._journal.watched:
            raise UnavailableError(
                "the monitor did not check every call, so it cannot vouch for them."
            )
        watch = self._supervisor.watch
        if not (watch.nan and watch.inf):
            raise UnavailableError("no call has failed, but its Watch lets NaN or Inf pass.")
        if self._loop is not None and (spoilt := self._loop.spoilt_weights()):
            raise UnavailableError("no call has failed, but the model is not finite.", spoilt)
        return None


@atexit.register
def _close_all() -> None:
    """At exit, this tells the other ranks not to wait."""
    for each in list(_open):
        each.close()
