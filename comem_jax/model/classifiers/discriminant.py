"""The arithmetic of the prototype classifier, as pure jitted functions.

W is the width of a descriptor, K the number of prototypes, and R that of the spread's directions.
"""

import jax
import jax.numpy as jnp
import numpy as np

from comem_jax.common.records import Array
from comem_jax.devices.compiling import Jitted

FLOOR = 0.2  # of the spread's mean variance, which every direction gets besides
_STEEPNESS, _MOST_BENEFIT = 12.0, 6.0  # in log odds: of the edge of a domain, and of the doubt
_PRIOR_OF_NEW = -np.log(4)  # the log odds that a familiar image is of a class that was not learned
_POINTS_AT_ONCE, _DIRECTIONS_AT_ONCE, _CLASSES_AT_ONCE = 128, 128, 256
_NO_CLASS = -1e30  # the logit of padding


def descriptors(embeddings: np.ndarray, middle: np.ndarray) -> np.ndarray:
    """[N, J + 3 Di] each embedding, and the mean tokens after each inner quarter of the trunk.

    The middle blocks keep what captions never taught the last ones, such as a cell's texture. The
    columns are shuffled in a fixed way, so that any prefix of them samples all four parts.
    """
    depth = middle.shape[1]
    blocks = [middle[:, max(depth * n // 4 - 1, 0)].astype(np.float32) for n in (1, 2, 3)]
    units = [block / np.linalg.norm(block, axis=1, keepdims=True).clip(1e-12) for block in blocks]
    joined = np.concatenate([embeddings, *units], axis=1)
    return joined[
        :, np.argsort(np.arange(joined.shape[1], dtype=np.uint32) * np.uint32(2654435761))
    ]


def whitening_of(directions: np.ndarray) -> jax.Array:
    """[R, W] the U for which I - U^T U is proportional to the inverse of the shared covariance.

    That covariance is V^T V + floor * I, for the `directions` V. Woodbury's identity inverts it
    through a matrix of R by R.
    """
    return _whitening(_padded(directions, _DIRECTIONS_AT_ONCE))


def measured(
    points: np.ndarray, prototypes: np.ndarray, counts: np.ndarray, whitening: Array | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Squared distances [N, K] from `points` [N, W] to `prototypes` [K, W]: plain, and whitened.

    A mean of n images is itself off by 1 / n of an image's variance. The distances are corrected
    for that, so that a class with few images is not taken to be far from everything.
    """
    centre = prototypes.mean(axis=0)  # far from it, float32 would lose the small differences
    whitening = np.zeros((1, len(centre)), np.float32) if whitening is None else whitening
    chunks = (_padded(chunk - centre, _POINTS_AT_ONCE) for chunk in _chunks(points))
    parts = [_distances(chunk, prototypes - centre, whitening) for chunk in chunks]
    plain, whitened = np.concatenate(parts, axis=1)[:, : len(points)] / (1 + 1 / counts)
    return plain, whitened


def mixed(
    prototype_logits: np.ndarray,
    prompt_logits: np.ndarray,
    nearest: np.ndarray,
    trust: np.ndarray,
    remoteness: np.ndarray,
) -> np.ndarray:
    """Log-probabilities [N, C] from the prototypes for familiar images, and else from the prompts.

    Args:
        prototype_logits: [N, C], and -inf for a class that was never learned.
        prompt_logits: [N, C] the pretrained model's.
        nearest: [N, C] whether the class is in the domain that the image is nearest to.
        trust: [N] that domain's trust in its prompts.
        remoteness: [N] the image's distance from that domain, where 1 is its reach.
    """
    count, classes = prompt_logits.shape
    columns = [(0, 0), (0, -classes % _CLASSES_AT_ONCE)]
    tables = [
        np.pad(t, columns, constant_values=_NO_CLASS) for t in (prototype_logits, prompt_logits)
    ]
    inputs = [*tables, np.pad(nearest, columns), trust, remoteness]
    chunks = (np.resize(rows, _POINTS_AT_ONCE) for rows in _chunks(np.arange(count)))
    parts = [_mixed(*(array[rows] for array in inputs)) for rows in chunks]
    return np.concatenate(parts)[:count, :classes]


@Jitted
def _mixed(
    prototype_logits: Array, prompt_logits: Array, nearest: Array, trust: Array, remoteness: Array
) -> jax.Array:
    is_new, prompts = jnp.isneginf(prototype_logits), jax.nn.log_softmax(prompt_logits)
    on_new = jax.nn.logsumexp(prompts, axis=1, where=is_new)

    def mean_evidence(classes: Array) -> jax.Array:
        total = jax.nn.logsumexp(trust[:, None] * prompt_logits, axis=1, where=classes)
        return total - jnp.log(jnp.maximum(classes.sum(axis=1), 1))

    # Even a familiar image may be of a class that was not learned, if trusted prompts say so.
    odds_of_new = (mean_evidence(is_new) - mean_evidence(nearest) + _PRIOR_OF_NEW)[:, None]
    if_familiar = jnp.where(
        is_new,
        jax.nn.log_sigmoid(odds_of_new) + prompts - on_new[:, None],
        jax.nn.log_sigmoid(-odds_of_new) + jax.nn.log_softmax(prototype_logits),
    )
    # An image at the edge counts as familiar where the prompts offer nothing new for it either.
    odds = (_STEEPNESS * (1 - remoteness) + jnp.minimum(-on_new, _MOST_BENEFIT))[:, None]
    return jnp.logaddexp(
        jax.nn.log_sigmoid(odds) + if_familiar, jax.nn.log_sigmoid(-odds) + prompts
    )


@Jitted
def _whitening(directions: Array) -> jax.Array:
    floor = FLOOR * jnp.square(directions).sum() / directions.shape[1] + 1e-12
    gram = directions @ directions.T + floor * jnp.eye(len(directions))
    return jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(gram), directions, lower=True)


@Jitted
def _distances(points: Array, prototypes: Array, whitening: Array) -> jax.Array:
    def squared(first: Array, second: Array) -> Array:
        lengths = jnp.square(first).sum(axis=1)[:, None] + jnp.square(second).sum(axis=1)
        return lengths - 2 * first @ second.T

    plain = squared(points, prototypes)
    return jnp.stack([plain, plain - squared(points @ whitening.T, prototypes @ whitening.T)]).clip(
        0
    )


def _chunks(rows: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, range(_POINTS_AT_ONCE, len(rows), _POINTS_AT_ONCE))


def _padded(rows: np.ndarray, multiple: int) -> np.ndarray:
    """`rows` and then zeros, so that few sizes are compiled."""
    return np.pad(rows, [(0, -len(rows) % multiple if len(rows) else multiple), (0, 0)])
