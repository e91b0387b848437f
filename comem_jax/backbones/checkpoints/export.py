"""Writes a model as a folder that transformers loads."""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from tokenizers import Regex, normalizers

from comem_jax.backbones.backbone import Backbone
from comem_jax.backbones.checkpoints.library import quiet_transformers
from comem_jax.backbones.checkpoints.weights import checkpoint_tensors
from comem_jax.backbones.model import DualEncoder, Heads

# The one letter that Python lower-cases by its context, and the tokenizers library does not.
_FINAL_SIGMA = r"\p{Cased}\p{Case_Ignorable}*\KΣ(?!\p{Case_Ignorable}*\p{Cased})"


def export_model(backbone: Backbone, heads: Heads, scale: float, bias: float, folder: Path) -> None:
    """Writes `backbone` with `heads` and the given logit scale and bias, in float32."""
    family = backbone.family
    model = DualEncoder(backbone.model.image_trunk, backbone.model.text_trunk, heads)
    tensors = checkpoint_tensors(model, family.prefixes)
    tensors = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    tensors["logit_scale"] = np.array(np.log(scale), np.float32)
    if family.has_bias:  # such a checkpoint keeps both in arrays of shape [1]
        tensors["logit_scale"] = tensors["logit_scale"][None]
        tensors["logit_bias"] = np.array([bias], np.float32)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    config = copy.deepcopy(backbone.config)
    for part in (config, config.vision_config, config.text_config):
        part.dtype = "float32"
    with quiet_transformers():
        config.save_pretrained(folder)
        _exported_tokenizer(backbone).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(backbone.image_settings, indent=2))
    # safetensors lets only its owner read the file, and a server seldom runs as that user.
    shutil.copymode(folder / "config.json", folder / "model.safetensors")


def _exported_tokenizer(backbone: Backbone) -> Any:
    """Returns a tokenizer that does by default what `preprocess.tokenize` asks of it.

    A model's own class of tokenizer rebuilds its normaliser when it loads, so it gives way to the
    plain class, which keeps what was saved.
    """
    tokenizer = backbone.tokenizer
    rules = {
        "padding": "max_length",
        "truncation": True,
        "model_max_length": backbone.shape.context,
        "split_special_tokens": True,
    }
    if not tokenizer.is_fast:
        tokenizer = copy.deepcopy(tokenizer)
        for name, value in (rules | {"do_lower_case": True}).items():
            tokenizer.init_kwargs[name] = value
            if hasattr(tokenizer, name):
                setattr(tokenizer, name, value)
        return tokenizer
    core = copy.deepcopy(tokenizer.backend_tokenizer)
    own = [] if core.normalizer is None else [core.normalizer]
    lower_case = [normalizers.Replace(Regex(_FINAL_SIGMA), "ς"), normalizers.Lowercase()]
    core.normalizer = normalizers.Sequence([*lower_case, *own])
    with quiet_transformers() as transformers:
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=core,
            model_input_names=tokenizer.model_input_names,
            **tokenizer.special_tokens_map,
            **rules,
        )
