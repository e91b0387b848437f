"""The model as a checkpoint stores it."""

from collections.abc import Callable

import numpy as np
from ml_collections import ConfigDict

from comem_jax.common.snapshots import Snapshot
from comem_jax.common.trees import array_names, filled_like, named_arrays
from comem_jax.features import Encoder
from comem_jax.model import Model, Params
from comem_jax.tasks import KINDS


def first_model(encoder: Encoder) -> Model:
    """The model that a run starts with."""
    return Model(encoder.backbone.model.heads, encoder.tunable.initial if encoder.tunable else None)


def stored_weights(model: Model, networks: Params, stages: int, steps: int) -> Snapshot:
    """The weights after that many stages and steps, with the method's own `networks`."""
    labels = {kind: list(names) for kind, names in model.labels.items()}
    facts = {"position": stages, "steps": steps, "labels": labels}
    return Snapshot(named_arrays(model.params | networks), facts)


def model_in(
    weights: Snapshot, config: ConfigDict, encoder: Encoder, grow: Callable[[Model, int], Model]
) -> Model:
    """The model in `stored_weights`.

    Args:
        grow: adds the method's layers for that many stages. It is called only if there are any,
            so that other models open without the methods' code.
    """
    labels = {kind: tuple(names) for kind, names in weights.facts["labels"].items()}
    centres, rng = np.zeros((2, encoder.backbone.shape.embedding_width)), np.random.default_rng(0)
    heads = {
        kind: KINDS[kind].with_labels(KINDS[kind].new_head(config, centres, rng), len(names))
        for kind, names in labels.items()
    }
    model = first_model(encoder)._replace(task_heads=heads, labels=labels)
    stored = {name for name in weights.arrays if name.partition(".")[0] in model.params}
    if stored != set(array_names(model.params)):
        model = grow(model, weights.facts["position"])
    return Model.of(filled_like(model.params, weights.arrays), labels)
