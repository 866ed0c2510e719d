"""The values of a traced call, each with the recipe that makes it again from its operands.

A value is a tensor with the dtype, shape and strides of its `Ref`. No recipe writes to an operand.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from graphloupe.frameworks.torch import compat
from graphloupe.frameworks.torch.arrays import Ref, Whole, flat, mapped, refs
from graphloupe.frameworks.torch.trace.tape import Event, called, new_results
from graphloupe.frameworks.torch.translate.running import drawing
from graphloupe.record.values import Stats


@dataclass(eq=False, slots=True)
class Outside:
    """A tensor that the call found, as against one that its ops made."""

    tensor: Any
    memory: Any
    """What the tensor looked at. `p.data = …` points it elsewhere."""
    copy: Any = None
    """Its values before the call. With no copy, they are read from `memory`."""
    copy_is_lent: bool = False
    """Whether the copy is that of whoever asked for the trace, who also puts it back."""
    written_to: bool = False
    literal: bool = False
    """Whether the call built it from Python's data, as `torch.tensor` does."""
    number: float | None = None
    """For a scalar literal, the number as it was written."""


@dataclass(eq=False, slots=True)
class Unseen:
    """Memory that no op filled: it is as `torch.empty` left it, or as code out of sight did.

    Such a value cannot be made again, so it is kept when it is first read, if there is room.
    """

    name: str
    args: tuple[int, ...] = ()
    """The values that the code out of sight was given."""
    event: Event | None = None
    copy: Any = None


@dataclass(eq=False, slots=True)
class View:
    """Another look at the memory of the one operand."""

    name: str


@dataclass(eq=False, slots=True)
class Write:
    """The first operand, once the second has been stored through a view of it."""


@dataclass(eq=False, slots=True)
class OpCall:
    """One run of an op, which all of its results share."""

    event: Event
    places: list[int | None]
    """For each `Ref` argument, its position in `args`; None if only its shape matters."""
    results: list[int | None] = field(default_factory=list)
    """For each `Ref` target, its value's id."""

    def run(self, operands: Sequence[Any], bases: Sequence[Ref]) -> list[Any]:
        """A tensor for each of the event's `Ref` targets. `bases` are the operands' own refs."""
        event, places = self.event, iter(self.places)

        def argument(written: bool, ref: Ref) -> Any:
            if (at := next(places)) is None:
                return blank(ref)
            tensor = seen_as(ref, operands[at], bases[at])
            return copied(tensor, ref) if written else tensor

        arguments = {
            name: mapped(partial(argument, name in event.changed), value)
            for name, value in event.arguments.items()
        }
        with drawing(event):
            result = called(event.op, arguments)
        returned = zip(event.returned, new_results(event.op, result), strict=False)
        changed = flat([arguments[name] for name in event.changed])
        tensors = [each for ref, each in returned if ref is not None]
        tensors += [each for each in changed if each is not None]
        return [laid_out(*pair) for pair in zip(tensors, refs(event.targets), strict=True)]

    def argument_names(self) -> list[str]:
        """The schema's name for each `Ref` argument."""
        return [
            name
            for name, value in self.event.arguments.items()
            for each in (value if type(value) is list else (value,))
            if isinstance(each, Ref)
        ]


Recipe = Outside | Unseen | View | Write | OpCall


@dataclass(eq=False, slots=True)
class Made:
    """One value of the call. Its id is its place in the order in which they were made."""

    ref: Ref
    recipe: Recipe
    args: tuple[int, ...]
    measured: Stats | Callable[[], Stats]
    """Its statistics, or what gives them once its device has caught up."""
    event: Event | None
    """The op that made it, or that first read it."""
    scalar: Any = None
    """The value itself, if it has only one element."""

    @property
    def stats(self) -> Stats:
        if not isinstance(self.measured, Stats):
            self.measured = self.measured()
        return self.measured


def blank(ref: Ref) -> Any:
    """An undefined tensor that is laid out as `ref` is."""
    if isinstance(ref, Whole):
        return torch.empty(ref.shape, dtype=ref.torch_dtype, device=ref.device)
    tensor = torch.empty_strided(ref.shape, ref.strides, dtype=ref.torch_dtype, device=ref.device)
    return tensor.conj() if ref.conjugate else tensor


def copied(tensor: Any, ref: Ref) -> Any:
    """A tensor's values in new memory that is laid out as `ref` is."""
    if isinstance(ref, Whole):
        return tensor.detach().clone()
    if not ref.shape and not ref.conjugate and not compat.is_lazy_zero(tensor):
        return tensor.detach().to(ref.device, ref.torch_dtype, copy=True)
    copy = blank(ref)
    once(copy, ref).copy_(once(tensor.detach(), ref))
    return copy


def once(tensor: Any, ref: Ref) -> Any:
    """The tensor without the repeats that an expanded `ref` has, which cannot be written to."""
    if all(ref.strides):
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in ref.strides)]


def is_allocated(ref: Ref, tensor: Any) -> bool:
    """Whether a tensor has its memory, which FSDP frees between a weight's uses."""
    if isinstance(ref, Whole) or not ref.layout.size:
        return True
    return bool(tensor.untyped_storage().nbytes() >= ref.span.stop)


def laid_out(tensor: Any, ref: Ref) -> Any:
    """The tensor, with the dtype and strides of `ref`. It is copied only if it has others."""
    if isinstance(ref, Whole) or tuple(tensor.shape) != ref.shape:
        return tensor
    alike = (tensor.stride(), tensor.dtype, tensor.is_conj())
    if alike == (ref.strides, ref.torch_dtype, ref.conjugate) and not compat.is_lazy_zero(tensor):
        return tensor
    return copied(tensor, ref)


def seen_as(view: Ref, tensor: Any, base: Ref) -> Any:
    """What `view` sees of the memory that `tensor` holds in place of `base`."""
    if view is base or isinstance(view, Whole):
        return tensor
    start = tensor.storage_offset() * tensor.element_size() + view.span.start - base.span.start
    offset = start // view.torch_dtype.itemsize
    if view.torch_dtype == base.torch_dtype and view.conjugate == base.conjugate:
        return tensor.as_strided(view.shape, view.strides, offset)
    other = torch.empty(0, dtype=view.torch_dtype, device=view.device)
    other.set_(tensor.untyped_storage(), offset, view.shape, view.strides)
    return other.conj() if view.conjugate else other


def is_non_finite_number(argument: Any) -> bool:
    return type(argument) is float and not math.isfinite(argument)
