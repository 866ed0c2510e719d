"""Where in the user's program an op ran: the line, the module and the phase."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Hashable
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from graphloupe.frameworks.common.code_names import NUMPY_NAMES
from graphloupe.frameworks.torch import compat
from graphloupe.frameworks.torch.trace.settings import bad_setting
from graphloupe.ir import provenance
from graphloupe.ir.user_code import OURS
from graphloupe.record.graph import Phase
from graphloupe.record.source import Source

_TORCH = os.path.dirname(torch.__file__) + os.sep
_HIDDEN = (OURS, contextlib.__file__, "<frozen ")
_ENGINE = tuple(os.path.join(_TORCH, "autograd", name) for name in ("__init__.py", "graph.py"))
_PASSES = {"forward": "", "backward": "Backward", "vjp": "Backward"}
_CUSTOM_OPS = (os.path.join(_TORCH, "_library"), os.path.join(_TORCH, "_ops.py"))
UPDATERS = tuple(
    os.path.join(_TORCH, *parts)
    for parts in (("optim",), ("nn", "utils", "clip_grad.py"), ("amp", "grad_scaler.py"))
)
_WRAPPERS = ("wrap", "decorate", "inner", "fn", "handle_torch_function", "compile_wrapper")
_NAMES = {
    **NUMPY_NAMES,
    "clamp": "clip",
    "round": "rint",
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "mm": "matmul",
    "bmm": "matmul",
    "view": "reshape",
    "permute": "transpose",
    "t": "transpose",
    "cat": "concatenate",
    **dict.fromkeys(("to", "type", "type_as", "half", "bfloat16", "float", "double"), "astype"),
    "tensor": "constant",
}


class Site(NamedTuple):
    source: Source | None
    module: Any
    """The innermost module that was running, if any."""
    phase: Phase
    optimizer: Any = None
    in_engine: bool = False
    """Whether autograd's own formula ran the op, with no line of the user's in between."""
    in_function: bool = False
    """Whether it ran in a pass of an `autograd.Function`."""
    bad_setting: tuple[str, float] | None = None
    """The optimizer's setting that was NaN or Inf, which a scheduler may have changed since."""


def via_of(function: Any) -> str | None:
    """What to call a function of PyTorch's. An operator has no name."""
    name = getattr(function, "__name__", "__").removeprefix("linalg_").removeprefix("special_")
    name = name.removesuffix(".default")
    if name.startswith("__"):
        return None
    return _NAMES.get(name.rstrip("_"), name)


