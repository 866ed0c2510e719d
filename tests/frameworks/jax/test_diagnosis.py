"""Numerical bugs from public reports, written in JAX. A comment marks each origin's line."""

import math
import warnings
from functools import partial

import numpy as np
import pytest

import graphloupe as gl
from tests.support.frameworks import framework

jax, optax = framework("jax"), framework("optax")
jnp, lax = jax.numpy, jax.lax
pytestmark = pytest.mark.filterwarnings("error::graphloupe.MismatchWarning")


def array(values, dtype="float32"):
    return np.array(values, dtype)


def explained(fn, *args, **options):
    diagnosis = gl.explain(gl.from_jax(fn, *args, device="numpy", **options), *args)
    print(diagnosis)
    return diagnosis


def masked_root(x, guard=False):
    root = jnp.sqrt(jnp.where(x > 0, x, 1) if guard else x)  # origin
    return jnp.where(x > 0, root, 0.1 * x).sum()


def distance(p, c, eps=0.0):
    squares = ((p - c) ** 2).sum(1)
    return jnp.sqrt(squares + eps if eps else squares).sum()  # origin


def norms(p, c, eps=0.0):
    return jnp.linalg.norm(p - c + eps if eps else p - c, axis=1).sum()  # origin


def angle(a, b, clip=False):
    cosine = a @ b / (jnp.linalg.norm(a) * jnp.linalg.norm(b))
    return jnp.arccos(jnp.clip(cosine, -1, 1) if clip else cosine)  # origin


def entropy(p, guard=False):
    logs = jnp.log(jnp.where(p > 0, p, 1) if guard else p)  # origin
    return -(p * logs).sum()


def attend(s, keep, fill=-math.inf):
    scores = jnp.where(keep, s, fill)
    return jax.nn.softmax(scores) * keep  # origin


def additive_mask(s, k):
    bias = (1 - k) * -1e9  # origin
    return jax.nn.softmax(s + bias)


def adam_by_hand(g):
    v = 0.001 * g * g
    denominator = jnp.sqrt(v) + 1e-8
    return 0.1 * g / denominator  # origin


def average(x):
    return x.sum() / jnp.ones(x.shape, int).sum().astype(x.dtype)  # origin


def standardise(x, two_pass=False):
    m = x.mean()
    variance = ((x - m) ** 2).mean() if two_pass else jnp.mean(x**2) - m**2
    return (x - m) / jnp.sqrt(variance + 1e-5)  # origin


def naive_softmax(z, shift=False):
    e = jnp.exp(z - z.max() if shift else z)  # origin
    return e / e.sum()


def masked_mean(loss, label, floor=False):
    k = label != -100
    return (loss * k).sum() / (jnp.maximum(k.sum(), 1) if floor else k.sum())  # origin


def harmless_then_real(x, offset=0):
    safe = jnp.where(x > 0, jnp.sqrt(x), 0.0) + offset
    return safe / safe  # origin


def flushed(z, stable=False):
    return jax.nn.log_softmax(z) if stable else jnp.log(jax.nn.softmax(z))  # origin


def widened(fn):
    return lambda *args: fn(*(x.astype("float32") for x in args))


ONES, POINTS = array([1, 1]), (array([[3, 4], [1, 2]]), array([1, 2]))
SCORES = array([[1, 1], [2, 3]]), np.array([[True, True], [False, False]])
HALVES = array([1, 1, 3], "f2"), array([1, 1, 0], "f2")
CASES = [
    (masked_root, [array([9, -4])], "masked-gradient domain", (1,), {"guard": True}),
    (distance, POINTS, "singular-gradient", (1,), {"eps": 1e-12}),
    (norms, POINTS, "singular-gradient", (1,), {"eps": 1e-6}),
    (angle, [ONES, ONES], "domain rounding", (), {"clip": True}),
    (entropy, [array([0.2, 0.8, 0])], "division-by-zero indeterminate", (2,), {"guard": True}),
    (attend, SCORES, "all-masked", (1, 0), {"fill": -1e9}),
    (additive_mask, HALVES, "lost-constant indeterminate", (), None),
    (
        adam_by_hand,
        [array([0.5, 1e-3, 0], "f2")],
        "division-by-zero underflow lost-constant",
        (1,),
        None,
    ),
    (average, [np.full(70_000, 2, "f2")], "overflow", (), None),
    (standardise, [array([1000.1, 1000.2])], "domain cancellation", (), {"two_pass": True}),
    (naive_softmax, [array([1, 95, 3])], "overflow", (1,), {"shift": True}),
    (masked_mean, [ONES, np.full(2, -100)], "all-masked", (), {"floor": True}),
    (harmless_then_real, [array([4, -1])], "division-by-zero", (1,), {"offset": 1}),
    (flushed, [array([95, 0])], "division-by-zero underflow", (1,), {"stable": True}),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].__name__)
