"""How well scores separate two classes. Both take scores [n] and booleans [n] of both values."""

import numpy as np
from scipy import stats


def auroc(scores: np.ndarray, true: np.ndarray) -> float:
    """The chance that a true item scores above a false one; a tie counts as half."""
    positives, negatives = true.sum(), (~true).sum()
    wins = stats.rankdata(scores)[true].sum() - positives * (positives + 1) / 2
    return float(wins / (positives * negatives))


def auprc(scores: np.ndarray, true: np.ndarray) -> float:
    """Average precision: over the true items, the precision among all that score as high."""
    as_high = stats.rankdata(-scores, method="max")[true]
    return float(np.mean(stats.rankdata(-scores[true], method="max") / as_high))
