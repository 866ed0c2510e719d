"""The data that a watched call takes in by itself, so that a later run of it has the same.

A fetch that can be seen is answered again. All other data, as from a replay buffer or a file, is
known by where it enters: each tensor that no op of the call computed, and each Python number, as a
module or an op between the modules first reads it. A later run that has other data there is fed
the first call's, and one that takes another way is refused.
"""

from __future__ import annotations

import itertools
import math
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim import optimizer as optimizers

from graphloupe.frameworks.common.code_names import names_in
from graphloupe.frameworks.common.interrupts import followed_by
from graphloupe.frameworks.common.retyping import in_force
from graphloupe.frameworks.torch import compat, nests
from graphloupe.frameworks.torch.arrays import flat, is_plain
from graphloupe.frameworks.torch.monitor import interception
from graphloupe.frameworks.torch.monitor.actions import RandomState, is_machinery
from graphloupe.frameworks.torch.monitor.census import variables_nearby
from graphloupe.frameworks.torch.monitor.copies import same_bits
from graphloupe.frameworks.torch.monitor.fetching import TorchFetches
from graphloupe.frameworks.torch.monitor.interception import Arguments, now
from graphloupe.frameworks.torch.monitor.lineage import MOVES
from graphloupe.frameworks.torch.monitor.snapshot import Snapshot
from graphloupe.frameworks.torch.reach import Reach
from graphloupe.frameworks.torch.trace.observer import plainly
from graphloupe.frameworks.torch.trace.values import is_finite
from graphloupe.record.errors import UnavailableError
from graphloupe.record.notation import listed

_MOST_BYTES = 256 << 20
_MOST_ENTRIES = 20_000
_NO_NAME = "data"
_NUMBERS = (int, float, np.number)
_IMPORTERS = frozenset(("tensor", "as_tensor", "asarray", "new_tensor"))
_CARRIERS = MOVES | {"float", "double", "half", "bfloat16", "long", "select", "narrow"}


class _Place(NamedTuple):
    """Where something entered a call."""

    file: str
    line: int
    what: Hashable
    turn: int
    """How many of its kind had entered on that line before."""


class Intake:
    """What one call took in. The first run inside `during` is that call; any other repeats it.

    Unless it is `thorough`, only fetches are seen, which costs a step's ops nothing.
    """

    def __init__(self, start: Snapshot, *, thorough: bool) -> None:
        self.was_cut_short = thorough and (
            _reaches_compiled_function(start.reach) or _may_enter_attention(start.reach)
        )
        """Whether it should have been thorough, and could not be."""
        self.start = start
        self.entries: dict[_Place, Any] = {}
        self.originals: dict[_Place, tuple[Callable[[], Any], Any]] = {}
        """Each tensor that was copied, held weakly, with its `_stamp` at that time."""
        self.copied_bytes = 0
        self.thorough = thorough and not self.was_cut_short
        self.trained = False
        """Whether any op or module was seen to make a result that needs gradients."""
        self.fed: set[_Place] = set()
        """The places at which a later run has had other data."""
        self.own: set[_Place] | None = None
        """Once the call has been repeated, the places of the NaN and Inf that it makes itself."""
        self.names: dict[Hashable, str] = {}
        """The user's name for each tensor that later runs are given, by its place or its id."""
        self._fetches = TorchFetches(start.reach)
        self._has_run = False

    @property
    def takes_data(self) -> bool:
        """Whether the call is known to fetch data, or to be given other data each time."""
        return bool(self._fetches or self.fed)

    @property
    def picks(self) -> frozenset[int] | None:
        """The ids of the tensors that entered. None if the call did not train, as in a warm-up."""
        tensors = [each for each in self.entries.values() if isinstance(each, torch.Tensor)]
        return frozenset(map(id, tensors)) if self.trained else None

    @contextmanager
    def during(self, arguments: dict[str, Any]) -> Iterator[None]:
        """Surround a run. A repeat adds the data that it is given to `arguments`."""
        is_first, self._has_run = not self._has_run, True
        run = _Keeping(self, arguments) if is_first else _Feeding(self, arguments)
        fetching = self._fetches.first_run if is_first else self._fetches.later_run
        is_needed = self.own is None or bool(self.fed)
        with ExitStack() as stack:
            if (self.thorough or (self._fetches and not is_first)) and is_needed:
                stack.enter_context(run.observing())
            stack.enter_context(fetching(run.fetched))
            yield
        run.finish()

    def give_up(self) -> None:
        self.was_cut_short, self.thorough = self.was_cut_short or self.thorough, False

    def data(self, arguments: Any) -> list[Any]:
        """The leaves of the call's arguments, and of what it has fetched."""
        return [*nests.leaves(arguments).values(), *self._fetches.leaves()]

    def fetching_again(self) -> AbstractContextManager[None]:
        """Surround a run that is meant to compute other values. Only its fetches are answered."""
        return self._fetches.later_run(lambda _tensor: None)

    def remarks(self) -> Sequence[str]:
        """What a diagnosis should say of the data that had to be fed in."""
        if not self.fed:
            return []
        names = [self.names.get(place, _NO_NAME) for place in self.entries if place in self.fed]
        known = dict.fromkeys(name.partition(" ")[0] for name in names)
        given = listed([name for name in known if name != _NO_NAME] or ["data"], 4)
        return [
            f"Run again, the step took in other data, so it was given this call's {given}. The "
            "evidence ends there: how that data was made is not known."
        ]


