"""How CoMem takes in class labels: into its classifier, or as evidence for the heads' replay."""

import logging
from collections import Counter
from dataclasses import replace

import numpy as np

from comem_jax.common.records import Concept, Evidence, LabelledTexts
from comem_jax.data.examples import Task
from comem_jax.devices import hosts
from comem_jax.features import Feature
from comem_jax.memory import ConceptMemory
from comem_jax.methods.comem.observing import sampled_rows
from comem_jax.model import Predictor
from comem_jax.model.classes import Classes
from comem_jax.model.classifiers.prototypes import Prototypes
from comem_jax.model.classifying import views_of
from comem_jax.tasks import KINDS

logger = logging.getLogger(__name__)

# Later tasks of other kinds never take room from the classifier, so it leaves them some.
_MOST_OF_THE_BUDGET = 0.85


def learn_classes(task: Task, position: int, student: Predictor, memory: ConceptMemory) -> Classes:
    """Adds a task to the classifier, and its classes to the graph, within the one budget."""
    features, old = KINDS[task.kind].encode(task.train, student.encoder), student.model.classes
    classes, labels = old.with_classes_of(task.train), [target.name for target in features.targets]
    views = views_of(features, list(classes.prompts.values()), student.encoder)
    scale = student.encoder.backbone.logit_scale

    @hosts.from_lead
    def solved() -> Prototypes:
        before = old.classifier if isinstance(old.classifier, Prototypes) else Prototypes()
        after = before.with_task(position, task.name, views, labels, list(classes.prompts), scale)
        return after.within(_room(memory, len(after.domains)))

    classes = replace(classes, classifier=(classifier := solved()))
    memory.write_classes(position, task.name, Counter(labels), classifier.nbytes)
    if few := sum(int((d.counts < memory.settings.pool_size).sum()) for d in classifier.domains):
        logger.info(
            "Classes with fewer than memory.pool_size images: %d. Their prototypes are kept all "
            "the same, and are close to single images' features.",
            few,
        )
    return classes


def labelled_evidence(
    task: Task, model: Predictor, most: int, rng: np.random.Generator
) -> Evidence:
    """The evidence of a sample of a task. Its labels are given, so no verifier has a say."""
    examples = [task.train[row] for row in sampled_rows(len(task.train), most, rng)]
    features = KINDS[task.kind].encode(examples, model.encoder)
    names, labels = np.unique([target.name for target in features.targets], return_inverse=True)
    images, texts = features.read(Feature.IMAGE), features.read(Feature.TEXT, features.pair_texts)
    return Evidence(
        concepts=tuple(Concept(name, "entity") for name in names.tolist()),
        image_features=images,
        text_features=texts,
        mentions=np.column_stack([features.pair_images, labels]),
        confidence=np.ones(len(labels)),
        grounded=images,
        triplets=np.zeros((0, 4), int),
        kind=task.kind,
        labelled=LabelledTexts(features.pair_images, labels, texts),
    )


def _room(memory: ConceptMemory, domains: int) -> int:
    """The classifier's bytes. Other kinds' domains keep their equal shares, if they use them."""
    budget = memory.settings.budget_mb * 1e6
    others = len({episode.domain for episode in memory.episodes if episode.vector_bytes})
    theirs = min(memory.vector_bytes, budget * others / (others + domains))
    return int(min(_MOST_OF_THE_BUDGET * budget, budget - theirs))
