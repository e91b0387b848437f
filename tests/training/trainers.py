"""Training without a workdir, for tests of what happens inside a run."""

import jax

from comem_jax.devices.mesh import data_mesh
from comem_jax.features.cache import ArrayCache, cache_root
from comem_jax.features.encoder import FeatureExtractor
from comem_jax.training.stage import Stage
from comem_jax.training.trainer import Trainer

ALL_TERMS = {"loss__replay_contrast": 0.1, "loss__poe": 0.1, "loss__relation": 0.1}


def make_trainer(backbone, config, devices=1):
    encoder = FeatureExtractor(backbone, ArrayCache(cache_root() / "features", 10**9))
    return Trainer(config, backbone, encoder, data_mesh(jax.devices()[:devices], config.mesh.fsdp))


def train(trainer, tasks):
    for task in tasks:
        stage = Stage(trainer, [task], task.name)
        trainer.history = list(stage.train())
        stage.finish()
    return trainer
