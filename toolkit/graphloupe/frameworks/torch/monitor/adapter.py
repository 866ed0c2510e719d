"""`gl.watch` for PyTorch. No mode is active in a healthy call, so its bits are its own."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from graphloupe.frameworks.common.parameters import Parameters
from graphloupe.frameworks.torch import nests
from graphloupe.frameworks.torch.arrays import is_plain
from graphloupe.frameworks.torch.monitor import gradients
from graphloupe.frameworks.torch.monitor.following import Sampling, paths_in, traced_layer_value
from graphloupe.frameworks.torch.monitor.intake import Intake, Intakes
from graphloupe.frameworks.torch.monitor.loop import world_size
from graphloupe.frameworks.torch.monitor.outcome import results_of
from graphloupe.frameworks.torch.monitor.peaks import Gauge, not_finite, reals
from graphloupe.frameworks.torch.monitor.snapshot import Snapshot, training_state
from graphloupe.frameworks.torch.monitor.statistics import Structure
from graphloupe.frameworks.torch.monitor.together import Together
from graphloupe.frameworks.torch.monitor.updates import NextUpdates
from graphloupe.frameworks.torch.reach import Reach, tensors_in
from graphloupe.frameworks.torch.trace import naming
from graphloupe.frameworks.torch.trace.observer import is_recording
from graphloupe.frameworks.torch.trace.rehearsal import Rehearsal
from graphloupe.frameworks.torch.trace.validation_errors import nans_at, until_it_raises
from graphloupe.frameworks.torch.trace.values import measure
from graphloupe.monitor.adapter import Adapter, Distributed, Repeatable, Step, Undone, running
from graphloupe.monitor.journal import Journal
from graphloupe.monitor.measurements import Measurements
from graphloupe.monitor.supervisor import Supervisor
from graphloupe.record.model import Layer, TrackKind
from graphloupe.record.notation import Array, counted, listed
from graphloupe.record.values import Value


def open_adapter(step: Callable[..., Any]) -> Step:
    return _StepAdapter(step)


class _TorchAdapter(Adapter):
    """What a step and an optimizer's update have in common."""

    _before: Snapshot
    _step: Callable[..., Any]

    def __init__(self) -> None:
        self._arguments: tuple[Sequence[Any], Mapping[str, Any]] = ((), {})
        self._previous: Snapshot | None = None
        self._history = Measurements()
        self._gauge = Gauge()
        self._forget_call()

    def _forget_call(self) -> None:
        self._scaling = gradients.Scaling([])
        self._rehearsal: Rehearsal | None = None
        self._intake: Intake | None = None
        self._seen: dict[str | int, float] = {}
        self._raised: type | None = None
        self._dropped = False

    def _keep_state(self, reach: Reach) -> None:
        self._forget_call()
        self._scaling = gradients.Scaling(reach.scalers)
        self._before = self._previous = Snapshot(reach, self._previous)

    def _named_state(self) -> Reach:
        return self._before.reach

    def _names(self, tensors: Sequence[Any]) -> list[str]:
        names = {id(place.get()): place.name for place in reversed(_places(self._named_state()))}
        for slot, tensor in self._before.rebound():
            olds = [names[id(each)] for each in tensors_in(slot.value) if id(each) in names]
            names.setdefault(id(tensor), olds[0] if len(olds) == 1 else slot.name)
        names = {id(tensor): path for path, tensor in self._before.carried()} | names
        return [names.get(id(tensor), "a tensor") for tensor in tensors]

    def _spoilt(self, tensors: Sequence[Any]) -> Iterator[tuple[str, Array]]:
        """The name and value of each that this call has changed."""
        changed = list(filter(self._before.copies.changed, tensors))
        if changed:
            yield from zip(self._names(changed), map(_host, changed), strict=True)

    def passed(self, number: int) -> None:
        self._history.note(number, self._seen)

    def capture(self) -> Repeatable:
        step = until_it_raises(self._step, self._raised) if self._raised else self._step
        self._rehearsal = Rehearsal(
            step, *self._arguments, self._before, self._intake, self._history, self._named_state()
        )
        return self._rehearsal

    def undo(self) -> Undone:
        before = self._before
        before.undo()
        parameters = [tensor for tensor, _ in before.gradients]
        if not self._scaling.in_use:
            self._dropped = gradients.drop_if_spoilt(parameters) or self._dropped
        notes = []
        if self._dropped:
            notes.append("The gradients held NaN or Inf before that, and have been dropped.")
        moments = [s for each in before.reach.optimizers for s in each.state.values()]
        if old := not_finite([*parameters, *(t for each in moments for t in tensors_in(each))]):
            notes.append(
                f"{listed(self._names(old), 3)} held NaN or Inf before that, so every call may "
                "fail until you restore a checkpoint."
            )
        return Undone(
            bool(before.copies.kept),
            list(self._left_out()),
            certain=self._rehearsal is not None and self._rehearsal.saw_all,
            notes=notes,
        )

    def _left_out(self) -> Iterator[str]:
        before = self._before
        if count := self._rehearsal.unreached if self._rehearsal else 0:
            yield (
                f"The step writes to {counted(count, 'tensor')} that could not be found "
                "beforehand, and so not put back. Pass the model and optimizer as arguments."
            )
        if before.uncopied:
            yield (
                f"{counted(before.uncopied, 'parameter')} could not be "
                "copied, as sharded, quantized, sparse and lazy ones cannot, and so not put back."
            )
        if count or before.uncopied:
            yield "So the diagnosis starts from the values that this call left in them."
        if outdated := list(before.copies.outdated()):
            yield (
                f"{listed(self._names(outdated), 3)} changed through .data or NumPy, in this call "
                "or shortly before it, and could not be put back. Later calls keep a copy."
            )


