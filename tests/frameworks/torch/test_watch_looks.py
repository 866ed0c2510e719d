"""Looking at a watched PyTorch step, and copying it."""

import copy
import math
import pickle
import random

import pytest

import graphloupe as gl
from tests.frameworks.torch.test_watch import Trainer, assert_identical, batches, watch
from tests.support.torch_calls import torch

nn = torch.nn
pytestmark = pytest.mark.filterwarnings("error::graphloupe.MismatchWarning")


@pytest.mark.parametrize("calls", [0, 2])
def test_a_look_uses_its_arguments_and_changes_nothing(calls):
    trainer = Trainer()
    step, (*good, bad) = watch(trainer.step), batches(3, bad=3)
    for batch in good[:calls]:
        step(*batch)
    before, draws = trainer.state(), random.getstate()
    diagnosis = gl.explain(step, *bad)
    assert (diagnosis.origin.node.name, diagnosis.origin.index) == ("x", (2, 1))
    assert step.recording.diagnosis.headline == diagnosis.headline
    assert gl.explain(step, good[0][0], y=good[0][1]) is None
    gl.explore(step, *bad)
    assert_identical(trainer.state(), before)
    assert random.getstate() == draws
    assert (step.calls, len(trainer.losses), trainer.scheduler.last_epoch) == (calls,) * 3
    assert step.function is None


def test_a_look_leaves_alone_even_a_model_that_could_not_be_found():
    class Hidden:
        model = nn.Linear(2, 1)
        optimizer = torch.optim.Adam(model.parameters())

    def fn(x):
        Hidden.model(x).sum().backward()
        Hidden.optimizer.step()

    before = copy.deepcopy(Hidden.model.state_dict())
    assert gl.explain(watch(fn), torch.tensor([1, math.nan])).causes == ["bad-input"]
    assert_identical(Hidden.model.state_dict(), before)
    assert not Hidden.optimizer.state and Hidden.model.weight.grad is None


def test_a_look_that_could_not_be_taken_back_is_refused():
    model = nn.LazyLinear(1)
    with pytest.raises(gl.UnsupportedError, match="call a lazy model once"):
        gl.explain(watch(model), torch.ones(2))
    assert model.has_uninitialized_params()


def test_a_look_at_a_step_that_raises():
    total = torch.zeros(2)

    def fn(x):
        total.add_(1)
        return torch.distributions.Categorical(logits=x.sqrt()).entropy() * total

    assert gl.explain(watch(fn), torch.tensor([1.0, -1.0])).causes == ["domain"]
    with pytest.raises(AttributeError, match="sqrt"):
        gl.explain(watch(fn), "text")
    assert total.tolist() == [0, 0]


def test_a_step_that_was_not_seen_to_be_finite_is_never_said_to_be():
    fails = iter([False, True, False]).__next__
    step = watch(lambda: torch.log(-torch.ones(1) if fails() else torch.ones(1)))
    with pytest.raises(gl.UnavailableError, match="not been called"):
        gl.explain(step)
    step()
    assert gl.explain(step) is None
    with pytest.raises(gl.NonFiniteError):
        step()
    with pytest.raises(gl.UnavailableError, match=r"(?s)on call 2.*cause is unknown"):
        gl.explain(step)
    assert step.recording.subject.status().failed_call == 2

    unwatched, raising = watch(torch.log, "off"), watch(torch.trace)
    unwatched(-torch.ones(1))
    with pytest.raises(RuntimeError):
        raising(torch.zeros(2))
    for step, reason in [(unwatched, '"off"'), (raising, "did not finish")]:
        with pytest.raises(gl.UnavailableError, match=reason):
            gl.explain(step)

    lenient = watch(lambda x: 1 / x, gl.Watch(inf=False))
    lenient(torch.zeros(1))
    assert gl.explain(lenient).causes == ["division-by-zero"]


def test_the_recording_is_there_before_and_after_a_failure(tmp_path):
    trainer = Trainer()
    step, (*good, bad) = watch(trainer.step), batches(3, bad=3)
    assert len(step.recording.final) == 0
    gl.explore(step)
    step.recording.to_html(tmp_path / "empty.html")

    losses = [step(*batch).item() for batch in good]
    good[-1][0].fill_(math.nan)  # The loop may use its buffer again.
    before, recording = trainer.state(), step.recording
    assert_identical(trainer.state(), before)
    assert recording is step.recording and recording.diagnosis is None
    snapshot = recording.subject.snapshot()
    assert (snapshot.call, len(trainer.losses)) == (2, 2)
    assert snapshot.value(recording.final.outputs[0]).numpy() == pytest.approx(losses[-1], 1e-5)
    gl.explore(step)

    with pytest.raises(gl.NonFiniteError) as caught:
        step(*bad)
    saved = gl.load(step.recording.save(tmp_path / "step.loupe"))
    assert saved.diagnosis.headline == caught.value.diagnosis.headline


class Model(nn.Linear):
    def __init__(self):
        super().__init__(1, 1, bias=False)
        nn.init.ones_(self.weight)
        self.watched = watch(self.loss)

    def loss(self, x):
        return self(x).log()

    @gl.watch(device="numpy")
    def decorated(self, x):
        return self.loss(x)


@gl.watch(device="numpy")
def logarithm(x):
    return x.log()


@pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_model_with_a_watched_step_is_copied_whole_after_a_failure(twin_of):
    model, x = Model(), -torch.ones(1)
    for step in (model.watched, model.decorated, logarithm):
        with pytest.raises(gl.NonFiniteError):
            step(x)
        with pytest.raises(gl.NonFiniteError, match="negative"):
            twin_of(step)(x)
    assert gl.explain(model.decorated, -x) is None
    twin = twin_of(model)
    twin.weight.data.fill_(-1)
    assert twin.watched(x) == twin.decorated(x) == 0
    assert (twin.watched.calls, model.weight.item()) == (1, 1)


def test_a_local_step_is_copied_but_refuses_to_be_pickled():
    step = watch(lambda x: x.log(), gl.Watch(big=5))
    with pytest.raises(gl.NonFiniteError, match="above"):
        copy.copy(step)(torch.tensor([1e4]))
    assert step.calls == 0
    with pytest.raises(gl.ArgumentError, match="cannot pickle the watched step"):
        pickle.dumps(step)
