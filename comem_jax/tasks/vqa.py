"""Visual question answering, as a choice among the answers that have been met so far."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean, harmonic_mean

import numpy as np

from comem_jax.data.examples import Question
from comem_jax.features.sets import Pairs
from comem_jax.model.model import Predictor
from comem_jax.tasks.answers import accuracy, credit, normalised
from comem_jax.tasks.base import Classification, Scores, by_image


class Vqa(Classification):
    name, metric = "vqa", "VQA accuracy"

    def labels(
        self, known: tuple[str, ...], texts: Sequence[Question], limit: int
    ) -> tuple[str, ...]:
        """Each question's likeliest answer, the commonest first, as it is most often spelled."""
        spellings = defaultdict[str, Counter](Counter)
        for question in texts:
            spellings[self.label(question)][_likeliest(question)] += 1
        usual = {meaning: counts.most_common(1)[0][0] for meaning, counts in spellings.items()}
        old = {_meaning(answer): answer for answer in known}
        new = sorted((m for m in usual if m not in old), key=lambda m: -spellings[m].total())
        # Some benchmarks compare spellings, so an early "none" must not keep "0" out for good.
        respelled = (m if usual.get(m) == m else answer for m, answer in old.items())
        return (*respelled, *(usual[meaning] for meaning in new[:limit]))

    def targets(
        self, texts: Iterable[Question], labels: Sequence[str]
    ) -> Iterator[dict[int, float]]:
        index = {_meaning(answer): position for position, answer in enumerate(labels)}
        for question in texts:
            votes = Counter(map(_meaning, question.answers))
            yield {index[a]: credit(n, votes.total()) for a, n in votes.items() if a in index}

    def assess(self, predictor: Predictor, pairs: Pairs) -> tuple[Scores, np.ndarray]:
        """A model that has learned no VQA task has no answer to give, and scores 0."""
        earned = [0.0] * len(pairs.captions)
        if self.name in predictor.labels:
            earned = list(map(accuracy, self.answers(predictor, pairs), pairs.captions))
        return vqa_scores(earned, pairs.captions), by_image(earned, pairs.caption_images)

    def answers(self, predictor: Predictor, pairs: Pairs) -> list[str]:
        """The likeliest answer to each text."""
        labels, chunks = predictor.labels[self.name], predictor.logits(self.name, pairs)
        return [labels[best] for logits in chunks for best in logits.argmax(axis=1)]

    def summary(self, tasks: Sequence[Scores]) -> Scores:
        """As if the tasks' questions were one set."""
        counts, sums = defaultdict[str, float](float), defaultdict[str, float](float)
        for scores in tasks:
            for part in (n.removeprefix("questions") for n in scores if n.startswith("questions")):
                counts[part] += scores[f"questions{part}"]
                sums[part] += scores[f"questions{part}"] * scores[self.metric + part]
        return _by_type({part: (sums[part] / count, count) for part, count in counts.items()})

    def asserts(self, text: Question) -> str:
        answer = self.label(text)
        return "" if answer in ("no", "0") else f"{text} {answer}".removesuffix(" yes")

    def label(self, text: Question) -> str:
        return _meaning(_likeliest(text))


def vqa_scores(earned: Sequence[float], questions: Sequence[Question]) -> Scores:
    """The accuracy and the number of questions: overall, by answer type and by question type."""
    parts = defaultdict(list)
    for score, question in zip(earned, questions, strict=True):
        parts[""].append(score)
        for name in ("answer_type", "question_type"):
            if value := getattr(question, name):
                parts[f"/{name}/{value}"].append(score)
    return _by_type({part: (100 * fmean(scores), len(scores)) for part, scores in parts.items()})


def _by_type(parts: dict[str, tuple[float, float]]) -> Scores:
    """With TDIUC's two means over the question types."""
    scores = {Vqa.metric + part: parts[part][0] for part in sorted(parts)}
    if types := [score for part, (score, _) in parts.items() if part.startswith("/question_type/")]:
        scores["mean per type"] = fmean(types)
        scores["harmonic mean per type"] = float(harmonic_mean(types))
    return scores | {f"questions{part}": parts[part][1] for part in sorted(parts)}


def _likeliest(question: Question) -> str:
    votes = Counter(map(_meaning, question.answers))
    return max(question.answers, key=lambda answer: votes[_meaning(answer)])


def _meaning(answer: str) -> str:
    return normalised(answer) or answer.lower()  # "A" may be an answer as well as an article
