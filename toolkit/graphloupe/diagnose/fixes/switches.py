"""Fixes that a library has a switch for: an argument of its function, or a setting of its class."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from graphloupe.diagnose.causes.case import Case
from graphloupe.diagnose.fixes.editing import Proposal, is_native, passing, retyping, users
from graphloupe.diagnose.fixes.rewording import NORMALISER
from graphloupe.diagnose.fixes.syntax import Site, is_variable, site_of
from graphloupe.diagnose.wording import naming
from graphloupe.diagnose.wording.printing import atom, typed
from graphloupe.ir.dtypes import FLOAT16
from graphloupe.ir.user_code import is_installed
from graphloupe.record.diagnosis import Cause
from graphloupe.record.edits import RestoredBuffers, Setting
from graphloupe.record.source import Source

_TAKES_EPS = re.compile(
    rf"{NORMALISER.pattern}|normalize|standardize|logit|cosine_?(similarity|distance)"
    r"|pairwise_?distance|(gaussian|poisson)_?nll_?loss",
    re.IGNORECASE,
)
_NEEDS_EPS = {Cause.DIVISION_BY_ZERO, Cause.SINGULAR_GRADIENT, Cause.LOST_CONSTANT}
_IMPRECISE = {Cause.ROUNDING, Cause.UNDERFLOW, Cause.OVERFLOW}
_DEAD_LAYER = (
    "While g and v are both 0, neither gets a gradient: to train that layer from 0, "
    "initialise v as usual and only g to 0."
)


def _via(case: Case) -> str:
    source = case.origin.node.source
    return (source.via if source else None) or ""


def _framework_op(case: Case) -> str:
    """The name of the framework's own op at the origin; for a gradient, of its forward op."""
    node = naming.forward_of(case.recording, case.origin.node)
    return str(case.evidence.whole(node).attrs.get("name", node.op))


def switched(
    case: Case, name: str, value: Any, purpose: str = "", source: Source | None = None
) -> Iterator[Proposal]:
    """Set an option of the class or the function that a line calls: by default, the origin's."""
    source = source or case.origin.node.source
    via = (source.via if source else None) or ""
    text = typed(value) if isinstance(value, float) else repr(value)
    site = site_of(source)
    if site and isinstance(made := getattr(site.code, "func", None), ast.Call):
        site = site.at(made)  # The layer is made where it is called, as in Flax.
    if via[:1].isupper() and not (site and site.callee == via):
        wording = f"Make the {via} with {name}={text}{purpose}."
        setting = Setting(via, name, value)
        yield Proposal(wording, users(source), changes_maths=True, changes=(setting,))
    elif site and isinstance(site.code, ast.Call):
        proposal = passing(case, site, name, text, purpose)
        given = site.keywords.get(name)
        if given is not None and is_installed(site.source.file):
            proposal = as_option(case, proposal, site.at(given), text, purpose)
        yield proposal


def as_option(case: Case, proposal: Proposal, part: Site, value: str, purpose: str) -> Proposal:
    """Word a change to a library's line as a setting, if the line reads it from one."""
    given = _passed_by_module(case, part.text) if part.is_parameter else None
    if _is_attribute((given or part).code):
        option, owner = (given or part).text.removeprefix("self."), (given or part).owner
        text = f"Set {option} = {value} on each {owner}{purpose}."
    elif part.is_parameter:
        text = f"Pass {part.text}={value} to {part.owner}{purpose}."
    else:
        return proposal
    return replace(proposal, text=text, full_text="", in_a_copy=False)


def _is_attribute(code: ast.AST) -> bool:
    return is_variable(code) and ast.unparse(code).startswith("self.")


def _passed_by_module(case: Case, name: str) -> Site | None:
    """The attribute that the running module passes by this keyword, if it passes one."""
    scope = case.origin.node.scope
    sources = dict.fromkeys(
        node.source for node in case.evidence.native.graph if node.scope == scope
    )
    for site in filter(None, map(site_of, sources)):
        for each in ast.walk(site.function):
            if isinstance(each, ast.keyword) and each.arg == name and _is_attribute(each.value):
                return site.at(each.value)
    return None


