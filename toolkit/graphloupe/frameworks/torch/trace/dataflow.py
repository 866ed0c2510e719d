"""PyTorch's mutable memory as a flow of pure values: which value each tensor holds right now.

A view becomes a value only when something reads it. No tensor that the call made is kept alive.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch.multiprocessing.reductions import StorageWeakRef

from graphloupe.frameworks.torch.arrays import Key, Ref, Whole, is_plain, obstacle
from graphloupe.frameworks.torch.monitor.peaks import not_finite
from graphloupe.frameworks.torch.trace.backlog import Backlog
from graphloupe.frameworks.torch.trace.recipes import (
    Made,
    Outside,
    Recipe,
    Unseen,
    View,
    Write,
    copied,
    is_allocated,
    laid_out,
    seen_as,
)
from graphloupe.frameworks.torch.trace.tape import Event
from graphloupe.frameworks.torch.trace.values import is_finite, scaled
from graphloupe.record.values import Stats

UNSEEN_WRITE = "a write outside PyTorch"
_ALWAYS_COPIED = 1 << 16
"""A tensor from outside of up to so many bytes is copied, in case the user changes it later."""
_KEEPS_EVERY_ELEMENT = (
    *("view", "_unsafe_view", "_reshape_alias", "expand", "squeeze", "unsqueeze"),
    *("t", "transpose", "permute"),
)


@dataclass(eq=False, slots=True)
class _Region:
    """A part of a storage that one tensor brought in or made. Its views look into it."""

    ref: Ref
    content: int | Unseen
    outside: Outside | None = None
    views: dict[Key, int] = field(default_factory=dict)


class Dataflow:
    """`copies` has earlier values of tensors from outside. `room` is for those it makes itself."""

    def __init__(self, copies: Mapping[Key, Any], room: int) -> None:
        self.values: list[Made] = []
        self.leaves: dict[Key, int] = {}
        """The ids of the tensors from outside."""
        self.made: set[int] = set()
        """The storages that the call allocated."""
        self.backlog = Backlog()
        self._copies = copies
        self._room = room
        self._finite: dict[Key, bool] = {}
        self._regions: dict[int, list[_Region]] = {}
        self._weights: dict[int, list[tuple[Any, Ref]]] = {}
        self._bound: dict[Key, _Region] = {}
        self._parents: dict[Key, tuple[Ref, Event]] = {}
        # A weak reference lets the data go, but keeps its address from naming another storage.
        self._pins: dict[int, Any] = {}

    def ref(self, tensor: Any) -> Ref:
        """A reference that stays unique for as long as the flow lives."""
        ref = Ref(tensor) if obstacle(tensor) is None else Whole(tensor)
        if ref.storage not in self._pins:
            whole = isinstance(ref, Whole)
            self._pins[ref.storage] = tensor if whole else StorageWeakRef(tensor.untyped_storage())
        return ref

    def expect_weight(self, tensor: Any, ref: Ref) -> None:
        """Note a parameter, so that a view taken of it before the call is still known as its."""
        self._weights.setdefault(ref.storage, []).append((tensor, ref))

    def bytes_in_use(self) -> int:
        """The size of all memory seen so far that is still allocated."""
        return sum(
            region.ref.nbytes
            for storage, regions in self._regions.items()
            if storage > 0 and not self._pins[storage].expired()
            for region in regions
        )

    def add(
        self,
        tensor: Any,
        ref: Ref,
        recipe: Recipe,
        args: Iterable[int],
        event: Event | None,
        stats: Stats | Callable[[], Stats] | None = None,
    ) -> int:
        """Note a new value, and give its id. It is measured, unless `stats` are given."""
        made = Made(ref, recipe, tuple(args), stats or self.backlog.measure(tensor), event)
        if ref.layout.size == 1:
            made.scalar = copied(tensor, ref)
        self.values.append(made)
        return len(self.values) - 1

    def kept(self, tensor: Any, ref: Ref) -> Any:
        """A copy of the tensor, or None if there is no more room."""
        if ref.nbytes > self._room:
            return None
        self._room -= ref.nbytes
        return copied(tensor, ref)

    def allocated(self, ref: Ref, content: int | Unseen) -> None:
        """Note an op's result in new memory."""
        self.made.add(ref.storage)
        self._define(_Region(ref, content))

    def alias(self, view: Ref, base: Any, base_ref: Ref, event: Event) -> None:
        """Note that a view was taken of a tensor."""
        if view.key in self._bound or not (view.layout.size and base_ref.layout.size):
            return
        region = self._region(base, base_ref, event)
        if not event.name.startswith(("as_strided", "resize", "set_")):
            self._parents[view.key] = base_ref, event
        elif _contains(region.ref, view):
            self._parents[view.key] = region.ref, event
        else:
            return
        self._bound[view.key] = region

    def read(self, tensor: Any, ref: Ref, event: Event | None) -> int | None:
        """The value that a tensor holds; None for a view with no elements."""
        region = self._bound.get(ref.key)
        if region is not None and (id := region.views.get(ref.key)) is not None:
            return id
        if region is None and not ref.layout.size:
            return None
        region = self._region(tensor, ref, event)
        # Go up to a view whose value is known, and then down again.
        chain, view = [], ref
        while view.key not in region.views and view.key != region.ref.key:
            parent, taken = self._parents.get(view.key, (region.ref, event))
            chain.append((view, parent, taken))
            view = parent
        id = region.views.get(view.key)
        if id is None:
            id = region.views[view.key] = self._content(region, tensor, ref, event)
        for view, parent, taken in reversed(chain):
            name = taken.name.removesuffix("_") if view.key in self._parents and taken else "view"
            times, rest = divmod(view.layout.size, parent.layout.size)
            keeps_all = name in _KEEPS_EVERY_ELEMENT and view.dtype == parent.dtype and not rest
            if keeps_all and view.key in self._parents:
                base = self.values[id]
                stats = base.measured if times == 1 else partial(_repeated, base, times)
                self.values.append(Made(view, View(name), (id,), stats, taken))
                region.views[view.key] = id = len(self.values) - 1
                continue
            id = self.add(seen_as(view, tensor.detach(), ref), view, View(name), [id], taken)
            region.views[view.key] = id
        return id

    def is_unseen(self, ref: Ref) -> bool:
        """Whether a tensor's memory awaits its first read since code out of sight could fill it."""
        return any(isinstance(each.content, Unseen) for each in self._regions.get(ref.storage, ()))

    def reread(self, tensor: Any, ref: Ref, event: Event | None) -> int | None:
        """As `read`, but making sure that nothing out of sight has spoilt or mended the tensor."""
        id = self.read(tensor, ref, event)
        if (
            id is None
            or isinstance(ref, Whole)
            or self.values[id].stats.finite == self._is_finite(tensor, ref)
        ):
            return id
        self.write_unseen(tensor, ref, Unseen(UNSEEN_WRITE, (), event))
        return self.read(tensor, ref, event)

    def check_at_once(self, tensors: Iterable[Any]) -> None:
        """Once the call has ended, find which of these are finite, with one wait for them all."""
        pairs = [(tensor, self.ref(tensor)) for tensor in filter(is_plain, tensors)]
        by_key = {ref.key: tensor for tensor, ref in pairs if is_allocated(ref, tensor)}
        bad = set(map(id, not_finite(list(by_key.values()))))
        self._finite = {key: id(tensor) not in bad for key, tensor in by_key.items()}

    def _is_finite(self, tensor: Any, ref: Ref) -> bool:
        return self._finite[ref.key] if ref.key in self._finite else is_finite(tensor)

    def was_spoilt_unseen(self, tensor: Any, ref: Ref) -> bool:
        """Whether a tensor that no op has touched was finite before the call, and is so no more."""
        copy = None if ref.storage in self._regions else self._copies.get(ref.key)
        return copy is not None and not self._is_finite(tensor, ref) and is_finite(copy)

    def add_unseen(self, tensor: Any, ref: Ref, unseen: Unseen) -> int:
        """Note a value that cannot be made again, and keep it if there is room."""
        unseen.copy = self.kept(tensor, ref)
        return self.add(tensor, ref, unseen, unseen.args, unseen.event)

    def protect(self, tensor: Any, ref: Ref, event: Event) -> None:
        """A tensor is about to be written to. If it comes from outside, its values are kept."""
        if ref.storage in self.made or not ref.layout.size:
            return
        own = self._region(tensor, ref, event)
        for region in self._regions[ref.storage]:
            outside = region.outside
            if outside and not outside.written_to and (region is own or _overlap(region.ref, ref)):
                if outside.copy is None:
                    outside.copy = copied(outside.memory, region.ref)
                outside.written_to = True

    def write(self, tensor: Any, ref: Ref, id: int, event: Event) -> None:
        """Note that an op has stored a value through a tensor."""
        if not ref.layout.size:
            return
        region = self._find(ref)
        if region is None:  # `out=` has resized it.
            region = self._define(_Region(ref, id))
        elif ref.key == region.ref.key or (ref.layout.dense and ref.span == region.ref.span):
            region.ref, region.content = ref, id
        else:
            args = self._content(region, tensor, ref, event), id
            whole = seen_as(region.ref, tensor.detach(), ref)
            region.content = self.add(whole, region.ref, Write(), args, event)
        region.views = {ref.key: id}
        for other in self._regions[ref.storage]:
            if other is not region and _overlap(other.ref, ref):
                self._blur(other, Unseen("shared memory", (id,), event))

    def write_unseen(self, tensor: Any, ref: Ref, unseen: Unseen) -> None:
        """Note that code out of sight is writing to a tensor, and may not have finished."""
        if ref.layout.size:
            self._region(tensor, ref, unseen.event)
            for region in self._regions[ref.storage]:
                if _overlap(region.ref, ref):
                    self._blur(region, Unseen(unseen.name, unseen.args, unseen.event))

    def _blur(self, region: _Region, unseen: Unseen) -> None:
        before = region.content.args if isinstance(region.content, Unseen) else (region.content,)
        unseen.args = tuple(dict.fromkeys((*unseen.args, *before)))
        region.content, region.views = unseen, {}

    def _content(self, region: _Region, tensor: Any, ref: Ref, event: Event | None) -> int:
        """The value of a whole region. `tensor`, at `ref`, gives access to its memory."""
        if isinstance(unseen := region.content, Unseen):
            whole = seen_as(region.ref, tensor.detach(), ref)
            unseen.event = unseen.event or event
            region.content = self.add_unseen(whole, region.ref, unseen)
        assert isinstance(region.content, int)
        return region.content

    def bring_in(self, tensor: Any, ref: Ref, event: Event | None) -> int:
        """Take a tensor as one from outside, even if it lies within another."""
        if ref.key not in self.leaves:
            outside = Outside(tensor, tensor.detach())
            if (copy := self._copies.get(ref.key)) is not None:
                outside.copy, outside.copy_is_lent = laid_out(copy, ref), True
            elif ref.nbytes <= _ALWAYS_COPIED or event is None:
                outside.copy = self.kept(tensor, ref)
            self.leaves[ref.key] = id = self.add(tensor, ref, outside, (), event)
            self._define(_Region(ref, id, outside))
        return self.leaves[ref.key]

    def _define(self, region: _Region) -> _Region:
        self._regions.setdefault(region.ref.storage, []).append(region)
        self._bound[region.ref.key] = region
        return region

    def _find(self, ref: Ref) -> _Region | None:
        if ref.key not in self._bound:
            for region in self._regions.get(ref.storage, ()):
                if _contains(region.ref, ref):
                    self._bound[ref.key] = region
                    break
        return self._bound.get(ref.key)

    def _region(self, tensor: Any, ref: Ref, event: Event | None) -> _Region:
        if (region := self._find(ref)) is not None:
            return region
        if ref.storage in self.made:  # It has grown, or this reaches beyond what was filled.
            known = [each.content for each in self._regions[ref.storage]]
            args = tuple(each for each in known if isinstance(each, int))
            return self._define(_Region(ref, Unseen("resize", args)))
        for weight, whole in self._weights.get(ref.storage, ()):
            if _contains(whole, ref):
                self.bring_in(weight, whole, event)
                return self._bound.setdefault(ref.key, self._bound[whole.key])
        self.bring_in(tensor, ref, event)
        return self._bound[ref.key]


def _repeated(base: Made, times: int) -> Stats:
    return scaled(base.stats, times)


def _contains(outer: Ref, inner: Ref) -> bool:
    if inner.span.start < outer.span.start or inner.span.stop > outer.span.stop:
        return False
    comparable = outer.dtype.itemsize == inner.dtype.itemsize
    return outer.layout.dense or (comparable and outer.layout.contains(inner.layout))


def _overlap(a: Ref, b: Ref) -> bool:
    if a.span.start >= b.span.stop or b.span.start >= a.span.stop:
        return False
    both_dense = a.layout.dense and b.layout.dense
    return both_dense or a.dtype.itemsize != b.dtype.itemsize or a.layout.overlaps(b.layout)
