"""Learns a stream of classification tasks: the built-in scenes, or a folder for each of your own.

    python -m comem_jax.main --config=configs/classification.py[:smoke] [--config.KEY=VALUE ...]

comem_jax/presets/classification.py lists how it differs from configs/retrieval.py.
"""

from ml_collections import ConfigDict

from comem_jax.presets import classification


def get_config(preset: str = "") -> ConfigDict:
    return classification.get_config(preset)
