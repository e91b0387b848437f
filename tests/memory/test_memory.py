from collections import Counter
from dataclasses import fields
from itertools import combinations, permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from comem_jax.common.records import Concept
from comem_jax.memory import ConceptMemory
from comem_jax.memory.anchors import Supports, choose_anchors, decayed_gaps
from comem_jax.memory.graph import npmi
from comem_jax.memory.synonyms import find_synonyms
from comem_jax.memory.writing import prototypes
from tests.support import memory_settings, random_evidence, unrelated_prompts

RNG = np.random.default_rng


def written(*tasks, domains=None, embed=unrelated_prompts, **settings):
    memory = ConceptMemory(memory_settings(**settings))
    for position, evidence in enumerate(tasks):
        memory.write(
            position, domains[position] if domains else f"d{position}", evidence, embed, RNG(0)
        )
    return memory


def one_hot_images(evidence):
    """Evidence in which a stored vector shows exactly which images went into it."""
    features = np.eye(len(evidence.image_features), dtype=np.float32)
    grounded = features[evidence.mentions[:, 0]]
    return evidence._replace(image_features=features, text_features=features, grounded=grounded)


@given(
    seed=st.integers(0, 999),
    budget=st.integers(0, 6000),
    sizes=st.lists(st.tuples(st.integers(1, 90), st.integers(0, 14)), min_size=1, max_size=5),
    paired=st.booleans(),
    pool_size=st.integers(1, 6),
)
def test_the_budget_holds_after_every_write(seed, budget, sizes, paired, pool_size):
    rng = RNG(seed)
    settings = memory_settings(budget_mb=budget / 1e6, paired=paired, pool_size=pool_size)
    memory = ConceptMemory(settings)
    for task, (images, concepts) in enumerate(sizes):
        for _ in range(2):  # a task is written when it starts and again when it ends
            evidence = random_evidence(rng, images, concepts, first_word=2 * task)
            memory.write(task, f"d{rng.integers(3)}", evidence, unrelated_prompts, rng)
            arrays = [getattr(e, f.name) for e in memory.episodes for f in fields(e)]
            vectors = [a for a in arrays if isinstance(a, np.ndarray) and a.dtype.kind == "f"]
            assert sum(a.nbytes for a in vectors) == memory.vector_bytes <= budget
            assert [episode.task for episode in memory.episodes] == list(range(task + 1))
        for episode in memory.episodes:
            nodes = len(episode.concepts)
            assert len(episode.prototypes) == len(episode.counts) == nodes
            assert (episode.edges[:, [0, 2]] < nodes).all()
            assert (episode.cooccurrences[:, :2] < nodes).all()
            assert (episode.reservoirs < (len(episode.anchors), nodes)).all()
            assert (episode.anchor_images >= pool_size).all() and (
                episode.counts >= pool_size
            ).all()


def test_tasks_share_a_full_budget_equally_and_anchors_get_most():
    memory = written(*(random_evidence(RNG(t), 400, 40) for t in range(4)), budget_mb=0.004)
    assert all(1000 - 32 < episode.vector_bytes <= 1000 for episode in memory.episodes)
    assert all(episode.anchors.nbytes > 750 for episode in memory.episodes)


def test_what_a_small_task_leaves_goes_to_the_others():
    memory = written(random_evidence(RNG(0), 10, 0), random_evidence(RNG(1), 900), budget_mb=0.004)
    assert memory.episodes[1].vector_bytes > 3800


def test_a_recurring_domain_does_not_crowd_out_the_others():
    tasks = [random_evidence(RNG(t), 400) for t in range(5)]
    memory = written(*tasks, domains=["archive", *["weekly"] * 4], budget_mb=0.004)
    assert memory.episodes[0].vector_bytes > 1900


@pytest.mark.parametrize("paired", [True, False])
def test_no_vector_stands_for_fewer_than_five_images_and_pools_do_not_overlap(paired):
    [episode] = written(one_hot_images(random_evidence(RNG(0))), paired=paired).episodes
    for vectors in (episode.anchors, episode.prototypes, episode.edge_embeddings):
        assert len(vectors) and ((vectors[:, :80] > 0).sum(axis=1) >= 5).all()
    assert (episode.anchors[:, :80] > 0).sum(axis=0).max() == 1
    assert episode.anchors.shape[1] == (160 if paired else 80)


def test_the_halves_of_a_paired_anchor_come_from_the_same_images():
    [episode] = written(one_hot_images(random_evidence(RNG(0)))).episodes
    np.testing.assert_array_equal(episode.anchors[:, :80], episode.anchors[:, 80:])


