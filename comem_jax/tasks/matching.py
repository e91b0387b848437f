"""Concept matching: is this statement true of this image?"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

import numpy as np
from ml_collections import ConfigDict

from comem_jax.common.ranking import auprc, auroc
from comem_jax.data.examples import Truth
from comem_jax.features import FeatureSet
from comem_jax.model import Predictor
from comem_jax.tasks.base import Scores, by_image
from comem_jax.tasks.choosing import Choosing


class Matching(Choosing):
    name, metric = "matching", "accuracy"

    def labels(
        self, known: tuple[str, ...], targets: Sequence[Truth], config: ConfigDict
    ) -> tuple[str, ...]:
        return ("false", "true")

    def credits(
        self, targets: Iterable[Truth], labels: Sequence[str]
    ) -> Iterator[dict[int, float]]:
        return ({int(target.true): 1.0} for target in targets)

    def assess(self, predictor: Predictor, features: FeatureSet) -> tuple[Scores, np.ndarray]:
        """A model that has learned no matching task calls the higher half of its cosines true."""
        owners, targets = features.pair_images, features.targets
        if self.name in predictor.model.labels:
            margins = self.log_odds(predictor, features)
        else:
            images, texts = predictor.embeddings(features)
            cosines = (images[owners] * texts[features.pair_texts]).sum(axis=1)
            margins = cosines - np.median(cosines)
        right = (margins > 0) == [target.true for target in targets]
        return matching_scores(margins, features.texts, targets, owners), by_image(right, owners)

    def log_odds(self, predictor: Predictor, features: FeatureSet) -> np.ndarray:
        """[pairs] the log odds that each statement is true of its image."""
        logits = np.concatenate(list(self.logits(predictor, features)))
        return logits[:, 1] - logits[:, 0]

    def claim(self, text: str, target: Truth) -> str:
        return text if target.true else ""

    def label(self, target: Truth) -> str:
        return str(target.true)


def matching_scores(
    margins: np.ndarray, statements: Sequence[str], targets: Sequence[Truth], owners: np.ndarray
) -> Scores:
    """Accuracy, AUROC, AUPRC and the pairwise score, as percentages, less any that is undefined.

    Accuracy is ConStruct-VL's: each statement is judged on its own. The pairwise score is
    VL-CheckList's: a true statement must score strictly above its foil, or, if it names none,
    above a false statement about the same image.

    Args:
        margins: [n], above 0 where the statement is taken for true.
        owners: [n] the image of each.
    """
    true = np.array([target.true for target in targets])
    scores = {"accuracy": float(np.mean((margins > 0) == true))}
    if true.any() and not true.all():
        scores |= {"AUROC": auroc(margins, true), "AUPRC": auprc(margins, true)}

    false: dict[int, dict[str, float]] = defaultdict(dict)
    for row in np.flatnonzero(~true).tolist():
        false[owners[row]][statements[row]] = margins[row]
    wins = []
    for row in np.flatnonzero(true).tolist():
        foil, rivals = targets[row].foil, false[owners[row]]
        if beaten := [margins[row] > rivals[text] for text in rivals if foil in ("", text)]:
            wins.append(fmean(beaten))
    if wins:
        scores["pairwise"] = fmean(wins)
    return {name: 100 * score for name, score in scores.items()}
