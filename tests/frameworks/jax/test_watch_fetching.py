"""A JAX step's later runs see its batches as the call did, and leave their sources usable."""

import dataclasses
import inspect
import io
import itertools
import queue
import random
from collections import deque

import numpy as np
import pytest

import graphloupe as gl
from tests.frameworks.jax.test_watch import jax, jnp
from tests.support.producers import Producer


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


def batch(number):
    """Its one 0 tells which batch a diagnosis has seen."""
    return np.where(np.arange(8) == number % 8, 0, number + 1).astype("float32")


def taken_from(store, take):
    return lambda: take(store), lambda: (len(store), str(list(store)[:2]))


def read_from(file, read):
    return lambda: np.array(read(file), "float32"), file.tell


def replay_buffer(size):
    stored, generator = deque(map(batch, range(size)), size), random.Random(0)

    def sample():
        stored.append(batch(3))
        return generator.choice(stored)

    return sample, lambda: (stored[0].sum(), stored[-2].sum())


def drawn(generator):
    return lambda: batch(generator.integers(8)), lambda: None


def many(count):
    return [batch(number) for number in range(count)]


SOURCES = {
    "a generator of NumPy's": lambda: drawn(np.random.default_rng(1)),
    "a list": lambda: taken_from(many(9), lambda store: store.pop(0)),
    "a list's last batch": lambda: taken_from(many(1), lambda store: store.pop()),
    "a long list": lambda: taken_from(list(range(30_000)), lambda store: batch(store.pop())),
    "a deque": lambda: taken_from(deque(many(9)), lambda store: store.popleft()),
    "a dict": lambda: taken_from(dict(enumerate(many(600))), lambda store: store.pop(min(store))),
    "a replay buffer": lambda: replay_buffer(100),
    "a long replay buffer": lambda: replay_buffer(21_000),
    "a file": lambda: read_from(
        io.BytesIO(np.stack(many(9)).tobytes()), lambda file: np.frombuffer(file.read(32), "f")
    ),
}
divided = jax.jit(lambda w, x: (w / x).sum())


def check_the_batch_and_its_source(fetch, position):
    first = queue.SimpleQueue()  # A list would be put back.

    def step(w):
        x = fetch()
        first.put((int(x.argmin()), position()))
        return float(divided(w, x))  # The read has the step traced several times.

    diagnosis = diagnosis_of(step, jnp.ones(8))
    assert (diagnosis.origin.index[0], position()) == first.get()
    return diagnosis


@pytest.mark.parametrize("source", SOURCES)
def test_the_failed_batch_is_diagnosed_and_its_source_stays_as_the_call_left_it(source):
    assert "constant" not in check_the_batch_and_its_source(*SOURCES[source]()).headline


@pytest.mark.parametrize("source", ["a list", "a deque"])
def test_a_taken_batch_is_given_again_while_another_thread_runs(source):
    with Producer(batch):
        check_the_batch_and_its_source(*SOURCES[source]())


def test_a_buffer_that_is_fed_among_threads_and_a_set_are_not_run_on_again():
    sample, position = replay_buffer(100)
    with Producer(batch), pytest.raises(gl.NonFiniteError, match="stored, which cannot be rewound"):
        gl.watch(lambda w: divided(w, sample()))(jnp.ones(8))
    assert position() == (batch(1).sum(), batch(99).sum())
    numbers = set(range(9))
    assert diagnosis_of(lambda w: divided(w, batch(numbers.pop())), jnp.ones(8)) is None
    assert len(numbers) == 8


def test_data_that_cannot_be_had_again_is_not_diagnosed_and_proves_no_fix():
    draw = itertools.count().__next__  # Nothing can see into this.
    step = gl.watch(lambda w: divided(w, batch(draw())))
    with pytest.raises(gl.NonFiniteError, match="reads other data each time") as caught:
        step(jnp.ones(8))
    assert caught.value.diagnosis is None
    look = gl.explain(step, jnp.ones(8))
    assert look.causes == ["division-by-zero"] and not any(fix.verified for fix in look.fixes)


def test_a_loop_over_an_iterator_keeps_its_iterator_and_gets_no_cause_from_another_batch():
    source = (batch(number) for number in range(9))

    def step(w):
        assert inspect.isgenerator(source)
        return divided(w, sum(itertools.islice(source, 1)))

    with pytest.raises(gl.NonFiniteError, match="reads other data each time"):
        gl.watch(step)(jnp.ones(8))


def test_a_metric_that_reads_the_clock_does_not_cost_the_diagnosis():
    clock = itertools.count(1).__next__

    def step(w):
        return {"loss": divided(w, batch(0)), "speed": w.sum() / clock()}

    assert diagnosis_of(step, jnp.ones(8)).causes == ["division-by-zero"]


def test_a_second_run_is_compared_with_what_the_call_gave():
    draw = itertools.chain([1], itertools.repeat(2)).__next__

    def step(w):
        x = batch(draw())
        largest = (w * x).max()
        return divided(w, x), largest

    with pytest.raises(gl.NonFiniteError, match="another value for largest"):
        gl.watch(step)(jnp.ones(8))


def test_no_tracer_is_left_in_a_deque_and_a_log_is_not_written_over():
    recent, file = deque(maxlen=3), io.StringIO()

    def step(w):
        file.write("called\n")
        recent.append(divided(w, batch(0)))
        return recent[-1]

    assert diagnosis_of(step, jnp.ones(8)).causes == ["division-by-zero"]
    assert [float(each) for each in recent] == [np.inf] and file.getvalue().count("called") > 1
