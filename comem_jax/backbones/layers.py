"""The transformer that CLIP and SigLIP share. Attribute names follow the checkpoints'."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": partial(jax.nn.gelu, approximate=True),
    "gelu_pytorch_tanh": partial(jax.nn.gelu, approximate=True),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
}


@dataclass(frozen=True)
class TowerShape:
    """The sizes of one tower's transformer."""

    width: int
    depth: int
    heads: int
    mlp_width: int
    activation: str
    epsilon: float


@dataclass(frozen=True)
class ModelShape:
    """The sizes of a dual encoder."""

    image: TowerShape
    text: TowerShape
    image_size: int
    patch_size: int
    vocabulary: int
    context: int
    embedding_width: int
    end_token: int | None  # None: the highest id in each row ends it

    @property
    def patches(self) -> int:
        return (self.image_size // self.patch_size) ** 2

    @property
    def regions(self) -> int:
        """Patches are averaged into a grid of at most 8 x 8, to save cache and verifier time."""
        side = self.image_size // self.patch_size
        return math.ceil(side / math.ceil(side / 8)) ** 2


def layer_norm(shape: TowerShape, rngs: nnx.Rngs) -> nnx.LayerNorm:
    # The fast variance loses digits on the few very large activations of a trained tower.
    return nnx.LayerNorm(shape.width, epsilon=shape.epsilon, use_fast_variance=False, rngs=rngs)


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, heads: int, causal: bool = False
) -> jax.Array:
    """Multi-head attention of `query` [B, Q, D] over `key` and `value` [B, L, D]."""
    # On a CPU, heads-first matrix products beat `jax.nn.dot_product_attention`'s layout.
    q, k, v = (x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2) for x in (query, key, value))
    logits = q @ k.swapaxes(2, 3) * q.shape[-1] ** -0.5
    visible = jnp.tri(q.shape[2], dtype=bool) if causal else None
    return (jax.nn.softmax(logits, where=visible) @ v).swapaxes(1, 2).reshape(query.shape)


class Mlp(nnx.Module):
    def __init__(self, shape: TowerShape, rngs: nnx.Rngs) -> None:
        self.activation = shape.activation
        self.fc1 = nnx.Linear(shape.width, shape.mlp_width, rngs=rngs)
        self.fc2 = nnx.Linear(shape.mlp_width, shape.width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.fc2(ACTIVATIONS[self.activation](self.fc1(x)))


class SelfAttention(nnx.Module):
    def __init__(self, shape: TowerShape, causal: bool, rngs: nnx.Rngs) -> None:
        self.heads, self.causal = shape.heads, causal
        self.q_proj = nnx.Linear(shape.width, shape.width, rngs=rngs)
        self.k_proj = nnx.Linear(shape.width, shape.width, rngs=rngs)
        self.v_proj = nnx.Linear(shape.width, shape.width, rngs=rngs)
        self.out_proj = nnx.Linear(shape.width, shape.width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        mixed = attend(self.q_proj(x), self.k_proj(x), self.v_proj(x), self.heads, self.causal)
        return self.out_proj(mixed)


class Block(nnx.Module):
    def __init__(self, shape: TowerShape, causal: bool, rngs: nnx.Rngs) -> None:
        self.layer_norm1 = layer_norm(shape, rngs)
        self.self_attn = SelfAttention(shape, causal, rngs)
        self.layer_norm2 = layer_norm(shape, rngs)
        self.mlp = Mlp(shape, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.self_attn(self.layer_norm1(x))
        return x + self.mlp(self.layer_norm2(x))


class Encoder(nnx.Module):
    """Blocks stacked on a leading axis and scanned, so depth costs no compile time."""

    def __init__(self, shape: TowerShape, causal: bool, rngs: nnx.Rngs) -> None:
        keys = jax.random.split(rngs.params(), shape.depth)
        self.layers = nnx.vmap(lambda key: Block(shape, causal, nnx.Rngs(key)))(keys)

    def __call__(self, x: jax.Array) -> jax.Array:
        block, stacked = nnx.split(self.layers)
        return jax.lax.scan(lambda x, layer: (nnx.merge(block, layer)(x), None), x, stacked)[0]


class PatchEmbeddings(nnx.Module):
    """Pixels [B, S, S, 3] to tokens [B, P, D], after a class token if there is one."""

    def __init__(self, shape: ModelShape, class_token: bool, rngs: nnx.Rngs) -> None:
        width, patch = shape.image.width, (shape.patch_size, shape.patch_size)
        self.patch_embedding = nnx.Conv(
            3, width, patch, strides=patch, padding="VALID", use_bias=not class_token, rngs=rngs
        )
        self.class_embedding = nnx.Param(jnp.zeros(width)) if class_token else None
        self.position_embedding = nnx.Embed(shape.patches + class_token, width, rngs=rngs)

    def __call__(self, pixels: jax.Array) -> jax.Array:
        grid = self.patch_embedding(pixels)
        tokens = grid.reshape(len(grid), -1, grid.shape[-1])
        if self.class_embedding is not None:
            first = jnp.broadcast_to(self.class_embedding[...], tokens[:, :1].shape)
            tokens = jnp.concatenate([first, tokens], axis=1)
        return tokens + self.position_embedding.embedding[...]


class TokenEmbeddings(nnx.Module):
    """Token ids [B, L] to vectors [B, L, D]."""

    def __init__(self, shape: ModelShape, rngs: nnx.Rngs) -> None:
        self.token_embedding = nnx.Embed(shape.vocabulary, shape.text.width, rngs=rngs)
        self.position_embedding = nnx.Embed(shape.context, shape.text.width, rngs=rngs)

    def __call__(self, ids: jax.Array) -> jax.Array:
        return self.token_embedding(ids) + self.position_embedding.embedding[: ids.shape[1]]


class TextTransformer(nnx.Module):
    """Token ids [B, L] to normalised states [B, L, D]. Each family pools them its own way."""

    def __init__(self, shape: ModelShape, causal: bool, rngs: nnx.Rngs) -> None:
        self.embeddings = TokenEmbeddings(shape, rngs)
        self.encoder = Encoder(shape.text, causal, rngs)
        self.final_layer_norm = layer_norm(shape.text, rngs)

    def states(self, ids: jax.Array) -> jax.Array:
        return self.final_layer_norm(self.encoder(self.embeddings(ids)))
