"""Copies of a list of tensors, made with one op for each dtype, into memory that is used again."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from graphloupe.frameworks.common.interrupts import finish
from graphloupe.frameworks.torch import compat
from graphloupe.frameworks.torch.arrays import is_plain


class Backup:
    """The values of some tensors, and the contents of the tables that hold them."""

    def __init__(self) -> None:
        self.pairs: dict[int, tuple[Any, Any]] = {}
        """By a tensor's id, the memory that this process holds of it, and the copy of that."""
        self._tensors: Sequence[Any] = ()
        self._layout: list[tuple[Any, ...]] = []
        self._groups: dict[Any, tuple[list[Any], list[Any]]] = {}
        self._tables: list[tuple[Any, Any]] = []

    @compat.without_gradients
    def take(self, tensors: Sequence[Any], tables: Sequence[Any]) -> None:
        """`tables` are dicts and lists."""
        layout = [(each.shape, each.dtype, each.device) for each in tensors]
        if layout != self._layout or not all(map(operator.is_, tensors, self._tensors)):
            self._arrange(tensors, layout)
        self._tables = [
            (each, each[:] if type(each) is list else dict(each.items())) for each in tables
        ]
        for sources, copies in self._groups.values():
            compat.foreach_copy(copies, sources)

    def _arrange(self, tensors: Sequence[Any], layout: list[tuple[Any, ...]]) -> None:
        spare: dict[Any, list[Any]] = {}
        for _, copy in self.pairs.values():
            spare.setdefault((copy.shape, copy.dtype, copy.device), []).append(copy)
        self.pairs, self._groups, self._layout = {}, {}, []
        for tensor in tensors:
            if is_plain(memory := compat.local_part(tensor)) and id(tensor) not in self.pairs:
                reusable = spare.get((memory.shape, memory.dtype, memory.device))
                with compat.inference_mode(False):
                    copy = reusable.pop() if reusable else torch.empty_like(memory)
                sources, copies = self._groups.setdefault((copy.device, copy.dtype), ([], []))
                sources.append(memory)
                copies.append(copy)
                self.pairs[id(tensor)] = memory, copy
        self._tensors, self._layout = tensors, layout

    def earlier(self, tensor: Any) -> Any:
        """The copy of a tensor, if there is one."""
        return self.pairs.get(id(tensor), (None, None))[1]

    def replaced(self, table: dict[Any, Any], key: Any) -> Any:
        """The tensor that a table held under a key, if any."""
        return next((old.get(key) for each, old in self._tables if each is table), None)

    def restore(self) -> None:
        for table, contents in self._tables:
            if isinstance(table, list):
                table[:] = contents
            else:
                for key in [key for key, _ in table.items() if key not in contents]:
                    del table[key]
                for key, value in contents.items():  # A TorchScript module's has no `update`.
                    table[key] = value
        for memory, copy in self.pairs.values():
            if memory.shape == copy.shape:
                # A graph that awaits its own `backward()` must not see this as a write.
                with compat.inference_mode(memory.is_inference()):
                    memory.data.copy_(copy)

    def frozen(self) -> Backup:
        """This backup as it stands. The next `take` will use other memory."""
        frozen = Backup()
        vars(frozen).update(vars(self))
        Backup.__init__(self)
        return frozen

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Go back to the copies for a while."""
        present = Backup()
        present.take(self._tensors, [table for table, _ in self._tables])
        try:
            self.restore()
            yield
        finally:
            finish(present.restore)
