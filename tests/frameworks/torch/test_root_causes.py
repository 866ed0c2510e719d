"""Faults whose root lies a few steps behind the op that failed, and the fixes that reach it."""

import math
import re

import pytest

import graphloupe as gl
from graphloupe.diagnose.search import composites
from tests.frameworks.torch.test_fixes import diagnosis_of, training, trains
from tests.frameworks.torch.test_sound_fixes import loss_of
from tests.support.frameworks import framework
from tests.support.typed_fixes import followed

torch = framework("torch")
nn, F = torch.nn, torch.nn.functional
Y = torch.tensor([0, 1, 1, 0, 1, 0])


def test_a_shift_is_not_offered_for_a_weighted_mean(tmp_path):
    program = training(
        "ratio = torch.exp(z[:, 0] + 1e4 * (1 - y))\n"
        "loss = -(torch.min(-ratio, -ratio.clamp(0.8, 1.2)) * y).sum() / y.sum()"
    )
    diagnosis = diagnosis_of(tmp_path, program)
    assert not any("shift" in fix.text for fix in diagnosis.fixes)
    loss, z = loss_of(tmp_path, followed(program, diagnosis))
    assert loss == pytest.approx(z[Y == 1, 0].exp().clamp_min(0.8).mean().item())


@pytest.mark.parametrize(
    ("formula", "cancels"),
    [("(e / e.sum(1, True) * x).sum()", True), ("(e * 2).sum().log()", False)],
)
def test_a_shift_must_cancel_where_float64_overflows_too(formula, cancels, tmp_path):
    fixes = diagnosis_of(tmp_path, training(f"e = torch.exp(z + 900)\nloss = {formula}")).fixes
    assert any("the shift cancels" in fix.text and fix.verified for fix in fixes) == cancels


# The loss, and its value in float64 by another formula.
STABLE = {
    "a mean of exponentials with an epsilon": (
        "s = z * 2000\nloss = torch.log(s.exp().mean() + 1e-8)",
        lambda z: (z * 2000).flatten().logsumexp(0) - math.log(24),
    ),
    "the tail of a normal distribution": (
        "loss = -torch.log(D.Normal(z, 2.0).cdf(z * 2 - 12)).mean()",
        lambda z: -(torch.erfc((12 - z) / 2 / math.sqrt(2)) / 2).log().mean(),
    ),
    "a Bessel function": (
        "loss = torch.log(torch.i0(z + 120)).mean()",
        lambda z: torch.i0(z + 120).log().mean(),
    ),
}


@pytest.mark.parametrize(("body", "right"), STABLE.values(), ids=STABLE)
def test_a_stable_form_keeps_the_loss_and_has_no_bound_beside_it(body, right, tmp_path):
    diagnosis = diagnosis_of(tmp_path, training(body))
    assert not any(fix.changes_maths for fix in diagnosis.fixes)
    loss, z = loss_of(tmp_path, followed(training(body), diagnosis))
    assert loss == pytest.approx(right(z.double()).item(), rel=1e-5)


@pytest.mark.parametrize(
    ("rest", "count"),
    [
        ("loss = error.mean()", 6),
        ("loss = error[y > 0].mean()", 3),
        ("loss = error.masked_select(y > 0).mean()", 3),
    ],
)
def test_a_relative_error_leaves_out_targets_of_zero(rest, count, tmp_path):
    program = training(f"target = y * 1.0\nerror = (z[:, 0] - target).abs() / target\n{rest}")
    loss, z = loss_of(tmp_path, followed(program, diagnosis_of(tmp_path, program)))
    assert loss == pytest.approx((z[Y == 1, 0] - 1).abs().sum().item() / count)


@pytest.mark.parametrize("made", ["D.StudentT(3.0, loc, scale", "D.Laplace(loc, scale=scale"])
def test_an_unpacked_scale_is_named_and_made_positive(made, tmp_path):
    parts = "loc, scale = z.chunk(2, dim=1)\n"
    rest = f"loss = -{made}, validate_args=False).log_prob(x[:, :2]).mean()"
    diagnosis = diagnosis_of(tmp_path, training(parts + rest))
    assert "because scale[" in diagnosis.headline
    [fix] = diagnosis.fixes
    added = fix.text.partition("add ")[2].partition(":")[0]
    assert added == "scale = F.softplus(scale)"
    assert trains(tmp_path, training(f"{parts}{added}\n{rest}"))


def test_a_scaled_variance_is_named_and_made_positive(tmp_path):
    rest = "loss = (torch.log(6.28 * var) + mean**2 / var).mean()"
    diagnosis = diagnosis_of(tmp_path, training(f"mean, var = z.chunk(2, 1)\n{rest}"))
    assert "because var[" in diagnosis.headline
    assert "add var = F.softplus(var)" in diagnosis.fixes[0].text