class _StepAdapter(_TorchAdapter, Step):
    def __init__(self, step: Callable[..., Any]) -> None:
        super().__init__()
        self._step = step
        self._parameters = Parameters(nests.signed(step))
        self._left: list[Any] = []
        """The optimizers' parameters whose gradients the latest call left not finite."""
        self._habits = gradients.Habits()
        self._intakes = Intakes()
        self._structure = Structure()
        self._wants_sample = False
        self._sampling: Sampling | None = None
        self._loss: float | None = None
        self._updates: dict[int, _UpdateAdapter] = {}
        self._next_updates = NextUpdates(self._before_update, self._after_update)
        weakref.finalize(self, self._next_updates.unhook)

    def is_traced(self, args: Sequence[Any], named: Mapping[str, Any]) -> bool:
        return is_recording()

    def call(self, args: Sequence[Any], named: Mapping[str, Any]) -> Any:
        self._next_updates.expect([])
        self._arguments, self._left = (args, named), []
        # The search is made anew each time, since a notebook rebinds its variables at will.
        bound = self._parameters.bind(args, named)
        self._keep_state(Reach(self._step, bound))
        wanted, self._wants_sample = self._wants_sample, False
        self._sampling = sampling = (
            Sampling(self._before.reach, self._structure) if wanted else None
        )
        self._intake = intake = self._intakes.next(self._before, bound, sampled=wanted)
        with (
            self._scaling.spying(),
            intake.during(bound),
            sampling.during() if sampling else nullcontext(),
        ):
            result = self._step(*args, **named)
        self._intakes.note(intake)
        return result

    def want_sample(self) -> None:
        self._wants_sample = True
        self._gauge.forget()

    def note_in(self, journal: Journal, result: Any, *, sampled: bool) -> None:
        if self._loss is not None:
            journal.note_loss(self._loss)
        sampling, self._sampling = self._sampling, None
        if sampling is not None:
            sampling.note_in(journal, idle=self._idle_optimizers())

    def _paths(self) -> dict[Any, str]:
        return paths_in(self._before.reach if hasattr(self, "_before") else Reach(self._step, {}))

    def layers(self) -> Sequence[Layer]:
        return self._structure.layers(self._paths())

    def value(self, layer: str, kind: TrackKind, latest: Callable[[], Any]) -> Value:
        return traced_layer_value(self._paths(), layer, kind, latest)

    def together(self, supervisor: Callable[[], Supervisor]) -> Distributed | None:
        return Together(self._step, supervisor()) if world_size() > 1 else None

    def suspects(self, result: Any, limit: float) -> Iterator[tuple[str, Array]]:
        assert self._intake is not None
        data = functools.partial(self._intake.data, self._arguments)
        results, state = results_of(result, self._before, data), training_state(self._before.reach)
        owners = [t for t in state if t.requires_grad and t.is_leaf and t.grad is not None]
        unscaled = [] if self._scaling.in_use else [owner.grad for owner in owners]
        others, additions = self._other_tensors()
        found = self._gauge.peaks(
            [*results.values(), *state], [*unscaled, *others, *additions], limit
        )
        self._loss = _loss_among(results, found)
        self._seen = {path: found[id(each)] for path, each in results.items() if id(each) in found}
        self._seen |= {id(each): found[id(each)] for each in state if id(each) in found}
        doubtful = {key for key, peak in found.items() if not abs(peak) <= limit}
        if not any(id(gradient) in doubtful for gradient in unscaled):
            self._habits.note(updated=not self._idle_optimizers())
        if not doubtful:
            return

        tensors = state
        if not self._scaling.copes([owner.grad for owner in owners]):
            for path, value in results.items():
                if id(value) in doubtful:
                    doubtful.remove(id(value))
                    yield _title(path), _host(value)
            # Something newly stored may be a mask, which holds an Inf on purpose.
            tensors = [*state, *others, *(t for t in additions if math.isnan(found.get(id(t), 0)))]
        yield from self._spoilt(list({id(t): t for t in tensors if id(t) in doubtful}.values()))

        bad = [owner for owner in owners if id(owner.grad) in doubtful]
        optimised = gradients.optimised(self._before.reach.optimizers)
        yield from self._spoilt([owner.grad for owner in bad if id(owner) not in optimised])
        self._left = [
            owner
            for owner in bad
            if id(owner) in optimised and not math.isfinite(found[id(owner.grad)])
        ]

    def leftovers(self) -> Iterator[tuple[str, Array]]:
        owners = [owner for owner in self._left if self._before.copies.changed(owner.grad)]
        if owners and not self._habits.skipped(owners, self._before, self._call_again):
            yield from self._spoilt([owner.grad for owner in owners])

    def _call_again(self) -> None:
        assert self._intake is not None
        args, named = self._arguments
        with self._intake.fetching_again():
            self._step(*args, **named)

    def _other_tensors(self) -> tuple[list[Any], list[Any]]:
        """Those that the call may have written or replaced, and those that it newly stored."""
        before, additions = self._before, []
        kept = [before.copies.kept.get(id(tensor)) for _, tensor in before.reach.tensors]
        others = [each.tensor for each in kept if each is not None and not each.is_old]
        for slot, tensor in before.rebound():
            if tensors_in(slot.value):
                others.append(tensor)
            elif tensor.ndim:  # A scalar is a metric, which may well be NaN.
                additions.append(tensor)
        additions += [tensor for _, tensor in before.carried()]
        return others, additions

    def stopped_at_nan(self, error: Exception) -> bool:
        stopped = isinstance(error, torch.linalg.LinAlgError) or nans_at(error)
        self._raised = type(error) if stopped else None
        return bool(stopped)

    def look(self, args: Sequence[Any], named: Mapping[str, Any]) -> Repeatable:
        start = Snapshot(Reach(self._step, self._parameters.bind(args, named)))
        intake = Intake(start, thorough=self._intakes.met_new_data)
        return Rehearsal(until_it_raises(self._step), args, named, start, intake)

    def _idle_optimizers(self) -> list[Any]:
        """Those that made no update in this call."""
        written, optimizers = self._before.copies.was_written, self._before.reach.optimizers
        return [each for each in optimizers if not written(_updated_by(each))]

    def watch_updates(self, check: Callable[[Adapter, str], None]) -> None:
        self._check_update = weakref.WeakMethod(check)  # A cycle would keep the hooks on.
        idle = self._idle_optimizers()
        self._updates = {id(each): self._updates.get(id(each)) or _UpdateAdapter() for each in idle}
        self._next_updates.expect(idle)

    def _before_update(self, optimizer: Any) -> bool:
        if running.get() or is_recording():
            return False  # It is part of another step, which is watched as a whole.
        self._updates[id(optimizer)].begin(optimizer, self._before.reach)
        return True

    def _after_update(self, optimizer: Any) -> None:
        if check := self._check_update():
            check(self._updates[id(optimizer)], f"{type(optimizer).__name__}.step")


