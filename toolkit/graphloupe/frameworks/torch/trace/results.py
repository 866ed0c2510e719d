"""What a traced call leaves behind: what it returned, and the state that it changed or created."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from graphloupe.frameworks.torch import compat, nests
from graphloupe.frameworks.torch.arrays import Key, Ref, flat
from graphloupe.frameworks.torch.reach import Reach
from graphloupe.frameworks.torch.trace import naming
from graphloupe.frameworks.torch.trace.dataflow import UNSEEN_WRITE, Dataflow
from graphloupe.frameworks.torch.trace.naming import Place
from graphloupe.frameworks.torch.trace.recipes import (
    OpCall,
    Outside,
    Unseen,
    is_allocated,
    is_non_finite_number,
)
from graphloupe.frameworks.torch.trace.tracer import Tracer, is_readable

Held = list[tuple[Place, Ref]]


def held_by(places: Sequence[Place], flow: Dataflow) -> Held:
    """The memory that each place holds now."""
    tensors = [(place, local(place.get())) for place in places]
    return [(place, flow.ref(tensor)) for place, tensor in tensors if tensor is not None]


def local(value: Any) -> Any:
    """The tensor whose ops are seen: of a sharded one, this rank's part. None if there is none."""
    tensor = compat.local_part(value)
    return tensor if isinstance(tensor, torch.Tensor) and is_readable(tensor) else None


