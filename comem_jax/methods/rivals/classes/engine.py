"""External Knowledge Injection (Zhou et al., 2025)."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from comem_jax.backbones import Heads, text_embeddings
from comem_jax.common.errors import UserError
from comem_jax.common.randomness import Seeds
from comem_jax.common.records import StoredVectors
from comem_jax.common.snapshots import Snapshot
from comem_jax.data.examples import CLASSIFICATION, Task
from comem_jax.data.labels import listing, readable
from comem_jax.devices import hosts
from comem_jax.losses import info_nce
from comem_jax.methods.base import Scalars, Statistics, Step
from comem_jax.methods.rivals.shared import vectors
from comem_jax.methods.rivals.shared.base import Rival
from comem_jax.model import Model, Predictor
from comem_jax.model.classifiers.class_vectors import ClassVectors
from comem_jax.model.mlp import zero_weights

logger = logging.getLogger(__name__)

_NOISE = 0.25  # the length of what is added to an embedding


class Settings(NamedTuple):
    text: float = 2.0
    image: float = 0.5
    replay: float = 1.0
    share: Annotated[float, "at most 1"] = 0.8  # of the Gaussian classifier, beside the prompts
    descriptions: str = ""  # a JSON file: for each class's name, a sentence or a list of them


class Injected(nnx.Module):
    """A frozen head and a linear map on its embedding. All tasks' maps sum to this one."""

    def __init__(self, frozen: Any, width: int) -> None:
        self.frozen, self.injection = frozen, zero_weights(width, width)

    def __call__(self, features: jax.Array) -> jax.Array:
        embeddings = vectors.unit(self.frozen(features))
        return embeddings + embeddings @ self.injection[...]


class Drawn(NamedTuple):
    descriptions: np.ndarray  # [slots, J] one of each class's, or 0 if it has none
    means: np.ndarray  # [slots, J] of the old classes, with noise; 0 for the others
    noise: np.ndarray  # [N, J]


