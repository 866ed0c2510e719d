"""PyTorch's tensors as host arrays, and as references that keep no data alive.

A dtype that we lack is carried as one that we have: a complex number as two reals along a last
axis, and any other as the integer of its size. Only foreign nodes compute with those.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from graphloupe.frameworks.torch import compat
from graphloupe.frameworks.torch.translate.layout import Layout
from graphloupe.ir import dtypes
from graphloupe.record.notation import Array, DType, Index

DTYPES: dict[Any, DType] = {getattr(torch, dtype.name): dtype for dtype in dtypes.DTYPES}
_NESTS = (list, tuple, dict)
_ATOMS = frozenset({int, float, bool, str, type(None)})
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _carrier(dtype: Any) -> Any:
    if dtype in DTYPES:
        return dtype
    return dtype.to_real() if dtype.is_complex else _INTEGERS[dtype.itemsize]


@functools.lru_cache(maxsize=4096)
def _carried_as(shape: Index, strides: Index, offset: int, dtype: Any) -> tuple[Layout, DType]:
    if dtype.is_complex:
        shape, strides, offset = (*shape, 2), (*(2 * each for each in strides), 1), 2 * offset
    return Layout.of(shape, strides, offset), DTYPES[_carrier(dtype)]


class Ref:
    """The memory that a tensor looked at, at one moment."""

    __slots__ = (
        *("conjugate", "device", "dtype", "key", "layout"),
        *("shape", "storage", "strides", "torch_dtype"),
    )

    def __init__(self, tensor: Any) -> None:
        self.storage: int = compat.storage_id(tensor)
        self.shape: Index = tuple(tensor.size())
        self.strides: Index = tensor.stride()
        self.torch_dtype = tensor.dtype
        self.device = tensor.device
        self.conjugate: bool = tensor.is_conj()
        self.layout, self.dtype = _carried_as(
            self.shape, self.strides, tensor.storage_offset(), self.torch_dtype
        )
        self.key = Key(self.storage, self.layout, self.dtype)

    @property
    def native(self) -> bool:
        return self.torch_dtype in DTYPES

    @property
    def nbytes(self) -> int:
        return self.layout.size * self.dtype.itemsize

    @property
    def span(self) -> range:
        """The bytes of the storage from its first element to its last."""
        width = self.dtype.itemsize
        return range(self.layout.offset * width, self.layout.end * width)


class Whole(Ref):
    """A tensor that is no block of memory, such as a sparse one. Nothing else looks into it."""

    __slots__ = ("_stored",)

    def __init__(self, tensor: Any) -> None:
        self._stored: int = compat.stored_values(tensor).numel()
        self.storage = -compat.tensor_id(tensor)
        self.shape = (tensor.numel(),) if tensor.is_nested else tuple(tensor.size())
        self.torch_dtype = torch.float32 if tensor.is_quantized else tensor.dtype
        self.device, self.conjugate, self.strides = tensor.device, False, ()
        strides = tuple(math.prod(self.shape[at + 1 :]) for at in range(len(self.shape)))
        self.layout, self.dtype = _carried_as(self.shape, strides, 0, self.torch_dtype)
        self.key = Key(self.storage, self.layout, self.dtype)

    @property
    def native(self) -> bool:
        return False

    @property
    def nbytes(self) -> int:
        return int(self._stored * self.torch_dtype.itemsize)


class Key(NamedTuple):
    """Equal for two tensors that always hold the same values."""

    storage: int
    layout: Layout
    dtype: DType


def obstacle(tensor: Any) -> str | None:
    """What kind of tensor this is, if it is not a plain block of memory."""
    if tensor.is_nested:
        return "a nested tensor"
    if tensor.layout != torch.strided:
        return f"a {str(tensor.layout).removeprefix('torch.')} tensor"
    if tensor.is_quantized:
        return "a quantized tensor"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"a {type(tensor).__name__}"
    return "a lazily negated tensor" if tensor.is_neg() else None


def is_plain(value: Any) -> bool:
    """Whether this is a tensor with values in a plain block of memory."""
    if type(value) in (torch.Tensor, torch.nn.Parameter):  # The hot path.
        special = value.is_nested or value.is_quantized or value.is_meta or value.is_neg()
        return not special and value.layout is torch.strided
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return False
    return obstacle(value) is None and not value.is_meta


def runs_ahead(tensor: Any) -> bool:
    """Whether Python goes on while this tensor's device is still computing."""
    return not tensor.is_cpu


def carried(tensor: Any) -> Any:
    """A view of a plain tensor's memory in its carrier dtype."""
    if compat.is_lazy_zero(tensor):
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    tensor = tensor.detach()
    if tensor.dtype.is_complex:
        tensor = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    return tensor if tensor.dtype in DTYPES else tensor.view(_carrier(tensor.dtype))


def to_host(tensor: Any, *, copy: bool = True) -> Array:
    """The tensor's memory, in its carrier dtype. Without `copy`, a CPU tensor may share it."""
    host = carried(tensor)
    if copy or not host.is_cpu:
        host = host.to("cpu", copy=True, memory_format=torch.contiguous_format)
    if host.dtype == torch.bfloat16:
        return host.view(torch.int16).numpy().view(dtypes.BFLOAT16)
    return host.numpy()


def from_host(array: Array, like: Ref, *, copy: bool = True) -> Any:
    """A tensor with these values, and the dtype, device and order in memory of `like`.

    Without `copy`, it may share the array's memory.
    """
    array = np.array(array, order="C") if copy else np.require(array, requirements=["C", "A", "W"])
    tensor = torch.from_numpy(array.view(np.int16) if array.dtype == dtypes.BFLOAT16 else array)
    if like.torch_dtype.is_complex:
        tensor = torch.view_as_complex(tensor).to(like.device)
        return tensor.conj() if like.conjugate else tensor
    tensor = tensor.view(like.torch_dtype).to(like.device)
    if like.layout.dense and not like.layout.contiguous:
        return tensor.new_empty_strided(like.shape, like.layout.strides).copy_(tensor)
    return tensor


def mapped(change: Callable[[Any], Any], value: Any, kind: type = Ref) -> Any:
    """An op's arguments, with `change` applied to each that is a `kind`."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        pairs = value.items()
        return {k: v if type(v) in _ATOMS else mapped(change, v, kind) for k, v in pairs}
    if isinstance(value, list | tuple):
        return [each if type(each) in _ATOMS else mapped(change, each, kind) for each in value]
    return value


def flat(value: Any) -> list[Any]:
    """The leaves of an op's arguments or results, in order."""
    if not isinstance(value, _NESTS):
        return [value]
    leaves: list[Any] = []
    for each in value.values() if isinstance(value, dict) else value:
        leaves += flat(each) if type(each) not in _ATOMS and isinstance(each, _NESTS) else (each,)
    return leaves


def refs(value: Any) -> list[Ref]:
    return [each for each in flat(value) if type(each) in (Ref, Whole)]
