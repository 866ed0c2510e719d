"""A monitor names things as their owner does, and tries the library's switch as a watch would."""

import contextlib

import pytest

import graphloupe as gl
from tests.support.torch_calls import torch

nn, D = torch.nn, torch.distributions


def failure_of(step, way):
    with gl.monitor() if way == "monitor" else contextlib.nullcontext():
        with pytest.raises(gl.NonFiniteError) as caught:
            (gl.watch(step) if way == "watch" else step)()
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
    fixes = failure_of(policy_step(USES[use]), "monitor").diagnosis.fixes
    verified = [fix.text for fix in fixes if fix.verified]
    assert any("cache_size=1" in text for text in verified) == works
    assert not works or "cache_size=1" in fixes[0].text


def test_a_sequential_goes_by_its_variable():
    decoder = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    nn.init.constant_(decoder[1].weight, torch.nan)

    def step():
        decoder(torch.ones(3, 2)).sum().backward()

    text = str(failure_of(step, "monitor"))
    assert "decoder.1.weight held NaN before that" in text
    assert text.count("1.weight") == text.count("decoder.1.weight") > 1
