"""Each classifier as one function of JAX arrays, over the classes that were learned.

The served ones keep their books in NumPy, which cannot be traced. Tests hold the two together.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from comem_jax.backbones import text_embeddings
from comem_jax.common.errors import UserError
from comem_jax.model import Predictor
from comem_jax.model.classifiers import discriminant
from comem_jax.model.classifiers.domains import Calibration, positions
from comem_jax.model.classifiers.kernel_ridge import KernelRidge
from comem_jax.model.classifiers.prototypes import Prototypes

Outputs = dict[str, jax.Array]


def classifying(predictor: Predictor) -> Callable[..., Outputs]:
    """From the pooled features, and any middle ones, to what `rank_classes` gives."""
    classes, backbone = predictor.model.classes, predictor.encoder.backbone
    classifier, names = classes.classifier, list(classes.prompts)
    heads = backbone.model.heads if classifier else predictor.model.heads
    prompts = text_embeddings(heads, predictor.encoder.prompts(list(classes.prompts.values())))

    def classify(features: jax.Array, *middle: jax.Array) -> Outputs:
        embeddings = heads.embed_images(features)
        cosines = embeddings @ prompts.T
        if classifier is None:
            scale = classes.scale or backbone.logit_scale
            return {"probabilities": jax.nn.softmax(scale * cosines)}
        if isinstance(classifier, Prototypes):
            points = _descriptors(embeddings, *middle)
            logits, unfamiliar = _by_prototypes(
                classifier, names, points, backbone.logit_scale * cosines
            )
        elif isinstance(classifier, KernelRidge):
            logits, unfamiliar = _by_kernel_ridge(classifier, names, embeddings, cosines)
        else:
            raise UserError(
                f"The classifier {type(classifier).__name__} has no form in ONNX. Serve it from "
                "its workdir, with `comem classify`."
            )
        return {"probabilities": jax.nn.softmax(logits), "unfamiliar": unfamiliar}

    return classify


def _descriptors(embeddings: jax.Array, middle: jax.Array) -> jax.Array:
    """`discriminant.descriptors`, which is asked for its order of columns."""
    (depth, width), joint = middle.shape[1:], embeddings.shape[1]
    blocks = [middle[:, max(depth * n // 4 - 1, 0)] for n in (1, 2, 3)]
    units = [block / jnp.linalg.norm(block, axis=1, keepdims=True).clip(1e-12) for block in blocks]
    numbers = np.arange(joint + 3 * width)[None]
    [order] = discriminant.descriptors(numbers, np.zeros((1, depth, 0))).astype(int)
    return jnp.concatenate([embeddings, *units], axis=1)[:, order]


def _by_prototypes(
    classifier: Prototypes, names: Sequence[str], points: jax.Array, prompts: jax.Array
) -> tuple[jax.Array, jax.Array]:
    domains = classifier.domains
    prototypes = np.concatenate([domain.prototypes for domain in domains])
    counts, centre = np.concatenate([domain.counts for domain in domains]), prototypes.mean(axis=0)
    with jax.ensure_compile_time_eval():  # the classifier keeps it, so it must be no tracer
        whitening = classifier._whitening
    both = discriminant._distances(
        points[:, : len(centre)] - centre, prototypes - centre, whitening
    )
    plain, whitened = both / (1 + 1 / counts)
    homes = np.repeat(np.arange(len(domains)), [len(domain.classes) for domain in domains])
    owners = positions([name for domain in domains for name in domain.classes], names)
    is_in = np.zeros((len(domains), len(names)), np.float32)
    is_in[homes, owners] = 1

    table = np.array([domain.calibration for domain in domains], np.float32)
    each = Calibration(*table.T)
    remoteness = _least(plain, homes, len(domains)) / (each.reach * each.variance)
    nearest = jax.nn.one_hot(remoteness.argmin(axis=1), len(domains))
    own = Calibration(*(nearest @ column[:, None] for column in table.T))
    distances, least = _least(whitened, owners, len(names)), remoteness.min(axis=1)
    logits = own.prompt_weight * prompts - own.sharpness * distances / own.variance
    trust = jnp.ravel(own.trust)
    return discriminant._mixed(logits, prompts, nearest @ is_in > 0, trust, least), least > 1


def _least(values: jax.Array, groups: np.ndarray, count: int) -> jax.Array:
    """[N, count] the least of each group's columns. It is infinite if the group has none."""
    members = [np.flatnonzero(groups == group) for group in range(count)]
    most = max(map(len, members))
    table = np.array([np.resize(own, most) for own in members])
    return values[:, table].min(axis=2) + np.where([*map(len, members)], 0, np.inf)


def _by_kernel_ridge(
    classifier: KernelRidge, names: Sequence[str], embeddings: jax.Array, cosines: jax.Array
) -> tuple[jax.Array, jax.Array]:
    stored, learned = classifier.embeddings.astype(np.float32), positions(classifier.names, names)
    coefficients = np.zeros((len(stored), len(names)))
    coefficients[:, learned] = classifier._coefficients
    squared = 1 + np.square(stored).sum(axis=1) - 2 * embeddings @ stored.T
    # The coefficients are large and cancel, so what the kernel's values share is summed apart.
    regressed = (jnp.exp(-classifier.gamma * squared) - 1) @ coefficients + coefficients.sum(axis=0)
    prompts = jax.nn.softmax(100 * cosines)
    is_learned = cosines[:, learned].max(axis=1) >= cosines.max(axis=1)
    scores = prompts + classifier.share * (regressed - prompts)
    return jnp.where(is_learned[:, None], 10 * scores, 100 * cosines), ~is_learned
