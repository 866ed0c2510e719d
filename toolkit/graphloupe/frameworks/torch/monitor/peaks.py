"""The largest magnitude in each of many tensors, with few kernels and few waits for a device."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch

from graphloupe.frameworks.torch import compat
from graphloupe.frameworks.torch.arrays import is_plain
from graphloupe.monitor.host_state import host_peak

FLOATS = frozenset((torch.float32, torch.bfloat16, torch.float16, torch.float64))
_SMALL = 4096
_Size = Literal["scalar", "small", "large"]


def peaks(values: Iterable[Any]) -> dict[int, float]:
    """By id, for each value that holds floats: a scalar itself, or else its largest magnitude.

    It is NaN for one that holds a NaN.
    """
    return _measured(values, roughly=False)[0]


@compat.without_gradients
def _measured(values: Iterable[Any], *, roughly: bool) -> tuple[dict[int, float], dict[int, Any]]:
    """The peaks by id; and the large CPU tensors, whose norms are given instead if `roughly`."""
    found: dict[int, float] = {}
    groups: dict[tuple[Any, Any, _Size], dict[int, Any]] = {}
    by_device: dict[Any, tuple[list[int], list[Any]]] = {}
    for value in values:
        if isinstance(value, torch.Tensor):
            tensor = value if is_plain(value) and not value.is_complex() else reals(value)
            if tensor.dtype in FLOATS and (count := tensor.numel()):
                size: _Size = "large" if count > _SMALL and tensor.is_cpu else "small"
                key = tensor.device, tensor.dtype, size if tensor.ndim else "scalar"
                groups.setdefault(key, {})[id(value)] = tensor
        elif (peak := host_peak(value)) is not None:
            found[id(value)] = peak
    for (device, _, size), group in groups.items():
        keys, vectors = by_device.setdefault(device, ([], []))
        keys += group
        vectors.append(_stacked(list(group.values()), size, roughly))
    # All the kernels are launched before the first is waited for.
    launched = [(keys, torch.cat(vectors)) for keys, vectors in by_device.values()]
    for keys, vector in launched:
        found.update(zip(keys, vector.tolist(), strict=True))
    large = [group for (_, _, size), group in groups.items() if size == "large"]
    return found, {key: tensor for group in large for key, tensor in group.items()}


class Gauge:
    """`peaks` for each call of a step, in a number of ops that does not grow with its tensors.

    On a CPU, PyTorch's batched peak is ten times slower than its batched Euclidean norm. So there a
    large tensor's peak is its norm, times their ratio when both were last measured. The norm bounds
    the peak, so whatever may pass the limit is measured exactly.
    """

    def __init__(self) -> None:
        self._ratios: dict[int, float] = {}

    def forget(self) -> None:
        """Have the next call measure every peak exactly."""
        self._ratios = {}

    def peaks(
        self, values: Sequence[Any], checked: Sequence[Any], limit: float
    ) -> dict[int, float]:
        """As `peaks`. For a tensor that is only `checked`, a bound within the limit may come."""
        found, large = _measured([*values, *checked], roughly=True)
        wanted, ratios, exact = set(map(id, values)), {}, []
        for key, tensor in large.items():
            if not found[key] < 0.99 * limit or (key in wanted and key not in self._ratios):
                exact.append((key, tensor))
            elif key in wanted:
                ratios[key] = self._ratios[key]
                found[key] *= ratios[key]
        measured = peaks(tensor for _, tensor in exact) if exact else {}
        for key, tensor in exact:
            norm, found[key] = found[key], measured[id(tensor)]
            if 0 <= norm < math.inf and key in wanted:
                ratios[key] = found[key] / norm if norm else 1 / math.sqrt(tensor.numel())
        self._ratios = ratios
        return found


def not_finite(tensors: Sequence[Any]) -> list[Any]:
    """Those that hold a NaN or an Inf."""
    found = peaks(tensors)
    return [tensor for tensor in tensors if not math.isfinite(found.get(id(tensor), 0))]


def reals(tensor: Any) -> Any:
    """A plain tensor of the real numbers that this one stores; empty if they cannot be had."""
    tensor = compat.stored_values(tensor)
    if not is_plain(tensor):
        return torch.empty(0)
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _stacked(tensors: list[Any], size: _Size, roughly: bool) -> Any:
    """The peaks of tensors of one device, dtype and kind of size."""
    if size == "scalar":
        return torch.stack(tensors)
    if size == "small":
        return torch.stack(compat.foreach_norm(tensors, math.inf))
    if roughly:
        return euclidean_norms(tensors)
    ends = torch.stack([end for tensor in tensors for end in torch.aminmax(tensor)])
    return ends.view(-1, 2).abs().amax(1)


def euclidean_norms(tensors: list[Any]) -> Any:
    """A vector of the norms of tensors of one device and dtype. float16 is summed in float32."""
    wider = torch.float32 if tensors[0].dtype == torch.float16 else None
    return torch.stack(compat.foreach_norm(tensors, 2, dtype=wider))
