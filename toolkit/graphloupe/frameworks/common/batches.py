"""Copying a batch, whatever containers it comes in. The original is only read."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from graphloupe.frameworks.common.reachable import PLAIN


def rebuilt(batch: Any, change: Callable[[Any], Any]) -> Any:
    """A batch in containers of its own, with `change` of each leaf. What was shared still is."""
    return _Copier(change).twin_of(batch)


def leaves_in(batch: Any) -> list[Any]:
    """All that `rebuilt` would change."""
    found: list[Any] = []
    rebuilt(batch, found.append)
    return found


class _Copier:
    def __init__(self, change: Callable[[Any], Any]) -> None:
        self._change = change
        self._twins: dict[int, tuple[Any, Any]] = {}
        """Each part and its copy, by the part's id."""

    def twin_of(self, part: Any) -> Any:
        if type(part) in PLAIN:
            return part
        if id(part) not in self._twins:
            if isinstance(part, tuple):
                self._twins[id(part)] = part, _tuple_like(part, list(map(self.twin_of, part)))
            elif _is_container(part):
                self._twins[id(part)] = part, (twin := copy.copy(part))
                if twin is not part:
                    _refill(twin, self.twin_of)
            else:
                self._twins[id(part)] = part, self._change(part)
        return self._twins[id(part)][1]


def _is_container(part: Any) -> bool:
    is_record = dataclasses.is_dataclass(part) and not callable(part)
    return is_record or isinstance(part, list | Mapping | SimpleNamespace)


def _tuple_like(original: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    kind = type(original)
    if all(new is old for new, old in zip(items, original, strict=True)):
        return original
    return kind(items) if hasattr(kind, "n_fields") else tuple.__new__(kind, items)


def _refill(twin: Any, twin_of: Callable[[Any], Any]) -> None:
    """A shallow copy of a mapping may share its store, so only a true dict is given items."""
    if isinstance(twin, list):
        list.__setitem__(twin, slice(None), list(map(twin_of, twin)))
    elif isinstance(twin, dict):
        for key, item in list(dict.items(twin)):
            dict.__setitem__(twin, key, twin_of(item))
    names = list(vars(twin)) if type(twin).__dictoffset__ else []
    if dataclasses.is_dataclass(twin) and not names:
        names = [field.name for field in dataclasses.fields(twin)]
    for name in names:
        object.__setattr__(twin, name, twin_of(object.__getattribute__(twin, name)))
