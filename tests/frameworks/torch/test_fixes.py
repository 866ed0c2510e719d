"""Fixes that are tried in PyTorch itself. Each is then typed in, and run without graphloupe."""

import copy
import linecache
import pathlib
import textwrap

import pytest

import graphloupe as gl
from graphloupe.record.edits import Recast, Retyped
from tests.support.frameworks import framework
from tests.support.torch_traces import traced
from tests.support.typed_fixes import followed, run

torch = framework("torch")
nn = torch.nn
NAMES = {"torch": torch, "nn": nn, "F": nn.functional, "D": torch.distributions}
pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")

TRAINING = """
torch.manual_seed(0)
model = nn.Linear(4, 4)
{setup}
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x, y = torch.randn(6, 4), torch.tensor([0, 1, 1, 0, 1, 0])
def step(x, y):
    optimizer.zero_grad()
    z = model(x)
{body}
    loss.backward()
    optimizer.step()
    return loss.detach()
"""


def training(body, setup=""):
    return TRAINING.format(setup=setup, body=textwrap.indent(body, "    "))


def diagnosis_of(folder, program, how="watch"):
    names = run(folder, program, NAMES)
    step, batch = names["step"], (names["x"], names["y"])
    with pytest.raises(gl.NonFiniteError) as caught:
        if how == "watch":
            gl.watch(step)(*batch)
        else:
            with gl.monitor(names["model"]):
                step(*batch)
    return caught.value.diagnosis


def trains(folder, program):
    names = run(folder, program, NAMES)
    loss = names["step"](names["x"], names["y"])
    return all(each.isfinite().all() for each in (loss, *names["model"].state_dict().values()))


# The lines that compute the loss from z = model(x), and words of the fix.
TYPED = {
    "softplus": ("loss = torch.log(1 + torch.exp(z * 200)).mean()", "F.softplus(z * 200)"),
    "both halves of a cross-entropy": (
        "s = z[:, 0] * 300\np = torch.sigmoid(s)\n"
        "loss = -(y * torch.log(p) + (1 - y) * torch.log(1 - p)).mean()",
        "F.logsigmoid(-s) in place of torch.log(1 - p)",
    ),
    "log of softmax": (
        "s = z * 300\np = s.softmax(dim=-1)\nloss = F.nll_loss(p.log(), y)",
        "torch.log_softmax(s, dim=-1)",
    ),
    "log of a sum of exponentials": (
        "loss = (z * 200).exp().sum(1).log().mean()",
        "torch.logsumexp(z * 200, 1)",
    ),
    "log of a mixture": (
        "w = z.softmax(1)\nd = torch.exp(-(z + 30).square())\nloss = -(w * d).sum(1).log().mean()",
        "torch.logsumexp(torch.log_softmax(z, 1) + -(z + 30).square(), 1)",
    ),
    "log of chosen probabilities": (
        "p = (z * 900).softmax(1)\nloss = -p.gather(1, y[:, None]).log().mean()",
        "torch.log_softmax(z * 900, 1).gather(1, y[:, None])",
    ),
    "a scaled logistic": (
        "s = z * 200\nloss = (z * s.exp() / (1 + s.exp())).mean()",
        "z * torch.sigmoid(s)",
    ),
    "a root at 0": ("loss = (z - z[0]).square().sum(1).sqrt().mean()", "+ 1e-12"),
    "a spread of 0": (
        "c = z * (y[:, None] > 5)\nloss = (c / c.norm(dim=1, keepdim=True)).sum()",
        "e-",
    ),
    "a branch not taken": (
        "root = z.sqrt()\nkeep = z > 0\nloss = torch.where(keep, root, 0).mean()",
        "torch.where(z > 0, z, 1).sqrt()",
    ),
    "a row that is all masked": (
        "hidden = (y == 0)[:, None]\n"
        "loss = z.masked_fill(hidden, -torch.inf).softmax(1)[:, 0].sum()",
        "-1e9 in place of -torch.inf",
    ),
    "no legal action": (
        "s = torch.where(y[:, None] * x > 0, z, -torch.inf)\n"
        "loss = (s.logsumexp(1) - s[:, 0]).mean()",
        "-1e9 in place of -torch.inf",
    ),
    "no labels": ("none = y * 0 - 100\nloss = F.cross_entropy(z, none)", 'reduction="sum") / '),
    "an empty selection": ("loss = z[y > 5].square().mean()", "max("),
    "equal eigenvalues": (
        "m = z.T @ z * 0 + torch.eye(4)\nloss = torch.linalg.eigh(m)[1][0].sum()",
        "to part the equal values",
    ),
    "a scale that nothing keeps positive": (
        "scale = z[:, :2]\nloss = (scale.log() + (z[:, 2:] / scale) ** 2).mean()",
        "F.softplus(z[:, :2])",
    ),
    "a fault behind another": (
        "c = z * 0\na = c / c.abs().sum()\nloss = -torch.log(a * a).mean()",
        "Make both changes",
    ),
    "two faults": (
        "a = (z - z[0]).square().sum(1).sqrt().mean()\nk = (y > 5).float()\n"
        "b = (z[:, 0] * k).sum() / k.sum()\nloss = a + b",
        "Make both changes",
    ),
}


