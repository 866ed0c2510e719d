"""A card's own ops, against PyTorch's schemas, its meta kernels and their twins on the CPU."""

import pytest

import graphloupe as gl
from graphloupe.record.health import has_workspaces
from tests.frameworks.torch.test_card_kernels import normal, with_gradients
from tests.support import card_stand_ins
from tests.support.torch_calls import assert_close, imported, torch
from tests.support.torch_traces import assert_traces, named, traced

from graphloupe.frameworks.torch import compat  # isort: skip
from graphloupe.frameworks.torch.arrays import Ref, mapped, refs  # isort: skip
from graphloupe.frameworks.torch.trace import tape  # isort: skip

aten, nn, F = torch.ops.aten, torch.nn, torch.nn.functional
pytestmark = pytest.mark.filterwarnings("error::graphloupe.MismatchWarning")
KERNELS = ["flash", "efficient", "cudnn"]


@pytest.fixture(autouse=True)
def stand_ins():
    with card_stand_ins.registered():
        yield


def attend(kernel, query, key, value, bias=None, chance=0.0, causal=False):
    op = getattr(aten, f"_scaled_dot_product_{kernel}_attention")
    extra = () if kernel == "flash" else (bias, True)
    return op(query, key, value, *extra, chance, causal)[0]


def heads(rows=5):
    return normal(2, 3, rows, 8), normal(2, 3, 5, 16)[..., :8], normal(2, 5, 3, 8).transpose(1, 2)


def failure(fn, *args):
    with pytest.raises(gl.NonFiniteError) as caught:
        gl.watch(fn)(*args)
    return caught.value


@pytest.mark.parametrize(("chance", "causal"), [(0.0, False), (0.0, True), (0.3, False)])
@pytest.mark.parametrize("kernel", KERNELS)
def test_attention_repeats_opens_and_imports(kernel, chance, causal):
    fn = with_gradients(lambda *args: [attend(kernel, *args, None, chance, causal)])
    trace, shut = assert_traces(fn, *heads())
    assert not shut and set(trace.health().values()) == {"finite"}
    f, real = imported(fn, *heads())
    assert f.foreign_ops == []
    assert_close(f(*heads()), real, 1e-5)
    if not chance:
        twin = with_gradients(lambda *a: [F.scaled_dot_product_attention(*a, is_causal=causal)])
        torch.testing.assert_close(real, twin(*heads()))


def test_the_gradient_of_a_learnt_bias_is_in_its_place():
    args = *heads(rows=7), normal(2, 3, 7, 5)
    fn = with_gradients(lambda *args: [attend("efficient", *args)])
    assert not assert_traces(fn, *args)[1]
    twin = with_gradients(lambda *args: [F.scaled_dot_product_attention(*args)])
    assert_close(imported(fn, *args)[0](*args), twin(*args), 1e-5)


@pytest.mark.parametrize("kernel", KERNELS)
def test_an_overflow_in_attention_is_found_in_its_scores(kernel):
    x = torch.full((1, 1, 2, 8), 1e20)
    diagnosis = failure(lambda x: attend(kernel, x, x, x), x).diagnosis
    assert "overflow" in diagnosis.causes and diagnosis.origin.op == "matmul"


def overflowing_gradient(kernel):
    def step(query, key, value):
        out = attend(kernel, query, key, value * 1e20)
        return torch.autograd.grad(out, query, torch.full_like(out, 1e20))

    return step


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_fault_in_attentions_gradient_is_not_blamed_on_its_workspace(kernel, monkeypatch):
    from graphloupe.frameworks.torch.trace.replaying import Replayer

    diagnosis = failure(overflowing_gradient(kernel), *heads()).diagnosis
    assert "overflow" in diagnosis.causes and diagnosis.origin.phase == "backward"

    error = failure(overflowing_gradient(kernel), *heads())
    monkeypatch.setattr(Replayer, "fetch", lambda *_: torch.ones(1 << 60))
    assert not error.diagnosis.causes and error.diagnosis.origin.phase == "backward"


def test_a_run_that_ends_early_does_not_blame_attentions_padding():
    def fn(*args):
        attend("efficient", *args)
        torch.ones(1 << 60, dtype=torch.uint8)

    trace = traced(fn, *heads())
    assert trace.cut_short and not trace.graph.outputs


def normalise(x, weight, bias, mean, variance, training=True):
    return aten.cudnn_batch_norm(x, weight, bias, mean, variance, training, 0.1, 1e-5)[0]


