"""Causes within ops that are not written out: linear algebra, CTC, FFTs, solvers, custom ops."""

import math

import numpy as np
import pytest

from tests.support.frameworks import framework

torch = framework("torch")
F = torch.nn.functional


def diagnose(fn, *args):
    from tests.support.torch_traces import traced

    return traced(fn, *args).diagnosis()


def diagnose_jax(fn, *args):
    from graphloupe.frameworks.jax.trace.native import trace_call

    return trace_call(fn, args).diagnosis()


def matrix(rows):
    return torch.tensor(rows, dtype=torch.float32, requires_grad=True)


def gradient_of(part):
    def step(m):
        found = part(m)
        weights = torch.arange(found.numel()).reshape(found.shape)
        return torch.autograd.grad((found * weights).sum(), m)[0]

    return step


MATRICES = {
    "m has repeated eigenvalues": (
        gradient_of(lambda m: torch.linalg.eigh(m)[1]),
        [[2, 0, 0], [0, 5, 0], [0, 0, 5]],
        {"singular-gradient"},
    ),
    "m[1] has repeated singular values": (
        gradient_of(lambda m: torch.linalg.svd(m)[0]),
        [[[1, 2], [3, 4]], [[3, 0], [0, 3]]],
        {"singular-gradient"},
    ),
    "m does not have full rank": (
        gradient_of(lambda m: torch.linalg.qr(m)[0]),
        [[1, 0], [0, 0], [0, 0]],
        {"singular-gradient"},
    ),
    "m is singular": (lambda m: torch.logdet(m), [[1, 2], [2, 4]], {"division-by-zero"}),
    "m has a negative determinant": (lambda m: torch.logdet(m), [[1, 2], [2, 1]], {"domain"}),
    "m[0, 0] is too large": (lambda m: m.matrix_exp(), [[100, 0], [0, 1]], {"overflow"}),
}


@pytest.mark.parametrize("words", MATRICES)
def test_what_is_wrong_with_a_matrix_is_named(words):
    fn, rows, causes = MATRICES[words]
    diagnosis = diagnose(fn, matrix(rows))
    assert words in diagnosis.headline
    assert causes <= set(diagnosis.causes)
    assert "foreign" not in str(diagnosis)


def test_a_repeated_eigenvalue_is_not_blamed_for_a_fault_beside_it():
    diagnosis = diagnose(lambda m: torch.linalg.eigh(m)[0].log(), matrix([[-1, 0], [0, -1]]))
    assert diagnosis.causes == ["domain"]
    assert "m is not positive definite" in diagnosis.headline
    assert "repeated" not in str(diagnosis)


@pytest.mark.parametrize(("jitter", "causes"), [(0, ["domain", "rounding"]), (-1, ["domain"])])
def test_a_covariance_that_is_not_positive_definite(jitter, causes):
    jnp = framework("jax").numpy

    def factor(t):
        cov = jnp.exp(-((t[:, None] - t) ** 2)) + jitter * jnp.eye(30)
        return jnp.linalg.cholesky(cov)

    diagnosis = diagnose_jax(factor, jnp.linspace(0, 2, 30))
    assert "cov is not positive definite" in diagnosis.headline
    assert diagnosis.causes == causes


def test_linear_algebra_in_jax():
    jax = framework("jax")
    jnp = jax.numpy
    vectors = jax.grad(lambda m: (jnp.linalg.eigh(m)[1] * jnp.arange(4.0).reshape(2, 2)).sum())
    assert "repeated eigenvalues" in diagnose_jax(vectors, jnp.eye(2)).headline
    solved = diagnose_jax(lambda a, b: jnp.linalg.solve(a, b), jnp.ones((2, 2)), jnp.arange(2.0))
    assert "a is singular" in solved.headline


def test_a_solver_whose_inner_products_underflow_in_the_backward_pass():
    jax = framework("jax")
    jnp, size = jax.numpy, 16
    a = 1e8 * (3 * jnp.eye(size) - jnp.eye(size, k=1) - jnp.eye(size, k=-1))

    def loss(b):
        x, _ = jax.scipy.sparse.linalg.cg(lambda u: a @ u, b, M=lambda r: r / 3e8, tol=1e-6)
        return 1e-14 * (x * jnp.linspace(1, 2, size)).sum()

    load = jnp.arange(size) * 10.0
    if jnp.isfinite(jax.grad(loss)(load)).all():
        pytest.skip("this JAX's cg does not break down")
    diagnosis = diagnose_jax(jax.grad(loss), load)
    assert set(diagnosis.causes) >= {"underflow", "division-by-zero"}
    assert "the gradient of cg broke down" in diagnosis.headline


@pytest.mark.parametrize("joined", [False, True])
def test_ctc_counts_the_blanks_between_equal_labels(joined):
    targets = torch.tensor([[1, 2, 3], [2, 2, 3]])

    def loss(scores, targets):
        return F.ctc_loss(scores.log_softmax(-1), targets, (3, 3), (3, 3))

    diagnosis = diagnose(loss, torch.zeros(3, 2, 4), targets.flatten() if joined else targets)
    assert "sample 1" in diagnosis.headline
    assert "it has 3 frames, and its labels need 4" in diagnosis.headline


def test_the_phase_of_a_silent_signal():
    def phase(wave):
        spectrum = torch.fft.rfft(wave)
        return torch.view_as_real(spectrum / spectrum.abs())

    diagnosis = diagnose(phase, torch.tensor([[1.0, 2, 4, 8], [0, 0, 0, 0]]))
    assert "row 1 of wave is all 0" in diagnosis.headline
    assert diagnosis.causes == ["division-by-zero"]


