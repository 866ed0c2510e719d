"""Keeping an object that a module is given, or a line's variables, for a repeat of the call.

What is kept holds no activation, as each tensor gives way to the note of where it came from.
"""

from __future__ import annotations

import contextlib
import functools
import linecache
import re
from collections import OrderedDict
from collections.abc import Callable, Sequence
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch

from graphloupe.frameworks.common.reachable import is_unrelated
from graphloupe.frameworks.torch.monitor.actions import Given, Glimpse, Operand
from graphloupe.frameworks.torch.monitor.census import locals_of
from graphloupe.ir.provenance import position_of

_PLAIN = (ModuleType, int, float, str, type(None), torch.Size, torch.dtype, torch.device)
_MOST_ITEMS = 32
_MOST_PARTS = 256


class NotKeptError(Exception):
    """A value has a part that cannot be kept, or be made again."""


class KeptObject:
    """An argument of a module that is no nest, with an `Operand` for each tensor in it."""

    def __init__(self, original: Any, parts: Any, operands: Sequence[Operand]) -> None:
        self.parts = parts
        self._tensors = [each.tensor for each in operands if isinstance(each, Given)]
        self._original = original if len(self._tensors) == len(operands) else None

    def unchanged(self) -> Any:
        """The object itself, whose identity may matter, if it still holds just the same data."""
        found: list[Any] = []
        try:
            with_parts(self._original, found.append)
        except NotKeptError:
            return None
        tensors = [id(each) for each in found if issubclass(type(each), torch.Tensor)]
        return self._original if tensors == list(map(id, self._tensors)) else None


def variables_at(frame: FrameType, change: Callable[[Any], Any]) -> dict[str, Any]:
    """The local variables that the running expression names, each as `with_parts` gives it.

    The ops of a library's Python do not show what the user's line gave to it.
    """
    variables, kept = locals_of(frame), {}
    for name in _words_at(frame.f_code, frame.f_lasti) & variables.keys():
        with contextlib.suppress(Exception):  # Whatever it is, the loop must go on.
            kept[name] = with_parts(variables[name], change)
    return kept


def with_parts(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a small nest or object, with `change` of each part that is not constant."""
    return _twin(value, change, {})


def _twin(part: Any, change: Callable[[Any], Any], twins: dict[int, Any]) -> Any:
    """`twins` has the copies that have been made, so that what was shared still is."""
    kind = type(part)
    if issubclass(kind, torch.Tensor):
        return change(part)
    if id(part) in twins:
        return twins[id(part)]
    if len(twins) > _MOST_PARTS:
        raise NotKeptError
    if kind in (list, tuple) and len(part) <= _MOST_ITEMS:
        new = twins[id(part)] = kind([_twin(each, change, twins) for each in part])
    elif issubclass(kind, dict) and len(part) <= _MOST_ITEMS:
        base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
        new = twins[id(part)] = base.__new__(kind)  # None of a subclass's own code runs.
        for key, each in base.items(part):
            base.__setitem__(new, key, _twin(each, change, twins))
        if kind.__dictoffset__:
            _copy_attributes(part, new, change, twins)
    elif _is_record(part):
        new = twins[id(part)] = object.__new__(kind)
        _copy_attributes(part, new, change, twins)
    else:
        new = twins[id(part)] = part if is_constant(part) else change(part)
    return new


def _copy_attributes(
    old: Any, new: Any, change: Callable[[Any], Any], twins: dict[int, Any]
) -> None:
    vars(new).update({key: _twin(each, change, twins) for key, each in vars(old).items()})


def _is_record(value: Any) -> bool:
    """Whether an object is no more than its attributes, as a distribution or a graph's batch is."""
    kind: Any = type(value)
    if issubclass(kind, torch.distributions.Transform):
        return True
    is_data = not (callable(value) or is_unrelated(kind) or issubclass(kind, Operand | Glimpse))
    is_bare = kind.__new__ is object.__new__ and not hasattr(kind, "__del__")
    return is_data and is_bare and bool(kind.__dictoffset__) and 0 < len(vars(value)) <= _MOST_ITEMS


def is_constant(value: Any) -> bool:
    """Whether a value is of no one call. Any other object may hold a call's tensors."""
    return issubclass(type(value), _PLAIN) or callable(value)


@functools.lru_cache(1024)
def _words_at(code: CodeType, offset: int) -> frozenset[str]:
    first, last, _, _ = position_of(code, offset)
    lines = linecache.getlines(code.co_filename)[(first or 1) - 1 : last]
    return frozenset(re.findall(r"\w+", "".join(lines)))
