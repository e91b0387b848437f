"""Compiles the tuned step as for eight GPUs, on simulated devices, and prints what it finds.

JAX's own rules partition cuDNN's attention. Only the kernel is a stand-in.

    JAX_NUM_CPU_DEVICES=8 python -m tests.training.eight_gpus siglip,B/16,8,32,remat ...
"""

import json
import re
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax._src import cache_key
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.interpreters import mlir

from comem_jax import load_config
from comem_jax.backbones import Compute, Tuning
from comem_jax.backbones.checkpoints.loading import FAMILIES
from comem_jax.backbones.layers import ModelShape, TowerShape
from comem_jax.backbones.preprocess import ImageRules
from comem_jax.backbones.tuning import Frozen, TrunkInputs
from comem_jax.devices.mesh import batch_layout, data_mesh, weight_layouts
from comem_jax.features import PairBatch
from comem_jax.features.cache import keep_compiled_code
from comem_jax.model import Model
from comem_jax.training.step import Batch
from tests.training.trainers import bare_trainer

PAIRS = 120
# The image's width and patch, the text's width, context and vocabulary, and the embedding's width.
# SigLIP's context is 64, which could not be told from the width of a head.
SIZES = {
    ("siglip", "B/16"): (768, 16, 768, 62, 32000, 768),
    ("siglip", "L/14"): (1024, 14, 1024, 62, 32000, 1024),
    ("clip", "B/16"): (768, 16, 512, 77, 49408, 512),
    ("clip", "L/14"): (1024, 14, 768, 77, 49408, 768),
}
kernel_rows = set()  # the leading size of every operand that a device's kernel is given


def stand_in(context, *operands, **_):
    kernel_rows.update(aval.shape[0] for aval in context.avals_in if aval.size)

    def kernel(*arrays):
        total = sum(x.astype(jnp.float32).sum() for x in arrays)  # so that none is dropped
        return [jnp.full(aval.shape, total, aval.dtype) for aval in context.avals_out]

    return mlir.lower_fun(kernel, multiple_results=True)(context, *operands)


def traced_step(family, size, fsdp, micro_batch, remat, device):
    image, patch, text, context, vocabulary, width = SIZES[family, size]
    towers = (TowerShape(w, 2, w // 64, 4 * w, "gelu_new", 1e-6) for w in (image, text))
    shape = ModelShape(*towers, 224, patch, vocabulary, context, width, None)
    model = nnx.eval_shape(lambda: FAMILIES[family].build(shape, nnx.Rngs(0)))
    compute = replace(Compute.for_device(device), remat=remat)
    rules = ImageRules.from_settings({}, FAMILIES[family], 224)
    config, mesh = load_config(overrides={"tune": "full"}), data_mesh(fsdp=fsdp)

    trunks = {"image": model.image_trunk, "text": model.text_trunk}
    trainer = bare_trainer(config, mesh, Tuning(rules, compute, micro_batch=micro_batch))
    state = trainer.initial_state(Model(model.heads, trunks).params, Model(model.heads))
    state = jax.tree.map(
        lambda x, layout: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout),
        state,
        weight_layouts(state, mesh),
    )

    def rows(dtype, *rest):
        return jax.ShapeDtypeStruct((PAIRS, *rest), dtype, sharding=batch_layout(mesh))

    inputs = TrunkInputs(rows(np.uint8, 224, 224, 3), rows(np.int32, context))
    batch = Batch(PairBatch(None, None, rows(np.int32), rows(bool), inputs=inputs), None, {}, 1.0)
    length = shape.patches + (family == "clip")
    return trainer.step.trace(state, Frozen({}, {}), batch, "retrieval"), {length, context}


def moved_activations(program, lengths):
    """The shapes with a sequence's axis that pass between devices, less the position tables."""
    moves = r"= (.*?) (?:all-gather|all-to-all|all-reduce|collective-permute)(?:-start)?\("
    lengths = lengths | {length + length % 2 for length in lengths}
    return sorted(
        {
            shape
            for result in re.findall(moves, program)
            for text in re.findall(r"\[([\d,]+)\]", result)
            if len(shape := tuple(map(int, text.split(",")))) >= 3
            and shape[0] > 2  # stacked weights start with the depth
            and lengths & set(shape[1:-1])
        }
    )


def recording_keys(keys, get, *arguments, **options):
    keys.append(get(*arguments, **options))
    return keys[-1]


def main(cases):
    cudnn.check_cudnn_version = lambda: 91000
    for primitive in (cudnn._dot_product_attention_fwd_p, cudnn._dot_product_attention_bwd_p):
        mlir.register_lowering(primitive, stand_in, platform="cpu")
    keep_compiled_code()
    keys = []
    cache_key.get = partial(recording_keys, keys, cache_key.get)
    for case in cases:
        family, size, fsdp, micro_batch, *flags = case.split(",")
        platform = "tpu" if "tpu" in flags else "gpu"
        device = SimpleNamespace(platform=platform, compute_capability="9.0")
        kernel_rows.clear()
        traced, lengths = traced_step(
            family, size, int(fsdp), int(micro_batch), "remat" in flags, device
        )
        moved = moved_activations(traced.lower().compile().as_text(), lengths)
        found = {"moved": moved, "kernel_rows": sorted(kernel_rows), "key": keys[-1:]}
        print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
