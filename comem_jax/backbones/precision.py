"""Layers with float32 weights, applied in the precision of their input.

Norms and activations are run again in the backward pass, which is faster than keeping their parts.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx


def linear(layer: nnx.Linear, x: jax.Array) -> jax.Array:
    assert layer.bias is not None
    return affine(x, layer.kernel[...], layer.bias[...])


def affine(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    """Maps `x` [..., I] by `kernel` [I, O] and `bias` [O]."""
    if x.dtype == kernel.dtype:
        return x @ kernel + bias
    return _mixed_affine(x.reshape(-1, x.shape[-1]), kernel, bias).reshape(*x.shape[:-1], -1)


@jax.custom_vjp
def _mixed_affine(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    # XLA gives a CPU's matrix units only the products whose result is in float32.
    product = jnp.matmul(x, kernel.astype(x.dtype), preferred_element_type=jnp.float32)
    return (product + bias).astype(x.dtype)


def _mixed_affine_forward(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> tuple:
    return _mixed_affine(x, kernel, bias), (x, kernel.astype(x.dtype))


def _mixed_affine_backward(saved: tuple[jax.Array, jax.Array], gradient: jax.Array) -> tuple:
    # Left to autodiff, these sums over every token of the batch would be taken in 16 bits.
    x, kernel = saved
    for_kernel = jnp.einsum("ni,no->io", x, gradient, preferred_element_type=jnp.float32)
    return gradient @ kernel.T, for_kernel, gradient.sum(0, dtype=jnp.float32)


_mixed_affine.defvjp(_mixed_affine_forward, _mixed_affine_backward)


def normalise(norm: nnx.LayerNorm, x: jax.Array) -> jax.Array:
    """Applies a layer norm to [..., D], with float32 statistics."""
    return jax.checkpoint(lambda norm, x: norm(x).astype(x.dtype))(norm, x)


def activate(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Applies an elementwise `function` in float32."""
    return jax.checkpoint(lambda x: function(x.astype(jnp.float32)).astype(x.dtype))(x)
