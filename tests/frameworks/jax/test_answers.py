"""The Inf and NaN with which JAX's own functions answer, and masks that JAX broadcasts."""

import numpy as np
import pytest

from tests.frameworks.jax.test_steps import diagnosed, jax, works_by_hand

PROGRAM = """
from jax.scipy import linalg, special, stats
@jax.jit
def step(params, x):
    def objective(params):
        w = params["w"]
        return -({expression}).mean()
    loss, grads = jax.value_and_grad(objective)(params)
    return {{"w": params["w"] - grads["w"]}}, loss
args = {{"w": jnp.ones(3)}}, jnp.array({x})
"""
ADVISED = {
    "stats.beta.logpdf(x, 2 * w, 3.0)": ([0.5, 1.25, 0.2], "support, because x[1] is 1.25."),
    "stats.dirichlet.logpdf(x, 2 * w)": ([0.25, 0.5, 0.5], "because the sum of x is 1.25."),
    "special.rel_entr(w, x)": ([0.5, 0.0, 0.5], "x[1] is 0"),
    "special.logsumexp(w, b=x)": ([1.0, -3, 1], "its weights b make the sum negative"),
}
MENDED = {
    "-special.ndtri(x * w) ** 2": ([0.5, 1, 0.2], "x * w at [1] is 1", "jnp.clip(x * w, 1e-6"),
    "stats.beta.logpdf(0.3, x * w, 2.0)": ([1.0, -2, 1], "x * w at [1] is −2", "softplus(x * w)"),
    "jnp.log(stats.norm.cdf(x * w))": ([0.0, -20, 1], "underflowed", "stats.norm.logcdf(x * w)"),
    "jax.ops.segment_max(x * w, jnp.array([0, 0, 2]), 3)": (
        [1.0, 2, 3],
        "segment_max gave −Inf at [1], because that segment is empty",
        "an empty segment gives 0",
    ),
    "(x * w).mean(where=x > 9)": ([1.0, 2, 3], "everything was masked out", "jnp.maximum("),
    "jnp.exp((w * x)[None, :, None] - x) * jnp.tri(3)": (
        [99.0, 5, 1],
        "overflowed",
        "jnp.tri(3) != 0",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("expression", ADVISED)
def test_a_function_that_has_no_finite_answer_names_its_argument(expression, tmp_path):
    x, words = ADVISED[expression]
    diagnosis = diagnosed(tmp_path, PROGRAM.format(expression=expression, x=x))
    assert diagnosis.causes == ["domain"] and words in diagnosis.headline
    assert [fix.verified for fix in diagnosis.fixes] == [False]


@pytest.mark.slow
@pytest.mark.parametrize("expression", MENDED)
def test_the_fix_works_as_it_is_printed(expression, tmp_path):
    x, cause, fix = MENDED[expression]
    text = PROGRAM.format(expression=expression, x=x)
    diagnosis = diagnosed(tmp_path, text)
    assert cause in diagnosis.headline and "literal" not in diagnosis.causes
    assert diagnosis.fixes[0].verified and fix in diagnosis.fixes[0].text
    assert works_by_hand(tmp_path, text, diagnosis)


def test_a_segment_of_masked_values_is_not_called_empty(tmp_path):
    pooled = "jax.ops.segment_max(jnp.where(x > 1, x * w, -jnp.inf), jnp.array([0, 1, 1]), 2)"
    assert "empty" not in str(diagnosed(tmp_path, PROGRAM.format(expression=pooled, x=[1.0, 2, 3])))


@pytest.mark.slow
def test_expm_gives_up_on_a_huge_matrix_as_the_diagnosis_says(tmp_path):
    turn = "linalg.expm(jnp.array([[0, 1.0], [-1, 0]]) * x[0] * w[0])"
    diagnosis = diagnosed(tmp_path, PROGRAM.format(expression=turn, x=[1e8]))
    assert "max_squarings" in diagnosis.headline
    matrix = np.array([[0, 1e8], [-1e8, 0]], "float32")
    assert np.isfinite(jax.scipy.linalg.expm(matrix, max_squarings=30)).all()


def test_a_function_of_jax_that_two_lines_call_is_placed_on_each(tmp_path):
    text = """
    def step(x):
        sound = jax.nn.log_softmax(x)
        return sound + jax.nn.log_softmax(jnp.where(x > 9, x, -jnp.inf))
    args = [jnp.ones(3)]
    """
    assert diagnosed(tmp_path, text).source.line == 4
