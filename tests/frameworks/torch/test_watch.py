"""`gl.watch` on PyTorch steps."""

import contextlib
import copy
import math
import random
import types
import warnings

import numpy as np
import pytest

import graphloupe as gl
from graphloupe.ir import events
from tests.support.torch_calls import torch

nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.filterwarnings("error::graphloupe.MismatchWarning")


class Trainer:
    def __init__(self, scaler=None):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)  # noqa: NPY002
        self.model = nn.Sequential(
            nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3)
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.999)
        self.scaler = scaler
        self.losses = []

    def step(self, x, y):
        noise = 0.01 * (random.random() + np.random.rand())  # noqa: NPY002
        loss = F.cross_entropy(self.model(x + noise), y)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        self.losses.append(loss.item())
        return loss

    def scaled_step(self, x, y):
        self.optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(self.model(x), y)
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss, norm

    def state(self):
        scaler = self.scaler.state_dict() if self.scaler else {}
        optimizer = self.optimizer.state_dict()
        rates = [group["lr"] for group in optimizer["param_groups"]]
        return copy.deepcopy(
            [self.model.state_dict(), optimizer["state"], rates, scaler, torch.get_rng_state()]
        )


def assert_identical(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def batches(count, bad=None):
    generator = torch.Generator().manual_seed(1)
    for number in range(1, count + 1):
        x = torch.randn(8, 4, generator=generator)
        y = x[:, :3].argmax(1)
        if number == bad:
            x[2, 1] = math.nan
        yield x, y


def watch(step, *action):
    return gl.watch(step, *action, device="numpy")


@pytest.mark.parametrize("bad", [1, 200])
def test_a_bad_batch_stops_the_loop_and_skipping_it_is_as_if_it_never_came(bad):
    plain = Trainer()
    for number, batch in enumerate(batches(220, bad), 1):
        if number != bad:
            plain.step(*batch)
    expected = plain.state()

    trainer, stops = Trainer(), []
    step = watch(trainer.step)
    for number, batch in enumerate(batches(220, bad), 1):
        before = trainer.state() if number == bad else None
        try:
            step(*batch)
        except gl.NonFiniteError as error:
            stops.append((number, error))
            assert_identical(trainer.state(), before)
    [(number, error)] = stops
    assert number == error.diagnosis.call == bad
    assert (error.diagnosis.origin.node.name, error.diagnosis.origin.index) == ("x", (2, 1))
    assert error.diagnosis.causes == ["bad-input"]
    assert_identical(trainer.state(), expected)
    assert len(trainer.losses) == 220  # The bad call ran twice, but is logged once.
    assert np.mean(trainer.losses[-10:]) < np.mean(trainer.losses[1:11])
    assert gl.explain(step) is error.diagnosis
    assert events.latest.failure.explain() is error.diagnosis
    assert gl.explore(step).tab == "why"


def test_only_a_steps_first_failure_is_called_its_first():
    step = gl.watch(lambda x: torch.log(x).sum())
    for value in (1.0, -1.0, 1.0, -2.0):
        with contextlib.suppress(gl.NonFiniteError):
            step(torch.tensor([value]))
    (kept,) = step.recording.subject.status().kept
    assert (kept.call, kept.ordinal) == (4, 2)


def test_nothing_is_explained_before_a_failure():
    step = watch(Trainer().step)
    step(*next(batches(1)))
    assert gl.explain(step) is None
    assert (step.__name__, step.calls) == ("step", 1)


def test_warn_speaks_once_and_leaves_the_loop_as_it_would_be():
    plain = Trainer()
    for batch in batches(5, 3):
        plain.step(*batch)
    expected = plain.state()
    trainer = Trainer()
    step = watch(trainer.step, "warn")
    with pytest.warns(gl.NonFiniteWarning, match="on call 3") as caught:
        for batch in batches(5, 3):
            step(*batch)
    assert len(caught) == 1
    torch.testing.assert_close(trainer.state(), expected, rtol=0, atol=0, equal_nan=True)
    assert gl.explain(step).call == 3


def test_state_is_watched_when_the_loss_is_finite():
    model = nn.Linear(2, 1, bias=False).half()
    optimizer, start = torch.optim.Adam(model.parameters()), model.weight.detach().clone()

    @gl.watch(device="numpy")
    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    with pytest.raises(gl.NonFiniteError, match="weight") as caught:
        step(torch.tensor([[1.0, 1e-3]]).half())
    assert "lost-constant" in caught.value.diagnosis.causes
    assert torch.equal(model.weight, start)
    assert not optimizer.state and model.weight.grad is None


def test_an_overflow_that_the_scaler_skips_is_no_alarm_but_a_bad_batch_is():
    trainer = Trainer(torch.amp.GradScaler("cpu", init_scale=2.0**24))
    step = watch(trainer.scaled_step)
    *good, bad = batches(13, bad=13)
    norms = [step(*batch)[1] for batch in good]
    assert not norms[0].isfinite() and norms[-1].isfinite()
    before = trainer.state()
    with pytest.raises(gl.NonFiniteError, match=r"x\[2, 1\]"):
        step(*bad)
    assert_identical(trainer.state(), before)
    assert "scale" not in vars(trainer.scaler)


def test_plain_tensors_are_put_back_however_they_were_changed():
    w, state = torch.ones(2, requires_grad=True), {"mean": torch.zeros(2)}
    holder, count = types.SimpleNamespace(total=torch.zeros(5000)), 0
    mask = torch.tensor([0, -math.inf])

    def fn(x):
        nonlocal count
        count += 1
        (w * x / count + mask).softmax(0)[0].add((w * x).sqrt().sum()).backward()
        w.data = w.data - 0.1 * w.grad
        w.grad.zero_()
        state["mean"] = state["mean"] + x
        holder.total += 1

    step = watch(fn)
    step(torch.ones(2))
    before = copy.deepcopy([w.detach(), w.grad, state, holder.total])
    with pytest.raises(gl.NonFiniteError) as caught:
        step(torch.tensor([1.0, 0.0]))
    assert "singular-gradient" in caught.value.diagnosis.causes
    assert_identical([w.detach(), w.grad, state, holder.total], before)
    assert count == 2


def test_a_divergence_is_told_from_the_calls_before():
    w = torch.ones(2, requires_grad=True)
    optimizer, losses = torch.optim.SGD([w], 1.5), []

    def fn(x):
        optimizer.zero_grad()
        loss = (w * x).square().sum()
        loss.backward()
        optimizer.step()
        return {"loss": loss}

    step = watch(fn)
    with pytest.raises(gl.NonFiniteError, match="w has been diverging") as caught:
        for _ in range(100):
            losses.append(step(torch.ones(2))["loss"].item())
    assert "learning rate" in caught.value.diagnosis.fixes[0].text
    timeline = step.function.runner.history.timeline()
    assert list(timeline.scalars[0].values[:-1]) == losses
    assert list(timeline.magnitudes[-1].values[:3]) == [2, 4, 8]


def test_a_watched_step_can_be_imported():
    layer, x = nn.Linear(1, 1), torch.zeros(1)
    f = gl.from_torch(watch(lambda x: layer(x) / x), x, device="numpy")
    assert set(f.shared) == {"weight", "bias"}
    assert gl.explain(f, x=x).causes == ["division-by-zero"]


def test_a_method_can_be_decorated():
    class Model(nn.Linear):
        @gl.watch
        def loss(self, x):
            return {"loss": self(x).log().sum().item()}

    model = Model(1, 1, bias=False)
    nn.init.ones_(model.weight)
    assert model.loss(torch.ones(1)) == {"loss": 0}
    with pytest.raises(gl.NonFiniteError):
        model.loss(-torch.ones(1))
    assert gl.explain(model.loss).causes == ["domain"]


def test_a_large_value_can_be_watched_for():
    step = watch(lambda x: x * 100, gl.Watch(big=1e3))
    step(torch.full((1000,), 9.0))
    with pytest.raises(gl.NonFiniteError, match="above"):
        step(torch.tensor([11.0]))


def test_a_failure_that_does_not_repeat_is_reported_as_that():
    fails = iter([True, False]).__next__
    with pytest.raises(gl.NonFiniteError, match=r"(?s)on call 1.*cause is unknown") as caught:
        watch(lambda: torch.log(-torch.ones(1) if fails() else torch.ones(1)))()
    assert caught.value.diagnosis is None


def test_a_failure_in_sparse_tensors_is_explained_and_undone():
    table = nn.Embedding(3, 2, sparse=True)
    optimizer, start = torch.optim.SGD(table.parameters(), 0.1), table.weight.detach().clone()

    def fn(i, scale):
        (table(i) * scale).sum().backward()
        optimizer.step()

    with pytest.raises(gl.NonFiniteError, match=r"weight became NaN") as caught:
        watch(fn)(torch.tensor([1]), torch.tensor(math.nan))
    assert caught.value.diagnosis.origin.node.name == "scale"
    assert torch.equal(table.weight, start)


def test_state_that_could_not_be_found_is_owned_up_to():
    class Hidden:
        def __init__(self):
            self.get = iter(lambda t=torch.zeros(1): t, None).__next__  # noqa: B008

    hidden = Hidden()
    with pytest.raises(gl.NonFiniteError, match="1 tensor that could not be found"):
        watch(lambda x: hidden.get().add_(1) / x)(torch.zeros(1))
    assert hidden.get().item() == 1


def test_what_is_not_a_step_is_refused():
    with pytest.raises(gl.ArgumentError, match="needs a PyTorch or JAX step"):
        gl.watch(torch.ones(1))
    with pytest.raises(gl.OptionError):
        gl.watch(abs, "rise")


def asserting(scores):
    assert not scores.isnan().any()


@pytest.mark.parametrize(
    ("use", "kind"),
    [
        (lambda scores: torch.distributions.Categorical(logits=scores), ValueError),
        (lambda scores: F.binary_cross_entropy(scores, torch.ones(2)), RuntimeError),
        (lambda scores: torch.multinomial(scores, 1), RuntimeError),
        (asserting, AssertionError),
    ],
)
def test_an_error_that_a_nan_caused_gains_its_diagnosis(use, kind):
    weight, calls = nn.Parameter(torch.ones(2)), torch.zeros(())

    def fn(x):
        calls.add_(1)
        use(torch.sqrt(weight * x))

    step = watch(fn)
    step(torch.tensor([0.5, 0.5]))
    with pytest.raises(kind) as caught:
        step(torch.tensor([0.5, -0.5]))
    assert "torch.sqrt(weight * x)" in caught.value.__notes__[-1]
    assert gl.explain(step).causes == ["domain"]
    assert calls == 2


@pytest.mark.parametrize(
    ("function", "flaw"),
    [("cholesky", "not positive definite"), ("inv", "singular"), ("solve", "singular")],
)
def test_a_matrix_that_linear_algebra_refuses_is_diagnosed(function, flaw):
    use, others = getattr(torch.linalg, function), [torch.ones(2, 2, 1)] * (function == "solve")

    def fn(x):
        gram = x @ x.mT
        return use(gram, *others)

    with pytest.raises(torch.linalg.LinAlgError) as caught:
        watch(fn)(torch.stack([torch.eye(2), torch.eye(2)[[0, 0]]]))
    assert f"gram[1] is {flaw}" in caught.value.__notes__[-1]
    assert "✓ tried" in caught.value.__notes__[-1]


def test_a_failure_in_the_fast_path_of_attention_is_given_its_switch():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()

    @torch.no_grad()
    def fn(x, padding):
        return layer(x, src_key_padding_mask=padding)

    with pytest.raises(gl.NonFiniteError, match=r"set_fastpath_enabled\(False\), which was tried"):
        watch(fn)(torch.ones(2, 3, 8), torch.arange(3) >= torch.tensor([[3], [0]]))
    assert torch.backends.mha.get_fastpath_enabled()


def test_an_error_with_no_nan_beside_it_is_left_alone():
    def fn(x):
        masked = x.masked_fill(x > 0, -math.inf)
        return masked @ torch.ones(3)

    step = watch(fn)
    with pytest.raises(RuntimeError) as caught:
        step(torch.ones(2))
    assert not hasattr(caught.value, "__notes__")
    assert step.function is None


def test_the_second_run_repeats_no_warning():
    def fn(x):
        warnings.warn("mine", stacklevel=1)
        return x.log()

    with pytest.warns(UserWarning, match="mine") as caught, pytest.raises(gl.NonFiniteError):
        watch(fn)(-torch.ones(1))
    assert len(caught) == 1
