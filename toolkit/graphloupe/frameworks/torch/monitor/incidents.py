"""A monitored PyTorch call or update that has gone wrong: examining it, and taking it back."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from graphloupe.frameworks.common.interrupts import finish
from graphloupe.frameworks.torch import compat
from graphloupe.frameworks.torch.monitor import examination, interception, statistics
from graphloupe.frameworks.torch.monitor.actions import Action, Made, ancestry
from graphloupe.frameworks.torch.monitor.backup import Backup
from graphloupe.frameworks.torch.monitor.calls import Call
from graphloupe.frameworks.torch.monitor.census import Census, variables_nearby
from graphloupe.frameworks.torch.monitor.hand_writes import HandWrites
from graphloupe.frameworks.torch.monitor.interception import Backward
from graphloupe.frameworks.torch.monitor.norms import norms
from graphloupe.frameworks.torch.monitor.reenactment import Reenactment
from graphloupe.frameworks.torch.monitor.unsharding import unsharded
from graphloupe.frameworks.torch.trace.naming import parameters_of
from graphloupe.frameworks.torch.trace.native import TorchTrace
from graphloupe.frameworks.torch.trace.validation_errors import until_it_raises
from graphloupe.ir.watch import Alarm, Watch
from graphloupe.monitor.journal import Journal
from graphloupe.monitor.ranks import Team
from graphloupe.monitor.supervisor import Incident
from graphloupe.record.diagnosis import Diagnosis
from graphloupe.record.errors import UnavailableError
from graphloupe.record.notation import listed
from graphloupe.record.queries import Status
from graphloupe.record.values import Health


class Dropping:
    """The gradients that belong to an update which is to be dropped, until they are thrown away."""

    def __init__(self) -> None:
        self._marked: dict[int, tuple[Any, int, int]] = {}

    def mark(self, parameters: Sequence[Any]) -> None:
        for each in parameters:
            if each.grad is not None:
                self._marked[id(each)] = each, id(each.grad), compat.version(each.grad)

    def before_backward(self) -> None:
        """A `zero_grad()` with no update before it has already dropped that update."""
        for key, (parameter, *then) in list(self._marked.items()):
            if (
                parameter.grad is None
                or [id(parameter.grad), compat.version(parameter.grad)] != then
            ):
                del self._marked[key]

    def after_backward(self) -> None:
        self.mark([parameter for parameter, _, _ in self._marked.values()])

    def takes(self, weights: Sequence[Any]) -> bool:
        """Whether the update of these weights is to be dropped. They are then marked no longer."""
        marked = [id(each) for each in weights if id(each) in self._marked] if self._marked else []
        for key in marked:
            self._marked.pop(key, None)
        return bool(marked)


@dataclass(slots=True)
class Scene:
    """What a monitor knows, and an incident needs."""

    journal: Journal
    watch: Watch
    census: Census
    structure: statistics.Structure = field(default_factory=statistics.Structure)
    dropping: Dropping = field(default_factory=Dropping)
    hand_writes: HandWrites = field(default_factory=HandWrites)

    def names(self, tensors: Sequence[Any]) -> list[str]:
        """What the user calls each of these parameters or buffers."""
        names = self.census.tensor_names()
        if any(id(each) not in names for each in tensors):
            nearby = list(variables_nearby(4))
            models = [(k, v) for k, v in nearby if issubclass(type(v), torch.nn.Module)]
            nearby += [each for name, model in models for each in model.named_parameters(name)]
            names = {id(each): name for name, each in reversed(nearby)} | names
        return [names.get(id(each), "an unnamed tensor") for each in tensors]

    def spoilt(self, weights: Sequence[Any], when: str = "before that") -> Iterator[str]:
        """Sentences on the weights that hold a NaN, although every bad update has been undone."""
        doubtful = [w for w, norm in zip(weights, norms(weights), strict=True) if math.isnan(norm)]
        if doubtful:
            yield (
                f"{listed(self.names(doubtful), 3)} held NaN {when}, so every call may fail "
                "until you restore a checkpoint."
            )
        if source := self.hand_writes.line_of(doubtful):
            yield (
                f"The latest write was made by hand, at {source.place}: {source.text}. A monitor "
                "cannot check that. gl.watch, on a function that holds the whole step, can."
            )

    def diagnosed(self, trace: TorchTrace, status: Status, alarm: Alarm) -> Diagnosis | None:
        timeline = self.journal.timeline()
        trace.show(status, timeline)
        return examination.diagnosed(trace, self.watch, alarm.describe(self.watch), timeline)


class CallIncident(Incident):
    """A `backward()` that left a bad loss, gradient or buffer.

    `update` has the state from before an update that is under way, and that made this call.
    """

    def __init__(self, scene: Scene, call: Call, update: Backup | None) -> None:
        call.keep_buffers()
        self.moment = f"on call {call.number:,}"
        self._scene = scene
        self._call = call
        self._update = update

    def gather(self, team: Team, wanted: bool) -> None:
        models = [model for root in self._call.roots if (model := root.module()) is not None]
        self._call.twins = unsharded(models, team, wanted=wanted)

    def examine(self, status: Status, alarm: Alarm) -> Diagnosis:
        with interception.suspended():
            again = Reenactment(self._call)
            trace = examination.traced_call(again)
            diagnosis = self._scene.diagnosed(trace, status, alarm)
            if diagnosis is None and self._call.is_compiled and not trace.cut_short:
                return examination.why_only_when_compiled(again)
        if diagnosis is None:
            raise _not_repeated(trace, "the gradients that earlier calls left")
        return examination.with_caveats(diagnosis, again, trace)

    def survey(self, diagnosis: Diagnosis | None) -> Mapping[str, Health]:
        scene, call = self._scene, self._call
        paths, outputs = scene.census.paths(), statistics.Activations(scene.structure)
        if diagnosis is not None and call.within is None:
            with contextlib.suppress(Exception):  # The diagnosis is enough.
                again = Reenactment(call)
                with again.staged(), interception.probing(outputs):
                    again.forward()
                originals = {again.twin(module): module for module in paths}
                outputs.found = [(originals.get(module), each) for module, each in outputs.found]
        gradients = {id(each): each.grad for each in call.parameters}
        scale = None if call.scale is None else float(call.scale)
        readings = statistics.sample(paths, [outputs], gradients, scale).readings
        scene.journal.layers.add(call.number, readings)
        bad = [track for track, reading in readings.items() if reading.nonfinite]
        # A NaN in the forward pass reaches every gradient, which says nothing of its way.
        bad = [track for track in bad if track.kind == "activation"] or bad
        return _health([t.name for t in readings], [t.name for t in bad], diagnosis, paths)

    def undo(self, *, skipping: bool) -> Sequence[str]:
        call, owners = self._call, [each for each in self._call.parameters if each.grad is not None]

        def work() -> None:
            for backup in (*call.buffers.values(), *filter(None, [self._update])):
                backup.restore()
            for each in owners:
                # The loop will go on to use them, and a GradScaler refuses to find none.
                each.grad = each.grad.detach().zero_() if skipping else None

        finish(work)
        self._scene.dropping.mark(owners)
        sentence = f"Its gradients are gone, and the buffers are as before call {call.number:,}."
        ending = "The update that it belongs to is dropped." if skipping else "No weight changed."
        spoilt = list(self._scene.spoilt(call.parameters))
        return [sentence, *(spoilt or [ending])]


class UpdateIncident(Incident):
    """An update that was given bad gradients, or that made bad weights or state from good ones.

    `before` is None if it has not begun. `writes` changed the gradients after the latest `call`.
    """

    def __init__(
        self,
        scene: Scene,
        optimizer: Any,
        before: Backup | None,
        call: Call | None,
        writes: Sequence[Action],
    ) -> None:
        name = type(optimizer).__name__
        self.moment = f"at {name}.step(), after call {scene.journal.calls:,}"
        self._scene = scene
        self._optimizer = optimizer
        self._weights = parameters_of(optimizer)
        self._before = before
        self._call = call
        self._writes = writes

    def examine(self, status: Status, alarm: Alarm) -> Diagnosis:
        scene, before = self._scene, self._before
        gradients = [each.grad for each in self._weights if each.grad is not None]
        with interception.suspended():
            if before is not None and not alarm.titles[0].endswith(".grad"):
                modules = [
                    (root.name or root.variable, root.module()) for root in scene.census.roots
                ]
                trace = examination.traced_update(self._optimizer, before, modules, status.calls)
            elif self._call is not None and self._writes and gradients:
                with before.rewound() if before else contextlib.nullcontext():
                    trace = examination.traced_call(Reenactment(self._call, self._writes))
            else:
                raise UnavailableError(
                    "the gradients were not made by a backward(), or were changed after it by "
                    "code that could not be followed."
                )
            diagnosis = scene.diagnosed(trace, status, alarm)
        if diagnosis is None:
            raise _not_repeated(trace, "the sum of several calls' gradients")
        return diagnosis

    def survey(self, diagnosis: Diagnosis | None) -> Mapping[str, Health]:
        paths = self._scene.census.paths()
        gradients = {id(each): each.grad for each in self._weights}
        readings = statistics.sample(paths, [], gradients).readings
        self._scene.journal.layers.add(self._scene.journal.calls, readings)
        bad = [track.name for track, reading in readings.items() if reading.nonfinite]
        return _health([track.name for track in readings], bad, diagnosis, paths)

    def undo(self, *, skipping: bool) -> Sequence[str]:
        def work() -> None:
            if self._before is not None:
                self._before.restore()
            for each in self._weights:
                each.grad = (
                    None if each.grad is None or not skipping else torch.zeros_like(each.grad)
                )

        finish(work)
        if self._before is None:
            self._scene.dropping.mark(self._weights)
        sentence = "That update is dropped: the weights and optimizer state are as before it."
        return [sentence, *self._scene.spoilt(self._weights)]


class LateIncident(Incident):
    """A bad result of a distributed step whose loss and gradients passed, and that has run on."""

    def __init__(self, call: int) -> None:
        self.moment = f"on call {call:,}"

    def examine(self, status: Status, alarm: Alarm) -> Diagnosis:
        raise UnavailableError(
            "the loss and gradients were finite, and one rank cannot repeat the rest."
        )

    def survey(self, diagnosis: Diagnosis | None) -> Mapping[str, Health]:
        return {}

    def undo(self, *, skipping: bool) -> Sequence[str]:
        return ["Any update that the call made was finite, and stands."]


def diagnosis_of_error(scene: Scene, last: Action, error: type) -> Diagnosis | None:
    """Why a forward pass met the NaN, or the bad matrix, at which its `last` action raised."""
    actions = ancestry([Made(last, "", False)])
    call = Call(Backward([], None, None, False, None), actions, None, [], differentiated=False)
    call.roots = list(dict.fromkeys(root for unit in call.units for root in unit.notes.roots))
    call.number = scene.journal.calls + 1
    scene.census.name(call.roots)
    with interception.suspended():
        again = Reenactment(call)
        trace = examination.traced_call(again, until_it_raises(again.last_result, error))
        diagnosis = scene.diagnosed(trace, scene.journal.status(), Alarm(["NaN"], [], ["a value"]))
    return diagnosis and examination.with_caveats(diagnosis, again, trace)


def _not_repeated(trace: TorchTrace, suspect: str) -> UnavailableError:
    if trace.cut_short:
        return UnavailableError("run again, it was finite as far as it got.", trace.cut_short)
    return UnavailableError(
        "run again from the same state, it was finite.",
        f"It may come from {suspect}, or from state that had changed by then. "
        "gl.watch, on a function that holds the whole step, keeps all of it.",
    )


def _health(
    layers: Sequence[str], bad: Sequence[str], diagnosis: Diagnosis | None, paths: Mapping[Any, str]
) -> dict[str, Health]:
    health: dict[str, Health] = dict.fromkeys(layers, "finite")
    health |= dict.fromkeys(bad, "inherited")
    if diagnosis is not None and (origin := examination.origin_layer(diagnosis, paths)):
        health[origin] = "born"
    return health
