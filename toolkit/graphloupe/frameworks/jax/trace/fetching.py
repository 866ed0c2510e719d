"""Keeping the batches that a JAX step fetches for itself, since its Python runs several times."""

from __future__ import annotations

import copy
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np

from graphloupe.frameworks.common.fetching import Fetches
from graphloupe.frameworks.common.reachable import Reachable
from graphloupe.monitor.host_state import HostState


class JaxFetches(Fetches):
    def __init__(self, reach: Reachable) -> None:
        super().__init__(reach, reach.seen.values())
        self._generators = reach.host_generators

    def is_data(self, value: Any) -> bool:
        return not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves_of(value))

    def random_state(self) -> HostState:
        return HostState((), self._generators, ())

    def during_a_run(self) -> AbstractContextManager[None]:
        """The first run that fetches anything keeps it, and later ones are given that again."""
        if self:
            return self.repeating(lambda value: _copied(value, (np.ndarray,)))
        return self.keeping(lambda value: _copied(value, (np.ndarray, jax.Array)))


def leaves_of(value: Any) -> list[Any]:
    try:
        return jax.tree.leaves(value)
    except (TypeError, ValueError):  # A dict whose keys do not sort is no pytree.
        return []


def _copied(value: Any, kinds: Any) -> Any:
    """A step may write to a batch's NumPy arrays, and the real call may donate JAX's."""
    if not leaves_of(value):
        return copy.copy(value)
    return jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, kinds) else leaf, value)
