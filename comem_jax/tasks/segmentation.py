"""Segmentation: which class is each pixel of, among all that have been learned?"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from comem_jax.backbones import ModelShape
from comem_jax.common.records import Array
from comem_jax.data.examples import SEGMENTATION, Mask, Task
from comem_jax.data.masks.geometry import Grid
from comem_jax.data.masks.packing import BACKGROUND, IGNORED, values_of
from comem_jax.devices import hosts
from comem_jax.features import Encoder, FeatureSet, PairBatch, TrainingSet
from comem_jax.features.rows import scratch_array
from comem_jax.losses import is_ruled_out, pixel_cross_entropy, pixel_distillation
from comem_jax.model import Model, Predictor
from comem_jax.model.classes import note_kinship
from comem_jax.model.decoder import Decoder, joined_tokens
from comem_jax.model.segmenting import TOKENS, cell_probabilities, grid_of
from comem_jax.tasks.base import Kind, Scores

_CENTRED_ON = 32  # images
_RAREST = 1e-4  # a class with a smaller share of the cells gains no more weight


class Segmentation(Kind):
    """A pixel is ranked against every class learned so far, and the scored split's own."""

    name, metric, needs = SEGMENTATION, "mIoU", TOKENS
    has_head = stands_apart = True

    def batch_size(self, config: ConfigDict) -> int:
        return config.decoder.batch_size

    def head_rate(self, config: ConfigDict) -> float:
        return config.decoder.learning_rate

    def centres(self, student: Predictor, features: FeatureSet) -> np.ndarray:
        tokens = [features.sample(feature, _CENTRED_ON) for feature in TOKENS]
        return hosts.from_lead(lambda: np.asarray(joined_tokens(*tokens)).mean(axis=(0, 1)))()

    def centres_shape(self, shape: ModelShape) -> tuple[int, ...]:
        return (2 * shape.image.width,)

    def new_head(
        self, config: ConfigDict, centres: np.ndarray, rng: np.random.Generator
    ) -> Decoder:
        return Decoder(centres, config.decoder.hidden, rng)

    def labels(
        self, known: tuple[str, ...], targets: Sequence[Mask], config: ConfigDict
    ) -> tuple[str, ...]:
        note_kinship(targets[0].classes, known)
        return tuple(dict.fromkeys((*known, *targets[0].classes)))

    def with_labels(self, head: Any, count: int, rng: np.random.Generator | None = None) -> Any:
        return head.with_labels(count, rng)

    def with_names(self, head: Any, labels: Sequence[str], encoder: Encoder) -> Any:
        return head.with_background(labels.index(BACKGROUND)) if BACKGROUND in labels else head

    def conclude(self, student: Predictor, task: Task) -> Model:
        model, classes = student.model, task.train[0].targets[0].classes
        labels = model.labels.get(self.name, ())
        if not (own := [labels.index(name) for name in classes if name in labels]):
            return model  # nothing of the task was kept
        head = model.task_heads[self.name].with_settled(own, BACKGROUND not in classes)
        return model._replace(task_heads={**model.task_heads, self.name: head})

    def training_set(self, features: FeatureSet, student: Predictor) -> TrainingSet:
        """Its targets are the first three of `pixel_cross_entropy`'s arguments after the logits.

        A class weighs as the root of its rarity, since mIoU counts a small one like any other.
        """
        model, grid = student.model, grid_of(student.encoder.backbone)
        labels, settled = model.labels[self.name], model.task_heads[self.name].settled[...]
        slots = len(settled)
        own = [labels.index(name) for name in features.targets[0].classes]
        slot_of, counts = np.array([*own, IGNORED]), np.zeros(slots)
        cells = scratch_array((features.image_count, grid.cells, grid.cells), np.int16)
        for row, mask in zip(cells, features.targets, strict=True):
            row[:] = slot_of[grid.at_cells(values_of(mask))]
            counts += np.bincount(row[row != IGNORED], minlength=slots)
        weights = (counts / max(counts.sum(), 1) + _RAREST).astype(np.float32) ** -0.5
        by_class = weights, ~np.isin(np.arange(slots), own) & (np.asarray(settled) == 0)
        return TrainingSet(
            features, (cells, *(np.broadcast_to(x, (len(cells), slots)) for x in by_class))
        )

    def loss(self, model: Model, batch: PairBatch, scale: float) -> jax.Array:
        (cells, weights, unnamed), head = batch.targets, model.task_heads[self.name]
        logits, weights = model.outputs(self.name, batch), weights * batch.mask[:, None]
        return pixel_cross_entropy(logits, cells, weights, unnamed, head.background[...] > 0)

    def divergence(self, old: jax.Array, new: jax.Array, mask: Array, head: Any) -> jax.Array:
        is_new = is_ruled_out(old[0, 0, 0])  # to the teacher, which may know no other class
        return pixel_distillation(old, new, mask & ~is_new.all(), is_new, head.background[...] > 0)

    def assess(self, predictor: Predictor, features: FeatureSet) -> tuple[Scores, np.ndarray]:
        classes, grid = features.targets[0].classes, grid_of(predictor.encoder.backbone)
        names = list(dict.fromkeys((*classes, *predictor.model.labels.get(self.name, ()))))
        found = zip(features.targets, cell_probabilities(predictor, features, names), strict=True)
        counts = np.stack([_counted(mask, probabilities, grid) for mask, probabilities in found])
        return segmentation_scores(counts, classes)

    def summary(self, tasks: Sequence[Scores]) -> Scores:
        return super().summary([{n: s for n, s in t.items() if "/" not in n} for t in tasks])


def segmentation_scores(counts: np.ndarray, classes: Sequence[str]) -> tuple[Scores, np.ndarray]:
    """The scores as percentages, and each image's share of the mIoU.

    The mean is over the classes that some mask shows. An image's share is the mean plus what the
    image does to it, to first order, so that the shares' spread gives its standard error.

    Args:
        counts: [N, 3, C] each image's pixels that are of a class, taken for it, and both.
    """
    shown = counts[:, 0].any(axis=0)
    if not shown.any():
        return {"mIoU": 0.0, "pixel accuracy": 0.0}, np.zeros(len(counts))
    true, taken, both = counts[:, :, shown].swapaxes(0, 1)
    either = true + taken - both
    overlaps = both.sum(axis=0) / either.sum(axis=0)
    scores = {"mIoU": overlaps.mean(), "pixel accuracy": both.sum() / true.sum()}
    scores |= {
        f"IoU/{classes[c]}": x
        for c, x in zip(np.flatnonzero(shown).tolist(), overlaps, strict=True)
    }
    effects = ((both - overlaps * either) / either.mean(axis=0)).mean(axis=1)
    return {name: 100 * float(x) for name, x in scores.items()}, 100 * (overlaps.mean() + effects)


def _counted(mask: Mask, probabilities: np.ndarray, grid: Grid) -> np.ndarray:
    """One image's `counts`, at its own size. The task's classes are the first probabilities."""
    seen, count = tuple(axis.seen for axis in grid.axes(mask.height, mask.width)), len(mask.classes)
    true, taken = (
        values_of(mask)[seen],
        grid.likeliest(probabilities, mask.height, mask.width)[seen],
    )
    if BACKGROUND in mask.classes:  # which means none of this task's other classes
        taken[taken >= count] = mask.classes.index(BACKGROUND)
    true, taken = true[true != IGNORED], taken[true != IGNORED]
    counts = (np.bincount(x, minlength=count)[:count] for x in (true, taken, true[true == taken]))
    return np.stack(list(counts))
