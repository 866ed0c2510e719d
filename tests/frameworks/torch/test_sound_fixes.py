"""Faults whose nearest edit is finite and wrong. The fix given is held to the right loss."""

import math

import pytest

import graphloupe as gl
from tests.frameworks.torch.test_fixes import NAMES, diagnosis_of, training, trains
from tests.support.frameworks import framework
from tests.support.typed_fixes import followed, run

torch = framework("torch")
nn, F = torch.nn, torch.nn.functional


def loss_of(folder, program):
    """The program's loss, and its z from before the update."""
    names = run(folder, program, NAMES)
    z = names["model"](names["x"]).detach()
    return names["step"](names["x"], names["y"]).item(), z


@pytest.mark.parametrize("how", ["watch", "monitor"])
def test_every_reader_of_a_scale_sees_it_positive(how, tmp_path):
    program = training(
        "loss = (z[:, 1].log() + (z[:, 0] / z[:, 1]) ** 2).mean()", "model.bias.data[1] = -0.5"
    )
    fix = diagnosis_of(tmp_path, program, how).fixes[0]
    assert fix.verified
    assert "write F.softplus(z[:, 1]) in place of each z[:, 1]" in fix.text
    assert trains(tmp_path, program.replace("z[:, 1]", "F.softplus(z[:, 1])"))


def test_a_parameter_that_a_library_needs_positive_is_parametrized(tmp_path):
    setup = "model.std = nn.Parameter(torch.tensor([1, -0.1, 1, 1]))"
    body = "loss = -D.Normal(z, model.std, validate_args=False).log_prob(x).mean()"
    fix = diagnosis_of(tmp_path, training(body, setup)).fixes[0]
    assert fix.verified
    typed = fix.text.removeprefix("Call ").partition(":")[0]
    assert trains(tmp_path, training(body, f"{setup}\n{typed}"))
    assert "std" not in vars(nn.Linear)


def test_logarithms_given_as_probabilities_are_not_clamped_away(tmp_path):
    body = "loss = F.kl_div(z.log_softmax(1), x.log_softmax(1), reduction='batchmean')"
    [fix] = diagnosis_of(tmp_path, training(body)).fixes
    assert fix.verified
    assert "pass log_target=True to kl_div" in fix.text


def test_a_bias_correction_at_step_zero_gets_no_epsilon(tmp_path):
    program = training("loss = (z / (1 - 0.9**t)).mean()", "t = torch.zeros(())")
    diagnosis = diagnosis_of(tmp_path, program)
    assert diagnosis.headline.endswith("because t is 0.")
    [fix] = diagnosis.fixes
    assert fix.verified
    assert "write (t + 1) in place of each exponent t" in fix.text


def test_a_count_less_one_is_floored_at_one(tmp_path):
    program = training("n = (x[:, 0] == x[0, 0]).sum()\nloss = z.sum() / (n - 1)")
    diagnosis = diagnosis_of(tmp_path, program)
    assert diagnosis.headline.endswith("because n is 1.")
    loss, z = loss_of(tmp_path, followed(program, diagnosis))
    assert loss == pytest.approx(z.sum().item())


def test_the_maximum_of_a_masked_row_becomes_zero_and_not_a_huge_feature(tmp_path):
    pooling = "top = z.masked_fill((y == 0)[:, None], -torch.inf).amax(1)\n"
    rest = "loss = (top * z[:, 0] - top * z[:, 0].exp()).square().mean()"
    fix = diagnosis_of(tmp_path, training(f"{pooling}loss = (top @ x).mean()")).fixes[0]
    assert fix.verified
    added = fix.text.partition("add ")[2].partition(", so that")[0]
    assert abs(loss_of(tmp_path, training(f"{pooling}{added}\n{rest}"))[0]) < 100


def test_a_fill_that_only_the_kernel_can_hold_is_a_lost_constant(tmp_path):
    body = "bias = (y == 0)[:, None].half() * -1e9\nloss = (z.half() + bias).softmax(1)[:, 0].sum()"
    diagnosis = diagnosis_of(tmp_path, training(body))
    assert "lost-constant" in diagnosis.causes
    assert any(fix.verified and "-1e4 in place of -1e9" in fix.text for fix in diagnosis.fixes)
    assert trains(tmp_path, training(body.replace("-1e9", "-1e4")))


def test_a_triangle_is_taken_before_the_exponential(tmp_path):
    program = training("s = z[:4] + torch.ones(4, 4).triu(1) * 200\nloss = s.exp().tril().sum()")
    diagnosis = diagnosis_of(tmp_path, program)
    assert "`tril` skips" in diagnosis.headline
    loss, z = loss_of(tmp_path, followed(program, diagnosis))
    assert loss == pytest.approx(z[:4].exp().tril().sum().item())


def test_a_running_sum_of_exponentials_has_a_stable_form(tmp_path):
    program = training("loss = (z * 300).exp().cumsum(0).log().mean()")
    loss, z = loss_of(tmp_path, followed(program, diagnosis_of(tmp_path, program)))
    assert loss == pytest.approx((z.double() * 300).exp().cumsum(0).log().mean().item(), rel=1e-5)


def test_a_pole_that_pays_is_seen_when_another_sample_makes_the_loss_nan(tmp_path):
    body = "t = y / 2 + 0.5\nw = torch.tensor([1, 1, -9, 1, 1, 1])\n"
    body += "loss = -(D.Beta(z[:, 0].exp(), 2).log_prob(t) * w).mean()"
    diagnosis = diagnosis_of(tmp_path, training(body))
    assert math.isnan(diagnosis.symptom.value)
    assert any("rewards data on the pole" in note for note in diagnosis.notes)
    assert "the ones, which it cannot score, are left out" in diagnosis.fixes[0].text
    assert trains(tmp_path, followed(training(body), diagnosis))