def test_the_origin_and_causes_are_found_and_the_fixed_form_is_healthy(case, request):
    fn, args, causes, index, mended = case
    if fn is flushed:
        request.getfixturevalue("xla_on_the_cpu")
    transform = jax.grad if "gradient" in causes else lambda fn: fn
    diagnosis = explained(transform(fn), *args)
    assert diagnosis.origin.source.text.endswith("# origin")
    assert diagnosis.origin.index == index
    assert set(causes.split()) <= set(diagnosis.causes)
    assert any(fix.verified for fix in diagnosis.fixes)
    assert not any("gl." in fix.text for fix in diagnosis.fixes)
    fixed = widened(fn) if mended is None else partial(fn, **mended)
    assert explained(jax.jit(transform(fixed)), *args) is None


def _in_scan(fn):
    def total(x, *rest):
        rows = jnp.stack([abs(x) + 1, x, abs(x) + 2])
        return lax.scan(lambda carry, row: (carry + fn(row, *rest), None), 0.0, rows)[0]

    return total


WRAPPERS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": _in_scan,
    "cond": lambda fn: lambda x, *rest: lax.cond(x.sum() > 0, fn, lambda *_: 0.0, x, *rest),
    "vmap": lambda fn: lambda x, *rest: jax.vmap(lambda row: fn(row, *rest))(x[None]).sum(),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_gradients_are_linked_to_their_forward_lines_through_a_transformation(wrapper):
    masked = explained(jax.grad(WRAPPERS[wrapper](masked_root)), array([9, -4]))
    assert {"masked-gradient", "domain"} <= set(masked.causes)
    assert "singular-gradient" not in masked.causes
    assert masked.origin.phase == "forward"
    singular = explained(jax.value_and_grad(WRAPPERS[wrapper](distance)), *POINTS)
    assert "singular-gradient" in singular.causes
    assert singular.origin.phase == "backward"
    for diagnosis in masked, singular:
        assert diagnosis.origin.source.expression.startswith("jnp.sqrt(")
        assert any(fix.verified for fix in diagnosis.fixes)
        assert diagnosis.origin.iteration == (1 if wrapper == "scan" else None)


@pytest.mark.parametrize(
    ("fn", "at"),
    [(lambda x: jnp.arccos(x), 1), (lambda x: x**0.5, 0), (lambda x: jnp.cbrt(x), 0)],
)
def test_other_singular_gradients(fn, at):
    assert "singular-gradient" in explained(jax.grad(fn), array(at)).causes


def _checkpointed_scan(x):
    step = jax.checkpoint(lambda carry, a: (jnp.linalg.norm(carry * a), None))
    return lax.scan(step, 1.0, x)[0]


