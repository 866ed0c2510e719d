"""Keeping the tensors that a step fetches for itself, and handing them to its later runs."""

from __future__ import annotations

import builtins
import copy
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from graphloupe.frameworks.common.fetching import Fetches, seen_next
from graphloupe.frameworks.torch import compat, nests
from graphloupe.frameworks.torch.arrays import is_plain
from graphloupe.frameworks.torch.monitor import interception
from graphloupe.frameworks.torch.monitor.lineage import RandomState
from graphloupe.frameworks.torch.reach import Reach
from graphloupe.frameworks.torch.trace.observer import plainly


@compat.never_compiled
def _next(iterator: Any, /, *default: Any) -> Any:
    fetch = builtins.next if torch.compiler.is_dynamo_compiling() else seen_next
    return fetch(iterator, *default)


class TorchFetches(Fetches):
    """`fetched` is shown each tensor of an answer that is kept, or that is given again."""

    next = staticmethod(_next)

    def __init__(self, reach: Reach) -> None:
        super().__init__(reach, reach.others)
        self._stand_ins: dict[int, Any] = {}
        """For each kept tensor, by its id, the one that every later run is handed."""

    def is_data(self, value: Any) -> bool:
        with plainly():
            return all(t.grad_fn is None for t in filter(is_plain, nests.leaves(value).values()))

    def random_state(self) -> RandomState:
        with plainly():
            return RandomState.now()

    def unobserved(self) -> AbstractContextManager[Any]:
        return interception.suspended()

    def first_run(self, fetched: Callable[[Any], None]) -> AbstractContextManager[None]:
        def kept(tensor: Any) -> Any:
            fetched(tensor)
            return _cloned(tensor)

        return self.keeping(_copying(kept))

    def later_run(self, fetched: Callable[[Any], None]) -> AbstractContextManager[None]:
        def stand_in(kept: Any) -> Any:
            if id(kept) not in self._stand_ins:
                self._stand_ins[id(kept)] = _cloned(kept)
            tensor = self._stand_ins[id(kept)]
            tensor.grad = None
            tensor.data.copy_(kept)  # An earlier run may have written to it.
            fetched(tensor)
            return tensor

        return self.repeating(_copying(stand_in))


def _copying(change: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def copied(value: Any) -> Any:
        with plainly():
            return _rebuilt(value, change)

    return copied


def _cloned(tensor: Any) -> Any:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _rebuilt(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a batch, which a step may well change in place, with `change` of each tensor."""
    if is_plain(value):
        return change(value)
    if type(value) is np.ndarray:
        return value.copy()
    if type(value) in (list, tuple):
        return type(value)([_rebuilt(each, change) for each in value])
    if isinstance(value, MutableMapping):
        twin = copy.copy(value)
        twin.update({key: _rebuilt(each, change) for key, each in value.items()})
        return twin
    parts: Mapping[str, Any] = nests.leaves(value)
    if "" in parts:
        return value
    return nests.replaced(value, {path: _rebuilt(each, change) for path, each in parts.items()})
