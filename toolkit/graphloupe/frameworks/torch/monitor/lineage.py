"""How each tensor between the batch and the loss was made, so that the call can be made again.

An action is kept alive by the tensors that it made, as an autograd node is. It holds only what came
from outside, such as the batch, so it prolongs the life of no activation.
"""

from __future__ import annotations

import functools
import itertools
import os
import random
import re
import sys
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from graphloupe.frameworks.torch import compat, nests
from graphloupe.frameworks.torch.arrays import is_plain
from graphloupe.ir.user_code import DEMO, OURS, is_installed

_TORCH = os.path.dirname(torch.__file__) + os.sep
_SCALE = torch.amp.GradScaler.scale.__code__
AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")
_MOST_LOOSE_OPS = 512
_MOST_WRITES = 4096
_OLDEST = 4
"""For how many calls a tensor that awaits a `backward()` is remembered."""
_RANDOM = re.compile(r"rand|dropout|bernoulli|multinomial|^normal_?$|uniform|gumbel|rrelu|sample")
_WRITES = re.compile(r"[^_]_$|^__(setitem|set|i(add|sub|mul|truediv|pow|matmul|and|or))__$")
MOVES = frozenset(
    ("__getitem__", "__get__", "to", "cpu", "cuda", "pin_memory", "clone", "detach", "contiguous",
     "view", "reshape", "flatten", "squeeze", "unsqueeze", "permute", "transpose", "stack", "cat",
     "unbind", "split", "chunk", "index_select")
)  # fmt: skip
"""What a data loader does to each example. It cannot make a NaN, and so is not worth recording."""
_NOT_COMPUTED = frozenset(("register_hook", "retain_grad", "__deepcopy__", "__reduce_ex__"))
_SET_GRAD = torch.Tensor.grad.__set__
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


@dataclass(slots=True, eq=False)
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
    with_gradients: bool = True
    autocast: Sequence[tuple[str, Any]] = ()
    random: RandomState | None = None
    is_unit: bool = False
    writes: bool = False
    """Whether it changes its first argument, which then counts as its result."""
    on_gradients: bool = False
    loss: Any = None
    """The loss and the scale, if this is a GradScaler's multiplication of them."""
    nodes: range = range(0)
    """For a unit, the numbers of the autograd nodes that it made."""
    transformed: tuple[weakref.ref[Any], Operand] | None = None
    """The distribution's transform that ran this op, and what that transform was given."""
    cached: Operand | None = None
    """If this op helps to invert a transform, what a cache would give in place of the inverse."""
    notes: Any = None
    """The monitor's own."""


# Operands stand in nests of arguments, where a dataclass or a tuple would count as a nest itself.
class Given:
    """A tensor from outside."""

    def __init__(self, tensor: Any, version: int) -> None:
        self.tensor = tensor
        self.version = version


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


class _Entry(NamedTuple):
    tensor: weakref.ref[Any]
    made: Made
    version: int


@functools.lru_cache(4096)
def _kind(function: Any) -> tuple[Literal["random", "move", "ignored", "other"], bool]:
    """What sort of op this is, and whether it writes to its first argument."""
    name = getattr(function, "__name__", "")
    writes = bool(_WRITES.search(name))
    if name in _NOT_COMPUTED:
        return "ignored", writes
    if _RANDOM.search(name) or name == "scaled_dot_product_attention":
        return "random", writes
    return "move" if name in MOVES else "other", writes


