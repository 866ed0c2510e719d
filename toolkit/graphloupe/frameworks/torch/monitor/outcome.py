"""The results of a watched PyTorch call, wherever it has put them.

What it returns in a plain nest is a result, whatever it holds. Any other value is one only if it
is not there on purpose, as a mask's Inf is, or a NaN in the data that is merely passed on.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from graphloupe.frameworks.common.outcome import Logs, values_in
from graphloupe.frameworks.common.reachable import PLAIN, is_users_class
from graphloupe.frameworks.torch import compat, nests
from graphloupe.frameworks.torch.arrays import is_plain
from graphloupe.frameworks.torch.monitor.peaks import peaks
from graphloupe.frameworks.torch.monitor.snapshot import Snapshot
from graphloupe.frameworks.torch.trace.observer import plainly

_MACHINERY = (torch.nn.Module, torch.optim.Optimizer)


def results_of(result: Any, before: Snapshot, logs: Logs | None = None) -> dict[str, Any]:
    """Each by its path. A call that gives no floats and trains nothing has what it stores."""
    leaves, old = nests.leaves(result), before.reach.seen
    objects = [(path, each) for path, each in leaves.items() if _may_hold_values(each)]
    others = dict(values_in(objects, torch.Tensor, _is_record, old))
    if not any(map(_holds_floats, [*leaves.values(), *others.values()])):
        with plainly():
            roots = [*objects, *(() if before.has_trained() else before.stored(logs))]
        others = dict(values_in(roots, torch.Tensor, _is_data, old))
    if not others:
        return leaves
    with plainly():
        meant = set(_meant(others, before))
    return leaves | {path: each for path, each in others.items() if path not in meant}


def _may_hold_values(leaf: Any) -> bool:
    return type(leaf) not in PLAIN and not isinstance(leaf, torch.Tensor | np.ndarray | np.generic)


def _is_data(kind: type) -> bool:
    return not issubclass(kind, _MACHINERY)


def _is_record(kind: type) -> bool:
    """A library's other objects are left shut, since a cache may hold memory that is not in use."""
    is_distribution = issubclass(kind, torch.distributions.Distribution)
    return is_distribution or (_is_data(kind) and is_users_class(kind))


def _holds_floats(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return bool(value.is_floating_point() or value.is_complex())
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "biuOSU"
    return isinstance(value, float | complex | np.inexact)


def _meant(values: Mapping[str, Any], before: Snapshot) -> Iterator[str]:
    """The paths of the masks, and of the copies and parts of the call's data."""
    found = peaks(values.values())
    for path, value in values.items():
        peak = found.get(id(value), 0)
        if math.isfinite(peak) or not np.ndim(value):
            continue
        data = (tensor for _, tensor in before.reach.tensors if not before.copies.changed(tensor))
        if math.isinf(peak) or any(_repeats(value, each) for each in data):
            yield path


def _repeats(value: Any, given: Any) -> bool:
    """Whether an array or a tensor is a view or a copy of another tensor."""
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(value.astype(complex if value.dtype.kind == "c" else float))
    if not (is_plain(value) and is_plain(given)):
        return False
    if compat.storage_id(value) == compat.storage_id(given):
        return True
    if value.numel() != given.numel() or value.is_complex() != given.is_complex():
        return False
    alike = value.to(given.device, given.dtype).reshape(given.shape)
    return _holds_floats(given) and torch.allclose(alike, given, rtol=0, atol=0, equal_nan=True)
