"""CoMem's objective (Eq. 12) beyond the task loss, as one pure function of a replay batch."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.lax import stop_gradient

from comem_jax import losses
from comem_jax.backbones import Heads
from comem_jax.common.records import Array, SubgraphBatch, kind_code
from comem_jax.data.examples import CLASSIFICATION, SEGMENTATION
from comem_jax.methods.base import Scalars, Step
from comem_jax.methods.comem.aggregator import Aggregator, Summary
from comem_jax.methods.comem.generator import Generator, single_anchors
from comem_jax.methods.comem.relations import EdgeAnchors, RelationMaps
from comem_jax.methods.comem.settings import ObjectiveSettings, ReplaySettings
from comem_jax.methods.task_heads import Embeddings, output_distillation
from comem_jax.model import Model, Params
from comem_jax.model.classes import ClassPrompts
from comem_jax.tasks import KINDS


class Replay(NamedTuple):
    """What the host sends for one step."""

    subgraphs: SubgraphBatch
    prompts: Array  # [V, Dt] the vocabulary's prompts at the cut
    relations: Array  # [R, Dt] the relations' prompts at the cut
    entropy_threshold: np.float32
    key: jax.Array
    teacher_prompts: Array | None = None  # `prompts` by the teacher's trunks, if those are others

    @property
    def for_teacher(self) -> Array:
        return self.prompts if self.teacher_prompts is None else self.teacher_prompts


class GraphNetworks(nnx.Module):
    """The paper's psi: the networks that read the graph. They share an optimizer group."""

    def __init__(
        self,
        replay: ReplaySettings,
        relations: int,
        width: int,
        anchor_width: int,
        rng: np.random.Generator,
    ) -> None:
        self.attention = Aggregator(width, replay.rank, replay.aggregator_hidden, rng)
        self.edge_anchors = EdgeAnchors(anchor_width, replay.edge_hidden, rng)
        self.relation_maps = RelationMaps(relations, width, replay.relation_rank, rng)


def build_networks(
    replay: ReplaySettings, relations: int, width: int, anchor_width: int, rng: np.random.Generator
) -> Params:
    """The replay networks by optimizer group, for a schema of at most that many `relations`."""
    return {
        "aggregator": GraphNetworks(replay, relations, width, anchor_width, rng),
        "generator": Generator(
            replay.rank, replay.generator_hidden, anchor_width, replay.span_noise, rng
        ),
    }


def replay_terms(
    params: Params,
    teacher: Model,
    replay: Replay,
    settings: ObjectiveSettings,
    prompts: ClassPrompts | None = None,
    real: Step | None = None,
) -> tuple[Scalars, Scalars]:
    """Computes each of `settings.terms`, unweighted, and statistics to log.

    A statistic comes only with the term that it describes. Otherwise it would keep that term's work
    in the compiled step, though the term's weight is 0.

    Args:
        real: the step's own pairs, if the replayed questions are to be asked of their images too.
    """
    step = _ReplayedBatch(params, teacher.heads, replay, settings)
    student = Model.of(params)._replace(prompts=prompts)
    measures: dict[str, Callable[[], tuple[jax.Array, Scalars]]] = {
        "distillation": lambda: step.distillation(has_classes=prompts is not None),
        "replay_contrast": lambda: (step.replay_contrast(), {}),
        "poe": lambda: (step.product_of_experts(), {}),
        "relation": lambda: (step.relation_contrast(), {}),
        "generator": step.generator_fit,
        "hull": step.support_hull,
        "edge": lambda: (step.edge_fit(), {}),
        "outputs": lambda: (step.output_distillation(teacher, student, real), {}),
    }
    terms: Scalars = {}
    statistics: Scalars = {}
    for name in settings.terms:
        if name != "outputs" or teacher.output_heads:
            terms[name], measured = measures[name]()
            statistics |= measured
    return terms, statistics


