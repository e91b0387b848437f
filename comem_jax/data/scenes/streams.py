"""The streams of built-in scenes, which stand in for each benchmark when there is no dataset."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from comem_jax.common.errors import UserError
from comem_jax.data.examples import Task
from comem_jax.data.protocols.vqacl import arranged
from comem_jax.data.scenes.captioned import DOMAINS, scene_task
from comem_jax.data.scenes.questions import SKILLS, question_task
from comem_jax.data.scenes.statements import FAMILIES, matching_task

STREAMS = ("retrieval", "svlc", "vqacl", "clove", "mixed")

_FOUR_SKILLS = ("recognition", "judge", "count", "color")
_FUNCTIONS = {
    "object": ("recognition",),
    "attribute": ("color", "material"),
    "relation": ("location",),
    "logical": ("judge", "count"),
}


def names(data: Any) -> list[str]:
    """The tasks of the stream that a config's `data` names, in order."""
    recipe = source(data, "")
    return list(_stream(recipe)) if "stream" in recipe else list(DOMAINS)


def source(data: Any, name: str) -> dict[str, Any]:
    """The `Task.source` of one of those."""
    recipe = {"scenes": name, "sizes": data.scenes.to_dict()}
    if data.builtin in ("retrieval", "mixed"):  # `arranging.py` adds the other half of "mixed"
        return recipe
    options = {} if data.builtin == "svlc" else data[data.builtin].to_dict()
    return recipe | {"stream": data.builtin, "protocol_options": options}


def task(source: Mapping[str, Any]) -> Task:
    name = source["scenes"]
    if "stream" not in source:
        return replace(scene_task(name, **source["sizes"]), source=source)
    tasks = _stream(source)
    if name not in tasks:
        raise UserError(f"The scenes have no task named {name!r}. Choose from: {', '.join(tasks)}.")
    return replace(tasks[name], source=source)


def _stream(source: Mapping[str, Any]) -> dict[str, Task]:
    return _built(source["stream"], json.dumps([source["sizes"], source["protocol_options"]]))


@lru_cache(maxsize=2)
def _built(stream: str, settings: str) -> dict[str, Task]:
    sizes, options = json.loads(settings)
    if stream == "svlc":
        tasks = [matching_task(family, **sizes) for family in FAMILIES]
    elif stream == "vqacl":  # the five shapes are the object groups
        groups = list(enumerate(DOMAINS["studio"].shapes, start=1))
        cells = {
            skill: {
                g: question_task(skill, "studio", [skill], shape, **sizes) for g, shape in groups
            }
            for skill in (_FOUR_SKILLS if options["skills"] == "four" else SKILLS)
        }
        tasks = arranged(cells, options["by_group"], options["unseen_group"])
    elif options["stream"] == "scene":
        tasks = [question_task(domain, domain, SKILLS, **sizes) for domain in DOMAINS]
    else:
        tasks = [question_task(f, "studio", skills, **sizes) for f, skills in _FUNCTIONS.items()]
    return {task.name: task for task in tasks}
