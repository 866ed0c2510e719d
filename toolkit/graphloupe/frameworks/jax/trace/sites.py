"""Where in the user's program an equation was traced: its line, its scope and its phase."""

from __future__ import annotations

import ast
import contextlib
import linecache
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from types import CodeType
from typing import Any, NamedTuple

from graphloupe.frameworks.common.code_names import NUMPY_NAMES
from graphloupe.frameworks.jax.compat import file_of, frames_of, names_of, nested, traces_a_jit
from graphloupe.ir import provenance
from graphloupe.ir.user_code import OURS, is_standard
from graphloupe.record.source import Source

Frame = tuple[CodeType, int]
"""A code object, and the offset of the instruction that was running."""

_LIBRARIES = ("jax", "jaxlib", "optax", "flax", "equinox", "haiku", "chex", "jaxtyping")
_SUBSCRIPTS = re.compile(r"\w,\w|->")
"""An `einsum` puts them on the name stack."""
_LAYER_FILES = re.compile(r"(flax.(linen|nnx.nn)|equinox.nn).\w+\.py$")
_NAMES = {
    **NUMPY_NAMES,
    "logistic": "sigmoid",
    **{f"reduce_{name}": name for name in ("max", "min", "prod")},
    "dot": "matmul",
    **dict.fromkeys(("float16", "bfloat16", "float32", "float64", "asarray", "array"), "astype"),
}


@cache
def library_of(file: str) -> str | None:
    """Which library a file belongs to; None if it is the user's."""
    if file.startswith(OURS):
        return "graphloupe"
    for name in _LIBRARIES:
        home = getattr(sys.modules.get(name), "__file__", None)
        if home and file.startswith(os.path.dirname(home) + os.sep):
            return name
    return "python" if is_standard(file) else None


def users_line(frames: Iterable[Frame]) -> Source | None:
    """The innermost line among the frames that is in no library."""
    for code, offset in frames:
        if library_of(code.co_filename) is None:
            return _line(code, offset, code.co_filename, None).source
    return None


def numpy_name(name: str) -> str:
    """NumPy's name for one of JAX's functions or primitives."""
    return _NAMES.get(name, name)


def is_users(jaxpr: Any) -> bool:
    """Whether a jitted function is the user's own, rather than one such as `jnp.where`."""
    file = file_of(jaxpr)
    return file is not None and library_of(file) is None


def is_users_part(jaxpr: Any) -> bool:
    """Whether a jitted function is the user's, and a part of the model rather than a whole step."""
    inside = nested(jaxpr.eqns)
    return is_users(jaxpr) and not any(("transpose", True) in names_of(each) for each in inside)


class Line(NamedTuple):
    source: Source
    syntax: ast.AST | None


@dataclass(frozen=True, slots=True)
class Site:
    """An equation inside another has what its own record lacks from the outer one."""

    source: Source | None = None
    syntax: ast.AST | None = None
    scope: str = ""
    module: str = ""
    """The names on JAX's name stack, dotted. Flax and Haiku put each module's there."""
    differentiated: bool = False
    backward: bool = False
    updating: bool = False
    recomputed: bool = False
    """Whether `jax.checkpoint` may be repeating the forward pass here."""
    methods: tuple[Frame, ...] = ()
    """The running methods that may be a module's, the outermost first."""

    def within(self, name: str) -> Site:
        return replace(self, scope=f"{self.scope}/{name}" if self.scope else name)


def site_of(equation: Any, outer: Site) -> Site:
    """The site of an equation that lies in a jaxpr called from `outer`."""
    site = outer
    for name, is_transform in names_of(equation):
        if name == "rematted_computation":
            site = replace(site, backward=False, differentiated=True, recomputed=True)
        elif not is_transform and not _SUBSCRIPTS.search(name):
            site = replace(site.within(name), module=f"{site.module}.{name}".lstrip("."))
        elif name == "transpose":
            site = replace(site, backward=True)
        elif name == "jvp":
            site = replace(site, differentiated=True)
    stage, layer, frames = None, None, _own_frames(equation)
    if methods := [frame for frame in reversed(frames) if _is_method(frame[0])]:
        site = replace(site, methods=(*site.methods, *methods))
    for code, offset in frames:
        library = library_of(code.co_filename)
        if library == "optax":
            stage = stage or _optax_stage(code)
        elif library in ("flax", "equinox"):
            layer = layer or _stock_layer(code)
        elif library is None:
            via = f"optax.{stage}" if stage else layer
            source, syntax = _line(code, offset, code.co_filename, via)
            site = replace(site, source=provenance.with_caller(source, frames), syntax=syntax)
            break
        elif library == "graphloupe":
            break
    if stage and not site.differentiated and not site.updating:
        site = replace(site.within(stage), updating=True)
    return site


def _own_frames(equation: Any) -> list[Frame]:
    """Its stack, but not that of whichever line first called a library's jitted function."""
    frames = frames_of(equation)
    for depth, (code, _) in enumerate(frames):
        if library_of(code.co_filename) is None:
            break
        if traces_a_jit(code):
            return frames[:depth]
    return frames


@lru_cache(maxsize=8192)
def _line(code: CodeType, offset: int, file: str, via: str | None) -> Line:
    """Read a call site. `file` tells apart two cells with the same text, whose code is equal."""
    first, last, start, end = provenance.position_of(code, offset)
    first = first or code.co_firstlineno
    source = provenance.source_at(file, first, last, start, end, None)
    syntax = _parsed(file, first, last or first, start, end)
    return Line(replace(source, via=via or _called(syntax)), syntax)


def _is_method(code: CodeType) -> bool:
    return library_of(code.co_filename) in (None, "flax", "equinox") and "." in code.co_qualname


def _stock_layer(code: CodeType) -> str | None:
    """The library's layer that a frame is the call of, such as "LayerNorm"."""
    kind, _, method = code.co_qualname.partition(".")
    is_layer = method == "__call__" and _LAYER_FILES.search(code.co_filename)
    return kind.lstrip("_") if is_layer else None


def _optax_stage(code: CodeType) -> str | None:
    """The transformation that a frame belongs to, such as "scale_by_adam"."""
    owner, *inner = code.co_qualname.split(".<locals>.")
    return owner if owner == "apply_updates" or inner[:1] in (["update_fn"], ["update"]) else None


def _parsed(file: str, first: int, last: int, start: int | None, end: int | None) -> ast.AST | None:
    lines = [linecache.getline(file, at).encode() for at in range(first, last + 1)]
    lines[-1] = lines[-1][:end]
    text = b"".join(lines)[start:].decode(errors="ignore")
    with contextlib.suppress(SyntaxError, ValueError):
        return ast.parse(f"({text}\n)", mode="eval").body
    with contextlib.suppress(SyntaxError, ValueError, IndexError):
        return ast.parse(text).body[0]  # Such as `v += 1e-8`.
    return None


def _called(syntax: ast.AST | None) -> str | None:
    """The function that an expression calls, by NumPy's name. An operator has none."""
    match syntax:
        case ast.Call(ast.Attribute(attr=name) | ast.Name(name)):
            return numpy_name(name)
        case ast.Subscript():
            return "getitem"
    return None