def test_a_monitor_names_the_pole_that_the_data_is_on(tmp_path):
    body = "loss = D.Beta(z[:, 0].exp(), 2).log_prob(t).mean()"
    program = training(body, "t = torch.tensor([0.5, 1, 0.5, 0.2, 0.5, 0.7])")
    diagnosis = diagnosis_of(tmp_path, program, "monitor")
    assert "torch.where(t != 1" in diagnosis.fixes[0].text


@pytest.mark.parametrize("how", ["watch", "monitor"])
def test_a_cast_of_the_batch_that_overflows_is_not_blamed_on_the_data(how, tmp_path):
    body = "angle = far.to(torch.float16)\nloss = (z.half() * angle.sin()).mean()"
    diagnosis = diagnosis_of(tmp_path, training(body, "far = torch.tensor([1, 2, 7e4, 3])"), how)
    assert diagnosis.causes[0] == "overflow"
    assert diagnosis.source.text == "angle = far.to(torch.float16)"


@pytest.mark.parametrize(
    ("options", "why"),
    [("y, label_smoothing=0.1", "gives every class a share"), ("y * 3", "that very class")],
)
def test_a_masked_class_says_why_the_loss_reads_it(options, why, tmp_path):
    body = "s = z.masked_fill(torch.arange(4) == 3, -torch.inf)\n"
    diagnosis = diagnosis_of(tmp_path, training(f"{body}loss = F.cross_entropy(s, {options})"))
    assert why in diagnosis.headline
    offered = any(fix.verified and "label_smoothing=0" in fix.text for fix in diagnosis.fixes)
    assert offered == ("smoothing" in options)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (
            "p = (z * 0 + 1).bfloat16().clamp(max=1 - 1e-6)\nloss = (1 - p).log().mean()",
            "the literal 0.999999 is 1 in bfloat16",
        ),
        ("p = nn.Sigmoid()(z * 0 + 20)\nloss = (1 - p).log().mean()", "sigmoid(20) rounds to 1"),
        ("r = (z[:, :1] + 70).tanh()\nloss = r.norm(dim=1).atanh().mean()", "saturated at 1"),
        ("loss = F.l1_loss(z[y > 5], x[y > 5])", "z[y > 5] has the shape [0, 4]"),
    ],
)
def test_the_headline_names_the_root_cause(body, cause, tmp_path):
    assert cause in diagnosis_of(tmp_path, training(body)).headline


def test_a_loss_near_zero_is_compared_by_its_difference(tmp_path):
    body = "s = z * 0 + 200\nloss = torch.log(1 + torch.exp(s)).mean() * 0 + torch.exp(-s).mean()"
    fix = diagnosis_of(tmp_path, training(body)).fixes[0]
    assert "softplus" in fix.text
    assert "the loss by 1.4e-87 (near 0)" in fix.outcome


def test_any_buffer_that_a_skipped_step_spoilt_is_named_by_its_models_variable():
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(2))

        def forward(self, h):
            return h - self.centre.lerp_(h.detach().float().mean(0), 0.1)

    encoder = nn.Sequential(nn.Linear(2, 2), Centred())
    nn.init.constant_(encoder[0].weight, 4)
    optimizer, scaler = torch.optim.SGD(encoder.parameters(), 0.1), torch.amp.GradScaler("cpu")

    def step(x):
        with torch.autocast("cpu", torch.float16):
            loss = encoder(x).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    diagnosis = gl.explain(gl.watch(step), torch.tensor([[1.0, 2], [5e4, 1], [0, 1]]))
    assert "encoder.0 overflowed float16, which poisoned encoder.1.centre" in diagnosis.headline
    assert diagnosis.fixes[0].text.startswith("Restore the running statistics")


def test_a_quotient_with_a_limit_keeps_it(tmp_path):
    angle = "angle = (z * y[:, None]).norm(dim=1)\n"
    rest = "loss = (angle.sin() / angle).mean()"
    [fix] = diagnosis_of(tmp_path, training(angle + rest)).fixes
    assert fix.verified
    added = fix.text.partition("add ")[2].partition(", so that")[0]
    loss, z = loss_of(tmp_path, training(f"{angle}{added}\n{rest}"))
    lengths = z.norm(dim=1) * torch.tensor([0, 1, 1, 0, 1, 0])
    assert loss == pytest.approx(torch.sinc(lengths / math.pi).mean().item(), rel=1e-5)


def test_a_ratio_of_tiny_probabilities_is_taken_in_logarithms(tmp_path):
    program = training("new, old = z - 200, x - 200\nloss = (new.exp() / old.exp()).mean()")
    fix = diagnosis_of(tmp_path, program).fixes[0]
    assert fix.verified
    assert "torch.exp(new - old)" in fix.text


@pytest.mark.parametrize("how", ["watch", "monitor"])
def test_a_rate_that_a_schedule_made_nan_is_not_called_a_literal(how, tmp_path):
    body = "optimizer.param_groups[0]['lr'] = math.nan\nloss = z.mean()"
    diagnosis = diagnosis_of(tmp_path, training(body, "import math"), how)
    assert diagnosis.causes == ["bad-input"]
    assert "the lr " in diagnosis.headline
    assert "max(warmup_steps, 1)" in diagnosis.fixes[0].text
