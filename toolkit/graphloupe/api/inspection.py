"""The public ways to look at a function. Each imports its machinery on first use.

None of them applies updates, advances random state or writes to the caller's arrays.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from graphloupe.api.function import Function, function
from graphloupe.api.subject import CallSnapshot, FunctionSubject, explain_kept
from graphloupe.formats.loupe.subject import subject_of
from graphloupe.ir.dispatch import boundary
from graphloupe.ir.dtypes import host_array
from graphloupe.ir.leaves import Shared
from graphloupe.ir.program import expression_graph, walk
from graphloupe.ir.tensor import Tensor, title
from graphloupe.record.comparison import Comparison
from graphloupe.record.diagnosis import Audit, Bisection, Diagnosis
from graphloupe.record.display import Text
from graphloupe.record.errors import (
    ArgumentError,
    DeviceError,
    NodeError,
    NonFiniteError,
    UnavailableError,
)
from graphloupe.record.graph import Graph
from graphloupe.record.notation import suggestion
from graphloupe.record.queries import Snapshot
from graphloupe.record.recording import Recording
from graphloupe.record.scopes import node_names
from graphloupe.record.values import HostValue, Value
from graphloupe.runtime.replay import Key
from graphloupe.runtime.runner import Runner

if TYPE_CHECKING:
    from graphloupe.views.explorer import Explorer
    from graphloupe.views.viewer import Viewer


def is_step(thing: object) -> bool:
    """Whether this runs natively under watch."""
    return hasattr(type(thing), "__graphloupe_look__")


def _unwrapped(thing: Any) -> Any:
    """A wrapper stands for the function that `__graphloupe__` gives."""
    wraps = hasattr(type(thing), "__graphloupe__") and not is_step(thing)
    return thing.__graphloupe__() if wraps else thing


def _target(f: Any, verb: str, args: Sequence[Any], named: Mapping[str, Any]) -> CallSnapshot:
    """The call that a function or a watched step is looked at in."""
    if is_step(f):
        f, args, named = f.__graphloupe_look__(args, named)
    runner = _compiled(f, verb).runner_for(args, named)
    return CallSnapshot(runner, runner.look_at(args, named))


def _compiled(f: object, verb: str) -> Function:
    f = _unwrapped(f)
    if not isinstance(f, Function):
        raise ArgumentError(
            f"gl.{verb} needs a compiled function or a watched step, not a {type(f).__name__}.",
            f"Write f = gl.function(inputs, outputs) or f = gl.watch(step), then gl.{verb}(f, …).",
        )
    return f


def _tensors(thing: object) -> Sequence[Tensor] | None:
    items: Sequence[Any] = thing if isinstance(thing, list | tuple) else [thing]
    return items if items and all(isinstance(item, Tensor) for item in items) else None


@boundary
def explain(f: Any, /, *args: Any, **named: Any) -> Diagnosis | None:
    """Why a call gave NaN or Inf, with fixes that were tried; None if its results are finite.

    `f` is a function, a monitor, a watched step or a recording. Without arguments this explains
    the failing call that watching kept, or else the latest call. With no call to look at, it raises
    `gl.UnavailableError`.

    >>> print(gl.explain(train))
    """
    if hasattr(type(f), "__graphloupe_explain__"):
        return f.__graphloupe_explain__(args, named)
    if not args and not named:
        if isinstance(f, Recording):
            return _explain_recording(f)
        return explain_kept(_compiled(f, "explain").runner)
    diagnosis = _examine(_compiled(f, "explain").runner_for(args, named), args, named)
    if diagnosis is not None:
        f.runner_for(args, named)  # A model with several graphs moves its recording to this one.
    return diagnosis


def _examine(runner: Runner, args: Sequence[Any], named: Mapping[str, Any]) -> Diagnosis | None:
    """Explain given arguments. The recording shows them, unless healthy ones would hide a call."""
    subject = FunctionSubject(runner, runner.look_at(args, named))
    diagnosis = subject.snapshot().diagnosis()
    runner.compiled.recording.subject = subject if diagnosis or not runner.calls else runner.subject
    return diagnosis


def _explain_recording(recording: Recording) -> Diagnosis | None:
    if recording.log:
        raise UnavailableError(
            "a log holds no call to explain.", "Its .findings say what its text shows."
        )
    subject = subject_of(recording)
    try:
        snapshot = subject.snapshot()
    except UnavailableError:
        status = subject.status()
        if status.calls and status.watched and not status.failures:
            return None  # The call was not kept, but watching saw it.
        raise
    return snapshot.diagnosis()


@boundary
def trace_element(f: Any, key: Key, index: Any, /, *args: Any, **named: Any) -> Diagnosis:
    """Where one element of any node came from, finite or not. Without arguments: in the kept call.

    >>> print(gl.trace_element(train, "logits", (3, 7)))
    """
    index = tuple(index) if hasattr(index, "__len__") else (index,)
    if is_step(f):
        trace: Snapshot = f.__graphloupe_trace__(args, named)
        return trace.trace(_node_of(trace, key), index)
    snapshot = _target(f, "trace_element", args, named)
    return snapshot.trace(snapshot.find(key), index)


def _node_of(trace: Snapshot, key: Key) -> int:
    """The node of a native trace with this id, name, title or module's path."""
    names = dict(zip(trace.titles, trace.graph.results, strict=True)) | node_names(trace.recording)
    id = names.get(key) if isinstance(key, str) else getattr(key, "id", key)
    if not isinstance(id, int | np.integer) or id not in trace.graph:
        similar = suggestion(key, names) if isinstance(key, str) else ""
        raise NodeError(
            f"{trace.recording.name} has no node {key!r}.",
            similar or "A key is a name, or an id from step.recording.graph().nodes.",
        )
    return int(id)


