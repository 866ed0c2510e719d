"""The search for what a Python function can reach, which each framework specialises.

It follows closures, the globals that the code names, containers, attributes and methods. It calls
nothing of the user's, and reads no installed library's globals.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from graphloupe.frameworks.common.code_names import assigned_in, names_in
from graphloupe.frameworks.common.slots import ABSENT, Slot
from graphloupe.ir.user_code import is_installed
from graphloupe.monitor.host_state import GENERATORS

Found = Iterable[tuple[str, Any]]
"""Objects, each with the name that the user's code has for it."""

MOST_OBJECTS = 20_000
PLAIN = frozenset((int, float, bool, str, bytes, type(None)))
_MOST_NAMESPACES = 16
_UNRELATED = (
    *("graphloupe.", "IPython", "ipykernel", "ipywidgets", "logging", "threading", "_pytest"),
    *("matplotlib", "tqdm", "torch.utils.data"),
)


class Reachable:
    """A breadth-first search, made at once. A subclass overrides `visit` to find its own kinds."""

    deepest = 8
    most_items = 256

    def __init__(self, function: Any, arguments: Mapping[str, Any], name: str = "") -> None:
        self.codes: list[CodeType] = []
        """The function's own code first."""
        self.variables: list[Slot] = []
        """The cells, globals and `__slots__` that the code may assign to."""
        self.containers: list[Any] = []
        """The lists, dicts and attribute dicts on the way."""
        self.arrays: list[Any] = []
        """NumPy's. One may be a view of a tensor."""
        self.host_generators: list[Any] = []
        """NumPy's and Python's."""
        self.long: list[tuple[str, Any]] = []
        """The containers of which only the first `most_items` were looked at."""
        self.seen: dict[int, Any] = {}
        self.names: dict[int, str] = {}
        """The name of each container and array, by its id."""
        self._classes: set[type] = set()
        self._function = function
        self.search([(name, function), *arguments.items()])

    def search(self, roots: Found, depth: int = 0) -> None:
        """Visit each of `roots`, and all that it leads to, once."""
        queue = deque((name, thing, depth) for name, thing in roots)
        while queue and len(self.seen) < MOST_OBJECTS:
            name, thing, depth = queue.popleft()
            if id(thing) not in self.seen and depth <= self.deepest:
                self.seen[id(thing)] = thing
                for title, inner in self.visit(name, thing):
                    if type(inner) not in PLAIN and inner is not ABSENT:
                        queue.append((title, inner, depth + 1))

    def visit(self, name: str, thing: Any) -> Found:
        """Take note of one object, and give what it leads to."""
        kind = type(thing)  # `isinstance` would ask a proxy for its `__class__`.
        if issubclass(kind, GENERATORS):
            self.host_generators.append(thing)
        elif kind is np.ndarray:
            self.arrays.append(thing)
            self.names[id(thing)] = name
        elif issubclass(kind, list | tuple | dict):
            if not issubclass(kind, tuple):
                self.keep(name, thing)
            if len(thing) > self.most_items:
                self.long.append((name, thing))
            return items_of(name, thing, self.most_items)
        elif kind is FunctionType:
            return self._named_by(thing)
        elif kind is MethodType:
            return (name, thing.__self__), (name, thing.__func__)
        elif issubclass(kind, functools.partial):
            return (name, thing.func), *thing.keywords.items(), *((name, a) for a in thing.args)
        elif not issubclass(kind, type | ModuleType) and not is_unrelated(kind):
            return self._attributes(name, thing)
        return ()

    def keep(self, name: str, container: Any) -> None:
        """Note a list or dict. The name of an object's attribute dict ends with a dot."""
        self.containers.append(container)
        self.names[id(container)] = name

    def is_state(self, attributes: dict[str, Any]) -> bool:
        """Whether a library's object with these attributes is state that a step changes."""
        return True

    def methods(self, kind: type) -> Found:
        """The user's own methods of a class and its bases, each class's once."""
        for base in kind.__mro__:
            if base not in self._classes and not base.__module__.startswith(("torch.", "builtins")):
                self._classes.add(base)
                for member in vars(base).values():
                    file = member.__code__.co_filename if type(member) is FunctionType else None
                    # A dataclass's generated methods have no file.
                    if file not in (None, "<string>") and not is_installed(str(file)):
                        yield "", member

    def _attributes(self, name: str, thing: Any) -> Found:
        kind, prefix = type(thing), f"{name}." if name else ""
        attributes = attributes_of(thing)
        if is_users_class(kind) or self.is_state(attributes):
            keys = _slot_names(kind.__mro__)
            self.variables += [Slot.of(prefix + key, thing, key) for key in keys]
            if isinstance(table := Slot.of(name, thing, "__dict__").value, dict):
                self.keep(f"{name}.", table)
        for key, value in itertools.islice(attributes.items(), self.most_items):
            yield f"{prefix}{key}", value
        yield from self.methods(kind)

    def _named_by(self, function: Any) -> Found:
        code = function.__code__
        self.codes.append(code)
        closure = zip(code.co_freevars, function.__closure__ or (), strict=True)
        slots = [Slot.of(name, cell, "cell_contents") for name, cell in closure]
        # A decorator's closure leads on to the user's function; its globals do not.
        if function is self._function or not is_installed(code.co_filename):
            slots += _globals_of(function)
            self.variables += slots
            defaults = function.__defaults__ or ()
            with_defaults = code.co_varnames[code.co_argcount - len(defaults) :]
            yield from zip(with_defaults, defaults, strict=False)
            yield from (function.__kwdefaults__ or {}).items()
        yield from ((slot.name, slot.value) for slot in slots)
        yield "", vars(function).get("__wrapped__")