class Sites:
    """Reads the stack. Each distinct one is read once."""

    def __init__(self) -> None:
        self._sources: dict[Hashable, Source] = {}
        self._sites: dict[Hashable, Site] = {}
        self._codes: dict[int, tuple[CodeType, bool]] = {}
        """By id, each code that has run, and whether it is a method. Holding it keeps its id."""
        self._differentiated = False

    def here(self, via: str | None) -> Site:
        """Find the source line, module and phase of the op being recorded.

        `via` names the PyTorch function that is running, unless a frame knows better.
        """
        stack, module, optimizer = self._stack()
        running = compat.running_autograd_node() is not None
        modes = running, torch.is_grad_enabled(), self._differentiated
        key = (via, id(module), id(optimizer), *modes, *stack)
        if (site := self._sites.get(key)) is None:
            site = self._sites[key] = self._read(via, module, running)
        return site

    def _stack(self) -> tuple[list[int], Any, Any]:
        """The running instructions, and the innermost running module and optimizer.

        Unlike hooks, frames also show `model.encode(x)`.
        """
        stack: list[int] = []
        module = optimizer = None
        frame: FrameType | None = sys._getframe(2)
        while frame is not None:
            code = frame.f_code
            if (known := self._codes.get(id(code))) is None:
                known = self._codes[id(code)] = code, _is_method(code)
            if known[1] and code.co_filename.startswith(OURS):
                break  # The recording began here.
            if known[1] and module is None:
                owner = frame.f_locals.get("self")
                module = owner if isinstance(owner, torch.nn.Module) else None
                if optimizer is None and isinstance(owner, torch.optim.Optimizer):
                    optimizer = owner
            stack += id(code), frame.f_lasti
            frame = frame.f_back
        return stack, module, optimizer

    def _read(self, via: str | None, module: Any, running: bool) -> Site:
        frame: FrameType | None = inspect.currentframe()
        engine = updating = False
        optimizer = None
        while frame is not None:
            file, name = frame.f_code.co_filename, frame.f_code.co_name
            if file.startswith(_TORCH):
                engine |= file in _ENGINE
                if name in (compat.MODULE_CALL, "forward") and "self" in frame.f_locals:
                    via = type(frame.f_locals["self"]).__name__
                elif file.startswith(UPDATERS) and name != "scale":
                    updating, owner = True, frame.f_locals.get("self")
                    if isinstance(owner, torch.optim.Optimizer) and name == "step":
                        optimizer = owner
                    elif not name.startswith("_") and name != "wrapper":
                        via = name if owner is None else f"{type(owner).__name__}.{name}"
                elif name == "__init__":
                    via = type(frame.f_locals.get("self")).__name__
                elif name[0] not in "_<" and not (
                    name.startswith(_WRAPPERS) or file.startswith(_CUSTOM_OPS)
                ):
                    via = _NAMES.get(name, name)
            elif not file.startswith(_HIDDEN):
                break
            frame = frame.f_back
        if optimizer is not None:
            via = f"{type(optimizer).__name__}.step"

        # On a GPU the engine has threads of its own, whose stacks are empty.
        phase: Phase = "forward"
        if engine or (running and (frame is None or not torch.is_grad_enabled())):
            phase, self._differentiated = "backward", True
        elif updating or (self._differentiated and not torch.is_grad_enabled()):
            phase = "update"
        source = None if frame is None else self._source(frame, via)
        in_engine = running and (engine or frame is None)
        in_function, setting = custom_function() is not None, optimizer and bad_setting(optimizer)
        return Site(source, module, phase, optimizer, in_engine, in_function, setting)

    def _source(self, frame: FrameType, via: str | None) -> Source:
        key = (id(frame.f_code), frame.f_lasti, via)
        if key not in self._sources:
            self._sources[key] = provenance.source_of(frame, via)
        return provenance.with_caller(self._sources[key], provenance.frames_from(frame))


def _is_method(code: CodeType) -> bool:
    """Whether it may be a module's method. Of our own, only the observer's `record` counts."""
    if not code.co_argcount or code.co_varnames[0] != "self" or code.co_name == "__init__":
        return False
    return code.co_name == "record" or not code.co_filename.startswith(OURS)


class CustomFunction(NamedTuple):
    """A running `forward` or `backward` of a `torch.autograd.Function`."""

    name: str
    tensors: list[Any]
    """Those among its variables."""
    call: Hashable
    """Tells this run from the last."""


def custom_function() -> CustomFunction | None:
    """The innermost `autograd.Function` that is running on this thread."""
    frame: FrameType | None = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != compat.MODULE_CALL:
        if frame.f_code.co_name in _PASSES and (name := _function_name(frame.f_code)):
            tensors = [each for each in frame.f_locals.values() if isinstance(each, torch.Tensor)]
            node = compat.running_autograd_node()
            number = compat.newest_node_number() if node is None else compat.node_number(node)
            return CustomFunction(name, tensors, (id(frame), number))
        frame = frame.f_back
    return None


@functools.lru_cache(maxsize=1024)
def _function_name(code: CodeType) -> str | None:
    """What autograd calls the `Function` that has this code for one of its passes."""
    kinds = [torch.autograd.Function]
    for kind in kinds:
        kinds += kind.__subclasses__()
        if getattr(inspect.unwrap(getattr(kind, code.co_name)), "__code__", None) == code:
            return str(kind.__name__) + _PASSES[code.co_name]
    return None