def library_switch(case: Case) -> Iterator[Proposal]:
    """Use the option that the library has for this very fault."""
    if not is_native(case) or Cause.BAD_INPUT in case.causes:
        return
    op, via = _framework_op(case), _via(case)
    site = site_of(case.origin.node.source)
    called = site and site.callee  # A monitor repeats a method's ops, and not the method.
    if "ctc_loss" in op:
        yield from switched(case, "zero_infinity", True, ", so that such a sample counts as 0")
    elif site and called in ("log_prob", "inv") and _IMPRECISE.intersection(case.causes):
        yield from _cached_transform(case, site)
    elif Cause.ALL_MASKED in case.causes and re.search("nll_loss", op):
        yield from _no_labels(case)
    elif Cause.ALL_MASKED in case.causes and re.search("attention|transformer", via, re.I):
        yield from _finite_mask(case)
    elif re.fullmatch("kl_div|KLDivLoss", via) and _is_all_outside(case):
        yield from switched(case, "log_target", True, ", since its target holds logarithms")
    elif case.trouble and case.trouble.kind == "masked-class":
        purpose, source = ", so that masked classes get no share", case.trouble.node.source
        yield from switched(case, "label_smoothing", 0.0, purpose, source)
    elif called == "kl_divergence" and Cause.LITERAL in case.origin.causes:
        yield from _divergence_from_logits(case)
    elif via == "softmax_cross_entropy" and Cause.INDETERMINATE in case.origin.causes:
        yield from _safe_variant(case)
    elif case.dialect == "jax" and NORMALISER.fullmatch(via) and Cause.CANCELLATION in case.causes:
        found = switched(case, "use_fast_variance", False, ", which subtracts the mean first")
        yield from (replace(each, changes_maths=False) for each in found)


def _is_all_outside(case: Case) -> bool:
    stats = case.evidence.stats(case.origin.node)
    return Cause.DOMAIN in case.origin.causes and stats.nan == stats.size


def _cached_transform(case: Case, site: Site) -> Iterator[Proposal]:
    by_tanh = any(clue.node.op == "tanh" for clue in case.clues)
    made = "Use TanhTransform(cache_size=1)" if by_tanh else "Make the transform with cache_size=1"
    makes_one = any(re.search(rb"\wTransform\(", line) for line in site.file.lines)
    calls = {clue.node.source.via for clue in case.clues if clue.node.source}
    if not (makes_one or by_tanh or calls & {"rsample", "sample"}):
        return  # Only a value that was sampled can be in a cache.
    if not makes_one and site.callee == "log_prob" and is_variable(site.operands[0]):
        name = site.text_of(site.operands[0])  # Its class makes the transform, and has no option.
        cached = f"[t.with_cache() for t in {name}.transforms]"
        made = f"Before you sample, set {name}.transforms = {cached}"
    text = f"{made}: log_prob then reads the value that was sampled, and need not invert it."
    changes = (Setting("Transform", "cache_size", 1),)
    yield Proposal(text, users(case.origin.node.source), changes=changes)


def _divergence_from_logits(case: Case) -> Iterator[Proposal]:
    """Two categorical distributions have finite logits, even where a probability underflows."""
    site = site_of(case.origin.node.source)
    if site is not None and isinstance(site.code, ast.Call) and len(site.code.args) == 2:
        p, q = (atom(site.text_of(each)) for each in site.code.args)
        new = f"({p}.probs * ({p}.logits - {q}.logits)).sum(-1)"
        yield retyping(case, site, new, ", so that no probability that underflowed is read")


def _safe_variant(case: Case) -> Iterator[Proposal]:
    """Call optax's twin of a function, which takes 0 · −Inf to be 0."""
    site = site_of(case.origin.node.source)
    if site is not None and isinstance(site.code, ast.Call) and "." in site.text_of(site.code.func):
        new = site.text.replace(f".{site.callee}", f".safe_{site.callee}", 1)
        yield retyping(case, site, new, ", which takes 0 · −Inf to be 0")


def _no_labels(case: Case) -> Iterator[Proposal]:
    """Sum a loss whose labels may all be ignored, and divide by a count that is at least 1."""
    source, via = case.origin.node.source, _via(case)
    call = site_of(source and source.caller)
    passes_count = (inner := site_of(source)) and inner.can_read("num_items_in_batch")
    if call and passes_count and (labels := call.keywords.get("labels")):
        count = f"({atom(call.text_of(labels))}[..., 1:] != -100).sum().clamp_min(1)"
        yield passing(case, call, "num_items_in_batch", count)
    site = site_of(source)
    if site is None or not isinstance(site.code, ast.Call):
        return
    target = site.code.args[1] if len(site.code.args) > 1 else site.keywords.get("target")
    if target is None:
        return
    node = naming.forward_of(case.recording, case.origin.node)
    ignored = case.evidence.whole(node).attrs.get("settings", {}).get("ignore_index", -100)
    count = f"({atom(site.text_of(target))} != {ignored}).sum().clamp_min(1)"
    if not via[:1].isupper():
        new = site.with_keyword("reduction", '"sum"')
        yield retyping(case, site, f"{new} / {count}", changes_maths=True)
        return
    divided = retyping(case, site, f"{site.text} / {count}", changes_maths=True)
    yield replace(
        divided,
        text=f'Make the {via} with reduction="sum". {divided.text}',
        full_text="",
        changes=(Setting(via, "reduction", "sum"), *divided.changes),
    )


