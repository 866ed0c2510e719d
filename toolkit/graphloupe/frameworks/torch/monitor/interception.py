"""Seeing a training loop that has no step function.

A *unit* is an outermost call of a module or of an `autograd.Function`. While one runs, nothing of
ours is in PyTorch's way, so it takes the same paths and gives the same bits. Between units, a
function mode sees the few ops that lead to the loss.

PyTorch's global module hooks would not do. They miss keyword arguments, Ctrl-C and a module that
was compiled in place, and `torch.compile` warns of them. So a few entry points are wrapped instead,
on their classes. Nothing is stored in a model, which therefore pickles as ever.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch.overrides import TorchFunctionMode

from graphloupe.frameworks.torch import compat

Probe = Callable[[Any, Any, Any], None]
"""Is given each module that has run, with its arguments and its result."""


class Backward(NamedTuple):
    """The arguments of a `backward()`."""

    roots: Any
    gradients: Any
    retain_graph: bool | None
    create_graph: bool | None
    inputs: Any


class Arguments(NamedTuple):
    """A token with which an observer has an op run on other arguments."""

    args: Sequence[Any]


class Observer(Protocol):
    """Its methods run with no mode or compiler active. An error in one goes to `fault`."""

    thread: int

    def entering(self, target: Any, args: Sequence[Any], named: Mapping[str, Any]) -> Any:
        """A token for `left`, or None if this call is not to count as a unit."""

    def left(self, token: Any, result: Any) -> None:
        """The result is None if the unit raised."""

    def before_op(self, function: Any, args: Sequence[Any], named: Mapping[str, Any]) -> Any:
        """A token for `after_op`, or None if the op is of no interest."""

    def after_op(self, token: Any, result: Any) -> None: ...

    def raised(self, error: Exception, token: Any, operands: Sequence[Any] = ()) -> None:
        """A unit, an op with these `operands`, or a distribution has raised."""

    def before_backward(self, backward: Backward) -> Any:
        """A token for `after_backward`, or None if this is no call to count."""

    def after_backward(self, token: Any) -> None: ...

    def speak(self) -> None:
        """Issue the warnings that are due, and raise the error that is."""

    def fault(self, error: Exception) -> None: ...


class _Now:
    """What is intercepted at this moment."""

    observer: Observer | None = None
    probe: Probe | None = None
    in_unit = False
    in_backward = False
    suspended = 0
    in_compiled_function = False
    """Whether the code that called our latest hook is being compiled, frame by frame."""
    touched_gradients = False
    """Whether anything may have read or set a `.grad` since the observer last cleared this."""
    at_backward: Callable[[Backward], None] | None = None


now = _Now()
_is_traced = torch.compiler.is_dynamo_compiling
_originals: dict[str, Any] = {}
_installed: set[str] = set()


@compat.never_compiled
def quietly(function: Callable[..., Any], /, *args: Any) -> Any:
    """Do some of our own work, unseen by function modes and by `torch.compile`. It cannot fail."""
    compiler = compat.set_frame_compiler(None)
    now.in_compiled_function = compiler is not None
    try:
        with compat.without_function_modes():
            return function(*args)
    except Exception as error:
        if now.observer is not None:
            now.observer.fault(error)
        return None
    finally:
        compat.set_frame_compiler(compiler)


@compat.never_compiled
def uncompiled(function: Callable[[], Any]) -> Any:
    """Call a function out of `torch.compile`'s sight."""
    compiler = compat.set_frame_compiler(None)
    try:
        return function()
    finally:
        compat.set_frame_compiler(compiler)


@compat.never_compiled
def _as_unit(original: Any, target: Any, args: Any, named: Any) -> Any:
    observer = now.observer
    if observer is None or observer.thread != threading.get_ident():
        return original(target, *args, **named)
    if (token := quietly(observer.entering, target, args, named)) is None:
        result = original(target, *args, **named)
        if now.probe is not None and isinstance(target, torch.nn.Module):
            quietly(now.probe, target, (args, named), result)
        return result
    result = None
    try:
        now.in_unit = True
        uncompiled(lower_mode)
        result = original(target, *args, **named)
        return result
    except Exception as error:
        quietly(observer.raised, error, token)
        raise
    finally:
        now.in_unit = False
        quietly(observer.left, token, result)
        uncompiled(raise_mode)


