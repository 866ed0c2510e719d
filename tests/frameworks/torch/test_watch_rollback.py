"""What `gl.watch` puts back after a failing PyTorch call, and what it says of that."""

import copy
import math
import signal
import threading

import numpy as np
import pytest

import graphloupe as gl
from tests.support.producers import Producer
from tests.support.torch_calls import torch

nn = torch.nn
pytestmark = pytest.mark.filterwarnings("error::graphloupe.MismatchWarning")
GOOD, BAD = torch.ones(2, 80), torch.full((2, 80), math.nan)


def watch(step, *action):
    return gl.watch(step, *action, device="numpy")


def assert_identical(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


class Run:
    def __init__(self, after_update=lambda run: None):
        torch.manual_seed(0)
        self.model = nn.Linear(80, 80)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01, momentum=0.9)
        self.shadows = [each.detach().clone() for each in self.model.parameters()]
        self.flat = self.model.weight.detach().flatten().clone()
        self.array = self.model.weight.detach().numpy().copy()
        self.lazy = {}
        self.after_update = after_update

    def step(self, x):
        self.optimizer.zero_grad()
        loss = self.model(x).square().mean()
        loss.backward()
        self.optimizer.step()
        self.after_update(self)
        return loss

    def state(self):
        moments = self.optimizer.state_dict()["state"]
        mine = [self.shadows, self.flat, self.array, self.lazy]
        return copy.deepcopy([self.model.state_dict(), moments, mine])


def through_data(run):
    for shadow, weight in zip(run.shadows, run.model.parameters(), strict=True):
        shadow.data.mul_(0.9).add_(weight.data, alpha=0.1)


def by_assigning_data(run):
    for shadow, weight in zip(run.shadows, run.model.parameters(), strict=True):
        shadow.data = 0.9 * shadow.data + 0.1 * weight.data


def through_numpy(run):
    run.flat.numpy()[:] += run.model.weight.detach().numpy().ravel()


def in_numpy(run):
    run.array += run.model.weight.detach().numpy()


def in_a_new_list(run):
    pairs = zip(run.shadows, run.model.parameters(), strict=True)
    run.shadows = [0.9 * shadow + 0.1 * weight.detach() for shadow, weight in pairs]


def made_on_first_use(run):
    run.lazy["weight"] = 0.9 * run.lazy.get("weight", 0) + 0.1 * run.model.weight.detach()


WAYS = [through_data, by_assigning_data, through_numpy, in_numpy, in_a_new_list, made_on_first_use]


@pytest.mark.parametrize("good_calls", [0, 3])
@pytest.mark.parametrize("average", WAYS)
def test_an_average_of_the_weights_is_put_back_however_it_is_written(average, good_calls):
    run = Run(average)
    step = watch(run.step)
    for _ in range(good_calls):
        step(GOOD)
    before = run.state()
    with pytest.raises(gl.NonFiniteError, match=f"are as before call {good_calls + 1}"):
        step(BAD)
    assert_identical(run.state(), before)


def test_a_nan_that_only_the_average_gets_is_an_alarm():
    shadow = torch.ones(5000)
    step = watch(lambda x: shadow.data.mul_(x).numel())
    for _ in range(3):
        step(torch.tensor(2.0))
    with pytest.raises(gl.NonFiniteError, match="shadow"):
        step(torch.tensor(math.nan))
    assert (shadow == 8).all()


def test_more_shadows_than_a_container_is_usually_searched_for():
    model = nn.ParameterList(nn.Parameter(torch.ones(1)) for _ in range(300))
    shadows = [torch.ones(1) for _ in model]
    step = watch(lambda x: shadows[-1].data.mul_(model[-1].data * x))
    with pytest.raises(gl.NonFiniteError, match="are as before call 1"):
        step(torch.tensor(math.inf))
    assert shadows[-1].item() == 1


@pytest.mark.parametrize("first_write", [1, 11])
def test_a_large_tensor_written_uncounted_is_put_back_or_owned_up_to(first_write):
    bank, calls = torch.zeros(1 << 20), 0

    def fn(x):
        nonlocal calls
        calls += 1
        if calls >= first_write:
            bank.numpy()[calls] = x.item()
        return x * 2

    step = watch(fn)
    for _ in range(11):
        step(torch.tensor(1.0))
    with pytest.raises(gl.NonFiniteError) as caught:
        step(torch.tensor(math.nan))
    assert bank[11] == 1
    assert ("as before" in str(caught.value)) == (first_write == 1) == bool(bank[12] == 0)
    assert ("bank changed through .data or NumPy" in str(caught.value)) == (first_write > 1)
    with pytest.raises(gl.NonFiniteError, match="are as before call 13"):
        step(torch.tensor(math.nan))
    assert bank[13] == 0


