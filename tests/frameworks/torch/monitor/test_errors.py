"""`gl.monitor` on a forward pass that raises at a NaN, before any `backward()`."""

import pytest

import graphloupe as gl
from tests.support.torch_calls import torch

nn, D = torch.nn, torch.distributions
pytestmark = pytest.mark.filterwarnings("error::graphloupe.MonitorWarning")


class Policy(nn.Linear):
    def forward(self, x):
        return D.Categorical(logits=super().forward(x / x.sum(1, keepdim=True)))


def in_a_module(x):
    Policy(3, 2)(x)


def between_modules(x):
    D.Categorical(logits=nn.Linear(3, 2)(x / x.sum(1, keepdim=True)))


def in_an_op(x):
    with torch.no_grad():
        torch.multinomial(nn.Linear(3, 2)(x / x.sum(1, keepdim=True)).softmax(1), 1)


def batch():
    return torch.tensor([[1.0, 2, 3], [0, 0, 0], [4, 5, 6], [1, 1, 2]])


@pytest.mark.parametrize("forward", [in_a_module, between_modules, in_an_op])
def test_the_error_stays_what_it_is_and_gains_the_cause(forward):
    with pytest.raises((ValueError, RuntimeError)) as plain:
        forward(batch())
    with gl.monitor() as run:
        with pytest.raises(plain.type) as caught:
            forward(batch())
        layer = nn.Linear(3, 1)
        with pytest.raises(gl.NonFiniteError):  # It goes on monitoring.
            layer(batch().log()).sum().backward()
    [note] = caught.value.__notes__
    assert "was divided by 0 (x.sum(1, keepdim=True))" in note
    assert "✓ tried" in note
    assert len(run.failures) == 1
    assert not torch.overrides.has_torch_function([batch()])


def test_a_loop_that_catches_a_bad_matrix_is_diagnosed_only_at_first():
    layer, notes = nn.Linear(3, 2), []
    with gl.monitor() as run:
        for _ in range(5):
            z = layer(batch())
            with pytest.raises(torch.linalg.LinAlgError) as caught:
                torch.linalg.cholesky(z @ z.T - torch.eye(4))
            notes.append(getattr(caught.value, "__notes__", [""])[0])
    assert ["not positive definite" in note for note in notes] == [True] * 3 + [False] * 2
    assert not run.failures


def test_an_error_about_shapes_gains_no_note_although_a_nan_is_near():
    with gl.monitor(), pytest.raises(RuntimeError) as caught:
        nn.Linear(3, 2)(batch() / 0) @ torch.ones(5, 5)
    assert not hasattr(caught.value, "__notes__")