@compat.never_compiled
def _module_call(self: Any, /, *args: Any, **named: Any) -> Any:
    if _is_traced():
        return _originals["__call__"](self, *args, **named)
    if now.observer is not None and not (now.in_unit or now.in_backward or now.suspended):
        return _as_unit(_originals["__call__"], self, args, named)
    result = _originals["__call__"](self, *args, **named)
    if now.probe is not None and not now.in_backward:
        quietly(now.probe, self, (args, named), result)
    return result


@compat.never_compiled
def _apply(cls: Any, /, *args: Any, **named: Any) -> Any:
    if _is_traced() or now.in_unit or now.in_backward or now.suspended:
        return _original_apply(cls, *args, **named)
    return _as_unit(_original_apply, cls, args, named)


@compat.never_compiled
def _original_apply(cls: Any, /, *args: Any, **named: Any) -> Any:
    return _originals["apply"].__get__(None, cls)(*args, **named)


@compat.never_compiled
def _differentiated(run: Callable[[], None], backward: Backward) -> None:
    observer, stop = now.observer, now.at_backward
    if now.in_backward or (stop is None and (now.suspended or observer is None)):
        return run()
    token = None if stop or observer is None else quietly(observer.before_backward, backward)
    try:
        now.in_backward = True
        uncompiled(lower_mode)
        run()
        if token is not None and observer is not None:
            quietly(observer.after_backward, token)
    finally:
        now.in_backward = False
        uncompiled(raise_mode)
    if stop is not None:
        uncompiled(functools.partial(stop, backward))
    elif observer is not None:
        uncompiled(observer.speak)
    return None


@compat.never_compiled
def _tensor_backward(*args: Any, **named: Any) -> None:
    run = functools.partial(_originals["Tensor.backward"], *args, **named)
    if _is_traced():
        return run()
    return _differentiated(run, _backward_of(_METHOD_PARAMETERS, args, named))


@compat.never_compiled
def _autograd_backward(*args: Any, **named: Any) -> None:
    run = functools.partial(_originals["backward"], *args, **named)
    if _is_traced():
        return run()
    return _differentiated(run, _backward_of(_FUNCTION_PARAMETERS, args, named))


_METHOD_PARAMETERS = ("self", "gradient", "retain_graph", "create_graph", "inputs")
_FUNCTION_PARAMETERS = ("tensors", "grad_tensors", "retain_graph", "create_graph", "_", "inputs")


@compat.never_compiled
def _backward_of(names: Sequence[str], args: Sequence[Any], named: Mapping[str, Any]) -> Backward:
    """The arguments that matter here. Newer versions of PyTorch have more, which pass through."""
    given = dict(zip(names, args, strict=False), **named)
    return Backward(*map(given.get, (*names[:4], "inputs")))


@compat.never_compiled
def _clip(*args: Any, **named: Any) -> Any:
    """Clipping asks several things of each gradient, and the mode would slow every one down."""
    if _is_traced():
        return _originals["clip_grad_norm_"](*args, **named)
    try:
        now.touched_gradients = True
        uncompiled(lower_mode)
        return _originals["clip_grad_norm_"](*args, **named)
    finally:
        uncompiled(raise_mode)


@compat.never_compiled
def _distribution(self: Any, /, *args: Any, **named: Any) -> None:
    """A distribution refuses a NaN in Python, where no op raises."""
    if _is_traced() or now.in_unit or now.in_backward or now.suspended:
        _originals["__init__"](self, *args, **named)
        return
    try:
        _originals["__init__"](self, *args, **named)
    except ValueError as error:
        if (observer := now.observer) is not None and observer.thread == threading.get_ident():
            quietly(observer.raised, error, None)
        raise


_WRAPPERS: dict[str, tuple[Any, Any]] = {
    "__call__": (torch.nn.Module, _module_call),
    "apply": (torch.autograd.Function, classmethod(_apply)),
    "Tensor.backward": (torch.Tensor, _tensor_backward),
    "backward": (torch.autograd, _autograd_backward),
    "__init__": (torch.distributions.Distribution, _distribution),
    "clip_grad_norm_": (torch.nn.utils, _clip),
}


