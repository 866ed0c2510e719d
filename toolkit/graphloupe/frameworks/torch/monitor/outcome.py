"""The results of a watched PyTorch call, wherever it has put them.

What it returns in a plain nest is a result, whatever it holds. Any other value is one only if it
is not there on purpose, as a mask's Inf is, or a NaN in the data that is merely passed on.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from graphloupe.frameworks.common.outcome import Logs, is_on_purpose, values_in
from graphloupe.frameworks.common.reachable import PLAIN, is_users_class
from graphloupe.frameworks.torch import nests
from graphloupe.frameworks.torch.monitor.peaks import peaks
from graphloupe.frameworks.torch.monitor.snapshot import Snapshot
from graphloupe.frameworks.torch.trace.observer import plainly

_MACHINERY = (torch.nn.Module, torch.optim.Optimizer)


def results_of(
    result: Any, before: Snapshot, data: Callable[[], Iterable[Any]], logs: Logs | None = None
) -> dict[str, Any]:
    """Each by its path. A call that gives no floats and trains nothing has what it stores.

    `data` gives the leaves of what the call was given, or has fetched.
    """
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
        meant = set(_meant(others, before, data))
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


def _meant(
    values: Mapping[str, Any], before: Snapshot, data: Callable[[], Iterable[Any]]
) -> Iterator[str]:
    """The paths of the masks and the missing values."""

    @functools.cache
    def lacks_data() -> bool:
        # What a list holds may be an earlier call's result.
        held = (each for name, each in before.reach.tensors if "[" not in name)
        kept = (each for each in held if not before.copies.changed(each))
        return any(map(math.isnan, peaks([*data(), *kept]).values()))

    found = peaks(values.values())
    for path, value in values.items():
        peak = found.get(id(value), 0)
        has_nan, is_computed = math.isnan(peak), getattr(value, "requires_grad", False)
        if math.isfinite(peak) or (has_nan and is_computed):
            continue
        if is_on_purpose(path, value, has_nan=has_nan, lacks_data=lacks_data):
            yield path
