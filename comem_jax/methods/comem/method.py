"""CoMem (Algorithm 1): induce concepts, remember them in a graph, and replay from it."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from comem_jax import concepts
from comem_jax.backbones import Heads, text_embeddings
from comem_jax.common.randomness import Seeds
from comem_jax.common.records import Concept, StoredVectors
from comem_jax.common.snapshots import Snapshot
from comem_jax.data.examples import CLASSIFICATION, SEGMENTATION, Task
from comem_jax.devices import hosts
from comem_jax.features import Encoder
from comem_jax.losses import coverage_radius, relative_error
from comem_jax.memory import ConceptMemory, MemorySettings, Sampler, SamplerSettings
from comem_jax.methods.base import Method, Scalars, StageEnd, Statistics, Step
from comem_jax.methods.comem.classes import (
    check_classes,
    learn_classes,
    learn_release,
    released_classes,
)
from comem_jax.methods.comem.confining import confined
from comem_jax.methods.comem.gating import anchor_entropies
from comem_jax.methods.comem.generator import Generator
from comem_jax.methods.comem.looks import Findings, Looks
from comem_jax.methods.comem.objective import Replay, build_networks, replay_terms
from comem_jax.methods.comem.secrecy import blurred, secret_rng
from comem_jax.methods.comem.settings import ObjectiveSettings
from comem_jax.model import Model, Params, Predictor
from comem_jax.model.classifiers.releasing import Release
from comem_jax.model.hubs import RememberedPairs
from comem_jax.tasks import KINDS

logger = logging.getLogger(__name__)

_CONFINED_TO = 2048  # the most of a task's features, and of anchors, that confine its change
_KEPT = ("memory", "verifier", "extractor")


class CoMem(Method):
    """The host's side of the method. `objective.py` has the device's."""

    is_careful = stores_data = keeps_pairs = True
    _has_advised = False  # on the size of the sample
    # These are of the task in hand, and go when it ends.
    _looks: Any
    _evidence: Any
    _sampler: Any

    def __init__(self, config: ConfigDict, pretrained: Predictor) -> None:
        super().__init__(config, pretrained)
        shape, cache = self.shape, pretrained.encoder.cache
        self.objective = ObjectiveSettings.of(config, shape.image.width)
        self.anchor_width = shape.image.width + config.memory.paired * shape.text.width
        self._protection = config.train.protection * (config.tune == "head")
        self.memory = ConceptMemory(MemorySettings(**config.memory))
        self.extractor = concepts.Extractor(
            concepts.ConceptSettings(**config.concepts), cache, config.memory.pool_size
        )
        self.verifier = concepts.Verifier(
            concepts.VerifierSettings(**config.verifier),
            concepts.GateSettings(**config.gate),
            shape.embedding_width,
            config.train.logit_scale,
            Seeds(config.seed, 0).rng("projection"),
        )

    def check(self) -> None:
        self.extractor.check()

    def networks(self, rng: np.random.Generator) -> Params:
        sizes = self.config.concepts.max_relations, self.shape.embedding_width, self.anchor_width
        networks = build_networks(replay := self.objective.replay, *sizes, rng)
        if any(episode.has_tokens for episode in self.memory.episodes):
            shape = replay.rank, replay.generator_hidden, 2 * self.shape.image.width
            networks["token_generator"] = Generator(*shape, replay.span_noise, rng)
        return networks

    def learning_rates(self) -> dict[str, float]:
        replay = self.objective.replay
        generators = dict.fromkeys(("generator", "token_generator"), replay.generator_rate)
        return {"aggregator": replay.aggregator_rate, **generators}

    def solves(self, task: Task) -> bool:
        """Classes go straight into the classifier, unless the trunks move.

        Nor do they if all else has secret noise and the classifier would have none.
        """
        config = self.config
        is_wanted = config.classes.classifier == "memory" and config.tune == "head"
        is_bare = config.memory.secret_noise and not config.classes.noise
        return task.kind == CLASSIFICATION and is_wanted and not is_bare

    def solve(self, task: Task, student: Predictor, seeds: Seeds) -> Model:
        model, config = student.model, self.config
        if not config.classes.noise:
            return model._replace(classes=learn_classes(task, seeds.position, student, self.memory))
        prompts = dict(sorted((e.targets[0].name, e.texts[0]) for e in task.train))
        purpose = f"{config.classes.noise} {[*prompts]} {seeds}"
        normal = secret_rng(task, config.memory.secret_noise, purpose).standard_normal
        release = released_classes(task, list(prompts), student, config.classes.noise, normal)
        return self.with_release(model, release, prompts, task.name, seeds.position)

    def with_release(
        self, model: Model, release: Release, prompts: Mapping[str, str], name: str, position: int
    ) -> Model:
        """The model once it has learned the classes of a `release`, whose `prompts` those are."""
        classes = learn_release(release, prompts, name, position, model.classes, self.memory)
        return model._replace(classes=classes)

    def start_task(
        self, task: Task, student: Predictor, teacher: Predictor, seeds: Seeds
    ) -> Statistics:
        """Remembers the task, and prepares to draw from the memory."""
        check_classes(task, student.model.classes, self.memory)
        self._is_first, heads = not seeds.position, teacher.model.heads
        self._looks = Looks(self.config, self.extractor, self.verifier)
        statistics = self._remember(task, teacher, seeds, self._looks.first(task, teacher, seeds))
        self._advise_on_sample(task, student.model.classes.nbytes)
        sampling = SamplerSettings(**self.config.sampler)
        # The decoder and the embeddings never train together, so a task replays only its own side.
        self._of_tokens = task.kind == SEGMENTATION
        width = 2 * self.shape.image.width if self._of_tokens else self.anchor_width
        self._sampler = Sampler(self.memory, sampling, seeds.position, width, self._of_tokens)
        self._prompts = self._teacher_prompts = _prompts(self.memory.concepts, student.encoder)
        if teacher.encoder is not student.encoder:
            self._teacher_prompts = _prompts(self.memory.concepts, teacher.encoder)
        relations = student.encoder.texts(
            [relation.prompt for relation in self.extractor.relations]
        )
        self._relations = np.resize(
            relations, (self.config.concepts.max_relations, relations.shape[1])
        )
        self._threshold = self._replay_threshold(heads, seeds.position)
        if self.config.train.noise:  # the saved seed must not reveal it
            self._secret = int.from_bytes(secret_rng(task, False, f"steps {seeds}").bytes(16))
        return statistics

    def draw(self, seeds: Seeds, step: int) -> tuple[Replay, Statistics]:
        subgraphs, statistics = self._sampler.sample(
            seeds.rng("subgraphs", step), with_negatives="relation" in self.objective.terms
        )

        def drawn(features: np.ndarray) -> np.ndarray:
            prompts = np.zeros((len(subgraphs.vocabulary), self.shape.text.width), np.float32)
            used = subgraphs.vocabulary_mask
            prompts[used] = features[subgraphs.vocabulary[used]]
            return prompts

        key = (Seeds(self._secret, 0) if self.config.train.noise else seeds).key("replay", step)
        replay = Replay(subgraphs, drawn(self._prompts), self._relations, self._threshold, key)
        if self._teacher_prompts is not self._prompts:
            replay = replay._replace(teacher_prompts=drawn(self._teacher_prompts))
        return replay, statistics

    def weights(self, epoch: int) -> dict[str, float]:
        """The terms' weights. A warm-up phase has no consistency terms, and less distillation."""
        loss = self.config.loss
        warmup = {"distillation": loss.warmup_distillation, "poe": 0, "relation": 0}
        factors = warmup if epoch < loss.warmup_epochs else {}
        weights = {name: loss[name] * factors.get(name, 1) for name in self.objective.terms}
        if self.config.tune != "head":
            weights["trunk"] = 0 if self._is_first else loss.trunk
        return weights

    def is_off(self, term: str) -> bool:
        return self.config.loss.get(term) == 0

    def task_loss(self, step: Step) -> jax.Array:
        if level := self.config.train.noise:
            key = jax.random.fold_in(step.drawn.key, 2)
            step = step._replace(pairs=blurred(step.pairs, level, key))
        return super().task_loss(step)

    def terms(self, step: Step) -> tuple[Scalars, Scalars]:
        objective = self.objective.for_kind(KINDS[step.kind], self.config)
        # Under `train.noise`, no image may reach the weights unblurred.
        crosses = self.config.fusion.crossed and step.kind == "vqa" and not self.config.train.noise
        terms, statistics = replay_terms(
            step.params,
            step.teacher,
            step.drawn,
            objective,
            step.prompts,
            step if crosses else None,
        )
        if step.student.trunks:  # replay enters above them, so the data at hand holds them still
            now, before = step.pairs, step.teacher_pairs
            images = relative_error(now.images, before.images, now.mask)
            terms["trunk"] = images + relative_error(now.texts, before.texts, now.mask)
        return terms, statistics

    def holds_still(self, name: str) -> bool:
        """A bias or a norm moves every input alike, so its change could not be confined."""
        group, *names = name.split(".")
        return bool(self._protection) and group == "student" and "kernel" not in names

    def consolidate(self, stage: StageEnd) -> Params:
        """Confines the heads' change to the task's features and the earlier tasks' anchors."""
        if not self._protection or not KINDS[self._evidence.kind].trains_embeddings(self.config):
            return stage.end
        evidence, width = self._evidence, self.shape.image.width
        rows = np.hstack([evidence.image_features, evidence.text_features])
        rows = rows[:: -(-len(rows) // _CONFINED_TO)]
        rank = -(-len(rows) // self.config.memory.pool_size)
        if self.config.memory.paired:  # what replay has changed must stay too
            earlier = self.memory.anchors_before(self.memory.episodes[-1].task)
            anchors = np.concatenate([rows[:0], *earlier])
            anchors = anchors[:: -(-len(anchors) // _CONFINED_TO) or 1]
            rows, rank = np.concatenate([rows, anchors]), rank + len(anchors)
        start, end = stage.start["student"], stage.end["student"]
        heads = hosts.from_lead(confined)(
            start, end, rows[:, :width], rows[:, width:], self._protection, rank
        )
        return stage.end | {"student": heads}

    def end_task(self, task: Task, student: Predictor, seeds: Seeds) -> Statistics:
        """Remembers the task as the student sees it, then lets go of everything per image."""
        statistics = self._remember(task, student, seeds, self._looks.second(task, student, seeds))
        if not len(self.memory.episodes[-1].anchors):
            logger.warning(
                "Nothing of %r is in the memory, so it will not be replayed. That takes at least "
                "memory.pool_size images, and room in memory.budget_mb.",
                task.name,
            )
        statistics = statistics | self._coverage()
        self._looks = self._evidence = self._sampler = None
        return statistics

    def snapshot(self) -> Snapshot:
        return Snapshot.of(**{name: getattr(self, name).snapshot() for name in _KEPT})

    def restore(self, snapshot: Snapshot) -> None:
        for name in _KEPT:
            getattr(self, name).restore(snapshot.part(name))

    def memory_summary(self) -> dict[str, int]:
        return self.memory.summary()

    def remembered_pairs(self, tasks: int) -> list[RememberedPairs]:
        width = self.shape.image.width
        return [
            RememberedPairs.of(e.anchors, width, e.anchor_images / e.anchor_images.sum())
            for e in self.memory.episodes
            if e.kind == "retrieval" and len(e.anchors)
        ]

    def retrieval_anchors(self) -> dict[int, np.ndarray]:
        episodes = self.memory.episodes if self.config.memory.paired else ()
        return {e.task: e.anchors for e in episodes if e.kind == "retrieval" and len(e.anchors)}

    def stored_vectors(self) -> list[StoredVectors]:
        return [part for episode in self.memory.episodes for part in episode.stored_vectors()]

    def _remember(
        self, task: Task, model: Predictor, seeds: Seeds, findings: Findings
    ) -> Statistics:
        """Writes any evidence on one host, and the others copy it: devices round differently."""
        evidence, statistics = findings
        if evidence is None:
            return statistics
        self._evidence = evidence

        @hosts.from_lead
        def written() -> Snapshot:
            self.memory.write(
                seeds.position,
                task.name,
                evidence,
                lambda words: text_embeddings(model.model.heads, _prompts(words, model.encoder)),
                secret_rng(task, self.config.memory.secret_noise),
                model.model.classes.nbytes,
            )
            return self.memory.snapshot()

        snapshot = written()
        if not hosts.is_lead():
            self.memory.restore(snapshot)
        return statistics

    def _advise_on_sample(self, task: Task, reserved: int) -> None:
        """Says, once, if the task has more images and the budget could use twice the sample."""
        most, own = self.verifier.settings.images, self.memory.episodes[-1].vector_bytes
        spare = self.memory.settings.budget_mb * 1e6 - reserved - self.memory.vector_bytes
        if (
            task.kind == SEGMENTATION
            or self._has_advised
            or len(task.train) <= most
            or not 0 < own <= spare
        ):
            return
        self._has_advised = True
        logger.warning(
            "The memory sees %d of the %d images of %r, which leaves %.3g MB of memory.budget_mb "
            "unused until later tasks fill it. To use it now, raise verifier.images in a new run.",
            most,
            len(task.train),
            task.name,
            spare / 1e6,
        )

    def _coverage(self) -> Statistics:
        """Lemma 1's radius, measured on this task while its data is at hand."""
        evidence, anchors = self._evidence, self.memory.episodes[-1].anchors
        features = np.concatenate([evidence.image_features, evidence.text_features], axis=1)
        if not len(anchors) or self._of_tokens:
            return {}
        radius = coverage_radius(features[:, : self.anchor_width], anchors)
        return {"memory/coverage_radius": radius}

    @hosts.from_lead
    def _replay_threshold(self, teacher: Heads, position: int) -> np.float32:
        """The replay gate's xi. The anchors stand in for held-out data of the finished tasks."""
        anchors = self.memory.anchors_before(position)
        entropies = np.zeros(0)
        if anchors and len(self._prompts):
            images = np.concatenate(anchors)[:, : self.shape.image.width]
            scale = self.config.train.logit_scale
            entropies = anchor_entropies(teacher, images, self._teacher_prompts, scale)
        return np.float32(concepts.entropy_threshold(entropies, self.verifier.gates))


def _prompts(words: Sequence[Concept], encoder: Encoder) -> np.ndarray:
    """[C, Dt] the features of the concepts' prompts."""
    return encoder.texts([concepts.prompt(word) for word in words])
