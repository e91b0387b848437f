"""How CoMem takes in class labels: into its classifier, or as evidence for the heads' replay."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from comem_jax.common.errors import UserError
from comem_jax.common.records import Concept, Evidence, LabelledTexts
from comem_jax.data.examples import Task
from comem_jax.data.images import image_digest
from comem_jax.data.keys import text_key
from comem_jax.devices import hosts
from comem_jax.features import Feature
from comem_jax.memory import ConceptMemory
from comem_jax.methods.comem.observing import sampled_rows
from comem_jax.model import Predictor
from comem_jax.model.classes import Classes, note_kinship
from comem_jax.model.classifiers import releasing
from comem_jax.model.classifiers.discriminant import descriptors
from comem_jax.model.classifiers.domains import positions
from comem_jax.model.classifiers.prototypes import Prototypes
from comem_jax.model.classifying import views_of
from comem_jax.tasks import KINDS

logger = logging.getLogger(__name__)

# Later tasks of other kinds never take room from the classifier, so it leaves them some.
_MOST_OF_THE_BUDGET = 0.85


def learn_classes(task: Task, position: int, student: Predictor, memory: ConceptMemory) -> Classes:
    """Adds a task to the classifier, and its classes to the graph, within the one budget."""
    before = _prototypes_of(old := student.model.classes)
    classes, fresh = _with_digests(old.with_classes_of(task.train), task)
    examples = [example for example in task.train if example.targets[0].name in fresh]
    labels, classifier = [example.targets[0].name for example in examples], old.classifier
    if examples:
        features = KINDS[task.kind].encode(examples, student.encoder)
        views = views_of(features, list(classes.prompts.values()), student.encoder)
        scale = student.encoder.backbone.logit_scale

        @hosts.from_lead
        def solved() -> Prototypes:
            after = before.with_task(
                position, task.name, views, labels, list(classes.prompts), scale
            )
            return after.within(_room(memory, len(after.domains)))

        classifier = solved()
    classes = replace(classes, classifier=classifier)
    memory.write_classes(position, task.name, sizes := Counter(labels), classes.nbytes)
    if few := sum(
        size < memory.settings.pool_size for name, size in sizes.items() if name not in old.prompts
    ):
        logger.info(
            "New classes with fewer than memory.pool_size images: %d. Their prototypes are kept "
            "all the same, and are close to single images' features.",
            few,
        )
    return classes


def released_classes(
    task: Task, names: Sequence[str], student: Predictor, noise: float, normal: releasing.Normal
) -> releasing.Release:
    """The task's sums under the Gaussian mechanism, for the classes of those `names`.

    The unit is an image's content. So its copies count once, for the first of their classes.
    """
    labels: dict[bytes, tuple[str, int]] = {}
    for row, example in enumerate(task.train):
        own, key = (example.targets[0].name, row), image_digest(example.image)
        labels[key] = min(own, labels.get(key, own))
    examples = [task.train[row] for _, row in labels.values()]
    features = KINDS[task.kind].encode(examples, student.encoder)
    views = views_of(features, examples[0].texts, student.encoder)
    width = _prototypes_of(student.model.classes).width_for(views)
    points = descriptors(views.embeddings, views.middle)[:, :width]
    rows = positions([name for name, _ in labels.values()], names)
    return hosts.from_lead(releasing.released)(points, rows, len(names), noise, normal)


def learn_release(
    release: releasing.Release,
    prompts: Mapping[str, str],
    name: str,
    position: int,
    old: Classes,
    memory: ConceptMemory,
) -> Classes:
    """As `learn_classes`, from a release alone. `prompts` has its classes, in their order."""
    note_kinship(prompts, old.prompts)
    domains = _prototypes_of(old).domains
    after = Prototypes((*domains, releasing.domain_of(release, name, list(prompts), position)))
    classifier = hosts.from_lead(after.within)(_room(memory, len(after.domains)))
    classes = replace(old, prompts={**old.prompts, **prompts}, classifier=classifier)
    sizes = np.round(releasing.likeliest_counts(release)).astype(int).tolist()
    memory.write_classes(position, name, dict(zip(prompts, sizes, strict=True)), classes.nbytes)
    return classes


def check_classes(task: Task, classes: Classes, memory: ConceptMemory) -> None:
    """Refuses to train on a task if the run's classifier stands in its way."""
    if classes.classifier and task.kind == "classification":
        raise _other_classifier("memory")
    if classes.nbytes > _MOST_OF_THE_BUDGET * memory.settings.budget_mb * 1e6:
        raise UserError(
            f"The classifier takes {classes.nbytes / 1e6:.2g} MB, which is too much of the new "
            "memory.budget_mb. Keep the old budget, or first learn classes, which cuts it to size."
        )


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


def _prototypes_of(classes: Classes) -> Prototypes:
    if classes.prompts and not classes.classifier:
        raise _other_classifier("heads")
    return classes.classifier if isinstance(classes.classifier, Prototypes) else Prototypes()


def _room(memory: ConceptMemory, domains: int) -> int:
    """The classifier's bytes. Other kinds' domains keep their equal shares, if they use them."""
    budget = memory.settings.budget_mb * 1e6
    others = len({episode.domain for episode in memory.episodes if episode.vector_bytes})
    theirs = min(memory.vector_bytes, budget * others / (others + domains))
    return int(min(_MOST_OF_THE_BUDGET * budget, budget - theirs))


def _with_digests(classes: Classes, task: Task) -> tuple[Classes, set[str]]:
    """Notes a hash of each class's images, and says which classes have not had just those before.

    A folder is often learned again with one class more, and the others must not count twice.
    """
    examples, digests, fresh = defaultdict(list), dict(classes.digests), set()
    for example in task.train:
        examples[example.targets[0].name].append(image_digest(example.image).hex()[:32])
    for name, hashes in examples.items():
        digest = text_key("".join(sorted(hashes))).hex()[:12]
        if digest not in digests.get(name, ()):
            digests[name] = (*digests.get(name, ()), digest)
            fresh.add(name)
    if same := len(examples) - len(fresh):
        logger.info(
            "Classes that have had just these images before, and stay as they are: %d.", same
        )
    return replace(classes, digests=digests), fresh


def _other_classifier(own: str) -> UserError:
    return UserError(
        f"This run has learned its classes with classes.classifier={own}, and cannot change that. "
        "Use that setting, or a new workdir."
    )
