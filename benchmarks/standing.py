"""Tunes every method on `val`, runs it on `test`, and prints where CoMem stands, in Markdown.

    python -m benchmarks.standing OUT DATA

DATA has the folders of `real_data.py`. The same command resumes. To run a part, give `--only` a
regular expression for `STREAM/METHOD`, such as `slake/`. Several parts may run at once.
"""

import argparse
import math
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from benchmarks.real_data import SEEDS, STREAMS, WATCHING, command_line, finished, trial
from benchmarks.stream import spread, table
from comem_jax.cli.terminal import run_command
from comem_jax.report import runs
from comem_jax.report.bootstrap import difference
from comem_jax.runs.sweeps import Trial, run_trial
from comem_jax.training.metrics import NonFiniteLoss

BUDGETS = (2.0, 0.5)
ON_VAL = {"evaluate.split": "val", "evaluate.every": 1000}  # only the last scores count
DESCRIPTIONS = Path(__file__).with_name("class_descriptions.json")  # model-written


class Ladder(NamedTuple):
    """A setting's values. The middle three are tried, and then any beyond an end that wins."""

    key: str
    values: Sequence[float]
    erratic: bool = False  # its scores follow no slope, so every value is tried

    @property
    def first_places(self) -> list[int]:
        middle = len(self.values) // 2
        return list(range(len(self.values))) if self.erratic else [middle, middle - 1, middle + 1]

    @property
    def middle(self) -> float:
        return self.values[len(self.values) // 2]


def around(key: str, middle: float, step: float = 10**0.5) -> Ladder:
    return Ladder(key, [float(f"{middle * step**power:.1g}") for power in range(-3, 4)])


RATES = {
    "stream": around("train.learning_rate", 2e-4, 2),
    "classes": around("train.learning_rate", 3.16e-4),
    "slake": around("fusion.learning_rate", 1e-3),
    "outfits": around("fusion.learning_rate", 1e-3),
    "masks": around("decoder.learning_rate", 2e-3),
}
OWN_RATES = {
    "lada": around("rivals.lada.rate", 3.16e-3),
    "clap4clip": around("rivals.clap4clip.rate", 1e-3),
    "rail": around("rivals.rail.gamma", 0.1),  # it takes no step, and this is its other setting
}
MAIN_SETTINGS = {
    "lwf": around("distillation", 0.5),
    "ewc": around("penalty", 5e5, 10),
    "er": around("replay", 0.316),
    "derpp": around("logits", 0.1, 10),
    "wise_ft": Ladder("share", [0.3, 0.5, 0.7, 0.8, 0.9]),
    "modx": around("alignment", 20),
    "zscl": around("distillation", 1),
    "ctp": around("topology", 1),
    "cclip": around("consolidation", 0.1),
    "pair_distill": around("distillation", 10),
    "gaussian": around("distillation", 10),
    "zaf": around("stability", 1),
    "quad": around("questions", 1),
    "rail": around("ridge", 1e-3, 10),
    "dkr": around("rectified", 1),
    "incclip": around("replay", 0.1),
    "gift": around("penalty", 0.1, 10),
    "mg_clip": around("tolerance", 0.02),
    "engine": Ladder("share", [0.2, 0.5, 0.8, 0.99, 1]),
    "proxy_fda": around("alignment", 1),
    "lada": around("replay", 1),
    "clap4clip": around("language", 0.1, 10),
    "vqacl": around("replay", 1),
    "cl_moe": Ladder("momentum", [0.3, 0.5, 0.7, 0.9, 1]),
    "sgp": Ladder("strength", [0.001, 0.005, 0.02, 0.08, 0.3]),
}
# Retrieval has no classifier to take a share.
ON_ONE_STREAM = {("stream", "engine"): around("text", 2)}
RIVALS = {
    "stream": """dkr incclip gift mg_clip engine pair_distill gaussian derpp modx lwf ewc er wise_ft
        cclip zscl ctp""",
    "classes": "rail lada clap4clip engine mg_clip proxy_fda gift",
    "slake": "vqacl sgp cl_moe quad",
    "outfits": "zaf",
    "masks": "lwf",
}
DRAWING_NOTHING = {("classes", "comem"), ("classes", "rail")}  # so one seed stands for all


ERRATIC = {("classes", "finetune"), ("slake", "finetune")}
UNTUNED = ("comem", "joint", "blind")  # the defaults that users get, and two controls
BLIND = {"method": "joint", "fusion.blind": True}  # what the text alone gives away


def methods_on(stream: str) -> list[str]:
    controls = ["joint", "blind"] if stream in ("slake", "outfits") else ["joint"]
    return ["comem", "finetune", *RIVALS[stream].split(), *controls]


def ladders(stream: str, method: str) -> Iterator[Ladder]:
    if main := ON_ONE_STREAM.get((stream, method), MAIN_SETTINGS.get(method)):
        yield main._replace(key=f"rivals.{method}.{main.key}")
    if method not in UNTUNED:
        yield OWN_RATES.get(method, RATES[stream])._replace(erratic=(stream, method) in ERRATIC)


class Study(NamedTuple):
    """One method on one stream. Unless it `may_run`, it only reads what is there."""

    stream: str
    method: str
    options: argparse.Namespace
    may_run: bool

    def tested(self) -> tuple[dict[str, float], dict[float, list[runs.SavedRun]]]:
        """The chosen settings, and each budget's runs with them; none unless all have ended."""
        chosen = {ladder.key: ladder.middle for ladder in ladders(self.stream, self.method)}
        for ladder in ladders(self.stream, self.method):
            if (best := self._best(ladder, chosen)) is None:
                return {}, {}
            chosen[ladder.key] = best
        found: dict[float, list[runs.SavedRun]] = {}
        for budget in BUDGETS:
            larger = found.get(BUDGETS[0], [])
            if larger and all(run.results["memory_bytes"] < budget * 1e6 for run in larger):
                found[budget] = larger  # the smaller budget would not bind
                continue
            settings = chosen | {"memory.budget_mb": budget}
            seeds = SEEDS[:1] if (self.stream, self.method) in DRAWING_NOTHING else SEEDS
            made = [self._run(self._trial(f"test-{budget:g}MB", seed, settings)) for seed in seeds]
            found[budget] = list(filter(None, made)) if all(made) else []
        return chosen, found

    def _best(self, ladder: Ladder, others: dict[str, float]) -> float | None:
        wanted, scores = ladder.first_places, {}
        while wanted:
            for place in wanted:
                settings = others | {ladder.key: ladder.values[place]}
                name = "-".join(["val", *(f"{value:g}" for value in settings.values())])
                attempt = self._trial(name, SEEDS[0], settings | ON_VAL)
                if not ((run := self._run(attempt)) or self._divergence_note(attempt).exists()):
                    return None
                scores[place] = run.results["last"] if run else -math.inf
            best = max(scores, key=scores.__getitem__)
            wanted = [p for p in (best - 1, best + 1) if p in range(len(ladder.values))]
            wanted = [place for place in wanted if place not in scores]
        return ladder.values[best]

    def _trial(self, name: str, seed: int, settings: dict) -> Trial:
        method = BLIND if self.method == "blind" else {"method": self.method}
        settings = method | settings | self.options.overrides
        if (self.stream, self.method) == ("classes", "engine"):
            settings["rivals.engine.descriptions"] = self.options.out / DESCRIPTIONS.name
        return trial(self.options.data, self.stream, f"{self.method}/{name}", seed, settings)

    def _run(self, run: Trial) -> runs.SavedRun | None:
        note = self._divergence_note(run)
        if self.may_run and not note.exists():
            try:
                run_trial(run, str(self.options.out), keep_models=False)
            except NonFiniteLoss as error:
                note.write_text(f"{error}\n")
        return finished(run, self.options.out)

    def _divergence_note(self, run: Trial) -> Path:
        return self.options.out / run.folder / "diverged.txt"


def scores_of(seeds: Sequence[runs.SavedRun], key: str = "last") -> str:
    values = [
        run.results["watched"][0]["scores"][-1] if key == "general" else run.results[key]
        for run in seeds
    ]
    return spread(values) if seeds else ""


def against(seeds: Sequence[runs.SavedRun], comem: Sequence[runs.SavedRun]) -> str:
    if seeds is comem or not (seeds and comem):
        return ""
    gap = difference(seeds, comem)
    return f"{gap.verdict} ({gap.low:.2f}, {gap.high:.2f})" if gap else "untested"


def print_tables(options: argparse.Namespace) -> None:
    standing: dict[str, dict[str, str]] = {}
    for stream in STREAMS:
        found = {m: Study(stream, m, options, False).tested() for m in methods_on(stream)}
        comem, rows = found["comem"][1], []
        for method, (chosen, by_budget) in found.items():
            if not scores_of(seeds := by_budget.get(BUDGETS[0], [])):
                continue
            standing.setdefault(method, {})[stream] = scores_of(seeds)
            if stream in WATCHING:
                standing[method][f"general, after {stream}"] = scores_of(seeds, "general")
            row = [method, ", ".join(f"{k.split('.')[-1]} {v:g}" for k, v in chosen.items())]
            for budget, own in by_budget.items():
                row += [scores_of(own), against(own, comem[budget])]
            megabytes = fmean(run.results["memory_bytes"] for run in seeds) / 1e6
            rows.append([*row, scores_of(seeds, "forgetting"), f"{megabytes:.2f}"])
        budgets = [name for b in BUDGETS for name in (f"At {b:g} MB", "Against CoMem")]
        if rows:
            table([stream, "Chosen", *budgets, "Forgetting", "MB"], rows)
    columns = [*STREAMS, *(f"general, after {stream}" for stream in WATCHING)]
    table(["", *columns], [[m, *(own.get(c, "") for c in columns)] for m, own in standing.items()])


def main() -> int:
    options = command_line(__doc__)

    def everything() -> None:
        options.out.mkdir(parents=True, exist_ok=True)
        shutil.copy(DESCRIPTIONS, options.out)  # so that another checkout can resume
        for stream in STREAMS:
            for method in methods_on(stream):
                if re.search(options.only, f"{stream}/{method}"):
                    Study(stream, method, options, True).tested()
        print_tables(options)

    return run_command(everything, options.overrides)


if __name__ == "__main__":
    sys.exit(main())
