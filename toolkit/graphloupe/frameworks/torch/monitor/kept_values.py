"""Keeping an object that a module is given, or a line's variables, for a repeat of the call.

What is kept holds no activation, as each tensor gives way to the note of where it came from.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import linecache
import re
from collections.abc import Callable
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch

from graphloupe.frameworks.common.reachable import is_unrelated
from graphloupe.frameworks.torch.monitor.actions import Operand
from graphloupe.frameworks.torch.monitor.census import locals_of

_PLAIN = (ModuleType, int, float, str, type(None), torch.Size, torch.dtype, torch.device)
_MOST_ITEMS = 32
_MOST_PARTS = 256


class NotKeptError(Exception):
    """A value has a part that cannot be kept, or be made again."""


class KeptObject:
    """An argument of a module that is no nest, with an `Operand` for each tensor in it."""

    def __init__(self, parts: Any) -> None:
        self.parts = parts


def variables_at(frame: FrameType, change: Callable[[Any], Any]) -> dict[str, Any]:
    """The local variables that the running expression names, each as `with_parts` gives it.

    The ops of a library's Python do not show what the user's line gave to it.
    """
    variables, kept = locals_of(frame), {}
    for name in _words_at(frame.f_code, frame.f_lasti) & variables.keys():
        with contextlib.suppress(Exception):  # A dict of the user's may also refuse to change.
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
        new = twins[id(part)] = copy.copy(part)
        for key, each in part.items():
            new[key] = _twin(each, change, twins)
    elif _is_record(part):
        new = twins[id(part)] = object.__new__(kind)
        vars(new).update({key: _twin(each, change, twins) for key, each in vars(part).items()})
    else:
        new = twins[id(part)] = part if is_constant(part) else change(part)
    return new


def _is_record(value: Any) -> bool:
    """Whether an object is no more than its attributes, as a distribution or a graph's batch is."""
    kind: Any = type(value)
    if issubclass(kind, torch.distributions.Transform):
        return True
    is_data = not (callable(value) or is_unrelated(kind) or issubclass(kind, Operand))
    is_bare = kind.__new__ is object.__new__ and not hasattr(kind, "__del__")
    return is_data and is_bare and bool(kind.__dictoffset__) and 0 < len(vars(value)) <= _MOST_ITEMS


def is_constant(value: Any) -> bool:
    """Whether a value is of no one call. Any other object may hold a call's tensors."""
    return issubclass(type(value), _PLAIN) or callable(value)


@functools.lru_cache(1024)
def _words_at(code: CodeType, offset: int) -> frozenset[str]:
    first, last, _, _ = next(itertools.islice(code.co_positions(), offset // 2, None))
    lines = linecache.getlines(code.co_filename)[(first or 1) - 1 : last]
    return frozenset(re.findall(r"\w+", "".join(lines)))
