from itertools import combinations

import igraph
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from comem_jax.memory import ConceptMemory, Sampler
from comem_jax.memory.subgraphs import TaskGraph, greedy_dpp
from tests.support import memory_settings, random_evidence, sampler_settings, unrelated_prompts

RNG = np.random.default_rng


def memory_of(seed=0, tasks=3, images=200, concepts=16, density=0.12, **settings):
    memory, rng = ConceptMemory(memory_settings(**settings)), RNG(seed)
    for task in range(tasks):
        evidence = random_evidence(rng, images, concepts, density=density, first_word=4 * task)
        memory.write(task, f"d{task}", evidence, unrelated_prompts, rng)
    return memory


def draw(memory, seed=0, current=2, **settings):
    return Sampler(memory, sampler_settings(**settings), current, width=16).sample(RNG(seed))


def test_leaving_out_the_negatives_changes_nothing_else():
    sampler = Sampler(memory_of(), sampler_settings(), 2, width=16)
    (whole, _), (bare, _) = sampler.sample(RNG(0)), sampler.sample(RNG(0), with_negatives=False)
    assert whole.negative_mask.any() and not bare.negative_mask.any()
    negatives = {"negatives": whole.negatives, "negative_mask": whole.negative_mask}
    np.testing.assert_equal(tuple(bare._replace(**negatives)), tuple(whole))


def shapes(batch):
    return jax.tree.map(lambda array: (array.shape, array.dtype), batch)


@given(
    seed=st.integers(0, 999),
    concepts=st.integers(0, 30),
    density=st.floats(0.02, 0.4),
    max_nodes=st.integers(2, 8),
    budget=st.sampled_from([0.002, 2.0]),
    switches=st.fixed_dictionaries({name: st.booleans() for name in ("npmi", "dpp", "metropolis")}),
)
def test_subgraphs_are_connected_bounded_and_true_to_the_graph(
    seed, concepts, density, max_nodes, budget, switches
):
    memory = memory_of(seed, images=100, concepts=concepts, density=density, budget_mb=budget)
    settings = {"subgraphs": 8, "max_nodes": max_nodes, **switches}
    batch, _ = draw(memory, seed, **settings)
    assert shapes(batch) == shapes(draw(ConceptMemory(memory_settings()), **settings)[0])
    assert batch.anchor_mask.any(axis=1).all()
    known = set(map(tuple, memory.graph.edges))
    whole = igraph.Graph(len(memory.concepts), memory.graph.links)
    for row in range(8):
        vertices = batch.vocabulary[batch.nodes[row]]
        nodes = vertices[batch.node_mask[row]].tolist()
        assert len(set(nodes)) == len(nodes) <= max_nodes
        assert not nodes or whole.induced_subgraph(nodes).is_connected()
        assert batch.anchor_nodes[row][:, batch.node_mask[row]].any(axis=0).all()
        for slot in np.flatnonzero(batch.edge_mask[row]):
            head, relation, tail = batch.edges[row, slot]
            assert (vertices[head], relation, vertices[tail]) in known
            assert batch.anchor_nodes[row, batch.edge_ends[row, slot], (head, tail)].all()


def test_an_empty_memory_gives_only_padding():
    batch, _ = draw(ConceptMemory(memory_settings()))
    assert not any(np.any(array) for array in batch)


def test_a_subgraph_has_the_anchors_of_one_task_and_tasks_share_the_batch():
    memory = memory_of()
    task_of = {a.astype("f").tobytes(): e.task for e in memory.episodes for a in e.anchors}
    batch, _ = draw(memory)
    rows = zip(batch.anchors, batch.anchor_mask, strict=True)
    tasks = [{task_of[anchor.tobytes()] for anchor in anchors[mask]} for anchors, mask in rows]
    assert [tasks.count({task}) for task in range(3)] == [14, 14, 4]
    assert batch.finished.tolist() == [task != {2} for task in tasks]


def test_the_same_seed_gives_the_same_batch_and_others_give_many_subgraphs():
    memory = memory_of()
    np.testing.assert_equal(draw(memory, 1), draw(memory, 1))
    batches = [draw(memory, seed)[0] for seed in range(4)]
    seen = {
        frozenset(b.vocabulary[n[m]])
        for b in batches
        for n, m in zip(b.nodes, b.node_mask, strict=True)
    }
    assert len(seen) > 60


