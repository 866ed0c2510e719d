"""Measuring a traced call's values on a card, with no wait for each.

A value's kernels are launched at once, and their numbers are read with many others'. Until then the
tensor is held, since one that turns out not to be finite needs a closer look.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from graphloupe.frameworks.torch import compat
from graphloupe.frameworks.torch.arrays import is_plain, runs_ahead
from graphloupe.frameworks.torch.trace import values
from graphloupe.record.values import Stats

_MOST_BYTES = 32 << 20
_MOST_TENSORS = 512


class Later:
    """A tensor's statistics. Calling it gives them, and waits for the device if it must."""

    __slots__ = ("backlog", "is_full", "numbers", "size", "stats", "tensor")

    def __init__(self, backlog: Backlog, tensor: Any) -> None:
        self.backlog, self.tensor, self.size = backlog, tensor, tensor.numel()
        self.numbers = values.rough_numbers(values.widened(tensor))
        self.is_full = False
        self.stats: Stats | None = None

    def __call__(self) -> Stats:
        if self.stats is None:
            self.backlog.settle()
        assert self.stats is not None
        return self.stats

    def look_closer(self) -> None:
        """Launch all that any values could need, and let the tensor go."""
        tensor = self.tensor
        if not tensor.untyped_storage().nbytes():  # FSDP has freed it, so only the sum is left.
            tensor = self.numbers[2].expand(self.size)
        self.numbers = values.full_numbers(values.widened(tensor))
        self.tensor, self.is_full = None, True


class Backlog:
    def __init__(self) -> None:
        self._waiting: list[Later] = []
        self._held: dict[int, list[Later]] = {}
        """Those that hold a tensor, by its storage."""
        self._bytes = 0

    def measure(self, tensor: Any) -> Stats | Later:
        """A huge tensor is waited for, which is nothing beside its own kernels' time."""
        if not runs_ahead(tensor) or not is_plain(tensor):
            return values.measure(tensor)
        tensor = values.dense(tensor)
        if not 0 < tensor.numel() <= values.CHUNK_ON_CARD:
            return values.measure(tensor)
        self._waiting.append(later := Later(self, tensor))
        self._held.setdefault(compat.storage_id(tensor), []).append(later)
        self._bytes += tensor.nbytes
        if self._bytes > _MOST_BYTES or len(self._waiting) >= _MOST_TENSORS:
            self.settle()
        return later

    def before_writing(self, storages: Iterable[int]) -> None:
        """For many tensors, as an optimizer writes, one wait is cheaper than a closer look."""
        doomed = [later for storage in storages for later in self._held.pop(storage, ())]
        if len(doomed) > 2:
            self.settle()
        for later in doomed:
            if later.stats is None:
                later.look_closer()

    def settle(self) -> None:
        """Read all that is waiting: with one wait, and one more if some value is not finite."""
        while self._waiting:
            for later, numbers in zip(self._waiting, self._read(), strict=True):
                decode = values.from_full if later.is_full else values.from_rough
                later.stats = decode(later.size, numbers)
                if later.stats is None:
                    later.look_closer()
                else:
                    later.tensor, later.numbers = None, []
            self._waiting = [later for later in self._waiting if later.stats is None]
        self._held, self._bytes = {}, 0

    def _read(self) -> list[list[float]]:
        groups: dict[Any, list[Any]] = {}
        for later in self._waiting:
            groups.setdefault(_kind(later), []).extend(later.numbers)
        stacks = {kind: torch.stack(numbers) for kind, numbers in groups.items()}
        read = {kind: iter(stack.tolist()) for kind, stack in stacks.items()}
        return [[next(read[_kind(later)]) for _ in later.numbers] for later in self._waiting]


def _kind(later: Later) -> tuple[Any, Any]:
    return later.numbers[0].device, later.numbers[0].dtype