def attributes_of(thing: Any) -> dict[str, Any]:
    """An object's own attributes, those in `__slots__` too."""
    table = Slot.of("", thing, "__dict__").value
    slots = {key: Slot.of(key, thing, key).value for key in _slot_names(type(thing).__mro__)}
    return (dict(table) if isinstance(table, dict) else {}) | slots


def is_unrelated(kind: type) -> bool:
    """Whether this is a class of Jupyter's, of a logger's or the like, which no model lives in."""
    return kind.__module__.startswith(_UNRELATED)


def items_of(name: str, container: Any, most: int) -> Found:
    """The first items of a list, tuple or dict."""
    items = dict.items(container) if isinstance(container, dict) else enumerate(container)
    for key, item in list(itertools.islice(items, most)):  # Another thread may be adding to it.
        if type(item) not in PLAIN:
            yield f"{name}[{key!r}]" if type(key) in PLAIN else name, item


def _globals_of(function: Any) -> Iterator[Slot]:
    """The globals that a function names, and what it names in the user's own modules."""
    code, spaces = function.__code__, [function.__globals__]
    for space in spaces:
        for name in names_in(code):
            if name in space or (space is spaces[0] and name in assigned_in(code)):
                yield (slot := Slot.of(name, space, name))
                if type(slot.value) is ModuleType and _is_users_module(slot.value):
                    inner = vars(slot.value)
                    if len(spaces) < _MOST_NAMESPACES and all(inner is not s for s in spaces):
                        spaces.append(inner)


def _is_users_module(module: ModuleType) -> bool:
    file = vars(module).get("__file__")
    return bool(file) and not is_installed(str(file))


def is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    bare = ("__main__", "types", "argparse")  # The last two have namespaces that users fill.
    return module is None or module.__name__ in bare or _is_users_module(module)


@functools.lru_cache(1024)
def _slot_names(bases: tuple[type, ...]) -> list[str]:
    members = (each for base in bases if "__slots__" in vars(base) for each in vars(base).items())
    return [name for name, member in members if type(member) is MemberDescriptorType]
