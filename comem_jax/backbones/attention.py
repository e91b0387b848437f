"""Multi-head attention, for all positions and for one."""

from typing import Any

import jax
import jax.numpy as jnp

from comem_jax.backbones.compute import PLAIN, Compute


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    heads: int,
    causal: bool = False,
    compute: Compute = PLAIN,
) -> jax.Array:
    """Attends from `query` [B, Q, D] over `key` and `value` [B, L, D]."""
    q, k, v = (x.reshape(*x.shape[:2], heads, -1) for x in (query, key, value))
    if compute.fused_attention and q.shape[-1] in range(8, 129, 8):  # the widths that cuDNN takes
        return _attend_with_cudnn(q, k, v, causal, compute).reshape(query.shape)
    # On a CPU, heads-first matrix products beat `jax.nn.dot_product_attention`'s layout.
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    exactness = None if q.dtype == jnp.float32 else "default"  # the backward pass inherits it
    logits = jnp.matmul(q, k.mT, precision=exactness, preferred_element_type=jnp.float32)
    visible = jnp.tri(q.shape[2], dtype=bool) if causal else None
    weights = _softmax(logits * q.shape[-1] ** -0.5, visible)
    mixed = jnp.matmul(
        weights.astype(v.dtype), v, precision=exactness, preferred_element_type=jnp.float32
    )
    return mixed.astype(v.dtype).swapaxes(1, 2).reshape(query.shape)


@jax.custom_jvp
def _softmax(logits: jax.Array, visible: jax.Array | None) -> jax.Array:
    return jax.nn.softmax(logits, where=visible)


@_softmax.defjvp
def _softmax_change(inputs: tuple, changes: tuple) -> tuple[jax.Array, jax.Array]:
    # Written in the result alone, so that the backward pass keeps one array and not three.
    weights = _softmax(*inputs)
    return weights, weights * (changes[0] - (weights * changes[0]).sum(-1, keepdims=True))


def _attend_with_cudnn(
    q: jax.Array, k: jax.Array, v: jax.Array, causal: bool, compute: Compute
) -> jax.Array:
    """Self-attention of [B, L, heads, C]."""
    rows, length = q.shape[:2]
    lengths: dict[str, Any] = {}
    if length % 2:  # JAX refuses the backward pass at odd lengths, such as CLIP's 197 and 77
        q, k, v = (jnp.pad(x, [(0, 0), (0, 1), (0, 0), (0, 0)]) for x in (q, k, v))
        if not causal:
            for name, count in (("query", length + 1), ("key_value", length)):
                lengths[f"{name}_seq_lengths"] = compute.by_rows(jnp.full(rows, count, jnp.int32))
    # cuDNN's rules take each operand's layout as it comes, so all of them must have the same.
    q, k, v = map(compute.by_rows, (q, k, v))
    mixed = jax.nn.dot_product_attention(
        q, k, v, is_causal=causal, implementation="cudnn", **lengths
    )
    return compute.by_rows(mixed)[:, :length]


def attend_once(
    query: jax.Array,
    tokens: jax.Array,
    key_kernel: jax.Array,
    value_kernel: jax.Array,
    value_bias: jax.Array,
    heads: int,
    visible: jax.Array | None = None,
) -> jax.Array:
    """Attends with one query a row, giving float32 [B, D], without making keys and values.

    The key map moves onto the query and the value map onto the weighted mean, which divides the
    work by the width of a head. A key bias adds the same to every logit, so it is not needed.

    Args:
        query, tokens: [B, D], already projected, and [B, L, D].
        key_kernel, value_kernel, value_bias: [D, D], [D, D] and [D].
        visible: [B, L], the tokens that each row's query may see; all of them by default.
    """
    rows, _, width = tokens.shape
    to_keys, to_values = (w.reshape(width, heads, -1) for w in (key_kernel, value_kernel))
    q = query.reshape(rows, heads, -1) * (width // heads) ** -0.5
    probes = jnp.einsum("bhc,dhc->bhd", q, to_keys).astype(tokens.dtype)
    logits = jnp.einsum("bhd,bld->bhl", probes, tokens, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(logits, where=None if visible is None else visible[:, None])
    means = jnp.einsum("bhl,bld->bhd", weights.astype(tokens.dtype), tokens)
    return jnp.einsum("bhd,dhc->bhc", means, to_values).reshape(rows, width) + value_bias
