"""Finds tasks from a config, and finds them again in a later process."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from comem_jax.data.images import read_image_bytes
from comem_jax.data.scenes import DOMAINS, scene_task
from comem_jax.data.stream import read_stream, read_task
from comem_jax.types import Example, Task, UserError


def listed(text: str) -> list[str]:
    """The items of a comma-separated setting."""
    return [item.strip() for item in text.split(",") if item.strip()]


def stream_tasks(root: str, names: str, scenes: Mapping[str, int]) -> list[Task]:
    """The tasks `names` under `root`, or else of the built-in scenes, with splits of those sizes."""
    if root:
        return read_stream(root, listed(names))
    return [
        _scenes({"scenes": domain, "sizes": dict(scenes)}) for domain in listed(names) or DOMAINS
    ]


def reopen(source: Mapping[str, Any]) -> Task | None:
    """The task that has this `Task.source`, or None if it is no longer there."""
    if "scenes" in source:
        return _scenes(source)
    try:
        return read_task(Path(source["path"]), splits=("val", "test")) if source else None
    except UserError:
        return None


def fingerprint(examples: Sequence[Example]) -> str:
    """A hash of the images and captions, in order, wherever their files are."""
    digest = hashlib.sha256()
    for image, captions in examples:
        digest.update(hashlib.sha256(read_image_bytes(image)).digest())
        digest.update(json.dumps(captions).encode())
    return digest.hexdigest()[:24]


def _scenes(source: Mapping[str, Any]) -> Task:
    task = scene_task(source["scenes"], **source["sizes"])
    return Task(task.name, task.train, task.val, task.test, source)
