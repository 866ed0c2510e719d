"""Diagnosis of a framework's own trace: few runs, the owner's terms, and an honest end."""

import math
import re

import pytest

import graphloupe as gl
from graphloupe.diagnose import explain as explaining
from graphloupe.record.errors import UnavailableError
from tests.support.frameworks import framework

torch = framework("torch")
nn = torch.nn


@pytest.fixture(autouse=True)
def no_fixes(monkeypatch):
    monkeypatch.setattr(explaining, "tried_fixes", lambda *_: [])


def traced(fn, *args, **options):
    from tests.support.torch_traces import traced

    return traced(fn, *args, **options)


class Block(nn.Module):
    """Attention under a harmless mask of −Inf, and a layer that a test can spoil."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.act = nn.Linear(8, 16), nn.Linear(16, 8), torch.tanh

    def forward(self, x):
        future = torch.ones(5, 5, dtype=torch.bool).triu(1)
        x = x + 0.1 * (x @ x.mT / 8).masked_fill(future, -math.inf).softmax(-1) @ x
        return x + 0.1 * self.down(self.act(self.up(x)))


class Stack(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.layers = nn.Sequential(*(Block() for _ in range(depth)))


def training(depth, act=torch.tanh):
    torch.manual_seed(0)
    model = Stack(depth)
    model.layers[depth // 2].act = act
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(x):
        loss = model.layers(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return step, model


FAULTS = {
    "forward": (lambda h: h.log(), {"domain"}),
    "backward": (lambda h: (h * (h > 0)).sqrt(), {"singular-gradient"}),
    "masked": (lambda h: torch.where(h > 0, h.sqrt(), 0.0), {"domain", "masked-gradient"}),
    "overflow": (lambda h: (h * 1e3).exp(), {"overflow"}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_leaping_finds_what_a_full_walk_finds_in_runs_that_do_not_grow_with_depth(fault):
    act, causes = FAULTS[fault]
    found = []
    for depth, budget in ((2, None), (4, 40_000), (24, 40_000)):
        trace = traced(training(depth, act)[0], torch.randn(3, 5, 8), budget=budget)
        diagnosis = trace.diagnosis()
        assert f"in layers.{depth // 2}," in diagnosis.headline
        assert causes <= set(diagnosis.causes)
        assert trace.runs <= 4
        found.append((diagnosis.origin.op, diagnosis.origin.source, diagnosis.causes))
    assert found[0] == found[1] == found[2]
    assert any(link.note.startswith("spread through") for link in diagnosis.chain)


def test_a_search_that_is_cut_short_says_how_to_go_on():
    def step(x):
        for _ in range(60):
            x = x * 2 + x
        return 1 / x

    trace = traced(step, torch.tensor([[1.0, 0]]).repeat(50, 1), budget=4_000)
    headlines, diagnosis = [], trace.diagnosis()
    while onward := re.search(r"trace_element\(step, (\d+), \(0, 1\)\)", "".join(diagnosis.notes)):
        diagnosis = trace.trace(int(onward[1]), (0, 1))
        headlines.append(diagnosis.headline)
    assert headlines[-1].endswith("because x[0, 1] is 0.")


def test_only_the_ops_near_the_origin_are_opened(monkeypatch):
    trace = traced(training(24, FAULTS["forward"][0])[0], torch.randn(3, 5, 8), budget=40_000)
    opened, real = set(), trace.opened
    monkeypatch.setattr(trace, "opened", lambda id: opened.add(id) or real(id))
    diagnosis = trace.diagnosis()
    assert 0 < len(opened) < len(trace.graph) / 20
    for link in diagnosis.chain:  # Every link is one of PyTorch's ops, with PyTorch's own value.
        value = trace.value(link.node.id).element(link.index)
        assert link.value == value or (math.isnan(value) and math.isnan(link.value))


@pytest.mark.parametrize("budget", [None, 600])
def test_a_nan_that_is_masked_away_later_is_not_blamed_unawares(budget):
    def step(x):
        y = torch.stack([x.sqrt(), 1 / (x - 4) * 0])
        for _ in range(200):
            y = y * 0.9 + 0.1
        return y[1].sum()

    diagnosis = traced(step, torch.tensor([-1.0, 4]), budget=budget).diagnosis()
    if budget is None:
        assert diagnosis.causes[0] == "division-by-zero"
        assert not diagnosis.others and not diagnosis.notes
    else:
        assert "Several faults mix" in str(diagnosis)


def test_the_module_and_the_sample_are_named():
    step, model = training(3)
    model.half().layers[0].act = torch.relu
    nn.init.constant_(model.layers[0].up.weight, 3000)
    x = torch.zeros(4, 5, 8).half()
    x[2, 1] = 4
    headline = traced(step, x).diagnosis().headline
    assert "for sample 2 of the batch, layers.0.up overflowed float16" in headline
    assert "sample" not in traced(step, torch.full_like(x, 4)).diagnosis().headline


def test_the_users_line_comes_before_the_librarys():
    transformers = framework("transformers")
    norm = transformers.models.llama.modeling_llama.LlamaRMSNorm(4, eps=0)

    def step(x):
        return norm(x)

    lines = str(traced(step, torch.zeros(2, 4)).diagnosis()).splitlines()
    assert "return norm(x)" in lines[1]
    assert lines[3].startswith("  which led to modeling_llama.py")


def test_weights_that_are_0_are_no_mask():
    layer = nn.Linear(3, 2)
    nn.init.zeros_(layer.weight)

    def step(x):
        return x / (x[:, None] * layer.weight).sum((1, 2))[:, None]

    diagnosis = traced(step, torch.ones(2, 3)).diagnosis()
    assert diagnosis.causes == ["division-by-zero"]
    assert "weight is all 0" in diagnosis.headline


def test_with_no_values_the_module_and_the_op_are_still_named(monkeypatch):
    trace = traced(training(3, FAULTS["forward"][0])[0], torch.randn(3, 5, 8))

    def refuse(*_):
        raise UnavailableError("memory ran out.")

    monkeypatch.setattr(trace, "prefetch", refuse)
    diagnosis = trace.diagnosis()
    assert "NaN first appears in log in layers.1" in diagnosis.headline
    assert diagnosis.causes == []
    assert "memory ran out" in diagnosis.notes[0]


def test_a_call_that_was_cut_short_is_never_called_finite():
    trace = traced(training(3)[0], torch.randn(3, 5, 8), seconds=0)
    with pytest.raises(UnavailableError, match="time was up"):
        trace.diagnosis()


def test_a_row_that_a_relu_emptied():
    def step(x):
        hidden = x.relu()
        return hidden / hidden.square().sum(1, keepdim=True)

    diagnosis = traced(step, torch.tensor([[1.0, -2], [-3, -4]])).diagnosis()
    assert "row 1 of hidden is all 0" in diagnosis.headline


def test_a_zero_within_a_library_is_told_by_the_users_own_tensor():
    def step(action):
        return torch.distributions.Beta(2.0, 3.0).log_prob(action)

    assert "action[1] is 1" in traced(step, torch.tensor([0.5, 1])).diagnosis().headline


def test_a_saved_chain_keeps_the_step_inside_each_op(tmp_path):
    with pytest.raises(gl.NonFiniteError) as caught:
        gl.watch(lambda x: x.softmax(0))(torch.tensor([math.inf, 1]))
    live = caught.value.diagnosis
    saved = gl.load(live.save(tmp_path / "call.loupe")).diagnosis
    assert [link.op for link in saved.chain] == [link.op for link in live.chain]
    assert "foreign" not in [link.op for link in saved.chain]
