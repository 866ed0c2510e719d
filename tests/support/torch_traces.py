"""Checking a native PyTorch trace against PyTorch's own run."""

import numpy as np

from graphloupe.diagnose.search.route import is_workspace
from graphloupe.ir.evaluation import interpret
from graphloupe.record.values import HostValue
from tests.support.torch_calls import torch


class _Plain(torch.utils._python_dispatch.TorchDispatchMode):
    """Under any mode, autograd takes other formulas for a few ops, which round differently."""

    def __torch_dispatch__(self, op, types, args=(), options=None):
        return op(*args, **options or {})


def traced(fn, *args, **options):
    from graphloupe.frameworks.torch.trace.native import trace_call

    names = getattr(fn, "__code__", None) and fn.__code__.co_varnames
    arguments = dict(zip(names or "xyzuvw", args, strict=False))
    return trace_call(lambda: fn(*args), arguments=arguments, **options)


def named(trace, name):
    """The nodes of one of PyTorch's ops."""
    return [node for node in trace.graph if node.attrs.get("name") == name]


def assert_repeats(trace):
    """Every value, when computed again, has the statistics that the real run measured."""

    def check(id, value):
        node, again, real = trace.graph[id], HostValue(value.numpy()).stats(), trace.stats()[id]
        assert (value.shape, value.dtype) == (node.shape, node.dtype), node
        if is_workspace(node):
            return
        for field in ("size", "nan", "posinf", "neginf", "zeros", "min", "max"):
            assert getattr(again, field) == getattr(real, field), (node, node.label, field)

    trace.scan(list(trace.graph.table), check)


def assert_opens(trace, tolerance=1e-4):
    """Each translation gives PyTorch's value. Returns the names of the ops that have none."""
    trace.prefetch(list(trace.graph.table))
    shut = set()
    for node in trace.graph:
        if node.op != "foreign":
            continue
        if (graph := trace.opened(node.id)) is None:
            shut.add(node.attrs["name"])
            continue
        inputs = [each.id for each in graph if each.op == "input"]
        given = {id: trace.value(arg).numpy() for id, arg in zip(inputs, node.args, strict=True)}
        [ours] = interpret(graph, given, graph.outputs)
        if node.attrs.get("result") and not ours.any():
            continue  # A kernel's workspace.
        theirs = trace.value(node.id).numpy().astype("float64")
        sizes = [np.abs(each.astype("float64")) for each in (theirs, *given.values())]
        scale = max(
            each[np.isfinite(each)].max(initial=0) for each in sizes[: 1 + (theirs.size > 0)]
        )
        np.testing.assert_allclose(
            ours.astype("float64"), theirs, tolerance, tolerance * scale, err_msg=node.label
        )
    return shut


def assert_traces(fn, *args, tolerance=1e-4):
    """The trace has a plain run's very bits, and leaves the random state where it was."""
    torch.manual_seed(0)
    trace = traced(fn, *args)
    with _Plain():
        real = fn(*args)
    real = real if isinstance(real, list | tuple) else [real]
    for id, tensor in zip(trace.graph.outputs, real, strict=False):
        torch.testing.assert_close(
            trace.tensor(id), tensor.detach(), rtol=0, atol=0, equal_nan=True
        )
    assert len(trace.graph.outputs) >= len(real)
    assert_repeats(trace)
    return trace, assert_opens(trace, tolerance)
