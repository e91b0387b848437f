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
    "train.protection": 0.0,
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
    },
}


def get_config(preset: str = "") -> ConfigDict:
    return derived(CHANGES, PRESETS, preset)
