"""Per-image records of the current task. None is ever saved, and all go when the task ends."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from comem_jax.concepts.claims import Claims, read_claims
from comem_jax.concepts.parser import Parser
from comem_jax.types import Encoder, Evidence, Example


class Sample(NamedTuple):
    """The images of one task that induction looks at, at the cut."""

    claims: Claims
    image_features: np.ndarray  # [N, Di]
    text_features: np.ndarray  # [N, Dt]
    regions: np.ndarray  # [N, P, Di]
    prompt_features: np.ndarray  # [columns, Dt]
    held_out: np.ndarray  # [N] for calibration and thresholds; the projection never sees these


def observe(
    examples: Sequence[Example],
    encoder: Encoder,
    parser: Parser,
    rng: np.random.Generator,
    *,
    max_images: int,
    held_out_share: float,
    min_images: int,
    max_concepts: int,
) -> Sample:
    """Parses and encodes a random sample of `examples`, in order, since files read best so."""
    chosen = np.sort(rng.permutation(len(examples))[:max_images])
    images, captions = zip(*(examples[index] for index in chosen), strict=True)
    regions = encoder.regions(images)
    claims = read_claims(captions, parser, min_images, max_concepts)
    texts = encoder.texts([caption for group in captions for caption in group])
    groups = np.split(texts, np.cumsum([len(group) for group in captions])[:-1])
    return Sample(
        claims=claims,
        image_features=encoder.images(images),
        text_features=np.stack([group.mean(axis=0) for group in groups]),
        regions=regions,
        prompt_features=encoder.texts(claims.prompts),
        held_out=rng.permutation(len(chosen)) < held_out_share * len(chosen),
    )


class Verdict(NamedTuple):
    """The verifier's answer to each claim. The claims that it did not accept are the queue."""

    confidence: np.ndarray  # [mentions]
    grounded: np.ndarray  # [mentions, Di]
    mention_accepted: np.ndarray  # [mentions]
    triplet_accepted: np.ndarray  # [triplets]
    statistics: dict[str, float]

    def rechecked(self, second: Self) -> Self:
        """The queued claims take the `second` opinion. Accepted ones stay as they were."""
        queued = ~self.mention_accepted
        recovered = float(second.mention_accepted[queued].mean()) if queued.any() else 0.0
        return self._replace(
            confidence=np.where(queued, second.confidence, self.confidence),
            grounded=np.where(queued[:, None], second.grounded, self.grounded),
            mention_accepted=self.mention_accepted | second.mention_accepted,
            triplet_accepted=self.triplet_accepted | second.triplet_accepted,
            statistics={"verifier/queued": int(queued.sum()), "verifier/recovered": recovered},
        )

    def evidence(self, sample: Sample) -> Evidence:
        claims, accepted = sample.claims, self.mention_accepted
        return Evidence(
            concepts=claims.concepts,
            image_features=sample.image_features,
            text_features=sample.text_features,
            mentions=claims.mentions[accepted],
            confidence=self.confidence[accepted],
            grounded=self.grounded[accepted],
            triplets=claims.triplets[self.triplet_accepted],
        )
