"""`gl.watch` finds a call's results wherever it puts them, and takes no mask or log for one."""

import collections
import math
import threading
import types

import numpy as np
import pytest

import graphloupe as gl
from tests.support.torch_calls import torch

nn = torch.nn
GOOD, BAD = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([1.0, -2.0, 3.0])


class Output:
    def __init__(self, **parts):
        vars(self).update(parts)


class Slotted:
    __slots__ = ("scores", "unset")

    def __init__(self, scores):
        self.scores = scores


def assert_blames_the_root(diagnosis):
    assert diagnosis.causes == ["domain"]
    assert "x.sqrt()" in diagnosis.source.text
    assert any(fix.verified for fix in diagnosis.fixes)


def assert_stops_at_the_root(step, title):
    watched = gl.watch(step)
    assert gl.explain(watched, GOOD) is None
    assert_blames_the_root(gl.explain(watched, BAD))
    watched(GOOD)
    with pytest.raises(gl.NonFiniteError) as caught:
        watched(BAD)
    assert f"NaN in {title} on call 2" in caught.value.fact
    assert_blames_the_root(caught.value.diagnosis)


WRAPPERS = {
    "loss": lambda y: Output(loss=y.sum(), epoch=3),
    "scores": Slotted,
    "metrics['loss']": lambda y: Output(metrics={"loss": y.sum().item()}),
    "inner.rows[0]": lambda y: {"size": 1.0, "inner": Output(rows=collections.deque([y]))},
    "loc": lambda y: torch.distributions.Normal(y, 1.0, validate_args=False),
    "y": lambda y: types.MappingProxyType({"y": y}),
    "data[0]": lambda y: collections.UserList([y]),
}


@pytest.mark.parametrize("title", WRAPPERS)
def test_a_result_is_found_inside_any_returned_object(title):
    def step(x):
        root = x.sqrt()
        return WRAPPERS[title](root)

    assert_stops_at_the_root(step, title)


def test_a_complex_number_is_a_result_too():
    with pytest.raises(gl.NonFiniteError):
        gl.watch(lambda x: torch.fft.fft(x.sqrt())[1].item())(BAD)


@pytest.mark.parametrize("kind", [torch.clone, float])
def test_an_infinite_loss_in_an_object_is_no_mask(kind):
    with pytest.raises(gl.NonFiniteError, match=r"loss became \+Inf"):
        gl.watch(lambda x: Output(loss=kind((1 / x).sum())))(torch.zeros(2))


def test_what_a_returned_object_holds_on_purpose_raises_no_alarm():
    config = Output(best=math.inf)

    def step(logits, labels):
        masked = logits.masked_fill(logits < 0, -math.inf)
        policy = torch.distributions.Categorical(logits=masked)
        result = Output(
            policy=policy, config=config, best_loss=math.inf, same=labels, part=labels[1:]
        )
        result.copies, result.itself = (
            [labels.double(), labels.numpy().copy(), labels.tolist()],
            result,
        )
        return result

    labels, watched = torch.tensor([1.0, math.nan]), gl.watch(step)
    assert watched(BAD, labels).policy.probs[1] == 0
    assert gl.explain(watched, BAD, labels) is None


class Evaluator:
    def __init__(self):
        self.rows, self.long, self.recent = [], [0.0] * 20_000, collections.deque(maxlen=1)
        self.total, self.table, self.by_name = 0.0, np.full((2, 3), math.nan), {}


STORES = {
    "seen.rows[1]": lambda seen, y: seen.rows.append(y),
    "seen.rows[1]['y']": lambda seen, y: seen.rows.append({"y": y.numpy()}),
    "seen.recent[-1]": lambda seen, y: seen.recent.append(y.sum().item()),
    "seen.total": lambda seen, y: setattr(seen, "total", seen.total + y.sum().item()),
    "seen.by_name['loss']": lambda seen, y: seen.by_name.update(loss=y.sum().item()),
    "seen.table": lambda seen, y: np.copyto(seen.table[0], y.numpy()),
}


