"""Tracing a real call. Every op runs as it would have, and its results are measured, not kept."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as modules

from graphloupe.frameworks.torch import compat
from graphloupe.frameworks.torch.arrays import Ref, flat, is_plain, mapped, obstacle, refs
from graphloupe.frameworks.torch.reach import tensors_in
from graphloupe.frameworks.torch.trace.backlog import Later
from graphloupe.frameworks.torch.trace.dataflow import Dataflow
from graphloupe.frameworks.torch.trace.observer import Observer, generator_of, plainly
from graphloupe.frameworks.torch.trace.recipes import OpCall, Outside, Unseen
from graphloupe.frameworks.torch.trace.sites import custom_function
from graphloupe.frameworks.torch.trace.tape import (
    Event,
    Traits,
    by_name,
    called,
    chosen_counts,
    new_results,
    traits_of,
    written_arguments,
)
from graphloupe.record.values import Stats

ALLOCATORS = ("empty", "new_empty")


class ModuleRun(NamedTuple):
    module: Any
    inputs: list[int]
    outputs: list[int]


class Read(NamedTuple):
    """Python took a value out of PyTorch."""

    id: int
    number: Any
    """What it got, if that was one number."""
    when: int
    """How many values had been made."""


class Tracer(Observer):
    """Builds a `Dataflow`. `pulse` is called before each op, and may end the run."""

    def __init__(self, flow: Dataflow, pulse: Callable[[], None]) -> None:
        super().__init__(flow.made)
        self.flow = flow
        self.module_runs: list[ModuleRun] = []
        self.reads: list[Read] = []
        self.repointed: list[tuple[Any, Any]] = []
        """Each tensor whose `.data` was assigned to, with the memory that it had."""
        self.latest: Event | None = None
        self.talks_to_ranks = False
        self.poisons = False
        """Whether the memory that `torch.empty` gives is filled with NaN."""
        self.peak_bytes = 0
        """The memory in use when the backward pass began."""
        self._pulse = pulse
        self._lock = threading.RLock()  # With several cards, autograd has a thread for each.
        self._entered: list[tuple[Any, list[int]]] = []
        self._exported: list[int] = []
        """The values that the running `autograd.Function` has taken out of PyTorch."""
        self._exported_in: Hashable = None
        self._exposed: set[int] = set()
        """The storages that a kernel out of sight may have been given."""

    def record(self, function: Callable[[], Any]) -> Any:
        with ExitStack() as hooks:
            hooks.enter_context(modules.register_module_forward_pre_hook(self._enter_module))
            leave = modules.register_module_forward_hook(self._leave_module, always_call=True)
            hooks.enter_context(leave)
            return super().record(function)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        options = options or {}
        if (traits := traits_of(op)) is None:
            is_plain_op = isinstance(op, compat.OpOverload)
            return op(*args, **options) if is_plain_op else self._higher_order(op, args, options)
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # A wrapper, such as DTensor, then runs plain ops that are seen.
        if traits.simpler is not None:
            with self:
                return traits.simpler(*args, **options)
        arguments = by_name(op, args, options)
        run = functools.partial(op, *args, **options)
        with self._lock, compat.without_function_modes():
            tensors = [each for each in flat(arguments) if isinstance(each, torch.Tensor)]
            if any(each.is_meta for each in tensors):
                return run()
            self._pulse()
            if arguments.get("non_blocking") and not tensors[-1].is_cpu:
                arguments["non_blocking"] = False  # On the host, the result is measured at once.
                run = functools.partial(called, op, arguments)
            given = {self.flow.ref(each): each for each in tensors}
            event = self._event(op, arguments, given)
            if traits.is_collective:
                return self._collective(event, given, run)
            return self._op(event, traits, arguments, given, run)

    def _event(self, op: Any, arguments: dict[str, Any], given: dict[Ref, Any]) -> Event:
        site, forward = self._located()
        if site.phase == "backward" and not self.peak_bytes:
            self.peak_bytes = self.flow.bytes_in_use()
        in_order = iter(given)
        with_refs = mapped(lambda _: next(in_order), arguments, torch.Tensor)
        self.latest = Event(op, with_refs, site, forward=forward)
        return self.latest

    def _op(
        self,
        event: Event,
        traits: Traits,
        arguments: dict[str, Any],
        given: dict[Ref, Any],
        run: Callable[[], Any],
    ) -> Any:
        op, flow, name = event.op, self.flow, event.name
        written = written_arguments(op, arguments) if traits.may_write else []
        operands = None
        if traits.reshapes_itself:
            given = {ref: tensor.detach() for ref, tensor in given.items()}
        elif written:  # Any other op's operands are read afterwards, and only if it is no view.
            operands = self._operands(event, traits, given)
            self._before_writing(refs([event.arguments[key] for key in written]), given, event)
        if traits.is_random:
            event.random_state = generator_of(event).get_state()
        event.counts = chosen_counts(name, arguments)

        result = run()

        if traits.is_random and event.random_state.equal(generator_of(event).get_state()):
            event.random_state = None  # Attention is tagged as random even with no dropout.
        returned = [arguments["self"]] if traits.reshapes_itself else new_results(op, result)
        made = self._sort_results(event, traits, returned, given)
        for key in written:
            event.changed[key] = mapped(flow.ref, arguments[key], torch.Tensor)
            changed = [each for each in flat(arguments[key]) if each is not None]
            made.update(zip(refs(event.changed[key]), changed, strict=True))
        if name == "_local_scalar_dense":
            self._note_number(self._operands(event, traits, given), result)
        elif name == "lift_fresh":
            self._note_arrival(event, *given.popitem())
        elif name.startswith(ALLOCATORS):
            self._note_allocation(event, made)
        elif made:
            measure = flow.backlog.measure
            measured = {
                ref: (each, _unmeasured(ref) if at and traits.has_workspaces else measure(each))
                for at, (ref, each) in enumerate(made.items())
            }
            if operands is None:
                operands = self._operands(event, traits, given)
                if self._needs_confirming(event, given, [stats for _, stats in measured.values()]):
                    operands = self._confirmed(event, operands, given)
            if event.has_parts:
                for part, targets in _parts(event):
                    own = {ref: measured[ref] for ref in targets}
                    self._add_results(part, refs(part.arguments), operands, own)
            else:
                self._add_results(event, given, operands, measured)
        if (event.views or made) and event.site.phase == "forward":
            self._forward.add(event)
        return result

    def _before_writing(self, targets: list[Ref], given: dict[Ref, Any], event: Event) -> None:
        for ref in targets:
            self.flow.protect(given[ref], ref, event)
        self.flow.backlog.before_writing(ref.storage for ref in targets)

    def _operands(
        self, event: Event, traits: Traits, given: dict[Ref, Any]
    ) -> dict[Ref, int | None]:
        """The value of each operand whose elements matter."""
        ignored = traits.shape_only
        unread = refs([event.arguments.get(name) for name in ignored]) if ignored else ()
        return {ref: self.flow.read(t, ref, event) for ref, t in given.items() if ref not in unread}

    def _needs_confirming(
        self, event: Event, given: dict[Ref, Any], results: Sequence[Stats | Later]
    ) -> bool:
        """Whether a result is bad. A card is asked only if a kernel out of sight had an operand."""
        if any(isinstance(each, Later) for each in results):
            if event.site.in_function:
                self._exposed.update(ref.storage for ref in (*given, *refs(event.returned)))
            if self._exposed.isdisjoint(ref.storage for ref in given):
                return False
        return not all((each() if isinstance(each, Later) else each).finite for each in results)

    def _confirmed(
        self, event: Event, operands: dict[Ref, int | None], given: dict[Ref, Any]
    ) -> dict[Ref, int | None]:
        """Before an op is blamed for a NaN or Inf, make sure that its operands had none."""
        if not all(self.flow.values[id].stats.finite for id in operands.values() if id is not None):
            return operands
        return {ref: self.flow.reread(given[ref], ref, event) for ref in operands}

    def _sort_results(
        self, event: Event, traits: Traits, returned: Sequence[Any], given: dict[Ref, Any]
    ) -> dict[Ref, Any]:
        """Tell views from new tensors, and give the new ones."""
        made = {}
        for each in returned:
            is_real = isinstance(each, torch.Tensor) and not each.is_meta
            ref = self.flow.ref(each) if is_real else None
            if ref and (bases := [r for r in given if r.storage == ref.storage]):
                self.flow.alias(ref, given[bases[0]], bases[0], event)
                event.views.append(ref)
                ref = None
            elif ref and traits.reshapes_itself:  # `set_` gave it other memory.
                ref = None
            elif ref:
                made[ref] = each
            event.returned.append(ref)
        return made

    def _add_results(
        self,
        event: Event,
        given: Iterable[Ref],
        operands: dict[Ref, int | None],
        made: dict[Ref, tuple[Any, Stats | Later]],
    ) -> None:
        args: list[int] = []
        call = OpCall(event, [])
        for ref in given:
            id = operands.get(ref)
            call.places.append(None if id is None else len(args))
            args += [] if id is None else [id]
        new = [ref for ref in event.returned if ref is not None]
        for position, ref in enumerate([*new, *refs(event.changed)] if event.changed else new):
            if ref not in made:
                call.results.append(None)
                continue
            tensor, stats = made[ref]
            call.results.append(id := self.flow.add(tensor, ref, call, args, event, stats))
            if position < len(new):
                self.flow.allocated(ref, id)
            else:
                self.flow.write(tensor, ref, id, event)

    def _collective(self, event: Event, given: dict[Ref, Any], run: Callable[[], Any]) -> Any:
        """It must never be run again, and its results may only be ready later."""
        self.talks_to_ranks |= "c10d" in event.op.namespace
        if event.name.endswith(("wait_tensor", "barrier")):
            return run()
        written = []
        if event.name.endswith(("_", "_out")):
            names = [name for name, value in event.arguments.items() if refs(value)]
            written = refs(event.arguments["out" if "out" in names else names[0]])
        only_written = written if len(written) < len(given) else []
        ids = [self.flow.read(t, ref, event) for ref, t in given.items() if ref not in only_written]
        name = event.name.rpartition("::")[2].strip("_")
        args = tuple(id for id in ids if id is not None)
        self._before_writing(written, given, event)
        result = run()
        for ref in written:
            self.flow.write_unseen(given[ref], ref, Unseen(name, args, event))
        self._add_unseen(result, given, Unseen(name, args, event))
        return result

    def _higher_order(self, op: Any, args: Any, options: dict[str, Any]) -> Any:
        """An op that runs a graph of its own, as `torch.cond` does."""
        with compat.without_function_modes():
            site, forward = self._located()
            event = Event(None, {}, site, forward=forward)
            given = {self.flow.ref(each): each for each in tensors_in([args, options])}
            ids = [self.flow.read(tensor, ref, event) for ref, tensor in given.items()]
        result = op(*args, **options)
        with compat.without_function_modes():
            known = tuple(id for id in ids if id is not None)
            self._add_unseen(result, given, Unseen(op.name(), known, event))
        return result

    def _add_unseen(self, result: Any, given: dict[Ref, Any], unseen: Unseen) -> None:
        storages = {ref.storage for ref in given}
        for tensor in tensors_in(result):
            if (ref := self.flow.ref(tensor)).storage not in storages:
                self.flow.allocated(ref, replace(unseen))

    def _note_allocation(self, event: Event, made: dict[Ref, Any]) -> None:
        """Inside an `autograd.Function`, a kernel that we cannot see may fill a new tensor."""
        running = custom_function()
        name, tensors = (running.name, running.tensors) if running else (event.name, [])
        # Reading one that the kernel has yet to fill would fix its value too early.
        filled = [
            t for t in tensors if is_readable(t) and not self.flow.is_unseen(self.flow.ref(t))
        ]
        args = self._ids(filled)
        for ref, tensor in made.items():
            self.flow.allocated(ref, Unseen(name, tuple(args), event))
            if self.poisons and tensor.is_floating_point() and is_plain(tensor):
                tensor.fill_(math.nan)

    def _note_number(self, operands: dict[Ref, int | None], number: Any) -> None:
        for id in operands.values():
            if id is not None and not self.checking:
                self.reads.append(Read(id, number, len(self.flow.values)))

    def _note_arrival(self, event: Event, ref: Ref, tensor: Any) -> None:
        """A tensor was built from Python's data."""
        if not ref.layout.size:
            return
        running = custom_function() if self._exported else None
        if running and running.call == self._exported_in:
            self.flow.allocated(
                ref, Unseen(running.name, tuple(dict.fromkeys(self._exported)), event)
            )
            self.flow.read(tensor, ref, event)
            return
        made = self.flow.values[self.flow.bring_in(tensor, ref, event)]
        assert isinstance(made.recipe, Outside)
        made.recipe.literal = True
        if made.recipe.copy is None:
            made.recipe.copy = self.flow.kept(tensor, ref)

    def note_read(self, tensor: Any) -> None:
        self.note_address(tensor)
        with self._aside():
            ids = self._ids([tensor])
        self.reads += [Read(id, None, len(self.flow.values)) for id in ids]
        running = custom_function()
        if running is None or running.call != self._exported_in:
            self._exported = []
        self._exported_in = running.call if running else None
        self._exported += ids

    def note_address(self, tensor: Any) -> None:
        with self._aside():
            if is_plain(tensor):
                self._exposed.add(compat.storage_id(tensor))

    def note_repointing(self, tensor: Any) -> None:
        with self._aside():
            if obstacle(tensor) is None and not tensor.is_meta:
                self.repointed.append((tensor, tensor.detach()))

    def note_literal(self, tensor: Any, written: float) -> None:
        with self._aside():
            id = self.flow.leaves.get(Ref(tensor).key) if obstacle(tensor) is None else None
        if id is not None and isinstance(recipe := self.flow.values[id].recipe, Outside):
            recipe.number = written

    def _enter_module(self, module: Any, args: Any) -> None:
        if self._sees_modules():
            with self._aside():
                self._entered.append((module, self._ids(tensors_in(args))))

    def _leave_module(self, module: Any, _args: Any, output: Any) -> None:
        if self._sees_modules() and self._entered and self._entered[-1][0] is module:
            with self._aside():
                outputs = self._ids(tensors_in(output))
            self.module_runs.append(ModuleRun(module, self._entered.pop()[1], outputs))

    def _sees_modules(self) -> bool:
        """The hooks are global, and checkpointing runs a module a second time."""
        return self in compat.dispatch_modes() and compat.running_autograd_node() is None

    def _ids(self, tensors: Sequence[Any]) -> list[int]:
        """The values of those tensors that are the call's own to look at."""
        readable = [each for each in tensors if is_readable(each)]
        ids = (self.flow.read(each, self.flow.ref(each), self.latest) for each in readable)
        return [id for id in ids if id is not None]

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """Our own ops are no part of the call."""
        with self._lock, plainly():
            yield


def is_readable(tensor: Any) -> bool:
    """Whether a tensor has values of its own, unlike a wrapper or a placeholder."""
    wraps = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if wraps or torch.nn.parameter.is_lazy(tensor) or compat.is_transformed(tensor):
        return False
    return not tensor.is_meta


def _unmeasured(ref: Ref) -> Stats:
    """For a workspace, in which a NaN or an Inf is no fault."""
    return Stats(ref.layout.size, 0, 0, 0, 0, None, None, None)


def _parts(event: Event) -> Iterator[tuple[Event, list[Ref]]]:
    """An op on lists, place by place, each with the targets that are its own.

    A tensor that every place writes to, as GradScaler's flag is, belongs to the whole op.
    """
    parts = list(event.parts())
    shared = [ref for ref in event.changed.values() if isinstance(ref, Ref) and len(parts) > 1]
    for part in parts:
        yield part, [ref for ref in refs(part.targets) if ref not in shared]
    if shared:
        yield event, shared
