"""Keeping the batches that a JAX step fetches for itself, since its Python runs several times."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import jax
import numpy as np

from graphloupe.frameworks.common.fetching import Ask, Fetches
from graphloupe.frameworks.common.reachable import Reachable
from graphloupe.monitor.host_state import HostState


class JaxFetches(Fetches):
    def __init__(self, reach: Reachable) -> None:
        super().__init__(reach, reach.seen.values())
        self._generators = reach.host_generators
        self._is_tracing = False

    def is_data(self, leaf: Any) -> bool:
        return not any(isinstance(each, jax.core.Tracer) for each in leaves_of(leaf))

    def bytes_to_copy(self, leaf: Any) -> int:
        arrays = (each for each in leaves_of(leaf) if isinstance(each, np.ndarray | jax.Array))
        return sum(each.size * each.dtype.itemsize for each in arrays)

    def gave(self, array: Any) -> bool:
        """Whether an array with these elements was fetched."""
        for each in leaves_of(self.leaves()):
            if isinstance(each, np.ndarray | jax.Array) and each.shape == np.shape(array):
                is_alike = getattr(each.dtype, "kind", None) == getattr(array.dtype, "kind", "")
                with np.errstate(all="ignore"):
                    if is_alike and _bits(each, array.dtype) == _bits(array, array.dtype):
                        return True
        return False

    def random_state(self) -> HostState:
        return HostState((), self._generators, ())

    def unobserved(self, ask: Ask, source: Any, fetch: Callable[[], Any]) -> Any:
        """A trace of ours leaves no tracer in a source, such as a generator that splits a key."""
        return ask(source, partial(_untraced, fetch) if self._is_tracing else fetch)

    def during_a_run(self, *, tracing: bool) -> AbstractContextManager[None]:
        """The first run that fetches anything keeps it, and later ones are given that again."""
        self._is_tracing = tracing
        if self:
            return self.repeating(partial(_copied, (np.ndarray,)))
        return self.keeping(partial(_copied, (np.ndarray, jax.Array)))


def leaves_of(value: Any) -> list[Any]:
    try:
        return jax.tree.leaves(value)
    except (TypeError, ValueError):  # A dict whose keys do not sort is no pytree.
        return []


def _bits(array: Any, dtype: Any) -> bytes:
    return np.asarray(array, dtype).tobytes()


def _untraced(function: Callable[[], Any]) -> Any:
    with jax.ensure_compile_time_eval():
        return function()


def _copied(kinds: Any, leaf: Any) -> Any:
    """A step may write to a batch's NumPy arrays, and the real call may donate JAX's."""
    if not any(isinstance(each, kinds) for each in leaves_of(leaf)):
        return leaf
    return jax.tree.map(lambda x: _untraced(x.copy) if isinstance(x, kinds) else x, leaf)
