"""Looking at a tensor where it lives. Only summaries and chosen elements go to the host."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from graphloupe.frameworks.torch import compat
from graphloupe.frameworks.torch.arrays import DTYPES, carried, is_plain, to_host
from graphloupe.frameworks.torch.trace.limits import memory_errors
from graphloupe.record.notation import Array, DType, Index
from graphloupe.record.values import EXPONENT_BINS, LOWEST_EXPONENT, Stats, Window

_CHUNK_ON_HOST = 1 << 18
"""Few enough elements to stay in the cache between passes."""
CHUNK_ON_CARD = 1 << 24
"""As many as float32 can count."""
_SMALL = 4096
_QUICK = (torch.float32, torch.float64)


def dense(tensor: Any) -> Any:
    """A plain tensor of real numbers with this one's values."""
    if tensor.is_nested:
        tensor = tensor.detach().contiguous().values().reshape(-1)
    elif not is_plain(tensor):
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense().resolve_neg()
    return carried(tensor)


def measure(tensor: Any) -> Stats:
    """A tensor's statistics, in little memory, and with one wait for each chunk that is finite."""
    if tensor.dtype in _QUICK and is_plain(tensor) and tensor.is_cpu:
        if 1 < tensor.numel() <= _SMALL and not compat.is_lazy_zero(tensor):
            return _measured(tensor.detach())
    elif tensor.layout != torch.strided and not tensor.is_mkldnn:
        merged = tensor.detach().coalesce() if tensor.is_sparse else tensor
        stored = measure(compat.stored_values(merged))
        absent = tensor.numel() * (1 + tensor.is_complex()) - stored.size
        return _joined([stored, _repeated(0.0, absent)])
    tensor = dense(tensor)
    size = tensor.numel()
    if size <= 1:
        return _repeated(float(tensor) if size else 0.0, size)
    if size <= _CHUNK_ON_HOST:
        return _measured(widened(tensor))
    distinct = _distinct(tensor)
    found = _joined([_measured(chunk) for chunk in _chunks(distinct)])
    return scaled(found, size // distinct.numel())


def is_finite(tensor: Any) -> bool:
    """Whether every element is, from one pass."""
    tensor = dense(tensor)
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    return all(map(math.isfinite, torch.stack(tensor.aminmax()).tolist()))


def scaled(stats: Stats, times: int) -> Stats:
    """The statistics of a tensor that holds each of those elements so many times."""
    counts = (stats.size, stats.nan, stats.posinf, stats.neginf, stats.zeros)
    size, nan, posinf, neginf, zeros = (count * times for count in counts)
    return Stats(size, nan, posinf, neginf, zeros, stats.min, stats.max, stats.mean)


def _repeated(value: float, size: int) -> Stats:
    finite = value if size and math.isfinite(value) else None
    kinds = (math.isnan(value), value == math.inf, value == -math.inf, value == 0)
    nan, posinf, neginf, zeros = (size * kind for kind in kinds)
    return Stats(size, nan, posinf, neginf, zeros, finite, finite, finite)


def _distinct(tensor: Any) -> Any:
    """Each element of memory once, in the order of memory."""
    if tensor.is_contiguous():
        return tensor
    axes = [
        (stride, size)
        for stride, size in zip(tensor.stride(), tensor.shape, strict=True)
        if stride and size > 1
    ]
    axes.sort(reverse=True)
    return tensor.as_strided([size for _, size in axes], [stride for stride, _ in axes])


def _chunks(tensor: Any) -> Iterator[Any]:
    """The elements in order, as flat runs in a float dtype that PyTorch is quick at."""
    most = _CHUNK_ON_HOST * torch.get_num_threads() if tensor.is_cpu else CHUNK_ON_CARD
    most = min(most, CHUNK_ON_CARD)
    if tensor.numel() <= most:
        yield widened(tensor).reshape(-1)
    elif tensor.is_contiguous():
        yield from map(widened, tensor.view(-1).split(most))
    else:
        rows = most // tensor[0].numel()
        for part in tensor.split(rows) if rows else tensor.unbind():
            yield from _chunks(part)


def widened(tensor: Any) -> Any:
    """The tensor in float32, or in float64 if that would lose digits."""
    narrow = tensor.element_size() <= 2 or tensor.dtype == torch.float32 or tensor.is_mps
    return tensor.float() if narrow else tensor.double()


def _measured(chunk: Any) -> Stats:
    size = chunk.numel()
    if not chunk.is_cpu:
        found = from_rough(size, torch.stack(rough_numbers(chunk)).tolist())
        return found or from_full(size, torch.stack(full_numbers(chunk)).tolist())
    if math.isfinite(total := chunk.sum().item()):
        low, high = chunk.aminmax()
        zeros = size - chunk.count_nonzero().item() if size <= _SMALL else _count(chunk, 0).item()
        return Stats(size, 0, 0, 0, int(zeros), low.item(), high.item(), total / size)
    if torch.eq(chunk, chunk, out=torch.empty_like(chunk)).sum().item() == 0:
        return _repeated(math.nan, size)
    return from_full(size, torch.stack(full_numbers(chunk)).tolist())


def _count(chunk: Any, value: float) -> Any:
    return torch.eq(chunk, value, out=torch.empty_like(chunk)).sum()  # Floats add up quicker.


def rough_numbers(chunk: Any) -> list[Any]:
    """Scalars on a widened tensor's device, which are enough if it is finite."""
    return [*chunk.aminmax(), chunk.sum(), _count(chunk, 0)]


def from_rough(size: int, numbers: Sequence[float]) -> Stats | None:
    low, high, total, zeros = numbers
    finite = math.isfinite(total)
    return Stats(size, 0, 0, 0, int(zeros), low, high, total / size) if finite else None


def full_numbers(chunk: Any) -> list[Any]:
    """As `rough_numbers`, but enough whatever it holds."""
    counts = [_count(chunk, value) for value in (math.inf, -math.inf, 0)]
    marks = torch.empty_like(chunk)
    return [
        torch.ne(chunk, chunk, out=marks).sum(),
        *counts,
        torch.nan_to_num(chunk, *[math.inf] * 3, out=marks).min(),
        torch.nan_to_num(chunk, *[-math.inf] * 3, out=marks).max(),
        # Near the top of the range a plain sum would overflow, though the mean does not.
        torch.nan_to_num(chunk, 0, 0, 0, out=marks).div_(chunk.numel()).sum(),
    ]


def from_full(size: int, numbers: Sequence[float]) -> Stats:
    nan, posinf, neginf, zeros = map(int, numbers[:4])
    low, high, share = numbers[4:]
    if not (finite := size - nan - posinf - neginf):
        return Stats(size, nan, posinf, neginf, 0, None, None, None)
    return Stats(size, nan, posinf, neginf, zeros, low, high, share * (size / finite))


def _joined(parts: list[Stats]) -> Stats:
    if len(parts) == 1:
        return parts[0]
    counts = [(each.size, each.nan, each.posinf, each.neginf, each.zeros) for each in parts]
    size, nan, posinf, neginf, zeros = map(sum, zip(*counts, strict=True))
    finite = size - nan - posinf - neginf
    low = min((each.min for each in parts if each.min is not None), default=None)
    high = max((each.max for each in parts if each.max is not None), default=None)
    shares = [p.mean * ((p.size - p.nan - p.inf) / finite) for p in parts if p.mean is not None]
    return Stats(size, nan, posinf, neginf, zeros, low, high, sum(shares) if shares else None)


class TorchValue:
    """A `Value` over a tensor on any device, whose statistics are known."""

    def __init__(self, tensor: Any, stats: Stats) -> None:
        self._tensor = dense(tensor)
        self._stats = stats
        self._array: Array | None = None
        """A view of the same memory, if that is the host's."""

    @property
    def shape(self) -> Index:
        return tuple(self._tensor.shape)

    @property
    def dtype(self) -> DType:
        return DTYPES[self._tensor.dtype]

    def numpy(self) -> Array:
        if self._array is not None:
            return self._array
        with memory_errors():
            array = to_host(self._tensor, copy=False)
        array.flags.writeable = False
        self._array = array if self._tensor.is_cpu else None
        return array

    def element(self, index: Index) -> Any:
        if self._tensor.is_cpu:
            return self.numpy()[tuple(index)]
        return to_host(self._tensor[tuple(index)])[()]

    @memory_errors()
    def take(self, positions: Array) -> Array:
        """The elements at these flat positions."""
        if self._tensor.is_cpu and self.shape:
            return np.asarray(self.numpy()[np.unravel_index(positions, self.shape)])
        places = torch.tensor(np.asarray(positions, np.int64), device=self._tensor.device)
        return to_host(self._tensor.take(places))

    def stats(self) -> Stats:
        return self._stats

    @memory_errors()
    def exponents(self) -> Array:
        counts = np.zeros(EXPONENT_BINS, np.int64)
        for chunk in _chunks(self._tensor):
            exponents = chunk[chunk.isfinite() & (chunk != 0)].frexp().exponent
            counts += to_host(exponents.sub(1 + LOWEST_EXPONENT).bincount(minlength=EXPONENT_BINS))
        return counts

    @memory_errors()
    def tile(self, window: Window) -> Array:
        part = self._tensor[tuple(map(slice, window.start, window.stop))]
        if not part.numel() or not part.ndim:
            return to_host(part).astype(np.float64).reshape(window.shape)
        # Whole blocks of the first axis at a time, so that only a slab is ever widened.
        rows = window.block[0] * max(1, _CHUNK_ON_HOST // (part[0].numel() * window.block[0]))
        slabs = [_extremes(widened(slab), window.block) for slab in part.split(rows)]
        return to_host(torch.cat(slabs)).astype(np.float64)

    @memory_errors()
    def next_bad(
        self, after: int = -1, *, backwards: bool = False, nan_only: bool = False
    ) -> int | None:
        stats = self._stats
        if not stats.nan and (nan_only or not stats.inf):
            return None
        flat = self._tensor.reshape(-1)
        split = min(max(after if backwards else after + 1, 0), stats.size)
        most = _CHUNK_ON_HOST if flat.is_cpu else CHUNK_ON_CARD
        spans = [
            (start, min(start + most, stop))
            for first, stop in ((split, stats.size), (0, split))
            for start in range(first, stop, most)
        ]
        for start, stop in reversed(spans) if backwards else spans:
            chunk = flat[start:stop]
            found = (chunk.isnan() if nan_only else ~chunk.isfinite()).nonzero()
            if len(found):
                return start + int(found[-1 if backwards else 0])
        return None


def _extremes(tensor: Any, blocks: Index) -> Any:
    """For each block, NaN if it holds one, or else its largest element by magnitude."""
    high = low = tensor
    for axis, block in enumerate(blocks):
        if block > 1:
            high = _in_blocks(high, axis, block).amax(axis + 1)
            low = _in_blocks(low, axis, block).amin(axis + 1)
    return torch.where(-low > high, low, high)


def _in_blocks(tensor: Any, axis: int, block: int) -> Any:
    """One axis as two. A short last block is filled up with its last element."""
    size = tensor.shape[axis]
    block = min(block, size)
    if size % block:
        places = torch.arange(size + -size % block, device=tensor.device)
        tensor = tensor.index_select(axis, places.clamp(max=size - 1))
    return tensor.unflatten(axis, (-1, block))
