"""Reductions that ignore padding, and stay finite when everything is padding."""

import jax
import jax.numpy as jnp

from comem_jax.common.records import RULED_OUT, Array


def is_ruled_out(logits: Array) -> Array:
    """Which logits are `RULED_OUT`, even if they have since been divided by a temperature."""
    return logits < RULED_OUT / 1000


def masked_mean(values: Array, mask: Array, axis: int | None = None) -> jax.Array:
    """The mean of `values` where `mask`, which broadcasts, is True; 0 where it never is."""
    mask = jnp.broadcast_to(mask, values.shape)
    return jnp.where(mask, values, 0).sum(axis) / jnp.maximum(mask.sum(axis), 1)


def masked_log_softmax(logits: Array, mask: Array) -> jax.Array:
    """Log-probabilities over the entries of the last axis where `mask` is True."""
    return jax.nn.log_softmax(jnp.where(mask, logits, RULED_OUT))


def masked_softmax(logits: Array, mask: Array) -> jax.Array:
    """Probabilities over the last axis, exactly 0 where `mask` is False."""
    return jnp.where(mask, jnp.exp(masked_log_softmax(logits, mask)), 0)


def masked_kl(target: Array, logits: Array, mask: Array) -> jax.Array:
    """KL(softmax(target) || softmax(logits)) over the last axis."""
    log_p, log_q = masked_log_softmax(target, mask), masked_log_softmax(logits, mask)
    return jnp.where(mask, jnp.exp(log_p) * (log_p - log_q), 0).sum(-1)
