"""Concept matching: is this statement true of this image?"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from comem_jax.common.ranking import auprc, auroc
from comem_jax.data.examples import Statement
from comem_jax.features.sets import Pairs
from comem_jax.model.model import Predictor
from comem_jax.tasks.base import Classification, Scores, by_image


class Matching(Classification):
    name, metric = "matching", "accuracy"

    def labels(self, known: tuple[str, ...], texts: Sequence[Any], limit: int) -> tuple[str, ...]:
        return ("false", "true")

    def targets(
        self, texts: Iterable[Statement], labels: Sequence[str]
    ) -> Iterator[dict[int, float]]:
        return ({int(statement.true): 1.0} for statement in texts)

    def assess(self, predictor: Predictor, pairs: Pairs) -> tuple[Scores, np.ndarray]:
        """A model that has learned no matching task calls the higher half of its cosines true."""
        if self.name in predictor.labels:
            margins = self.log_odds(predictor, pairs)
        else:
            images, texts = predictor.embedded(pairs)
            cosines = (images[pairs.caption_images] * texts[pairs.caption_texts]).sum(axis=1)
            margins = cosines - np.median(cosines)
        right, owners = (margins > 0) == [s.true for s in pairs.captions], pairs.caption_images
        return matching_scores(margins, pairs.captions, owners), by_image(right, owners)

    def log_odds(self, predictor: Predictor, pairs: Pairs) -> np.ndarray:
        """[texts] that each is true of its image."""
        logits = np.concatenate(list(predictor.logits(self.name, pairs)))
        return logits[:, 1] - logits[:, 0]

    def asserts(self, text: Statement) -> str:
        return text if text.true else ""

    def label(self, text: Statement) -> str:
        return str(text.true)


def matching_scores(
    margins: np.ndarray, statements: Sequence[Statement], owners: np.ndarray
) -> Scores:
    """Accuracy, AUROC, AUPRC and the pairwise score, as percentages, less any that is undefined.

    Accuracy is ConStruct-VL's: each statement is judged on its own. The pairwise score is
    VL-CheckList's: a true statement must score strictly above its foil, or, if it names none,
    above a false statement about the same image.

    Args:
        margins: [n], above 0 where the statement is taken for true.
        owners: [n] the image of each.
    """
    true = np.array([statement.true for statement in statements])
    scores = {"accuracy": float(np.mean((margins > 0) == true))}
    if true.any() and not true.all():
        scores |= {"AUROC": auroc(margins, true), "AUPRC": auprc(margins, true)}

    false: dict[int, dict[str, float]] = defaultdict(dict)
    for row in np.flatnonzero(~true).tolist():
        false[owners[row]][statements[row]] = margins[row]
    wins = []
    for row in np.flatnonzero(true).tolist():
        foil, rivals = statements[row].foil, false[owners[row]]
        if beaten := [margins[row] > rivals[text] for text in rivals if foil in ("", text)]:
            wins.append(fmean(beaten))
    if wins:
        scores["pairwise"] = fmean(wins)
    return {name: 100 * score for name, score in scores.items()}
