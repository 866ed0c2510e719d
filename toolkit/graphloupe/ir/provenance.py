"""Where a tensor comes from. Provenance is ambient: no op has to pass it along."""

from __future__ import annotations

import itertools
import linecache
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from graphloupe.ir.user_code import DEMO, OURS, is_installed
from graphloupe.record.errors import ArgumentError
from graphloupe.record.graph import Phase
from graphloupe.record.source import Source

_NOT_THE_USERS = (OURS, os.path.dirname(np.__file__) + os.sep)
"""`np.ones(t.shape)` fails inside NumPy, but the line to show is the one that called it."""
_MOST_SITES = 20_000
_FORWARDERS = frozenset(
    ("_entered", "_forwarded", "call_numpy", "__array_ufunc__", "__array_function__")
)


class Origin(NamedTuple):
    """The provenance of one tensor."""

    source: Source | None = None
    scope: str = ""
    phase: Phase = "forward"
    gradient_of: Any = None
    """The forward node's id. An importer, which has no ids yet, gives the forward tensor."""


_ambient: ContextVar[tuple[Origin, bool]] = ContextVar("origin", default=(Origin(), False))
"""The origin of new tensors, and whether its source is fixed rather than read from the stack."""

_sites: dict[tuple[int, int, str | None], tuple[CodeType, Source]] = {}
"""Each call site is read once. Holding the code object keeps its id from being reused."""


def here() -> Origin:
    """The origin of a tensor made now."""
    origin, fixed = _ambient.get()
    if fixed:
        return origin
    frame: FrameType | None = sys._getframe(1)
    via = None
    while frame is not None:
        code = frame.f_code
        if not _in_library(frame):
            key = (id(code), frame.f_lasti, via)
            if (site := _sites.get(key)) is None:
                if len(_sites) > _MOST_SITES:
                    _sites.clear()
                site = _sites[key] = (code, source_of(frame, via))
            return Origin(with_caller(site[1], frames_from(frame)), origin.scope, origin.phase)
        if code.co_name not in _FORWARDERS:
            via = None if code.co_name.startswith("__") else code.co_name
        frame = frame.f_back
    return origin


def frames_from(frame: FrameType | None) -> Iterator[tuple[CodeType, int]]:
    """The code and the running instruction of a frame, and of each one further out."""
    while frame is not None:
        yield frame.f_code, frame.f_lasti
        frame = frame.f_back


def position_of(code: CodeType, offset: int) -> tuple[int | None, ...]:
    """An instruction's first and last line, and its first and last column."""
    return next(itertools.islice(code.co_positions(), offset // 2, None))


def global_name(thing: object, usual: str) -> str:
    """The global by which the user's running code knows an object, or else `usual`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_installed(frame.f_code.co_filename):
        frame = frame.f_back
    variables = list(frame.f_globals.items()) if frame else []
    names = [name for name, value in variables if value is thing and not name.startswith("_")]
    return names[0] if names and usual not in names else usual


def with_caller(source: Source, frames: Iterable[tuple[CodeType, int]]) -> Source:
    """Give a line of an installed library the innermost line of the user's among `frames`."""
    if is_installed(source.file):
        for code, offset in frames:
            if not is_installed(code.co_filename) and code.co_filename != "<string>":
                return _called_from(source, code, code.co_filename, offset)
    return source


@lru_cache(maxsize=_MOST_SITES)
def _called_from(source: Source, code: CodeType, file: str, offset: int) -> Source:
    """`file` is for the cache alone: the code of two cells with the same text compares equal."""
    first, last, start, end = position_of(code, offset)
    caller = source_at(file, first or code.co_firstlineno, last, start, end, None)
    return replace(source, caller=caller)


def _in_library(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    if file == "<string>":  # A dataclass's generated methods have no file.
        file = frame.f_globals.get("__file__") or file
    return file.startswith(_NOT_THE_USERS) and not file.startswith(DEMO)


def source_of(frame: FrameType, via: str | None) -> Source:
    """The expression that a frame is running."""
    code = frame.f_code
    first, last, start, end = position_of(code, frame.f_lasti)
    line = first or frame.f_lineno
    return source_at(code.co_filename, line, last, start, end, via, frame.f_globals)


def source_at(
    file: str,
    first: int,
    last: int | None,
    start: int | None,
    end: int | None,
    via: str | None,
    module_globals: dict[str, Any] | None = None,
) -> Source:
    """The source from line `first`, column `start` to line `last`, column `end`, in UTF-8 bytes.

    The text is taken now, since the user may edit the file or rerun the cell later.
    """
    linecache.checkcache(file)
    raw = linecache.getline(file, first, module_globals).rstrip()
    text = raw.lstrip()
    span = None
    if text and start is not None and end is not None:
        data, indent = raw.encode(errors="replace"), len(raw) - len(text)
        left = len(data[:start].decode(errors="ignore")) - indent
        right = len(data[:end].decode(errors="ignore")) - indent if last == first else len(text)
        if 0 <= left < right <= len(text):
            span = (left, right)
    return Source(file, first, text, span, _cell_number(file), via)


def _cell_number(file: str) -> int | None:
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    label = shell.compile.format_code_name(file) if shell else None
    digits = "".join(filter(str.isdigit, label[1])) if label else ""
    return int(digits) if digits else None


@contextmanager
def _set(origin: Origin, fixed: bool) -> Iterator[None]:
    token = _ambient.set((origin, fixed))
    try:
        yield
    finally:
        _ambient.reset(token)


@contextmanager
def scope(name: str) -> Iterator[None]:
    """Group the nodes made inside. Scopes nest, and the explorer folds them.

    >>> with gl.scope("head"):
    ...     logits = h @ W
    """
    if not isinstance(name, str) or not name:
        raise ArgumentError(f"a scope's name must be text, not {name!r}.", 'Try gl.scope("head").')
    origin, fixed = _ambient.get()
    with _set(origin._replace(scope=f"{origin.scope}/{name}" if origin.scope else name), fixed):
        yield


@contextmanager
def phase(name: Phase) -> Iterator[None]:
    """Mark the nodes made inside as part of a phase, as an optimizer marks its update."""
    origin, fixed = _ambient.get()
    with _set(origin._replace(phase=name), fixed):
        yield


class stamped:
    """Give every tensor made inside this origin. A class, as rules enter it on a hot path."""

    __slots__ = ("_origin", "_token")

    def __init__(self, origin: Origin) -> None:
        self._origin = origin

    def __enter__(self) -> None:
        self._token = _ambient.set((self._origin, True))

    def __exit__(self, *_error: object) -> None:
        _ambient.reset(self._token)


def warn(warning: Warning) -> None:
    """Issue a warning from the user's line rather than from the library's."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and _in_library(frame):
        frame, level = frame.f_back, level + 1
    warnings.warn(warning, stacklevel=level)
