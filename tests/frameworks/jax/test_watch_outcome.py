"""A JAX step's NaN is seen wherever the step puts it, and is called what its owner calls it."""

import dataclasses
from collections import deque
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import graphloupe as gl
from tests.frameworks.jax.test_watch import jax, jnp

spoilt = jax.jit(lambda w: jnp.log(w - 2).sum())


class Report:
    def __init__(self, value):
        self.value = value


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


def error_of(step, *args):
    with pytest.raises(gl.NonFiniteError) as caught:
        gl.watch(step)(*args)
    return caught.value


def assign(holder, key, value):
    holder[key] = value


WAYS = {
    "output.value": lambda run, w: Report(spoilt(w)),
    "output.value.value": lambda run, w: Slotted(Slotted(float(spoilt(w)))),
    "output[0].value": lambda run, w: (Report(np.asarray(spoilt(w))), w),
    "run.losses[1]": lambda run, w: run.losses.append(spoilt(w)),
    "run.recent[-1]['loss']": lambda run, w: run.recent.append({"loss": spoilt(w)}),
    "run.loss": lambda run, w: setattr(run, "loss", spoilt(w)),
    "run.table": lambda run, w: assign(run.table, 1, spoilt(w)),
}


def new_run():
    return SimpleNamespace(losses=[1.0], recent=deque(maxlen=2), table=np.zeros(4))


@pytest.mark.slow
@pytest.mark.parametrize("title", WAYS)
def test_a_nan_outside_the_returned_pytree_is_found_by_a_call_and_by_a_look(title):
    step = WAYS[title]
    error = error_of(step, new_run(), jnp.ones(3))
    assert f"NaN in {title} on call 1" in error.fact and error.diagnosis.causes == ["domain"]
    assert gl.explain(gl.watch(step), new_run(), jnp.ones(3)).causes == ["domain"]
    gl.watch(step)(new_run(), jnp.full(3, 3.0))


def test_a_mask_missing_data_and_the_log_of_a_step_with_results_raise_no_alarm():
    data, run = jnp.array([1, jnp.nan]), new_run()
    gl.watch(lambda x: Report([x + 0, jnp.where(x > 0, 0, -jnp.inf)]))(data)
    gl.watch(lambda w: run.losses.append(spoilt(w)) or w * 2)(jnp.ones(3))


def test_a_mask_in_a_returned_object_is_not_blamed_beside_a_fault():
    def step(w):
        return Report([jnp.where(w > 5, 0, -jnp.inf), spoilt(w)])

    diagnosis = error_of(step, jnp.ones(3)).diagnosis
    assert diagnosis.headline.startswith("output.value[1] became NaN") and not diagnosis.others


def descended(params, grads):
    return jax.tree.map(jnp.subtract, params, grads)


def objective(params):
    loss = jnp.log(params["w"] - 1).sum()
    return loss  # noqa: RET504


@jax.jit
def train(params, average):
    grads = jax.grad(objective)(params)
    return (descended(params, grads), descended(average, grads)), {"size": grads["w"].sum()}


class Trainer:
    def __init__(self):
        self.key, self.train = jax.random.key(0), train

    def step(self, params, average):
        self.key = jax.random.fold_in(self.key, 1)
        return self.train(params, average)


@pytest.mark.parametrize(
    "make",
    [lambda: train, lambda: partial(train), lambda: Trainer().step],
    ids=["jitted", "partial", "method"],
)
def test_the_error_and_the_diagnosis_name_results_in_their_owners_terms(make):
    error = error_of(make(), {"w": jnp.ones(3)}, {"w": jnp.zeros(3)})
    assert "in the result for params['w'], the result for average['w'] and 'size' on" in error.fact
    titles = [node.name for node in error.diagnosis.subject.snapshot().graph.nodes if node.name]
    assert {"the new params['w']", "the new average['w']", "'size'"} <= set(titles)


def test_the_value_of_value_and_grad_keeps_its_name():
    error = error_of(jax.jit(jax.value_and_grad(objective)), {"w": jnp.ones(3)})
    assert "in loss and the result for params['w'] on" in error.fact
    assert str(error).startswith("loss became")
