"""Copies of tensors, made before a call.

PyTorch counts the writes to a tensor, but not those through `.data`, through a NumPy view, or by
some kernels. So the count only spares copying what looks like a data set, and such a copy is never
taken to prove that nothing was written.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from graphloupe.frameworks.torch import compat
from graphloupe.frameworks.torch.arrays import is_plain, runs_ahead

_SMALL = 4096
_BUDGET = 2 << 20
"""The bytes, beyond as many as the training state has, that are copied again for every call."""
_LONGEST_UNCHECKED = 256


@dataclass(slots=True)
class Kept:
    tensor: Any
    memory: Any
    """What the tensor looked at. `p.data = …` points it elsewhere."""
    values: Any
    version: int
    place: tuple[Any, ...]
    """The address and layout of `memory`."""
    group: tuple[Any, Any]
    """Its dtype and device. One op copies a whole group."""
    age: int = 0
    """How many calls ago the copy was made."""
    is_lent: bool = False
    """Whether a kept call still needs `values`, so that the next call may not reuse them."""
    secretive: bool = False
    """Whether the tensor has been seen to change while its count of writes did not."""

    @property
    def seems_untouched(self) -> bool:
        same_memory = self.tensor.data_ptr() == self.place[0]
        return same_memory and self.version == compat.version(self.tensor)

    @property
    def is_old(self) -> bool:
        """Whether the copy is from an earlier call, and nothing shows a write since."""
        return self.age > 0 and self.seems_untouched

    @property
    def differs(self) -> bool:
        return not same_bits(self.tensor.detach(), self.values)

    @property
    def was_written(self) -> bool:
        """Whether PyTorch has counted a write to `memory`."""
        return self.version != compat.version(self.memory)


class Copies:
    """Copies of many tensors. They reuse `previous`'s memory, so a loop allocates nothing."""

    def __init__(
        self,
        state: Sequence[Any],
        others: Sequence[Any],
        previous: Copies | None = None,
        alike: Copies | None = None,
    ) -> None:
        self._alike = alike.unchanged() if alike else {}
        self.kept: dict[int, Kept] = {}
        """By the tensor's id."""
        self.shapes = {tensor.shape for tensor in state}
        self.gradients: dict[int, Kept] = {}
        """By the id of the parameter, as a gradient is a new tensor in each call."""
        self._pending: dict[tuple[Any, Any], list[Kept]] = defaultdict(list)
        old, old_gradients = (previous.kept, previous.gradients) if previous else ({}, {})
        for tensor in state:
            self._copy(tensor, old.get(id(tensor)))
            if tensor.requires_grad and tensor.is_leaf and is_plain(gradient := tensor.grad):
                self.gradients[id(tensor)] = self._copy(
                    gradient, old_gradients.get(id(tensor)), fresh=True
                )
        self._copy_others([each for each in others if id(each) not in self.kept], old, state)
        for group in self._pending.values():
            compat.foreach_copy([kept.values for kept in group], [kept.memory for kept in group])
        self._pending.clear()

    def _copy_others(self, others: list[Any], old: dict[int, Kept], state: Sequence[Any]) -> None:
        room = None
        for tensor in sorted(others, key=torch.numel):
            kept = old.get(id(tensor))
            if kept is not None and self._may_be_data(kept):
                room = _BUDGET + sum(each.nbytes for each in state) if room is None else room
                room -= tensor.nbytes
                if room < 0 and _still_serves(kept):
                    self.kept[id(tensor)] = kept
                    continue
            self._copy(tensor, kept)

    def _may_be_data(self, kept: Kept) -> bool:
        """One of a weight's shape is rather an average of that weight."""
        tensor = kept.tensor
        large = tensor.numel() > _SMALL and tensor.shape not in self.shapes
        return large and not kept.secretive and not tensor.is_inference()

    def _copy(self, tensor: Any, old: Kept | None, *, fresh: bool = False) -> Kept:
        """A tensor that is `fresh` in each call is its own `memory`, which spares an op."""
        if id(tensor) in self.kept:
            return self.kept[id(tensor)]
        if (same := self._alike.get(id(tensor))) is not None:
            self.kept[id(tensor)] = replace(same, version=compat.version(tensor), age=0)
            return self.kept[id(tensor)]
        spare = None if old is None or old.is_lent else old
        if spare is not None and spare.tensor is tensor and _place(tensor) == spare.place:
            kept = spare
            kept.version, kept.age = compat.version(tensor), 0
        else:
            memory = tensor if fresh and not tensor.requires_grad else tensor.detach()
            values = spare.values if spare and _alike(spare.values, memory) else _buffer_for(memory)
            group = memory.dtype, memory.device
            kept = Kept(tensor, memory, values, compat.version(tensor), _place(memory), group)
            kept.secretive = old is not None and old.secretive
        self._pending[kept.group].append(kept)
        self.kept[id(tensor)] = kept
        return kept

    def changed(self, tensor: Any) -> bool:
        """Whether a tensor is new, or has other bits than it had."""
        kept = self.kept.get(id(tensor))
        return kept is None or (not kept.is_old and kept.differs)

    def was_written(self, tensors: Iterable[Any]) -> bool:
        """Whether any of these is new or has a counted write. It costs no wait for a device."""
        found = (self.kept.get(id(tensor)) for tensor in tensors)
        return any(kept is None or not kept.seems_untouched for kept in found)

    def unchanged(self) -> dict[int, Kept]:
        """The copies that still equal their tensors, by id."""
        placed = {key: k for key, k in self.kept.items() if _place(k.tensor) == k.place}
        differ = _differing(list(placed.values()))
        return {
            key: k for (key, k), differs in zip(placed.items(), differ, strict=True) if not differs
        }

    def restore(self, present: Copies | None = None) -> None:
        """Put back each tensor whose value before the call is known.

        `present` are copies that have just been made alike to these, and so know what has changed.
        """
        kept = [each for each in self.kept.values() if not each.is_old]
        if present is not None:
            shared = {id(each.values) for each in present.kept.values()}
            kept = [each for each in kept if id(each.values) not in shared]
        uncounted = [each for each in kept if not each.was_written]
        groups: dict[Any, list[Kept]] = defaultdict(list)
        for each in (
            *(each for each in kept if each.was_written),
            *itertools.compress(uncounted, _differing(uncounted)),
        ):
            groups[each.group, each.memory.is_inference()].append(each)
        for (_, is_inference), group in groups.items():
            with compat.inference_mode(is_inference):
                compat.set_grad_enabled(False)  # The block's end puts that back too.
                compat.foreach_copy([k.memory for k in group], [k.values for k in group])
        for each in kept:
            if _place(each.tensor) != each.place:
                with compat.inference_mode(each.memory.is_inference()):
                    each.tensor.data = each.memory

    def outdated(self) -> Iterator[Any]:
        """The tensors that have changed uncounted, at some time since their old copy was made."""
        for kept in self.kept.values():
            if kept.is_old and kept.differs:
                kept.secretive = True
                yield kept.tensor


