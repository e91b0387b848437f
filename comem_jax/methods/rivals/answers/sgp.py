"""Symbolic replay with Scene Graphs as Prompts (Lei et al., 2023). It keeps no image."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from comem_jax.common.randomness import Seeds
from comem_jax.common.snapshots import Snapshot
from comem_jax.data.examples import Answers, Example, Task
from comem_jax.devices import hosts
from comem_jax.losses import cross_entropy
from comem_jax.methods.base import Scalars, Statistics, Step
from comem_jax.methods.rivals.shared.base import Rival
from comem_jax.methods.rivals.shared.replay_models import FineTuned, LineCounts, ReplayModel
from comem_jax.model import Predictor
from comem_jax.model.glimpses import meanings
from comem_jax.tasks import KINDS

_BETWEEN = " | "
_MOST_FACTS, _MOST_LINES = 3, 4096  # in a scene; and that are taken of a task


class Settings(NamedTuple):
    replay: float = 1.5
    scenes: float = 1.0  # teaches the head to read a scene's text in the image's place
    strength: float = 0.02  # of a scene's text, which names the answer more plainly than an image
    lines: Annotated[int, "above 0"] = 256  # that are generated for each earlier task
    model: str = ""  # a causal language model, such as distilbert/distilgpt2; empty for counts


class Lines(NamedTuple):
    """Questions on scenes that are only described."""

    scenes: np.ndarray  # [N, J] what each scene's text means
    questions: np.ndarray  # [N, Dt]
    answers: np.ndarray  # [N, 1]


class SGP(Rival):
    """A language model learns lines of question, answer and scene, and later writes its own."""

    settings = Settings()
    kinds, term_names = ("vqa",), ("replay", "scenes")
    stores_data = acts_on_first_task = True

    def __init__(self, config: ConfigDict, pretrained: Predictor) -> None:
        super().__init__(config, pretrained)
        name = self.settings.model
        self.writer: ReplayModel = FineTuned(name) if name else LineCounts(self.budget_bytes)

    def check(self) -> None:
        self.require_room(self.writer.least_bytes(), "its language model")

    def start_task(
        self, task: Task, student: Predictor, teacher: Predictor, seeds: Seeds
    ) -> Statistics:
        chosen = seeds.rng("lines").permutation(len(task.train))[:_MOST_LINES]
        self._real = [line for row in chosen for line in lines_of(task.train[row])][:_MOST_LINES]
        write, count = hosts.from_lead(self.writer.write), self.settings.lines
        self._written = [
            write(old, count, seeds.rng("writing", old)) for old in range(seeds.position)
        ]
        known = student.model.labels.get("vqa", ())
        targets = [target for example in task.train for target in example.targets]
        labels = KINDS["vqa"].labels(known, targets, self.config)
        written = [line for lines in self._written for line in lines]
        both = {"scenes": (self._real, labels), "replay": (written, labels[: len(known)])}
        self._lines = {term: _encoded(*each, student) for term, each in both.items()}
        usable = len(self._lines["replay"].answers) / len(written) if written else None
        statistics = {} if usable is None else {"replay/usable_lines": usable}
        return super().start_task(task, student, teacher, seeds) | statistics

    def draw(self, seeds: Seeds, step: int) -> tuple[Any, Statistics]:
        size, rng, drawn = self.config.train.batch_size, seeds.rng("replay", step), {}
        for term, lines in self._lines.items():
            if count := len(lines.answers):
                rows = rng.integers(count, size=size)
                drawn[term] = Lines(*(part[rows] for part in lines))
        return drawn, {}

    def terms(self, step: Step) -> tuple[Scalars, Scalars]:
        """A replayed scene is laid over an image of the current batch.

        On its own, it is so unlike any image that the head would keep the old answers for it alone.
        """
        head, heads, terms = step.student.task_heads["vqa"], step.student.heads, {}
        shown = {"images": heads.embed_images(step.pairs.images), **(step.pairs.extras or {})}
        shown, blank = jax.lax.stop_gradient((shown, head.centres[0]))
        for term, lines in step.drawn.items():
            scenes = self.settings.strength * lines.scenes
            seen = {"images": blank + scenes}
            if term == "replay":  # the mesh may have padded the batch
                seen = {name: rows[: len(scenes)] + scenes for name, rows in shown.items()}
            logits = head(texts=heads.embed_texts(lines.questions), **seen)
            credits = np.ones(lines.answers.shape, np.float32)
            terms[term] = cross_entropy(logits, lines.answers, credits, credits[:, 0] > 0)
        return terms, {}

    def end_task(self, task: Task, student: Predictor, seeds: Seeds) -> Statistics:
        @hosts.from_lead
        def taught() -> Snapshot:
            self.writer.learn(self._real, self._written, seeds.rng("teaching"))
            return self.writer.snapshot()

        self.restore(taught())
        del self._real, self._written, self._lines
        return {}

    def snapshot(self) -> Snapshot:
        return self.writer.snapshot()

    def restore(self, snapshot: Snapshot) -> None:
        self.writer.restore(snapshot)

    def memory_summary(self) -> dict[str, int]:
        return {"bytes": sum(array.nbytes for array in self.snapshot().arrays.values())}


def lines_of(example: Example) -> list[str]:
    """A line for each question. The scene is the data's own triplets, or else the answers."""
    answers = [KINDS["vqa"].label(target) for target in example.targets]
    facts = [" ".join(fact) for given in example.triplets for fact in given or ()]
    lines = []
    for question, answer in zip(example.texts, answers, strict=True):
        scene = list(dict.fromkeys(facts or [answer, *sorted(answers)]))[:_MOST_FACTS]
        parts = (question, answer, ", ".join(scene))
        lines.append(_BETWEEN.join(" ".join(part.replace("|", " ").split()) for part in parts))
    return lines


def _encoded(lines: Sequence[str], labels: Sequence[str], student: Predictor) -> Lines:
    """The lines that have their three parts, and an answer that is among the `labels`."""
    kind = KINDS["vqa"]
    places = {kind.label(Answers((label,))): place for place, label in enumerate(labels)}
    split = (line.split(_BETWEEN) for line in lines)
    if not (sound := [parts for parts in split if len(parts) == 3 and parts[1] in places]):
        return Lines(*[np.zeros((0, 1))] * 3)
    questions, answers, scenes = zip(*sound, strict=True)
    said = meanings(scenes, student.encoder)
    numbers = np.array([[places[answer]] for answer in answers], np.int32)
    return Lines(said, student.encoder.prompts(questions), numbers)