@pytest.mark.parametrize("how", ["watch", "monitor"])
@pytest.mark.parametrize("name", TYPED)
def test_a_verified_fix_works_as_it_is_printed(name, how, tmp_path):
    body, words = TYPED[name]
    program = training(body)
    diagnosis = diagnosis_of(tmp_path, program, how)
    assert diagnosis.fixes[0].verified, diagnosis
    assert words in diagnosis.fixes[0].text
    assert trains(tmp_path, followed(program, diagnosis))


# The setup, the loss, words of the fix, and the edit that a person makes on reading them.
SWITCHES = {
    "ctc": (
        "ctc = nn.CTCLoss()",
        "loss = ctc(z.log_softmax(1)[:2, None], y[None] + 1, [2], [6])",
        "Make the CTCLoss with zero_infinity=True",
        ("CTCLoss()", "CTCLoss(zero_infinity=True)"),
    ),
    "a transform's cache": (
        "squash = D.TanhTransform()",
        "policy = D.TransformedDistribution(D.Normal(z + 12, 0.1), [squash])\n"
        "loss = policy.log_prob(policy.rsample()).mean()",
        "TanhTransform(cache_size=1)",
        ("TanhTransform()", "TanhTransform(cache_size=1)"),
    ),
    "a layer's eps": (
        "norm = nn.LayerNorm(4, eps=0)",
        "loss = norm(z * 0 + 1)[:, 0].sum()",
        "Make the LayerNorm with eps=1e-5",
        ("eps=0", "eps=1e-5"),
    ),
    "one sample": (
        "",
        "a = x[:1, 0]\na = (a - a.mean()) / (a.std() + 1e-8)\nloss = (a * z[0, 0]).sum()",
        "put it under `if a.numel() > 1:`",
        ("a = (a -", "if a.numel() > 1: a = (a -"),
    ),
    "autocast": (
        "model = nn.Sequential(model, nn.Linear(4, 4))\nmodel[1].weight.data *= 3e5",
        "with torch.autocast('cpu', torch.float16):\n    s = model[1](z)\n"
        "loss = F.cross_entropy(s, y)",
        "Turn autocast off for model.1",
        ("torch.float16)", "enabled=False)"),
    ),
}


@pytest.mark.parametrize("name", SWITCHES)
def test_a_librarys_own_switch_comes_first(name, tmp_path):
    setup, body, words, edit = SWITCHES[name]
    program = training(body, setup)
    fix = diagnosis_of(tmp_path, program).fixes[0]
    assert fix.verified
    assert words in fix.text
    assert trains(tmp_path, program.replace(*edit))


def test_a_monitor_tries_a_switch_inside_a_librarys_call(tmp_path):
    setup, body, words, _ = SWITCHES["a transform's cache"]
    fixes = diagnosis_of(tmp_path, training(body, setup), "monitor").fixes
    [fix] = [fix for fix in fixes if words in fix.text]
    assert fix.verified


def test_a_bound_that_rewards_invalid_values_is_not_recommended(tmp_path):
    diagnosis = diagnosis_of(tmp_path, training("loss = torch.log(z * z - 0.3).mean()"))
    assert not any("clamp" in fix.text for fix in diagnosis.fixes)
    assert any("rewards the invalid values" in note for note in diagnosis.notes)


def test_a_bound_that_punishes_invalid_values_is_offered(tmp_path):
    fix = diagnosis_of(tmp_path, training("loss = -torch.log(z * z - 0.3).mean()")).fixes[0]
    assert fix.verified
    assert "clamp_min(z * z - 0.3, 1e-12)" in fix.text


@pytest.mark.parametrize("how", ["watch", "monitor"])
def test_a_fix_that_turns_a_gradient_round_is_not_recommended(how, tmp_path):
    # The first term's slope is +2 in float64, and 0 beside an epsilon. The second's is −1.
    body = "u = z + 11\na = u.tanh()\nloss = (-torch.log((1 - a) * (1 + a)) - u).mean()"
    diagnosis = diagnosis_of(tmp_path, training(body), how)
    assert all(not fix.changes_maths for fix in diagnosis.fixes)
    assert any("turns the gradient of" in note for note in diagnosis.notes)