@pytest.mark.parametrize("training", [True, False])
def test_cudnns_batch_norm_repeats_opens_and_has_its_statistics_put_back(training):
    mean, variance = torch.zeros(3), torch.ones(3)
    args = normal(4, 3, 2, 2), normal(3), normal(6)[:3]
    fn = with_gradients(lambda *args: [normalise(*args, mean, variance, training)])
    trace = traced(fn, *args)
    assert mean.tolist() == [0, 0, 0] and len(trace.graph.updates) == 2 * training
    twin = with_gradients(
        lambda x, *affine: [F.batch_norm(x, mean.clone(), variance.clone(), *affine, training)]
    )
    for id, expected in zip(trace.graph.outputs, twin(*args), strict=True):
        torch.testing.assert_close(trace.tensor(id), expected.detach())
    assert not assert_traces(fn, *args)[1]


def test_statistics_that_overflow_in_cudnns_batch_norm_are_diagnosed():
    layer = nn.BatchNorm2d(3)

    def fn(x):
        return normalise(x, layer.weight, layer.bias, layer.running_mean, layer.running_var)

    assert "overflow" in failure(fn, normal(4, 3, 2, 2) * 1e30).diagnosis.causes
    assert layer.running_var.tolist() == [1, 1, 1]


def cudnn_ctc(scores):
    targets = torch.tensor([1, 2, 1, 1, 1], dtype=torch.int32)
    return aten._cudnn_ctc_loss(scores.log_softmax(2), targets, [4, 4], [2, 3], 0, True, False)[0]


def test_cudnns_ctc_names_the_sample_that_is_too_short():
    diagnosis = failure(cudnn_ctc, normal(4, 2, 3)).diagnosis
    assert diagnosis.causes == ["domain"] and "CTC loss of sample 1" in diagnosis.headline


def test_the_gradient_that_cudnns_ctc_returns_is_no_workspace():
    def fn(scores):
        return torch.autograd.grad(cudnn_ctc(scores)[0], scores)

    diagnosis = failure(fn, normal(4, 2, 3)).diagnosis
    assert "ctc_loss" in diagnosis.origin.node.label
    trace = traced(fn, normal(4, 2, 3))
    assert trace.health()[named(trace, "_cudnn_ctc_loss")[1].id] == "born"


def test_the_kernels_with_workspaces_are_those_whose_schemas_say_so():
    names = {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}
    for name in (name[6:] for name in names if name.startswith("aten::") and "attention" in name):
        returns = [each.name for each in compat.schema(overloads(getattr(aten, name))[0]).returns]
        if "inplace" not in name:
            assert has_workspaces(name) == any("sumexp" in each for each in returns[1:]), name


def test_cudnns_recurrent_kernel_is_switched_off_for_the_trace_alone():
    seen, layer = [], nn.LSTM(2, 2)

    class Spy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), options=None):
            if function is torch.lstm:
                seen.append(torch.backends.cudnn.enabled)
            return super().__torch_function__(function, types, args, options)

    traced(layer, torch.ones(3, 2).as_subclass(Spy))
    assert seen == [False] and torch.backends.cudnn.enabled


def overloads(packet):
    return [getattr(packet, name) for name in packet.overloads()]


def test_every_op_that_updates_running_statistics_is_known_to_write_them():
    names = {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}
    norms = [name[6:] for name in names if name.startswith("aten::") and "batch_norm" in name]
    pure = ("backward", "functional", "no_update", "no_training")
    ops = [op for n in norms if not any(w in n for w in pure) for op in overloads(getattr(aten, n))]
    checked = 0
    for op in ops:
        arguments = dict.fromkeys((each.name for each in compat.schema(op).arguments), True)
        if "running_mean" in arguments and compat.composite_kernel(op) is None:
            written, checked = set(tape.written_arguments(op, arguments)), checked + 1
            outs = {each.name for each in compat.schema(op).arguments if each.is_out}
            assert written == {"running_mean", "running_var", *outs}, op
    assert checked >= 8


def test_an_op_with_a_kernel_for_the_card_is_not_replaced_by_its_plain_form():
    library, op = torch.library.Library("aten", "IMPL"), aten.square.default
    assert compat.composite_kernel.__wrapped__(op) is not None
    try:
        library.impl("square", lambda x: x * x, "CUDA")
        assert compat.composite_kernel.__wrapped__(op) is None
    finally:
        library._destroy()


