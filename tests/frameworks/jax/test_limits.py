"""Diagnosing a JAX step with little memory, little time, an interrupt, or data of its own."""

import gc
import itertools
import queue
import weakref
from dataclasses import make_dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import graphloupe as gl
from graphloupe.record.diagnosis import Cause
from tests.support.frameworks import framework

jax = framework("jax")
optax = framework("optax")
jnp = jax.numpy

from graphloupe.frameworks.jax.trace import editing, native, replaying  # noqa: E402
from graphloupe.frameworks.jax.trace.native import trace_call  # noqa: E402

SHAPE = (13, 13)
ADAM = optax.adam(0.1)
GOOD = np.ones((4, 13), "float32")
BAD = GOOD * np.array([1, 1, 0, 1], "float32")[:, None]


def loss(params, x):
    for number, w in enumerate(params):
        with jax.named_scope(f"layer{number}"):
            x = jnp.tanh(x @ w)
    with jax.named_scope("norm"):
        x = x / abs(x).sum(1, keepdims=True)  # the fault
    return jnp.square(x - 1).mean()


def train(params, state, x):
    value, gradients = jax.value_and_grad(loss)(params, x)
    updates, state = ADAM.update(gradients, state)
    return optax.apply_updates(params, updates), state, value


def start(layers=2):
    params = [jnp.array(np.eye(13, dtype="float32") + at) for at in range(layers)]
    return params, ADAM.init(params)


def weights_in_memory():
    gc.collect()
    arrays = (each for each in jax.live_arrays() if each.shape == SHAPE)
    return len({each.unsafe_buffer_pointer() for each in arrays if not each.is_deleted()})


def failure(step, *args):
    with pytest.raises(gl.NonFiniteError) as caught:
        step(*args)
    return caught.value


def before_each_step(monkeypatch, act):
    run = replaying._run
    monkeypatch.setattr(replaying, "_run", lambda step, task: (act(step), run(step, task)))


def test_an_optimizers_stages_are_not_held_for_all_weights_at_once(monkeypatch):
    def alive():
        return sum(each.shape == SHAPE for each in jax.live_arrays())

    params, state = start(layers=10)
    counts, before = [], alive()
    before_each_step(monkeypatch, lambda step: counts.append(alive() - before))
    trace_call(train, [params, state, GOOD])
    assert 10 <= max(counts) <= 10 + 6  # The gradients, and one weight's update.


def test_a_failure_keeps_one_copy_of_a_donated_state_and_no_bad_result(monkeypatch):
    params, state = start()
    before, during, run = weights_in_memory(), [], editing.as_called

    def counted_run(*args, **options):
        results = run(*args, **options)
        during.append(weights_in_memory())
        return results

    monkeypatch.setattr(editing, "as_called", counted_run)
    step = gl.watch(jax.jit(train, donate_argnums=(0, 1)))
    error = failure(step, params, state, BAD)
    assert error.diagnosis.fixes[0].verified
    assert weights_in_memory() == before + 6
    assert min(during) == before + 6  # A run in float64 cannot donate.

    step.__wrapped__(params, state, GOOD)  # Training goes on, and deletes the user's arrays.
    assert params[1].is_deleted()
    trace = step.recording.subject.snapshot()
    np.testing.assert_array_equal(trace.value(1).numpy(), np.eye(13) + 1)
    assert trace.retried(()).failed


def test_the_error_does_not_keep_the_bad_results_alive():
    def step(x):
        made.append(weakref.ref(result := jnp.log(x)))
        return result

    made = []
    error = failure(gl.watch(step), -jnp.ones(3))
    assert made[0]() is None
    assert Cause.DOMAIN in error.diagnosis.causes


def out_of_memory(kind):
    return MemoryError() if kind == "host" else jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: x")


@pytest.mark.parametrize("kind", ["host", "device"])
def test_memory_that_runs_out_in_the_backward_pass_leaves_the_cause(monkeypatch, kind):
    def act(step):
        if step.site.backward and step.primitive == "dot_general":
            raise out_of_memory(kind)

    before_each_step(monkeypatch, act)
    diagnosis = failure(gl.watch(jax.jit(train)), *start(), BAD).diagnosis
    assert diagnosis.origin.source.text.endswith("# the fault")
    assert "where memory ran out" in str(diagnosis)
    assert "reached the call's results was not seen" in str(diagnosis)
    assert not any(fix.verified for fix in diagnosis.fixes)


def test_memory_that_runs_out_in_a_fetch_leaves_the_module_and_the_op(monkeypatch):
    def act(step):
        raise MemoryError

    error = failure(gl.watch(jax.jit(train), memory_budget=1), *start(), BAD)
    before_each_step(monkeypatch, act)
    text = str(error.diagnosis)
    assert "in norm" in text and "# the fault" in text and "memory ran out" in text
    assert not error.diagnosis.causes


