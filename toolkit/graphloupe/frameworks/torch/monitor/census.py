"""The models that take part in a run: their names, parameters and buffers. All are held weakly."""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch

from graphloupe.frameworks.common.code_names import calls_locals
from graphloupe.frameworks.torch import compat
from graphloupe.frameworks.torch.monitor.backup import Backup
from graphloupe.frameworks.torch.reach import Reach
from graphloupe.ir.user_code import OURS

_PARALLEL = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
_BUFFER_BUDGET = 1 << 20
"""The bytes of buffers, beyond 1% of the weights' bytes, that are copied in case they change."""
_FRAMES_SEARCHED = 8


def unwrapped(module: Any) -> Any:
    """The model inside the wrappers of `torch.compile` and of data parallelism."""
    while True:
        inner = module.module if isinstance(module, _PARALLEL) else compat.compiled_module(module)
        if inner is None:
            return module
        module = inner


def compiled_form(module: Any) -> Any:
    """The outermost of a module's wrappers that is compiled; None if none is."""
    while not compat.is_compiled(module):
        if not isinstance(module, _PARALLEL):
            return None
        module = module.module
    return module


class Root:
    """A model that is no part of another."""

    def __init__(self, module: Any, hint: str, *, chosen: bool = False) -> None:
        self.module = weakref.ref(module)
        self.variable = hint
        """The user's variable that holds it, if one is known."""
        self.hint = hint or type(module).__name__
        """Its name, should it need one."""
        self.name: str | None = None
        """The start of its layers' paths, once it has taken part in a call."""
        self.chosen = chosen
        self.backup = Backup()
        self.saved_for = -1
        """The number of calls that had been made when the buffers were last copied."""
        self._resting: dict[int, int] = {}
        """The version of each buffer that is left alone for as long as nothing writes to it."""
        self._written: set[int] = set()
        self.refresh()

    def refresh(self) -> None:
        """Look for layers that have been added."""
        modules = list(module.modules()) if (module := self.module()) is not None else []
        tables = [compat.own_tensors(each) for each in modules]
        self._parameters = [parameters for parameters, _ in tables if parameters]
        self._buffers = [buffers for _, buffers in tables if buffers]
        room = _BUFFER_BUDGET + sum(map(_bytes, self.parameters())) // 100
        # Vectors are exempt, as batch norm writes to its own without counting that.
        for buffer in sorted(self.buffers(), key=_bytes):
            room -= _bytes(buffer)
            if room < 0 and buffer.ndim > 1 and id(buffer) not in self._written:
                self.let_rest(buffer)

    def parameters(self) -> list[Any]:
        return [each for table in self._parameters for each in table.values() if each is not None]

    def let_rest(self, buffer: Any) -> None:
        self._resting[id(buffer)] = compat.version(buffer)

    def buffers(self) -> list[Any]:
        """Those that a call may change."""
        found = [each for table in self._buffers for each in table.values() if each is not None]
        return list(filter(self._is_active, found)) if self._resting else found

    def _is_active(self, buffer: Any) -> bool:
        version = self._resting.get(id(buffer))
        if version is not None and version != compat.version(buffer):
            self._written.add(id(buffer))
            del self._resting[id(buffer)]
        return id(buffer) not in self._resting

    def save_buffers(self, calls: int) -> None:
        """Copy the buffers, unless that has been done since the latest call."""
        if self.saved_for != calls and self._buffers:
            buffers = [each for each in self.buffers() if not torch.nn.parameter.is_lazy(each)]
            self.backup.take(buffers, self._buffers)
        self.saved_for = calls

    def earlier(self, buffer: Any) -> Any:
        """The value that was in a buffer's place before the call; None if that is unknown."""
        for table in self._buffers:
            for key, each in table.items():
                if each is buffer:
                    return self.backup.earlier(self.backup.replaced(table, key))
        return None

    def paths(self) -> Iterator[tuple[str, Any]]:
        if (module := self.module()) is not None:
            yield from module.named_modules(prefix=self.name or "")


def _bytes(tensor: Any) -> int:
    return 0 if torch.nn.parameter.is_lazy(tensor) else tensor.numel() * tensor.element_size()


class Reached(NamedTuple):
    """What a function's code can reach."""

    roots: Sequence[Root]
    scalers: Sequence[Any]