def card_calls():
    """Each op that only a card has, or whose results differ there, with fake CUDA operands."""

    def new(*shape, dtype=torch.float16):
        return torch.empty(shape, dtype=dtype, device="cuda")

    def wide(*shape):
        return new(*shape, dtype=torch.float32)

    query, key, image = new(2, 4, 40, 8), new(2, 4, 24, 8), new(4, 3, 2, 2)
    channels, adam = [wide(3) for _ in range(4)], [[wide(4, 3)] for _ in range(4)]
    options = {"beta1": 0.9, "beta2": 0.9, "weight_decay": 0.1, "eps": 1e-8, "lr": 0.1}
    options |= {"amsgrad": False, "maximize": False, "grad_scale": wide(), "found_inf": wide()}
    yield "_scaled_dot_product_flash_attention", (query, key, key), {}
    yield "_scaled_dot_product_efficient_attention", (query, key, key, None, True), {}
    yield "_scaled_dot_product_efficient_attention", (query, key, key, None, False), {}
    yield "_scaled_dot_product_cudnn_attention", (query, key, key, new(2, 4, 40, 24), True), {}
    yield "_thnn_fused_lstm_cell", (new(2, 12), new(2, 12), new(2, 3), new(12), new(12)), {}
    cells = new(2, 3), None, new(2, 3), new(2, 3), new(2, 12), True
    yield "_thnn_fused_lstm_cell_backward_impl", cells, {}
    for name in ("cudnn_batch_norm", "native_batch_norm"):
        yield name, (image, *channels[:2], None, None, True, 0.1, 1e-5), {}
        yield name, (image, *channels, False, 0.1, 1e-5), {}
    reserve = new(0, dtype=torch.uint8)
    yield "cudnn_batch_norm_backward", (image, image, wide(3), *channels, 1e-5, reserve), {}
    yield "native_layer_norm", (image, [2], new(2), new(2), 1e-5), {}
    yield "native_group_norm", (image, new(3), new(3), 4, 3, 4, 3, 1e-5), {}
    yield "_softmax", (image, 1, True), {}
    yield "_log_softmax_backward_data", (wide(4, 3), wide(4, 3), 1, torch.float16), {}
    yield "native_dropout_backward", (image, new(4, 3, 2, 2, dtype=torch.bool), 2.0), {}
    yield "log_sigmoid_forward", (image,), {}
    for name in ("_fused_adam_", "_fused_adamw_"):
        yield name, (*adam, [], [wide()]), options
    if hasattr(aten, "_fused_rms_norm_backward"):
        gradient = image, image, [2], wide(4, 3, 2, 1), new(2), [True, True]
        yield "_fused_rms_norm_backward", gradient, {}


def test_each_translation_has_the_results_of_a_fake_card(monkeypatch):
    from torch._subclasses import FakeTensorMode

    from graphloupe.frameworks.torch.trace.sites import Site
    from graphloupe.frameworks.torch.translate import single_ops

    events = []
    with FakeTensorMode():
        for name, args, options in card_calls():
            op = getattr(aten, name).default
            arguments, result = tape.by_name(op, args, options), op(*args, **options)
            event = tape.Event(
                op, mapped(Ref, arguments, torch.Tensor), Site(None, None, "forward")
            )
            new = tape.new_results(op, result)
            event.returned = [Ref(each) if torch.is_tensor(each) else None for each in new]
            written = tape.written_arguments(op, arguments)
            event.changed = {key: event.arguments[key] for key in written}
            events.append(event)

    def conformed(value, ref, real=single_ops.conformed):
        """It would stretch a result of the wrong size without a word."""
        assert not ref.layout.size or type(value) is int or value.size == ref.layout.size
        return real(value, ref)

    monkeypatch.setattr(single_ops, "conformed", conformed)
    for event in events:
        given = refs(event.arguments)
        assert {ref.device.type for ref in given} == {"cuda"}
        operands = [gl.tensor(f"x{at}", ref.shape, ref.dtype) for at, ref in enumerate(given)]
        results = single_ops.OpTranslator(None, []).translate(event, operands)
        assert results is not None, event.op
        for at, (result, ref) in enumerate(zip(results, refs(event.targets), strict=True)):
            assert (result.shape, result.dtype) == (ref.shape, ref.dtype), (event.op, at)
            is_blank = (result.args[0] if result.op == "broadcast_to" else result).scalar == 0
            holds_floats = ref.torch_dtype.is_floating_point and ref.layout.size
            assert not (is_blank and holds_floats) or (at and has_workspaces(event.name)), event.op
