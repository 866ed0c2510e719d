"""The flags of a module as it is called, so that a repeat of the call finds the same.

A loop may switch `training`, an adapter or a temperature between two calls of one model.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from graphloupe.frameworks.common.reachable import PLAIN
from graphloupe.frameworks.common.slots import ABSENT
from graphloupe.frameworks.torch.reach import MODULE_MACHINERY

_MACHINERY = MODULE_MACHINERY - {"training"}
_Places = Sequence[tuple["weakref.ref[Any]", str]]


class Settings(NamedTuple):
    """The value of each attribute of some modules; `ABSENT` for one that is to be let be."""

    places: _Places = ()
    values: Sequence[Any] = ()

    def left_by_the_call(self) -> Settings:
        """After the call, without those that it changed itself, except to a tensor of state.

        With its flag set back, a module would build a layer or initialise a weight a second time.
        """
        now = _values_at(self.places)
        if all(map(operator.is_, now, self.values)):
            return self
        pairs = zip(self.values, now, strict=True)
        kept = [old if new is old or type(new) is torch.Tensor else ABSENT for old, new in pairs]
        return Settings(self.places, kept)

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
        return Settings(places, [x if type(x) in PLAIN else ABSENT for x in _values_at(places)])


def _values_at(places: _Places) -> list[Any]:
    return [getattr(module(), "__dict__", {}).get(key, ABSENT) for module, key in places]


def _keys(module: Any) -> list[str]:
    """Of PyTorch's own layers, loops change only the mode and a dropout's rate."""
    is_stock = type(module).__module__.startswith("torch.")
    plain = (key for key, value in vars(module).items() if type(value) in PLAIN)
    own = (key for key in plain if key not in _MACHINERY)
    return [key for key in own if not is_stock or key in ("training", "p")]