@pytest.mark.parametrize(("zero", "floor"), [("0", "1"), ("0.0", "1e-6")])
def test_a_python_number_that_divides_is_floored(zero, floor, tmp_path):
    program = training("loss = (z / steps).mean()", f"steps = {zero}")
    diagnosis = diagnosis_of(tmp_path, program)
    assert f"z / max(steps, {floor})" in diagnosis.fixes[0].text
    assert trains(tmp_path, followed(program, diagnosis))


def test_an_epsilon_that_rewards_data_on_a_pole_is_not_recommended(tmp_path):
    program = training("t = y.float()\nloss = -D.Gamma(z[:, 0].sigmoid(), 1).log_prob(t).mean()")
    diagnosis = diagnosis_of(tmp_path, program)
    assert any("rewards data on the pole" in note for note in diagnosis.notes)
    assert "are left out" in diagnosis.fixes[0].text
    names = run(tmp_path, followed(program, diagnosis), NAMES)
    x, y = names["x"], names["y"]
    kept = names["model"](x)[y == 1, 0].sigmoid().lgamma() + 1
    assert names["step"](x, y).item() == pytest.approx(kept.sum().item() / 6)


def test_a_monitor_lists_no_bound_on_data_that_it_could_not_try(tmp_path):
    program = training("t = y / 2 + 0.5\nloss = -D.Beta(z[:, 0].exp(), 2).log_prob(t).mean()")
    diagnosis = diagnosis_of(tmp_path, program, "monitor")
    assert diagnosis.headline.endswith("because t[1] is 1.")
    assert not any("t + 1e-" in fix.text for fix in diagnosis.fixes)


def test_an_epsilon_for_the_logarithm_of_a_feature_is_offered(tmp_path):
    body = "loss = model(torch.log(x.relu())).square().mean()"
    assert "x.relu() + 1e-12" in diagnosis_of(tmp_path, training(body)).fixes[0].text


def test_a_log_variance_is_capped_once_for_all_its_readers(tmp_path):
    body = "logvar = z * 0 + 150\nnoise = torch.exp(0.5 * logvar)\n"
    program = training(f"{body}loss = noise.square().mean() + logvar.exp().mean()")
    diagnosis = diagnosis_of(tmp_path, program)
    assert not diagnosis.others
    capped = "torch.clamp_max(z * 0 + 150, 10)"
    assert any(fix.verified and capped in fix.text for fix in diagnosis.fixes)
    assert trains(tmp_path, program.replace("z * 0 + 150", capped))


def test_a_rate_is_made_positive_before_a_library_adds_its_epsilon(tmp_path):
    program = training("loss = F.poisson_nll_loss(z, x.abs(), log_input=False)")
    diagnosis = diagnosis_of(tmp_path, program)
    assert "because z[" in diagnosis.headline
    assert "F.softplus(model(x))" in diagnosis.fixes[0].text
    assert trains(tmp_path, followed(program, diagnosis))


def test_a_zero_among_many_factors_is_no_mask(tmp_path):
    body = (
        "p = x * y[:, None]\nrate = p.sum(1, True) / (p * z).sum(1, True)\nloss = (rate * p).sum()"
    )
    fix = diagnosis_of(tmp_path, training(body)).fixes[0]
    assert "(p * z).sum(1, True) + 1e-" in fix.text


def test_jitter_is_not_judged_by_a_gradient_that_is_noise_in_float64_too(tmp_path):
    # In float32 the matrix is singular. In float64 its gradient rests on the 1e-9 alone.
    body = "m = torch.ones(2, 2) + torch.eye(2) * 1e-9 * z[0, 0].exp()\n"
    body += "loss = -torch.logdet(m) + 0.5 * z[0, 0]"
    diagnosis = diagnosis_of(tmp_path, training(body))
    assert "as jitter" in diagnosis.fixes[0].text
    assert not diagnosis.notes


def test_what_a_fix_does_to_the_loss_is_measured(tmp_path):
    program = training("e = (z * 0 + 100).exp()\nloss = (e.log() + z * 0).mean() + z.sum() * 0")
    names = run(tmp_path, program, NAMES)
    trace = traced(names["step"], names["x"], names["y"])
    assert trace.retried(()).readings.loss == torch.inf
    assert trace.retried([Recast("float64")]).readings.loss == pytest.approx(100, rel=1e-12)
    fix = diagnosis_of(tmp_path, training(TYPED["softplus"][0])).fixes[0]
    assert "moves the loss by under 0.01% and the gradients by under 0.01%" in fix.outcome


