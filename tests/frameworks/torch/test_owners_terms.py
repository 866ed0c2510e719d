"""A diagnosis calls tensors, modules and samples what their owner calls them."""

import pytest

import graphloupe as gl
from tests.support.frameworks import framework

torch = framework("torch")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")


def diagnosis_of(model, x):
    return gl.explain(gl.watch(lambda x: model(x)), x)


@pytest.mark.parametrize(
    ("kind", "name"), [("weight_norm", "weight_v"), ("spectral_norm", "weight")]
)
def test_a_parametrized_weight_keeps_its_name(kind, name):
    layer = nn.Linear(3, 2)
    nn.init.zeros_(layer.weight)
    model = nn.Sequential()
    model.add_module("out", getattr(nn.utils.parametrizations, kind)(layer))
    diagnosis = diagnosis_of(model, torch.ones(1, 3))
    assert diagnosis.headline.endswith(f"because out.{name} is all 0.")
    assert "parametrizations" not in str(diagnosis)
    assert diagnosis.fixes


def test_a_value_inside_a_sequential_is_not_called_its_result():
    class Spread(nn.Module):
        def forward(self, h):
            return h.std(-1)

    model = nn.Sequential(nn.Conv1d(1, 2, 3), Spread())
    assert "the output of model.0 has too few" in diagnosis_of(model, torch.ones(2, 1, 3)).headline


def test_an_item_of_a_batch_is_kept_apart_from_its_index():
    batch = (torch.ones(2), torch.tensor([1.0, 0]))
    diagnosis = gl.explain(gl.watch(lambda batch: batch[0] / batch[1]), batch)
    assert "batch[1] at [1] is 0" in diagnosis.headline


def test_the_sample_is_named_where_attention_merges_it_with_the_heads():
    attention = nn.Sequential(nn.MultiheadAttention(8, 2, batch_first=True))

    def step(x, lengths):
        return attention[0](x, x, x, key_padding_mask=torch.arange(5) >= lengths[:, None])[0]

    diagnosis = gl.explain(gl.watch(step), torch.ones(3, 5, 8), torch.tensor([5, 0, 2]))
    assert "for sample 1 of the batch" in diagnosis.headline


def test_a_silent_signal_is_found_behind_a_complex_product():
    def phases(left, right):
        cross = torch.fft.rfft(left) * torch.fft.rfft(right).conj()
        return torch.fft.irfft(cross / cross.abs())

    right = torch.rand(3, 8) * torch.tensor([[1], [0], [1]])
    headline = gl.explain(gl.watch(phases), torch.rand(3, 8), right).headline
    assert "cross / cross.abs() gave NaN, because row 1 of right is all 0" in headline


@pytest.mark.parametrize("scale", [1, 0.5])
def test_a_chance_zero_from_a_relu_is_not_blamed_beside_a_factor_that_zeroes_the_row(scale):
    def step(x, keep):
        return 1 / (x.relu() * keep[:, None]).square().mean(1).sqrt()

    x, keep = torch.tensor([[1.0, 2, 3], [-1, 2, 3]]), torch.tensor([scale, 0.0])
    assert "keep[1] is 0" in gl.explain(gl.watch(step), x, keep).headline


def test_the_weight_that_a_recurrence_grows_by_is_named():
    model = nn.ModuleDict({"rnn": nn.RNN(1, 2, nonlinearity="relu", bias=False)})
    nn.init.ones_(model["rnn"].weight_ih_l0)
    model["rnn"].weight_hh_l0.data = 1000 * torch.eye(2)
    diagnosis = gl.explain(gl.watch(lambda x: model["rnn"](x)[0]), torch.ones(15, 1))
    assert "products with rnn.weight_hh_l0" in diagnosis.headline
    assert diagnosis.fixes[0].text.startswith("Make rnn.weight_hh_l0 smaller")


def test_a_division_in_a_backward_function_is_told_in_its_own_words():
    class Length(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            size = x.square().sum(-1, keepdim=True).sqrt()
            ctx.save_for_backward(x, size)
            return size

        @staticmethod
        def backward(ctx, grad):
            x, size = ctx.saved_tensors
            return grad * x / size

    def slope(x):
        return torch.autograd.grad(Length.apply(x).sum(), x)

    diagnosis = gl.explain(gl.watch(slope), torch.tensor([[1.0, 2], [0, 0]], requires_grad=True))
    assert "grad * x was divided by 0 (size) in a backward pass" in diagnosis.headline
    assert "+ 1e-12).sqrt()" in diagnosis.fixes[0].text


def test_a_masks_own_inf_is_no_fault_beside_a_nan():
    def policy(scores, legal):
        return torch.where(legal, scores, -torch.inf).log_softmax(1)

    legal = torch.tensor([[True, False], [False, False]])
    diagnosis = gl.explain(gl.watch(policy), torch.ones(2, 2), legal)
    assert "row 1 of legal is all False" in diagnosis.headline
    assert not diagnosis.others


def test_a_librarys_inner_steps_are_not_named():
    step = gl.watch(lambda x, y: torch.corrcoef(torch.stack([x, y])))
    headline = gl.explain(step, torch.arange(4.0), torch.full((4,), 3.0)).headline
    assert headline.endswith("corrcoef divided by 0, because y does not vary.")


def test_an_optimizers_zero_state_is_followed_to_the_data():
    layer = nn.Linear(2, 1)
    optimizer = torch.optim.RMSprop(layer.parameters(), eps=0)

    def step(x):
        layer(x).sum().backward()
        optimizer.step()

    diagnosis = gl.explain(gl.watch(step), torch.tensor([[1.0, 0], [2, 0], [3, 0]]))
    assert diagnosis.headline.endswith("because column 1 of x is all 0.")


def test_a_nan_in_a_masked_slot_of_a_cache_is_said_to_get_past_the_mask():
    cache, keep = torch.tensor([[[1.0, 2], [torch.nan, 0]]]), torch.tensor([[True, False]])

    def attend(q):
        return nn.functional.scaled_dot_product_attention(q, q, cache, attn_mask=keep)

    diagnosis = gl.explain(gl.watch(attend), torch.ones(1, 2, 2))
    assert "a mask's weight of 0 does not keep it out" in diagnosis.headline
    assert diagnosis.fixes


def test_an_inf_that_only_the_gradient_shows_is_named_with_its_argument():
    def slope(p):
        return torch.autograd.grad(torch.log1p(-p).sigmoid().sum(), p)

    headline = gl.explain(gl.watch(slope), torch.tensor([0.5, 1], requires_grad=True)).headline
    assert "log1p(−1) is −Inf, which a later op hides" in headline
    assert headline.endswith("because -p at [1] is −1.")


def test_a_sum_after_the_fault_is_no_part_of_its_cause():
    def step(x, counts):
        weight = 1 / counts
        return nn.functional.cross_entropy(x, torch.tensor([0, 0]), weight / weight.sum())

    headline = gl.explain(gl.watch(step), torch.ones(2, 2), torch.tensor([2.0, 0])).headline
    assert headline.endswith("because counts[1] is 0.")


def test_a_long_name_is_not_repeated_for_its_optimizer_state():
    model = nn.ModuleDict({"a_projection_deep_in_a_model": nn.Linear(1, 1, bias=False)}).half()
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        model["a_projection_deep_in_a_model"](x).sum().backward()
        optimizer.step()

    headline = gl.explain(gl.watch(step), torch.full((1, 1), 1e-3).half()).headline
    assert "its new exp_avg was divided by 0, because its new exp_avg_sq underflowed" in headline
