"""A stream of matching tasks. These are its differences from `retrieval.py`."""

from ml_collections import ConfigDict

from comem_jax.presets.retrieval import Changes, derived

SCENES: Changes = {"data.scenes.train": 360, "data.scenes.val": 72, "data.scenes.test": 96}
# Replay is all that keeps a fusion head, which forgets far more than retrieval does.
REPLAY: Changes = {"replay.samples": 8}
CHANGES: Changes = {**SCENES, **REPLAY, "data.builtin": "svlc", "data.kind": "matching"}

SMOKE: Changes = {"train.epochs": 4, "fusion.hidden": 64, "fusion.learning_rate": 3e-3}
PAPER: Changes = {"train.epochs": 4, "train.epochs_for": ""}
PRESETS: dict[str, Changes] = {"smoke": SMOKE, "paper": PAPER}


def get_config(preset: str = "") -> ConfigDict:
    return derived(CHANGES, PRESETS, preset)