class Lineage:
    """The actions behind the tensors that may yet reach a loss."""

    def __init__(self) -> None:
        self.calls = 0
        self.gradient_writes: list[Action] = []
        """What the user's own code has done to the gradients since the latest call."""
        self._gradients: Mapping[int, Any] = {}
        self._attached: dict[int, _Entry] = {}
        self._loose: dict[int, _Entry] = {}
        """Tensors with no autograd graph. Nothing bounds a chain of these, so it is often cut."""
        self._loose_ops = 0
        self._units: deque[Action] = deque(maxlen=16)
        self._transforms: dict[int, int] = {}
        """By a transform's id, the serial of the op whose result its cache would now hold."""

    def begin_unit(self, function: Any, args: Sequence[Any], named: Mapping[str, Any]) -> Action:
        action = Action(function, self.calls, is_unit=True, random=RandomState.now())
        found = nests.leaves((args, named))
        tensors = {path: each for path, each in found.items() if isinstance(each, torch.Tensor)}
        operands = {path: self._operand(each, action) for path, each in tensors.items()}
        action.args, action.named = nests.replaced((args, named), operands)
        _note_context(action)
        # An evaluation pass, or a long recurrence. Its batches must not pile up.
        if len(self._units) == self._units.maxlen or self._has_run_twice(function):
            self._forget_loose()
        action.nodes = range(compat.newest_node_number() + 1, sys.maxsize)
        self._units.append(action)
        return action

    def _has_run_twice(self, function: Any) -> bool:
        return sum(each.function is function for each in self._units) > 1

    def end_unit(self, action: Action, result: Any, *, compiled: bool = False) -> None:
        """With `compiled`, the result is that of a graph within the action's function."""
        action.nodes = range(action.nodes.start, compat.newest_node_number() + 1)
        kinds: list[tuple[Any, Any]] = []
        for path, tensor in nests.leaves(result).items():
            if isinstance(tensor, torch.Tensor):
                kind = tensor.shape, tensor.dtype
                like = Lookalike(*kind, None, kinds.count(kind)) if compiled else None
                kinds.append(kind)
                self._remember(tensor, action, like or path)

    def begin_op(self, function: Any, args: Sequence[Any], named: Mapping[str, Any]) -> Any:
        """The op's action and first argument, if it may matter."""
        if function == _SET_GRAD and args[1] is None:
            return None
        kind, writes = _kind(function)
        tensors = _tensors_in((*args, *named.values()))
        if not tensors or kind == "ignored":
            return None
        attached = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        attached = attached and function != _SET_GRAD
        known = any(id(each) in self._loose or self._is_gradient(each) for each in tensors)
        writes = bool(args) and (writes or bool(named.get("inplace")))
        if not attached:
            if kind == "random" or (kind == "move" and not known and not _narrows(args, named)):
                return None
            if writes and not (known and self._may_write(args[0], function)):
                return None
        elif writes and isinstance(target := args[0], torch.Tensor):
            if target.is_leaf and target.requires_grad:
                return None  # A setting of a parameter's, not a computation.
            self._adopt(target)
        action = Action(function, self.calls, writes=writes)
        action.args = self._replaced(args, action)
        action.named = {key: self._replaced(each, action) for key, each in named.items()}
        if kind == "random":
            action.random = RandomState.now()
        if frame := _note_context(action, args):
            self._note_transform(action, frame)
        return action, args[0] if args and function != _SET_GRAD else None

    def _note_transform(self, action: Action, frame: FrameType) -> None:
        """Follow the cache that a transform lacks, since a repeat of its ops runs none of it."""
        transform, given = (frame.f_locals[name] for name in frame.f_code.co_varnames[:2])
        if not isinstance(given, torch.Tensor):
            return
        origin = self.origin(given)
        if frame.f_code is compat.TRANSFORM:
            action.transformed = weakref.ref(transform), origin
            self._transforms[id(transform)] = action.serial
            return
        if isinstance(origin, Made):  # The transform after this one may have had its cache too.
            origin = origin.action.cached or origin
        latest = self._transforms.pop(id(transform), None)
        if isinstance(origin, Made) and origin.action.serial == latest:
            assert origin.action.transformed is not None
            maker, cached = origin.action.transformed
            if maker() is transform:
                action.cached, self._transforms[id(transform)] = cached, latest
                action.operands.append(cached)

    def _adopt(self, tensor: Any) -> None:
        """Keep the value of a tensor from outside that is about to be written to."""
        if not isinstance(self.origin(tensor), Given):
            return
        if (base := compat.base_of(tensor)) is None:
            copy = tensor.detach().clone()
            operand: Operand = Given(copy, compat.version(copy))
            action = Action(torch.clone, self.calls, [operand], {}, [operand])
        else:
            self._adopt(base)
            operand, offset = self.origin(base), tensor.storage_offset() - base.storage_offset()
            layout = [operand, tensor.shape, tensor.stride(), offset]
            action = Action(torch.as_strided, self.calls, layout, {}, [operand])
        self._remember(tensor, action, "")

    def _may_write(self, target: Any, function: Any) -> bool:
        """Whether to repeat a write outside autograd. It must not reach a weight or a data set."""
        if function == _SET_GRAD:
            return True
        first = target[0] if isinstance(target, list | tuple) and target else target
        if self._is_gradient(first):
            return True
        entry = self._loose.get(id(first))
        return entry is not None and (entry.made.action.on_gradients or _is_own_memory(entry))

    def end_op(self, token: tuple[Action, Any], result: Any) -> None:
        action, first = token
        if action.writes:
            if action.on_gradients and len(self.gradient_writes) < _MOST_WRITES:
                self.gradient_writes.append(action)
            if isinstance(first, torch.Tensor) and not self._is_gradient(first):
                self._remember(first, action, "")
                self._pass_write_to_base(first, action)
        elif isinstance(result, torch.Tensor):
            if result is not first:
                self._remember(result, action, "")
        elif isinstance(result, list | tuple):
            for at, each in enumerate(result):
                if isinstance(each, torch.Tensor):
                    self._remember(each, action, f"[{at}]")
        self._loose_ops += 1
        if self._loose_ops > _MOST_LOOSE_OPS:
            self._forget_loose()

    def _pass_write_to_base(self, view: Any, write: Action) -> None:
        base = compat.base_of(view)
        if base is not None and (entry := self._entry(base)) is not None:
            operands: list[Operand] = [entry.made, Made(write, "", view.requires_grad)]
            joined = Action(_first, write.oldest_call, operands, {}, operands)
            self._remember(base, joined, "")

    def _replaced(self, value: Any, action: Action) -> Any:
        if isinstance(value, torch.Tensor):
            return self._operand(value, action)
        if type(value) in (list, tuple):
            return type(value)([self._replaced(each, action) for each in value])
        return value

    def _operand(self, tensor: Any, action: Action) -> Operand:
        operand = self.origin(tensor)
        action.operands.append(operand)
        if isinstance(operand, Made):
            action.oldest_call = min(action.oldest_call, operand.action.oldest_call)
            action.on_gradients |= operand.action.on_gradients
        action.on_gradients |= isinstance(operand, GradientOf)
        return operand

    def _is_gradient(self, tensor: Any) -> bool:
        return (owner := self._gradients.get(id(tensor))) is not None and owner.grad is tensor

    def _entry(self, tensor: Any) -> _Entry | None:
        entry = self._attached.get(id(tensor)) or self._loose.get(id(tensor))
        return entry if entry is not None and entry.tensor() is tensor else None

    def origin(self, tensor: Any) -> Operand:
        """Where a tensor's present value came from."""
        version = compat.version(tensor)
        if (entry := self._entry(tensor)) is not None:
            # A write to an attached tensor went through an action, which its reader may share.
            if entry.version == version or entry.made.attached:
                return entry.made
        elif self._is_gradient(tensor):
            return GradientOf(self._gradients[id(tensor)])
        if (node := tensor.grad_fn) is not None:
            number = compat.node_number(node)
            for unit in self._units:
                if number in unit.nodes:
                    kind = tensor.shape, tensor.dtype, node.name()
                    like = Lookalike(*kind, number - unit.nodes.start, tensor.output_nr)
                    return Made(unit, like, True)
        return Given(tensor, version)

    def _remember(self, tensor: Any, action: Action, path: str | Lookalike) -> None:
        if isinstance(tensor, torch.nn.Parameter) or not is_plain(tensor):
            return
        key, attached = id(tensor), tensor.grad_fn is not None
        self._attached.pop(key, None)
        table = self._attached if attached else self._loose
        forget = functools.partial(table.pop, key)  # It is given the reference as its default.
        made = Made(action, path, attached)
        table[key] = _Entry(weakref.ref(tensor, forget), made, compat.version(tensor))

    def _forget_loose(self) -> None:
        self._loose.clear()
        self._units.clear()
        self._loose_ops = 0

    def end_call(self, spent: Collection[Action], gradients: Mapping[int, Any]) -> None:
        """Forget what no later loss can need, such as the actions whose graph is now `spent`.

        `gradients` has each parameter by its gradient's id.
        """
        self.calls += 1
        for key, entry in list(self._attached.items()):
            action = entry.made.action
            if action in spent or action.oldest_call < self.calls - _OLDEST:
                self._attached.pop(key, None)
        self._forget_loose()
        self._gradients, self.gradient_writes, self._transforms = gradients, [], {}


def _narrows(args: Sequence[Any], named: Mapping[str, Any]) -> bool:
    """Whether a move also casts to half precision, and so may overflow or round onto a pole."""
    targets = (getattr(each, "dtype", each) for each in (*args[1:], *named.values()))
    return any(each is torch.float16 or each is torch.bfloat16 for each in targets)


def _first(base: Any, _written_view: Any) -> Any:
    return base


def _is_own_memory(entry: _Entry) -> bool:
    """Whether an op computed this tensor, so that a repeat of the op makes another."""
    tensor, function = entry.tensor(), entry.made.action.function
    return tensor is not None and compat.base_of(tensor) is None and _kind(function)[0] != "move"


def _tensors_in(values: Iterable[Any]) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif type(value) in (list, tuple):
            found += _tensors_in(value)
    return found


def _note_context(action: Action, args: Sequence[Any] = ()) -> FrameType | None:
    """Note the autograd and autocast state, the calling lines, and a scaler that is at work.

    It gives the frame of the innermost transform that is running, if one is.
    """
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
        frame = frame.f_back
    action.sites = sites
    return transform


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