@torch.library.custom_op("loupe_test::scaled_log", mutates_args=())
def scaled_log(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    with np.errstate(all="ignore"):
        return torch.from_numpy(np.log(x.numpy()) * np.exp(y.numpy()))


@pytest.mark.parametrize(
    ("first", "second", "words", "causes"),
    [
        (-2, 1, "a[5] is negative", ["domain"]),
        (2, 200, "b[5] is too large", ["overflow"]),
        (0, 1, "a[5] is 0", ["division-by-zero"]),
    ],
)
def test_probing_finds_the_operand_and_the_element(first, second, words, causes):
    # Other elements are as unusual, but harmless.
    a, b = torch.full((8,), 300.0), torch.tensor([0.0, -30, 0, 20, 0, 0, -1, 0])
    a[5], b[5] = first, second
    diagnosis = diagnose(lambda a, b: scaled_log(a, b).sum(), a, b)
    assert words in diagnosis.headline
    assert "scaled_log" in diagnosis.headline
    assert diagnosis.causes == causes


@torch.library.custom_op("loupe_test::broken", mutates_args=())
def broken(x: torch.Tensor) -> torch.Tensor:
    return torch.full_like(x, math.nan)


def test_probing_claims_nothing_of_an_op_that_always_fails():
    diagnosis = diagnose(lambda x: broken(x), torch.tensor([0.0, -50]))
    assert diagnosis.causes == []
    assert "The evidence ends here" in str(diagnosis)


def test_the_backward_of_an_autograd_function():
    class Root(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(root := x.sqrt())
            return root

        @staticmethod
        def backward(ctx, gradient):
            return gradient / (2 * ctx.saved_tensors[0])

    diagnosis = diagnose(lambda x: torch.autograd.grad(Root.apply(x).sum(), x), matrix([1, 0]))
    assert "singular-gradient" in diagnosis.causes
    assert "x[1] is 0" in diagnosis.headline


def test_one_sample_in_jax():
    jnp = framework("jax").numpy
    diagnosis = diagnose_jax(lambda x: x / (jnp.std(x, ddof=1) + 1e-8), jnp.ones(1))
    assert "std of a single sample" in diagnosis.headline
    assert diagnosis.causes == ["division-by-zero"]


@pytest.mark.parametrize("stray", [True, False])
def test_stray_bits_are_told_from_weights_that_are_merely_huge(stray):
    layer, rng = torch.nn.Linear(8, 8), np.random.default_rng(0)
    bits = rng.integers(2**32, size=(8, 8), dtype=np.uint32).view(np.float32)
    layer.weight.data = torch.tensor(np.nan_to_num(bits)) if stray else layer.weight.data * 1e30
    diagnosis = diagnose(lambda x: layer(x).square(), torch.ones(2, 8))
    assert ("weight looks uninitialised" in diagnosis.headline) == stray
    assert "overflow" in diagnosis.causes


def test_running_statistics_that_a_skipped_step_poisoned():
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    torch.nn.init.constant_(model[0].weight, 4)
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu")

    def step(x):
        with torch.autocast("cpu", torch.float16):
            loss = model(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    diagnosis = diagnose(step, torch.tensor([[1.0, 2], [3, 4], [1, 0], [3e4, 1]]))
    assert diagnosis.causes[0] == "overflow"
    assert "poisoned model.1.running_mean" in diagnosis.headline
    assert "sample 3" in diagnosis.headline
    assert "GradScaler" in str(diagnosis)


def test_a_masked_label_that_spoils_only_the_gradient_of_ctc():
    def step(scores):
        masked = scores.masked_fill(torch.tensor([False, False, False, True]), -math.inf)
        loss = F.ctc_loss(masked.log_softmax(-1), torch.tensor([[1, 2]]), (5,), (2,))
        return torch.autograd.grad(loss, scores)

    diagnosis = diagnose(step, torch.zeros(5, 1, 4, requires_grad=True))
    assert diagnosis.causes == ["indeterminate"]
    assert "the gradient through ctc_loss" in diagnosis.headline
    assert not diagnosis.others


@pytest.mark.parametrize("name", ["_ctc_loss", "_cudnn_ctc_loss"])
def test_every_ctc_kernel_has_the_arguments_that_are_read(name):
    packet = getattr(torch.ops.aten, name)
    for overload in (packet.default, packet.Tensor):
        names = {argument.name for argument in overload._schema.arguments}
        assert names >= {"targets", "input_lengths", "target_lengths"}


@pytest.mark.parametrize("with_loss", [False, True])
def test_a_forward_failure_is_not_called_one_of_the_gradient(with_loss):
    jax = framework("jax")

    def step(a):
        loss, gradient = jax.value_and_grad(lambda a: jax.numpy.linalg.inv(a).sum())(a)
        return (gradient, loss) if with_loss else gradient

    diagnosis = diagnose_jax(step, jax.numpy.ones((3, 3)))
    assert "inv failed, because a is singular" in diagnosis.headline
    assert "singular-gradient" not in diagnosis.causes
    assert not diagnosis.others


def test_a_library_that_answers_inf_for_a_probability_that_underflowed():
    def divergence(p, q):
        return torch.distributions.kl_divergence(
            *(torch.distributions.Categorical(logits=each) for each in (p, q))
        )

    diagnosis = diagnose(divergence, torch.zeros(2), torch.tensor([0.0, -200]))
    assert diagnosis.causes == ["literal", "underflow"]
    assert "underflowed" in diagnosis.headline


def test_silence_is_blamed_and_not_the_ends_of_the_window():
    def step(wave):
        return torch.stft(wave, 8, window=torch.hann_window(8), return_complex=True).abs().log()

    wave = torch.cat([torch.arange(1.0, 12) ** 1.3, torch.zeros(21)])
    headline = diagnose(step, wave).headline
    assert "wave[" in headline
    assert "hann" not in headline
