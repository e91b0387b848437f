"""Classification: which class is this image of, among all that have been learned?"""

from collections import Counter
from dataclasses import replace

import jax
import numpy as np
from scipy import optimize, special

from comem_jax.common.records import Array
from comem_jax.data.examples import Label, Task
from comem_jax.devices import hosts
from comem_jax.features import Encoder, Feature, FeatureSet, PairBatch, TrainingSet
from comem_jax.losses import cross_entropy, logit_distillation
from comem_jax.model import Model, Predictor
from comem_jax.model.classes import ClassPrompts
from comem_jax.model.classifiers.domains import positions
from comem_jax.model.classifying import Ranking, rank_classes
from comem_jax.tasks.base import Confusion, Kind, Scores

_BINS, _MOST_CONFUSIONS = 15, 10
_SCALES = (1, 300)  # the least and the most that may be fitted


class Classification(Kind):
    """An image is ranked against every class learned so far, and the scored split's own."""

    name, metric = "classification", "accuracy"

    def features_for(self, encoder: Encoder) -> tuple[Feature, ...]:
        """The middle blocks, which a classifier reads. Under tuned trunks there is none."""
        return () if encoder.tunable else (Feature.MIDDLE,)

    def prepare(self, model: Model, task: Task) -> Model:
        return model._replace(classes=model.classes.with_classes_of(task.train))

    def conclude(self, student: Predictor, task: Task) -> Model:
        """Fits the logit scale that makes the probabilities right on `val`, or else on `train`.

        Earlier tasks' data is gone, so their scale is averaged in, by their share of the classes.
        """
        classes, has_val = student.model.classes, task.val and task.val is not task.test
        if len(classes.prompts) < 2:
            return student.model
        features = self.encode(task.val if has_val else task.train, student.encoder)
        unscaled = replace(classes, classifier=None, scale=1.0)
        plain = student._replace(model=student.model._replace(classes=unscaled))
        ranking, truth = _ranked(plain, features)
        fitted = _best_scale(np.log(ranking.probabilities), truth)
        own = {target.name for example in task.train for target in example.targets}
        share = len(own) / len(classes.prompts) if classes.scale else 1
        scale = float(share * fitted + (1 - share) * classes.scale)
        return student.model._replace(classes=replace(classes, scale=scale))

    def training_set(self, features: FeatureSet, student: Predictor) -> TrainingSet:
        model = student.model
        pooled = {name: rows for name, rows in features.columns.items() if name.is_pooled}
        rows = positions([target.name for target in features.targets], list(model.classes.prompts))
        return TrainingSet(replace(features, columns=pooled), rows.astype(np.int32)[:, None])

    def loss(self, model: Model, batch: PairBatch, scale: float) -> jax.Array:
        """Cross-entropy over the prompts of all the classes so far."""
        credits = np.ones(batch.targets.shape, np.float32)
        return cross_entropy(model.outputs(self.name, batch), batch.targets, credits, batch.mask)

    def divergence(
        self, old: jax.Array, new: jax.Array, mask: Array, head: ClassPrompts
    ) -> jax.Array:
        return logit_distillation(old, new, mask, head.in_use)

    def assess(self, predictor: Predictor, features: FeatureSet) -> tuple[Scores, np.ndarray]:
        return self.assess_with_confusions(predictor, features)[:2]

    def assess_with_confusions(
        self, predictor: Predictor, features: FeatureSet
    ) -> tuple[Scores, np.ndarray, list[Confusion]]:
        ranking, truth = _ranked(predictor, features)
        best = ranking.best(1)[:, 0]
        pairs = zip(truth.tolist(), best.tolist(), strict=True)
        mistakes = Counter(pair for pair in pairs if pair[0] != pair[1])
        confusions = [
            [ranking.names[true], ranking.names[taken], count]
            for (true, taken), count in mistakes.most_common(_MOST_CONFUSIONS)
        ]
        return classification_scores(ranking, truth), 100.0 * (best == truth), confusions

    def label(self, target: Label) -> str:
        return target.name


def classification_scores(ranking: Ranking, truth: np.ndarray) -> Scores:
    """Percentages, from the position [N] of each image's class among the ranking's names.

    The calibration error is the gap between the top class's probability and its accuracy, averaged
    over 15 equal ranges of that probability by their number of images.
    """
    hits = ranking.best(5) == truth[:, None]
    right, confidence = hits[:, 0], ranking.probabilities.max(axis=1)
    bins = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
    scores = {
        "accuracy": right.mean(),
        "top-5 accuracy": hits.any(axis=1).mean(),
        "mean class accuracy": np.mean([right[truth == name].mean() for name in np.unique(truth)]),
        "calibration error": np.abs(np.bincount(bins, confidence - right)).sum() / len(truth),
    }
    if ranking.unfamiliar is not None:
        scores["unfamiliar"] = ranking.unfamiliar.mean()
    return {name: 100 * float(score) for name, score in scores.items()}


@hosts.from_lead
def _best_scale(cosines: np.ndarray, truth: np.ndarray) -> float:
    """The factor on `cosines` [N, C] that gives the least cross-entropy."""
    targets = 1.0 * (truth[:, None] == np.arange(cosines.shape[1]))
    # A set with no mistake must not ask for certainty, so the best wrong classes share one image.
    targets[np.arange(len(truth)), np.where(targets, -np.inf, cosines).argmax(axis=1)] = 1 / len(
        truth
    )

    def loss(log_scale: float) -> float:
        return -(targets * special.log_softmax(np.exp(log_scale) * cosines, axis=1)).sum()

    return float(np.exp(optimize.minimize_scalar(loss, bounds=np.log(_SCALES)).x))


def _ranked(predictor: Predictor, features: FeatureSet) -> tuple[Ranking, np.ndarray]:
    names = [target.name for target in features.targets]
    candidates = {
        **predictor.model.classes.prompts,
        **dict(zip(names, features.texts, strict=True)),
    }
    return rank_classes(predictor, features, candidates), positions(names, list(candidates))
