"""The adversarial task orders of the paper's A.2.5. Only texts are read to find them."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import combinations
from statistics import fmean

import numpy as np

from comem_jax.common.records import Concept
from comem_jax.concepts import Extractor
from comem_jax.data.examples import Task
from comem_jax.data.streams.sources import some_examples
from comem_jax.memory.graph import npmi
from comem_jax.tasks import KINDS
from comem_jax.tasks.base import claims_of

_Texts = Sequence[frozenset[Concept]]  # the concepts of each text


def ordered(tasks: Sequence[Task], order: str, parser: Extractor) -> list[str]:
    """The tasks' names, by rising score. Frequencies are taken over the whole stream."""
    texts = []
    for task in tasks:
        said, _, supplied = claims_of(some_examples(task.train), KINDS[task.kind])
        texts.append([frozenset(parse.concepts) for parse in parser.parse(said, (), supplied)])
    scores = ORDERS[order](texts)
    return [tasks[index].name for index in sorted(range(len(tasks)), key=scores.__getitem__)]


def _log_frequencies(tasks: Sequence[_Texts]) -> list[float]:
    """For each task, the mean log count of the concepts that it mentions."""
    counts = Counter(concept for texts in tasks for text in texts for concept in text)
    return [fmean([math.log(counts[c]) for text in texts for c in text] or [0]) for texts in tasks]


def _npmis(tasks: Sequence[_Texts]) -> list[float]:
    """For each task, the mean NPMI of the pairs of concepts that share a text."""
    pairs = [[pair for text in texts for pair in combinations(sorted(text), 2)] for texts in tasks]
    counts = Counter(concept for texts in tasks for text in texts for concept in text)
    together, total = Counter(pair for task in pairs for pair in task), sum(map(len, tasks))

    def plausibility(first: Concept, second: Concept) -> float:
        found = np.array([together[first, second], counts[first], counts[second]])
        return float(npmi(found[0], found[1], found[2], total))

    return [fmean([plausibility(*pair) for pair in task] or [0]) for task in pairs]


ORDERS: dict[str, Callable[[Sequence[_Texts]], list[float]]] = {
    "long_tail_first": _log_frequencies,
    "low_to_high_npmi": _npmis,
}
