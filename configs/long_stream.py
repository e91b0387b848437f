"""Learns 18 tasks that interleave retrieval and matching: the built-in scenes, or your own.

    python -m comem_jax.main --config=configs/long_stream.py[:smoke|:paper] [--config.KEY=VALUE ...]

comem_jax/presets/long_stream.py lists how it differs from configs/retrieval.py.
"""

from ml_collections import ConfigDict

from comem_jax.presets import long_stream


def get_config(preset: str = "") -> ConfigDict:
    return long_stream.get_config(preset)