def _still_serves(kept: Kept) -> bool:
    """Age a copy by one call. It is compared with its tensor at ever longer intervals."""
    if not kept.seems_untouched:
        return False
    kept.age += 1
    if kept.age.bit_count() == 1 or kept.age % _LONGEST_UNCHECKED == 0:
        kept.secretive = kept.differs
    return not kept.secretive


def _buffer_for(memory: Any) -> Any:
    with compat.inference_mode(False):  # A later call, outside that mode, writes to it again.
        return torch.empty_like(memory, requires_grad=False)


def _place(tensor: Any) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _alike(a: Any, b: Any) -> bool:
    return bool(a.shape == b.shape and a.dtype == b.dtype and a.device == b.device)


def same_bits(a: Any, b: Any) -> bool:
    return _alike(a, b) and bool(torch.equal(*_as_words(a, b)))


def _differing(copies: Sequence[Kept]) -> list[bool]:
    """Whether the memory of each has other bits than its copy. A card is waited for once."""
    found = [False] * len(copies)
    launched: dict[Any, dict[int, Any]] = defaultdict(dict)
    for at, kept in enumerate(copies):
        if runs_ahead(kept.memory) and _alike(kept.memory, kept.values):
            words = _as_words(kept.memory, kept.values)
            launched[kept.memory.device][at] = torch.ne(*words).any()
        else:
            found[at] = not same_bits(kept.memory, kept.values)
    for answers in launched.values():
        for at, differs in zip(answers, torch.stack(list(answers.values())).tolist(), strict=True):
            found[at] = differs
    return found


def _as_words(a: Any, b: Any) -> list[Any]:
    """Two tensors of one type as integers, which are equal even where those are NaN."""
    if a.numel() <= _SMALL and a.element_size() == 4 and not a.is_complex():
        return [a.view(torch.int32), b.view(torch.int32)]
    word = torch.uint8 if a.nbytes % 8 or a.storage_offset() or b.storage_offset() else torch.int64
    return [each.resolve_conj().contiguous().view(-1).view(word) for each in (a, b)]
