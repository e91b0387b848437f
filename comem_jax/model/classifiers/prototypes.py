"""CoMem's classifier: the nearest class mean under a shared covariance, backed by the prompts."""

import logging
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import jax
import numpy as np

from comem_jax.common.budgets import fair_share
from comem_jax.common.errors import UserError
from comem_jax.common.records import StoredVectors
from comem_jax.common.snapshots import Snapshot
from comem_jax.model.classifiers import discriminant
from comem_jax.model.classifiers.base import Classifier, Views
from comem_jax.model.classifiers.calibrating import Batch, calibrated
from comem_jax.model.classifiers.domains import Calibration, Domain, positions

logger = logging.getLogger(__name__)

_MEANS_SHARE = 0.3  # of the budget; prototypes that would take more are made narrower
_LEAST_WIDTH = 8
_IMAGES_A_DIRECTION = 4  # at least, in what is kept of a spread when one of its classes goes
_JOINING_SHARE = 0.8  # of a task's images that must be familiar for it to join a domain


@dataclass(frozen=True)
class Prototypes(Classifier):
    """Linear discriminant analysis on `discriminant.descriptors`, within a budget of bytes."""

    domains: tuple[Domain, ...] = ()

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for domain in self.domains for name in domain.classes))

    def predict(
        self, views: Views, names: Sequence[str], scale: float
    ) -> tuple[np.ndarray, np.ndarray]:
        remoteness, whitened = self._measured(self._points(views))
        nearest, prompts = remoteness.argmin(axis=1), scale * views.cosines
        own = Calibration(*np.array([d.calibration for d in self.domains])[nearest].T[..., None])
        distances = np.full(prompts.shape, np.inf)
        is_in = np.zeros((len(self.domains), len(names)), bool)
        for index, (domain, found) in enumerate(zip(self.domains, whitened, strict=True)):
            columns = positions(domain.classes, names)  # a class may have a look in each of several
            distances[:, columns], is_in[index, columns] = (
                np.minimum(distances[:, columns], found),
                True,
            )
        logits = own.prompt_weight * prompts - own.sharpness * distances / own.variance
        least = remoteness.min(axis=1)
        mixed = discriminant.mixed(logits, prompts, is_in[nearest], np.ravel(own.trust), least)
        return mixed, least > 1

    def with_task(
        self,
        task: int,
        name: str,
        views: Views,
        labels: Sequence[str],
        names: Sequence[str],
        scale: float,
    ) -> Self:
        """The classifier with one more task, before any cut to a budget.

        Args:
            task, name: the task's position and its name.
            labels: the class of each image.
            names, scale: as for `predict`.
        """
        points, classes = self._points(views), np.array(labels, object)
        homes, domains = self._homes(name, points, classes), list(self.domains)
        for home in np.unique(homes).tolist():
            if home == len(domains):
                domains.append(Domain.empty(name, points.shape[1]))
            rows, before = homes == home, domains[home]
            after = before.with_images(points[rows], classes[rows].tolist(), task)
            others = [domain for domain in domains if domain is not before]
            batch = Batch(points[rows], classes[rows], scale * views.cosines[rows], names)
            domains[home] = after._replace(calibration=calibrated(before, after, batch, others))
        return type(self)(tuple(domains))

    def width_for(self, views: Views) -> int:
        """How much of a descriptor a release takes. Each column brings noise, so that is a part."""
        return len(self.domains[0].centre) if self.domains else views.embeddings.shape[1]

    def within(self, budget: int) -> Self:
        """The classifier cut to `budget` bytes. The least directions go first, and then columns."""
        classes, width = sum(len(d.classes) for d in self.domains), len(self.domains[0].centre)
        # A prototype takes a byte a column, with a scale and a count; a centre takes two a column.
        per_column = classes + 2 * len(self.domains)
        width = min(width, int(_MEANS_SHARE * budget - 8 * classes) // per_column)
        if width < _LEAST_WIDTH:
            raise UserError(
                f"{classes:,} classes do not fit in their part of memory.budget_mb. Raise it; "
                "`comem learn NEW --start-from OLD` takes a run's model along."
            )
        if width < len(self.domains[0].centre):
            logger.warning(
                "To fit memory.budget_mb, each class now keeps %d of its %d values. That cannot be "
                "undone, so for more classes or more accuracy, start with a larger budget.",
                width,
                len(self.domains[0].centre),
            )
        spare = (budget - 8 * classes - width * per_column) // (width + 4)
        directions = fair_share([len(domain.spread.scales) for domain in self.domains], spare)
        return type(self)(tuple(domain.cut_to(directions, width) for domain in self.domains))

    def without(self, is_named: Callable[[str], bool], tasks: Container[int]) -> Self:
        domains = []
        for domain in self.domains:
            is_of_those = [any(task in tasks for task in own) for own in domain.tasks]
            kept = [
                k for k, name in enumerate(domain.classes) if not (is_named(name) or is_of_those[k])
            ]
            if any(is_of_those):  # its spread is of all its images at once
                domain = domain.cut_to(0, len(domain.centre))
            elif len(kept) < len(domain.classes):  # its least directions tell of single images
                freedom = int(domain.counts[kept].sum()) - len(kept)
                domain = domain.cut_to(freedom // _IMAGES_A_DIRECTION, len(domain.centre))
            if kept:
                domains.append(domain.only(kept) if len(kept) < len(domain.classes) else domain)
        return type(self)(tuple(domains))

    def stored_vectors(self) -> list[StoredVectors]:
        parts = []
        for domain in self.domains:
            means = StoredVectors(None, "class means", domain.prototypes, "descriptors")
            spread = means._replace(name="spread", vectors=domain.spread.vectors)
            for task in sorted({task for own in domain.tasks for task in own}):
                parts.append(means._replace(task=task, classes=domain.classes))
                parts.append(spread._replace(task=task, are_directions=True))
        return parts

    def snapshot(self) -> Snapshot:
        return Snapshot.of(
            **{f"domain{i}": domain.snapshot() for i, domain in enumerate(self.domains)}
        )

    @classmethod
    def restored(cls, snapshot: Snapshot) -> Self:
        parts = (snapshot.part(f"domain{index}") for index in range(len(snapshot.facts)))
        return cls(tuple(map(Domain.restored, parts)))

    def _points(self, views: Views) -> np.ndarray:
        points = discriminant.descriptors(views.embeddings, views.middle)
        return points[:, : len(self.domains[0].centre)] if self.domains else points

    @cached_property
    def _whitening(self) -> jax.Array:
        return discriminant.whitening_of(np.concatenate([d.directions for d in self.domains]))

    def _measured(self, points: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """How remote [N, domains] the points are, and each domain's whitened distances [N, K]."""
        prototypes = np.concatenate([domain.prototypes for domain in self.domains])
        counts = np.concatenate([domain.counts for domain in self.domains])
        ends = np.cumsum([len(domain.classes) for domain in self.domains])[:-1]
        plain, whitened = discriminant.measured(points, prototypes, counts, self._whitening)
        edges = [domain.calibration.reach * domain.calibration.variance for domain in self.domains]
        nearest = np.stack([part.min(axis=1) for part in np.hsplit(plain, ends)], axis=1)
        return nearest / edges, np.hsplit(whitened, ends)

    def _homes(self, name: str, points: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """[N] the domain that each image goes to; one past the last for a new domain.

        A class that comes again, and looks as it did, goes where it is. The others stay together:
        in the domain of the task's name, else in one that finds them familiar, else in a new one.
        """
        homes = np.full(len(labels), -1)
        if not self.domains:
            return homes + 1
        is_familiar = self._measured(points)[0] <= 1
        for index, domain in enumerate(self.domains):
            for label in set(domain.classes).intersection(labels):
                if is_familiar[rows := labels == label, index].mean() >= 0.5:
                    homes[rows & (homes < 0)] = index
        if (rest := homes < 0).any():
            shares = is_familiar[rest].mean(axis=0) + [
                domain.name == name for domain in self.domains
            ]
            homes[rest] = shares.argmax() if shares.max() >= _JOINING_SHARE else len(self.domains)
        return homes
