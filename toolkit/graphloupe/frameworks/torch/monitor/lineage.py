"""How each tensor between the batch and the loss was made, so that the call can be made again."""

from __future__ import annotations

import functools
import re
import sys
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch

from graphloupe.frameworks.torch import compat, nests
from graphloupe.frameworks.torch.arrays import is_plain
from graphloupe.frameworks.torch.monitor.actions import (
    Action,
    Given,
    Glimpse,
    GradientOf,
    Lookalike,
    Made,
    Operand,
    RandomState,
    note_context,
)
from graphloupe.frameworks.torch.monitor.hand_writes import HandWrites
from graphloupe.frameworks.torch.monitor.kept_values import (
    KeptObject,
    NotKeptError,
    is_constant,
    variables_at,
    with_parts,
)

_MOST_LOOSE_OPS = 512
_MOST_LEAVES = 64
_DEEPEST_OBJECTS = 3
_MOST_BATCHES = 2
_MOST_WRITES = 4096
_LARGEST_COPY = 1 << 20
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
_SET_REQUIRES_GRAD = (torch.Tensor.requires_grad.__set__, torch.Tensor.requires_grad_)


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

    def __init__(self, hand_writes: HandWrites | None = None) -> None:
        self.calls = 0
        self._hand_writes = hand_writes or HandWrites()
        self.gradient_writes: list[Action] = []
        """What the user's own code has done to the gradients since the latest call."""
        self._gradients: Mapping[int, Any] = {}
        self._attached: dict[int, _Entry] = {}
        self._loose: dict[int, _Entry] = {}
        """Tensors with no autograd graph. Nothing bounds a chain of these, so it is often cut."""
        self._forgotten = weakref.WeakValueDictionary[int, Any]()
        """The tensors at which it has been cut, by id."""
        self._loose_ops = self._leaves = self._tensors_read = 0
        self._batches: dict[int, tuple[int, int]] = {}
        """For each unit, its runs on new data since the latest cut, and `_tensors_read` then."""
        self._units: deque[Action] = deque(maxlen=16)
        self._read: weakref.WeakValueDictionary[int, Given] = weakref.WeakValueDictionary()
        """The operand that stands for each tensor from outside, by its id."""
        self._not_kept: set[type] = set()
        self._line: tuple[Any, Mapping[str, Any]] = None, {}
        """The place of the latest call of a library's Python, and the variables there."""
        self._transforms: dict[int, int] = {}
        """By a transform's id, the serial of the op whose result its cache would now hold."""

    def begin_unit(self, function: Any, args: Sequence[Any], named: Mapping[str, Any]) -> Action:
        action = Action(function, self.calls, is_unit=True, random=RandomState.now())
        found = nests.leaves((args, named))
        tensors = {path: each for path, each in found.items() if isinstance(each, torch.Tensor)}
        operands = {path: self._operand(each, action) for path, each in tensors.items()}
        others = ((path, each) for path, each in found.items() if path not in tensors)
        objects = {path: kept for path, each in others if (kept := self._kept(each, action))}
        action.args, action.named = nests.replaced((args, named), operands | objects)
        note_context(action)
        batches, seen = self._batches.get(id(function), (0, -1))
        batches += seen != self._tensors_read
        if batches > _MOST_BATCHES:  # It is an evaluation pass, whose batches must not pile up.
            self._forget_loose()
            batches = 1
        self._batches[id(function)] = batches, self._tensors_read
        self._count_loose_op()
        action.nodes = range(compat.newest_node_number() + 1, sys.maxsize)
        self._units.append(action)
        return action

    def _kept(self, value: Any, action: Action) -> KeptObject | None:
        """An argument that is an object with tensors, as it is now. The unit may change it.

        None is kept for inference, nor in a long chain of calls, or each old cache would be.
        """
        if is_constant(value) or type(value) in self._not_kept or not torch.is_grad_enabled():
            return None
        operands: list[Operand] = []

        def operand(part: Any) -> Any:
            if not issubclass(type(part), torch.Tensor):
                return part
            operands.append(self.origin(part))
            return operands[-1]

        try:
            parts = with_parts(value, operand)
        except Exception:  # It is too large or too odd, and the loop must go on.
            self._not_kept.add(type(value))
            return None
        depths = (each.action.objects_deep for each in operands if isinstance(each, Made))
        if not operands or (depth := max([action.objects_deep, *depths])) >= _DEEPEST_OBJECTS:
            return None
        for each in operands:
            _add_operand(action, each)
        action.objects_deep = depth + 1
        return KeptObject(value, parts, operands)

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
                self._keep_what_was_read(args[0])
                self._hand_writes.note(args[0])
                return None
        elif writes and isinstance(target := args[0], torch.Tensor):
            if target.is_leaf and target.requires_grad:
                self._hand_writes.note(target)
                return None  # A setting of a parameter's, not a computation.
            self._adopt(target)
        action = Action(function, self.calls, writes=writes)
        action.args = self._replaced(args, action)
        action.named = {key: self._replaced(each, action) for key, each in named.items()}
        if kind == "random":
            action.random = RandomState.now()
        callers = note_context(action, args)
        if callers.transform is not None:
            self._note_transform(action, callers.transform)
        if callers.line is not None:
            action.variables = self._variables_at(callers.line)
        else:
            self._line = None, {}
        return action, args[0] if args and function != _SET_GRAD else None

    def _keep_what_was_read(self, tensor: Any) -> None:
        """Copy a tensor from outside, such as a counter, before a write that is not repeated."""
        given = self._read.pop(id(tensor), None)
        if given is None or tensor.requires_grad or tensor.numel() > _LARGEST_COPY:
            return
        if given.version == compat.version(tensor):
            given.earlier = tensor.clone()

    def _variables_at(self, frame: FrameType) -> Mapping[str, Any]:
        def glimpse(part: Any) -> Glimpse:
            if not issubclass(type(part), torch.Tensor):
                raise NotKeptError
            origin = self.origin(part)
            return Glimpse(origin if isinstance(origin, Made) else Given(part, 0))

        if self._line[0] != (place := (id(frame), id(frame.f_code), frame.f_lasti)):
            self._line = place, variables_at(frame, glimpse)
        return self._line[1]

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
        if function == _SET_GRAD or function in _SET_REQUIRES_GRAD:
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
                self._count_leaf(first)
        elif isinstance(result, torch.Tensor):
            if result is not first:
                self._remember(result, action, "")
        elif isinstance(result, list | tuple):
            for at, each in enumerate(result):
                if isinstance(each, torch.Tensor):
                    self._remember(each, action, f"[{at}]")
        if not (isinstance(result, torch.Tensor) and result.requires_grad):
            self._count_loose_op()

    def _count_loose_op(self) -> None:
        self._loose_ops += 1
        if self._loose_ops > _MOST_LOOSE_OPS:
            self._forget_loose()

    def _count_leaf(self, tensor: Any) -> None:
        """Past a few, a tensor that has just come to need a gradient counts as from outside."""
        if tensor.requires_grad and tensor.is_leaf:
            self._leaves += 1
            if self._leaves > _MOST_LEAVES:
                self._loose.pop(id(tensor), None)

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
        _add_operand(action, operand := self.origin(tensor))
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
        if (given := self._read.get(id(tensor))) is None or given.version != version:
            computed = self._forgotten.get(id(tensor)) is tensor
            given = self._read[id(tensor)] = Given(tensor, version, computed=computed)
            self._tensors_read += not tensor.requires_grad
        return given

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
        """A leaf that needs a gradient stays, or `autograd.grad` would be asked for another's."""
        for key, entry in list(self._loose.items()):
            if (tensor := entry.tensor()) is not None and not tensor.requires_grad:
                self._loose.pop(key, None)
                self._forgotten[key] = tensor
        self._units.clear()
        self._batches.clear()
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
        self._loose.clear()
        self._read.clear()
        self._leaves = 0
        self._hand_writes.forget()
        self._line = None, {}
        self._gradients, self.gradient_writes, self._transforms = gradients, [], {}


def _add_operand(action: Action, operand: Operand) -> None:
    action.operands.append(operand)
    if isinstance(operand, Made):
        action.oldest_call = min(action.oldest_call, operand.action.oldest_call)
        action.objects_deep = max(action.objects_deep, operand.action.objects_deep)
        action.on_gradients |= operand.action.on_gradients
    action.on_gradients |= isinstance(operand, GradientOf)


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