def test_eviction_keeps_each_embedding_with_its_edge():
    evidence = one_hot_images(random_evidence(RNG(0), 80, 12, density=0.4))
    [episode] = written(evidence, budget_mb=0.005, prototype_share=0.2, edge_share=0.3).episodes
    assert len(episode.concepts) < 12 and len(episode.edge_embeddings) > 1
    for (head, relation, tail, count), vector in zip(
        episode.edges, episode.edge_embeddings, strict=False
    ):
        ends = [evidence.concepts.index(episode.concepts[end]) for end in (head, tail)]
        rows = (evidence.triplets[:, 1:] == (ends[0], relation, ends[1])).all(axis=1)
        assert np.flatnonzero(vector[:80]).tolist() == evidence.triplets[rows, 0].tolist()
        assert count == rows.sum()


def test_evicted_vectors_are_let_go():
    memory = written(*(random_evidence(RNG(t), 400, 40) for t in range(8)), budget_mb=0.008)
    for episode in memory.episodes:
        held = episode.anchors if episode.anchors.base is None else episode.anchors.base
        assert held.nbytes < episode.anchors.nbytes / 0.9


def test_images_without_concepts_are_remembered_unless_switched_off():
    evidence = random_evidence(RNG(0), images=50, concepts=0)
    assert written(evidence).summary()["anchors"] == 10
    assert written(evidence, keep_unnamed=False).vector_bytes == 0


def test_noise_has_the_stated_size():
    evidence = random_evidence(RNG(0), images=600)
    clean, noisy = (written(evidence, noise=noise).episodes[0].anchors for noise in (0, 0.5))
    assert (noisy.astype(float) - clean).std() == pytest.approx(0.5, rel=0.1)


def test_prototypes_follow_equation_4():
    evidence = random_evidence(RNG(0), images=40, concepts=1, density=1)
    means = evidence.grounded.reshape(8, 5, -1).mean(axis=1)
    expected = means[:4].mean(axis=0)  # a plain mean until 1 / n falls to the rate
    for mean in means[4:]:
        expected = 0.75 * expected + 0.25 * mean
    found = prototypes(evidence, memory_settings(prototype_rate=0.25))
    np.testing.assert_allclose(found[0], expected, atol=1e-6)


def supports(points, first_image=0, weights=None, gaps=None, limit=99):
    count = len(points)
    weights = np.ones(count) if weights is None else weights
    gaps = np.full(count, np.inf) if gaps is None else gaps
    return Supports(first_image + np.arange(count), points, weights, gaps, limit)


@given(st.integers(0, 999))
def test_anchors_cover_within_twice_the_best_radius(seed):
    points = RNG(seed).normal(size=(10, 2))
    distances = np.linalg.norm(points[:, None] - points, axis=-1)
    chosen = [
        a.images[0] for a in choose_anchors([supports(points, limit=3)], np.ones(10, bool), 1)
    ]
    best = min(distances[list(centres)].min(0).max() for centres in combinations(range(10), 3))
    assert len(chosen) == 3 and distances[chosen].min(0).max() <= 2 * best


def test_budgets_follow_variance():
    points = RNG(0).normal(size=(60, 4))
    both = [supports(points), supports(points * 3**0.5, first_image=60)]
    owners = [anchor.owner for anchor in choose_anchors(both, np.ones(120, bool), 1)]
    assert np.bincount(owners[:20]).tolist() == [5, 15]


def test_a_doubtful_outlier_loses_to_a_sure_one():
    points, weights = np.array([[0.0], [0.1], [-5], [4]]), np.array([1, 1, 0.6, 1])
    anchors = list(choose_anchors([supports(points, weights=weights)], np.ones(4, bool), 1))
    assert anchors[1].feature == 4


def test_an_old_anchor_covers_less_than_a_fresh_one():
    earlier = [(np.array([[0.0]]), 1), (np.array([[10.0]]), 3)]
    gaps = decayed_gaps(np.array([[1.0], [9.0]]), earlier, decay=0.5)
    assert gaps.tolist() == [2, 8]


@given(st.integers(0, 999))
def test_gaps_are_the_least_decayed_distance(seed):
    rng = RNG(seed)
    earlier = [(rng.normal(size=(rng.integers(4), 8)).astype(np.float16), age) for age in (1, 2, 5)]
    features = np.concatenate([rng.normal(size=(5, 8)), earlier[0][0]], dtype=np.float32)
    anchors = [(anchor, age) for some, age in earlier for anchor in some]
    expected = [
        min((np.linalg.norm(feature - a) / 0.9**age for a, age in anchors), default=np.inf)
        for feature in features
    ]
    np.testing.assert_allclose(decayed_gaps(features, earlier, 0.9), expected, rtol=1e-5, atol=1e-6)


