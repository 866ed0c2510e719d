"""Looking at a monitored call or update: its native trace, its diagnosis, its layers' values."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from graphloupe.frameworks.torch import compat
from graphloupe.frameworks.torch.arrays import is_plain, to_host
from graphloupe.frameworks.torch.monitor import interception
from graphloupe.frameworks.torch.monitor.backup import Backup
from graphloupe.frameworks.torch.monitor.reenactment import Reenactment
from graphloupe.frameworks.torch.monitor.statistics import first_float
from graphloupe.frameworks.torch.reach import Reach
from graphloupe.frameworks.torch.trace.native import TorchTrace, trace_call
from graphloupe.ir.watch import Watch, objections
from graphloupe.record.diagnosis import Diagnosis
from graphloupe.record.errors import UnavailableError
from graphloupe.record.model import TrackKind
from graphloupe.record.notation import float_limits, is_float, number
from graphloupe.record.queries import Failing, Series, Timeline
from graphloupe.record.values import HostValue, Value

_WEIGHTS_WORTH_COPYING = 64 << 20
"""Up to these bytes, a kept call gets its own weights, so that training on does not outdate it."""


def traced_call(again: Reenactment, run: Callable[[], Any] | None = None) -> TorchTrace:
    """The trace of a call that is made again, by default whole."""
    weights = Backup()
    everything = [each for _, module in again.modules for each in module.parameters()]
    if sum(each.numel() * each.element_size() for each in everything) <= _WEIGHTS_WORTH_COPYING:
        weights.take(everything, [])

    @contextmanager
    def staged() -> Iterator[None]:
        with again.staged(), weights.rewound():
            yield

    backups = [*again.call.buffers.values(), weights]
    return trace_call(
        run or again.run,
        modules=again.modules,
        arguments=again.arguments,
        reach=Reach(None, dict(again.modules)),
        staged=staged,
        copies=[pair for backup in backups for pair in backup.pairs.values()],
        name="training",
        call=again.call.number,
    )


def traced_update(
    optimizer: Any, before: Backup, modules: Sequence[tuple[str, Any]], call: int
) -> TorchTrace:
    weights = [each for group in optimizer.param_groups for each in group["params"]]
    gradients = [(each, each.grad) for each in weights]

    @contextmanager
    def staged() -> Iterator[None]:
        present = [(each, each.grad) for each in weights]
        with interception.suspended(), before.rewound():
            try:
                for weight, gradient in gradients:
                    weight.grad = gradient
                yield
            finally:
                for weight, gradient in present:
                    weight.grad = gradient

    return trace_call(
        functools.partial(_update, optimizer),
        modules=modules,
        reach=Reach(optimizer, dict(modules)),
        staged=staged,
        copies=before.pairs.values(),
        name=f"{type(optimizer).__name__}.step",
        call=call,
    )


def _update(optimizer: Any) -> None:
    optimizer.step()


def diagnosed(trace: TorchTrace, watch: Watch, seen: str, timeline: Timeline) -> Diagnosis | None:
    """None if the watch objects to none of the trace's results."""
    stats = trace.stats()
    floats = [id for id in trace.graph.results if is_float(trace.graph[id].dtype)]
    if not (nodes := [id for id in floats if objections(watch, stats[id])]):
        return None
    past, carried = _with_magnitudes(trace, timeline), _fed_back(trace)
    trace.failing = Failing(nodes, seen, watch.nan, watch.inf, watch.big, past, carried)
    return trace.diagnosis()


def _with_magnitudes(trace: TorchTrace, timeline: Timeline) -> Timeline:
    """A divergence is told from a series for each float result. Only the loss's is known."""
    losses = [abs(each) for series in timeline.scalars for each in series.values]
    unknown = [0.0] * len(losses)
    results = zip(trace.titles, (trace.graph[id].dtype for id in trace.graph.results), strict=True)
    magnitudes = [
        Series(title, losses if title == "loss" else unknown, float_limits(dtype)[2])
        for title, dtype in results
        if is_float(dtype)
    ]
    return replace(timeline, magnitudes=magnitudes)


def _fed_back(trace: TorchTrace) -> dict[int, int]:
    """The weight that each gradient, by its position among the results, goes on to change."""
    weights = {f"{node.name}.grad": node.id for node in trace.graph.nodes if node.op == "shared"}
    return {at: weights[title] for at, title in enumerate(trace.titles) if title in weights}


