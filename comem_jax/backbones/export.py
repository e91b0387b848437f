"""Writes a model as a folder that transformers loads."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy

from comem_jax.backbones.backbone import Backbone
from comem_jax.backbones.library import quiet_transformers
from comem_jax.backbones.model import DualEncoder, Heads
from comem_jax.backbones.weights import checkpoint_tensors


def export_model(backbone: Backbone, heads: Heads, scale: float, bias: float, folder: Path) -> None:
    """Writes `backbone` with `heads` and the given logit scale and bias, in float32."""
    family = backbone.family
    model = DualEncoder(backbone.model.image_trunk, backbone.model.text_trunk, heads)
    tensors = {
        k: np.ascontiguousarray(v) for k, v in checkpoint_tensors(model, family.prefixes).items()
    }
    if family.has_bias:
        tensors["logit_scale"], tensors["logit_bias"] = np.array(
            [[np.log(scale)], [bias]], np.float32
        )
    else:
        tensors["logit_scale"] = np.array(np.log(scale), np.float32)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    config = copy.deepcopy(backbone.config)
    for part in (config, config.vision_config, config.text_config):
        part.dtype = "float32"
    with quiet_transformers():
        config.save_pretrained(folder)
        backbone.tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(backbone.image_settings, indent=2))
    # safetensors lets only its owner read the file, and a server seldom runs as that user.
    shutil.copymode(folder / "config.json", folder / "model.safetensors")
