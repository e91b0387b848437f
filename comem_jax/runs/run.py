"""A run as it stands: its model, its scores, and the workdir that keeps both.

Only `method` and `trainer` load the training code, so a run that just predicts never does.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from clu.parameter_overview import count_parameters
from ml_collections import ConfigDict

from comem_jax.backbones import Backbone, Compute
from comem_jax.common.errors import UserError
from comem_jax.common.files import write_files
from comem_jax.common.randomness import Seeds
from comem_jax.common.snapshots import Snapshot
from comem_jax.common.trees import filled_like, named_leaves
from comem_jax.config.loading import check_config
from comem_jax.data.screening import Screener
from comem_jax.devices import hosts
from comem_jax.devices.compiling import require_determinism
from comem_jax.devices.mesh import data_mesh
from comem_jax.features import Encoder
from comem_jax.features.cache import feature_cache, keep_compiled_code
from comem_jax.features.trunks import DividedTrunks
from comem_jax.model import Model, Params, Predictor
from comem_jax.model.classes import Classes
from comem_jax.model.hubs import Hubs
from comem_jax.runs import saved
from comem_jax.runs.guarantee import ledger
from comem_jax.runs.judging.held_out import FOLDER, HeldOut, Split
from comem_jax.runs.reporting import write_report
from comem_jax.runs.scoreboard import Column, Scoreboard
from comem_jax.runs.storage.checkpoints import DamagedCheckpoint, Mark
from comem_jax.runs.storage.workdir import Finished, Workdir

if TYPE_CHECKING:
    from comem_jax.methods import Method
    from comem_jax.training.step import Trainer

logger = logging.getLogger(__name__)


class Run:
    """The state of a run between two stages. `loop.learn` takes it further.

    Attributes:
        encoder: runs the pretrained trunks.
        screener: screens data so that the encoder need not read it again.
        stages: the name, data fingerprint, statistics and verdict of each finished stage.
        steps: how many steps those took.
        unfinished: the saved progress of the stage after those, if it was begun.
        logged_lines: the length of `metrics.jsonl` when the last stage finished.
        ledger: the releases that it has made under `privacy.epsilon`. Nothing takes one back.
    """

    def __init__(self, config: ConfigDict, backbone: Backbone, workdir: Workdir) -> None:
        compute = Compute.as_asked(config.trunk.float32, config.trunk.bfloat16)
        if compute != backbone.compute:
            backbone = replace(backbone, compute=compute)
        self.config, self.backbone, self.workdir = config, backbone, workdir
        if config.deterministic:
            require_determinism()
        cache_gb = 0 if config.privacy.epsilon else config.cache_gb  # it has exact features
        if cache_gb:
            keep_compiled_code()
        self.mesh = data_mesh(fsdp=config.mesh.fsdp)
        self.cache = cache = feature_cache(cache_gb)
        is_tuned = config.tune != "head"
        tunable = DividedTrunks.for_training(config, backbone, cache) if is_tuned else None
        self.encoder = Encoder(backbone, cache, tunable)
        self.model = saved.first_model(self.encoder)
        # The catalog has the texts, so it is only for data whose features may stay too.
        catalog = cache.catalog if cache_gb and config.keep_features else None
        self.screener = Screener(self.encoder.pixels, self.encoder.known_images, catalog)
        held_out = HeldOut(self.encoder, self.screener, workdir and workdir.path / FOLDER)
        self.board = Scoreboard(config.evaluate.split, held_out)
        self.stages: list[dict[str, Any]] = []
        self.unfinished: Snapshot | None = None
        self.steps = self.logged_lines = 0
        self.ledger = workdir.read_json(ledger.FILE) if workdir else {}
        self.steps_to_profile = config.profile_steps if hosts.is_lead() else 0
        self._restored: Snapshot | None = None  # for `method` and `networks` to start from

    @cached_property
    def method(self) -> "Method":
        return self._method_in(self._restored)

    @cached_property
    def networks(self) -> Params:
        """The weights of the method's own networks."""
        new = self.method.networks(Seeds(self.config.seed, 0).rng("networks"))
        return filled_like(new, self._restored.part("params").arrays) if self._restored else new

    @cached_property
    def trainer(self) -> "Trainer":
        from comem_jax.training.step import Trainer

        return Trainer(self.method, self.mesh)

    @property
    def predictor(self) -> Predictor:
        """Runs the newest model."""
        return Predictor.of(self.model, self.encoder)

    @property
    def pretrained(self) -> Predictor:
        return Predictor(Model(self.backbone.model.heads), self.encoder)

    @property
    def mark(self) -> Mark:
        """The checkpoint that this state belongs to."""
        return Mark(len(self.stages), self.unfinished.facts["done"] if self.unfinished else 0)

    @property
    def learned(self) -> list[Column]:
        """The scoreboard's columns for the finished tasks."""
        together = self.stages and self.method.all_at_once
        return self.board.tasks if together else self.board.tasks[: len(self.stages)]

    @property
    def newest_ranker(self) -> Predictor:
        """The `predictor`, with the hubs that retrieval is to discount."""
        return self._with_hubs(self.predictor, len(self.stages), None)

    def ranker(self, stages: int) -> Predictor | None:
        """The model after that many stages, with any hubs; None if its checkpoint is lost."""
        if stages == len(self.stages):
            return self.newest_ranker
        if not stages:
            return self.pretrained
        try:
            stored = self.workdir.checkpoints.load(Mark(stages)).part("trainer")
        except DamagedCheckpoint as error:
            logger.warning("%s That model's missing scores stay n/a.", error)
            return None
        return self._with_hubs(Predictor.of(self._model_in(stored), self.encoder), stages, stored)

    def memory_summary(self) -> dict[str, int]:
        """The size of all that is kept of earlier tasks, by the method and by the classifier."""
        return self.model.classes.added_to(self.method.memory_summary())

    def results(self) -> dict[str, Any]:
        """The content of `results.json`."""
        memory, groups = self.memory_summary(), self.model.params | self.networks
        held = self.method.held_still(groups)
        moving = jax.tree.map(lambda is_held, x: np.zeros(0) if is_held else x, held, groups)
        sizes = {name: int(count_parameters(named_leaves(moving[name]))) for name in groups}
        return {
            "method": self.config.method,
            "stages": [stage["name"] for stage in self.stages],
            "training_data": [stage["data"] for stage in self.stages],
            **self.board.results(len(self.stages), self.method.all_at_once),
            "verdicts": [stage.get("verdict") for stage in self.stages],
            "memory_bytes": memory.pop("bytes"),
            "memory": memory,
            "trainable_parameters": sum(sizes[group] for group in self.model.params),
            "other_parameters": {group: sizes[group] for group in self.networks},
            "answers": len(self.model.labels.get("vqa", ())),
            "statistics": [stage["statistics"] for stage in self.stages],
            **({"privacy": self.ledger} if self.ledger else {}),
        }

    def write_results(self) -> None:
        results = self.results()
        self.workdir.note_finished([Finished(s["name"], s["data"]) for s in self.stages])
        self.workdir.write_json("config.json", self.config.to_dict())
        self.workdir.write_json("results.json", results)
        if self.ledger:
            self.workdir.write_json(ledger.FILE, self.ledger)

    def splits_of(self, columns: Sequence[Column]) -> list[Split]:
        """The columns' scored splits, with those of unseen combinations, and their val splits."""
        names = {column.name for column in columns}
        columns = [*columns, *(column for column in self.board.unseen if column.name in names)]
        return [split for column in columns for split in (column.scored, column.judged)]

    def keep_held_out(self) -> None:
        """Saves the learned and the watched sets' features, if the user has asked for that."""
        if self.config.evaluate.keep_held_out:
            self.board.held_out.keep(self.splits_of([*self.learned, *self.board.watched]))

    def write_report(self) -> None:
        if self.config.report:
            write_report(self.workdir, self.config, self.snapshot())

    def snapshot(self) -> Snapshot:
        """The state as a checkpoint holds it. A hash stands for the pretrained weights."""
        weights = saved.stored_weights(self.model, self.networks, len(self.stages), self.steps)
        facts = {
            "config": self.config.to_dict(),
            "backbone": self.backbone.fingerprints,
            "inputs": self.backbone.input_fingerprint,
            "stages": list(self.stages),
            "logged_lines": self.logged_lines,
            **({"ledger": self.ledger} if self.ledger else {}),
        }
        trainer = Snapshot.of(params=weights, method=self.method.snapshot())
        if self.model.classes.prompts:
            trainer = trainer.with_part("classes", self.model.classes.snapshot())
        return Snapshot.of(run=Snapshot({}, facts), trainer=trainer, scores=self.board.snapshot())

    def check_backbone(self, snapshot: Snapshot) -> None:
        """Refuses a `snapshot` that was made with another backbone."""
        facts = snapshot.facts["run"]
        if facts["backbone"] != self.backbone.fingerprints:
            raise UserError(
                f"The weights of backbone={self.backbone.name} are not those that this run was "
                f"made with, from {facts['config']['backbone']}. Point to the original ones."
            )
        if facts.get("inputs") not in (None, self.backbone.input_fingerprint):
            raise UserError(
                f"The tokenizer or image processor of backbone={self.backbone.name} is not the one "
                "that this run was made with. Point to the original folder."
            )

    def restore(self, snapshot: Snapshot) -> None:
        """Goes back to a `snapshot`."""
        self.check_backbone(snapshot)
        facts = snapshot.facts["run"]
        self._restored = trainer = snapshot.part("trainer")
        vars(self).pop("networks", None)
        if "method" in vars(self):  # the compiled step holds on to that object
            self.method.restore(trainer.part("method"))
        self.model, self.steps = self._model_in(trainer), trainer.facts["params"]["steps"]
        self.board.restore(snapshot.part("scores"))
        self.stages, self.logged_lines = list(facts["stages"]), facts["logged_lines"]
        self.ledger = ledger.longest([self.ledger, facts.get("ledger", {})])
        self.unfinished = snapshot.part("stage") if "stage" in snapshot.facts else None

    def finish_stage(
        self, model: Model, networks: Params, steps: int, record: dict[str, Any]
    ) -> None:
        """Moves on to the state that a stage of that many `steps` has left."""
        self.model, self.networks, self._restored = model, networks, None
        self.steps += steps
        self.stages.append(record)

    def move_to(self, target: Workdir) -> None:
        """Copies the finished stages to `target`, which is this run's workdir from then on."""
        source, self.unfinished = self.workdir, None
        self.board.keep_first(len(self.learned))
        # The newest goes first: a copy that is cut short then lacks history, not the model.
        target.checkpoints.save(self.mark, self.snapshot())
        for mark in source.checkpoints.marks():
            if not mark.steps and mark < self.mark:
                with suppress(DamagedCheckpoint):
                    target.checkpoints.save(mark, source.checkpoints.load(mark))
        target.checkpoints.wait()
        if hosts.is_lead() and (metrics := source.path / "metrics.jsonl").exists():
            lines = metrics.read_bytes().splitlines(keepends=True)[: self.logged_lines]
            (target.path / metrics.name).write_bytes(b"".join(lines))
        _copy_held_out(source, target, self.splits_of([*self.learned, *self.board.watched]))
        self.workdir, self.board.held_out.folder = target, target.path / FOLDER
        for name in ("versions.json", "by_image.json"):
            target.write_json(name, source.read_json(name))
        self.write_results()
        self.write_report()

    def _with_hubs(self, predictor: Predictor, stages: int, stored: Snapshot | None) -> Predictor:
        """Adds the hubs that the memory in `stored` shows, or else the present memory."""
        if not ((weight := self.config.hub_discount) and stages):
            return predictor
        method = self._method_in(stored) if stored else self.method
        if not (pairs := method.remembered_pairs(stages)):
            logger.warning("The memory has no retrieval task, so hub_discount does nothing.")
            return predictor
        hubs = Hubs.of(predictor.model.heads, pairs, self.config.train.logit_scale, weight)
        return predictor._replace(hubs=hubs)

    def _method_in(self, stored: Snapshot | None) -> "Method":
        from comem_jax.methods import METHODS

        check_config(self.config)  # a saved run's is not checked until now
        method = METHODS[self.config.method](self.config, self.pretrained)
        if stored:
            method.restore(stored.part("method"))
        return method

    def _model_in(self, stored: Snapshot) -> Model:
        def grow(model: Model, stages: int) -> Model:
            return self.method.grow(model, stages, np.random.default_rng(0))

        model = saved.model_in(stored.part("params"), self.config, self.encoder, grow)
        return model._replace(classes=Classes.stored_in(stored))


@hosts.from_lead
def _copy_held_out(source: Workdir, target: Workdir, splits: Sequence[Split]) -> None:
    for name in {f"{FOLDER}/{split.fingerprint}.npz" for split in splits}:
        if (source.path / name).exists():
            write_files(target.path, {name: (source.path / name).read_bytes()})
