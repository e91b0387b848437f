"""Learns VQA skills by object group: the built-in scenes, VQACL, VQA v2, TDIUC, or your own.

    python -m comem_jax.main --config=configs/vqacl.py[:smoke|:paper] [--config.KEY=VALUE ...]

comem_jax/presets/vqacl.py lists how it differs from configs/retrieval.py.
"""

from ml_collections import ConfigDict

from comem_jax.presets import vqacl


def get_config(preset: str = "") -> ConfigDict:
    return vqacl.get_config(preset)
