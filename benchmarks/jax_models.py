"""GPT-2, Llama and ResNet-50 in plain JAX and optax, each with a small faulty layer halfway up."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

TOKENS, IMAGES = (2, 256), (8, 224, 224, 3)
_HEAD = 64
_random = np.random.default_rng(0)


class Model(NamedTuple):
    params: Any
    loss: Callable[..., Any]
    """Of the parameters, the batch, and the layer to put halfway up."""
    batch: Any


def _normal(*shape: int, scale: float = 0.02) -> Any:
    return jnp.asarray(scale * _random.standard_normal(shape, np.float32))


def _next_token_loss(logits: Any, ids: Any) -> Any:
    return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], ids[:, 1:]).mean()


def _stack(blocks: Any, block: Callable[..., Any], x: Any, middle: Callable[..., Any]) -> Any:
    for number, params in enumerate(blocks):
        with jax.named_scope(f"h{number}"):
            x = block(params, x)
            x = middle(x) if number == len(blocks) // 2 else x
    return x


def gpt2(layers: int = 12, width: int = 768, vocabulary: int = 50_257) -> Model:
    def block(params: Any, x: Any) -> Any:
        with jax.named_scope("attention"):
            joined = (jax.nn.standardize(x) * params["gains"][0]) @ params["qkv"]
            q, k, v = jnp.split(joined.reshape(*x.shape[:2], -1, _HEAD), 3, axis=2)
            mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
            x = x + mixed.reshape(x.shape) @ params["out"]
        with jax.named_scope("mlp"):
            hidden = (jax.nn.standardize(x) * params["gains"][1]) @ params["up"]
            return x + jax.nn.gelu(hidden) @ params["down"]

    def loss(params: Any, ids: Any, middle: Callable[..., Any]) -> Any:
        x = _stack(params["h"], block, params["tokens"][ids] + params["places"], middle)
        return _next_token_loss(jax.nn.standardize(x) @ params["tokens"].T, ids)

    def weights() -> dict[str, Any]:
        shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
        found = {name: _normal(a * width, b * width) for name, (a, b) in shapes.items()}
        return found | {"gains": jnp.ones((2, width))}

    params = {"tokens": _normal(vocabulary, width), "places": _normal(TOKENS[1], width)}
    ids = jnp.asarray(_random.integers(vocabulary, size=TOKENS))
    return Model(params | {"h": [weights() for _ in range(layers)]}, loss, ids)


def llama(layers: int = 12, width: int = 768, vocabulary: int = 16_000) -> Model:
    def norm(x: Any, gain: Any) -> Any:
        return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6) * gain

    def turned(x: Any) -> Any:
        speeds = 10_000 ** -jnp.linspace(0, 1, _HEAD // 2, endpoint=False)
        angles = (jnp.arange(x.shape[1])[:, None] * speeds)[:, None]
        cos, sin, (first, second) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    def block(params: Any, x: Any) -> Any:
        with jax.named_scope("attention"):
            h = norm(x, params["first gain"])
            q, k, v = ((h @ params[name]).reshape(*x.shape[:2], -1, _HEAD) for name in "qkv")
            mixed = jax.nn.dot_product_attention(turned(q), turned(k), v, is_causal=True)
            x = x + mixed.reshape(x.shape) @ params["out"]
        with jax.named_scope("mlp"):
            h = norm(x, params["second gain"])
            return x + (jax.nn.silu(h @ params["gate"]) * (h @ params["up"])) @ params["down"]

    def loss(params: Any, ids: Any, middle: Callable[..., Any]) -> Any:
        x = _stack(params["h"], block, params["tokens"][ids], middle)
        return _next_token_loss(norm(x, params["gain"]) @ params["head"], ids)

    def weights() -> dict[str, Any]:
        shared, inner = width // 3, 8 * width // 3
        outputs = {"q": width, "k": shared, "v": shared, "out": width, "gate": inner, "up": inner}
        found = {name: _normal(width, size) for name, size in outputs.items()}
        gains = {name: jnp.ones(width) for name in ("first gain", "second gain")}
        return found | gains | {"down": _normal(inner, width)}

    params = {"tokens": _normal(vocabulary, width), "head": _normal(width, vocabulary)}
    params |= {"gain": jnp.ones(width), "h": [weights() for _ in range(layers)]}
    return Model(params, loss, jnp.asarray(_random.integers(vocabulary, size=TOKENS)))


def resnet() -> Model:
    def layer(params: Any, x: Any, stride: int = 1) -> Any:
        layout = ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(
            x, params["kernel"], (stride, stride), "SAME", dimension_numbers=layout
        )
        return jax.nn.standardize(x, (0, 1, 2)) * params["gain"] + params["bias"]

    def block(params: Any, x: Any) -> Any:
        stride = 2 if "skip" in params and x.shape[-1] > 64 else 1
        h = jax.nn.relu(layer(params["inner"], jax.nn.relu(layer(params["first"], x)), stride))
        skip = layer(params["skip"], x, stride) if "skip" in params else x
        return jax.nn.relu(layer(params["last"], h) + skip)

    def loss(params: Any, batch: Any, middle: Callable[..., Any]) -> Any:
        x, window = jax.nn.relu(layer(params["stem"], batch[0], 2)), (1, 3, 3, 1)
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, (1, 2, 2, 1), "SAME")
        logits = _stack(params["h"], block, x, middle).mean((1, 2)) @ params["head"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    def weights(size: int, inputs: int, outputs: int) -> dict[str, Any]:
        kernel = _normal(size, size, inputs, outputs, scale=(2 / (size * size * inputs)) ** 0.5)
        return {"kernel": kernel, "gain": jnp.ones(outputs), "bias": jnp.zeros(outputs)}

    blocks, inputs = [], 64
    for width in np.repeat([64, 128, 256, 512], [3, 4, 6, 3]).tolist():
        found = {"first": weights(1, inputs, width), "inner": weights(3, width, width)}
        skip = {"skip": weights(1, inputs, 4 * width)} if inputs != 4 * width else {}
        blocks.append(found | skip | {"last": weights(1, width, 4 * width)})
        inputs = 4 * width
    params = {"stem": weights(7, 3, 64), "h": blocks, "head": _normal(inputs, 1000)}
    return Model(params, loss, (_normal(*IMAGES, scale=1), jnp.arange(IMAGES[0])))


def _faulty(x: Any, gains: Any, keep: Any, fault: str) -> Any:
    """Once `keep` silences a sample, it goes wrong in the chosen pass."""
    x = x * gains[0]  # The second gain never gets a gradient.
    power = jnp.square(x * keep.reshape(-1, *[1] * (x.ndim - 1))).mean(-1, keepdims=True)
    if fault == "forward":
        return x + x * (power / power.mean(1, keepdims=True))  # forward
    return x + jnp.sqrt(power) if fault == "backward" else x  # backward


def training(model: Model, fault: str = "") -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """A step `(params, state, batch, keep) -> (params, state, loss)`, and its first arguments."""
    optimizer = optax.adamw(1e-4, eps=0.0 if fault == "update" else 1e-8)

    def loss_of(params: Any, batch: Any, keep: Any) -> Any:
        return model.loss(params, batch, lambda x: _faulty(x, params["gains"], keep, fault))

    def step(params: Any, state: Any, batch: Any, keep: Any) -> Any:
        loss, gradients = jax.value_and_grad(loss_of)(params, batch, keep)
        updates, state = optimizer.update(gradients, state, params)  # update
        return optax.apply_updates(params, updates), state, loss

    params = model.params | {"gains": jnp.ones(2)}
    keep = jnp.ones(len(jax.tree.leaves(model.batch)[0]))
    return step, (params, optimizer.init(params), model.batch, keep)