def test_a_pooled_value_goes_by_the_users_variable(tmp_path):
    program = training("pooled = F.avg_pool1d(z, 3, 1, 1)\nloss = pooled.log().mean()")
    assert "because pooled[0, 0] is" in diagnosis_of(tmp_path, program).headline


def test_a_division_in_place_names_its_two_sides(tmp_path):
    body = "q = x.abs() * y[:, None]\nq *= 2\nq /= q.sum(1, True)\nloss = (z * q).mean()"
    headline = diagnosis_of(tmp_path, training(body)).headline
    assert " q was divided by 0 (q.sum(1, True))" in headline


def test_features_that_equal_their_cached_copy_have_not_cancelled(tmp_path):
    program = training("loss = (z.tanh() - y).square().sum(1).sqrt().mean()")
    diagnosis = diagnosis_of(tmp_path, program + "y = model(x).tanh().detach()")
    assert diagnosis.causes == ["division-by-zero", "singular-gradient", "indeterminate"]


def test_a_grid_that_starts_on_a_pole_is_named_and_left_out(tmp_path):
    program = training("r = torch.linspace(0, 1, 6)\nloss = (z[:, 0] / r).square().mean()")
    diagnosis = diagnosis_of(tmp_path, program)
    assert diagnosis.headline.endswith("because r[0] is 0.")
    loss, z = loss_of(tmp_path, followed(program, diagnosis))
    assert loss == pytest.approx((z[1:, 0] * 5 / torch.arange(1, 6)).square().sum().item() / 6)


@pytest.mark.parametrize("how", ["watch", "monitor"])
@pytest.mark.parametrize("product", ["z.mean() * scale", "scale * z.mean()"])
def test_a_computed_python_nan_is_not_called_a_literal(product, how, tmp_path):
    program = training(f"loss = {product}", "scale = 1e999 - 1e999")
    diagnosis = diagnosis_of(tmp_path, program, how)
    assert diagnosis.causes == ["bad-input"]
    assert diagnosis.headline.endswith("the Python number scale was already NaN.")


def test_a_running_variance_is_not_parametrized(tmp_path):
    setup = "norm = nn.BatchNorm1d(4)\nnorm.running_var[1] = -50"
    body = "loss = (norm.eval()(z) - norm.train()(z)).square().mean()"
    [fix] = diagnosis_of(tmp_path, training(body, setup)).fixes
    assert fix.text.startswith("Put norm.running_var back in range")


def test_a_distribution_that_sampled_nothing_gets_no_cache(tmp_path):
    body = "d = D.Normal(z, (z - 70).exp())\nloss = -d.log_prob(x).mean()"
    assert "cache" not in str(diagnosis_of(tmp_path, training(body), "monitor"))


def test_a_zero_from_a_relu_is_called_a_zero(tmp_path):
    headline = diagnosis_of(tmp_path, training("loss = z.relu().log().mean()")).headline
    assert re.search(r"because z.relu\(\) at .* is 0.$", headline)


def test_a_hand_written_gradient_is_made_safe_for_an_ignored_sample(tmp_path):
    setup = (
        "class Unit(torch.autograd.Function):\n"
        "    forward = staticmethod(lambda ctx, x: x.clone())\n"
        "    @staticmethod\n"
        "    def backward(ctx, g):\n"
        "        return g / g.abs().sum(1, keepdim=True)"
    )
    program = training("loss = F.cross_entropy(Unit.apply(z), y, ignore_index=0)", setup)
    assert trains(tmp_path, followed(program, diagnosis_of(tmp_path, program)))


def test_data_in_a_closure_is_diagnosed_as_an_argument_is():
    net = nn.Sequential(nn.Linear(3, 1))
    batch = {"x": torch.ones(4, 3), "action": torch.tensor([0.2, 0.4, 1.0, 0.6])}

    def step():
        policy = torch.distributions.Beta(net(batch["x"])[:, 0].exp() + 1, 2.0)
        return -policy.log_prob(batch["action"]).mean()

    with pytest.raises(gl.NonFiniteError) as caught:
        gl.watch(step)()
    diagnosis = caught.value.diagnosis
    assert "for sample 2 of the batch" in diagnosis.headline
    assert diagnosis.fixes[0].verified
    assert 'torch.clamp(batch["action"], 1e-6, 0.999999)' in diagnosis.fixes[0].text


def test_a_negative_gain_is_found_behind_a_product(tmp_path):
    setup = "gain = nn.Parameter(torch.tensor([1, -0.2, 1, 1]))"
    program = training("energy = z.square() * gain\nloss = (energy + 1e-6).log().mean()", setup)
    diagnosis = diagnosis_of(tmp_path, program)
    assert diagnosis.headline.endswith("because gain[1] is −0.2.")
    assert "F.softplus(gain)" in diagnosis.fixes[0].text
    assert trains(tmp_path, followed(program, diagnosis))