@pytest.mark.parametrize("kind", ["variable", "item", "gradient after the update"])
def test_a_trial_that_changes_nothing_fails_as_the_call_did(kind):
    weight, total, totals = torch.zeros(2, requires_grad=True), torch.ones(2), {"a": torch.ones(2)}
    optimizer, weight.grad = torch.optim.SGD([weight]), torch.zeros(2)

    def step():
        nonlocal total
        optimizer.step()
        optimizer.zero_grad()
        shares = weight / weight.sum()
        if kind == "variable":
            total = total + shares.detach()
        elif kind == "item":
            totals["a"] = totals["a"] + shares.detach()
        else:
            shares.sum().backward()

    with pytest.raises(gl.NonFiniteError):
        (watched := gl.watch(step))()
    trace = watched.__graphloupe_trace__((), {})
    results = zip(trace.graph.results, trace.titles, strict=True)
    failed = [title for id, title in results if not trace.stats()[id].finite]
    assert failed and trace.retried([]).failed == failed


def test_a_variable_that_was_given_a_new_value_is_not_used_in_a_stable_form(tmp_path):
    body = "z = z * 300\nz = torch.sigmoid(z)\nloss = -torch.log(z).mean()"
    assert not any(
        "logsigmoid(z)" in fix.text for fix in diagnosis_of(tmp_path, training(body)).fixes
    )


def test_garbage_gets_no_wider_dtype(tmp_path):
    program = training("loss = (z * junk).square().mean()", "junk = torch.tensor([1, 3e25, 1, 1])")
    assert not any("float64" in fix.text for fix in diagnosis_of(tmp_path, program).fixes)


@pytest.mark.parametrize("name", ["a transform's cache", "a layer's eps", "autocast"])
def test_trials_leave_no_trace(name, tmp_path):
    setup, body, *_ = SWITCHES[name]
    names = run(tmp_path, training(f"seen.append(1)\n{body}", f"{setup}\nseen = []"), NAMES)
    model, step = names["model"], names["step"]
    classes = (nn.LayerNorm, torch.distributions.Transform, torch.autocast)
    before = copy.deepcopy(model.state_dict()), step.__code__, [dict(vars(c)) for c in classes]
    with pytest.raises(gl.NonFiniteError) as caught:
        gl.watch(step)(names["x"], names["y"])
    assert caught.value.diagnosis.fixes[0].verified
    torch.testing.assert_close(model.state_dict(), before[0], rtol=0, atol=0)
    assert (step.__code__, [dict(vars(c)) for c in classes]) == before[1:]
    assert not any("forward" in vars(module) for module in model.modules())
    assert names["seen"] == [1]


def test_ctrl_c_in_a_trial_puts_the_code_and_the_weights_back(tmp_path):
    names = run(tmp_path, training("loss = z.mean()\nlast()", "last = lambda: None"), NAMES)
    step, weight = names["step"], names["model"].weight
    trace, code, before = traced(step, names["x"], names["y"]), step.__code__, weight.clone()

    def interrupt():
        assert step.__code__ is not code
        weight.data.add_(1)
        raise KeyboardInterrupt

    names["last"] = interrupt
    source = next(node.source for node in trace.graph if node.attrs.get("name") == "mean")
    with pytest.raises(KeyboardInterrupt):
        trace.retried([Retyped(source, (source.line, 11, source.line, 19), "z.sum()")])
    assert step.__code__ is code
    assert weight.equal(before)


def test_a_librarys_setting_is_named_as_its_owner_sets_it():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=9,
        num_hidden_layers=1,
        rms_norm_eps=0.0,
        pad_token_id=0,
        use_cache=False,
        **sizes,
    )
    model = transformers.LlamaForCausalLM(config)

    def logits(ids):
        return model(input_ids=ids).logits

    ids = torch.tensor([[3, 4, 0]])
    [fix] = gl.explain(gl.watch(logits), ids).fixes
    assert fix.verified
    assert fix.text == "Set variance_epsilon = 1e-6 on each LlamaRMSNorm."
    assert fix.source.text == "return model(input_ids=ids).logits"
    for module in model.modules():
        if hasattr(module, "variance_epsilon"):
            module.variance_epsilon = 1e-6
    assert logits(ids).isfinite().all()


LIBRARY = """
class Scaled(nn.Module):
    def length(self, x):
        return x.norm(dim=1, keepdim=True)

    def forward(self, x):
        size = self.length(x)
        size = size.detach()
        return x / size

def cosine(a, b):
    return (a * b).sum(1) / (a.norm(dim=1) * b.norm(dim=1))

def attend(scores, mask):
    scores = scores + mask
    return scores.softmax(-1)
"""


