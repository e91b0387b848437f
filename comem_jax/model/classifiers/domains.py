"""What is kept of classes whose images look alike: a prototype of each, and their shared spread."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg

from comem_jax.common.snapshots import Snapshot

MOST_DIRECTIONS = 128
_MOST_WEIGHT = 256  # images; a larger domain has no more say in the shared covariance


class Packed(NamedTuple):
    """Vectors in eight bits a value."""

    values: np.ndarray  # [n, W]
    scales: np.ndarray  # [n]

    @classmethod
    def of(cls, vectors: np.ndarray) -> Self:
        scales = (np.abs(vectors).max(axis=1) / 127).clip(1e-20).astype(np.float32)
        return cls(np.round(vectors / scales[:, None]).astype(np.int8), scales)

    @property
    def vectors(self) -> np.ndarray:
        return self.values * self.scales[:, None]

    def first(self, rows: int, width: int) -> Self:
        return type(self)(self.values[:rows, :width].copy(), self.scales[:rows].copy())


class Calibration(NamedTuple):
    """How to read a domain's distances. `calibrating.py` measures these on its training images."""

    variance: float = 1.0  # an image's usual squared distance from its class's mean
    reach: float = 1.0  # in variances, how far from every prototype an image is unfamiliar
    sharpness: float = 1.0  # logits for each variance of whitened distance
    trust: float = 0.0  # the share of their logits that the prompts deserve on their own
    prompt_weight: float = 0.0  # the share that they deserve beside the prototypes


class Domain(NamedTuple):
    """The classes of one or more tasks.

    Attributes:
        tasks: for each class, the positions of the tasks that its images came from.
        offsets: each class's mean descriptor, less the `centre`.
        spread: the main directions in which images differ from their class's mean, the largest
            first, each as long as the root of its sum of squares.
    """

    name: str
    classes: tuple[str, ...]
    tasks: tuple[tuple[int, ...], ...]
    counts: np.ndarray  # [K] images
    centre: np.ndarray  # [W]
    offsets: Packed  # [K, W]
    spread: Packed  # [R, W]
    calibration: Calibration = Calibration()

    @classmethod
    def empty(cls, name: str, width: int) -> Self:
        nothing = Packed.of(np.zeros((0, width)))
        return cls(
            name, (), (), np.zeros(0, np.int32), np.zeros(width, np.float16), nothing, nothing
        )

    @property
    def prototypes(self) -> np.ndarray:
        """[K, W] the mean descriptor of each class."""
        return self.centre + self.offsets.vectors

    @property
    def directions(self) -> np.ndarray:
        """[R, W] its part of the covariance that all domains share."""
        freedom = max(int(self.counts.sum()) - len(self.counts), 1)
        return self.spread.vectors * min(_MOST_WEIGHT / freedom, 1) ** 0.5

    def with_images(self, points: np.ndarray, labels: Sequence[str], task: int) -> Self:
        """The domain as it would be had it also seen `points` [N, W], up to what was cut off."""
        classes = tuple(dict.fromkeys((*self.classes, *labels)))
        rows, new = positions(labels, classes), len(classes) - len(self.classes)
        added, before = np.bincount(rows, minlength=len(classes)), np.pad(self.counts, (0, new))
        means = np.zeros((len(classes), points.shape[1]), np.float32)
        np.add.at(means, rows, points)
        means /= np.maximum(added, 1)[:, None]
        old, counts = np.pad(self.prototypes, [(0, new), (0, 0)]), before + added
        # The gap between a class's old mean and its new one is part of its spread too.
        gaps = (np.sqrt(before * added / counts)[:, None] * (means - old))[before * added > 0]
        scatter = np.concatenate(
            [self.spread.vectors, points - means[rows], gaps], dtype=np.float32
        )
        rank = min(MOST_DIRECTIONS, int(counts.sum()) - len(counts))
        tasks = zip((*self.tasks, *[()] * new), added, strict=True)
        return self._replace(
            classes=classes,
            tasks=tuple((*own, task) if count else own for own, count in tasks),
            counts=counts.astype(np.int32),
            spread=Packed.of(_principal_directions(scatter, rank)),
        )._with_prototypes(old + (added / counts)[:, None] * (means - old))

    def only(self, kept: Sequence[int]) -> Self:
        """The domain with just those classes. The centre moves, or it would tell of the others."""
        classes, tasks = tuple(self.classes[k] for k in kept), tuple(self.tasks[k] for k in kept)
        rest = self._replace(classes=classes, tasks=tasks, counts=self.counts[kept])
        return rest._with_prototypes(self.prototypes[kept])

    def cut_to(self, directions: int, width: int) -> Self:
        """The domain with at most that many directions, and the first `width` columns."""
        variance = self.calibration.variance * width / len(self.centre)
        return self._replace(
            centre=self.centre[:width].copy(),
            offsets=self.offsets.first(len(self.classes), width),
            spread=self.spread.first(directions, width),
            calibration=self.calibration._replace(variance=variance),
        )

    def snapshot(self) -> Snapshot:
        arrays = {"counts": self.counts, "centre": self.centre}
        for name, packed in (("offsets", self.offsets), ("spread", self.spread)):
            arrays |= {name: packed.values, f"{name}_scales": packed.scales}
        facts = {
            "name": self.name,
            "classes": list(self.classes),
            "tasks": list(map(list, self.tasks)),
        }
        return Snapshot(arrays, facts | {"calibration": self.calibration._asdict()})

    @classmethod
    def restored(cls, snapshot: Snapshot) -> Self:
        arrays, facts = snapshot
        return cls(
            facts["name"],
            tuple(facts["classes"]),
            tuple(map(tuple, facts["tasks"])),
            arrays["counts"],
            arrays["centre"],
            Packed(arrays["offsets"], arrays["offsets_scales"]),
            Packed(arrays["spread"], arrays["spread_scales"]),
            Calibration(**facts["calibration"]),
        )

    def _with_prototypes(self, prototypes: np.ndarray) -> Self:
        centre = prototypes.mean(axis=0).astype(np.float16)
        return self._replace(centre=centre, offsets=Packed.of(prototypes - centre))


def positions(labels: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    """Where each of `labels` stands in `classes`."""
    index = {name: position for position, name in enumerate(classes)}
    return np.array([index[label] for label in labels], int)


def _principal_directions(rows: np.ndarray, rank: int) -> np.ndarray:
    """[rank, W] the V whose V^T V is nearest to that of `rows`, through the smaller Gram matrix."""
    if not (rank := min(rank, *rows.shape)):
        return rows[:0]
    is_wide = len(rows) < rows.shape[1]
    gram = rows @ rows.T if is_wide else rows.T @ rows
    values, vectors = linalg.eigh(gram, subset_by_index=(len(gram) - rank, len(gram) - 1))
    return (vectors.T @ rows if is_wide else np.sqrt(values.clip(0))[:, None] * vectors.T)[::-1]
