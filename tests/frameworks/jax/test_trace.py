"""The native trace of a JAX call: its nodes and values, against JAX, NumPy and plain loops."""

import numpy as np
import pytest

import graphloupe as gl
from graphloupe.ir.evaluation import interpret
from graphloupe.record.values import HostValue, Window
from tests.support.frameworks import framework

jax = framework("jax")
jnp, lax = jax.numpy, jax.lax

from graphloupe.frameworks.jax.trace import walking  # noqa: E402
from graphloupe.frameworks.jax.trace.native import trace_call  # noqa: E402
from graphloupe.frameworks.jax.trace.values import DeviceValue  # noqa: E402

X = np.linspace(0.5, 2, 12, dtype="float32").reshape(4, 3)


@pytest.fixture
def short_walks(monkeypatch):
    """Loops of more than a few turns count as long."""
    monkeypatch.setattr(walking, "MOST_WALKED", 8)


def results(trace):
    return [trace.value(id).numpy() for id in trace.graph.outputs]


def named(trace, name):
    return [node for node in trace.graph if node.attrs.get("name") == name]


def model(params, x):
    with jax.named_scope("encoder"), jax.named_scope("dense"):
        hidden = jnp.tanh(x @ params["w"])
    return jax.nn.logsumexp(hidden)


def recurrent(x, reverse=False):
    def turn(carry, row):
        return jnp.sin(carry) + row, carry * row

    last, rows = lax.scan(turn, x[0], jnp.tile(x, (3, 1)), reverse=reverse)
    return last.sum() + (rows * jnp.arange(12)[:, None]).sum()


def halving(x):
    return lax.while_loop(lambda c: c[0] > 1e-3, lambda c: (c[0] / 2, c[1] + 1), (x, 0))


PROGRAMS = {
    "gradient": jax.jit(jax.grad(lambda x: model({"w": x.T}, x))),
    "checkpoint": jax.grad(jax.checkpoint(lambda x: jnp.sin(jnp.sin(x)).sum())),
    "scan": jax.value_and_grad(recurrent),
    "reversed scan": jax.value_and_grad(lambda x: recurrent(x, reverse=True)),
    "while": lambda x: halving(x.sum()),
    "batched while": lambda x: jax.vmap(halving)(x[:, 0] ** 4),
    "cond": lambda x: lax.cond(x.sum() > 0, jnp.exp, jnp.log, x),
    "solver": lambda x: jax.scipy.sparse.linalg.cg(x.T @ x + jnp.eye(3), x[0])[0],
    "complex": lambda x: abs(jnp.fft.fft(x)),
    "random": lambda x: x * jax.random.uniform(jax.random.key(0), (3,)),
}


