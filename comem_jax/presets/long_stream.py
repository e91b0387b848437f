"""Eighteen tasks of retrieval and matching. These are its differences from `retrieval.py`.

For your own data, `data.root` has the retrieval tasks, which are cut to make up the number, and
`data.interleave` has the matching tasks.
"""

from ml_collections import ConfigDict

from comem_jax.presets.retrieval import Changes, derived
from comem_jax.presets.svlc import REPLAY, SMOKE

CHANGES: Changes = {**REPLAY, "data.builtin": "mixed", "data.length": 18}

PRESETS: dict[str, Changes] = {
    "smoke": {**SMOKE, "data.scenes.train": 48, "data.scenes.val": 12, "data.scenes.test": 12},
}


def get_config(preset: str = "") -> ConfigDict:
    return derived(CHANGES, PRESETS, preset)
