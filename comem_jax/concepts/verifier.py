"""Checks a task's claims against its images, through both gates (Eq. 2 and 3)."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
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

Embedded = dict[int, np.ndarray]  # the embeddings [P, J] of an image's regions, by its row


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

    def fit(self, sample: Sample, heads: Heads, seeds: Seeds) -> Embedded:
        """Fits the shared projection on the first task that has concepts, and then freezes it.

        Dense projections belong to single concepts, so those are fitted anew on every task. It
        returns the regions that it embedded, so that `verify` need not embed them again.
        """
        settings, seen = self.settings, np.flatnonzero(~sample.held_out)
        if self.frozen or not sample.claims.concepts:
            return {}
        prompts = _prompt_embeddings(heads, sample)
        if settings.projection == "dense":
            self.projection = DenseProjection(*prompts.shape)
        if not len(seen):
            return {}
        mentioned = _pad(sample.claims.mentioned.T, _COLUMN_BLOCK).T
        state, rng = optax.adam(settings.fit_rate).init(self.projection), seeds.rng("verifier")
        is_few = len(seen) < _FIT_BATCH
        draws = [rng.choice(seen, _FIT_BATCH, replace=is_few) for _ in range(settings.fit_steps)]
        embedded = _embedded(heads, sample, np.unique(draws))
        for rows in draws:
            batch = np.stack([embedded[row] for row in rows]), prompts, mentioned[rows]
            self.projection, state = fit_step(
                self.projection, state, *batch, settings.temperature, settings.fit_rate
            )
        self.frozen = settings.projection == "low_rank"
        return embedded

    def verify(self, sample: Sample, heads: Heads, embedded: Embedded | None = None) -> Verdict:
        """Judges every claim with the model `heads`, calibrating on the held-out images.

        Args:
            embedded: what `fit` returned for the same sample and heads.
        """
        claims, held_out, gates = sample.claims, sample.held_out, self.gates
        if not claims.concepts:
            none = np.zeros(0, dtype=bool)
            return Verdict(np.zeros(0), sample.image_features[:0], none, none, {})
        # No score of an image is read unless it has a claim or is held out.
        needed = np.union1d(claims.mentions[:, 0], np.flatnonzero(held_out))
        scores, grounded = self.look(sample, heads, needed, embedded)
        entropy = self._entropies(sample, heads)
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

    def look(
        self, sample: Sample, heads: Heads, rows: np.ndarray, embedded: Embedded | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns raw scores [N, columns] and grounded features [mentions, Di].

        Only the images at the ascending `rows` are looked at, and the others get zeros.
        """
        claims, embedded = sample.claims, embedded or {}
        queries = self.projection(_prompt_embeddings(heads, sample))
        scores = np.zeros((claims.images, len(claims.types)), np.float32)
        grounded = np.zeros((len(claims.mentions), sample.regions.shape[-1]), np.float32)
        images, concepts = claims.mentions.T
        is_known = np.isin(rows, list(embedded))
        for chunk in chain(_chunks(rows[is_known]), _chunks(rows[~is_known])):
            regions = _pad(sample.regions[chunk], _CHUNK)
            if chunk[0] in embedded:
                units = _pad(np.stack([embedded[row] for row in chunk]), _CHUNK)
            else:
                units = _embed(heads, regions)
            score, ground = _ground(units, regions, queries, self.settings.temperature)
            scores[chunk] = np.asarray(score)[: len(chunk), : len(claims.types)]
            here = np.isin(images, chunk)
            grounded[here] = np.asarray(ground)[chunk.searchsorted(images[here]), concepts[here]]
        return scores, grounded

    def _entropies(self, sample: Sample, heads: Heads) -> np.ndarray:
        """[N] how unsure the model is of which concept each image shows."""
        prompts = self.scale * _prompt_embeddings(heads, sample)
        is_concept = np.arange(len(prompts)) < len(sample.claims.concepts)
        images = _pad(image_embeddings(heads, sample.image_features), _CHUNK)
        blocks = np.split(images, len(images) // _CHUNK)
        entropies = [_entropy(block, prompts, is_concept) for block in blocks]
        return np.concatenate(entropies)[: sample.claims.images]


@Jitted
def _embed(heads: Heads, regions: jax.Array) -> jax.Array:
    return heads.embed_images(regions.astype(np.float32))


@Jitted
def _ground(
    units: jax.Array, regions: jax.Array, queries: jax.Array, temperature: float
) -> tuple[jax.Array, jax.Array]:
    scores, shares = alignment(units, queries, temperature)
    return scores, shares.mT @ regions.astype(np.float32)


@Jitted
def _entropy(images: jax.Array, prompts: jax.Array, mask: jax.Array) -> jax.Array:
    return candidate_entropy(images @ prompts.T, mask)


def _prompt_embeddings(heads: Heads, sample: Sample) -> np.ndarray:
    return _pad(text_embeddings(heads, sample.prompt_features), _COLUMN_BLOCK)


def _embedded(heads: Heads, sample: Sample, rows: np.ndarray) -> Embedded:
    found: Embedded = {}
    for chunk in _chunks(rows):
        units = np.asarray(_embed(heads, _pad(sample.regions[chunk], _CHUNK)))
        found.update(zip(chunk.tolist(), units, strict=False))
    return found


def _chunks(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + _CHUNK] for start in range(0, len(rows), _CHUNK))


def _pad(array: np.ndarray, multiple: int) -> np.ndarray:
    return np.pad(array, [(0, -len(array) % multiple)] + [(0, 0)] * (array.ndim - 1))
