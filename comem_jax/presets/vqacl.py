"""VQA skills by object groups. These are its differences from `retrieval.py`."""

from ml_collections import ConfigDict

from comem_jax.presets import svlc
from comem_jax.presets.retrieval import Changes, derived

CHANGES: Changes = {**svlc.SCENES, **svlc.REPLAY, "data.builtin": "vqacl", "data.kind": "vqa"}

PAPER: Changes = {
    **svlc.PAPER,
    "train.learning_rate": 3e-5,  # every rate is 0.6 of retrieval's
    "trunk.learning_rate": 3e-5,
    "fusion.learning_rate": 3e-5,
    "replay.aggregator_rate": 6e-5,
    "replay.generator_rate": 1.2e-4,
    "memory.budget_mb": 73.5,  # 48K tokens
}
PRESETS: dict[str, Changes] = {
    "smoke": {**svlc.SMOKE, "data.vqacl.by_group": False},
    "paper": PAPER,
}


def get_config(preset: str = "") -> ConfigDict:
    return derived(CHANGES, PRESETS, preset)
