"""The model and the method's state, from one stage to the next."""

import logging
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from comem_jax.backbones import Backbone, Heads
from comem_jax.common.randomness import Seeds
from comem_jax.common.records import Encoder
from comem_jax.common.snapshots import Snapshot
from comem_jax.common.trees import filled_like, named_arrays
from comem_jax.devices import hosts
from comem_jax.features.encoder import FeatureExtractor
from comem_jax.features.sets import Pairs
from comem_jax.features.tuned_features import TunedExtractor
from comem_jax.methods import METHODS
from comem_jax.methods.base import Method, Params
from comem_jax.model.hubs import Hubs
from comem_jax.tasks import Model, Predictor
from comem_jax.tasks.fusion import Fusion
from comem_jax.training.step import make_step, make_task_gradient

logger = logging.getLogger(__name__)


class Trainer:
    """The model and the method's state between two stages. It holds no data.

    Attributes:
        params: what trains, by optimizer group.
        encoder: gives the model's features at the cut.
        tuned: that encoder, if the trunks train.
        labels: what the outputs of each fusion head stand for.
        position: how many stages are finished.
        steps: how many steps those took.
    """

    def __init__(
        self, config: ConfigDict, backbone: Backbone, frozen: FeatureExtractor, mesh: Mesh
    ) -> None:
        self.config, self.mesh = config, mesh
        is_tuned = config.tune != "head"
        self.tuned = TunedExtractor(config, backbone, frozen.cache) if is_tuned else None
        self.encoder: Encoder = self.tuned or frozen
        self.pretrained, self._width = backbone.model.heads, backbone.shape.embedding_width
        untrained = Predictor(Model(self.pretrained, {}), {}, frozen)
        parts = config, backbone.shape, self.encoder, untrained
        self._new_method = partial(METHODS[config.method], *parts)
        self.method = self._new_method()
        networks = self.method.networks(Seeds(config.seed, 0).rng("networks"))
        trunks = {"trunks": self.tuned.initial} if self.tuned else {}
        self.params: Params = {"student": self.pretrained, **trunks, **networks}
        self.labels: dict[str, tuple[str, ...]] = {}
        self.position = self.steps = 0
        tuning = self.tuned.tuning if self.tuned else None
        self.step = make_step(config, self.method, mesh, tuning)
        self.task_gradient = make_task_gradient(config, mesh, tuning)

    @property
    def student(self) -> Heads:
        return self.params["student"]

    @property
    def predictor(self) -> Predictor:
        return Predictor(Model.of(self.params), self.labels, self.tuned)

    @property
    def teacher(self) -> Predictor:
        """As the next stage begins. The pretrained model borrows the student's fusion heads."""
        now = self.predictor
        if self.config.teacher.kind != "initial" or not self.position:
            return now
        trunks = self.tuned and self.tuned.with_weights(self.tuned.initial)
        return now._replace(model=now.model._replace(heads=self.pretrained), trunks=trunks)

    @property
    def ranker(self) -> Predictor:
        """The `predictor`, with the hubs that retrieval is to discount."""
        return self._with_hubs(self.predictor, self.method, self.position)

    def take(self, params: Params) -> None:
        """Makes these the model's weights."""
        self.params = params
        if self.tuned:
            self.tuned.trained = params["trunks"]

    def encoding_once(self, model: Predictor) -> AbstractContextManager:
        """Does for tuned trunks, between two trainings, what the cache does for frozen ones."""
        trunks = model.trunks
        return trunks.remembering() if isinstance(trunks, TunedExtractor) else nullcontext()

    def new_fusion(self, kind: str, first: Pairs | None = None) -> Fusion:
        """An untrained head with no outputs yet, centred on the kind's `first` training split."""
        centres = np.zeros((2, self._width))
        if first is not None:
            embedded = hosts.from_lead(self.predictor.embedded)(first)
            centres[:] = [embeddings.mean(axis=0) for embeddings in embedded]
        settings, rng = self.config.fusion, Seeds(self.config.seed, 0).rng(f"{kind} head")
        return Fusion(centres, settings.hidden, settings.blind, rng)

    def snapshot(self) -> Snapshot:
        labels = {kind: list(names) for kind, names in self.labels.items()}
        facts = {"position": self.position, "steps": self.steps, "labels": labels}
        return Snapshot.of(
            params=Snapshot(named_arrays(self.params), facts), method=self.method.snapshot()
        )

    def restore(self, snapshot: Snapshot) -> None:
        arrays, facts = snapshot.part("params")
        model, self.labels, *_ = self.predictor_in(snapshot)
        others = {group: self.params[group] for group in self.params if group != "fusion"}
        self.take(filled_like(others, arrays) | model.groups)
        self.position, self.steps = facts["position"], facts["steps"]
        self.method.restore(snapshot.part("method"))

    def predictor_in(self, snapshot: Snapshot) -> Predictor:
        """The served part of a `snapshot`."""
        arrays, facts = snapshot.part("params")
        labels = {kind: tuple(names) for kind, names in facts["labels"].items()}
        fusions = {kind: self.new_fusion(kind).with_room_for(len(labels[kind])) for kind in labels}
        model = Model.of(filled_like(Model(self.student, fusions).groups, arrays))
        if not self.tuned:
            return Predictor(model, labels)
        trunks = filled_like({"trunks": self.tuned.initial}, arrays)["trunks"]
        return Predictor(model, labels, self.tuned.with_weights(trunks))

    def ranker_in(self, snapshot: Snapshot) -> Predictor:
        """The `ranker` of a `snapshot`, whose hubs come from the memory as it was then."""
        if not self.config.hub_discount:
            return self.predictor_in(snapshot)
        (method := self._new_method()).restore(snapshot.part("method"))
        position = snapshot.part("params").facts["position"]
        return self._with_hubs(self.predictor_in(snapshot), method, position)

    def _with_hubs(self, predictor: Predictor, method: Method, tasks: int) -> Predictor:
        scale, weight = self.config.train.logit_scale, self.config.hub_discount
        if not (weight and tasks):
            return predictor
        if not (pairs := method.remembered_pairs(tasks)):
            logger.warning("The memory has no retrieval task, so hub_discount does nothing.")
            return predictor
        return predictor._replace(hubs=Hubs.of(predictor.model.heads, pairs, scale, weight))
