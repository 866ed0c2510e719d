"""Checking many tensors with a few ops, and one wait for each device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from graphloupe.frameworks.torch import compat
from graphloupe.frameworks.torch.monitor.peaks import FLOATS, euclidean_norms, reals
from graphloupe.ir.watch import Kind, Watch

_ORDINARY = (torch.Tensor, torch.nn.Parameter)


def floats_of(tensor: Any) -> Any:
    """The floats that this process holds of a tensor, as a plain tensor; None if there are none."""
    if type(tensor) not in _ORDINARY or tensor.layout is not torch.strided or tensor.is_complex():
        tensor = reals(tensor)
    if type(tensor) is torch.nn.Parameter and not tensor.untyped_storage().size():
        return None  # FSDP frees a gathered weight's memory, and reading it would crash.
    return tensor if tensor.dtype in FLOATS and not tensor.is_meta else None


@compat.without_gradients
def norms(tensors: Sequence[Any], scalars: Sequence[Any] = ()) -> list[float]:
    """Each tensor's Euclidean norm, which bounds its elements; then each scalar's value.

    A norm is not finite if an element is not, and may overflow by itself: `kinds_in` tells which.
    """
    groups: dict[tuple[Any, Any, bool], tuple[list[int], list[Any]]] = {}
    for at, tensor in enumerate((*tensors, *scalars)):
        if (floats := floats_of(tensor)) is not None:
            key = floats.device, floats.dtype, at >= len(tensors)
            places, members = groups.get(key) or groups.setdefault(key, ([], []))
            places.append(at)
            members.append(floats)
    by_device: dict[Any, tuple[list[int], list[Any]]] = {}
    found = [0.0] * (len(tensors) + len(scalars))
    for (device, _, whole), (places, members) in groups.items():
        if whole:
            members = [each.reshape(()) if each.ndim else each for each in members]
        all_places, vectors = by_device.setdefault(device, ([], []))
        all_places += places
        vectors.append(torch.stack(members) if whole else euclidean_norms(members))
    joined = [(places, torch.cat(vectors)) for places, vectors in by_device.values()]
    for places, vector in joined:
        for at, value in zip(places, vector.tolist(), strict=True):
            found[at] = value
    return found


def doubt_above(watch: Watch) -> float:
    """The norm above which a tensor needs a closer look. A 16-bit norm may be rounded down."""
    return math.inf if watch.big is None else 0.99 * watch.big


def kinds_in(tensor: Any, watch: Watch, before: Any = None) -> list[Kind]:
    """What a watch objects to in a tensor, but for the elements that are as they were `before`."""
    if (floats := floats_of(tensor)) is None:
        return []
    floats = floats.detach()
    if before is not None and (old := floats_of(before)).shape == floats.shape:
        floats = floats[(floats != old) & ~(floats.isnan() & old.isnan())]
    seen: dict[Kind, Any] = {
        "NaN": watch.nan and floats.isnan().any(),
        "Inf": watch.inf and floats.isinf().any(),
        "a large value": watch.big and (floats.isfinite() & (floats.abs() > watch.big)).any(),
    }
    return [kind for kind, present in seen.items() if present]
