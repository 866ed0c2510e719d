"""Failures in Flax and Equinox models: the module that is named, and the layers' own switches."""

import numpy as np
import pytest

import graphloupe as gl
from tests.support.frameworks import framework

jax, optax = framework("jax"), framework("optax")
# They lag behind JAX's newest release, with which they may not even be importable.
eqx, nn, nnx = (
    pytest.importorskip(name, exc_type=ImportError)
    for name in ("equinox", "flax.linen", "flax.nnx")
)
jnp = jax.numpy
KEY = jax.random.key(0)


def diagnosed(step, *args):
    with pytest.raises(gl.NonFiniteError) as caught:
        gl.watch(step)(*args)
    print(caught.value.diagnosis)
    return caught.value.diagnosis


def is_finite(tree):
    return all(np.isfinite(each).all() for each in jax.tree.leaves(tree))


class Rooted(nnx.Module):
    """Its root comes before it has read a weight."""

    def __init__(self, gain):
        self.gain = nnx.Param(jnp.full(3, gain))

    def __call__(self, x):
        return jnp.sqrt(x) * self.gain


class Stack(nnx.Module):
    def __init__(self, *gains):
        self.blocks = nnx.List(map(Rooted, gains))

    def __call__(self, x):
        for block in self.blocks:
            x = block(x)
        return x


@nnx.jit
def descend(model, x):
    loss, grads = nnx.value_and_grad(lambda model: model(x).sum())(model)
    nnx.update(model, jax.tree.map(jnp.subtract, nnx.state(model), grads))
    return loss


@pytest.mark.slow
def test_an_nnx_module_is_named_by_its_path():
    headline = diagnosed(descend, Stack(1.0, -1.0, 1.0), jnp.ones((2, 3))).headline
    assert headline.startswith("loss became NaN on call 1: in model.blocks.2, ")


def test_an_nnx_model_that_the_step_closes_over_is_diagnosed_and_left_as_it_was():
    net = Stack(0.0, 1.0, 1.0)
    headline = diagnosed(lambda x: descend(net, x), jnp.ones((2, 3))).headline
    assert headline.startswith("net.blocks.0.gain became ")
    assert "in net.blocks.2, " in headline or "in net.blocks.1, " in headline
    assert [float(block.gain[0]) for block in net.blocks] == [0, 1, 1]


class Pool(eqx.Module):
    query: jax.Array

    def __call__(self, x, keep):
        return x + jax.nn.softmax(jnp.where(keep, x * self.query, -jnp.inf))


def test_of_the_equinox_layers_that_share_a_fault_the_first_is_named():
    @eqx.filter_jit
    def step(layers, x, keep):
        for layer in layers:
            x = jax.vmap(layer)(x, keep)
        return x

    keep = jnp.array([[True] * 3, [False] * 3])
    headline = diagnosed(
        step, [Pool(jnp.ones(3)) for _ in range(2)], jnp.ones((2, 3)), keep
    ).headline
    assert "in layers.0, for sample 1 of the batch" in headline
    assert "inside softmax" in headline


def test_a_fault_outside_any_module_is_given_to_none():
    step = eqx.filter_jit(lambda model, x: jnp.log(-jnp.abs(model(x))))
    headline = diagnosed(step, eqx.nn.Linear(3, 2, key=KEY), jnp.ones(3)).headline
    assert "on call 1: line " in headline


def test_equinox_weights_of_0_are_no_mask():
    linear = jax.tree.map(jnp.zeros_like, eqx.nn.Linear(3, 2, key=KEY))
    step = eqx.filter_jit(lambda model, x: model(x))
    diagnosis = diagnosed(step, eqx.nn.WeightNorm(linear), jnp.ones(3))
    assert diagnosis.causes == ["division-by-zero"]
    assert "model.layer.weight is all 0" in diagnosis.headline


def applied(layer, x):
    return jax.jit(lambda variables, x: layer.apply(variables, x)), layer.init(KEY, x), x


def test_a_variance_that_cancels_gets_the_layers_own_switch():
    x = jnp.array([[1, -1, 0.5, -0.5]]) + 32768
    fix = diagnosed(*applied(nn.LayerNorm(epsilon=0), x)).fixes[0]
    assert (fix.verified, fix.changes_maths) == (True, False)
    assert "LayerNorm with use_fast_variance=False" in fix.text
    step, *args = applied(nn.LayerNorm(epsilon=0, use_fast_variance=False), x)
    assert is_finite(step(*args))


def test_a_variance_of_0_gets_the_layers_own_epsilon():
    layer = nn.RMSNorm(epsilon=0)
    fix = diagnosed(*applied(layer, jnp.zeros((1, 4)))).fixes[0]
    assert fix.verified
    assert "RMSNorm with epsilon=1e-5" in fix.text
    assert layer.epsilon == 0


class Stem(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(2, dtype=jnp.float16, kernel_init=nn.initializers.ones, name="first")(x)
        return nn.BatchNorm(use_running_average=False)(x)


@pytest.mark.slow
def test_a_layer_that_overflows_into_running_statistics_gets_a_wider_dtype():
    @jax.jit
    def step(variables, x):
        _, state = Stem().apply(variables, x, mutable=["batch_stats"])
        return state

    x = jnp.ones((3, 4))
    diagnosis = diagnosed(step, Stem().init(KEY, x), x.at[1].set(30000))
    assert "for sample 1 of the batch, Stem.first overflowed float16" in diagnosis.headline
    assert "It poisoned state['batch_stats']" in str(diagnosis)
    assert diagnosis.fixes[0].verified
    assert "pass dtype='float32' to Dense" in diagnosis.fixes[0].text


@pytest.mark.slow
def test_an_eps_that_optax_keeps_in_float16_is_named_and_raised():
    adam = optax.inject_hyperparams(optax.adam)(1e-3)
    params = {"w": jnp.ones(2, "float16")}

    @jax.jit
    def step(params, state, grads):
        updates, state = adam.update(grads, state)
        return optax.apply_updates(params, updates), state

    diagnosis = diagnosed(step, params, adam.init(params), {"w": jnp.full(2, 1e-3, "float16")})
    assert "state.hyperparams['eps'] is 0 in float16" in diagnosis.headline
    assert any(fix.verified and "eps=1e-4" in fix.text for fix in diagnosis.fixes)
