"""Per-image records of the current task. None is ever saved, and all go when the task ends."""

from typing import NamedTuple, Self

import numpy as np

from comem_jax.common.records import Evidence, LabelledTexts
from comem_jax.concepts.claims import Claims


class Sample(NamedTuple):
    """The images of one task that induction looks at, at the cut."""

    claims: Claims
    image_features: np.ndarray  # [N, Di]
    text_features: np.ndarray  # [N, Dt]
    regions: np.ndarray  # [N, P, Di]
    prompt_features: np.ndarray  # [columns, Dt]
    held_out: np.ndarray  # [N] for calibration and thresholds; the projection never sees these
    triplet_share: float = 1.0  # of the captions
    kind: str = "retrieval"
    labelled: LabelledTexts | None = None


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
            kind=sample.kind,
            labelled=sample.labelled,
        )
