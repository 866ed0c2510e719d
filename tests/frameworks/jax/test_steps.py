"""Training steps that return only their new state: their causes, their names and their trials."""

import numpy as np
import pytest

import graphloupe as gl
from graphloupe.record.edits import Recast
from tests.support.frameworks import framework
from tests.support.typed_fixes import followed, run

jax = framework("jax")
jnp = jax.numpy
NAMES = {"jax": jax, "jnp": jnp}
STEP = """
def objective(params, x):
    z = params["w"] * x
    {body}
@jax.jit
def step(params, x):
    loss, grads = jax.value_and_grad(objective)(params, x)
    return {returned}
descended = lambda params, grads: jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)
args = {{"w": jnp.ones(4)}}, jnp.array({x})
"""


def program(body, x, returned="descended(params, grads)"):
    return STEP.format(body=body.replace("\n", "\n    "), x=x, returned=returned)


def diagnosed(folder, text):
    names = run(folder, text, NAMES)
    with pytest.raises(gl.NonFiniteError) as caught:
        gl.watch(names["step"])(*names["args"])
    print(caught.value.diagnosis)
    return caught.value.diagnosis


def works_by_hand(folder, text, diagnosis):
    names = run(folder, followed(text, diagnosis), NAMES)
    return all(np.isfinite(each).all() for each in jax.tree.leaves(names["step"](*names["args"])))


def traced(folder, text):
    from graphloupe.frameworks.jax.trace.native import trace_call

    names = run(folder, text, NAMES)
    return trace_call(names["step"], names["args"]), names


@pytest.mark.parametrize(
    ("returned", "titles"),
    [
        ("descended(params, grads), loss", ["the new params['w']", "loss"]),
        ("(loss, grads), loss + 1", ["loss", "grads['w']", "loss + 1"]),
        ("dict(grads)", ["the gradient of params['w']"]),
    ],
)
def test_results_are_named_as_the_step_returns_them(returned, titles, tmp_path):
    trace, _ = traced(tmp_path, program("return z.sum()", [1.0, 2, 3, 4], returned))
    assert trace.titles == titles


def test_the_names_of_a_function_are_not_given_to_the_results_of_its_gradient(tmp_path):
    text = """
    def f(x):
        loss, extra = x.sum(), x * 2
        return loss, extra
    step, args = jax.jit(jax.value_and_grad(f, has_aux=True)), [jnp.ones(3)]
    """
    assert traced(tmp_path, text)[0].titles[2] == "output[1]"


@pytest.mark.parametrize(
    "body",
    ["return (z * z).mean()", "return z.sum() + jnp.sqrt(z.sum())", "return -jnp.log(z @ z)"],
)
def test_a_trial_reads_the_loss_and_the_gradients_that_are_not_returned(body, tmp_path):
    trace, names = traced(tmp_path, program(body, [1.0, 2, 3, 4]))
    loss, grads = jax.value_and_grad(names["objective"])(*names["args"])
    readings = trace.retried([]).readings
    assert readings.loss == pytest.approx(float(loss))
    np.testing.assert_allclose(readings.gradients["params['w']"], grads["w"], rtol=1e-6)


def test_a_trial_reads_gradients_that_a_loop_adds_up(tmp_path):
    text = """
    @jax.jit
    def step(params, xs):
        add = lambda total, x: (total + jax.grad(lambda w: (w * x).sum())(params["w"]), None)
        return {"w": params["w"] - jax.lax.scan(add, jnp.zeros(2), xs)[0] / 3}
    args = {"w": jnp.ones(2)}, jnp.arange(6.0).reshape(3, 2)
    """
    gradients = traced(tmp_path, text)[0].retried([]).readings.gradients
    assert {name: each.tolist() for name, each in gradients.items()} == {"params['w']": [6, 9]}


def test_the_run_in_float64_draws_the_same_random_numbers(tmp_path):
    body = "return (z * jax.random.normal(jax.random.PRNGKey(0), z.shape, z.dtype)).sum()"
    trace, names = traced(tmp_path, program(body, [1.0, 2, 3, 4]))
    wide = trace.retried([Recast("float64")]).readings
    assert wide.loss == pytest.approx(float(names["objective"](*names["args"])), rel=1e-5)


def test_a_bound_that_turns_a_gradient_round_is_not_recommended(tmp_path):
    # The slope at 12 is 2 − 1, and beside a bound it is −1.
    body = "a = jnp.tanh(z)\nreturn (-jnp.log((1 - a) * (1 + a)) - z).sum()"
    diagnosis = diagnosed(tmp_path, program(body, [12.0, 1, 2, 3]))
    assert not any(fix.changes_maths for fix in diagnosis.fixes)
    assert any("turns the gradient of params['w'] round" in note for note in diagnosis.notes)


