from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

from comem_jax import load_config
from comem_jax.common.trees import named_arrays
from comem_jax.model import Model
from comem_jax.tasks.fusion import Fusion
from comem_jax.training.optimizers import make_optimizers
from tests.backbones.models import random_case, trunks_of
from tests.training.trainers import bare_trainer

CONFIG = load_config(overrides={"trunk.learning_rate": 1e-3})


def optimizer_of(group, config):
    return make_optimizers(bare_trainer(config, mesh=None).method, [group])[group]


def test_weight_decay_reaches_matrices_only():
    config, rng = load_config(overrides={"train.weight_decay": 1}), np.random.default_rng(0)
    model = random_case("siglip")[0]
    fusion = Fusion(np.ones((2, 4)), 3, False, rng).with_labels(2, rng)
    params = Model(model.heads, trunks_of(model), {"vqa": fusion}).params
    for group, weights in jax.tree.map(np.ones_like, params).items():
        optimizer, still = optimizer_of(group, config), jax.tree.map(np.zeros_like, weights)
        updates, _ = jax.jit(optimizer.update)(still, jax.jit(optimizer.init)(weights), weights)
        for name, update in named_arrays(updates).items():
            is_matrix = name.endswith(("kernel", "embedding", "probe", "image", "text", "product"))
            assert update.any() == is_matrix, name


def test_clipping_is_optaxs():
    ours, limit = optimizer_of("trunks", CONFIG), CONFIG.train.clip_norm
    adam = optax.adamw(1e-3, weight_decay=CONFIG.train.weight_decay)
    weights, found = jnp.ones(3), []
    for optimizer in (ours, optax.chain(optax.clip_by_global_norm(limit), adam)):
        state = optimizer.init(weights)
        for size in (0, 0.1, 30):
            _, state = optimizer.update(size * jnp.arange(3.0), state, weights)
        found.append(named_arrays(state))
    assert found[0].keys() == found[1].keys()  # checkpoints name the moments by their place
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-5), *found)