@boundary
def audit(f: Function, /, *args: Any, **named: Any) -> Audit:
    """Findings for a call whose result may be finite but wrong, from a float64 run beside it.

    >>> for finding in gl.audit(f, xb):
    ...     print(finding.code, finding.message)
    """
    return _target(f, "audit", args, named).audit()


@boundary
def bisect(f: Function | Recording, /, *args: Any, **named: Any) -> Bisection | None:
    """The rewrite or kernel that changed a result, for better or worse; None if none did.

    `f` is a function, or a recording by `record_torch`, `record_jax` or `record_onnx`.

    >>> gl.bisect(f, xb).step.rule
    """
    from graphloupe.diagnose.bisect import bisect
    from graphloupe.frameworks.common.passes.subject import CompiledCall

    trace_of = None if args or named else getattr(f, "__graphloupe_trace__", None)
    if trace_of and isinstance(call := trace_of((), {}), CompiledCall):
        return call.bisect()  # The step failed only when compiled.
    if isinstance(f, Recording):
        return _bisect_recording(f, args, named)
    snapshot = _target(f, "bisect", args, named)
    culprit = bisect(snapshot)
    return culprit and replace(culprit, subject=snapshot.subject())


def _bisect_recording(
    recording: Recording, args: Sequence[Any], named: Mapping[str, Any]
) -> Bisection | None:
    from graphloupe.frameworks.common.passes.subject import CompiledCall

    if args or named:
        raise ArgumentError(
            "a recording cannot be run on arguments.", "Record the compiler again, on these."
        )
    if not isinstance(recording.subject, CompiledCall):
        raise UnavailableError(
            f"the recording of {recording.name} holds no compiler to run again.",
            "Bisect a function, or what gl.record_torch, record_jax or record_onnx returns.",
        )
    return recording.subject.bisect()


@boundary
def pprint(thing: Any, style: str = "ssa") -> Text:
    """A tensor's, function's or graph's text: typed SSA, or with `style="tree"`, Theano's form.

    >>> print(gl.pprint(loss))
    """
    from graphloupe.views.text import pprint

    if is_step(thing):
        thing = thing.__graphloupe_trace__((), {}).graph
    thing = _unwrapped(thing)
    if tensors := _tensors(thing):
        thing = expression_graph(tensors)
    elif isinstance(thing, Function | Recording):
        thing = (thing.recording if isinstance(thing, Function) else thing).final
    if not isinstance(thing, Graph):
        raise ArgumentError(
            f"cannot print a {type(thing).__name__} as a graph.",
            "Give a tensor, a list of tensors, a function, a recording or a graph.",
        )
    return pprint(thing, style)


