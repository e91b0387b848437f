"""Learns a stream of retrieval domains: the built-in scenes, or the folders under `data.root`.

    python -m comem_jax.main --config=configs/retrieval.py[:smoke|:paper] [--config.KEY=VALUE ...]

Every setting is listed in comem_jax/presets/retrieval.py. To keep an experiment of your own,
copy this file and change the config before it is returned.
"""

from ml_collections import ConfigDict

from comem_jax.presets import retrieval


def get_config(preset: str = "") -> ConfigDict:
    return retrieval.get_config(preset)
