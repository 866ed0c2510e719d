"""A JAX step's later runs see its batches as the call did, and leave their sources usable."""

import dataclasses

import numpy as np
import pytest

import graphloupe as gl
from tests.frameworks.jax.test_watch import jax, jnp


def diagnosis_of(step, *args):
    with pytest.raises(gl.NonFiniteError) as caught:
        gl.watch(step)(*args)
    return caught.value.diagnosis


def test_a_dict_keeps_its_order_when_fetched_or_given():
    batch = {"total": np.full(3, 2.0), "count": np.zeros(3)}
    source = iter([batch])

    def given(w, batch):
        total, count = batch.values()
        return (w * total / count).sum()

    fetched = diagnosis_of(lambda w: given(w, next(source)), jnp.ones(3))
    assert "the fetched batch at [0] is 0" in fetched.headline
    for diagnosis in (fetched, diagnosis_of(given, jnp.ones(3), batch)):
        assert diagnosis.causes == ["division-by-zero"]
        assert any(fix.verified for fix in diagnosis.fixes)


def test_a_record_that_the_step_writes_to_is_given_again_as_it_came():
    source = iter([dataclasses.make_dataclass("Batch", ["x"])(np.ones(3))])

    def step(w):
        batch = next(source)
        batch.x -= 1
        return w / batch.x

    assert diagnosis_of(step, jnp.ones(3)).causes == ["division-by-zero"]


def test_a_look_leaves_no_tracer_in_a_generator_of_keys():
    def keys(key):
        while True:
            key, drawn = jax.random.split(key)
            yield drawn

    source, twin = keys(jax.random.key(0)), keys(jax.random.key(0))
    step = gl.watch(lambda w: jnp.log(jax.random.uniform(next(source), (3,)) - w))
    assert gl.explain(step, jnp.ones(3)).causes == ["domain"]
    next(twin)
    assert next(source) == next(twin)


def test_a_fetch_while_a_jit_traces_is_kept_as_an_array():
    source = iter([jnp.zeros(3)])
    step = jax.jit(lambda w: w / (w * next(source)).sum())
    assert any(fix.verified for fix in diagnosis_of(lambda w: step(w), jnp.ones(3)).fixes)


def library_object(step):
    members = {"reset": lambda self: None, "step": step}
    kind = dataclasses.make_dataclass("Environment", [], namespace=members, frozen=True)
    kind.__module__ = "queue"
    return kind()


def test_a_frozen_environment_is_stepped():
    environment = library_object(lambda self, action: np.full(3, action))
    assert gl.watch(lambda w: w * environment.step(2.0))(jnp.ones(3)).tolist() == [2, 2, 2]


def test_an_environment_that_is_given_its_state_is_followed_through():
    environment = library_object(lambda self, state, action: state + action)
    diagnosis = diagnosis_of(lambda w: environment.step(w, jnp.sqrt(w - 2)), jnp.ones(3))
    assert diagnosis.origin.source.expression == "jnp.sqrt(w - 2)"
