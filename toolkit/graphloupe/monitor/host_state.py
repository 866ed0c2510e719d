"""The state that a step keeps outside its framework: NumPy arrays, and random generators."""

from __future__ import annotations

import random
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from graphloupe.ir.dtypes import host_array
from graphloupe.record.errors import Error
from graphloupe.record.notation import Array, Index, is_float

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_BUDGET = 1 << 20
"""The bytes of arrays that are copied before each call. Larger ones are taken for data sets."""


def host_peak(value: Any) -> float | None:
    """A scalar itself, or else the largest magnitude; None if the value holds no floats.

    It serves whatever the step's own framework does not, the other framework's arrays included.
    """
    if not isinstance(value, float | complex | np.generic | np.ndarray):
        if not hasattr(type(value), "__dlpack__"):
            return None
        try:
            value = host_array(value, "a result")
        except Error:  # Its dtype is none of ours.
            return None
    array = np.asarray(value)
    if not (array.dtype.kind in "fc" or is_float(array.dtype)) or not array.size:
        return None
    is_real = not array.ndim and array.dtype.kind != "c"
    return float(array if is_real else np.abs(array).astype(float).max())


class HostState:
    """A copy of random state, of small arrays, and of those with one of the weights' `shapes`."""

    def __init__(
        self, arrays: Iterable[Array], generators: Iterable[Any], shapes: Collection[Index]
    ) -> None:
        own = [each for each in generators if not isinstance(each, random.SystemRandom)]
        self._generators = [(each, _state_of(each)) for each in (random, np.random, *own)]
        self._shapes = shapes
        self._arrays: list[tuple[Array, Array]] = []
        room = _BUDGET
        for array in sorted(arrays, key=lambda each: each.nbytes):
            if array.flags.writeable and array.dtype.kind in "fiuc":
                room -= 0 if array.shape in shapes else array.nbytes
                if room >= 0 or array.shape in shapes:
                    self._arrays.append((array, array.copy()))

    def restore(self) -> None:
        """Put everything back."""
        self._put_back(self._changed())

    def undo(self) -> None:
        """Put back the random state, and the arrays that are neither counters nor finite logs."""
        floats = [(array, copy) for array, copy in self._changed() if array.dtype.kind in "fc"]
        self._put_back(
            (array, copy)
            for array, copy in floats
            if array.shape in self._shapes or (np.isfinite(copy) & ~np.isfinite(array)).any()
        )

    def written(self) -> Iterator[tuple[Array, Array]]:
        """Each array of floats that has changed, with the elements that have."""
        for array, copy in self._changed():
            if array.dtype.kind in "fc":
                yield array, array[(array != copy) & ~(np.isnan(array) & np.isnan(copy))]

    def _changed(self) -> list[tuple[Array, Array]]:
        alike = [(array, copy) for array, copy in self._arrays if array.shape == copy.shape]
        return [(array, copy) for array, copy in alike if array.tobytes() != copy.tobytes()]

    def _put_back(self, arrays: Iterable[tuple[Array, Array]]) -> None:
        for array, copy in arrays:
            array[...] = copy
        for generator, state in self._generators:
            _set_state(generator, state)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif generator is random or isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
