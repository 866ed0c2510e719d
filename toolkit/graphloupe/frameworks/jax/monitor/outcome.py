"""The values of a watched JAX call that lie outside the pytree that it returns and its state.

Such a value is a result only if it is not there on purpose, as a mask's Inf is, or a NaN in the
data that is merely passed on.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from graphloupe.frameworks.common.outcome import Logs, is_on_purpose, values_in
from graphloupe.frameworks.common.reachable import PLAIN, Found, is_users_class
from graphloupe.frameworks.jax.nests import named_leaves
from graphloupe.frameworks.jax.trace.state import State
from graphloupe.frameworks.jax.trace.titles import as_returned, returned_names
from graphloupe.frameworks.jax.trace.values import value_of

_ARRAYS: Any = (jax.Array, jax.core.Tracer)
_VALUES = (jax.Array, np.ndarray, np.generic)


class Outcome:
    """Made as a run of the step begins, from the `state` that it begins in."""

    def __init__(self, step: Callable[..., Any], state: State) -> None:
        self._step, self._state = step, state
        self._logs = Logs(state, state.queues)

    def others(
        self,
        result: Any,
        written: Sequence[Any],
        old: Container[int],
        arrays: Callable[[], Found] = tuple,
    ) -> dict[str, Any]:
        """Each by its title. A call that gives no floats and trains nothing has what it stores.

        `written` is its new state, and `arrays` gives what it wrote to NumPy's.
        """
        leaves = jax.tree.leaves(result)
        objects = list(self._objects(result)) if any(map(_may_hold_values, leaves)) else []
        found = _floats_in(objects, is_users_class, old)
        if found or any(map(_holds_floats, [*leaves, *jax.tree.leaves(written)])):
            return found
        stored = [(slot.name, slot.get()) for slot in self._state.moved()]
        if self._state.is_alone:  # Another thread may be filling a list with data.
            stored += [*self._logs.appended(), *arrays()]
        return _floats_in([*objects, *stored], lambda kind: True, old)

    def _objects(self, result: Any) -> Iterator[tuple[str, Any]]:
        returned = returned_names(self._step)
        for path, leaf in named_leaves("", result):
            if _may_hold_values(leaf):
                yield as_returned(returned, path) or f"output{path}", leaf


def meant(values: Found, data: Callable[[], Iterable[Any]]) -> list[str]:
    """The titles of those values, none of them finite, that are so on purpose."""

    @functools.cache
    def lacks_data() -> bool:
        return any(_has_nan(each) for each in data() if _holds_floats(each))

    return [
        title
        for title, value in values
        if is_on_purpose(title, value, has_nan=_has_nan(value), lacks_data=lacks_data)
    ]


def _has_nan(value: Any) -> bool:
    return bool(value_of(value).stats().nan) if np.ndim(value) else math.isnan(abs(value))


def _floats_in(roots: Found, opens: Callable[[type], bool], old: Container[int]) -> dict[str, Any]:
    found = values_in(roots, _ARRAYS, opens, old)
    return {title: value for title, value in found if _holds_floats(value)}


def _may_hold_values(leaf: Any) -> bool:
    return type(leaf) not in PLAIN and not isinstance(leaf, _VALUES)


def _holds_floats(value: Any) -> bool:
    if isinstance(value, _VALUES):
        return bool(jnp.issubdtype(value.dtype, jnp.inexact))
    return isinstance(value, float)
