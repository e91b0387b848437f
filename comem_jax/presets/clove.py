"""VQA by scene, or with `data.clove.stream=function` by function. It differs so from retrieval."""

from ml_collections import ConfigDict

from comem_jax.presets import vqacl
from comem_jax.presets.retrieval import Changes, derived
from comem_jax.presets.svlc import SMOKE

CHANGES: Changes = {
    **vqacl.CHANGES,
    "data.builtin": "clove",
    "data.scenes.train": 120,  # there are four domains of them, with twelve questions each
    "data.scenes.val": 48,
    "data.scenes.test": 48,
}

PRESETS: dict[str, Changes] = {"smoke": {**SMOKE, "train.epochs": 2}, "paper": vqacl.PAPER}


def get_config(preset: str = "") -> ConfigDict:
    return derived(CHANGES, PRESETS, preset)
