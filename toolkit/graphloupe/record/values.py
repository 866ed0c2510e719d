"""Looking at one tensor: statistics, tiles and histograms. No summary ever hides a NaN."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from graphloupe.record.notation import Array, DType, Index, number

Health = Literal["finite", "born", "inherited", "harmless"]

LOWEST_EXPONENT = -1074
EXPONENT_BINS = 1024 - LOWEST_EXPONENT
_CHUNK = 1 << 18


@dataclass(frozen=True, slots=True)
class Stats:
    """Counts of the special values; `min`, `max` and `mean` are over the finite ones, or None."""

    size: int
    nan: int
    posinf: int
    neginf: int
    zeros: int
    min: float | None
    max: float | None
    mean: float | None

    @property
    def inf(self) -> int:
        return self.posinf + self.neginf

    @property
    def finite(self) -> bool:
        return not (self.nan or self.inf)

    @property
    def extremes(self) -> Array:
        """The least and the greatest finite element, and one of each other kind that is there."""
        kinds = (self.nan, math.nan), (self.posinf, math.inf), (self.neginf, -math.inf)
        return np.array([self.min or 0.0, self.max or 0.0, *(x for count, x in kinds if count)])

    def __str__(self) -> str:
        counts = {"NaN": self.nan, "+Inf": self.posinf, "−Inf": self.neginf, "zero": self.zeros}
        parts = [f"{count:,} {kind}" for kind, count in counts.items() if count]
        if self.min is not None:
            parts.append(f"{number(self.min)} to {number(self.max)}, mean {number(self.mean)}")
        return f"{self.size:,} in all" + "".join(f"; {part}" for part in parts)


@dataclass(frozen=True, slots=True)
class Window:
    """The part of a tensor that a tile shows: `start` to `stop`, in blocks, along each axis.

    An axis that is held at one index has `stop = start + 1`. One whose `block` spans its whole
    range is reduced away, so that a NaN anywhere along it still shows.
    """

    start: Index
    stop: Index
    block: Index

    @property
    def shape(self) -> Index:
        spans = zip(self.start, self.stop, self.block, strict=True)
        return tuple(-((start - stop) // block) for start, stop, block in spans)


class Value(Protocol):
    """A tensor that stays where it lives. Only `numpy` copies the whole of it."""

    @property
    def shape(self) -> Index: ...

    @property
    def dtype(self) -> DType: ...

    def numpy(self) -> Array:
        """The whole tensor on the host. It may be shared: do not write to it."""

    def element(self, index: Index) -> Any:
        """One element, exactly, as a NumPy scalar."""

    def take(self, positions: Array) -> Array:
        """The elements at some flat positions, on the host."""

    def stats(self) -> Stats: ...

    def exponents(self) -> Array:
        """Counts of the finite non-zero elements, by floor(log2 |x|) − LOWEST_EXPONENT."""

    def tile(self, window: Window) -> Array:
        """float64 of `window.shape`: NaN for a block with a NaN, else its largest by magnitude.

        Between two elements of equal magnitude the positive one wins.
        """

    def next_bad(
        self, after: int = -1, *, backwards: bool = False, nan_only: bool = False
    ) -> int | None:
        """The flat position of the next non-finite element past `after`, wrapping round."""


class HostValue:
    """A `Value` over a NumPy array. It works in chunks, so it needs little memory of its own."""

    def __init__(self, array: Array) -> None:
        self._array = array

    @property
    def shape(self) -> Index:
        return self._array.shape

    @property
    def dtype(self) -> DType:
        return self._array.dtype

    def numpy(self) -> Array:
        return self._array

    def element(self, index: Index) -> Any:
        return self._array[index]

    def take(self, positions: Array) -> Array:
        return self._array.flat[np.asarray(positions, np.intp)]

    def _chunk(self, start: int, stop: int) -> Array:
        array = self._array
        flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
        return _widened(flat[start:stop])

    def _chunks(self) -> Any:
        return (self._chunk(start, start + _CHUNK) for start in range(0, self._array.size, _CHUNK))

    def stats(self) -> Stats:
        size = self._array.size
        nan = posinf = neginf = zeros = 0
        low, high, share = math.inf, -math.inf, 0.0
        with np.errstate(all="ignore"):
            for chunk in self._chunks():
                least, most = float(chunk.min()), float(chunk.max())
                if math.isnan(least):
                    nan += (here := int(np.count_nonzero(np.isnan(chunk))))
                    if here == chunk.size:
                        continue
                if not (least > 0 or most < 0):
                    zeros += int(np.count_nonzero(chunk == 0))
                if not (math.isfinite(least) and math.isfinite(most)):
                    posinf += int(np.count_nonzero(chunk == np.inf))
                    neginf += int(np.count_nonzero(chunk == -np.inf))
                    chunk = chunk[np.isfinite(chunk)]
                    if not chunk.size:
                        continue
                    least, most = float(chunk.min()), float(chunk.max())
                low, high = min(low, least), max(high, most)
                # Near the top of the range a plain sum would overflow, though the mean does not.
                huge = max(-least, most) > 1e30
                share += float((chunk / np.float64(size)).sum() if huge else chunk.sum()) / (
                    1 if huge else size
                )
        if finite := size - nan - posinf - neginf:
            return Stats(size, nan, posinf, neginf, zeros, low, high, share * (size / finite))
        return Stats(size, nan, posinf, neginf, zeros, None, None, None)

    def exponents(self) -> Array:
        counts = np.zeros(EXPONENT_BINS, np.int64)
        for chunk in self._chunks():
            _, exponent = np.frexp(chunk[np.isfinite(chunk) & (chunk != 0)])
            counts += np.bincount(exponent - 1 - LOWEST_EXPONENT, minlength=EXPONENT_BINS)
        return counts

    def tile(self, window: Window) -> Array:
        region: tuple[Any, ...] = (*map(slice, window.start, window.stop), ...)
        part = self._array[region]
        if part.size == 0 or part.ndim == 0:
            return part.astype(np.float64).reshape(window.shape)
        # Whole blocks of the first axis at a time, so that only a slab is ever widened.
        rows = window.block[0] * max(1, _CHUNK // (part[:1].size * window.block[0]))
        slabs = [part[start : start + rows] for start in range(0, len(part), rows)]
        return np.concatenate([_extremes(_widened(slab), window.block) for slab in slabs])

    def next_bad(
        self, after: int = -1, *, backwards: bool = False, nan_only: bool = False
    ) -> int | None:
        size = self._array.size
        split = min(max(after if backwards else after + 1, 0), size)
        spans = [
            (start, min(start + _CHUNK, stop))
            for first, stop in ((split, size), (0, split))
            for start in range(first, stop, _CHUNK)
        ]
        for start, stop in reversed(spans) if backwards else spans:
            chunk = self._chunk(start, stop)
            found = np.flatnonzero(np.isnan(chunk) if nan_only else ~np.isfinite(chunk))
            if found.size:
                return start + int(found[-1 if backwards else 0])
        return None


def _widened(array: Array) -> Array:
    """The same numbers in a float type that NumPy is quick at."""
    narrow = array.dtype.itemsize <= 2 or array.dtype == np.float32
    with np.errstate(invalid="ignore"):
        return array.astype(np.float32 if narrow else np.float64, copy=False)


def _extremes(array: Array, blocks: Sequence[int]) -> Array:
    high = low = array
    with np.errstate(invalid="ignore"):
        for axis, block in enumerate(blocks):
            if block > 1:
                starts = np.arange(0, array.shape[axis], block)
                high = np.maximum.reduceat(high, starts, axis)
                low = np.minimum.reduceat(low, starts, axis)
        return np.where(-low > high, low, high).astype(np.float64)
