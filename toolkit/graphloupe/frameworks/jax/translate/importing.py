"""`gl.from_jax`: trace a function, translate its jaxpr, and check the result against JAX."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphloupe.frameworks.common import verification
from graphloupe.frameworks.common.building import Guard, build
from graphloupe.frameworks.common.comparing import difference, is_finite
from graphloupe.frameworks.common.errors import MismatchWarning
from graphloupe.frameworks.common.parameters import Parameters
from graphloupe.frameworks.jax.arrays import carried_type, to_host
from graphloupe.frameworks.jax.trace.inlining import Inlined
from graphloupe.frameworks.jax.trace.reads import Read
from graphloupe.frameworks.jax.trace.sites import Site
from graphloupe.frameworks.jax.trace.state import State
from graphloupe.frameworks.jax.trace.tracing import Naming, Traced
from graphloupe.frameworks.jax.translate.running import jaxpr_runner, unfused_runner
from graphloupe.frameworks.jax.translate.translating import Translator
from graphloupe.ir import leaves
from graphloupe.ir.evaluation import interpret
from graphloupe.ir.program import flatten
from graphloupe.ir.provenance import here, warn
from graphloupe.ir.tensor import Tensor
from graphloupe.record.errors import ArgumentError, DeviceError
from graphloupe.record.notation import Array, is_float
from graphloupe.runtime.compiled import Compiled


def from_jax(fn: Callable[..., Any], /, *args: Any, **keywords: Any) -> Compiled:
    if not callable(fn):
        raise ArgumentError(
            f"gl.from_jax needs a function, not a {type(fn).__name__}.",
            "Write gl.from_jax(step, x, y), and not gl.from_jax(step(x, y)).",
        )
    options, named = Parameters(fn).split(keywords)
    return imported(fn, args, named, options)


def imported(
    fn: Callable[..., Any],
    args: Sequence[Any],
    named: Mapping[str, Any],
    options: Mapping[str, Any],
    *,
    title: Naming | None = None,
    state: State | None = None,
) -> Compiled:
    """`title` gives a result's name from its path in the pytree. `state` is as for `Traced`."""
    trace = Traced(fn, args, named, state)
    arguments = trace.arguments
    graph = _Graph(trace, flushing=False)
    expected = None
    if arguments.are_concrete:
        arrays = arguments.arrays(args, named)
        expected = jaxpr_runner(trace.closed)(*arrays)
        # XLA has no subnormal numbers. That is drawn only where it decides the failure.
        if not all(map(is_finite, expected)) and not graph.fails_as(expected, arrays):
            flushed = _Graph(trace, flushing=True)
            graph = flushed if flushed.fails_as(expected, arrays) else graph

    read, results = graph.outputs[: len(trace.reads)], graph.outputs[len(trace.reads) :]
    for tensor, each in zip(read, trace.reads, strict=True):
        if tensor.args and tensor.name is None and not (tensor.source and tensor.source.target):
            tensor.name = each.title
    for tensor, path in zip(results, trace.results.paths, strict=True):
        if tensor.args and tensor.name is None:
            source, phase = tensor.source, tensor.origin.phase
            is_assigned = bool(source and source.target and phase == "forward")
            tensor.name = (
                title(trace, path, phase) if title else trace.title(path, is_assigned, phase)
            )
    # A NaN that Python has read goes on as a constant, so it is watched where it was read.
    watched = [at for at, tensor in enumerate(read) if is_float(tensor.dtype)]
    shown = [*watched, *range(len(read), len(graph.outputs))]
    compiled = build(
        "jax",
        graph.inputs,
        [graph.outputs[at] for at in shown],
        options=options,
        name=getattr(fn, "__name__", type(fn).__name__).strip("<>"),
        flatten=arguments.flatten,
        rebuild=lambda outputs: trace.results.rebuild(outputs[len(watched) :]),
        guards=list(map(_guard, read, trace.reads)),
    )
    if expected is not None:
        expected = [expected[at] for at in shown]
        ours = _results(compiled, args, named)
        if ours is None or any(map(difference, ours, expected)):
            # Under jit, XLA fuses ops and so rounds otherwise. The fair peer has no fusion.
            unfused = unfused_runner(trace.closed)(*arrays)
            pairs = [(graph.outputs[at], unfused[at]) for at in shown]
            if verification.check(compiled, args, named, pairs, graph.translated):
                _check_fusion(compiled, expected, [value for _, value in pairs])
    return compiled


def _guard(tensor: Tensor, read: Read) -> Guard:
    return Guard(
        tensor,
        to_host(read.value),
        "Python read a value here during the import, and this call would have read another.",
        "Import it again with these arguments, or let gl.watch run the step.",
        read.source,
    )


def _check_fusion(compiled: Compiled, jitted: Sequence[Array], unfused: Sequence[Array]) -> None:
    name = compiled.options.name
    for title, a, b in zip(compiled.titles, jitted, unfused, strict=False):
        if is_finite(a) != is_finite(b):
            message = (
                f"{name} matches JAX without jit, but XLA's own rounding and rewrites decide "
                f"whether {title} is finite: under jit it is{' not' * is_finite(b)}. Values and "
                "diagnoses are those of the program without jit."
            )
            warn(MismatchWarning(message))
            return


def _results(
    compiled: Compiled, args: Sequence[Any], named: Mapping[str, Any]
) -> list[Array] | None:
    """None where the device cannot run here."""
    try:
        buffers = compiled.bind(args, named).run(watch=False).results
    except DeviceError:
        return None
    return [compiled.memory.download(buffer) for buffer in buffers]


def _fail_alike(ours: Sequence[Array], theirs: Sequence[Array]) -> bool:
    """Whether NaN and Inf are in the same places."""
    return all(
        np.array_equal(test(a), test(b))
        for a, b in zip(ours, theirs, strict=True)
        for test in (np.isnan, np.isinf)
    )


class _Graph:
    def __init__(self, trace: Traced, *, flushing: bool) -> None:
        self.inputs: list[Tensor] = []
        for name, aval in zip(trace.arguments.names, trace.closed.in_avals, strict=True):
            dtype, shape = carried_type(aval)
            self.inputs.append(leaves.tensor(name, shape, dtype))
        translator = Translator(trace.literals, trace.state.name_of, flushing=flushing)
        source = here().source
        site = Site(source and replace(source, span=None, via=None))
        self.outputs = translator.outputs(Inlined(trace.closed, site), self.inputs)
        self.translated = translator.translated

    def fails_as(self, expected: Sequence[Array], arrays: Sequence[Array]) -> bool:
        program = flatten(self.inputs, self.outputs, [])
        values = dict(zip(program.inputs, arrays, strict=True))
        values |= {id: variable.get_value() for id, variable in program.state.items()}
        return _fail_alike(interpret(program.graph, values, program.graph.outputs), expected)
