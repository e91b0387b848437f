"""A stream of classification tasks. These are its differences from `retrieval.py`.

`classes.classifier=memory`, the default, takes no gradient step. The settings of training serve
`classes.classifier=heads`, tuned trunks and the rivals.
"""

from ml_collections import ConfigDict

from comem_jax.presets.retrieval import Changes, derived

CHANGES: Changes = {
    "data.builtin": "classification",
    "data.kind": "classification",
    "data.scenes.train": 160,
    "data.scenes.val": 40,
    "data.scenes.test": 80,
    "train.epochs_for": "classification=40",
    "loss.outputs": 3.0,
    # These three make a step quicker. Classes have no edges for the kernel to compare.
    "replay.samples": 4,
    "replay.relation_kernel": 0.0,
    "loss.hull": 0.0,
}

PRESETS: dict[str, Changes] = {
    "smoke": {
        "data.scenes.train": 80,
        "data.scenes.val": 20,
        "data.scenes.test": 40,
        "train.epochs_for": "",
    },
    "paper": {
        "classes.classifier": "heads",
        "train.epochs_for": "",
        "replay.relation_kernel": 0.5,
        "loss.hull": 0.1,
    },
}


def get_config(preset: str = "") -> ConfigDict:
    return derived(CHANGES, PRESETS, preset)