class _UpdateAdapter(_TorchAdapter):
    """An `optimizer.step()` that the user's loop makes."""

    def begin(self, optimizer: Any, step_reach: Reach) -> None:
        """Keep the state before the update. `step_reach` has the names of the parameters."""
        self._keep_state(Reach(optimizer, {}))
        weights = [(name, tensor) for name, tensor in step_reach.tensors if tensor.requires_grad]
        self._step = functools.partial(_update, optimizer, **dict(weights + step_reach.modules))

    def _named_state(self) -> Reach:
        return Reach(self._step, {})

    def suspects(self, result: Any, limit: float) -> Iterator[tuple[str, Array]]:
        state = training_state(self._before.reach)
        found = self._gauge.peaks(state, [], limit)
        self._seen = dict(found.items())
        yield from self._spoilt([t for t in state if not abs(found.get(id(t), 0)) <= limit])

    def undo(self) -> Undone:
        undone = super().undo()
        for parameter, _ in self._before.gradients:
            parameter.grad = None  # The error skips the loop's own `zero_grad()`.
        return undone


def _updated_by(optimizer: Any) -> Iterator[Any]:
    """What an optimizer writes. Its state is first, as a fused update counts no other write."""
    for state in optimizer.state.values():
        yield from filter(is_plain, state.values())
    yield from filter(is_plain, naming.parameters_of(optimizer))


def _update(optimizer: Any, /, **_named_models: Any) -> None:
    optimizer.step()


def _places(reach: Reach) -> list[naming.Place]:
    return naming.places(reach, naming.module_paths(reach.modules), reach.optimizers, {})


def _loss_among(results: Mapping[str, Any], peaks: Mapping[int, float]) -> float | None:
    """The scalar result that is called the loss, or else the first."""
    scalars = {k: peaks[id(v)] for k, v in results.items() if id(v) in peaks and not np.ndim(v)}
    return scalars.get("loss", next(iter(scalars.values()), None))


def _title(path: str) -> str:
    return f"output {path[1:-1]}" if path.startswith("[") else path or "the output"


def _host(value: Any) -> Array:
    """Numbers that a watch judges as it would the value, while a tensor stays on its device."""
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    return measure(reals(value)).extremes
