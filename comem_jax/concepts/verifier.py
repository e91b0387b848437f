"""Checks a task's claims against its images, through both gates (Eq. 2 and 3)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import optax
from scipy import special

from comem_jax.backbones import Heads, image_embeddings, text_embeddings
from comem_jax.common.randomness import Seeds
from comem_jax.common.snapshots import Snapshot
from comem_jax.common.trees import filled_like, named_arrays
from comem_jax.concepts.calibration import calibrate, mean_auroc
from comem_jax.concepts.evidence import Sample, Verdict
from comem_jax.concepts.gates import GateSettings, entropy_threshold, triplet_confidence
from comem_jax.concepts.projection import DenseProjection, LowRankProjection, alignment, fit_step
from comem_jax.devices.compiling import Jitted
from comem_jax.losses import candidate_entropy

_FIT_BATCH = 64
_CHUNK = 16  # images on the device at once
_COLUMN_BLOCK = 64  # columns are padded to a multiple of this, so that tasks share compiled code


@dataclass(frozen=True)
class VerifierSettings:
    """The verifier's settings. `presets/retrieval.py` explains each."""

    images: int
    held_out_share: float
    max_concepts: int
    model: str
    projection: str
    rank: int
    temperature: float
    fit_steps: int
    fit_rate: float
    recheck: bool


class Verifier:
    """Checks which of the concepts in a caption its image shows. It keeps only its projection.

    Args:
        width: of the joint space.
        scale: multiplies cosines before an entropy is taken.
    """

    def __init__(
        self,
        settings: VerifierSettings,
        gates: GateSettings,
        width: int,
        scale: float,
        rng: np.random.Generator,
    ) -> None:
        self.settings, self.gates, self.scale = settings, gates, scale
        self.projection: Any = LowRankProjection(width, settings.rank, rng)
        self.frozen = False

    def fit(self, sample: Sample, heads: Heads, seeds: Seeds) -> None:
        """Fits the shared projection on the first task that has concepts, and then freezes it.

        Dense projections belong to single concepts, so those are fitted anew on every task.
        """
        settings, seen = self.settings, ~sample.held_out
        if self.frozen or not sample.claims.concepts:
            return
        prompts = _prompt_embeddings(heads, sample)
        if settings.projection == "dense":
            self.projection = DenseProjection(*prompts.shape)
        if not seen.any():
            return
        regions = image_embeddings(heads, sample.regions[seen])
        mentioned = _pad(sample.claims.mentioned[seen].T, _COLUMN_BLOCK).T
        state, rng = optax.adam(settings.fit_rate).init(self.projection), seeds.rng("verifier")
        for _ in range(settings.fit_steps):
            rows = rng.choice(len(regions), _FIT_BATCH, replace=len(regions) < _FIT_BATCH)
            batch = regions[rows], prompts, mentioned[rows]
            self.projection, state = fit_step(
                self.projection, state, *batch, settings.temperature, settings.fit_rate
            )
        self.frozen = settings.projection == "low_rank"

    def verify(self, sample: Sample, heads: Heads) -> Verdict:
        """Judges every claim with the model `heads`, calibrating on the held-out images."""
        claims, held_out, gates = sample.claims, sample.held_out, self.gates
        if not claims.concepts:
            none = np.zeros(0, dtype=bool)
            return Verdict(np.zeros(0), sample.image_features[:0], none, none, {})
        scores, grounded, entropy = self.look(sample, heads)
        mentioned, calibrated = claims.mentioned, np.zeros_like(scores)
        for columns in (claims.types == name for name in np.unique(claims.types)):
            rows = np.ix_(held_out, columns)
            scale, bias = calibrate(scores[rows], mentioned[rows])
            calibrated[:, columns] = special.expit(scale * scores[:, columns] + bias)

        # A concept is as sure as its own score, or as the best triplet that it is part of.
        images, mentions = claims.triplets[:, :1], tuple(claims.mentions.T)
        weights = triplet_confidence(calibrated[images, claims.triplet_columns], gates)
        np.maximum.at(calibrated, (images, claims.triplets[:, [1, 3]]), weights[:, None])
        confident = calibrated[mentions] >= gates.confidence
        certain = entropy <= entropy_threshold(entropy[held_out], gates)

        statistics = {
            "gate/confidence_pass": float(confident.mean()),
            "gate/entropy_pass": float(certain.mean()),
        }
        concepts = np.ix_(held_out, claims.types != "relation")
        if (auroc := mean_auroc(scores[concepts], mentioned[concepts])) is not None:
            statistics["verifier/auroc"] = auroc
        return Verdict(
            confidence=calibrated[mentions],
            grounded=grounded,
            mention_accepted=confident & certain[claims.mentions[:, 0]],
            triplet_accepted=(weights >= gates.confidence) & certain[images[:, 0]],
            statistics=statistics,
        )

    def snapshot(self) -> Snapshot:
        shared = self.projection if self.settings.projection == "low_rank" else {}
        return Snapshot(named_arrays(shared), {"frozen": self.frozen})

    def restore(self, snapshot: Snapshot) -> None:
        if self.settings.projection == "low_rank":
            self.projection = filled_like(self.projection, snapshot.arrays)
        self.frozen = snapshot.facts["frozen"]

    def look(self, sample: Sample, heads: Heads) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns raw scores [N, columns], grounded features [mentions, Di] and entropies [N]."""
        claims, prompts = sample.claims, _prompt_embeddings(heads, sample)
        queries = self.projection(prompts)
        is_concept = np.arange(len(prompts)) < len(claims.concepts)
        scores, entropies = [], []
        grounded = np.empty((len(claims.mentions), sample.regions.shape[-1]), np.float32)
        chunk_of, row_of = np.divmod(claims.mentions[:, 0], _CHUNK)
        chunks = zip(_chunks(sample.regions), _chunks(sample.image_features), strict=True)
        for index, (regions, features) in enumerate(chunks):
            score, ground = _ground(heads, regions, queries, self.settings.temperature)
            here = chunk_of == index
            grounded[here] = np.asarray(ground)[row_of[here], claims.mentions[here, 1]]
            scores.append(score)
            entropies.append(_entropy(heads, features, self.scale * prompts, is_concept))
        unpadded = np.concatenate(scores)[: claims.images, : len(claims.types)]
        return unpadded, grounded, np.concatenate(entropies)[: claims.images]


@Jitted
def _ground(
    heads: Heads, regions: jax.Array, queries: jax.Array, temperature: float
) -> tuple[jax.Array, jax.Array]:
    scores, shares = alignment(heads.embed_images(regions), queries, temperature)
    return scores, shares.mT @ regions


@Jitted
def _entropy(heads: Heads, features: jax.Array, prompts: jax.Array, mask: jax.Array) -> jax.Array:
    return candidate_entropy(heads.embed_images(features) @ prompts.T, mask)


def _prompt_embeddings(heads: Heads, sample: Sample) -> np.ndarray:
    return _pad(text_embeddings(heads, sample.prompt_features), _COLUMN_BLOCK)


def _chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, len(array), _CHUNK):
        yield _pad(array[start : start + _CHUNK].astype(np.float32), _CHUNK)


def _pad(array: np.ndarray, multiple: int) -> np.ndarray:
    return np.pad(array, [(0, -len(array) % multiple)] + [(0, 0)] * (array.ndim - 1))
