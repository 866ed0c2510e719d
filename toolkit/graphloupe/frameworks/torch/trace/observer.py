"""Seeing each op of a real call, with its line, its module and the op that it differentiates."""

from __future__ import annotations

import bisect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from graphloupe.frameworks.torch import compat
from graphloupe.frameworks.torch.arrays import refs
from graphloupe.frameworks.torch.trace import sites
from graphloupe.frameworks.torch.trace.sites import Site, Sites
from graphloupe.frameworks.torch.trace.tape import Event

_BULK_READS = ("tolist", "numpy", "__array__", "__dlpack__")
_QUESTIONS = frozenset(
    ("size", "dim", "numel", "shape", "dtype", "device", "ndim", "grad", "is_sparse", "is_complex")
)
"""They are asked often, and run no op."""
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_NODES_AFTER_AN_OP = 8
"""An in-place op on a view makes a few autograd nodes after it."""


class Observer(compat.DispatchMode):
    """Sees each op below autograd and autocast, in the forward pass, backward pass and optimizer.

    A subclass says what is kept of each op, and of the three things that no op would show.
    """

    def __init__(self, made: set[int]) -> None:
        super().__init__()
        self.made = made
        """The storages that the call has allocated."""
        self.optimizers: list[Any] = []
        self.via: str | None = None
        self.checking = False
        """Whether values are now read only to validate them, as `one_hot` does."""
        self._sites = Sites()
        self._forward = _ForwardOps()

    def record(self, function: Callable[[], Any]) -> Any:
        with _Calls(self), self:
            return function()

    def note_read(self, tensor: Any) -> None:
        """Python is taking all of a tensor's values."""
        raise NotImplementedError

    def note_address(self, tensor: Any) -> None:
        """Python is taking a tensor's address, perhaps for a kernel of the user's."""
        return

    def note_repointing(self, tensor: Any) -> None:
        """`tensor.data = …` is about to run."""
        raise NotImplementedError

    def note_literal(self, tensor: Any, written: float) -> None:
        """A scalar was made from this Python number."""
        raise NotImplementedError

    def _located(self) -> tuple[Site, Event | None]:
        """Where the running op is, and for a backward op, the op that it differentiates."""
        site = self._sites.here(self.via)
        if site.optimizer is not None and site.optimizer not in self.optimizers:
            self.optimizers.append(site.optimizer)
        forward = self._forward.differentiated() if site.phase == "backward" else None
        if forward is None:
            return site, None
        source = forward.site.source if site.in_engine else site.source
        return Site(source, forward.site.module, *site[2:]), forward


class _ForwardOps:
    """Finds the forward op that a backward op differentiates, by autograd's node numbers."""

    def __init__(self) -> None:
        self._numbers: list[int] = []
        self._events: dict[int, list[Event]] = {}
        self._latest: tuple[int, Event | None] = -1, None
        """The number of the latest backward node, and its op."""

    def add(self, event: Event) -> None:
        number = compat.newest_node_number()
        if number not in self._events:
            bisect.insort(self._numbers, number)
        self._events.setdefault(number, []).append(event)

    def differentiated(self) -> Event | None:
        """The op whose backward node is running, if it was recorded."""
        node = compat.running_autograd_node()
        if node is None or not self._numbers:
            return None
        if (number := compat.node_number(node)) != self._latest[0]:
            self._latest = number, self._find(number, node.name().partition("Backward")[0].lower())
        return self._latest[1]

    def _find(self, number: int, name: str) -> Event | None:
        if not self._numbers[0] <= number <= self._numbers[-1] + _NODES_AFTER_AN_OP:
            return None
        if "copyslices" in name:  # That node is made after its op, not before.
            number -= 1
        place = max(bisect.bisect(self._numbers, number) - 1, 0)
        events = self._events[self._numbers[place]]
        named = [event for event in events if event.name.replace("_", "") == name]
        working = [event for event in events if event.name != "detach"]
        return (named or working or events)[0]


def is_recording() -> bool:
    """Whether an observer sees this thread's ops."""
    return any(isinstance(mode, Observer) for mode in compat.dispatch_modes())


@contextmanager
def plainly() -> Iterator[None]:
    """Run ops as they are: with no autograd, no autocast and no mode of anyone's."""
    had_gradients = torch.is_grad_enabled()
    with (
        compat.without_dispatch_modes() if compat.dispatch_mode_count() else nullcontext(),
        compat.without_function_modes(),
        compat.without_autocast(),
    ):
        try:
            compat.set_grad_enabled(False)
            yield
        finally:
            compat.set_grad_enabled(had_gradients)


def eagerly() -> AbstractContextManager[Any]:
    """Run compiled code eagerly, since a compiled kernel would hide its ops."""
    if "torch._dynamo" not in sys.modules:  # Then nothing is compiled, and loading takes seconds.
        return nullcontext()
    return torch.compiler.set_stance("force_eager")


def generator_of(event: Event) -> Any:
    """The generator that a random op draws from."""
    if (given := event.arguments.get("generator")) is not None:
        return given
    devices = [event.arguments.get("device"), *(ref.device for ref in refs(event.arguments))]
    device = next((each for each in devices if each is not None), torch.device("cpu"))
    if device.type != "cuda":
        return torch.default_generator
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.default_generators[index]


class _Calls(TorchFunctionMode):  # type: ignore[misc]
    """Sees the function that the user's line called, and the reads that never become an op."""

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer

    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), options: Any = None
    ) -> Any:
        observer, options = self._observer, options or {}
        name = getattr(function, "__name__", "")
        if name in _QUESTIONS or (
            name == "__get__" and getattr(function.__self__, "__name__", "") in _QUESTIONS
        ):
            return function(*args, **options)
        outer = observer.via, observer.checking
        observer.via = sites.via_of(function)
        classes = args[1] if len(args) > 1 else options.get("num_classes", -1)
        observer.checking = name == "one_hot" and classes > 0
        try:
            if name in _BULK_READS:
                observer.note_read(args[0])
            elif name == "data_ptr":
                observer.note_address(args[0])
            elif name == "__set__" and function.__self__ is compat.DATA_ATTRIBUTE:
                observer.note_repointing(args[0])
            result = (_unfused()(function) if name in _RECURRENT else function)(*args, **options)
        finally:
            observer.via, observer.checking = outer
        if name in ("tensor", "as_tensor", "new_tensor") and args and type(args[-1]) is float:
            observer.note_literal(result, args[-1])
        return result


@contextmanager
def _unfused() -> Iterator[None]:
    """A fused recurrent layer hands its backward pass an opaque workspace. Its cells do not."""
    before = torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled
    torch.backends.mkldnn.enabled = torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled = before