def test_a_data_set_is_not_copied_for_every_call(monkeypatch):
    from graphloupe.frameworks.torch import compat

    data, copied, real = torch.zeros(1 << 20), [], compat.foreach_copy
    monkeypatch.setattr(compat, "foreach_copy", lambda to, new: (copied.extend(new), real(to, new)))
    step = watch(lambda at: data[at] + 1)
    for at in range(10):
        step(at)
    assert len(copied) == 1


def test_a_hidden_tensor_whose_data_is_assigned_is_owned_up_to():
    class Hidden:
        shadow = torch.zeros(1)

    weight = nn.Parameter(torch.ones(1))

    def fn(x):
        Hidden.shadow.data = Hidden.shadow + 1
        return weight / x

    with pytest.raises(gl.NonFiniteError, match="1 tensor that could not be found") as caught:
        watch(fn)(torch.zeros(1))
    assert "as before" not in str(caught.value)
    assert Hidden.shadow.item() == 1


def test_what_another_thread_does_during_a_failing_call_stays():
    with Producer(lambda number: torch.full((2,), float(number))) as producer:
        weight, calls = nn.Parameter(torch.ones(2)), 0

        def fn(x):
            nonlocal calls
            calls += 1
            producer.produce()
            producer.batches.append("the step's own")
            return weight / (x + calls - 1)

        with pytest.raises(gl.NonFiniteError) as caught:
            watch(fn)(torch.zeros(2))
    assert caught.value.diagnosis.causes == ["division-by-zero"]
    producer.assert_nothing_was_lost(own=["the step's own"])
    assert (calls, producer.made) == (1, 2)


def test_a_batch_that_the_second_run_takes_from_a_shared_list_goes_back():
    with Producer(lambda number: torch.full((2,), number - 1.0)) as producer:
        producer.produce()

        def fn():
            producer.produce()
            return 1 / producer.batches.pop(0)

        with pytest.raises(gl.NonFiniteError):
            watch(fn)()
    assert [batch[0].item() for batch in producer.batches] == [1, 2]


def test_a_thread_that_comes_and_goes_within_a_failing_call_loses_nothing():
    batches, log, numbers = [], [], iter(range(9))

    def fn(x):
        thread = threading.Thread(target=batches.append, args=[numbers.__next__()])
        thread.start()
        thread.join()
        log.append("called")
        return 1 / x

    with pytest.raises(gl.NonFiniteError):
        watch(fn)(torch.zeros(1))
    assert (batches, log) == ([0, 1], ["called"])


def interrupting(monkeypatch, at):
    """Send a real Ctrl-C in place of these writes of a rollback, counted from 1."""
    from graphloupe.frameworks.torch import compat
    from graphloupe.frameworks.torch.monitor.copies import Copies

    real, writes = Copies.restore, []

    def one_by_one(tensors, values):
        for tensor, value in zip(tensors, values, strict=True):
            writes.append(tensor)
            if len(writes) in at:
                signal.raise_signal(signal.SIGINT)
            tensor.copy_(value)

    def restore(*args):
        with monkeypatch.context() as patch:
            patch.setattr(compat, "foreach_copy", one_by_one)
            real(*args)

    assert threading.current_thread() is threading.main_thread()
    monkeypatch.setattr(Copies, "restore", restore)
    return writes


def test_ctrl_c_anywhere_in_a_rollback_lets_it_finish_and_says_so(monkeypatch):
    run = Run(through_data)
    step = watch(run.step)
    step(GOOD)
    before = run.state()
    with monkeypatch.context() as patch, pytest.raises(gl.NonFiniteError):
        writes = interrupting(patch, ())
        step(BAD)
    for at in range(2, len(writes), 4):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as caught:
            interrupting(patch, (at, at + 2))
            step(BAD)
        assert_identical(run.state(), before)
        assert f"as before call {step.calls}." in caught.value.__notes__[-1]


def test_a_user_who_keeps_pressing_ctrl_c_is_told_that_it_is_half_done(monkeypatch):
    step = watch(Run().step)
    interrupting(monkeypatch, range(1000))
    with pytest.raises(KeyboardInterrupt) as caught:
        step(BAD)
    notes = " ".join(caught.value.__notes__)
    assert "only partly done" in notes and "as before" not in notes
    with pytest.raises(gl.UnavailableError, match="interrupted"):
        gl.explain(step)


def test_numpys_random_state_and_counters():
    generator, counts = np.random.default_rng(0), np.zeros(3, int)

    def fn(x):
        counts[0] += 1
        return x * generator.random()

    with pytest.raises(gl.NonFiniteError):
        watch(fn)(torch.tensor([math.inf]))
    assert generator.random() == np.random.default_rng(0).random()
    assert counts.tolist() == [1, 0, 0]