@pytest.fixture
def library(tmp_path):
    (tmp_path / "site-packages").mkdir()
    return run(tmp_path / "site-packages", LIBRARY, NAMES)


def test_a_librarys_method_is_wrapped_and_its_lines_are_left_alone(library):
    layer, x = library["Scaled"](), torch.tensor([[1.0, 2], [0, 0]])
    [fix] = gl.explain(gl.watch(lambda x: layer(x)), x).fixes
    assert fix.verified
    assert "Wrap or override Scaled.length, so that it returns torch.clamp_min(size, " in fix.text
    assert fix.source.file == __file__


def test_an_edit_to_the_users_call_comes_before_one_to_a_library(library):
    cosine, b = library["cosine"], torch.tensor([[1.0, 2], [0, 0]])
    [fix] = gl.explain(gl.watch(lambda a, b: cosine(a, b)), torch.ones(2, 2), b).fixes
    assert fix.verified
    assert "write cosine(a, torch.clamp_min(b, 1e-6))" in fix.text


def test_a_padded_row_in_half_precision_gets_the_librarys_fused_attention():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "word_embed_proj_dim": 8, "ffn_dim": 8, "num_attention_heads": 2}
    options = {"num_hidden_layers": 1, "attn_implementation": "eager", "use_cache": False}
    model = transformers.OPTModel(transformers.OPTConfig(vocab_size=9, **sizes, **options))
    attention = model.half().eval().decoder.layers[0].self_attn
    nn.init.constant_(attention.q_proj.bias, 4)
    nn.init.constant_(attention.k_proj.bias, -4)
    ids = torch.tensor([[3, 4, 5, 6], [3, 4, 5, 6], [1, 1, 5, 6]])

    def hidden(ids):
        return model(input_ids=ids, attention_mask=ids != 1).last_hidden_state

    diagnosis = gl.explain(gl.watch(hidden), ids)
    assert "for sample 2 of the batch" in diagnosis.headline
    assert diagnosis.fixes[0].verified
    assert diagnosis.fixes[0].text.startswith('Call model.set_attn_implementation("sdpa")')
    assert hidden(ids).isnan().any()
    model.set_attn_implementation("sdpa")
    assert hidden(ids).isfinite().all()


def test_scores_that_overflow_under_a_mask_are_floored(library):
    scores = torch.full((2, 2), -30.0).half()
    mask = torch.tensor([[0, 1], [1, 1]]).half() * torch.finfo(torch.float16).min
    fix = gl.explain(gl.watch(lambda s, m: library["attend"](s, m)), scores, mask).fixes[0]
    assert fix.verified
    assert "torch.clamp_min(scores + mask, torch.finfo(torch.float16).min)" in fix.text


def test_a_norm_of_zero_weights_gets_an_epsilon():
    layer = nn.Linear(3, 2)
    nn.init.zeros_(layer.weight)
    nn.utils.parametrizations.weight_norm(layer)
    [fix] = gl.explain(gl.watch(lambda x: layer(x)), torch.ones(1, 3)).fixes
    assert fix.verified
    assert "g * v / (torch.norm_except_dim(v, 2, 0) + 1e-8)" in fix.text


def test_statistics_that_a_skipped_step_spoilt_are_restored():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    nn.init.constant_(model[0].weight, 4)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")

    def step(x):
        with torch.autocast("cpu", torch.float16):
            loss = model(x).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    fix = gl.explain(gl.watch(step), torch.tensor([[1.0, 2], [5e4, 1], [0, 1]])).fixes[0]
    assert fix.verified
    assert fix.text.startswith("Restore the running statistics")


def test_a_file_that_was_edited_since_it_ran_is_not_tried(tmp_path):
    names = run(tmp_path, training("loss = z.mean()"), NAMES)
    trace = traced(names["step"], names["x"], names["y"])
    source = next(node.source for node in trace.graph if node.attrs.get("name") == "mean")
    change = Retyped(source, (source.line, 11, source.line, 19), "z.sum()")
    plain, summed = (trace.retried(changes).readings.loss for changes in ([], [change]))
    assert summed == pytest.approx(24 * plain)
    path = pathlib.Path(source.file)
    path.write_text(path.read_text().replace("lr=0.01", "lr=0.1").replace("model(x)", "x.exp()"))
    linecache.checkcache(source.file)
    with pytest.raises(gl.UnavailableError, match="could not be run again with the edit"):
        trace.retried([change])
