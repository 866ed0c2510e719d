"""A card's own kernels, imitated on the CPU.

PyTorch's meta kernel gives each result its shape, dtype and strides. All of that memory is first
filled with the worst that it could hold, and then plain CPU ops fill in what the kernel promises.
"""

import contextlib
import math

from tests.support.torch_calls import torch

aten = torch.ops.aten


def named(op, args, options):
    arguments = op._schema.arguments
    defaults = {each.name: each.default_value for each in arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | options


def spoilt_results(op, args, options):
    """What the meta kernel returns, in real memory that is full of NaN."""
    from torch.utils._pytree import tree_map_only

    def real(like):
        tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)
        tensor.untyped_storage().fill_(255)
        return tensor

    args, options = tree_map_only(torch.Tensor, lambda each: each.to("meta"), (args, options))
    return list(tree_map_only(torch.Tensor, real, op(*args, **options)))


def _weights(given, seed):
    """The scores, what dropout multiplies the weights by, and the scale."""
    query, key, chance = given["query"].float(), given["key"].float(), given["dropout_p"]
    scale = given["scale"] or query.shape[-1] ** -0.5
    scores = query @ key.mT * scale
    if given.get("attn_bias") is not None:
        scores = scores + given["attn_bias"]
    if given["is_causal"]:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1) > 0, -math.inf)
    draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(seed))
    return scores, (draws >= chance) / (1 - chance), scale


def _words(seed):
    return seed.view(-1).view(torch.int64)


def attention(op, results, given):
    seed = int(torch.randint(2**31, ())) if given["dropout_p"] else 0
    scores, factors, _ = _weights(given, seed)
    results[0].copy_((scores.softmax(-1) * factors) @ given["value"].float())
    if results[1] is not None and results[1].numel():  # Its padding stays as it is.
        results[1].flatten(2)[..., : scores.shape[2]] = scores.logsumexp(-1)
    if seed:
        _words(results[2 if "efficient" in op.name() else 6])[0] = seed


def attention_gradient(_op, results, given):
    seed = int(_words(given["philox_seed"])[0]) if given["dropout_p"] else 0
    scores, factors, scale = _weights(given, seed)
    g, query, key, value = (each.float() for each in list(given.values())[:4])
    weights = (scores - given["logsumexp"].flatten(2)[..., : scores.shape[2], None]).exp()
    by_scores = aten._softmax_backward_data(g @ value.mT * factors, weights, -1, g.dtype)
    found = by_scores @ key * scale, by_scores.mT @ query * scale, (weights * factors).mT @ g
    for result, values in zip(results, (*found, by_scores), strict=False):
        if result is not None:
            result.copy_(values)


def batch_norm(_op, results, given):
    for result, values in zip(results, aten.native_batch_norm(*given.values()), strict=False):
        if result.numel():
            result.copy_(values)


def batch_norm_gradient(_op, results, given):
    x, g, *rest, eps, _reserve = given.values()
    found = aten.native_batch_norm_backward(g, x, *rest, True, eps, [True] * 3)
    for result, values in zip(results, found, strict=True):
        result.copy_(values)


def ctc(log_probs, targets, frames, lengths, blank, _deterministic, zero_infinity):
    """cuDNN returns the gradient with the loss. It has no meta kernel."""
    given = log_probs, targets.long(), frames, lengths
    loss, alphas = aten._ctc_loss(*given, blank, zero_infinity)
    ones = torch.ones_like(loss)
    return loss, aten._ctc_loss_backward(ones, *given, loss, alphas, blank, zero_infinity)


ATTENTIONS = [f"_scaled_dot_product_{name}_attention" for name in ("flash", "efficient", "cudnn")]
_FILLERS = {
    **dict.fromkeys(ATTENTIONS, attention),
    **{f"{name}_backward": attention_gradient for name in ATTENTIONS},
    "cudnn_batch_norm": batch_norm,
    "cudnn_batch_norm_backward": batch_norm_gradient,
}


def _kernel(name):
    op = getattr(aten, name).default

    def run(*args, **options):
        results = spoilt_results(op, args, options)
        _FILLERS[name](op, results, named(op, args, options))
        return tuple(results)

    return run


@contextlib.contextmanager
def registered():
    library = torch.library.Library("aten", "IMPL")
    try:
        for name in _FILLERS:
            library.impl(name, _kernel(name), "CPU")
        library.impl("_cudnn_ctc_loss", ctc, "CPU")
        yield
    finally:
        library._destroy()