def test_negatives_swap_one_end_for_a_concept_of_its_kind_from_outside():
    memory = memory_of()
    batch, _ = draw(memory)
    assert batch.negative_mask.sum() > 100
    for row, slot, index in np.argwhere(batch.negative_mask):
        true, false = (
            batch.nodes[row, batch.edges[row, slot, ::2]],
            batch.negatives[row, slot, index],
        )
        [side] = np.flatnonzero(true != false)
        assert false[side] not in batch.nodes[row, batch.node_mask[row]]
        old, new = (memory.concepts[batch.vocabulary[ends[side]]] for ends in (true, false))
        assert old.kind == new.kind


@pytest.mark.parametrize("switch", ["npmi", "dpp", "steiner", "metropolis"])
def test_each_stage_of_table_6_can_be_switched_off(switch):
    memory = memory_of()
    assert not np.array_equal(draw(memory)[0].nodes, draw(memory, **{switch: False})[0].nodes)


def test_the_metropolis_step_raises_the_target_and_sometimes_rejects():
    memory, means = memory_of(), {}
    for metropolis in (True, False):
        graph = TaskGraph(memory.graph, memory.episodes[2], sampler_settings(metropolis=metropolis))
        draws = [graph.sample(int(graph.anchored[0]), RNG(seed)) for seed in range(400)]
        means[metropolis] = np.mean([graph.log_target(nodes) for nodes, _ in draws])
        assert all(accepted for _, accepted in draws) != metropolis
    assert means[True] > means[False]


def test_a_tasks_lookups_agree_with_the_whole_graph():
    memory = memory_of()
    graph, task = memory.graph, TaskGraph(memory.graph, memory.episodes[1], sampler_settings())
    nodes, vertices = task.anchored.tolist(), task.vertices
    found = [(count, vertices[h], r, vertices[t]) for count, h, r, t in task.edges(nodes)]
    inside = np.isin(graph.edges[:, ::2], vertices[nodes]).all(axis=1)
    expected = list(zip(graph.edge_counts[inside], *graph.edges[inside].T, strict=True))
    assert found and sorted(found) == sorted(expected)
    for pair in combinations(nodes, 2):
        assert task._npmi_of.get(pair, 0) == graph.npmi_between(*vertices[list(pair), None])[0]


def test_the_target_is_equations_6_and_7():
    memory = memory_of(tasks=1, density=0.3)
    [episode], graph = memory.episodes, memory.graph
    task = TaskGraph(graph, episode, sampler_settings(npmi_weight=2.0, edge_weight=0.5))
    nodes = task.anchored[:4].tolist()
    links = dict(zip(map(tuple, graph.links), graph.npmi, strict=True))
    npmi = sum(
        np.mean([links[pair] for pair in combinations(nodes, 2) if c in pair]) for c in nodes
    )
    counts = [count for head, _, tail, count in episode.edges if {head, tail} <= set(nodes)]
    mu = episode.prototypes.astype(float)
    rho = np.median([np.sum((a - b) ** 2) for a, b in combinations(mu, 2)])
    q = np.sqrt(episode.counts / episode.counts.max())
    kernel = [
        [q[i] * np.exp(-np.sum((mu[i] - mu[j]) ** 2) / rho) * q[j] for j in nodes] for i in nodes
    ]
    expected = np.exp(2 * npmi + 0.5 * np.log1p(counts).sum()) * np.sqrt(np.linalg.det(kernel))
    assert counts and npmi and task.log_target(nodes) == pytest.approx(np.log(expected), abs=1e-6)


@given(st.integers(0, 999))
def test_greedy_dpp_takes_the_largest_determinant_at_each_step(seed):
    factor = RNG(seed).normal(size=(8, 8))
    kernel, expected = factor @ factor.T, [0]
    while len(expected) < 5:
        options = [[*expected, row] for row in range(8) if row not in expected]
        expected = max(options, key=lambda rows: np.linalg.det(kernel[np.ix_(rows, rows)]))
    assert greedy_dpp(kernel, 5) == expected


def test_the_steiner_tree_takes_a_hub_where_that_is_cheaper():
    memory = memory_of(tasks=1)
    task = TaskGraph(memory.graph, memory.episodes[0], sampler_settings())
    links = [(0, 1), (1, 2), (0, 2), (0, 3), (1, 3), (2, 3), (2, 4)]
    task.graph, task.costs = igraph.Graph(links), [1, 1, 1, 0.1, 0.1, 0.1, 0.1]
    assert task.steiner_tree([0, 1, 2]) == [0, 1, 2, 3]
    assert task.steiner_tree([2, 4]) == [2, 4]
