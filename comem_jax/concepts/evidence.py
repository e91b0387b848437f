"""Per-image records of the current task. None is ever saved, and all go when the task ends."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import numpy as np

from comem_jax.common.records import Encoder, Evidence, LabelledTexts
from comem_jax.concepts.claims import Claims, read_claims
from comem_jax.concepts.extraction import Extractor, triplet_share
from comem_jax.data.examples import Example, kind_of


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


def observe(
    examples: Sequence[Example],
    encoder: Encoder,
    parser: Extractor,
    rng: np.random.Generator,
    *,
    max_images: int,
    held_out_share: float,
    min_images: int,
    max_concepts: int,
    asserts: Callable[[str], str] = lambda text: text,
    label: Callable[[str], str] = lambda text: "",
) -> Sample:
    """Parses and encodes a random sample of `examples`, in order, since files read best so.

    Args:
        asserts: what a text says of its image, which is what gets parsed; empty if nothing.
        label: a text's class; empty if there are none.
    """
    chosen = sampled_rows(len(examples), max_images, rng)
    images, captions = zip(*(examples[index] for index in chosen), strict=True)
    regions = encoder.regions(images)
    flat = [caption for group in captions for caption in group]
    said = [list(filter(None, map(asserts, group))) for group in captions]
    owners = [image for image, group in enumerate(said) for _ in group]
    parses = parser.parse([text for group in said for text in group], owners)
    texts = encoder.texts(flat)
    per_image = [parses[span] for span in _spans(said)]
    claims = read_claims(per_image, min_images, max_concepts, parser.relations)
    return Sample(
        claims=claims,
        image_features=encoder.images(images),
        text_features=np.stack([texts[span].mean(axis=0) for span in _spans(captions)]),
        regions=regions,
        prompt_features=encoder.texts(claims.prompts),
        held_out=rng.permutation(len(chosen)) < held_out_share * len(chosen),
        triplet_share=triplet_share(parses),
        kind=kind_of(examples),
        labelled=_by_label([list(map(label, group)) for group in captions], texts),
    )


def sampled_rows(count: int, most: int, rng: np.random.Generator) -> np.ndarray:
    """Which of a task's examples induction looks at. No other leaves a trace in the memory."""
    return np.sort(rng.permutation(count)[:most])


def _spans(groups: Sequence[Sequence[str]]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(map(len, groups), initial=0))]


def _by_label(labels: Sequence[Sequence[str]], texts: np.ndarray) -> LabelledTexts | None:
    """From the labels of each image's texts, and all those texts' features."""
    keys = [(image, name) for image, names in enumerate(labels) for name in names]
    if not any(name for _, name in keys):
        return None
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        rows[key].append(row)
    images, names = zip(*rows, strict=True)
    features = np.stack([texts[same].mean(axis=0) for same in rows.values()])
    return LabelledTexts(np.array(images), np.unique(names, return_inverse=True)[1], features)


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