def test_a_sigmoid_whose_tail_float64_barely_holds_is_found_to_saturate(tmp_path):
    text = program("p = jax.nn.sigmoid(z)\nreturn -jnp.log(1 - p).sum()", [34.0, 1, 2, 3])
    diagnosis = diagnosed(tmp_path, text)
    assert "sigmoid(34) saturated" in str(diagnosis)
    assert "hides" not in diagnosis.headline, "the loss is Inf, though it is not returned"
    assert works_by_hand(tmp_path, text, diagnosis)


def test_a_small_singular_matrix_is_blamed_though_its_determinant_is_a_formula(tmp_path):
    text = program("return jnp.linalg.slogdet(z.reshape(2, 2))[1]", [1.0, 2, 2, 4])
    diagnosis = diagnosed(tmp_path, text)
    assert "z.reshape(2, 2) is singular" in diagnosis.headline
    assert works_by_hand(tmp_path, text, diagnosis)


@pytest.mark.parametrize(
    "matrix", ["z.reshape(2, 2)", pytest.param("jnp.diag(z - 1.5)", marks=pytest.mark.slow)]
)
def test_a_negative_determinant_gets_no_fix_that_hides_its_sign(matrix, tmp_path):
    body = f"m = {matrix}\nreturn jnp.log(jnp.linalg.det(m))"
    diagnosis = diagnosed(tmp_path, program(body, [1.0, 2, 3, 4], "grads, loss"))
    assert "m has a negative determinant" in diagnosis.headline
    assert not any(fix.verified for fix in diagnosis.fixes)
    assert any("rewards the invalid values" in note for note in diagnosis.notes)


def test_a_floor_under_a_root_is_no_reward(tmp_path):
    text = program("return jnp.sqrt(z * z - 1.01).sum()", [1.0, 2, 3, 4])
    assert works_by_hand(tmp_path, text, diagnosed(tmp_path, text))


def test_a_fault_in_a_custom_rule_is_shown_and_mended_on_the_rules_own_line(tmp_path):
    rule = """
length = jax.custom_vjp(lambda v: jnp.sqrt(v @ v))
def backward(v, g):
    return (g * v / jnp.sqrt(v @ v),)
length.defvjp(lambda v: (length(v), v), backward)
"""
    text = program("return length(z)", [0.0, 0, 0, 0]) + rule
    diagnosis = diagnosed(tmp_path, text)
    assert diagnosis.source.text == "return (g * v / jnp.sqrt(v @ v),)"
    assert works_by_hand(tmp_path, text, diagnosis)


def test_what_probing_finds_at_a_pole_is_kept_off_it(tmp_path):
    body = "r = jnp.abs(x)\nreturn z.sum() + jax.pure_callback(surprise, r, r).sum()"
    text = program(body, [1.0, 0, 3, 4], "loss")
    text += "import numpy as np\nsurprise = np.errstate(all='ignore')(lambda v: -np.log(v))"
    assert works_by_hand(tmp_path, text, diagnosed(tmp_path, text))


def test_a_gradient_of_0_is_not_called_a_mask(tmp_path):
    body = "return jnp.maximum(1 - z.sum(), 0)"
    diagnosis = diagnosed(tmp_path, program(body, [1.0, 2, 3, 4], "x / (grads['w'] ** 2).sum()"))
    assert diagnosis.causes == ["division-by-zero"]
    assert "gradient is 0" in diagnosis.headline


@pytest.mark.slow
def test_a_fault_under_pmap_is_found_on_its_own_line(tmp_path):
    text = program("return jnp.log(jax.nn.softmax(z)).sum()", [300.0, 2, 3, 4])
    text += 'step = jax.pmap(step, "devices")\nargs = jax.tree.map(lambda x: x[None], args)'
    diagnosis = diagnosed(tmp_path, text)
    assert diagnosis.source.expression == "jnp.log(jax.nn.softmax(z))"
    assert "underflow" in diagnosis.causes
    assert works_by_hand(tmp_path, text, diagnosis)


def test_a_nan_in_a_batch_that_the_step_fetches_is_bad_data(tmp_path):
    text = program("return z.sum()", [1.0, 2, 3, 4], "loss, descended(params, grads)")
    text += """
import numpy as np
batches, update, args = iter([np.array([1, np.nan, 3, 4], "float32")]), step, args[:1]
def step(params):
    return update(params, next(batches))
"""
    diagnosis = diagnosed(tmp_path, text)
    assert (
        diagnosis.headline == "loss became NaN on call 1: the fetched batch at [1] was already NaN."
    )
    assert not diagnosis.notes
