"""An equation that runs in pieces gives the very bits that JAX's own dispatch gives."""

import numpy as np
import pytest

from tests.support.frameworks import framework

jax = framework("jax")
jnp, lax = jax.numpy, jax.lax

from graphloupe.frameworks.jax import compat  # noqa: E402
from graphloupe.frameworks.jax.passes.reference import interpret  # noqa: E402
from graphloupe.frameworks.jax.trace import kernels  # noqa: E402

pytestmark = pytest.mark.usefixtures("xla_on_the_cpu")

EDGES = [0.0, -0.0, 1.0, -1.0, np.nan, np.inf, -np.inf, 1e-40, 2e-38, 3e38, 1e-7, 6e4, -95.0]
UNARY = ["neg", "abs", "sign", "square", "sqrt", "floor", "ceil", "round", "is_finite"]
BINARY = ["add", "sub", "mul", "div", "max", "min", "rem", "eq", "ne", "lt", "le", "gt", "ge"]
OTHERS = {
    "clamp": lambda x, y: lax.clamp(x.dtype.type(-1), x, y),
    "integer_pow": lambda x, y: x**-3,
    "select_n": lambda x, y: lax.select(x > 0, x, y),
    "convert_element_type": lambda x, y: x.astype("int32").astype("bfloat16") + y.astype("float16"),
    "add_any": lambda x, y: jax.vjp(lambda z: [z, z], x)[1]([x, y]),
    "and": lambda x, y: (x > 0) & (y > 0),
    "or": lambda x, y: (x > 0) | (y > 0),
    "not": lambda x, y: ~(x > 0),
    "xor": lambda x, y: x.astype("uint32") ^ 77,
    "shift_left": lambda x, y: x.astype("int32") << 30,
    "shift_right_logical": lambda x, y: x.astype("uint32") >> 3,
    "broadcast_in_dim": lambda x, y: lax.broadcast_in_dim(x[:1], (1, 2, 3, x.shape[1]), (1, 3)),
    "slice": lambda x, y: lax.slice(x, (1, 2), (7, 9), (2, 3)),
    "reshape": lambda x, y: (x.reshape(-1), lax.reshape(x, (x.size,), (1, 0))),
    "squeeze": lambda x, y: x[3],
    "rev": lambda x, y: lax.rev(x, (1,)),
    "stop_gradient": lambda x, y: lax.stop_gradient(x),
}


def operands(dtype):
    """Every pair of edge values, and then ordinary numbers."""
    x, y = np.random.default_rng(0).normal(size=(2, len(EDGES), 2 * len(EDGES) + 5))
    x[:, : len(EDGES)], y[:, : len(EDGES)] = np.meshgrid(EDGES, EDGES)
    with np.errstate(all="ignore"):
        return jnp.asarray(x.astype(jnp.dtype(dtype))), jnp.asarray(y.astype(jnp.dtype(dtype)))


def assert_same(function, *arrays):
    """Run each equation both ways on JAX's operands. Give the names of those that were run."""

    def bind(equation, *args):
        [ours], [theirs] = kernels.run_equation(equation, *args), compat.bind(equation, *args)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        mine, true = (np.asarray(each).astype("float64") for each in (ours, theirs))
        np.testing.assert_array_equal(mine, true, err_msg=str(equation))
        assert (np.signbit(mine) == np.signbit(true))[~np.isnan(true)].all()
        names.append(equation.primitive.name)
        return [theirs]

    names = []
    interpret(jax.make_jaxpr(function)(*arrays), arrays, bind)
    return names


def test_every_primitive_that_is_run_our_way_is_tested_here():
    assert {*UNARY, *BINARY, *OTHERS} == {*kernels.EXACT, *kernels.MOVES}


@pytest.mark.parametrize(
    "dtype",
    ["float32", *(pytest.param(each, marks=pytest.mark.slow) for each in ("float16", "bfloat16"))],
)
@pytest.mark.parametrize("name", [*UNARY, *BINARY, *OTHERS])
def test_a_primitive_gives_jaxs_bits(name, dtype):
    function = OTHERS.get(name) or (
        lambda x, y: getattr(lax, name)(*(x, y)[: 1 + (name in BINARY)])
    )
    assert name in assert_same(function, *operands(dtype))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", ["mul", "div"])
def test_an_operand_that_is_repeated_gives_jaxs_bits(name, dtype):
    x, y = operands(dtype)
    for repeated in (y[:, :1], y[:1], y[:1, :1], *y[:, 0], y[0, -1]):
        assert assert_same(getattr(lax, name), x, repeated) == [name]
        assert assert_same(getattr(lax, name), repeated, x) == [name]


@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (3, 10_000), (2, 1 << 19), (7, 100_003)])
def test_any_number_of_pieces_is_put_together(shape):
    x = jnp.asarray(np.random.default_rng(0).normal(size=shape).astype("float32"))
    assert assert_same(lambda x: abs(x) - x, x) == ["abs", "sub"]


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div", "max"])
def test_an_operand_that_is_all_nan_gives_jaxs_bits(name):
    x, _ = operands("float32")
    for spoilt in (x * np.nan, (x * np.nan).at[-1, -1].set(2), jnp.float32(np.nan)):
        assert_same(getattr(lax, name), x, spoilt)
        assert_same(getattr(lax, name), spoilt, x)


def test_a_new_shape_compiles_nothing(caplog):
    def run(size):
        x = np.ones((size, 3), "float32")
        for equation in jax.make_jaxpr(lambda x: (x * x, x[None], x[::-1]))(x).eqns:
            kernels.run_equation(equation, *[x] * len(equation.invars))

    run(5)
    with jax.log_compiles():
        run(1001)
        assert "Compiling" not in caplog.text
        jnp.ones((1001, 3)) * 2
        assert "Compiling" in caplog.text