class _ReplayedBatch:
    """Generates one step's features (Eq. 8 and 9), and offers each loss term on them."""

    def __init__(
        self, params: Params, teacher: Heads, replay: Replay, settings: ObjectiveSettings
    ) -> None:
        self.student, self.teacher = params["student"], teacher
        self.graph = params["aggregator"]
        self.generator = params["token_generator" if settings.of_tokens else "generator"]
        self.replay, self.batch, self.settings = replay, replay.subgraphs, settings
        self.image_width, self.scale = settings.image_width, settings.logit_scale
        batch, count = self.batch, settings.replay.samples

        self.prompts = self.student.embed_texts(replay.prompts)
        self.teacher_prompts = teacher.embed_texts(replay.for_teacher)
        self.relations = self.student.embed_texts(replay.relations)
        # [M, E, 2] the vocabulary positions of each edge's head and tail
        self.ends = jax.vmap(jnp.take)(batch.nodes, batch.edges[..., ::2])

        anchors, mask = batch.anchors, batch.anchor_mask
        if not settings.replay.node_anchors:  # all start alike, and only their words set them apart
            anchors = jnp.broadcast_to(anchors[:, 0], (len(mask), *anchors[:, 0].shape))
            mask = mask[:, 0] & (batch.kinds[:, None] == batch.kinds)
        inputs = (self._condition(batch.node_mask), anchors, mask)
        mean, noise = self.generator.mean(*inputs), self.generator.noise(*inputs, replay.key, count)
        self.generated = mean[:, None] + noise  # [M, S, D]

        self.replayed = self._detached(self._spread(anchors, mask, mean, noise))  # [M * S, D]
        drawn = self.generator.uncorrected(batch.glimpses, batch.anchor_mask, replay.key, count)
        self.glimpses = self._spread(batch.glimpses, batch.anchor_mask, *drawn)
        self.real = jnp.repeat(batch.anchor_mask.any(axis=1), count)
        self.finished = self.real & jnp.repeat(batch.finished, count)
        self.images = self._embed(self.student, self.replayed)
        self.centres = self._embed(self.student, self._detached(mean))  # [M, J]

    def distillation(self, has_classes: bool) -> tuple[jax.Array, Scalars]:
        """Eq. 14, on finished tasks only: the teacher has not seen the current one."""
        settings, words = self.settings, self.batch.vocabulary_mask
        old_images = self._embed(self.teacher, self.replayed)
        old_logits = self.scale * old_images @ self.teacher_prompts.T
        distilled, statistics = self.finished, {}
        if has_classes:  # their logits keep them; holding their embeddings too hinders new ones
            is_class = self.batch.kinds == kind_code(CLASSIFICATION)
            distilled &= ~jnp.repeat(is_class, settings.replay.samples)
        kept = distilled
        if settings.replay.entropy_gate:
            entropy = losses.candidate_entropy(stop_gradient(old_logits), words)
            kept &= entropy <= self.replay.entropy_threshold
            # NaN marks a rate that this step cannot measure, and is left out of the logs.
            rate = kept.sum() / distilled.sum()
            statistics["gate/replay_pass"] = jnp.where(words.any(), rate, jnp.nan)
            statistics["replay/filtered"] = 1 - statistics["gate/replay_pass"]

        features = losses.feature_distillation(old_images, self.images, kept)
        if settings.paired:
            captions = self.replayed[:, self.image_width :]
            old_texts, texts = (
                self.teacher.embed_texts(captions),
                self.student.embed_texts(captions),
            )
            features += losses.feature_distillation(old_texts, texts, kept)
            logits = losses.similarity_distillation(
                self.scale * old_images @ old_texts.T, self.scale * self.images @ texts.T, kept
            )
        else:
            new_logits = self.scale * self.images @ self.prompts.T
            logits = losses.logit_distillation(old_logits, new_logits, kept, words)
        if not settings.feature_weight:  # the compiler cannot drop a product with 0
            return logits, statistics
        return logits + settings.feature_weight * features, statistics

    def output_distillation(self, teacher: Model, student: Model, real: Step | None) -> jax.Array:
        """Eq. 14 for the task heads."""
        if self.settings.of_tokens:
            old_head, head = (model.task_heads[SEGMENTATION] for model in (teacher, student))
            votes = old_head.windows(self.replayed), head.windows(self.replayed)
            return KINDS[SEGMENTATION].divergence(*votes, self.finished, head)
        old, new = self._pairs(self.replayed, self.replayed)
        glimpses = self.glimpses if self.glimpses.size else None
        kinds, rows = self._kinds, self.finished
        total = output_distillation(teacher, student, old, new, kinds, rows, glimpses)
        return total + self._crossed(teacher, student, real) if real else total

    def replay_contrast(self) -> jax.Array:
        """The replay half of Eq. 13. Nested or much alike subgraphs are no negatives."""
        batch, count = self.batch, self.settings.replay.samples
        texts = self._summary(batch.node_mask, self.prompts, self.relations).text
        holds = jax.nn.one_hot(batch.nodes, len(self.prompts)) * batch.node_mask[..., None]
        holds = jnp.repeat(holds.sum(axis=1), count, axis=0)
        named = self.real & holds.any(axis=1)
        texts = jnp.repeat(texts, count, axis=0)
        shared, sizes = holds @ holds.T, holds.sum(axis=1)
        nested = shared == jnp.minimum(sizes[:, None], sizes)
        alike = nested | (2 * shared > jnp.maximum(sizes[:, None], sizes))
        return losses.info_nce(self.images, texts, named, alike, self.scale)

    def product_of_experts(self) -> jax.Array:
        """Eq. 15, at the generator's mean for each subgraph and for its two parts."""
        batch = self.batch
        logits, has_parts = [self.scale * self.centres @ self.prompts.T], jnp.array(True)
        for part in (batch.first_part, ~batch.first_part):
            nodes = batch.node_mask & part
            anchors = batch.anchor_mask & (batch.anchor_nodes & nodes[:, None]).any(axis=2)
            mean = self.generator.mean(self._condition(nodes), batch.anchors, anchors)
            logits.append(
                self.scale * self._embed(self.student, self._detached(mean)) @ self.prompts.T
            )
            has_parts &= anchors.any(axis=1)
        whole, first, second = logits
        return losses.product_of_experts(whole, first, second, has_parts, batch.vocabulary_mask)

    def relation_contrast(self) -> jax.Array:
        """Eq. 16. A negative that the teacher prefers to the true triplet may be true: drop it."""
        batch = self.batch
        ends = jnp.concatenate([self.ends[:, :, None], batch.negatives], axis=2)  # [M, E, 1 + Q, 2]
        scores = jnp.einsum("mj,meqj->meq", self.centres, self._probes(self.prompts, ends))
        scores *= self.scale / 2  # a score is the sum of two cosines

        old_centres = self._embed(self.teacher, stop_gradient(self.generated).mean(axis=1))
        old_scores = jax.vmap(jnp.take)(old_centres @ self.teacher_prompts.T, ends).sum(axis=-1)
        plainly_false = batch.negative_mask & (old_scores[..., 1:] < old_scores[..., :1])
        return losses.relation_contrast(
            scores[..., 0], scores[..., 1:], batch.edge_mask, plainly_false
        )

    def generator_fit(self) -> tuple[jax.Array, Scalars]:
        """Eq. 10 against Z_S."""
        settings, (targets, mask) = self.settings.replay, self._targets
        phi: tuple[jax.Array | None, ...] = (None, None)
        if settings.relation_kernel:
            phi = (self._relation_space(self.generated), self._relation_space(targets))
        kernel_mmd = partial(losses.relation_mmd, relation_weight=settings.relation_kernel)
        fit = mmd = jax.vmap(kernel_mmd)(self.generated, targets, mask, *phi)
        if settings.generator_loss == "sinkhorn":
            fit = jax.vmap(losses.sinkhorn_divergence)(self.generated, targets, mask)
        real = jnp.any(mask, axis=1)
        statistics = {"replay/mmd": jnp.sqrt(jax.nn.relu(losses.masked_mean(mmd, real)))}
        return losses.masked_mean(fit, real), statistics

    def support_hull(self) -> tuple[jax.Array, Scalars]:
        """Eq. 11 against Z_S."""
        margin, (targets, mask) = self.settings.replay.hull_margin, self._targets
        distances = jax.vmap(losses.hull_distance)(self.generated, targets, mask)
        real = jnp.any(mask, axis=1)[:, None]
        return losses.support_hull(distances, real, margin), {
            "replay/hull_distance": losses.masked_mean(distances, real),
            "replay/hull_distance_90": jnp.nanquantile(
                stop_gradient(jnp.where(real, distances, jnp.nan)), 0.9
            ),
            "replay/on_manifold": losses.masked_mean(distances <= margin, real),
        }

    def edge_fit(self) -> jax.Array:
        """The fit of the edge anchors to real features."""
        batch = self.batch
        return losses.relative_error(self._edge_anchors, batch.edge_embeddings, batch.embedded)

    def _crossed(self, teacher: Model, student: Model, real: Step) -> jax.Array:
        """Eq. 14 on the replayed questions, asked of the `real` images, as QUAD asks them.

        The anchors show each old question with few images, and these add many at no cost in
        memory. No such pair has a glimpse, so its image stands in.
        """
        mask = real.pairs.mask
        rows = jnp.argsort(~mask)[jnp.arange(len(self.replayed)) % jnp.maximum(mask.sum(), 1)]
        images = (jnp.asarray(pairs.images)[rows] for pairs in (real.teacher_pairs, real.pairs))
        old, new = self._pairs(*images)
        asked = self.finished & (self._kinds == kind_code("vqa"))
        return output_distillation(teacher, student, old, new, self._kinds, asked)

    @cached_property
    def _kinds(self) -> jax.Array:
        return jnp.repeat(self.batch.kinds, self.settings.replay.samples)

    def _pairs(self, old_images: Array, images: Array) -> tuple[Embeddings, Embeddings]:
        """Those images with the replayed texts, as the teacher and as the student embed them."""
        batch, count = self.batch, self.settings.replay.samples
        if self.settings.paired:
            texts = old_texts = self.replayed[:, self.image_width :]
        else:  # the subgraph's prompts stand in for the text that its anchors lack
            mask = batch.node_mask[..., None]
            texts, old_texts = (
                losses.masked_mean(jnp.asarray(prompts)[batch.nodes], mask, 1).repeat(count, 0)
                for prompts in (self.replay.prompts, self.replay.for_teacher)
            )
        old = new = self._embed(self.student, images), self.student.embed_texts(texts)
        if self.settings.moves_embeddings:
            old = self._embed(self.teacher, old_images), self.teacher.embed_texts(old_texts)
        return old, new

    def _spread(self, anchors: Array, mask: Array, mean: jax.Array, noise: jax.Array) -> jax.Array:
        """The features [M * S, D] that the student sees, from a `mean` and its `noise`.

        Anchors are means, and so spread less than real features do; `spread` makes up for it. But
        a head that gates or decodes has answers that change between anchors, so its features are
        drawn around single ones.
        """
        settings, kinds = self.settings, self.batch.kinds[:, None, None]
        is_retrieval = kinds == kind_code("retrieval")
        offsets = jnp.where(is_retrieval, settings.replay.spread, settings.task_head_spread) * noise
        if settings.jitter is not None and (settings.of_tokens or self.batch.glimpses.size):
            key = jax.random.fold_in(self.replay.key, 1)
            around = single_anchors(anchors, mask, key, noise.shape[1]) + settings.jitter * noise
            offsets = jnp.where(
                is_retrieval | (kinds == kind_code(CLASSIFICATION)), offsets, around
            )
        return jax.lax.collapse(mean[:, None] + offsets, 0, 2)

    @cached_property
    def _edge_anchors(self) -> jax.Array:
        ends = jax.vmap(lambda a, i: a[i])(self.batch.anchors, self.batch.edge_ends)
        return self.graph.edge_anchors(ends)

    @cached_property
    def _targets(self) -> tuple[Array, Array]:
        """Z_S, and its mask."""
        batch = self.batch
        if not self.settings.replay.edge_anchors:
            return batch.anchors, batch.anchor_mask
        # Were the targets and the kernel free to move, the MMD would collapse them.
        targets = jnp.concatenate([batch.anchors, stop_gradient(self._edge_anchors)], axis=1)
        return targets, jnp.concatenate([batch.anchor_mask, batch.edge_mask], axis=1)

    def _summary(self, nodes: Array, prompts: jax.Array, relations: jax.Array) -> Summary:
        """Eq. 8 for the part of each subgraph that the mask `nodes` [M, K] induces."""
        batch = self.batch
        edges = batch.edge_mask & jax.vmap(jnp.take)(nodes, batch.edges[..., ::2]).all(axis=-1)
        heads, tails = prompts[self.ends[..., 0]], prompts[self.ends[..., 1]]
        triplets = jnp.stack([heads, relations[batch.edges[..., 1]], tails], axis=2)
        return self.graph.attention(prompts[batch.nodes], nodes, triplets, edges)

    def _condition(self, nodes: Array) -> jax.Array:
        # Fitting the generator must not bend the student's text head.
        return self._summary(nodes, *stop_gradient((self.prompts, self.relations))).condition

    def _probes(self, prompts: jax.Array, ends: jax.Array) -> jax.Array:
        heads, tails = prompts[ends[..., 0]], prompts[ends[..., 1]]
        return self.graph.relation_maps.probes(heads, self.batch.edges[..., 1], tails)

    def _relation_space(self, features: Array) -> jax.Array:
        """Phi of Eq. 10, [M, n, E]: the teacher's Eq. 16 score of each edge on each feature."""
        probes = stop_gradient(self._probes(self.teacher_prompts, self.ends[:, :, None]))[:, :, 0]
        return self._embed(self.teacher, features) @ (probes * self.batch.edge_mask[..., None]).mT

    def _embed(self, heads: Heads, features: Array) -> jax.Array:
        return heads.embed_images(features[..., : self.image_width])

    def _detached(self, features: jax.Array) -> jax.Array:
        """Stops the gradient, or the student's losses would teach the generator easy features."""
        return stop_gradient(features) if self.settings.replay.stop_gradient else features