@pytest.mark.parametrize("walks", ["whole", "in part"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_results_and_statistics_are_jaxs(program, walks, request):
    if walks == "in part":
        request.getfixturevalue("short_walks")
    trace = trace_call(PROGRAMS[program], [X])
    for ours, theirs in zip(results(trace), jax.tree.leaves(PROGRAMS[program](X)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
    assert trace.scan(trace.graph.table, lambda _, value: value.stats()) == trace.stats()


@pytest.mark.parametrize("program", ["gradient", "scan", "random", "solver"])
def test_an_opened_node_computes_what_jax_does(program):
    trace = trace_call(PROGRAMS[program], [X])
    trace.prefetch(trace.graph.table)
    opened = {node: inner for node in trace.graph if (inner := trace.opened(node.id))}
    assert len(opened) > 3
    for node, inner in opened.items():
        inputs = [each.id for each in inner if each.op == "input"]
        given = dict(zip(inputs, (trace.value(arg).numpy() for arg in node.args), strict=True))
        [ours] = interpret(inner, given, inner.outputs)
        np.testing.assert_allclose(ours, trace.value(node.id).numpy(), rtol=1e-4, atol=1e-5)


def test_nodes_have_their_names_lines_scopes_and_phases():
    trace = trace_call(jax.jit(jax.grad(model)), [{"w": X.T}, X])
    assert [node.name for node in trace.graph if node.op == "input"] == ["params['w']", "x"]
    assert trace.titles == ["the gradient of params['w']"]
    forward, backward = named(trace, "dot_general")
    assert (forward.op, forward.scope, forward.phase) == ("foreign", "encoder/dense", "forward")
    assert forward.source.expression == 'x @ params["w"]'
    assert (backward.phase, backward.gradient_of) == ("backward", forward.id)


def test_no_array_is_kept_until_it_is_asked_for_and_then_within_the_budget():
    def chain(x):
        for _ in range(20):
            x = jnp.sin(x)
        return x

    def alive():
        return sum(array.shape == x.shape for array in jax.live_arrays())

    x = jnp.ones(1234)
    trace = trace_call(chain, [x], budget=3 * x.nbytes)
    assert (alive(), trace.runs) == (1, 0)
    trace.prefetch(trace.graph.table)
    assert (alive(), trace.runs) == (4, 1)
    assert max(trace.scan(trace.graph.table, lambda *_: alive()).values()) <= 6
    trace.release()
    assert alive() == 1


def test_a_long_scan_shows_only_its_first_turn_and_where_it_goes_bad():
    def total(xs):
        return lax.scan(lambda carry, x: (carry + jnp.log(x), carry), 0.0, xs)

    xs = np.ones(100_000, "float32")
    xs[77_777] = -1
    trace = trace_call(total, [xs])
    assert len(trace.graph) < 40
    [born] = [trace.graph[id] for id, health in trace.health().items() if health == "born"]
    assert (born.attrs["name"], born.scope) == ("log", "scan/step 77777")
    assert np.flatnonzero(np.isnan(results(trace)[1]))[0] == 77_778


def test_a_long_while_loop_shows_the_turn_that_overflows():
    trace = trace_call(
        lambda x: lax.while_loop(lambda c: c[0] < 9000, lambda c: (c[0] + 1, c[1] * x), (0, x)),
        [np.float32(2)],
    )
    [born] = [trace.graph[id] for id, health in trace.health().items() if health == "born"]
    assert born.scope == "while/step 126"  # 2**128 is the first power that float32 cannot hold.
    assert results(trace)[0] == 9000


def test_the_forward_turn_is_shown_where_only_the_backward_one_goes_bad(short_walks):
    def loss(xs):
        return lax.scan(lambda carry, x: (carry + jnp.log(x) * 1e30, None), 0.0, xs)[0]

    trace = trace_call(jax.grad(loss), [np.where(np.arange(30) == 17, 1e-20, 1).astype("f4")])
    [born] = [trace.graph[id] for id, health in trace.health().items() if health == "born"]
    assert (born.phase, trace.graph[born.gradient_of].scope) == ("backward", "scan/step 17")


def test_a_node_runs_again_on_other_operands():
    trace = trace_call(lambda x: jnp.linalg.cholesky(x), [-np.eye(2, dtype="float32")])
    [node] = named(trace, "cholesky")
    assert trace.stats()[node.id].nan
    assert trace.recomputed(node.id, {0: np.eye(2) * 4}).diagonal().tolist() == [2, 2]


def test_nothing_is_printed_again_and_nothing_is_donated(short_walks):
    def step(x):
        jax.debug.callback(seen.append, x)
        return lax.scan(lambda c, _: (c + 1, jax.debug.callback(seen.append, c)), x, length=50)[0]

    seen, x, donating = [], jnp.ones(2), jax.jit(step, donate_argnums=0)
    trace = trace_call(donating, [x])
    assert trace.retried(()).readings.outputs[trace.titles[0]].tolist() == [51, 51]
    jax.effects_barrier()
    assert (seen, x.is_deleted()) == ([], False)
    donating(x)
    assert results(trace)[0].tolist() == [51, 51]


def test_an_argument_that_is_deleted_later_is_named():
    x = jnp.ones(2)
    trace = trace_call(lambda weights: weights + 1, [x])
    x.delete()
    with pytest.raises(gl.UnavailableError, match="weights has since been donated"):
        results(trace)


def test_a_value_on_a_device_answers_as_one_on_the_host():
    array = np.random.default_rng(0).normal(size=(7, 9)).astype("float32")
    array[1, 2], array[3, 3], array[5, 0], array[6, 6] = np.nan, np.inf, -np.inf, 0
    ours, theirs = DeviceValue(jnp.array(array)), HostValue(array)
    assert str(ours.stats()) == str(theirs.stats())
    assert ours.element((2, 4)) == array[2, 4]
    np.testing.assert_array_equal(ours.take(np.array([11, 62])), array.flat[[11, 62]])
    np.testing.assert_array_equal(ours.exponents(), theirs.exponents())
    window = Window((1, 0), (7, 8), (2, 3))
    np.testing.assert_array_equal(ours.tile(window), theirs.tile(window))
    for after in (-1, 11, 30, 50):
        for options in ({}, {"backwards": True}, {"nan_only": True}):
            assert ours.next_bad(after, **options) == theirs.next_bad(after, **options)