@given(seed=st.integers(0, 999), sizes=st.lists(st.integers(0, 12), min_size=1, max_size=4))
def test_the_graph_sums_each_episodes_counts_halved_with_age(seed, sizes):
    tasks = [random_evidence(RNG(seed + t), 60, n, first_word=2 * t) for t, n in enumerate(sizes)]
    memory = written(*tasks, count_half_life=2)
    images, counts, together, edges = 0, Counter(), Counter(), Counter()
    for episode in memory.episodes:
        weight = 0.5 ** ((len(tasks) - 1 - episode.task) / 2)
        vertex = [memory.concepts.index(concept) for concept in episode.concepts]
        images += weight * episode.images
        counts.update(dict(zip(vertex, weight * episode.counts, strict=True)))
        for first, second, count in episode.cooccurrences:
            together[frozenset((vertex[first], vertex[second]))] += weight * count
        for head, relation, tail, count in episode.edges:
            edges[vertex[head], relation, vertex[tail]] += weight * count

    graph = memory.graph
    assert dict(enumerate(graph.counts)) == pytest.approx(dict(counts))
    links = dict(zip(map(frozenset, graph.links), graph.typed, strict=True))
    assert links.keys() == {*together, *(frozenset(edge[::2]) for edge in edges)}
    for pair in permutations(range(len(counts)), 2):
        ends, link = np.array(pair)[:, None], frozenset(pair)
        expected = npmi(together[link], counts[pair[0]], counts[pair[1]], images)
        assert graph.npmi_between(*ends)[0] == pytest.approx(expected * (link in links))
        joining = {edge: count for edge, count in edges.items() if set(edge[::2]) == link}
        rows = [
            r for r, link_of in enumerate(graph.edge_links) if set(graph.links[link_of]) == link
        ]
        assert {tuple(graph.edges[r]): graph.edge_counts[r] for r in rows} == pytest.approx(joining)
        assert links.get(link, 0) == pytest.approx(sum(joining.values()))


def test_npmi_is_one_for_inseparable_and_zero_for_independent_or_opposed():
    counts = np.full(4, 100_000.0)
    found = npmi(np.array([100_000, 10_000, 0, 50_000]), counts, counts, images=1_000_000)
    np.testing.assert_allclose(found, [1, 0, 0, np.log(5) / -np.log(0.05)], atol=1e-4)


def cats_apart(words):
    return np.array([[1.0, word.name == "cat"] for word in words])


@pytest.mark.parametrize(
    ("reads_alike", "looks_alike", "kind", "merged"),
    [
        (True, True, "entity", True),
        (True, False, "entity", False),
        (False, True, "entity", False),
        (True, True, "attribute", False),
    ],
)
def test_synonyms_must_read_alike_look_alike_and_be_of_one_kind(
    reads_alike, looks_alike, kind, merged
):
    evidence = random_evidence(RNG(0), concepts=3, density=0.5)
    words = (Concept("couch", kind), Concept("sofa", "entity"), Concept("cat", "entity"))
    looks = 9 * np.eye(8)[[0, 0 if looks_alike else 1, 2]]
    evidence = evidence._replace(
        concepts=words,
        grounded=evidence.grounded + looks[evidence.mentions[:, 1]],
        triplets=evidence.triplets[evidence.triplets[:, 1] == 0],
    )
    [episode] = written(evidence, embed=cats_apart if reads_alike else unrelated_prompts).episodes
    assert len(episode.concepts) == (2 if merged else 3)
    if merged:
        assert episode.counts[0] == len({image for image, c in evidence.mentions if c < 2})
        assert not len(episode.edges)


@given(seed=st.integers(0, 999), first_new=st.integers(0, 15))
def test_synonyms_are_the_components_of_comparing_every_pair(seed, first_new):
    rng = RNG(seed)
    words = [Concept(str(i), rng.choice(["entity", "attribute"], p=[0.8, 0.2])) for i in range(16)]
    prompts, looks = rng.normal(size=(2, 16, 3)).astype(np.float32)
    close = np.array([[a.kind == b.kind for b in words] for a in words])
    for vectors, least in ((prompts, 0.5), (looks, 0.1)):
        centred = vectors - vectors.mean(axis=0)
        close &= 1 - cdist(centred, centred, "cosine") >= least
    groups = connected_components(close)[1].tolist()
    expected = {words[new]: words[groups.index(groups[new])] for new in range(first_new, 16)}
    assert find_synonyms(words, first_new, prompts, looks, 0.5, 0.1) == expected


def test_a_new_word_takes_the_name_of_a_remembered_synonym():
    evidence = random_evidence(RNG(0), concepts=2)
    evidence = evidence._replace(grounded=evidence.grounded + 9 * evidence.mentions[:, 1:])
    cat = Concept("cat", "entity")
    tasks = [evidence._replace(concepts=(Concept(n, "entity"), cat)) for n in ("sofa", "couch")]
    assert set(written(*tasks, embed=cats_apart).concepts) == {Concept("sofa", "entity"), cat}


def test_what_all_embeddings_share_makes_no_synonyms():
    evidence = random_evidence(RNG(0))
    evidence = evidence._replace(grounded=evidence.grounded + 100)
    memory = written(evidence, embed=lambda words: unrelated_prompts(words) + 100)
    assert len(memory.concepts) == len(evidence.concepts)