def test_a_learnt_logarithm_that_overflows_gets_advice(tmp_path):
    setup = "model.logit_scale = nn.Parameter(torch.tensor(100.0))"
    fixes = diagnosis_of(
        tmp_path, training("loss = (z * model.logit_scale.exp()).mean()", setup)
    ).fixes
    assert any("logit_scale holds a logarithm" in fix.text and not fix.verified for fix in fixes)


def test_the_correlation_with_a_constant_becomes_zero(tmp_path):
    program = training(
        "rows = torch.stack([z[:, 0], z[:, 1], y * 0.0])\nloss = torch.corrcoef(rows)[0].sum()"
    )
    loss, z = loss_of(tmp_path, followed(program, diagnosis_of(tmp_path, program)))
    assert loss == pytest.approx(torch.corrcoef(z.T[:2])[0].sum().item(), rel=1e-5)


def test_ctc_names_the_label_that_a_mask_took_away(tmp_path):
    body = (
        "scores = z.view(3, 2, 4).masked_fill(torch.arange(4) == 3, -torch.inf).log_softmax(2)\n"
        "loss = F.ctc_loss(scores, torch.tensor([[1, 2], [1, 3]]), [3, 3], [2, 2])"
    )
    diagnosis = diagnosis_of(tmp_path, training(body))
    assert "sample 1 is Inf, because its label 3 is masked in every frame" in diagnosis.headline
    [fix] = diagnosis.fixes
    assert not fix.verified
    assert fix.text.startswith("Do not mask label 3")


def test_a_transform_that_a_distribution_makes_is_cached_from_outside(tmp_path):
    made = "q = D.RelaxedOneHotCategorical(torch.tensor(0.01), logits=z, validate_args=False)\n"
    rest = "loss = q.log_prob(q.rsample()).mean()"
    fix = diagnosis_of(tmp_path, training(made + rest)).fixes[0]
    added = fix.text.partition("set ")[2].partition(": log_prob")[0]
    assert trains(tmp_path, training(f"{made}{added}\n{rest}"))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("how", ["watch", "monitor"])
@pytest.mark.parametrize(
    ("rate", "value"), [("n / np.int64(0)", "NaN"), ("1 / np.sqrt(n)", "+Inf")]
)
def test_a_bad_rate_leads_to_its_schedule(rate, value, how, tmp_path):
    made = f"scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: {rate})"
    program = training("loss = z.mean()", "import numpy as np") + made
    diagnosis = diagnosis_of(tmp_path, program, how)
    assert diagnosis.headline.endswith(f"the lr of SGD was already {value}.")
    assert diagnosis.source.text == made
    assert "the schedule of LambdaLR" in diagnosis.fixes[0].text


def test_a_zero_is_followed_through_a_reshape_and_a_sign(tmp_path):
    body = (
        "f = z.relu()\npairs = (f[:, :, None] * f[:, None]).flatten(1)\n"
        "loss = (1 / (pairs.sign() * (pairs + 1))).mean()"
    )
    assert "because f[" in diagnosis_of(tmp_path, training(body)).headline


def test_a_few_stray_bits_in_a_parameter_get_no_wider_dtype(tmp_path):
    setup = "model.bias.data = torch.tensor([3e-25, -2e31, 7e4, -1e-9])"
    diagnosis = diagnosis_of(tmp_path, training("loss = z.square().mean()", setup))
    assert diagnosis.headline.endswith("bias looks uninitialised.")
    assert not any(fix.verified for fix in diagnosis.fixes)


def test_bad_data_is_shown_with_the_line_that_reads_it(tmp_path):
    program = training("loss = z.mean()") + "x[2, 1] = torch.nan"
    second_line = str(diagnosis_of(tmp_path, program)).splitlines()[1]
    assert second_line.startswith("  read at program_")
    assert second_line.endswith("z = model(x)")


def test_a_tensor_with_no_name_is_said_to_come_from_outside():
    batches = [torch.ones(2) for _ in range(2000)]
    batches[1500][1] = math.nan
    with pytest.raises(gl.NonFiniteError) as caught:
        gl.watch(lambda at: batches[at].sum())(1500)
    assert "the tensor from outside the call at [1] was" in caught.value.diagnosis.headline


def test_a_search_that_raises_still_names_the_line(tmp_path, monkeypatch):
    monkeypatch.setattr(composites, "faults_inside", lambda *_: [][0])
    diagnosis = diagnosis_of(tmp_path, training("loss = z.log().mean()"))
    assert diagnosis.source.text == "loss = z.log().mean()"
    assert not diagnosis.causes
    assert "IndexError" in diagnosis.notes[0]
