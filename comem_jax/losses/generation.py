"""How far one subgraph's generated features lie from its anchors (Eq. 10 and 11).

Throughout, `samples` is [S, D], `anchors` is [A, D] and `mask` is [A]. Distances are relative
to the anchors' own scale, since features at the cut are not unit vectors.
"""

import jax
import jax.numpy as jnp
import optax

from comem_jax.common.records import Array
from comem_jax.losses.masking import masked_mean

TINY = 1e-12
HULL_ITERATIONS = 50


def relation_mmd(
    samples: Array,
    anchors: Array,
    mask: Array,
    sample_relations: Array | None,
    anchor_relations: Array | None,
    relation_weight: float,
) -> jax.Array:
    """Squared MMD under the relation-aware kernel (Eq. 10).

        k(u, v) = exp(-|u - v|^2 / eta - relation_weight * |Phi(u) - Phi(v)|^2 / eta_Phi)

    Each bandwidth is the median squared distance between anchors. A sample is never compared with
    itself: with few samples that bias would shrink the generator's spread. So S must be at least 2,
    and the estimate can fall a little below 0.

    Args:
        sample_relations, anchor_relations: [S, E] and [A, E], the projection Phi. None for both
            gives the plain RBF kernel, as a `relation_weight` of 0 does, but at no cost.
    """
    count = len(samples)
    exponent = -_relative_distances(samples, anchors, mask)
    if sample_relations is not None and anchor_relations is not None:
        exponent -= relation_weight * _relative_distances(sample_relations, anchor_relations, mask)
    kernel = jnp.exp(exponent)
    among_samples = masked_mean(kernel[:count, :count], ~jnp.eye(count, dtype=bool))
    among_anchors = masked_mean(kernel[count:, count:], mask[:, None] & mask[None])
    across = masked_mean(kernel[:count, count:], mask[None])
    return jnp.where(mask.any(), among_samples + among_anchors - 2 * across, 0)


def sinkhorn_divergence(samples: Array, anchors: Array, mask: Array) -> jax.Array:
    """The debiased Sinkhorn divergence, an alternative to Eq. 10.

    The cost is the squared distance over the median one between anchors; epsilon is 0.1.
    """
    from ott.geometry.pointcloud import PointCloud  # slow to import, and off by default
    from ott.tools.sinkhorn_divergence import sinkhorn_divergence as divergence

    anchors = jnp.where(mask[:, None], anchors, 0)
    centre, unit = masked_mean(anchors, mask[:, None], 0), jnp.sqrt(_bandwidth(anchors, mask))
    used = jnp.logical_or(mask, ~mask.any())  # the solver needs some mass even in an empty subgraph
    value, _ = divergence(
        PointCloud,
        jnp.where(mask.any(), (samples - centre) / unit, 0),
        jnp.where(mask[:, None], (anchors - centre) / unit, 0),
        b=used / jnp.sum(used),
        epsilon=0.1,
        solve_kwargs={"min_iterations": 100, "max_iterations": 100},
    )
    return jnp.where(mask.any(), value, 0)


def hull_distance(samples: Array, anchors: Array, mask: Array) -> jax.Array:
    """Each sample's distance [S] to the anchors' convex hull, over the anchors' typical norm.

    The nearest point is found by accelerated projected gradient on the simplex, and is then held
    constant, which gives the exact gradient at the optimum.
    """
    centre = masked_mean(anchors, mask[:, None], 0)
    corners, points = jnp.where(mask[:, None], anchors - centre, 0), samples - centre
    gram, pull = jax.lax.stop_gradient((corners @ corners.T, points @ corners.T))
    rate = 1 / (jnp.linalg.norm(gram) + TINY)  # the Frobenius norm bounds the curvature

    def improve(step: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        weights, previous = carry
        ahead = weights + step / (step + 3) * (weights - previous)
        moved = jnp.where(mask, ahead - rate * (ahead @ gram - pull), -1e4)
        return jax.vmap(optax.projections.projection_simplex)(moved), weights

    start = jnp.broadcast_to(mask / jnp.maximum(mask.sum(), 1), pull.shape)
    weights, _ = jax.lax.fori_loop(0, HULL_ITERATIONS, improve, (start, start))
    gap = jnp.square(points - weights @ corners).sum(-1)
    return jnp.where(mask.any(), jnp.sqrt(gap / _mean_square_norm(anchors, mask) + TINY), 0)


def support_hull(distances: Array, mask: Array, margin: float) -> jax.Array:
    """Eq. 11: the mean excess of `hull_distance`s over `margin`, where `mask` is True."""
    return masked_mean(jax.nn.relu(distances - margin), mask)


def relative_error(predicted: Array, real: Array, mask: Array) -> jax.Array:
    """The mean squared distance between features [..., D], over that of the `real` ones from 0."""
    return masked_mean(jnp.square(predicted - real).sum(-1), mask) / _mean_square_norm(real, mask)


def _square_distances(points: Array) -> jax.Array:
    gram = points @ points.T
    norms = jnp.diagonal(gram)
    return jax.nn.relu(norms[:, None] + norms[None] - 2 * gram)


def _mean_square_norm(anchors: Array, mask: Array) -> jax.Array:
    norm = masked_mean(jnp.square(anchors).sum(-1), mask)
    return jax.lax.stop_gradient(jnp.where(norm > 0, norm, 1))


def _bandwidth(anchors: Array, mask: Array) -> jax.Array:
    """The median heuristic, with a floor for a subgraph whose anchors all coincide."""
    pairs = mask[:, None] & mask[None] & ~jnp.eye(len(mask), dtype=bool)
    distances = _square_distances(jax.lax.stop_gradient(anchors))
    median = jnp.nanmedian(jnp.where(pairs, distances, jnp.nan))
    return jnp.fmax(median, 1e-3 * _mean_square_norm(anchors, mask))


def _relative_distances(samples: Array, anchors: Array, mask: Array) -> jax.Array:
    points = jnp.concatenate([samples, jnp.where(mask[:, None], anchors, 0)])
    return _square_distances(points) / _bandwidth(anchors, mask)