class Census:
    def __init__(self, chosen: Sequence[tuple[str, Any]] = ()) -> None:
        self._roots: weakref.WeakKeyDictionary[Any, Root] = weakref.WeakKeyDictionary()
        """The root of every module that is known."""
        self._named: list[Root] = []
        self._reached: weakref.WeakKeyDictionary[Any, Reached] = weakref.WeakKeyDictionary()
        roots = [self._add(unwrapped(module), hint, chosen=True) for hint, module in chosen]
        self.name(roots)
        self.is_selective = bool(chosen)

    @property
    def roots(self) -> list[Root]:
        """Those that were chosen, or have taken part in a call."""
        return [root for root in self._named if self._is_current(root)]

    def _is_current(self, root: Root) -> bool:
        return (module := root.module()) is not None and self._roots.get(module) is root

    def root_of(self, module: Any, hint: str = "") -> Root | None:
        """The model that a module belongs to. One with no tensors, such as a loss, has none."""
        if (root := self._roots.get(module)) is not None:
            return root
        if next(module.parameters(), None) is None and next(module.buffers(), None) is None:
            return None
        found, owner = _largest_owner(module)
        return self._add(owner, hint or found)

    def reached_by(self, function: Any, args: Sequence[Any] = ()) -> Reached:
        """The models and scalers of a function whose own module calls cannot be seen."""
        key = getattr(function, "__code__", function)
        reached = self._reached.get(key)
        if reached is None or not all(map(self._is_current, reached.roots)):
            reach = Reach(function, {f"[{at}]": each for at, each in enumerate(args)})
            roots = [
                self.root_of(unwrapped(m), name.strip("[]0123456789.")) for name, m in reach.modules
            ]
            reached = self._reached[key] = Reached(list(filter(None, roots)), reach.scalers)
        given = [getattr(each, "__self__", each) for each in (function, *args) if callable(each)]
        more = [
            self.root_of(unwrapped(each)) for each in given if isinstance(each, torch.nn.Module)
        ]
        return reached._replace(roots=list(dict.fromkeys(filter(None, (*reached.roots, *more)))))

    def owners_of(self, weights: Sequence[Any]) -> list[Root]:
        wanted = set(map(id, weights))
        return [root for root in self.roots if not wanted.isdisjoint(map(id, root.parameters()))]

    def _add(self, module: Any, hint: str, *, chosen: bool = False) -> Root:
        root = self._roots.get(module) or Root(module, hint, chosen=chosen)
        for each in module.modules():
            if (inner := self._roots.get(each)) is not None and inner.module() is each:
                root.chosen |= inner.chosen
            self._roots[each] = root
        return root

    def name(self, roots: Sequence[Root]) -> None:
        """Name the new ones among the models of a call. A lone model's layers need no prefix."""
        if not (new := [root for root in roots if root.name is None]):
            return
        self._named = self.roots
        weighty = [root for root in new if root.parameters()] or new
        for root in new:
            taken = {each.name for each in self._named}
            names = (root.hint, *(f"{root.hint}_{count}" for count in range(2, len(taken) + 3)))
            alone = weighty == [root] and not any(each.parameters() for each in self._named)
            root.name = (
                "" if alone and "" not in taken else next(n for n in names if n not in taken)
            )
            self._named.append(root)

    def paths(self) -> dict[Any, str]:
        """Each module's dotted path."""
        found: dict[Any, str] = {}
        for root in self.roots:
            for path, module in root.paths():
                found.setdefault(module, path)
        return found

    def tensor_names(self) -> dict[int, str]:
        """The name of each parameter and buffer, by its id. None begins with a number."""
        names: dict[int, str] = {}
        lone = next((root.variable for root in self.roots if root.name == ""), "") or "model"
        for module, path in self.paths().items():
            for table in compat.own_tensors(module):
                for key, tensor in table.items():
                    name = f"{path}.{key}" if path else key
                    names.setdefault(id(tensor), f"{lone}.{name}" if name[0].isdigit() else name)
        return names


def variables_nearby(most_frames: int) -> Iterator[tuple[str, Any]]:
    """The variables of the running functions, innermost first. Ours and PyTorch's are left out."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and most_frames:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package != "torch" and not frame.f_code.co_filename.startswith(OURS):
            most_frames -= 1
            variables = locals_of(frame)
            named = {key: frame.f_globals.get(key) for key in frame.f_code.co_names}
            yield from ((key, each) for key, each in (named | variables).items() if key[0] != "_")
        frame = frame.f_back


def locals_of(frame: FrameType) -> dict[str, Any]:
    """A running function's variables, of which its frame is left with no copy."""
    is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_function and calls_locals(frame.f_code):
        return {}  # Its code may hold that copy, which reading them would change.
    snapshot = frame.f_locals
    variables = dict(snapshot)
    if is_function and type(snapshot) is dict:
        snapshot.clear()  # It would keep this batch alive until the function returns.
    return variables


def _largest_owner(module: Any) -> tuple[str, Any]:
    """The largest model in a nearby variable that holds this module, with that variable's name."""
    best, size = ("", module), 0
    for name, value in variables_nearby(_FRAMES_SEARCHED):
        if issubclass(type(value), torch.nn.Module):
            members = list(unwrapped(value).modules())
            if len(members) > size and any(each is module for each in members):
                best, size = ("" if name == "self" else name, members[0]), len(members)
    return best