class ENGINE(Rival):
    """Ties the maps to descriptions and to noised images, and adds a Gaussian classifier.

    Attributes:
        means, counts: [C, J] and [C] of each class's pretrained embeddings.
        spread, scatter: [R, J] the main directions of their scatter, and all of its trace.
    """

    settings = Settings()
    kinds, term_names = ("retrieval", CLASSIFICATION), ("text", "image", "replay")
    stores_data = acts_on_first_task = True

    def __init__(self, config: ConfigDict, pretrained: Predictor) -> None:
        super().__init__(config, pretrained)
        self.means = self.spread = np.zeros((0, self.shape.embedding_width), np.float16)
        self.counts, self.scatter = np.zeros(0, np.int32), 0.0

    def check(self) -> None:
        read_descriptions(self.settings.descriptions)

    def holds_still(self, name: str) -> bool:
        return name.startswith("student.") and "injection" not in name

    def grow(self, model: Model, stages: int, rng: np.random.Generator) -> Model:
        heads, width = model.heads, self.shape.embedding_width
        if isinstance(heads.text, Injected):
            return model
        return model._replace(
            heads=Heads(Injected(heads.image, width), Injected(heads.text, width))
        )

    def prepare(self, student: Predictor) -> None:
        names, given = (
            list(student.model.classes.prompts),
            read_descriptions(self.settings.descriptions),
        )
        self.require_room(len(names) * self._class_bytes, "its classes")
        if lacking := [name for name in names[len(self.means) :] if name not in given]:
            logger.warning(
                "rivals.engine.descriptions has none for %s, so their prompts stand in.",
                listing(lacking),
            )
        heads, encoder = self.pretrained.model.heads, self.pretrained.encoder
        texts = (given.get(name, [text]) for name, text in student.model.classes.prompts.items())
        embed = hosts.from_lead(text_embeddings)
        self._described = [embed(heads, encoder.prompts(some)) for some in texts]

    def draw(self, seeds: Seeds, step: int) -> tuple[Drawn, Statistics]:
        rng, width = seeds.rng("engine", step), self.shape.embedding_width

        def noise(count: int) -> np.ndarray:
            return _NOISE * rng.standard_normal((count, width), np.float32) * width**-0.5

        descriptions = np.reshape([rng.choice(own) for own in self._described], (-1, width))
        means = np.zeros(descriptions.shape, np.float32)
        means[: len(self.means)] = vectors.unit(self.means + noise(len(self.means)))
        slotted = (vectors.in_slots(rows.astype(np.float32)) for rows in (descriptions, means))
        return Drawn(next(slotted), next(slotted), noise(self.config.train.batch_size)), {}

    def terms(self, step: Step) -> tuple[Scalars, Scalars]:
        drawn, pairs, heads = step.drawn, step.pairs, step.student.heads
        frozen = Model(Heads(heads.image.frozen, heads.text.frozen))
        (images, texts), (old_images, old_texts) = step.student.embed(pairs), frozen.embed(pairs)
        noised = vectors.unit(old_images + jax.numpy.resize(drawn.noise, old_images.shape))
        alike, terms = pairs.text_ids[:, None] == pairs.text_ids, {}
        if step.kind == CLASSIFICATION:
            old_texts = jax.numpy.asarray(drawn.descriptions)[pairs.targets[:, 0]]
        if step.prompts:
            means = vectors.unit(drawn.means + drawn.means @ heads.image.injection[...])
            logits, labels = (
                step.student.output_heads[CLASSIFICATION](means, None),
                np.arange(len(means)),
            )
            terms["replay"] = vectors.label_loss(
                logits, labels, drawn.means.any(1), step.prompts.in_use
            )
        return terms | {
            "text": info_nce(texts, jax.lax.stop_gradient(old_texts), pairs.mask, alike, 1),
            "image": info_nce(images, jax.lax.stop_gradient(noised), pairs.mask, alike & False, 1),
        }, {}

    def conclude(self, task: Task, student: Predictor, seeds: Seeds) -> Model:
        """Adds the task to the Gaussian classifier, which sees the pretrained embeddings."""
        if task.kind != CLASSIFICATION:
            return student.model
        classes = student.model.classes
        seen = vectors.Labelled.of(task, student._replace(model=self.pretrained.model), classes)
        self.restore(self._with_images(seen))
        new = replace(self._gaussian(seen.names), share=self.settings.share, sees="both")
        return student.model._replace(classes=replace(classes, classifier=new))

    def snapshot(self) -> Snapshot:
        arrays = {name: getattr(self, name) for name in ("means", "counts", "spread")}
        return Snapshot(arrays, {"scatter": self.scatter})

    def restore(self, snapshot: Snapshot) -> None:
        vars(self).update(snapshot.arrays | snapshot.facts)

    def memory_summary(self) -> dict[str, int]:
        return {"bytes": sum(array.nbytes for array in self.snapshot().arrays.values())}

    def stored_vectors(self) -> list[StoredVectors]:
        means = StoredVectors(None, "class means", self.means, "embeddings")
        return [means, means._replace(name="spread", vectors=self.spread, are_directions=True)]

    @property
    def _class_bytes(self) -> int:
        """A mean and its count, and the classifier's vector and bias."""
        return 2 * (2 * self.shape.embedding_width + 4)

    @hosts.from_lead
    def _with_images(self, seen: vectors.Labelled) -> Snapshot:
        new, members = len(seen.names) - len(self.counts), np.eye(len(seen.names))[seen.labels]
        before = np.pad(self.counts, (0, new))
        counts, old = before + members.sum(axis=0), np.pad(self.means, [(0, new), (0, 0)])
        means = (before[:, None] * old + members.T @ seen.embeddings) / counts[:, None]
        residuals = seen.embeddings - means[seen.labels]
        _, sizes, directions = np.linalg.svd(np.vstack([self.spread, residuals]), False)
        room = (self.budget_bytes - len(counts) * self._class_bytes) // self.means.itemsize
        spread = (sizes[:, None] * directions)[: room // means.shape[1]]
        arrays = {
            "means": means.astype("e"),
            "counts": counts.astype("i"),
            "spread": spread.astype("e"),
        }
        return Snapshot(arrays, {"scatter": self.scatter + float(np.square(residuals).sum())})

    @hosts.from_lead
    def _gaussian(self, names: list[str]) -> ClassVectors:
        """Linear discriminant analysis, with the covariance's trace added to the scatter."""
        spread, means = self.spread.astype(float), self.means.astype(float)
        width, means = means.shape[1], means - (centre := means.mean(axis=0))
        cut_off = max(self.scatter - np.square(spread).sum(), 0) / width
        ridge = cut_off + self.scatter / max(self.counts.sum() - 1, 1) + 1e-3
        rows = width * np.linalg.solve(spread.T @ spread + ridge * np.eye(width), means.T).T
        scale = float(np.abs(rows).max()) or 1.0
        bias = -(rows * (centre + means / 2)).sum(axis=1)
        return replace(ClassVectors.of(names, rows / scale, scale), bias=bias.astype(np.float32))


def read_descriptions(path: str) -> dict[str, list[str]]:
    """The sentences on each class, by its readable name."""
    try:
        given = json.loads(Path(path).read_bytes()) if path else {}
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot read rivals.engine.descriptions={path} as JSON: {error}"
        ) from error
    if isinstance(given, dict):
        found = {readable(name): [x] if isinstance(x, str) else x for name, x in given.items()}
        if all(x and isinstance(x, list) and {*map(type, x)} == {str} for x in found.values()):
            return found
    raise UserError(f'{path} must be like {{"robin": ["a small bird with a red breast"]}}.')
