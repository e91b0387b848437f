"""Learns VQA by scene or by function: the built-in scenes, CLOVE, or your own.

    python -m comem_jax.main --config=configs/clove.py[:smoke|:paper] [--config.KEY=VALUE ...]

comem_jax/presets/clove.py lists how it differs from configs/retrieval.py.
"""

from ml_collections import ConfigDict

from comem_jax.presets import clove


def get_config(preset: str = "") -> ConfigDict:
    return clove.get_config(preset)