def with_caveats(diagnosis: Diagnosis, again: Reenactment, trace: TorchTrace) -> Diagnosis:
    """Say so if the repeat gave another loss, or its chain reaches an input that is in doubt."""
    reached = {link.node.name for link in diagnosis.chain if link.node.op == "input"}
    notes = [*diagnosis.notes, *_other_loss(again.call.losses, trace)]
    for name, tensor in again.arguments.items():
        if name in reached and any(tensor is each for each in again.changed):
            notes.append(
                f"{name} was changed in place during the call. This starts from the changed "
                "values, so the fault may lie in the op that changed them."
            )
        elif name in reached and any(tensor is each for each in again.cut_off):
            notes.append(
                f"The evidence ends at {name}: an earlier call computed it, or code that the "
                "monitor could not follow."
            )
    return replace(diagnosis, notes=notes) if len(notes) > len(diagnosis.notes) else diagnosis


def _other_loss(losses: Sequence[Any], trace: TorchTrace) -> Iterator[str]:
    is_scalar = len(losses) == 1 and is_plain(losses[0]) and losses[0].numel() == 1
    if not is_scalar or "loss" not in trace.titles:
        return
    stats = trace.stats()[trace.graph.results[trace.titles.index("loss")]]
    real, again = float(losses[0].real), stats.max if stats.finite else None
    if again is None or not math.isfinite(real):
        is_alike = again is None and not math.isfinite(real)
    else:
        is_alike = math.isclose(again, real, rel_tol=0.05, abs_tol=1e-3)
    if not is_alike:
        yield (
            f"The call's loss was {number(real)}, but run again it was "
            f"{'not finite' if again is None else number(again)}. Something that it read has "
            "changed since, so this may not be the fault that it had."
        )


def why_only_when_compiled(again: Reenactment) -> Diagnosis:
    """The diagnosis of a call that is finite in eager mode, and was not under `torch.compile`."""
    from graphloupe.frameworks.torch.passes.recorder import compiled_failure

    diagnosis = None
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        with again.staged(compiled=True):
            diagnosis = compiled_failure(again.run, "training")
    if diagnosis is None:
        raise UnavailableError(
            "run again in eager mode, it was finite, so it may fail only when compiled.",
            "gl.bisect(gl.record_torch(model, …)) looks for the pass that changes a result.",
        )
    return replace(diagnosis, call=again.call.number)


def layer_value(module: Any, kind: TrackKind, again: Callable[[], Reenactment]) -> Value:
    """A module's output in a call, or its largest weight, or that weight's gradient."""
    weight = max(module.parameters(), key=torch.numel, default=None)
    if kind != "activation" and weight is None:
        raise UnavailableError("this layer has no weights.")
    found = weight if kind == "weight" else None
    if kind == "gradient" and weight is not None:
        found = weight.grad
    if found is None:
        if (call := again()).call.within is not None:
            raise UnavailableError("this call's forward pass cannot be run by itself.")
        found = _output(module, call) if kind == "activation" else _gradient(weight, call)
    if found is None or not is_plain(found := compat.local_part(found)):
        raise UnavailableError(f"this layer has no dense {kind} in the latest call.")
    return HostValue(to_host(found))


def _output(module: Any, again: Reenactment) -> Any:
    outputs = []

    def keep(ran: Any, _arguments: Any, result: Any) -> None:
        if ran is again.twin(module) and (output := first_float(result)) is not None:
            outputs.append(output.detach().clone())

    with again.staged(), interception.probing(keep):
        again.forward()
    return next((each for each in outputs if not each.isfinite().all()), [None, *outputs][-1])


def _gradient(weight: Any, again: Reenactment) -> Any:
    with again.staged():
        losses, _ = again.forward()
        try:
            return torch.autograd.grad(losses, [again.twin(weight)], allow_unused=True)[0]
        except RuntimeError as error:
            raise UnavailableError(f"its gradient cannot be had by itself: {error}") from None


def origin_layer(diagnosis: Diagnosis, paths: Mapping[Any, str]) -> str | None:
    """The layer in which a fault was born, or that first read it."""
    known, link = set(paths.values()), diagnosis.origin
    while not link.node.scope and link.node.op != "foreign" and link.feeds is not None:
        link = diagnosis.chain[link.feeds]
    path = link.node.scope.replace("/", ".")
    return path if path and path in known else None