class _Run:
    """Finds what enters one run. It is an `interception.Observer`."""

    def __init__(self, intake: Intake, arguments: dict[str, Any]) -> None:
        self.thread = threading.get_ident()
        self._intake = intake
        self._arguments = arguments
        self._known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """The tensors that were arguments, were computed, or have entered already."""
        self._turns: Counter[Hashable] = Counter()
        self._state: set[int] = set()
        self._updating: Any = None

    def meet(self, place: _Place, value: Any) -> Any:
        """Some data enters. Gives the numbers to go on with."""
        raise NotImplementedError

    def finish(self) -> None:
        return

    def fetched(self, tensor: Any) -> None:
        self._known[id(tensor)] = tensor

    @contextmanager
    def observing(self) -> Iterator[None]:
        outer = now.observer
        self._know(self._arguments)
        if isinstance(outer, _Run) or now.in_unit or now.in_backward or now.suspended:
            self._intake.give_up()
            yield
            return
        hooks: list[Any] = []

        def stop() -> None:
            for hook in hooks:
                hook.remove()
            now.in_unit = False
            interception.observe(outer if now.observer is self else now.observer)

        with followed_by(stop):
            hooks.append(optimizers.register_optimizer_step_pre_hook(self._before_update))
            hooks.append(optimizers.register_optimizer_step_post_hook(self._after_update))
            interception.observe(self)
            yield

    def _before_update(self, optimizer: Any, args: Any, named: Any) -> None:
        """An update reads only state, and has many ops. A closure is the user's code, though."""
        has_closure = any(map(callable, (*args[1:], *named.values())))
        if self.thread == threading.get_ident() and not has_closure and not now.in_unit:
            self._updating, now.in_unit = optimizer, True
            interception.lower_mode()

    def _after_update(self, optimizer: Any, _args: Any, _named: Any) -> None:
        if optimizer is self._updating:
            self._updating, now.in_unit = None, False
            interception.raise_mode()

    def entering(self, target: Any, args: Sequence[Any], named: Mapping[str, Any]) -> Any:
        if compat.is_transforming():
            return None
        line, now.touched_gradients = _running_line(), False
        self._read(line, nests.leaves((args, named)).values())
        self.meet(self._place(line, "random"), RandomState)
        return target, args, named

    def left(self, token: Any, result: Any) -> None:
        target, args, named = token
        if now.probe is not None and isinstance(target, torch.nn.Module):
            now.probe(target, (args, named), result)
        self._know(result)

    def before_op(self, function: Any, args: Sequence[Any], named: Mapping[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if name in _IMPORTERS or name == "__set__" or compat.is_transforming():
            return None
        if name in _CARRIERS and args and self._is_raw(flat(args[0])):
            return None  # The batch is still being put together, perhaps from a whole data set.
        line = _running_line()
        self._read(line, flat([args, named]))
        numbers = {at: each for at, each in enumerate(args) if isinstance(each, _NUMBERS)}
        if numbers:
            numbers = self.meet(self._place(line, (name, *numbers)), numbers)
        return Arguments([numbers.get(at, each) for at, each in enumerate(args)])

    def after_op(self, token: Any, result: Any) -> None:
        self._know(result)

    def raised(self, error: Exception, token: Any, operands: Sequence[Any] = ()) -> None:
        return

    def before_backward(self, backward: interception.Backward) -> None:
        return None

    def after_backward(self, token: Any) -> None:
        return

    def speak(self) -> None:
        return

    def fault(self, error: Exception) -> None:
        self._intake.give_up()

    def _know(self, result: Any) -> None:
        for each in [result] if isinstance(result, torch.Tensor) else nests.leaves(result).values():
            if isinstance(each, torch.Tensor):
                self._known[id(each)] = each
                self._intake.trained |= each.grad_fn is not None

    def _is_known(self, value: Any) -> bool:
        if not isinstance(value, torch.Tensor):
            return False
        return id(value) in self._known or value.requires_grad

    def _is_raw(self, parts: Sequence[Any]) -> bool:
        tensors = [each for each in parts if isinstance(each, torch.Tensor)]
        is_known = [self._is_known(each) for each in tensors]
        return not all(is_known) and not any(each.requires_grad for each in tensors)

    def _read(self, line: tuple[str, int], values: Any) -> None:
        for each in values:
            if is_plain(each) and not self._is_known(each) and not self._is_state(each):
                self._known[id(each)] = each
                self.meet(self._place(line, "tensor"), each)

    def _is_state(self, tensor: Any) -> bool:
        """Whether it is the memory of a weight, a buffer, an optimizer's state or a gradient."""
        start = self._intake.start
        if now.touched_gradients and not tensor.ndim:
            return True  # It is their norm, as clipping gives it.
        if tensor.shape not in start.copies.shapes:
            return False
        if compat.storage_id(tensor) not in self._state:
            gradients = [each.grad for each, _ in start.gradients if is_plain(each.grad)]
            self._state = set(map(compat.storage_id, [*start.state, *gradients]))
        return compat.storage_id(tensor) in self._state

    def _place(self, line: tuple[str, int], what: Hashable) -> _Place:
        self._turns[line, what] += 1
        return _Place(*line, what, self._turns[line, what] - 1)


class _Keeping(_Run):
    """The call itself."""

    def meet(self, place: _Place, value: Any) -> Any:
        intake, kept = self._intake, value
        if isinstance(value, torch.Tensor) and id(value) not in intake.start.copies.kept:
            intake.copied_bytes += value.nbytes
        if intake.copied_bytes > _MOST_BYTES or len(intake.entries) > _MOST_ENTRIES:
            intake.give_up()
            intake.entries.clear()
        if not intake.thorough:
            return value
        if value is RandomState:
            kept = RandomState.now()
        elif isinstance(value, torch.Tensor) and id(value) not in intake.start.copies.kept:
            with plainly():
                kept = value.clone()
            intake.originals[place] = weakref.ref(value), _stamp(value)
        intake.entries[place] = kept
        return value


class _Feeding(_Run):
    """A later run of the call."""

    def __init__(self, intake: Intake, arguments: dict[str, Any]) -> None:
        super().__init__(intake, arguments)
        retyping = in_force.get()
        changes = retyping.changes if retyping else ()
        self._edited = {
            (change.source.file, line)
            for change in changes
            for line in range(change.extent[0], change.extent[2] + 1)
        }
        self._met: set[_Place] = set()
        self._own: set[_Place] = set()
        self._strayed: _Place | None = None
        self._unnamed: dict[int, Any] = {}
        self._put_back: list[Callable[[], None]] = []

    @contextmanager
    def observing(self) -> Iterator[None]:
        try:
            with super().observing():
                yield
        finally:
            with plainly():
                for put_back in reversed(self._put_back):
                    put_back()

    def fetched(self, tensor: Any) -> None:
        super().fetched(tensor)
        self._unnamed[id(tensor)] = tensor

    def _is_known(self, value: Any) -> bool:
        if self._unnamed.pop(id(value), None) is not None:
            self._add_argument(id(value), _variable_holding(value), value)
        return super()._is_known(value)

    def meet(self, place: _Place, value: Any) -> Any:
        intake = self._intake
        self._met.add(place)
        kept = intake.entries.get(place)
        if value is RandomState:
            if kept is not None and intake.fed:  # Fetching other data draws other numbers.
                kept.restore()
            return value
        if isinstance(value, torch.Tensor):
            return self._meet_tensor(place, value, kept)
        if kept is None or place in (intake.own or ()):
            return value
        if repr(value) == repr(kept):
            if not all(map(math.isfinite, value.values())):
                self._own.add(place)
        elif place in intake.fed or (place[:2] not in self._edited and self._may_feed_numbers()):
            intake.fed.add(place)
            return kept
        return value

    def _may_feed_numbers(self) -> bool:
        """A number that differs in a trial is the fix's doing, unless the data differs too."""
        return bool(self._intake.fed) or in_force.get() is None

    def _meet_tensor(self, place: _Place, tensor: Any, kept: Any) -> None:
        intake = self._intake
        if kept is None or tensor.ndim != kept.ndim:
            if kept is not None or place[:2] not in self._edited:
                self._strayed = self._strayed or place
        elif self._is_no_data(place, tensor) or self._fed(place, tensor, kept):
            return
        # It may be made from what was fetched, as by `torch.from_numpy`.
        if intake.takes_data and tensor.ndim and (name := _variable_holding(tensor)):
            self._add_argument(place, name, tensor)

    def _is_no_data(self, place: _Place, tensor: Any) -> bool:
        """Whether it is the step's state, found beforehand or not, or a NaN of its own making."""
        intake = self._intake
        original, stamp = intake.originals.get(place, (lambda: None, None))
        is_hidden_state = original() is tensor and stamp != _stamp(tensor)
        return is_hidden_state or tensor is intake.entries[place] or place in (intake.own or ())

    def _fed(self, place: _Place, tensor: Any, kept: Any) -> bool:
        """Point a tensor at the first call's values, if it has others."""
        with plainly():
            if same_bits(tensor, kept):
                self._own.update([] if is_finite(kept) else [place])
                return False
            memory, stand_in = tensor.data, kept.to(tensor.dtype, copy=True)
            self._put_back.append(lambda: setattr(tensor, "data", memory))
            tensor.data = stand_in
        self._intake.fed.add(place)
        self._add_argument(place, _variable_holding(tensor), stand_in)
        return True

    def _add_argument(self, key: Hashable, name: str, tensor: Any) -> None:
        names, name = self._intake.names, name or _NO_NAME
        if key not in names:
            numbered = itertools.chain([name], (f"{name} {count}" for count in itertools.count(2)))
            taken = {*names.values(), *self._arguments}
            names[key] = next(each for each in numbered if each not in taken)
        self._arguments[names[key]] = tensor

    def finish(self) -> None:
        intake = self._intake
        for key, tensor in self._unnamed.items():
            self._add_argument(key, "", tensor)
        if intake.own is None:
            intake.own = self._own
        tensors = (place for place in intake.entries if place.what == "tensor")
        missed = (place for place in tensors if place not in self._met)
        if intake.fed and (place := self._strayed or next(missed, None)):
            raise UnavailableError(
                f"the step took in other data, and then went another way at {place.file}, "
                f"line {place.line}.",
                "Pass the batch as an argument, or use gl.monitor.",
            )


def _reaches_compiled_function(reach: Reach) -> bool:
    """It hides the ops that read its data. What a compiled module is given can be seen."""
    forwards = {id(vars(module).get("forward")) for module in reach.all_modules}
    return any(compat.is_from_compiler(each) and id(each) not in forwards for each in reach.others)


def _may_enter_attention(reach: Reach) -> bool:
    """A call of `forward` itself is no unit, and attention leaves its fast path under a mode."""
    names = (name for code in reach.codes for name in names_in(code))
    is_direct = "forward" in names or any(code.co_name == "forward" for code in reach.codes[:1])
    return is_direct and any(isinstance(m, torch.nn.MultiheadAttention) for m in reach.all_modules)


def _stamp(tensor: Any) -> tuple[int, int]:
    """It changes when PyTorch writes to a tensor, or points it elsewhere."""
    return compat.version(tensor), tensor.data_ptr()


def _running_line() -> tuple[str, int]:
    """The innermost line that is neither PyTorch's nor ours."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back is not None and is_machinery(frame.f_code.co_filename):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def _variable_holding(tensor: Any) -> str:
    paths = []
    for name, value in variables_nearby(2):
        is_batch = isinstance(value, dict | tuple | list) and len(value) <= 32
        leaves = nests.leaves(value, name) if is_batch else {name: value}
        paths += [path for path, leaf in leaves.items() if leaf is tensor]
    return min(paths, key=lambda path: "[" in path, default="")


class Intakes:
    """Gives each call its `Intake`. Most steps soon show that theirs need not be thorough."""

    def __init__(self) -> None:
        self.met_new_data = False
        """Whether a call has read data that was no argument, no fetch and not in its reach."""
        self._picks: frozenset[int] | None = None
        self._is_settled = False
        self._is_compiled: bool | None = None

    def next(self, start: Snapshot, arguments: Mapping[str, Any], *, sampled: bool) -> Intake:
        if sampled or self._is_compiled is None:
            self._is_compiled = any(map(compat.is_from_compiler, start.reach.seen.values()))
        if self._is_compiled:  # Hooks that come and go would have it compiled again.
            given = any(isinstance(each, torch.Tensor) for each in nests.leaves(arguments).values())
            return Intake(start, thorough=not given)
        return Intake(start, thorough=sampled or not self._is_settled)

    def note(self, intake: Intake) -> None:
        """Take account of a call. It settles the matter if it read no data, or the last call's."""
        self.met_new_data |= bool(intake.copied_bytes)
        if intake.thorough:
            earlier, self._picks = self._picks, intake.picks
            is_same = self._picks is not None and self._picks in (frozenset(), earlier)
            self._is_settled = is_same and not self.met_new_data
