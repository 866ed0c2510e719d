"""A monitor's record of one op or module call: its operands, its lines, and the state round it.

An action is kept alive by the tensors that it made, as an autograd node is. It holds only what came
from outside, such as the batch, so it prolongs the life of no activation.
"""

from __future__ import annotations

import functools
import itertools
import os
import random
import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from graphloupe.frameworks.torch import compat
from graphloupe.ir.user_code import DEMO, OURS, is_installed

_TORCH = os.path.dirname(torch.__file__) + os.sep
_DISTRIBUTIONS = os.path.dirname(torch.distributions.__file__) + os.sep
_SCALE = torch.amp.GradScaler.scale.__code__
AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")
_serials = itertools.count()

Site = tuple[CodeType, int]
"""A code object, and the offset of the instruction that it was running."""


class RandomState(NamedTuple):
    generators: Sequence[tuple[Any, Any]]
    python: Any
    numpy: Any

    @classmethod
    def now(cls) -> RandomState:
        cards = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        states = [(each, each.get_state()) for each in (torch.default_generator, *cards)]
        return cls(states, random.getstate(), np.random.get_state(legacy=False))  # noqa: NPY002

    def restore(self) -> None:
        for generator, state in self.generators:
            generator.set_state(state)
        random.setstate(self.python)
        np.random.set_state(self.numpy)  # noqa: NPY002


@dataclass(slots=True, weakref_slot=True, eq=False)
class Action:
    """One op or unit. In `args` and `named`, each tensor has given way to an `Operand`."""

    function: Any
    oldest_call: int
    args: Any = ()
    named: Any = None
    operands: list[Operand] = field(default_factory=list)
    serial: int = field(default_factory=_serials.__next__)
    sites: Sequence[Site] = ()
    """The line that called it; and if that is a library's, the user's line further out."""
    method: Site | None = None
    """The outermost method of a distribution between that line and the op."""
    with_gradients: bool = True
    autocast: Sequence[tuple[str, Any]] = ()
    random: RandomState | None = None
    is_unit: bool = False
    writes: bool = False
    """Whether it changes its first argument, which then counts as its result."""
    on_gradients: bool = False
    objects_deep: int = 0
    """The most units with a kept object that lie on one path to it, itself included."""
    loss: Any = None
    """The loss and the scale, if this is a GradScaler's multiplication of them."""
    nodes: range = range(0)
    """For a unit, the numbers of the autograd nodes that it made."""
    variables: Mapping[str, Any] | None = None
    """For an op in a library's Python, those of the user's line. The ops of one call share them."""
    transformed: tuple[weakref.ref[Any], Operand] | None = None
    """The distribution's transform that ran this op, and what that transform was given."""
    cached: Operand | None = None
    """If this op helps to invert a transform, what a cache would give in place of the inverse."""
    notes: Any = None
    """The monitor's own."""


# Operands stand in nests of arguments, where a dataclass or a tuple would count as a nest itself.
class Given:
    """A tensor from outside."""

    def __init__(self, tensor: Any, version: int, *, computed: bool = False) -> None:
        self.tensor = tensor
        self.version = version
        self.computed = computed
        """Whether the loop made it, in a way that has been forgotten."""
        self.earlier: Any = None
        """A copy of the value that was read, if the loop has been seen to write to it since."""

    @property
    def value(self) -> Any:
        return self.tensor if self.earlier is None else self.earlier


class GradientOf:
    def __init__(self, parameter: Any) -> None:
        self.parameter = parameter


class Made:
    """A result of an action. It is `attached` if gradients flow back through it."""

    def __init__(self, action: Action, path: str | Lookalike, attached: bool) -> None:
        self.action = action
        self.path = path
        self.attached = attached


class Lookalike(NamedTuple):
    """A tensor that a unit made but did not return, or that compiled code returned."""

    shape: Any
    dtype: Any
    node: str | None
    """The name of its autograd node; None for compiled code, whose nodes are its own."""
    place: int
    """Its node's place among the unit's nodes; or its place among results of its kind."""
    output: int = 0
    """Which of its node's outputs it is."""


Operand = Given | GradientOf | Made


class Glimpse:
    """An operand that keeps nothing alive. It is known for as long as some action needs it."""

    def __init__(self, operand: Given | Made) -> None:
        self.path = operand.path if isinstance(operand, Made) else None
        self.source = weakref.ref(operand.action if isinstance(operand, Made) else operand.tensor)
        """Gives the action that made the value at `path`; or with no path, the tensor itself."""


class Callers(NamedTuple):
    transform: FrameType | None
    """The innermost of a distribution's transforms."""
    line: FrameType | None
    """The user's own, if a library's Python lies between it and the op."""


def note_context(action: Action, args: Sequence[Any] = ()) -> Callers:
    """Note the autograd and autocast state, the calling lines, and a scaler that is at work."""
    action.with_gradients = torch.is_grad_enabled()
    action.autocast = [
        (device, torch.get_autocast_dtype(device))
        for device in AUTOCAST_DEVICES
        if torch.is_autocast_enabled(device)
    ]
    sites: list[Site] = []
    transform: FrameType | None = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code is _SCALE and action.function in (torch.Tensor.mul, torch.Tensor.__mul__):
            action.loss = args[0].detach(), args[1]
        elif code is compat.TRANSFORM or code is compat.INVERT:
            transform = transform or frame
        if not is_machinery(code.co_filename):
            if not is_installed(code.co_filename):
                sites.append((code, frame.f_lasti))
                break
            sites = sites or [(code, frame.f_lasti)]
        elif not sites and code.co_filename.startswith(_DISTRIBUTIONS):
            action.method = code, frame.f_lasti
        frame = frame.f_back
    action.sites = sites
    in_library = len(sites) > 1 or action.method is not None
    return Callers(transform, frame if in_library else None)


@functools.lru_cache(4096)
def is_machinery(file: str) -> bool:
    return file.startswith((_TORCH, OURS, "<frozen ")) and not file.startswith(DEMO)


def ancestry(operands: Iterable[Operand], *, attached: bool = False) -> list[Action]:
    """The actions behind some values, in order; or only those that their gradients flow through."""
    found: set[Action] = set()
    pending = list(operands)
    while pending:
        operand = pending.pop()
        if not isinstance(operand, Made) or (attached and not operand.attached):
            continue
        if operand.action not in found:
            found.add(operand.action)
            pending += operand.action.operands
    return sorted(found, key=lambda action: action.serial)
