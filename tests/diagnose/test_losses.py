"""Bugs in hand-written PyTorch losses: what is said of each, and that its fix works when typed."""

import re

import pytest

import graphloupe as gl
from graphloupe.diagnose.fixes.rules import LIBRARY_FORMS
from graphloupe.rewrite.pipeline import PIPELINE

torch = pytest.importorskip("torch")

# The body of loss(z, y, t), where y holds labels and t has one NaN; words of the headline; causes.
LOSSES = {
    "a row with no positives": (
        "pos = (y[:, None] == y).float() - torch.eye(4)\n"
        "return ((pos * (z @ z.T)).sum(1) / pos.sum(1)).mean()",
        "row 2 of pos is all 0",
        {"division-by-zero", "all-masked"},
    ),
    "positives masked by a scatter": (
        "others = torch.ones(4, 4).scatter(1, torch.arange(4)[:, None], 0)\n"
        "pos = torch.eq(y[:, None], y).float() * others\n"
        "return ((pos * (z @ z.T)).sum(1) / pos.sum(1)).mean()",
        "row 2 of pos is all 0",
        {"division-by-zero", "all-masked"},
    ),
    "a class that is absent": (
        "hot = F.one_hot(y, 4).float()\nreturn ((z.softmax(1) * hot).sum(0) / hot.sum(0)).mean()",
        "column 3 of",
        {"division-by-zero", "all-masked"},
    ),
    "a masked logit times zero": (
        "eye = torch.eye(4, dtype=torch.bool)\n"
        "logp = (z @ z.T).masked_fill(eye, -torch.inf).log_softmax(1)\n"
        "pos = (y[:, None] == y) & ~eye\n"
        "return (logp * pos).sum()",
        "multiplying by pos does not mask it",
        {"indeterminate"},
    ),
    "a low temperature": (
        "e = torch.exp(F.normalize(z) @ F.normalize(z).T / 0.01)\n"
        "return -torch.log(e.diag() / e.sum(1)).mean()",
        "overflowed float32",
        {"overflow", "indeterminate"},
    ),
    "a root written as a power": (
        "return (((z[:, None] - z) ** 2).sum(-1) ** 0.5).mean()",
        "its derivative is not",
        {"division-by-zero", "singular-gradient", "indeterminate"},
    ),
    "a root written as a method": (
        "return (z[:, None] - z).square().sum(-1).pow(0.5).mean()",
        "its derivative is not",
        {"division-by-zero", "singular-gradient", "indeterminate"},
    ),
    "the angle between equals": (
        "return torch.acos(z / z.detach()).mean()",
        "its derivative is not",
        {"division-by-zero", "singular-gradient"},
    ),
    "missing targets under where": (
        "return torch.where(t.isnan(), 0, (z - t) ** 2).mean()",
        "a branch that `where` skips",
        {"bad-input", "masked-gradient"},
    ),
    "missing targets under masked_fill": (
        "return F.mse_loss(z, t, reduction='none').masked_fill(t.isnan(), 0).mean()",
        "a branch that `where` skips",
        {"bad-input", "masked-gradient"},
    ),
    "missing targets that were scaled first": (
        "u = (t - 3) / 2\nreturn torch.where(u.isnan(), 0, (z - u) ** 2).mean()",
        "a branch that `where` skips",
        {"bad-input", "masked-gradient"},
    ),
    "missing targets indexed away": (
        "return ((z - t) ** 2)[~t.isnan()].mean()",
        "an element that the result skips",
        {"bad-input", "masked-gradient"},
    ),
    "missing targets times zero": (
        "valid = t.isfinite().float()\nreturn (F.mse_loss(z, t, reduction='none') * valid).sum()",
        "multiplying by valid does not mask it",
        {"bad-input"},
    ),
}


def diagnose(tmp_path, body):
    path = tmp_path / f"loss_{len(list(tmp_path.iterdir()))}.py"
    path.write_text("def loss(z, y, t):\n    " + body.replace("\n", "\n    ") + "\n")
    names = {"torch": torch, "F": torch.nn.functional}
    exec(compile(path.read_text(), str(path), "exec"), names)
    z = torch.randn(4, 4, generator=torch.Generator().manual_seed(0)).requires_grad_()
    t = torch.ones(4, 4)
    t[2, 1] = torch.nan

    def step(y, t):
        loss = names["loss"](z, y, t)
        return loss, torch.autograd.grad(loss, z)[0]

    try:
        gl.watch(step)(torch.tensor([0, 0, 1, 2]), t)
    except gl.NonFiniteError as error:
        return error.diagnosis
    return None


@pytest.mark.parametrize("name", LOSSES)
def test_the_cause_is_named_and_the_fix_works_as_typed(name, tmp_path):
    body, words, causes = LOSSES[name]
    diagnosis = diagnose(tmp_path, body)
    assert words in diagnosis.headline
    assert set(diagnosis.causes) >= causes
    assert set(diagnosis.causes) <= {*causes, "indeterminate"}
    fix = diagnosis.fixes[0]
    assert fix.verified
    [new] = re.findall(r"^On .*line \d, write (.*?)(?:, so that .*|: the shift .*)?\.$", fix.text)
    new, _, old = new.partition(" in place of ")
    assert diagnose(tmp_path, body.replace(old or fix.source.expression, new)) is None


def test_a_soft_sum_is_not_clamped_as_if_it_were_a_count(tmp_path):
    body = "p = z.sigmoid() * (z > 9)\nreturn (p.sum(0) / p.square().sum(0)).mean()"
    [fix] = diagnose(tmp_path, body).fixes
    assert "(p.square().sum(0) + 1e-12)" in fix.text


def test_a_stable_form_has_the_frameworks_name(tmp_path):
    fixes = diagnose(tmp_path, "return torch.log(1 + torch.exp(z * 200)).mean()").fixes
    assert any("F.softplus(" in fix.text for fix in fixes)
    assert not any(fix.changes_maths for fix in fixes)


def test_each_named_form_is_that_of_a_rule():
    assert set(LIBRARY_FORMS) <= {rule.name for stage in PIPELINE for rule in stage.rules}


def test_a_mask_made_from_the_error_gets_advice(tmp_path):
    diagnosis = diagnose(tmp_path, "return torch.nanmean((z - t) ** 2)")
    assert diagnosis.causes == ["bad-input", "masked-gradient"]
    [fix] = diagnosis.fixes
    assert not fix.verified
    assert "keep = torch.isfinite(t)" in fix.text


def test_an_empty_selection(tmp_path):
    diagnosis = diagnose(tmp_path, "return z[y > 5].square().mean()")
    assert "over no elements" in diagnosis.headline
    assert diagnosis.fixes[0].verified


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_the_spread_of_one_sample(tmp_path):
    assert "too few elements" in diagnose(tmp_path, "return z[:1].std(0).mean()").headline
