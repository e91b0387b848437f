"""The Python API: a model that keeps learning, and the run that records it."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from ml_collections import ConfigDict
from scipy import special

from comem_jax import backbones
from comem_jax.common.errors import UserError
from comem_jax.common.files import new_folder
from comem_jax.common.snapshots import Snapshot
from comem_jax.common.trees import named_arrays
from comem_jax.config import loading as configs
from comem_jax.config.resuming import with_own_settings
from comem_jax.data.examples import Example, Task, kind_of
from comem_jax.data.in_memory import ImageLike, as_image_source
from comem_jax.devices import hosts
from comem_jax.features.sets import Pairs
from comem_jax.model.calibration import fit_scale_and_bias
from comem_jax.report.runs import is_finished
from comem_jax.report.table import score_table
from comem_jax.runs import intake
from comem_jax.runs.reporting import logged_metrics
from comem_jax.runs.run import Run
from comem_jax.runs.storage.checkpoints import Mark
from comem_jax.runs.storage.workdir import Workdir
from comem_jax.tasks import KINDS, Matching, Vqa

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike


class Learner:
    """A CLIP or SigLIP model that learns one task after another.

    Args:
        config: from `load_config`; by default, CoMem on SigLIP B/16.
        workdir: where the run is saved as it goes. If a run is there, it is continued: it keeps
            its own value of each setting that `config` leaves alone, and refuses one that `config`
            changes. Without one, a temporary folder serves until `save`.
    """

    _refusal: UserError | None  # why it may not learn in this workdir

    def __init__(self, config: ConfigDict | None = None, workdir: PathLike | None = None) -> None:
        self._temporary = tempfile.TemporaryDirectory(prefix="comem-")
        folder = Workdir(self._temporary.name if workdir is None else workdir)
        marks = folder.checkpoints.marks()
        newest = folder.checkpoints.load_newest(marks)
        stored = newest[1].facts["run"]["config"] if newest else None
        if config is None:
            config = configs.stored_config(stored) if stored else configs.load_config()
        configs.check_config(config)
        config = configs.with_absolute_paths(config)
        if stored:
            config = with_own_settings(config, stored)
            if changes := configs.changed_settings(stored, config):
                raise _other_settings(folder, changes)
        self._open(config, folder, marks, newest[1] if newest else None)

    @classmethod
    def load(
        cls,
        workdir: PathLike,
        *,
        after: int | None = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> Self:
        """Opens a saved run, to use its model or to go on learning.

        Args:
            after: the model after this many tasks, in place of the newest. Such a learner goes on
                learning only once it is saved elsewhere, so the later tasks are never lost.
            overrides: settings to change, by dotted key. The same holds for those that affect
                training. `backbone` points to weights that have moved.
        """
        folder = Workdir(workdir)
        marks = folder.checkpoints.marks()
        mark, snapshot = folder.newest(after)
        stored = snapshot.facts["run"]["config"]
        config = configs.stored_config(stored, configs.NOT_REMEMBERED | dict(overrides or {}))

        learner = cls.__new__(cls)
        learner._open(config, folder, marks, snapshot)
        if unfinished := learner._run.unfinished:
            model = f"that after task {mark.tasks}" if mark.tasks else "the pretrained one"
            name = unfinished.facts["name"]
            logger.warning("%r is unfinished. Until it is finished, the model is %s.", name, model)
        if changes := configs.changed_settings(stored, config):
            learner._refusal = _other_settings(folder, changes)
        elif after is not None and mark != marks[-1]:
            learner._refusal = UserError(
                f"{folder.path} has gone on past task {after}. Save this model to a new workdir, "
                "and learn there."
            )
        return learner

    def learn(
        self,
        data: PathLike | intake.InMemory,
        *,
        name: str | None = None,
        test: intake.InMemory = (),
        watch: Sequence[PathLike] = (),
    ) -> dict[str, Any]:
        """Learns one more task, scores every task whose data is still there, and saves.

        A task that was interrupted is resumed. One that has just been learned is not repeated.

        Args:
            data: a task's folder or file; a table with a file's columns, as a DataFrame, an Arrow
                table, a Hugging Face dataset or a list of dicts; or rows of (image, caption or
                captions), of (image, statement, True or False), or of (image, question, answer or
                answers). An image is a path, bytes, a Pillow image or uint8 pixels.
            name: by default the folder's. A name that comes again is a new step of that domain.
            test: a table or rows to score the task on, in place of the data's own.
            watch: evaluation-only sets, to be scored from now on beside `evaluate.watch`.

        Returns:
            `results`.
        """
        task = intake.task_to_learn(self._run, data, name, test)
        tasks = [] if self._run.has_just_learned(task, bool(name or task.source)) else [task]
        return self._learn(tasks, [watch] if isinstance(watch, PathLike) else watch)

    def learn_stream(self) -> dict[str, Any]:
        """Learns the tasks that the config's `data` names, less those that are finished."""
        return self._learn(intake.rest_of_stream(self._run), ())

    def evaluate(
        self, data: PathLike | intake.InMemory, *, split: str = "test"
    ) -> dict[str, float]:
        """All the scores of the data's kind, on a folder, a file, a table or rows, as in `learn`.

        Data without splits is scored whole, unless this run has learned from that file.
        """
        examples = intake.examples_to_score(self._run, data, split)
        pairs = Pairs.encode(examples, self._run.encoder)
        return KINDS[kind_of(examples)].evaluate(self._run.trainer.ranker, pairs)

    def answer(self, image: ImageLike, question: str) -> str:
        """The likeliest of the answers that the model has met in its VQA tasks."""
        pairs = self._one_pair(image, question, Vqa.name)
        return Vqa().answers(self._run.trainer.predictor, pairs)[0]

    def match(self, image: ImageLike, statement: str) -> float:
        """The probability that a statement is true of an image, once a matching task is learned."""
        pairs = self._one_pair(image, statement, Matching.name)
        return float(special.expit(Matching().log_odds(self._run.trainer.predictor, pairs)[0]))

    def embed_images(self, images: Iterable[ImageLike]) -> np.ndarray:
        """Unit vectors [N, width] for paths, Pillow images or uint8 arrays."""
        if isinstance(images, str | os.PathLike):
            raise UserError("embed_images takes a list of images. For one, pass [image].")
        features = self._run.encoder.images([as_image_source(image) for image in images])
        return backbones.image_embeddings(self._heads, features)

    def embed_texts(self, texts: Iterable[str]) -> np.ndarray:
        """Unit vectors [N, width]. The dot product with an image's is their cosine."""
        if isinstance(texts, str):
            raise UserError("embed_texts takes a list of texts. For one, pass [text].")
        texts = list(texts)
        if not all(isinstance(text, str) for text in texts):
            raise UserError("embed_texts takes texts only. Leave out the missing values.")
        return backbones.text_embeddings(self._heads, self._run.encoder.texts(texts))

    def save(self, workdir: PathLike) -> None:
        """Copies the run, up to its last finished task, to a new workdir, and continues there."""
        run, target = self._run, Workdir(workdir)
        if target.path == run.workdir.path and not self._refusal:
            return
        self._check_not_edited()
        with target.writing():
            if target.checkpoints.marks():
                raise UserError(f"{target.path} already holds a run. Save to a new folder.")
            run.move_to(target)
        self._marks, self._revision, self._refusal = target.checkpoints.marks(), "", None

    @hosts.from_lead
    def export(self, folder: PathLike) -> None:
        """Writes a folder that `transformers.AutoModel` and `AutoProcessor` load."""
        run = self._run
        fit = fit_scale_and_bias(list(run.board.histograms.values()))
        scale, bias = fit or (run.backbone.logit_scale, run.backbone.logit_bias)
        tuned = run.trainer.tuned
        backbone = replace(run.backbone, model=tuned.merged()) if tuned else run.backbone
        with new_folder(folder) as staging:
            backbones.export_model(backbone, self._heads, scale, bias, staging)
        if kinds := " and ".join(run.trainer.labels):
            logger.warning(
                "transformers has no place for the %s head, so the export gives embeddings only. "
                "Keep the workdir for `comem answer` and `comem match`.",
                kinds,
            )

    @property
    def results(self) -> dict[str, Any]:
        """The scores and statistics so far, as in `results.json`."""
        return self._run.results()

    @property
    def fingerprint(self) -> str:
        """Names the weights, the tokenizer and the image processing.

        Embeddings are comparable only under the same fingerprint.
        """
        parts = self._weights_fingerprint + self._run.backbone.input_fingerprint
        return hashlib.sha256(parts.encode()).hexdigest()[:24]

    def __str__(self) -> str:
        return score_table(self.results)

    def _repr_html_(self) -> str:
        """In a notebook: the table and the plots."""
        from comem_jax.report.page import notebook_html  # Matplotlib is slow to import

        logged, budget = logged_metrics(self._run.workdir), self._run.config.memory.budget_mb
        return notebook_html(self.results, logged, budget, str(self))

    @property
    def _weights_fingerprint(self) -> str:
        digest = hashlib.sha256(self._run.backbone.fingerprints["trunks"].encode())
        for part in (self._heads, self._run.trainer.params.get("trunks")):
            for _, weights in sorted(named_arrays(part).items()):
                digest.update(weights.tobytes())
        return digest.hexdigest()[:24]

    @property
    def _heads(self) -> backbones.Heads:
        return self._run.trainer.student

    def _one_pair(self, image: ImageLike, text: str, kind: str) -> Pairs:
        if kind not in self._run.trainer.labels:
            raise UserError(
                f"This model has learned no {kind} task, so it has no head for that. "
                "Add one with `comem learn`; docs/data.md shows the columns."
            )
        if not isinstance(text, str) or not text.strip():
            raise UserError(f"Give one question or statement, as text, not {text!r}.")
        return Pairs.encode([Example(as_image_source(image), (text.strip(),))], self._run.encoder)

    def _check_not_edited(self) -> None:
        """Or this object would write back what was forgotten."""
        workdir = self._run.workdir
        if workdir.checkpoints.revision() != self._revision:
            raise UserError(f"`comem forget` has edited {workdir.path}. Open it again.")

    def _open(
        self, config: ConfigDict, workdir: Workdir, marks: list[Mark], snapshot: Snapshot | None
    ) -> None:
        self._run = Run(config, backbones.load_backbone(config.backbone), workdir)
        self._marks, self._revision = marks, workdir.checkpoints.revision()
        self._refusal = None
        if snapshot:
            self._run.restore(snapshot)

    def _learn(self, tasks: Sequence[Task], watch: Sequence[PathLike]) -> dict[str, Any]:
        run, checkpoints = self._run, self._run.workdir.checkpoints
        if self._refusal:
            raise self._refusal
        with run.workdir.writing():
            self._check_not_edited()
            if checkpoints.marks() != self._marks:
                raise UserError(f"Another run has written to {run.workdir.path}. Open it again.")
            if not self._marks and is_finished(run.workdir.last_results()):
                raise UserError(
                    f"{run.workdir.path} has a finished run's scores, but its checkpoints are "
                    "gone, so it cannot go on. Use a new workdir."
                )
            run.check_nothing_is_lost(tasks)
            try:
                for mark in self._marks:
                    if mark > run.mark:
                        checkpoints.set_aside(mark)
                run.learn(tasks, intake.sets_to_watch(run, watch))
            except BaseException:
                if hosts.count() == 1:
                    self._marks = checkpoints.marks()
                else:
                    self._refusal = UserError("The hosts are out of step. Start all of them again.")
                raise
            self._marks = checkpoints.marks()
        return self.results


def _other_settings(workdir: Workdir, changes: Mapping[str, str]) -> UserError:
    return UserError(
        f"{workdir.path} holds a run with other settings: {', '.join(changes.values())}. Use its "
        "settings, or a new workdir; `comem learn NEW --start-from OLD` takes its model along."
    )
