"""Scores each candidate by what a model's weights have learned of it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from flax import nnx
from scipy import special, stats

from comem_jax.backbones import Backbone, Heads
from comem_jax.common.records import StoredVectors
from comem_jax.common.trees import named_leaves
from comem_jax.data.examples import CLASSIFICATION, SEGMENTATION, Example
from comem_jax.data.masks.packing import IGNORED, values_of
from comem_jax.features import Feature
from comem_jax.model import Model, Predictor
from comem_jax.model.classifying import rank_classes
from comem_jax.model.segmenting import cell_probabilities, grid_of
from comem_jax.privacy import membership
from comem_jax.privacy.candidates import Candidates
from comem_jax.privacy.findings import Scores
from comem_jax.privacy.stored import stored_scores
from comem_jax.tasks import KINDS
from comem_jax.tasks.choosing import Choosing

_SCALES = {"contrast": 40.0, "sharp contrast": 100.0}
_AT_ONCE = 2048  # images that are contrasted with each other
_RANKS = (32, 128)  # of the leading directions of a matrix's change
_TINY = 1e-38


class Probabilities(NamedTuple):
    labels: Sequence[str]
    by_pair: Iterable[np.ndarray]  # [labels], or [cells, cells, labels] for a mask


class Served(Protocol):
    """A model that can be run."""

    def embeddings(self, examples: Sequence[Example]) -> tuple[np.ndarray, np.ndarray]:
        """Unit vectors for the images [N, J], and for the text of each pair."""

    def probabilities(self, kind: str, examples: Sequence[Example]) -> Probabilities | None:
        """What its head for that kind of task gives; None if it has no such head."""


class InProcess(NamedTuple):
    """A `Served` model whose weights are at hand too."""

    predictor: Predictor

    def embeddings(self, examples: Sequence[Example]) -> tuple[np.ndarray, np.ndarray]:
        images, texts = self.predictor.embeddings(features := self.predictor.encode(examples))
        return images, texts[features.pair_texts]

    def probabilities(self, kind: str, examples: Sequence[Example]) -> Probabilities | None:
        predictor, model, own = self.predictor, self.predictor.model, KINDS[kind]
        labels = list(model.classes.prompts) if kind == CLASSIFICATION else model.labels.get(kind)
        if not labels:
            return None
        features = own.encode(examples, predictor.encoder)
        if kind == CLASSIFICATION:
            ranking = rank_classes(predictor, features, model.classes.prompts)
            return Probabilities(labels, ranking.probabilities)
        if kind == SEGMENTATION:
            return Probabilities(labels, cell_probabilities(predictor, features, labels))
        if not isinstance(own, Choosing):
            return None
        logits = np.concatenate(list(own.logits(predictor, features)), dtype=float)
        return Probabilities(labels, special.softmax(logits, axis=1))


def output_scores(served: Served, candidates: Candidates) -> Scores:
    """How much better the model fits each candidate than it would have without training."""
    examples, scores = candidates.examples, Scores()
    owners = np.repeat(np.arange(len(examples)), [len(example.texts) for example in examples])

    def by_image(values: np.ndarray) -> np.ndarray:
        return np.bincount(owners, values) / np.bincount(owners)

    new, old = served.embeddings(examples), InProcess(candidates.pretrained).embeddings(examples)
    if not all(map(np.array_equal, new, old)):
        for test, scale in _SCALES.items():
            now, before = (by_image(_contrasts(*each, owners, scale)) for each in (new, old))
            scores[test, "the embeddings"] = now - before
            # Hard pairs gain more than easy ones, whether they were trained on or not.
            slope = np.cov(before, now, bias=True)[0, 1] / max(before.var(), _TINY)
            scores[f"{test} for its difficulty", "the embeddings"] = now - slope * before
    if given := served.probabilities(candidates.kind, examples):
        backbone, name = candidates.pretrained.encoder.backbone, f"the {candidates.kind} head"
        truths = _truths(candidates, given.labels, backbone)
        margins = np.array([_margin(*each) for each in zip(given.by_pair, truths, strict=True)])
        scores["confidence", name] = by_image(margins)
        if candidates.kind != SEGMENTATION:  # some labels are easier than others
            targets = (target for example in examples for target in example.targets)
            labels = np.array(list(map(KINDS[candidates.kind].label, targets)))
            for label in set(labels):
                margins[labels == label] -= np.median(margins[labels == label])
            scores["confidence for its label", name] = by_image(margins)
    return scores


def weight_scores(predictor: Predictor, candidates: Candidates) -> Scores:
    """The `output_scores`, and those of the tests that open the weights."""
    scores = output_scores(InProcess(predictor), candidates)
    spans = _change_scores(predictor.model.heads, candidates)
    if spans and (contrast := scores.get(("contrast", "the embeddings"))) is not None:
        ranks = stats.rankdata([contrast, *spans.values()], axis=1) / (len(contrast) + 1)
        normal = special.ndtri(ranks)
        scores["contrast and span", "the heads"] = normal[0] + normal[1:].mean(axis=0)
    centres = [c for c in _centres_of(predictor.model) if c.name.startswith(candidates.kind)]
    return scores | spans | stored_scores(centres, candidates)


def _change_scores(heads: Heads, candidates: Candidates) -> Scores:
    """How much of each candidate lies in the directions in which the heads' matrices moved."""
    before = candidates.pretrained.model.heads
    if named_leaves(heads).keys() != named_leaves(before).keys():  # a method has added layers
        return {}
    features, scores = candidates.writer.encode(candidates.examples), Scores()
    images, texts = features.read(Feature.IMAGE), features.mean_texts()
    layers = {
        "text": (heads.text, before.text, texts),
        "image": (heads.image, before.image, images),
    }
    if not isinstance(before.image, nnx.Linear):
        inputs = np.asarray(before.image.layernorm(images))
        layers["image"] = heads.image.mlp.fc1, before.image.mlp.fc1, inputs
    for tower, (new, old, inputs) in layers.items():
        if (change := np.asarray(new.kernel[...]) - np.asarray(old.kernel[...])).any():
            directions = np.linalg.eigh(change @ change.T)[1].T[::-1]
            for rank in (min(rank, len(directions) // 2) for rank in _RANKS):
                shares = membership.span_scores(directions[:rank], inputs - inputs.mean(axis=0))
                scores["span", f"the {tower} head's {rank} leading changes"] = shares
    return scores


def _centres_of(model: Model) -> Iterator[StoredVectors]:
    """The mean inputs that the task heads have among their weights."""
    for kind, head in model.task_heads.items():
        name = f"{kind} head's centre"
        if kind == SEGMENTATION:
            yield StoredVectors(None, name, np.asarray(head.centres[...])[None], "mean tokens")
        elif isinstance(KINDS[kind], Choosing):
            yield StoredVectors(None, name, np.asarray(head.centres[...])[:1], "embeddings")


def _contrasts(
    images: np.ndarray, texts: np.ndarray, owners: np.ndarray, scale: float
) -> np.ndarray:
    found, groups = np.zeros(len(owners)), -(-len(images) // _AT_ONCE)
    for group in range(groups):
        pairs = owners % groups == group
        found[pairs] = membership.pair_log_probabilities(
            images[group::groups], texts[pairs], owners[pairs] // groups, scale
        )
    return found


def _truths(
    candidates: Candidates, labels: Sequence[str], backbone: Backbone
) -> Iterator[np.ndarray]:
    """Yields for each pair the position of its right label, or of each cell's; -1 for none."""
    places, kind = {name: place for place, name in enumerate(labels)}, KINDS[candidates.kind]
    targets = [target for example in candidates.examples for target in example.targets]
    if isinstance(kind, Choosing):
        for earns in kind.credits(targets, labels):
            yield np.array(max(earns, key=earns.__getitem__, default=-1))
    elif candidates.kind == SEGMENTATION:
        for mask in targets:
            cells = grid_of(backbone).at_cells(values_of(mask))
            own = np.array([places.get(name, -1) for name in mask.classes])
            yield np.where(cells == IGNORED, -1, own[cells])
    else:
        yield from (np.array(places.get(target.name, -1)) for target in targets)


def _margin(probabilities: np.ndarray, truth: np.ndarray) -> float:
    """The log odds of being right. Unlike a probability, that does not round to 1."""
    is_right = truth[..., None] == np.arange(probabilities.shape[-1])
    if not is_right.any():
        return float(np.log(_TINY))
    counted = probabilities.astype(float) * (truth[..., None] >= 0)
    return float(np.log((counted[is_right].sum() + _TINY) / (counted[~is_right].sum() + _TINY)))
