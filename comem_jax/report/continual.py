"""The summary metrics of a stream, from its score matrix."""

from collections.abc import Callable, Iterable, Sequence
from statistics import fmean

Score = float | None


def continual_metrics(
    scores: Sequence[Sequence[Score]], zero_shot: Sequence[Score]
) -> dict[str, Score]:
    """With R[i][j] = `scores[i][j]`, the score on task j after training task i, of T:

        last        mean of R[T][j]
        average     mean of all R[i][j]
        transfer    mean over j > 1 of the mean of R[i][j] for i < j
        forgetting  mean over j < T of max(R[i][j] for j <= i < T) - R[T][j]; can be negative
        bwt         mean over j < T of R[T][j] - R[j][j]
        fwt         mean over j > 1 of R[j - 1][j] - zero_shot[j]

    A metric is None where it is undefined, as most are for a single row, and where a score that
    it needs is None: a mean over whichever tasks happen to be left would mislead.
    """
    final, old, new = (scores[-1] if scores else []), range(len(scores) - 1), range(1, len(scores))
    columns = list(zip(*scores, strict=True))
    best = [_reduced(max, columns[j][j:-1]) for j in old]
    return {
        "last": _mean(final),
        "average": _mean(score for row in scores for score in row),
        "transfer": _mean(_mean(columns[j][:j]) for j in new),
        "forgetting": _mean(_minus(best[j], final[j]) for j in old),
        "bwt": _mean(_minus(final[j], scores[j][j]) for j in old),
        "fwt": _mean(_minus(scores[j - 1][j], zero_shot[j]) for j in new),
    }


def _mean(values: Iterable[Score]) -> Score:
    return _reduced(fmean, values)


def _reduced(reduce: Callable[[list[float]], float], values: Iterable[Score]) -> Score:
    values = list(values)
    known = [value for value in values if value is not None]
    return reduce(known) if known and len(known) == len(values) else None


def _minus(first: Score, second: Score) -> Score:
    return None if first is None or second is None else first - second
