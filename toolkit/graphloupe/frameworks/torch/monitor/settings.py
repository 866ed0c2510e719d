"""The flags and counters of a module as it is called, so that a repeat of the call finds the same.

A loop may switch `training`, an adapter or a temperature between two calls of one model.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from graphloupe.frameworks.common.reachable import PLAIN
from graphloupe.frameworks.common.slots import ABSENT

_MACHINERY = frozenset(vars(torch.nn.Module())) - {"training"}
_Places = Sequence[tuple["weakref.ref[Any]", str]]


class Settings(NamedTuple):
    """The value of each attribute of some modules; `ABSENT` if it was no plain one just then."""

    places: _Places = ()
    values: Sequence[Any] = ()

    def restore(self, twin: Callable[[Any], Any]) -> None:
        """Give each value to its module, or to the `twin` that stands in for that."""
        for (module, key), value in zip(self.places, self.values, strict=True):
            if value is not ABSENT and module() is not None:
                vars(twin(module()))[key] = value


class SettingsReader:
    """Remembers which attributes each module and its children have."""

    def __init__(self) -> None:
        self._places: weakref.WeakKeyDictionary[Any, _Places] = weakref.WeakKeyDictionary()

    def forget(self) -> None:
        self._places.clear()

    def read(self, module: Any) -> Settings:
        if (places := self._places.get(module)) is None:
            places = self._places[module] = [
                (weakref.ref(each), key) for each in module.modules() for key in _keys(each)
            ]
        values = [getattr(each(), "__dict__", {}).get(key, ABSENT) for each, key in places]
        return Settings(places, [each if type(each) in PLAIN else ABSENT for each in values])


def _keys(module: Any) -> list[str]:
    """Of PyTorch's own layers, loops change only the mode and a dropout's rate."""
    is_stock = type(module).__module__.startswith("torch.")
    plain = (key for key, value in vars(module).items() if type(value) in PLAIN)
    own = (key for key in plain if key not in _MACHINERY)
    return [key for key in own if not is_stock or key in ("training", "p")]
