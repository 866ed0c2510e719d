"""Monitoring a PyTorch training loop. A call is one `backward()`, and is checked as it ends."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
from collections.abc import Collection, Mapping, Sequence
from types import FrameType
from typing import Any

import torch

from graphloupe.frameworks.common import interrupts
from graphloupe.frameworks.torch import compat
from graphloupe.frameworks.torch.monitor import examination, interception, statistics
from graphloupe.frameworks.torch.monitor.actions import Action, ancestry
from graphloupe.frameworks.torch.monitor.backup import Backup
from graphloupe.frameworks.torch.monitor.calls import Call, Notes, as_list, call_of
from graphloupe.frameworks.torch.monitor.census import Census, compiled_form, unwrapped
from graphloupe.frameworks.torch.monitor.checks import check_call, check_results, symptom_of
from graphloupe.frameworks.torch.monitor.incidents import (
    CallIncident,
    LateIncident,
    Scene,
    UpdateIncident,
    diagnosis_of_error,
)
from graphloupe.frameworks.torch.monitor.interception import Backward, now
from graphloupe.frameworks.torch.monitor.lineage import Lineage
from graphloupe.frameworks.torch.monitor.optimizers import Updates
from graphloupe.frameworks.torch.monitor.reenactment import Reenactment
from graphloupe.frameworks.torch.monitor.settings import SettingsReader
from graphloupe.frameworks.torch.trace.observer import is_recording
from graphloupe.frameworks.torch.trace.validation_errors import nans_at, refused_nans
from graphloupe.ir.user_code import OURS
from graphloupe.monitor.adapter import running
from graphloupe.monitor.ranks import Team
from graphloupe.monitor.supervisor import Incident, Supervisor
from graphloupe.record.errors import MonitorWarning, UnavailableError
from graphloupe.record.model import Layer, TrackKind
from graphloupe.record.queries import Subject
from graphloupe.record.values import Value

_EXAMINERS = tuple(os.path.join(OURS, package, "") for package in ("diagnose", "frameworks"))
_MONITOR = os.path.dirname(__file__)
_BATCH_WORTH_KEEPING = 4 << 20
_MOST_SAMPLED_UNITS = 1024
_MOST_ERRORS = 3


class Loop:
    """Follows the thread that trains. `models` are the named ones to follow; with none, all are."""

    def __init__(self, supervisor: Supervisor, models: Sequence[tuple[str, Any]]) -> None:
        self.thread = threading.get_ident()
        self.closed = False
        self._supervisor = supervisor
        self._journal = supervisor.journal
        self._scene = Scene(self._journal, supervisor.watch, Census(models))
        self._lineage = Lineage(self._scene.hand_writes)
        self._settings = SettingsReader()
        self._unit: Action | None = None
        self._compiled: tuple[Any, Action] | None = None
        """The keyword arguments, which tell one call from another, of a compiled function."""
        self._makers: dict[Any, Any] = {}
        self._sampled_units = 0
        self._meets_ranks = True
        self._layers: tuple[Any, list[Layer]] = None, []
        self._weighed = 0
        self._step_number = 0
        self._latest: Call | None = None
        self._subject: Subject | None = None
        self._checked: Mapping[int, tuple[int, float]] = {}
        """The version and norm of each gradient as the latest call left it, by its id."""
        self._error: Exception | None = None
        self._trouble: Exception | None = None
        self._errors_left = _MOST_ERRORS
        supervisor.layers = self.layers
        self._updates = Updates(self, self._scene, supervisor)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            if now.observer is self:
                interception.observe(None)
            self._updates.close()
            self._supervisor.team.leave()
            self._lineage, self._compiled, self._makers = Lineage(), None, {}

    def fault(self, error: Exception) -> None:
        if not self.closed:
            self.close()
            self._journal.watched = False
            text = (
                f"The monitor has stepped aside after call {self._journal.calls:,}, for a fault of "
                f"its own: {error!r}. Training goes on, unmonitored."
            )
            self._journal.warn_later(MonitorWarning(text))
            self._journal.speak()

    def speak(self) -> None:
        error, self._error = self._error, None
        self._journal.speak()
        if error is not None:
            raise error

    def _stands_aside(self) -> bool:
        return running.get() or compat.is_transforming() or is_recording()

    def entering(self, target: Any, args: Sequence[Any], named: Mapping[str, Any]) -> Any:
        if self._stands_aside():
            return None
        if isinstance(target, torch.nn.Module):
            if compat.has_uneven_inputs(target):
                self._meets_ranks = False
                self._supervisor.team.leave()
            module = unwrapped(target)
            if "forward" in vars(module) and hasattr(module, "training_step"):
                return None  # Lightning goes through a wrapper's `forward` to reach that method.
            root = self._scene.census.root_of(module)
            if compat.in_functional_call():
                return None  # Called again, it would use its own weights. So its ops are noted.
            action = self._lineage.begin_unit(module, args, named)
            action.notes = Notes([root] if root else [], compiled_form(target))
            action.notes.settings = self._settings.read(module)
            may_change = module.training or torch.is_grad_enabled()
        elif compat.is_compiled(target) and (compiled := self._compiled_function()):
            action, may_change = compiled, True
        else:
            action, may_change = self._lineage.begin_unit(target.apply, args, named), True
            inner = [each for each in args if callable(each)][:1]  # As a checkpoint has.
            roots = self._scene.census.reached_by(*inner).roots if inner else []
            action.notes = Notes(roots)
        for root in action.notes.roots if may_change else ():
            root.save_buffers(self._lineage.calls)
        sampling = self._journal.wants_sample and self._sampled_units < _MOST_SAMPLED_UNITS
        if sampling and torch.is_grad_enabled():
            self._sampled_units += 1
            now.probe = statistics.Activations(self._scene.structure, self._makers)
            action.notes.outputs = now.probe
        self._unit = action
        self._let_batch_go()
        return action, args, named

    def _let_batch_go(self) -> None:
        """Forget the latest call if its batch is large, before the next call needs the memory."""
        call = self._latest
        if call is not None and self._weighed != call.number and torch.is_grad_enabled():
            self._weighed = call.number
            self._latest = None if call.held_bytes() > _BATCH_WORTH_KEEPING else call

    def _compiled_function(self) -> Action | None:
        """The action for the running call of a compiled function, whose modules cannot be seen."""
        if (found := compat.compiled_call()) is None:
            return None
        function, args, named, _ = found
        if self._compiled is None or self._compiled[0] is not named:
            action = self._lineage.begin_unit(function, args, named)
            reached = self._scene.census.reached_by(function, args)
            action.notes = Notes(reached.roots, found.compiled, reached.scalers)
            self._compiled = named, action
        return self._compiled[1]

    def left(self, token: Any, result: Any) -> None:
        action, args, named = token
        probe, now.probe, self._unit = action.notes.outputs, None, None
        action.notes.settings = action.notes.settings.left_by_the_call()
        is_graph = self._compiled is not None and action is self._compiled[1]
        if probe is not None and isinstance(action.function, torch.nn.Module):
            probe(action.function, (args, named), result)
        self._lineage.end_unit(action, result, compiled=is_graph)

    def before_op(self, function: Any, args: Sequence[Any], named: Mapping[str, Any]) -> Any:
        try:
            now.touched_gradients |= getattr(function, "__name__", "") == "__set__"
            return None if running.get() else self._lineage.begin_op(function, args, named)
        except Exception as error:  # The mode cannot be removed while it runs.
            self._trouble = error
            return None

    def after_op(self, token: Any, result: Any) -> None:
        try:
            self._lineage.end_op(token, result)
        except Exception as error:
            self._trouble = error

    def raised(self, error: Exception, token: Any, operands: Sequence[Any] = ()) -> None:
        """Add a diagnosis to an error that a NaN caused. The loop may well catch it and go on."""
        wanted = self._supervisor.action != "off" and self._scene.watch.nan
        if not wanted or self._errors_left == 0 or self._stands_aside() or _is_a_trial():
            return
        with contextlib.suppress(Exception):  # Nothing may take that error's place.
            by_a_matrix = isinstance(error, torch.linalg.LinAlgError)
            nans = refused_nans(error, operands) if operands else nans_at(error)
            if nans or (by_a_matrix and token):
                self._errors_left -= 1
                repeats = token and (by_a_matrix or not operands)
                last = token[0] if repeats else self._lineage.begin_unit(dict, (), nans)
                last.notes = last.notes or Notes([])
                if diagnosis := diagnosis_of_error(self._scene, last, type(error)):
                    error.add_note(f"gl.monitor traced the cause of this error.\n{diagnosis}")

    def before_backward(self, backward: Backward) -> Any:
        if self._trouble is not None:
            raise self._trouble
        tensors = as_list(backward.roots)
        if self._stands_aside() or compat.running_autograd_node() is not None or _is_a_trial():
            return None
        if not all(isinstance(each, torch.Tensor) and each.requires_grad for each in tensors):
            return None  # PyTorch will say what is wrong.
        self.thread = threading.get_ident()
        self._scene.dropping.before_backward()
        call = call_of(backward, self._running_unit(), self._lineage, self._scene.census)
        if self._scene.census.is_selective and not any(root.chosen for root in call.roots):
            return None
        return call

    def _running_unit(self) -> Action | None:
        if now.in_unit:
            return self._unit
        if now.in_compiled_function and self._compiled is not None:
            found = compat.compiled_call()
            return self._compiled[1] if found and found.named is self._compiled[0] else None
        return None

    def after_backward(self, token: Any) -> None:
        call: Call = token
        supervisor, backward = self._supervisor, call.backward
        call.gather_parameters()
        sampled = self._count(call)
        self._latest, self._subject = call, None
        self._scene.dropping.after_backward()
        symptom, scale, self._checked = check_call(self._scene, call)
        if supervisor.action != "off" and (symptoms := supervisor.agree(symptom)):
            incident = CallIncident(self._scene, call, self._updates.under_way())
            self._checked = {}
            self._handle(symptoms, incident)
        elif sampled:
            self._sample(call, scale)
        retained = backward.create_graph if backward.retain_graph is None else backward.retain_graph
        self._end(call, () if retained else set(ancestry(backward.roots, attached=True)))

    def _end(self, call: Call, spent: Collection[Action]) -> None:
        owners = {id(each.grad): each for each in call.parameters if each.grad is not None}
        self._lineage.end_call(spent, owners)
        self._makers, self._sampled_units, now.touched_gradients = {}, 0, False
        if call.within is None:
            self._compiled = None
        self._journal.changed.send()

    def _count(self, call: Call) -> bool:
        """Number a call, and say whether it is to be sampled. The first call finds the ranks."""
        journal, supervisor = self._journal, self._supervisor
        sampled = journal.wants_sample
        self._scene.census.name(call.roots)
        journal.calls = call.number = self._step_number or journal.calls + 1
        if supervisor.team.size == 1 and self._meets_ranks and world_size() > 1:
            rank = torch.distributed.get_rank()
            supervisor.team = Team(compat.default_store(), rank, world_size())
        return sampled

    def begin_step(self, number: int) -> None:
        """Give this number to all that follows, as one call of a watched step."""
        self._step_number, self._journal.calls = number, number - 1

    def end_step(self, results: Mapping[str, Any]) -> None:
        """Check what a watched step returns. With no `backward()` in it, that is the call."""
        tensors = {key: each for key, each in results.items() if isinstance(each, torch.Tensor)}
        stepped = self._journal.calls == self._step_number
        # A GradScaler's own overflow may show in a result, such as the gradients' norm.
        scaled = stepped and self._latest is not None and self._latest.scale is not None
        bad = {} if scaled else check_results(tensors, self._scene.watch)
        titles = [f"output {key.strip('[]')}" if key else "the output" for key in bad]
        symptom = symptom_of(list(zip(titles, bad.values(), strict=True)), own=True)
        if stepped:
            if symptoms := self._supervisor.agree(symptom):
                self._handle(symptoms, LateIncident(self._step_number))
            return
        outputs = Backward([tensors[key] for key in bad or tensors], None, None, False, None)
        call = self._latest = call_of(outputs, None, self._lineage, self._scene.census)
        call.differentiated, call.parameters, self._subject = False, [], None
        sampled = self._count(call)
        if symptoms := self._supervisor.agree(symptom):
            self._handle(symptoms, CallIncident(self._scene, call, None))
        elif sampled:
            self._sample(call, None)
        self._end(call, ())

    def _sample(self, call: Call, scale: float | None) -> None:
        self._settings.forget()
        for root in call.roots:
            root.refresh()
        known = self._scene.census.tensor_names()
        loose = [each for each in call.parameters if id(each) not in known]
        probes = [unit.notes.outputs for unit in call.units]
        sample = statistics.sample(
            self._scene.census.paths(),
            list(filter(None, probes)),
            {id(each): each.grad for each in call.parameters},
            scale,
            {} if call.roots else dict(zip(self._scene.names(loose), loose, strict=True)),
        )
        self._journal.note_sample(sample)
        self._updates.sampled_call = call.number

    def takes_update(self, weights: Sequence[Any]) -> bool:
        census = self._scene.census
        if now.suspended or now.in_backward or threading.get_ident() != self.thread:
            return False
        if self._stands_aside() or _is_a_trial():
            return False
        if now.observer is not self:  # It follows a watched step, whose loop makes this update.
            return bool(census.owners_of(weights))
        return not census.is_selective or any(root.chosen for root in census.owners_of(weights))

    def known_norm(self, gradients: Sequence[Any]) -> float | None:
        if now.touched_gradients or now.in_unit or now.observer is not self:
            return None
        largest = 0.0
        for gradient in gradients:
            version, norm = self._checked.get(id(gradient), (None, math.nan))
            if version != compat.version(gradient) or math.isnan(norm):
                return None
            largest = max(largest, norm)
        return largest

    def _handle(self, symptoms: Any, incident: Incident) -> None:
        with interrupts.kept_out_of_cleanup():
            self._error = self._supervisor.handle(symptoms, incident)

    def update_failed(self, symptoms: Any, optimizer: Any, before: Backup | None) -> None:
        writes = self._lineage.gradient_writes
        incident = UpdateIncident(self._scene, optimizer, before, self._latest, writes)
        self._handle(symptoms, incident)
        self._journal.changed.send()

    def layers(self) -> list[Layer]:
        census, (known, layers) = self._scene.census, self._layers
        if known != (moment := (self._journal.layers.history(), len(census.roots))):
            layers = self._scene.structure.layers(census.paths())
            self._layers = moment, layers
        return layers

    def spoilt_weights(self) -> str:
        """What to say of the weights that hold a NaN now; empty if none does."""
        weights = [each for root in self._scene.census.roots for each in root.parameters()]
        weights += self._latest.parameters if self._latest else []
        trained = list({id(each): each for each in weights if each.requires_grad}.values())
        with compat.without_function_modes():
            return " ".join(self._scene.spoilt(trained, "after the latest call"))

    def subject(self) -> Subject:
        """The latest call, run again with the present weights."""
        if self._subject is None:
            with interception.suspended():
                trace = examination.traced_call(self._again())
            status, timeline = self._journal.status(), self._journal.timeline()
            self._subject = trace.show(status, timeline)
        return self._subject

    def value(self, layer: str, kind: TrackKind) -> Value:
        modules = {path: module for module, path in self._scene.census.paths().items()}
        if layer not in modules:
            raise UnavailableError(f"the model has no layer {layer!r}.")
        with interception.suspended():
            return examination.layer_value(modules[layer], kind, self._again)

    def _again(self) -> Reenactment:
        if not self.closed and (threading.get_ident() != self.thread or now.in_unit):
            raise UnavailableError("the model is in use, so its call cannot be run again now.")
        if self._latest is None:
            raise UnavailableError("no call has been kept to look at.", "Look again after a call.")
        return Reenactment(self._latest)


def _is_a_trial() -> bool:
    """Whether graphloupe itself is running the user's code, as when it tries a fix or compares."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if file.startswith(_EXAMINERS) and not file.startswith(_MONITOR):
            return True
        frame = frame.f_back
    return False


def world_size() -> int:
    distributed = torch.distributed
    return (
        distributed.get_world_size()
        if distributed.is_available() and distributed.is_initialized()
        else 1
    )