def _finite_mask(case: Case) -> Iterator[Proposal]:
    """Pass a library's attention its mask as floats, since its −Inf is not the user's to edit."""
    site = site_of(case.origin.node.source)
    if site is None:
        return
    hidden = "0.0, -1e4" if _via(case) == "scaled_dot_product_attention" else "-1e4, 0.0"
    for name, mask in site.keywords.items():
        if "mask" in name:
            new = site.with_keyword(name, f"torch.where({site.text_of(mask)}, {hidden})")
            purpose = ", so that a fully masked row stays finite"
            yield retyping(case, site, new, purpose, changes_maths=True)


def fused_attention(case: Case) -> Iterator[Proposal]:
    """Leave the attention that transformers writes out in half precision, for PyTorch's kernel."""
    site = site_of(case.origin.node.source)
    if site is None or site.owner != "eager_attention_forward" or not is_native(case):
        return
    if Cause.OVERFLOW in case.origin.causes and is_installed(site.source.file):
        text = (
            'Call model.set_attn_implementation("sdpa"): that kernel keeps the scores in float32, '
            "and gives a fully masked row 0."
        )
        changes = (Setting("transformers", "attn_implementation", "sdpa"),)
        yield Proposal(text, users(site.source), changes_maths=True, changes=changes)


def library_epsilon(case: Case) -> Iterator[Proposal]:
    """Raise the eps of the library's layer, function or optimizer in which a divisor was 0."""
    if not is_native(case) or not _NEEDS_EPS.intersection(case.causes):
        return
    node, via = case.origin.node, _via(case)
    optimizer, source = naming.optimizer(node.source), users(node.source)
    half = any(clue.node.dtype == FLOAT16 for clue in case.clues if clue.causes)
    eps = 1e-4 if half else 1e-8 if optimizer else 1e-5
    if optimizer:
        setting = Setting("optax" if case.dialect == "jax" else optimizer, "eps", eps)
        text = f"Pass eps={typed(eps)} to {optimizer}."
        yield Proposal(text, source, changes_maths=True, changes=(setting,))
    elif "weight_norm" in _framework_op(case):
        yield _weight_norm(case, 1e-4 if half else 1e-8)
    elif _TAKES_EPS.fullmatch(via):
        yield from switched(case, "eps", eps)
        yield from switched(case, "epsilon", eps) if case.dialect == "jax" else ()
    elif part := _epsilon_of_library(case):
        value = typed(1e-4 if half else 1e-6)
        yield as_option(case, retyping(case, part, value, changes_maths=True), part, value, "")


def _epsilon_of_library(case: Case) -> Site | None:
    """The variable for an epsilon that a library's own line reads, on the way to the origin."""
    behind = (clue for clue in case.clues if case.origin in clue.ancestry()[:3])
    sources = (clue.node.source for clue in behind)
    for site in filter(None, map(site_of, sources)):
        for each in ast.walk(site.code) if is_installed(site.source.file) else ():
            if isinstance(each, ast.expr) and is_variable(each) and "eps" in site.text_of(each):
                return site.at(each)
    return None


def _weight_norm(case: Case, eps: float) -> Proposal:
    node = naming.forward_of(case.recording, case.origin.node)
    dim = case.evidence.whole(node).attrs.get("settings", {}).get("dim", 0)
    text = (
        "Add an epsilon to the norm. weight_norm has none, so in its place register a "
        "parametrization whose forward(g, v) returns "
        f"g * v / (torch.norm_except_dim(v, 2, {dim}) + {typed(eps)})."
    )
    changes = (Setting("weight_norm", "eps", eps),)
    source = users(node.source)
    return Proposal(text, source, changes_maths=True, changes=changes, warning=_DEAD_LAYER)


def restored_statistics(case: Case) -> Iterator[Proposal]:
    """Take back what a skipped step did to running statistics, which no scaler protects."""
    if case.trouble is None or case.trouble.kind != "poisoned-statistics":
        return
    if not case.trouble.facts.get("scaled"):
        return
    text = (
        "Restore the running statistics when the step is skipped. Before the forward pass, "
        "saved = [b.clone() for b in model.buffers()]; after scaler.update(), if the loss is not "
        "finite, copy each back with b.copy_(old)."
    )
    source = users(case.origin.node.source)
    yield Proposal(text, source, changes=(RestoredBuffers(),), keeps_loss=True)