@pytest.mark.parametrize("mode", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize("fn", [lambda x: jnp.linalg.norm(x), _checkpointed_scan])
def test_a_loss_that_only_its_own_derivative_reads(fn, mode):
    diagnosis = explained(mode(fn), array([0, 0]))
    assert "sqrt(0) is finite, but its derivative is not" in diagnosis.headline


def test_a_loop_over_powers_is_not_taken_for_a_derivative():
    fn = jax.value_and_grad(lambda x: sum(x**k for k in (3, -1)))
    diagnosis = explained(fn, array(0))
    assert (diagnosis.origin.phase, diagnosis.causes) == ("forward", ["division-by-zero"])


def test_a_pole_of_the_value_is_no_singular_gradient():
    diagnosis = explained(jax.grad(lambda x: jnp.log(x).sum()), array([1, 0]))
    assert diagnosis.causes == ["division-by-zero"]


def test_an_emptied_row_is_named():
    assert "row 1 of keep" in str(explained(attend, *SCORES))


def test_a_bad_input_is_named_by_its_path_even_under_a_mask():
    batch = {"t": array([2, math.nan, 5]), "k": array([1, 0, 1])}
    diagnosis = explained(lambda p, b: (b["k"] * (p - b["t"]) ** 2).sum(), array([1, 1, 1]), batch)
    assert (diagnosis.origin.node.name, diagnosis.origin.index) == ("b['t']", (1,))
    assert diagnosis.causes == ["bad-input"]


def test_a_nan_in_a_captured_array_is_a_bad_input():
    targets = jnp.array([1, math.nan])
    diagnosis = explained(lambda x: (x - targets).sum(), ONES)
    assert (diagnosis.origin.node.name, diagnosis.causes) == ("targets", ["bad-input"])


def test_an_index_out_of_range_that_jax_fills_with_nan_is_traced_to_the_index():
    diagnosis = explained(lambda x, labels: jnp.take(x, labels), ONES, np.array([0, 5]))
    assert any(link.node.name == "labels" and link.value == 5 for link in diagnosis.chain)
    assert "index that is out of range, because labels[1] is 5" in diagnosis.headline


def test_a_true_zero_is_not_called_a_lost_constant():
    def ratio(x, eps=0.0):
        return 1 / (x * 1e-3 + eps)

    assert "lost-constant" not in explained(ratio, array([0], "f2")).causes
    assert "lost-constant" in explained(partial(ratio, eps=1e-9), array([0], "f2")).causes


def test_an_epsilon_in_a_variable_is_recovered_though_jit_has_cached_its_rounding():
    eps = 1e-8
    normalised = jax.jit(lambda x: x / (jnp.linalg.norm(x) + eps))
    x = array([0, 0], "f2")
    assert np.isnan(normalised(x)).all()
    diagnosis = explained(normalised, x)
    assert "lost-constant" in diagnosis.causes
    assert "1e-8" in str(diagnosis)


def test_a_fault_inside_optax_is_on_the_line_of_its_update():
    adam = optax.adam(1e-3, eps=1e-4)

    @jax.jit
    def step(params, state, x):
        gradients = jax.grad(lambda params: (params["w"] * x).sum())(params)
        updates, state = adam.update(gradients, state)
        return optax.apply_updates(params, updates), state

    params = {"w": jnp.ones(2, "float16")}
    args = params, adam.init(params), array([0.5, 300], "f2")
    diagnosis = explained(step, *args)
    assert diagnosis.causes == ["overflow"]
    assert (diagnosis.origin.phase, diagnosis.origin.node.scope) == ("update", "scale_by_adam")
    assert "adam.update" in diagnosis.origin.source.text
    assert any(fix.verified for fix in diagnosis.fixes)


def test_a_faulty_rule_is_blamed():
    @gl.rule("sqrt")
    def faulty(t):
        match t.args:
            case [gl.Tensor("square", [x])]:
                return gl.where(x >= 0, x, math.nan)

    x, options = array([1.5, -2.5]), {"mode": "fast_run", "rules": [faulty], "device": "numpy"}
    with pytest.warns(gl.MismatchWarning, match="faulty"):
        f = gl.from_jax(lambda x: jnp.sqrt(x**2), x, **options)
    assert "rewrite" in gl.explain(f, x).causes
    assert gl.bisect(f, x).verdict == "worse"


def audited(fn, *args):
    return {finding.code for finding in gl.audit(gl.from_jax(fn, *args, device="numpy"), *args)}


def test_audit_finds_what_is_finite_but_wrong():
    def norm(x):
        d = x - x.mean()
        return d / jnp.sqrt((d**2).mean() + 1e-5)

    assert "absorbed-overflow" in audited(norm, array([400, -400, 0, 0], "f2"))
    column, row = array([[1], [2], [3]]), array([1, 2, 4])
    assert "broadcast" in audited(lambda p, t: ((p - t) ** 2).mean(), column, row)
    assert not audited(lambda p, t: ((p[:, 0] - t) ** 2).mean(), column, row)


def test_audit_finds_a_lost_update_of_state_that_is_passed_in_and_returned():
    assert "lost-update" in audited(lambda t: t + 1, jnp.bfloat16(256))
    assert not audited(lambda t: t + 1, jnp.float32(256))


def _healthy():
    draw, adam = partial(np.random.default_rng(0).standard_normal, dtype="f4"), optax.adam(1e-3)

    def mlp(params, state, x, y):
        def loss(params):
            logits = jax.nn.relu(x @ params[0]) @ params[1]
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

        updates, state = adam.update(jax.grad(loss)(params), state)
        return optax.apply_updates(params, updates), state

    def causal(q):
        scores = jnp.where(jnp.tri(5, dtype=bool), q @ q.T, -jnp.inf)
        return jnp.square(jax.nn.softmax(scores) @ q).sum()

    def library(q):
        return jax.nn.dot_product_attention(q, q, q, is_causal=True).sum()

    params = [draw((4, 8)), draw((8, 3))]
    return {
        "mlp": (mlp, params, adam.init(params), draw((16, 4)), np.arange(16) % 3),
        "causal": (jax.value_and_grad(causal), draw((5, 4))),
        "library attention": (jax.value_and_grad(library), draw((1, 5, 2, 4))),
        "masked": (lambda x: jnp.where(x > 0, jnp.sqrt(x), 0.0), array([4, -1])),
        "pairwise": (lambda a, b: abs(a[:, None] - b[None, :]).mean(), draw(3), draw(3)),
    }


@pytest.mark.parametrize("case", ["mlp", "causal", "library attention", "masked", "pairwise"])
def test_a_healthy_program_raises_no_alarm(case):
    fn, *args = _healthy()[case]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        f = gl.from_jax(jax.jit(fn), *args, watch="raise", device="numpy")
        assert gl.explain(f, *args) is None
        assert list(gl.audit(f, *args)) == []
        f(*args)
