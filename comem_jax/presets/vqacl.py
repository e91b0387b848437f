"""VQA skills by object groups. These are its differences from `retrieval.py`."""

from ml_collections import ConfigDict

from comem_jax.presets.retrieval import Changes, derived
from comem_jax.presets.svlc import SCENES, SMOKE

CHANGES: Changes = {**SCENES, "data.builtin": "vqacl", "data.kind": "vqa"}

PRESETS: dict[str, Changes] = {"smoke": {**SMOKE, "data.vqacl.by_group": False}, "paper": {}}


def get_config(preset: str = "") -> ConfigDict:
    return derived(CHANGES, PRESETS, preset)
