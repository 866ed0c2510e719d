"""Keeping the tensors that a step fetches for itself, and handing them to its later runs."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch

from graphloupe.frameworks.common.fetching import Ask, Fetches, seen_next
from graphloupe.frameworks.torch import compat
from graphloupe.frameworks.torch.arrays import is_plain
from graphloupe.frameworks.torch.monitor import interception
from graphloupe.frameworks.torch.monitor.actions import RandomState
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

    def is_data(self, leaf: Any) -> bool:
        with plainly():
            return not is_plain(leaf) or (leaf.is_leaf and not isinstance(leaf, torch.nn.Parameter))

    def bytes_to_copy(self, leaf: Any) -> int:
        with plainly():
            return leaf.nbytes if is_plain(leaf) or type(leaf) is np.ndarray else 0

    def random_state(self) -> RandomState:
        with plainly():
            return RandomState.now()

    @compat.never_compiled
    def unobserved(self, ask: Ask, source: Any, fetch: Callable[[], Any]) -> Any:
        """`torch.compile` sees the source's work as it would unwatched, and none of the copying."""
        compiler = compat.set_frame_compiler(None)
        try:
            with interception.suspended():
                return ask(source, partial(_compiled_by, compiler, fetch))
        finally:
            compat.set_frame_compiler(compiler)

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


@compat.never_compiled
def _compiled_by(compiler: Any, function: Callable[[], Any]) -> Any:
    outer = compat.set_frame_compiler(compiler)
    try:
        return function()
    finally:
        compat.set_frame_compiler(outer)


def _copying(change: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """What to keep or give of a batch's leaf, which a step may well change in place."""

    def copied(leaf: Any) -> Any:
        with plainly():
            if is_plain(leaf):
                return change(leaf)
        return leaf.copy() if type(leaf) is np.ndarray else leaf

    return copied


def _cloned(tensor: Any) -> Any:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)
