"""A run's scores as text."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from comem_jax.common.display import REPEATED, printable
from comem_jax.report.continual import Score, continual_metrics
from comem_jax.report.formats import as_text
from comem_jax.report.verdicts import headline

_SUMMARY = ("last", "average", "transfer", "forgetting", "bwt", "fwt")
_RUNNING = ("last", "forgetting", "bwt", "fwt")
_REPEATS = (
    "many images share a caption, and mR credits a text only for its own image. "
    "See text_to_any_image"
)
_WIDEST = 8  # tasks; a longer stream gets a row for each in place of a column


def score_table(results: Mapping[str, Any]) -> str:
    """Formats the scores before and after each stage, and the continual metrics."""
    rows = _matrix(results) if len(results["tasks"]) <= _WIDEST else _row_for_each_task(results)
    cost = (
        f"memory {results['memory_bytes'] / 1e6:.2f} MB   "
        f"trainable parameters {results['trainable_parameters']:,}"
    )
    repeating = [
        printable(name)
        for name, details in zip(results["tasks"], results.get("details", ()), strict=False)
        if any(REPEATED in (scores or ()) for scores in details)
    ]
    notes = [f"{', '.join(repeating)}: {_REPEATS} in results.json."] if repeating else []
    last = [headline(verdict) for verdict in results.get("verdicts", [])[-1:] if verdict]
    summary = [_listed(results), *_by_kind(results), cost]
    if ledger := results.get("privacy"):
        summary.append(
            f"epsilon {ledger['epsilon']:.3g} at delta {ledger['delta']:g}, or "
            f"{ledger['epsilon_if_in_all']:.3g} for an image that was in every release"
        )
    return "\n".join([as_text(rows), "", *summary, *notes, *partial_rows_note(results), *last])


def partial_rows_note(results: Mapping[str, Any]) -> list[str]:
    """Says what the metrics rest on, if `evaluate.every` has left scores out."""
    if not (partial := results.get("partial_rows")):
        return []
    return [
        f"After {len(partial)} of the {len(results['scores'])} tasks, only the task just learned "
        "was scored (evaluate.every).",
        "Forgetting is from each task's best measured score, so it may be too low. A metric that "
        "needs a skipped score is n/a.",
    ]


def scores_text(scores: Mapping[str, float]) -> str:
    """Formats one evaluation, a score a line. A VQA accuracy gets its number of questions."""
    rows = {printable(name): name for name in scores if not name.startswith("questions")}
    width, lines = max(20, *(len(label) + 1 for label in rows)), []
    for label, name in rows.items():
        count = scores.get(name.replace("VQA accuracy", "questions")) if "VQA" in name else None
        lines.append(f"{label:<{width}}{scores[name]:6.2f}" + (f"  of {count:,}" if count else ""))
    return "\n".join(lines + [f"Here {_REPEATS}."] * (REPEATED in scores))


def _matrix(results: Mapping[str, Any]) -> list[list[str]]:
    labels, watched = model_labels(results), results["watched"]
    rows = [
        [_metric_names(results), *numbered(results["tasks"]), "mean", *map(watched_label, watched)]
    ]
    for model, scores in enumerate([results["zero_shot"], *results["scores"]]):
        mean = continual_metrics([scores], scores)["last"]
        others = [[column["zero_shot"], *column["scores"]][model] for column in watched]
        rows.append([labels[model], *map(score_text, [*scores, mean, *others])])
    return rows


def _row_for_each_task(results: Mapping[str, Any]) -> list[list[str]]:
    """Lists each task's score at three times, and the stream's metrics up to that task."""
    scores, progress = results["scores"], results["progress"]
    rows = [[_metric_names(results), "zero-shot", "learned", "now", *_RUNNING]]
    for j, name in enumerate(numbered(results["tasks"])):
        then = scores[j][j] if j < len(progress) else None
        running = [progress[j][key] if j < len(progress) else None for key in _RUNNING]
        now = scores[-1][j] if scores else None
        rows.append([name, *map(score_text, [results["zero_shot"][j], then, now, *running])])
    for column in results["watched"]:
        first, now = score_text(column["zero_shot"]), score_text([None, *column["scores"]][-1])
        rows.append([watched_label(column), first, "", now, *[""] * len(_RUNNING)])
    return rows


def _by_kind(results: Mapping[str, Any]) -> Iterator[str]:
    if len(results["by_kind"]) > 1:
        for kind, metrics in results["by_kind"].items():
            yield f"{kind} tasks: {_listed(metrics)}"
    if results["by_skill"]:
        yield f"by skill: {_listed(results['by_skill'])}"
    if (novel := results.get("novel_composition")) is not None:
        yield f"novel composition, mean of six skills: {score_text(novel)}"
    for label, summaries in (("", results["summary"]), (", unseen", results["unseen"]["summary"])):
        for kind, scores in summaries.items():
            if scores and kind != "retrieval":
                shown = {
                    name.rpartition("/answer_type/")[2]: score
                    for name, score in scores.items()
                    if not name.startswith("questions") and "question_type" not in name
                }
                yield f"{kind}{label}: {_listed(shown, shown)}"


def _listed(scores: Mapping[str, Any], names: Iterable[str] = _SUMMARY) -> str:
    return "   ".join(f"{printable(name)} {score_text(scores[name])}" for name in names)


def _metric_names(results: Mapping[str, Any]) -> str:
    return ", ".join(dict.fromkeys(results["metrics"]))


def watched_label(column: Mapping[str, Any]) -> str:
    return f"{printable(column['name'])} (watched)"


def score_text(score: Score) -> str:
    return "n/a" if score is None else f"{score:.2f}"


def model_labels(results: Mapping[str, Any]) -> list[str]:
    return ["zero-shot", *(f"after {name}" for name in numbered(results["stages"]))]


def numbered(names: Sequence[str]) -> list[str]:
    """Numbers the names that come again: "shop", "shop #2"."""
    turns = [names[: index + 1].count(name) for index, name in enumerate(names)]
    return [printable(n) + (f" #{t}" if t > 1 else "") for n, t in zip(names, turns, strict=True)]
