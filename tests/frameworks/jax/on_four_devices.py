"""Steps that are spread over a mesh. `test_meshes.py` runs this file with four CPU devices."""

from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import graphloupe as gl
from graphloupe.frameworks.jax.trace.native import trace_call
from graphloupe.frameworks.jax.trace.values import value_of
from graphloupe.record.values import HostValue, Window

RANDOM = np.random.default_rng(0)
W = RANDOM.normal(size=(3, 4, 4)).astype("float32")
X = RANDOM.normal(size=(8, 4)).astype("float32")
BAD = X * (np.arange(8) != 5)[:, None]
ADAM = optax.adam(0.1)
kinds = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])


def line(kind):
    return jax.make_mesh((4,), ("d",), axis_types=(kind,))


def put(mesh, array, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


def training(average=lambda tree: tree, **placed):
    def loss(weights, x):
        def layer(h, w):
            return jnp.tanh(jnp.einsum("bi,ij->bj", h, w, **placed)), None

        h, _ = lax.scan(layer, x, weights)
        with jax.named_scope("norm"):
            return (h / abs(h).sum(axis=1, keepdims=True)).mean()  # the fault

    def step(weights, state, x):
        value, gradients = average(jax.value_and_grad(loss)(weights, x))
        updates, state = ADAM.update(gradients, state)
        return optax.apply_updates(weights, updates), state, value

    return step


def assert_diagnosed(context, step, *args, row="row 5 of x"):
    with pytest.raises(gl.NonFiniteError) as caught, context:
        gl.watch(step)(*args)
    diagnosis = caught.value.diagnosis  # Outside the mesh, as when a notebook prints the error.
    assert diagnosis.origin.source.text.endswith("# the fault")
    assert "in norm," in diagnosis.headline and f"{row} is all 0" in diagnosis.headline
    assert diagnosis.fixes[0].verified


@kinds
@pytest.mark.parametrize("spec", [(), (None, "d")], ids=["replicated", "sharded"])
def test_a_jitted_step_is_diagnosed_and_keeps_its_weights(kind, spec):
    mesh = line(kind)
    placed = {"out_sharding": P("d")} if kind == AxisType.Explicit else {}
    step, weights = jax.jit(training(**placed), donate_argnums=(0, 1)), put(mesh, W, *spec)
    with jax.set_mesh(mesh):
        state = ADAM.init(weights)
    assert_diagnosed(jax.set_mesh(mesh), step, weights, state, put(mesh, BAD, "d"))
    np.testing.assert_array_equal(weights, W)
    assert weights.sharding.spec == P(*spec)


@kinds
def test_a_shard_map_is_looked_into(kind):
    mesh, step = line(kind), training(lambda tree: lax.pmean(tree, "d"))
    step = jax.jit(jax.shard_map(step, in_specs=(P(), P(), P("d")), out_specs=P()))
    assert_diagnosed(jax.set_mesh(mesh), step, put(mesh, W), ADAM.init(W), put(mesh, BAD, "d"))


def test_a_pmap_is_looked_into():
    step = jax.pmap(training(lambda tree: lax.pmean(tree, "d")), "d")
    state = jax.tree.map(lambda leaf: jnp.stack([leaf] * 4), (W, ADAM.init(W)))
    assert_diagnosed(nullcontext(), step, *state, BAD.reshape(4, 2, 4), row="x[2, 1, :]")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_fix_is_tried_in_the_mesh_of_a_with_block():
    inner = training()

    @jax.jit
    def step(weights, state, x):
        return inner(weights, state, lax.with_sharding_constraint(x, P("d")))

    assert_diagnosed(line(AxisType.Auto), step, W, ADAM.init(W), BAD)


BODIES = {
    "sums": lambda w, x: lax.psum(x, "a") * lax.pmax(x, ("a", "b")) + lax.psum(w.sum(), "b"),
    "gradient": lambda w, x: x + jax.grad(lambda w: jnp.sin(x.sum() * w).sum())(w).sum(),
    "gather": lambda w, x: x + lax.all_gather(x, "b").cumsum(0)[1],
    "scatter": lambda w, x: lax.psum_scatter(jnp.tile(x, (2, 1)) ** 2, "a", tiled=True),
    "ring": lambda w, x: lax.ppermute(x, "b", [(0, 1), (1, 0)]) * lax.axis_index("a"),
    "pipeline": lambda w, x: lax.ppermute(x, "a", [(0, 1)]),
    "exchange": lambda w, x: lax.all_to_all(x, "a", 0, 1, tiled=True).reshape(x.shape),
    "branch": lambda w, x: lax.cond(x.sum() > 0, jnp.exp, jnp.sin, x),
    "loop": lambda w, x: lax.while_loop(lambda y: abs(y).sum() < 99, lambda y: y * 2, x),
    "gather in a scan": lambda w, x: lax.scan(
        lambda h, row: (h * row.sum() + lax.all_gather(h, "a").sum(0), None), x, w
    )[0],
}


@kinds
@pytest.mark.parametrize("spec", [P("a", "b"), P(("b", "a"))], ids=str)
@pytest.mark.parametrize("body", BODIES)
def test_a_body_gives_what_the_devices_give(kind, spec, body):
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(kind, kind))
    mapped = jax.jit(jax.shard_map(BODIES[body], in_specs=(P(), spec), out_specs=spec))
    args = put(mesh, W), put(mesh, X, *spec)
    with jax.set_mesh(mesh):
        trace, expected = trace_call(mapped, args), mapped(*args)
    assert not any(node.attrs.get("name") == "shard_map" for node in trace.graph)
    [output] = trace.graph.outputs
    np.testing.assert_allclose(trace.value(output).numpy(), expected, rtol=1e-5, atol=1e-5)


def test_a_body_that_cannot_be_opened_gets_no_cause():
    def body(x):
        return jnp.log(lax.psum(x, "d", axis_index_groups=[[0, 1], [2, 3]]))

    with pytest.raises(gl.NonFiniteError) as caught:
        gl.watch(jax.pmap(body, "d"))(-jnp.ones((4, 2)))
    assert not caught.value.diagnosis.causes
    assert "The evidence ends here" in str(caught.value)


@kinds
def test_a_sharded_value_answers_as_one_on_the_host(kind):
    array = np.where(BAD == 0, np.nan, BAD)
    mesh, theirs, window = line(kind), HostValue(array), Window((1, 0), (7, 4), (2, 3))
    with jax.set_mesh(mesh):
        ours = value_of(put(mesh, array, "d"))
        assert str(ours.stats()) == str(theirs.stats())
        assert ours.element((2, 3)) == array[2, 3]
        np.testing.assert_array_equal(ours.take(np.array([3, 21])), array.flat[[3, 21]])
        np.testing.assert_array_equal(ours.exponents(), theirs.exponents())
        np.testing.assert_array_equal(ours.tile(window), theirs.tile(window))
        assert ours.next_bad() == theirs.next_bad()


@pytest.mark.parametrize(
    "body",
    [
        lambda x: lax.ppermute(x, ("b", "a"), [(0, 1), (1, 3)]),
        lambda x: lax.all_gather(x, ("b", "a"), tiled=True),
    ],
)
def test_a_collective_over_two_axes_gives_what_the_devices_give(body):
    mesh, spec = jax.make_mesh((2, 2), ("a", "b"), axis_types=(AxisType.Auto,) * 2), P(("a", "b"))
    mapped = jax.jit(jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec))
    trace = trace_call(mapped, [X])
    np.testing.assert_array_equal(trace.value(trace.graph.outputs[0]).numpy(), mapped(X))