@pytest.mark.parametrize("title", STORES)
def test_a_step_that_returns_nothing_is_judged_by_what_it_stores(title):
    seen, store = Evaluator(), STORES[title]
    seen.table[0] = 0

    def step(x):
        root = x.sqrt()
        store(seen, root)

    assert_stops_at_the_root(step, title)


def test_a_log_that_is_too_long_to_copy_gains_one_item_in_each_call():
    seen = Evaluator()

    def step(x):
        root = x.sqrt()
        seen.long.append(root)

    assert_stops_at_the_root(step, "seen.long[20001]")
    torch.testing.assert_close(seen.long[20_000:], [GOOD.sqrt(), BAD.sqrt()], equal_nan=True)


def test_the_last_of_many_stored_numbers_is_read():
    rows, x = [], torch.ones(100, 300)
    x[-1, -1] = -1
    with pytest.raises(gl.NonFiniteError) as caught:
        gl.watch(lambda x: rows.append(x.sqrt().tolist()))(x)
    assert caught.value.diagnosis.origin.index == (99, 299)


def test_a_librarys_thread_does_not_hide_a_log():
    seen, done = Evaluator(), threading.Event()
    (logger := threading.Thread(target=done.wait)).start()

    def step(x):
        root = x.sqrt()
        seen.rows.append(root)

    try:
        assert_stops_at_the_root(step, "seen.rows[1]")
    finally:
        done.set()
        logger.join()
    assert len(seen.rows) == 2


@pytest.mark.parametrize("trains", [False, True])
def test_the_log_of_a_step_with_other_results_may_hold_a_nan(trains):
    layer, precisions = nn.Linear(3, 1), []
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)

    def step(x):
        loss = layer(x).sum()
        precisions.append((x > 9).sum() / (x > 9).sum())
        if not trains:
            return loss
        loss.backward()
        optimizer.step()
        return optimizer.zero_grad()

    watched = gl.watch(step)
    watched(GOOD)
    assert gl.explain(watched, GOOD) is None
    assert len(precisions) == 1 and precisions[0].isnan()


@pytest.mark.parametrize("fetched", [False, True])
@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.tolist, np.ma.masked_invalid])
def test_missing_labels_may_be_collected(fetched, convert):
    layer, outputs, targets = nn.Linear(3, 1), [], []
    labels = np.array([0.0, math.nan])
    source = (torch.tensor([0.0, math.nan]) for _ in range(9))

    @gl.watch
    def step(x, y):
        outputs.append(layer(x).detach())
        targets.append(convert(next(source) if fetched else torch.as_tensor(y)))

    step(GOOD, None if fetched else labels)
    assert len(targets) == len(outputs) == 1


class Centred(nn.Module):
    def __init__(self, centre):
        super().__init__()
        self.linear, self.centre = nn.Linear(3, 1), centre

    def forward(self, x):
        old = 0 if self.centre is None else self.centre
        self.centre = 0.9 * old + 0.1 * x.sqrt()
        return self.linear(x - old)


@pytest.mark.parametrize("centre", [None, torch.zeros(3)])
def test_a_modules_plain_attribute_is_state_if_it_is_read(centre):
    model = nn.Sequential(Centred(centre))
    watched = gl.watch(lambda x: model(x).sum())
    with pytest.raises(gl.NonFiniteError, match=r"model\.0\.centre became NaN") as caught:
        watched(BAD)
    assert_blames_the_root(caught.value.diagnosis)
    assert model[0].centre is centre
    assert watched(GOOD).isfinite()


class Attention(nn.Module):
    def forward(self, x):
        self.mask = torch.zeros(2, 3).masked_fill(torch.tensor([[False], [True]]), -math.inf)
        self.kept_for_plots = (x + self.mask).softmax(-1)
        self.precision = (x > 9).sum() / (x > 9).sum()
        return self.kept_for_plots.nan_to_num().sum()


def test_a_modules_mask_and_kept_activations_raise_no_alarm():
    model = Attention()
    watched = gl.watch(lambda x: model(x) + 0 * model.precision.isnan())
    assert [watched(GOOD).item() for _ in range(2)] == pytest.approx([1, 1])
    assert model.kept_for_plots.isnan().any()
