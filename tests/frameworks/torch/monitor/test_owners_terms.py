"""A monitor names things as their owner does, and tries the library's switch as a watch would."""

import contextlib
import gc
import math
import weakref

import numpy as np
import pytest

import graphloupe as gl
from tests.support.torch_calls import torch

nn, D = torch.nn, torch.distributions


def failure_of(way, step, *args):
    with gl.monitor() if way == "monitor" else contextlib.nullcontext():
        with pytest.raises(gl.NonFiniteError) as caught:
            (gl.watch(step) if way == "watch" else step)(*args)
        return caught.value


def policy_step(use, cache_size=0):
    torch.manual_seed(0)
    actor = nn.Linear(3, 2)
    nn.init.constant_(actor.bias, 12)

    def step():
        mean = actor(torch.ones(4, 3))
        squash = [D.TanhTransform(cache_size), D.AffineTransform(0, 2, cache_size=cache_size)]
        policy = D.TransformedDistribution(D.Normal(mean, 0.1), squash)
        loss = policy.log_prob(use(policy, policy.rsample())).mean()
        loss.backward()
        return loss

    return step


USES = {
    "as sampled": lambda policy, action: action,
    "a copy": lambda policy, action: action * 1,
    "an earlier sample": lambda policy, action: (policy.rsample(), action)[1],
}


@pytest.mark.parametrize("use", USES)
def test_a_transforms_cache_is_verified_just_if_it_works(use):
    works = policy_step(USES[use], cache_size=1)().isfinite().item()
    assert works == (use == "as sampled")
    fixes = failure_of("monitor", policy_step(USES[use])).diagnosis.fixes
    verified = [fix.text for fix in fixes if fix.verified]
    assert any("cache_size=1" in text for text in verified) == works
    assert not works or "cache_size=1" in fixes[0].text


def inline(net, batch):
    alpha, beta = (net(batch["x"]).exp() + 1).unbind(-1)
    return -D.Beta(alpha, beta).log_prob(batch["action"]).mean()


def in_a_variable(net, batch):
    alpha, beta = (net(batch["x"]).exp() + 1).chunk(2, -1)
    policy, action = D.Independent(D.Beta(alpha, beta), 1), batch["action"][:, None]
    scores = policy.log_prob(action)
    return -scores.mean()


def round_a_module(net, batch):
    x, action = batch["x"], batch["action"]
    return -D.Beta(net(x)[:, 0].exp() + 1, 2.0).log_prob(action).mean()


def imitation(loss_of):
    torch.manual_seed(0)
    net = nn.Linear(3, 2)
    batch = {"x": torch.randn(4, 3), "action": torch.tensor([0.2, 0.4, 1.0, 0.6])}

    def step(batch):
        loss = loss_of(net, batch)
        loss.backward()
        return loss

    return step, batch


@pytest.mark.parametrize("loss_of", [inline, in_a_variable, round_a_module])
def test_a_call_of_a_library_is_mended_as_under_a_watch(loss_of):
    watched, monitored = (failure_of(way, *imitation(loss_of)) for way in ("watch", "monitor"))
    first = monitored.diagnosis.fixes[0]
    assert first.verified and first.text == watched.diagnosis.fixes[0].text
    assert "for sample 2 of the batch" in monitored.diagnosis.headline


def test_a_lines_variables_keep_no_activation_alive():
    net, seen = nn.Linear(3, 2), []

    def loss_of(x):
        hidden = net(x)
        seen.append(weakref.ref(hidden))
        return D.Normal(hidden + 1, 1.0).log_prob(x[:, :2]).mean()

    with gl.monitor():
        loss = loss_of(torch.ones(4, 3))
        gc.collect()
        assert seen[0]() is None
        loss.backward()


def test_a_counter_is_read_as_it_was_before_the_loop_advanced_it():
    net, count, warm_up = nn.Linear(3, 1), torch.zeros(()), 0

    def step():
        weight = (count / warm_up).clamp(max=1)
        count.add_(1)
        (weight * net(torch.ones(3))).sum().backward()

    diagnosis = failure_of("monitor", step).diagnosis
    assert "count / warm_up" in diagnosis.source.text and diagnosis.fixes[0].verified
    assert not diagnosis.notes and count == 1


LOSSES = {
    "price": lambda guess, price: (guess / price).sum(),
    "weight": lambda guess, weight: (2 / weight * guess).sum(),
    "rate": lambda guess, rate: (guess * torch.log(rate)).sum(),
    "wait": lambda guess, wait: D.Gamma(guess.exp() + 1, 1.0).log_prob(wait).sum(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_data_that_only_a_finished_function_held_is_named_as_its_line_names_it(name):
    net = nn.Linear(3, 1)

    def step():
        LOSSES[name](net(torch.ones(2, 3))[:, 0], torch.from_numpy(np.array([1.0, 0.0]))).backward()

    assert f"{name}[1] is 0" in failure_of("monitor", step).diagnosis.headline


def test_a_number_beside_a_tensor_does_not_lend_it_its_name():
    net = nn.Linear(3, 1)

    def loss_of(guess, price, scale):
        return (guess / (scale * price)).sum()

    def step():
        loss_of(net(torch.ones(3)), torch.from_numpy(np.zeros(1)), 2.0).backward()

    assert "scale[0]" not in str(failure_of("monitor", step))


def test_a_variable_is_changed_wherever_a_finished_function_read_it():
    torch.manual_seed(0)
    net, x = nn.Linear(3, 2), torch.randn(16, 3) * 3

    def nll(mean, variance):
        return torch.log(2 * math.pi * variance) + mean**2 / variance

    def step():
        nll(*net(x).chunk(2, -1)).mean().backward()

    first = failure_of("monitor", step).diagnosis.fixes[0]
    assert first.verified and "softplus(variance)" in first.text


def test_an_argument_of_a_constructor_that_raised_is_mended():
    net, x = nn.Linear(3, 3), torch.ones(3)
    nn.init.zeros_(net.weight), nn.init.ones_(net.bias)
    with gl.monitor(), pytest.raises(torch.linalg.LinAlgError) as caught:
        factor = net(x)[:, None]
        D.MultivariateNormal(x, factor @ factor.mT, validate_args=False)
    assert "✓ tried" in caught.value.__notes__[0] and "torch.eye(3)" in caught.value.__notes__[0]


def in_place(weight, change):
    with torch.no_grad():
        weight -= change  # the write


def through_data(weight, change):
    weight.data.sub_(change)  # the write


def by_rebinding(weight, change):
    weight.data = weight.data - change  # the write


@pytest.mark.parametrize("update", [in_place, through_data, by_rebinding])
def test_an_update_by_hand_is_not_called_finite_and_its_line_is_named(update):
    net = nn.Linear(2, 1)
    with gl.monitor() as run:
        net(torch.ones(2)).sum().backward()
        update(net.weight, 0.1 * net.weight.grad)
        assert gl.explain(run) is None
        update(net.weight, (net.weight.grad - 2).sqrt())
        with pytest.raises(gl.UnavailableError, match=r"(?s)weight held NaN after.*# the write"):
            gl.explain(run)
        with pytest.raises(gl.NonFiniteError, match="# the write"):
            net(torch.ones(2)).sum().backward()


def test_a_sequential_goes_by_its_variable():
    decoder = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    nn.init.constant_(decoder[1].weight, torch.nan)

    def step():
        decoder(torch.ones(3, 2)).sum().backward()

    text = str(failure_of("monitor", step))
    assert "decoder.1.weight held NaN before that" in text
    assert text.count("1.weight") == text.count("decoder.1.weight") > 1