class Results:
    """Read off while the state is still as the call left it."""

    def __init__(
        self,
        tracer: Tracer,
        reach: Reach,
        arguments: dict[str, Any],
        inputs: Mapping[int, str],
        before: Held,
    ) -> None:
        self._tracer, self._flow = tracer, tracer.flow
        sites = dict.fromkeys(made.event.site.module for made in self._flow.values if made.event)
        ran = [*(run.module for run in reversed(tracer.module_runs)), *sites]
        self.paths = naming.module_paths([*reach.modules, *(("", m) for m in ran if m is not None)])
        roots = (name for name, module in reach.modules if self.paths.get(module) == "")
        self.model_name = next(filter(None, roots), "model")
        """The variable of the one model whose paths leave it out."""
        optimizers = list(dict.fromkeys([*reach.optimizers, *tracer.optimizers]))
        self._before, self._arguments = before, arguments
        self._bad_reads = [r for r in tracer.reads if not self._flow.values[r.id].stats.finite]
        self._after = held_by(naming.places(reach, self.paths, optimizers, arguments), self._flow)
        self.scopes = naming.Scopes(self.paths, before, self._after)
        named = {ref.key: place for place, ref in (*reversed(self._after), *reversed(before))}
        self.state: dict[int, Place] = {
            id: named[key] for key, id in self._flow.leaves.items() if key in named
        }
        """The place of each tensor from outside, and of optimizer state as it was created."""
        self.inputs = inputs
        """The name of each argument, by its id."""
        self.outputs: list[tuple[int, str]] = []
        """Each with its path in what was returned, or the name of the place that holds it."""
        self.returned = 0
        """How many of the outputs the call returned."""
        self.updates: dict[int, int] = {}
        self.gradients: dict[str, int] = {}

    def source_of_number(self, number: float, before: int) -> int | str | None:
        """The value that Python had read a NaN or Inf from, or the argument that was one."""
        reads = (read for read in reversed(self._bad_reads) if read.when <= before)
        if read := next((read for read in reads if _same_float(read.number, number)), None):
            return read.id
        return next((k for k, v in self._arguments.items() if _same_float(v, number)), None)

    def keys(self) -> list[Hashable]:
        """For each result: its path in what was returned, or the id of the tensor that it is."""
        leaves = [self._flow.values[old].recipe for old in self.updates]
        tensors = [id(leaf.tensor) if isinstance(leaf, Outside) else None for leaf in leaves]
        paths = [path if at < self.returned else None for at, (_, path) in enumerate(self.outputs)]
        return [*paths, *tensors]

    def titles_by_name(self, titles: Sequence[str]) -> dict[str, str]:
        """The title of each result: by its place's name, or by "return" and its path."""
        paths = [f"return {path}" for _, path in self.outputs[: self.returned]]
        names = {place.name for place, _ in self._after}.intersection(titles[self.returned :])
        return {name: name for name in names} | dict(zip(paths, titles, strict=False))

    def note_returned(self, result: Any) -> None:
        reads = list(self._tracer.reads)
        unexplained = False
        for path, leaf in nests.leaves(result).items():
            if (id := self._value(leaf)) is not None:
                self.outputs.append((id, path))
            elif read := next((r for r in reversed(reads) if _same_float(r.number, leaf)), None):
                reads.remove(read)
                self.outputs.append((read.id, path))
            elif isinstance(leaf, float | np.floating | np.ndarray):
                unexplained |= _holds_bad_floats(leaf)
        self.returned = len(self.outputs)
        if unexplained:  # Python worked it out from values that it read, so those stand in for it.
            spoilt = [read.id for read in reads if not self._flow.values[read.id].stats.finite]
            self.outputs += [(id, "") for id in dict.fromkeys(spoilt)]

    def note_loose_ends(self) -> None:
        """For a run that ended early: the latest NaN, or else the latest Inf that is no mask's."""
        self.outputs, self.updates, self.returned = [], {}, 0
        values, accidents = self._flow.values, dict[int, None]()
        for id, made in enumerate(values):
            if made.stats.inf and made.args:
                given = flat(made.event.arguments) if made.event else []
                is_meant = any(map(is_non_finite_number, given))
                is_born = not is_meant and not any(values[arg].stats.inf for arg in made.args)
                if is_born or any(arg in accidents for arg in made.args):
                    accidents[id] = None
        if ends := [id for id, made in enumerate(values) if made.stats.nan] or list(accidents):
            self.outputs.append((ends[-1], "the latest bad value that was seen"))

    def note_state(self) -> None:
        places: dict[Key, list[Place]] = {}
        for place, ref in self._before:
            places.setdefault(ref.key, []).append(place)
        self._flow.check_at_once(local(place.get()) for place, _ in self._after)
        self._note_untouched()
        for key, id in list(self._flow.leaves.items()):
            self._note_change(id, places.get(key, []))
        known = {*self.updates.values(), *(id for id, _ in self.outputs)}
        spent = self._spent_gradients(set(self.updates.values()))
        for place, ref in self._after:
            if ref.storage not in self._flow.made or (new := self._value(place.get())) is None:
                continue
            is_gradient = place.owner is not None and place.optimizer is None
            if is_gradient:
                self.gradients.setdefault(place.name, new)
            if new not in known and not (is_gradient and spent(place.owner)):
                known.add(new)
                self._note_new_tensor(place, new)

    def _note_untouched(self) -> None:
        """State that no op touched may still have been spoilt, as through a NumPy view."""
        for place, ref in self._after:
            tensor = local(place.get())
            if self._flow.was_spoilt_unseen(tensor, ref):
                id = self._flow.add_unseen(tensor, ref, Unseen(UNSEEN_WRITE))
                self.outputs.append((id, place.name))

    def _note_change(self, id: int, places: Sequence[Place]) -> None:
        made = self._flow.values[id]
        assert isinstance(made.recipe, Outside)
        if made.recipe.literal and id not in self.state:
            return
        holders = (*(place.get() for place in places), made.recipe.tensor)
        for holder in _distinct(holders):
            new = self._value(holder)
            if new is None or new == id:
                continue
            now = self._flow.values[new].ref
            if (now.shape, now.dtype) == (made.ref.shape, made.ref.dtype):
                if id in self.inputs:
                    self.outputs.append((new, f"the new {self.inputs[id]}"))
                else:
                    self.updates[id] = new
                return

    def _note_new_tensor(self, place: Place, id: int) -> None:
        if place.optimizer is not None and (start := self._blank_start(id)) is not None:
            self.state[start], self.updates[start] = place, id
        elif place.owner is not None or self._flow.values[id].stats.nan:
            # Anything else that is newly stored may be a mask, which holds an Inf on purpose.
            self.outputs.append((id, place.name))

    def _spent_gradients(self, updated: set[int]) -> Callable[[Any], bool]:
        """Tells whether the call has used a parameter's gradient, or let GradScaler reject it."""
        used = {id(p) for each in self._tracer.optimizers for p in naming.parameters_of(each)}
        calls = (made.recipe for made in self._flow.values if isinstance(made.recipe, OpCall))
        scaled = any(call.event.name == "_amp_update_scale_" for call in calls)
        return lambda owner: scaled or id(owner) in used or self._value(owner) in updated

    def _blank_start(self, id: int) -> int | None:
        """The zeros that some optimizer state began as."""
        values = self._flow.values
        storage = values[id].ref.storage
        while earlier := [arg for arg in values[id].args if values[arg].ref.storage == storage]:
            id = earlier[0]
        return id if isinstance(values[id].recipe, OpCall) and not values[id].args else None

    def _value(self, holder: Any) -> int | None:
        if (tensor := local(holder)) is None:
            return None
        ref = self._flow.ref(tensor)
        return self._flow.reread(tensor, ref, None) if is_allocated(ref, tensor) else None


def _distinct(things: Iterable[Any]) -> Iterable[Any]:
    return {id(each): each for each in things}.values()


def _same_float(read: Any, returned: Any) -> bool:
    if type(read) is not float or type(returned) is not float:
        return False
    return read == returned or (math.isnan(read) and math.isnan(returned))


def _holds_bad_floats(value: Any) -> bool:
    array = np.asarray(value)
    holds_floats = array.dtype.kind in "fV" and array.dtype.names is None
    return holds_floats and not np.isfinite(array).all()
