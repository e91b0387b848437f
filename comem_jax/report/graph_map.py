"""The concept graph laid out flat, as the data that the page's script draws."""

import random
from typing import Any

import igraph
import numpy as np

from comem_jax.report.atlas import Atlas
from comem_jax.report.plots.drawing import colour

_DRAWN, _LISTED = 2, 20  # of a concept's links: the strongest are drawn, the commonest listed


def graph_map(atlas: Atlas) -> dict[str, Any]:
    """Lays out the graph for `assets/graph.js`, which names the parts of each list."""
    links = _strongest_links(atlas)
    places, tasks = _layout(atlas, links).round(4).tolist(), {}
    for task, episode in atlas.episodes.items():
        serves: list[list[int]] = [[] for _ in episode.anchors]
        vertices = atlas.graph.vertices[task][episode.reservoirs[:, 1]].tolist()
        for anchor, vertex in zip(episode.reservoirs[:, 0].tolist(), vertices, strict=True):
            serves[anchor].append(vertex)
        anchors = list(zip(episode.anchor_images.tolist(), serves, strict=True))
        tasks[task] = {"name": episode.domain, "colour": colour(task), "anchors": anchors}
    concepts = []
    for v, concept in enumerate(atlas.concepts):
        near = [(other, n, phrases[:2]) for other, n, phrases in atlas.neighbours(v, _LISTED)]
        counts = atlas.main_task(v), atlas.appearances[v], atlas.degree(v)
        concepts.append([*concept, *places[v], *counts, near])
    return {"tasks": tasks, "concepts": concepts, "links": links.tolist()}


def _strongest_links(atlas: Atlas) -> np.ndarray:
    """Picks each concept's strongest links [n, 2], as all of them would be too many to read."""
    links = atlas.graph.links
    worth = np.tile((atlas.graph.npmi + 0.01) * np.log1p(atlas.link_images), 2)
    order = np.lexsort((-worth, links.T.ravel()))
    owners = links.T.ravel()[order]
    rank = np.arange(len(order)) - owners.searchsorted(owners)
    return links[np.unique(order[rank < _DRAWN] % max(len(links), 1))]


def _layout(atlas: Atlas, links: np.ndarray) -> np.ndarray:
    """Places the concepts [C, 2] from 0 to 1. Hidden vertices hold each task's together."""
    count, tasks = len(atlas.concepts), list(atlas.episodes)
    spokes = [(v, count + tasks.index(atlas.main_task(v))) for v in range(count)]
    spokes += [(count + index, count + len(tasks)) for index in range(len(tasks))]
    graph = igraph.Graph(count + len(tasks) + 1, [*links.tolist(), *spokes])
    weights, rounds = [1.0] * len(links) + [0.3] * len(spokes), 500 if count < 1000 else 120
    igraph.set_random_number_generator(random.Random(0))
    try:
        found = graph.layout_fruchterman_reingold(weights=weights, niter=rounds)
    finally:
        igraph.set_random_number_generator(random)
    places = np.array(found.coords)[:count]
    spread = np.ptp(places, axis=0) if count else 1
    return (places - places.min(axis=0, initial=np.inf) + 1e-9) / (spread + 2e-9)