def _update_wrappers() -> None:
    """Install those that are needed, and remove the rest."""
    for key, (holder, wrapper) in _WRAPPERS.items():
        name = key.rpartition(".")[2]
        needed = now.observer or now.at_backward or (now.probe and key == "__call__")
        if needed and key not in _installed:
            _originals[key] = vars(holder)[name]
            _installed.add(key)
            setattr(holder, name, wrapper)
        # If someone else has wrapped ours, it has to stay, and passes every call on.
        elif not needed and vars(holder)[name] is wrapper:
            _installed.discard(key)
            setattr(holder, name, _originals[key])


class _BetweenUnits(TorchFunctionMode):  # type: ignore[misc]
    @compat.never_compiled
    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), named: Any = None
    ) -> Any:
        named = named or {}
        if _is_traced() or function in _HARMLESS:
            return function(*args, **named)
        # PyTorch's own clipping and clearing take several ops for each weight, and make no NaN.
        if function == _GET_GRAD or sys._getframe(1).f_code.co_filename in _ROUTINE:
            now.touched_gradients = True
            return function(*args, **named)
        observer = now.observer
        if observer is None or now.suspended or observer.thread != threading.get_ident():
            return function(*args, **named)
        token = quietly(observer.before_op, function, args, named)
        args = token.args if type(token) is Arguments else args
        outer = now.in_unit
        try:
            # `autograd.grad` may run checkpointed modules.
            now.in_unit = outer or token is not None
            result = function(*args, **named)
        except Exception as error:
            now.in_unit = True  # The mode is running, and must not be raised a second time.
            quietly(observer.raised, error, token, args)
            raise
        finally:
            now.in_unit = outer
        if token is not None:
            quietly(observer.after_op, token, result)
        return result


_MODE = _BetweenUnits()
_GET_GRAD = torch.Tensor.grad.__get__
_ROUTINE = frozenset(
    map(inspect.getfile, (torch.nn.utils.clip_grad, torch.optim.Optimizer, torch.nn.Module))
)
_HARMLESS = frozenset(
    [getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "item", "is_floating_point")]
    + [
        getattr(torch.Tensor, name).__get__
        for name in ("shape", "dtype", "device", "ndim", "requires_grad", "is_sparse", "grad_fn")
    ]
)
"""Questions that are asked often, and make no tensor."""


def lower_mode() -> None:
    """Take our mode off this thread's stack, wherever in it that is."""
    _restack(wanted=False)


def raise_mode() -> None:
    """Put our mode on this thread's stack, if the ops that follow are to be seen."""
    observer, busy = now.observer, now.in_unit or now.in_backward or now.suspended
    _restack(wanted=observer is not None and observer.thread == threading.get_ident() and not busy)


def _restack(*, wanted: bool) -> None:
    modes = [compat.pop_function_mode() for _ in range(compat.function_mode_count())]
    modes = [mode for mode in reversed(modes) if mode is not _MODE]
    if wanted:
        # Each `with` block pops the top as it ends, but `set_default_device` pops the bottom.
        modes.insert(bool(modes and compat.is_default_device(modes[0])), _MODE)
    for mode in modes:
        compat.push_function_mode(mode)


def observe(observer: Observer | None) -> None:
    """Begin to intercept, or with None, stop."""
    now.observer, now.probe = observer, None
    _update_wrappers()
    raise_mode()


@contextmanager
def probing(probe: Probe) -> Iterator[None]:
    """Show a probe every module that runs, whether or not there is an observer."""
    outer, now.probe = now.probe, probe
    try:
        _update_wrappers()
        yield
    finally:
        now.probe = outer
        _update_wrappers()


@contextmanager
def after_each_backward(stop: Callable[[Backward], None]) -> Iterator[None]:
    """Call `stop` after each outermost `backward()`, which no observer then sees."""
    outer = now.at_backward
    try:
        now.at_backward = stop
        _update_wrappers()
        yield
    finally:
        now.at_backward = outer
        _update_wrappers()


@contextmanager
def suspended() -> Iterator[None]:
    """Let code run unobserved, with function modes working as usual."""
    outer = now.probe, now.in_backward
    try:
        now.suspended += 1
        now.probe, now.in_backward = None, False
        lower_mode()
        with compat.with_function_modes():
            yield
    finally:
        now.suspended -= 1
        now.probe, now.in_backward = outer
        raise_mode()


# A data loader's worker is no part of the training.
os.register_at_fork(after_in_child=lambda: observe(None))
