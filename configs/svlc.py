"""Learns a stream of matching tasks: the built-in scenes, ConStruct-VL, or your own.

    python -m comem_jax.main --config=configs/svlc.py[:smoke|:paper] [--config.KEY=VALUE ...]

comem_jax/presets/svlc.py lists how it differs from configs/retrieval.py.
"""

from ml_collections import ConfigDict

from comem_jax.presets import svlc


def get_config(preset: str = "") -> ConfigDict:
    return svlc.get_config(preset)