@boundary
def explore(thing: Any, /, *args: Any, **named: Any) -> Explorer:
    """The explorer widget for a function, watched step, recording, diagnosis, bisection or tensor.

    It follows a function live. Arguments give it values to show without making a call; for a
    tensor they are its inputs, in the order of their first use or by name.

    >>> gl.explore(train)
    """
    from graphloupe.views.comparison_explorer import ComparisonExplorer
    from graphloupe.views.explorer import Explorer
    from graphloupe.views.run_explorer import RunExplorer

    if isinstance(thing, Comparison) and not (args or named):
        return ComparisonExplorer(thing)
    if hasattr(type(thing), "__graphloupe_run__") and not (args or named):
        return RunExplorer(thing.__graphloupe_run__())
    if is_step(thing) and (args or named):
        return Explorer(thing.__graphloupe_trace__(args, named).recording.subject)
    if is_step(thing):
        thing = thing.recording
    thing = _unwrapped(thing)
    if tensors := _tensors(thing):
        inputs = [tensor for tensor in walk(tensors, {}) if tensor.op == "input"]
        thing = function(inputs, tensors, name=title(tensors[0]))
        return Explorer(_subject(thing, args, named), tab="graph")
    if isinstance(thing, Function):
        return Explorer(_subject(thing, args, named))
    if isinstance(thing, NonFiniteError):
        thing = thing.diagnosis
    if isinstance(thing, Recording | Diagnosis | Bisection) and (args or named):
        raise ArgumentError(
            f"a {type(thing).__name__.lower()} cannot be run on arguments.",
            "Explore the function itself: gl.explore(f, *args).",
        )
    if isinstance(thing, Recording):
        return Explorer(subject_of(thing))
    if isinstance(thing, Diagnosis) and thing.subject is not None:
        return Explorer(thing.subject, tab="why", diagnosis=thing)
    if isinstance(thing, Bisection) and thing.subject is not None:
        if thing.step is None:
            return Explorer(thing.subject, tab="code", selected=thing.node.id)
        return Explorer(thing.subject, tab="passes", step=thing.step.number)
    if callable(thing) and hasattr(thing, "__name__"):
        raise ArgumentError(
            f"cannot explore {thing.__name__}, which is not watched.",
            f"Give what gl.watch({thing.__name__}) returned.",
        )
    raise ArgumentError(
        f"cannot explore {'None' if thing is None else f'a {type(thing).__name__}'}.",
        "Give a function, a watched step, a recording, a diagnosis, a bisection or a tensor. "
        "For an array, use gl.show.",
    )


def _subject(f: Function, args: Sequence[Any], named: dict[str, Any]) -> Any:
    needs_none = not f.runner.compiled.program.inputs and not f.calls
    if args or named or (needs_none and not f.device.startswith("cuda")):
        return subject_at(f.runner_for(args, named), args, named)
    # Arguments that were only looked at give way to real calls, which the explorer follows.
    return f.runner.subject if f.calls else f.recording.subject


def subject_at(runner: Runner, args: Sequence[Any], named: Mapping[str, Any]) -> FunctionSubject:
    """What views ask about a function at these arguments, until it is next called."""
    try:
        subject = FunctionSubject(runner, runner.look_at(args, named))
    except DeviceError as error:  # With no card there are no values, but there are kernels.
        return FunctionSubject(runner, absent=(runner.plan_for(args, named), error))
    if runner.failure is None:
        runner.compiled.recording.subject = subject
    return subject


@boundary
def show(array: Any, name: str | None = None) -> Viewer:
    """The tensor viewer alone, for a NumPy, CuPy, PyTorch or JAX array, or a shared variable.

    It shows the values as they are now: later writes to the array do not reach it.

    >>> gl.show(W)
    """
    from graphloupe.views.viewer import Viewer

    if isinstance(array, Shared):
        memory, buffer = array.held
        return Viewer(memory.value(buffer), name or array.name)
    if isinstance(array, Tensor):
        raise ArgumentError(
            f"{array} is symbolic: it has no values to show.",
            "Use gl.show(f.inspect(*args)[t]), or gl.explore(t) for its graph.",
        )
    return Viewer(_on_card(array) or _on_host(array), name)


def _on_host(array: Any) -> Value:
    """A copy, unless the array is a read-only file, which may be larger than memory."""
    values = host_array(array, "the value to show")
    on_disk = isinstance(array, np.memmap) and array.mode == "r"
    return HostValue(values if on_disk else np.array(values))


def _on_card(array: Any) -> Value | None:
    """An array on a GPU is copied and summarised there, so that it never moves to the host."""
    device = array.__dlpack_device__() if hasattr(array, "__dlpack_device__") else None
    if device is None or device[0] != _DLPACK_CUDA:
        return None
    from graphloupe.backends import cuda

    if not cuda.availability().usable:
        return None
    memory = cuda.open_backend(f"cuda:{device[1]}").memory
    buffer = memory.adopt(array)
    return None if buffer is None else memory.value(memory.copy(buffer))


_DLPACK_CUDA = 2
