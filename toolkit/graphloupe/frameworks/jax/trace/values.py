"""A JAX array as a `Value`. Only what is asked for leaves its device."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from graphloupe.frameworks.jax.arrays import carrier, to_host
from graphloupe.frameworks.jax.meshes import NO_MESHES, untyped
from graphloupe.record.notation import Array, DType, Index
from graphloupe.record.values import EXPONENT_BINS, HostValue, Stats, Value, Window

_SLAB = 1 << 22
"""The most elements that are brought to the host at once, for a question about all of them."""


def value_of(array: Any) -> Value:
    """An array in its carrier. On the CPU, NumPy reads JAX's own buffer."""
    on_device = isinstance(array, jax.Array) and not is_on_host(array)
    if on_device and array.size > 1 and carrier(array.dtype).kind == "plain":
        return DeviceValue(array)
    return HostValue(to_host(array))


def is_finite(array: Any) -> bool:
    value = value_of(array)
    return value.next_bad() is None if isinstance(value, HostValue) else value.stats().finite


def is_on_host(array: Any) -> bool:
    """Whether an array lies in the memory of one CPU device."""
    first, *others = array.devices()
    return first.platform == "cpu" and not others


def _summarised(array: Any) -> tuple[Any, Any]:
    wide = array.astype(array.dtype if array.dtype == np.float64 else jnp.float32)
    finite = jnp.isfinite(wide)
    tests = jnp.isnan(wide), wide == jnp.inf, wide == -jnp.inf, wide == 0
    low, high = jnp.where(finite, wide, jnp.inf).min(), jnp.where(finite, wide, -jnp.inf).max()
    share = jnp.where(finite, wide / array.size, 0).sum()
    return jnp.stack([test.sum() for test in tests]), jnp.stack([low, high, share])


_summary = jax.jit(_summarised)


class DeviceValue:
    """A `Value` over an array on an accelerator, or spread over several devices."""

    def __init__(self, array: Any) -> None:
        self._array = untyped(array)

    @property
    def shape(self) -> Index:
        return tuple(self._array.shape)

    @property
    def dtype(self) -> DType:
        return carrier(self._array.dtype).dtype

    def numpy(self) -> Array:
        return to_host(self._array)

    @NO_MESHES.in_force()
    def element(self, index: Index) -> Any:
        return to_host(self._array[index])[()]

    @NO_MESHES.in_force()
    def take(self, positions: Array) -> Array:
        return to_host(self._array[np.unravel_index(positions, self.shape)])

    @NO_MESHES.in_force()
    def stats(self) -> Stats:
        counts, numbers = jax.device_get(_summary(self._array))
        size, (nan, posinf, neginf, zeros) = self._array.size, counts.tolist()
        low, high, share = numbers.tolist()
        if finite := size - nan - posinf - neginf:
            return Stats(size, nan, posinf, neginf, zeros, low, high, share * (size / finite))
        return Stats(size, nan, posinf, neginf, zeros, None, None, None)

    @NO_MESHES.in_force()
    def exponents(self) -> Array:
        flat, counts = self._array.reshape(-1), np.zeros(EXPONENT_BINS, np.int64)
        for start in range(0, flat.size, _SLAB):
            counts += HostValue(to_host(flat[start : start + _SLAB])).exponents()
        return counts

    @NO_MESHES.in_force()
    def tile(self, window: Window) -> Array:
        part = self._array[tuple(map(slice, window.start, window.stop))]
        rows = window.block[0] * max(1, _SLAB // max(1, part[:1].size * window.block[0]))
        tiles = []
        for start in range(0, len(part) or 1, rows):
            slab = to_host(part[start : start + rows])
            tiles.append(HostValue(slab).tile(Window((0,) * slab.ndim, slab.shape, window.block)))
        return np.concatenate(tiles)

    @NO_MESHES.in_force()
    def next_bad(
        self, after: int = -1, *, backwards: bool = False, nan_only: bool = False
    ) -> int | None:
        flat = self._array.reshape(-1)
        bad = jnp.isnan(flat) if nan_only else ~jnp.isfinite(flat)
        if backwards:
            bad, after = bad[::-1], flat.size - 1 - after
        for candidates in (bad & (jnp.arange(flat.size) > after), bad):
            if candidates.any():
                found = int(candidates.argmax())
                return flat.size - 1 - found if backwards else found
        return None
