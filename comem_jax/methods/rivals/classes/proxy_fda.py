"""Proxy-based Feature Distribution Alignment (Huang et al., 2025)."""

from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.lax import stop_gradient

from comem_jax.common.records import Array
from comem_jax.data.examples import CLASSIFICATION
from comem_jax.losses import masked_mean
from comem_jax.losses.masking import masked_softmax
from comem_jax.methods.base import Scalars, Step
from comem_jax.methods.rivals.shared.base import Rival
from comem_jax.methods.rivals.shared.vectors import unit
from comem_jax.model import Model, Params
from comem_jax.model.mlp import random_weights

_PROXIES, _KEY_WIDTH = 4, 4  # on each side of each image


class Settings(NamedTuple):
    alignment: float = 1.0
    proxies: float = 1.0  # the generator's own loss
    neighbours: Annotated[int, "above 0"] = 8
    temperature: Annotated[float, "above 0"] = 0.1


class ProxyGenerator(nnx.Module):
    """Attention with which each image pools some others into a few synthetic ones."""

    def __init__(self, width: int, rng: np.random.Generator) -> None:
        self.query, self.key = (random_weights(rng, _PROXIES, width, _KEY_WIDTH) for _ in "qk")

    def __call__(self, images: jax.Array, among: jax.Array) -> jax.Array:
        """[N, P, N] each proxy's share of each of the `images` [N, J] that are `among` [N, N]."""
        queries, keys = (images @ weights[...] for weights in (self.query, self.key))
        logits = images.shape[1] * jnp.einsum("pnd,pmd->npm", queries, keys)
        return masked_softmax(logits, among[:, None])


class ProxyFDA(Rival):
    """Keeps each image nearer to its pretrained neighbours, and their proxies, than to others."""

    settings = Settings()
    kinds, term_names, acts_on_first_task = (CLASSIFICATION,), ("alignment", "proxies"), True

    def networks(self, rng: np.random.Generator) -> Params:
        return {"proxies": ProxyGenerator(self.shape.embedding_width, rng)}

    def carry(self, start: Params) -> Any:
        tunable = self.pretrained.encoder.tunable
        return Model(self.pretrained.model.heads, tunable.initial if tunable else None).params

    def terms(self, step: Step) -> tuple[Scalars, Scalars]:
        pretrained, mask = Model.of(step.carried), step.pairs.mask
        old = pretrained.heads.embed_images(step.encode(pretrained, step.pairs).images)
        new, tau = step.student.heads.embed_images(step.pairs.images), self.settings.temperature
        likeness, fixed = old @ old.T, stop_gradient(new)
        near, far, edge = neighbourhoods(likeness, mask, self.settings.neighbours)

        # An image's real others come first, and then the proxies of each side.
        signed, cosines, counted = [jnp.where(near, 1, -1) * likeness], [new @ new.T], [near | far]
        of_generator = jnp.zeros(())
        for sign, side in ((1, near), (-1, far)):
            shares, has_any = step.params["proxies"](fixed, side), side.any(axis=1)
            signed.append(sign * jnp.einsum("npm,nm->np", stop_gradient(shares), likeness))
            cosines.append(jnp.einsum("npj,nj->np", unit(stop_gradient(shares) @ new), new))
            counted.append(jnp.broadcast_to(has_any[:, None], cosines[-1].shape))
            losses = _proxy_losses(unit(shares @ fixed), fixed, side, near | far, tau)
            of_generator += masked_mean(losses, has_any)
        misses = jax.nn.softplus(jnp.hstack(signed) * (edge - jnp.hstack(cosines)) / tau)
        return {"alignment": masked_mean(misses, jnp.hstack(counted)), "proxies": of_generator}, {}


def neighbourhoods(likeness: jax.Array, mask: Array, count: int) -> tuple[jax.Array, ...]:
    """Each image's nearest others [N, N], the rest, and the cosine [N, 1] of the last near one."""
    others = ~jnp.eye(len(mask), dtype=bool) & mask & mask[:, None]
    edge = jax.lax.top_k(jnp.where(others, likeness, -1), min(count, len(mask)))[0][:, -1:]
    return others & (likeness >= edge), others & (likeness < edge), edge


def _proxy_losses(
    proxies: jax.Array, images: jax.Array, side: jax.Array, others: jax.Array, tau: float
) -> jax.Array:
    """[N] the `proxies` [N, P, J] are to lie among the images of their side, and apart."""
    chances = masked_softmax(proxies @ images.T / tau, others[:, None])
    astray = -jnp.log((chances * side[:, None]).sum(axis=2) + 1e-12).mean(axis=1)
    return astray + jax.nn.relu(1 - jnp.sqrt(proxies.var(axis=1).sum(axis=1) + 1e-6))
