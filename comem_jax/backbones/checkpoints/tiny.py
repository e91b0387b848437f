"""A tiny SigLIP with random weights, for smoke runs and tests. It needs no download.

Saved runs refer to these weights by their hash, so they must never change.
"""

import math
import string
from typing import Any

import numpy as np
import tokenizers

from comem_jax.backbones.checkpoints.library import quiet_transformers
from comem_jax.backbones.checkpoints.weights import tensor_shapes
from comem_jax.backbones.model import DualEncoder
from comem_jax.backbones.siglip import SIGLIP

NAME = "tiny"
IMAGE_SETTINGS = {
    "image_processor_type": "SiglipImageProcessor",
    "size": {"height": 32, "width": 32},
}


def config(tokenizer: Any) -> Any:
    tower = {"hidden_size": 64, "intermediate_size": 128}
    tower |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    words = {"vocab_size": len(tokenizer), "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    with quiet_transformers() as transformers:
        return transformers.SiglipConfig(
            vision_config={**tower, "image_size": 32, "patch_size": 8},
            text_config={**tower, **words},
        )


def letter_pair_tokenizer(size: int = 0) -> Any:
    """Builds a tokenizer of letters and their pairs, filled up to `size` with unused tokens."""
    letters = string.ascii_lowercase
    pieces = [*letters, *string.digits, *(a + b for a in letters for b in letters)]
    tokens = ["</s>", "<unk>", *pieces, *("##" + piece for piece in pieces)]
    tokens += [f"<unused{index}>" for index in range(size - len(tokens))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    core = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="<unk>"))
    core.normalizer = tokenizers.normalizers.Lowercase()
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    with quiet_transformers() as transformers:
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=core,
            pad_token="</s>",
            unk_token="<unk>",
            model_max_length=64,
            model_input_names=["input_ids"],
        )


def random_tensors(model: DualEncoder) -> dict[str, np.ndarray]:
    rng = np.random.RandomState(0)  # unlike `default_rng`, its stream is fixed for good
    tensors = {}
    for name, shape in sorted(tensor_shapes(model, SIGLIP.prefixes).items()):
        if len(shape) == 1:  # a bias, or a norm's gain
            tensors[name] = np.full(shape, float(name.endswith("weight")))
        else:
            tensors[name] = rng.normal(size=shape) / math.sqrt(math.prod(shape[1:]))
    # With silent padding and faint positions, a caption's words decide its feature.
    tensors["text_model.embeddings.token_embedding.weight"][0] = 0
    tensors["text_model.embeddings.position_embedding.weight"] *= 0.1
    return tensors | {"logit_scale": np.array(math.log(10))}