def test_time_that_is_up_before_the_fault_is_never_called_finite():
    step = gl.watch(jax.jit(train), timeout=1e-9)
    error = failure(step, *start(), BAD)
    assert error.diagnosis is None
    assert "in layer0" in str(error) and "time was up" in str(error)
    with pytest.raises(gl.UnavailableError, match="time was up"):
        gl.explain(step, *start(), BAD)


def test_time_that_is_up_in_a_diagnosis_leaves_the_module_and_the_op(monkeypatch):
    error = failure(gl.watch(jax.jit(train), timeout=1000), *start(), BAD)
    clock = itertools.count(step=600)
    monkeypatch.setattr(native, "monotonic", lambda: next(clock))
    assert "in norm" in str(error.diagnosis) and "time was up after 1000 s" in str(error.diagnosis)


@pytest.mark.parametrize("where", ["walk", "trial"])
def test_an_interrupt_leaves_a_donated_state_as_it_was(monkeypatch, where):
    def interrupt(*args, **options):
        if where == "trial":
            run(*args, **options)
        raise KeyboardInterrupt

    run, (params, state) = editing.as_called, start()
    step = gl.watch(jax.jit(train, donate_argnums=(0, 1)))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            *((replaying, "_run") if where == "walk" else (editing, "as_called")), interrupt
        )
        str(failure(step, params, state, BAD))
    jax.tree.map(np.testing.assert_array_equal, (params, state), start())
    assert failure(step, params, state, BAD).diagnosis.fixes[0].verified


@pytest.mark.parametrize("convert", [np.array, jnp.array])
@pytest.mark.parametrize("source", ["iterator", "queue"])
def test_a_step_that_fetches_its_batch_is_diagnosed_on_that_batch_and_loses_none(source, convert):
    data = [{"x": convert(x), "at": at} for at, x in enumerate([GOOD, BAD, GOOD, GOOD])]
    batches, waiting = iter(data), queue.Queue()
    inner = jax.jit(lambda params, state, x: (train(params, state, x), x + 1), donate_argnums=2)
    for batch in data:
        waiting.put(batch)

    @gl.watch
    def step(params, state):
        batch = next(batches) if source == "iterator" else waiting.get()
        return inner(params, state, batch.pop("x"))[0], batch["at"]

    (params, state, _), _ = step(*start())
    diagnosis = failure(step, params, state).diagnosis
    assert diagnosis.origin.source.text.endswith("# the fault")
    assert diagnosis.origin.index[0] == 2
    assert diagnosis.fixes[0].verified
    assert step(params, state)[1] == 2
    assert "next" not in globals()


def aligned(array):
    """A copy that JAX's CPU back end will use in place."""
    memory = np.empty(array.size + 16, array.dtype)
    start = -memory.ctypes.data % 64 // array.itemsize
    copy = memory[start : start + array.size].reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.usefixtures("xla_on_the_cpu")
def test_a_batch_that_is_refilled_after_the_failure_does_not_change_it():
    buffer = aligned(BAD)
    batch = jax.device_put(buffer)
    error = failure(gl.watch(jax.jit(train)), *start(), batch)
    buffer[...] = 1
    assert batch.all()
    assert "row 2 of x is all 0" in error.diagnosis.headline


@pytest.mark.usefixtures("xla_on_the_cpu")
def test_a_bad_value_is_never_shown_as_finite_once_what_it_read_has_changed():
    buffer = aligned(-GOOD)
    captured = jax.device_put(buffer)
    trace = trace_call(lambda x: jnp.log(x * captured), [GOOD])
    buffer[...] = 1
    with pytest.raises(gl.UnavailableError, match="may have been written to since"):
        trace.value(trace.graph.outputs[0])


def test_the_error_names_the_variable_that_holds_the_watch():
    space = {"gl": gl, "jnp": jnp}
    with pytest.raises(gl.NonFiniteError, match=r"gl.explore\(checked\) shows"):
        exec(
            "def root(x): return jnp.sqrt(x)\nchecked = gl.watch(root)\nchecked(-jnp.ones(2))",
            space,
        )
    with pytest.raises(gl.Error, match=r"Give what gl.watch\(root\) returned"):
        gl.explore(space["root"])


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, -1e9])
def test_one_bad_element_of_a_large_result_is_seen_and_a_healthy_one_can_be_donated(bad):
    step = gl.watch(
        jax.jit(lambda x, y: x.at[70_001].add(y), donate_argnums=0), action=gl.Watch(big=1e6)
    )
    first = step(jnp.ones(100_000), 1.0)
    second = step(first, 1.0)
    assert first.is_deleted()
    assert failure(step, second, bad).diagnosis.symptom.index == (70_001,)


@pytest.mark.parametrize("record", [SimpleNamespace, make_dataclass("Metrics", ["loss"])])
@pytest.mark.parametrize("name", ["jax", "torch"])
def test_a_nan_in_a_returned_record_is_seen(name, record):
    library = jnp if name == "jax" else framework("torch")
    step = gl.watch(lambda x: record(loss=library.log(x).sum()))
    assert type(step(library.ones(2))) is record
    assert Cause.DOMAIN in failure(step, -library.ones(2)).diagnosis.causes
