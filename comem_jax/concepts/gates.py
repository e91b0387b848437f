"""The two gates: on a triplet's confidence (Eq. 3) and on the teacher's entropy (Eq. 3 and 14)."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GateSettings:
    """The gates' settings. `presets/retrieval.py` explains each."""

    confidence: float
    head_weight: float
    relation_weight: float
    tail_weight: float
    entropy_quantile: float
    entropy_nats: float


def triplet_confidence(scores: np.ndarray, settings: GateSettings) -> np.ndarray:
    """Eq. 3: the weighted geometric mean of `scores` [..., 3] of head, relation and tail."""
    weights = np.array([settings.head_weight, settings.relation_weight, settings.tail_weight])
    return np.prod(scores ** (weights / weights.sum()), axis=-1)


def entropy_threshold(reference: np.ndarray, settings: GateSettings) -> float:
    """Returns the paper's xi: `entropy_nats` if that is set, or else a quantile of `reference`."""
    if settings.entropy_nats:
        return settings.entropy_nats
    return float(np.quantile(reference, settings.entropy_quantile)) if len(reference) else np.inf


def warn_of_idle_gates(statistics: Mapping[str, float], task: str) -> None:
    """Warns of each pass rate in `statistics` that is near 0 or 100%."""
    for name, rate in statistics.items():
        if name.startswith("gate/") and not 0.02 < rate < 0.99:
            what = "everything" if rate > 0.5 else "nothing"
            message = "%s is %.0f%% on %r: that gate passes almost %s. See the gate.* settings."
            logger.warning(message, name, 100 * rate, task, what)
