"""A tiny SigLIP with random weights, for smoke runs and tests. It needs no download."""

import string
from typing import Any

import jax
import tokenizers
from flax import nnx

from comem_jax.backbones.backbone import Backbone
from comem_jax.backbones.layers import ModelShape, TowerShape
from comem_jax.backbones.preprocess import ImageRules
from comem_jax.backbones.siglip import SIGLIP

NAME = "tiny"


def tiny_backbone() -> Backbone:
    """The same weights on every call."""
    tokenizer = _letter_pair_tokenizer()
    tower = TowerShape(width=64, depth=1, heads=2, mlp_width=128, activation="gelu", epsilon=1e-6)
    shape = ModelShape(
        image=tower,
        text=tower,
        image_size=32,
        patch_size=8,
        vocabulary=len(tokenizer),
        context=64,
        embedding_width=tower.width,
        end_token=tokenizer.pad_token_id,
    )
    model = jax.jit(lambda: SIGLIP.build(shape, nnx.Rngs(0)))()
    rules = ImageRules.from_settings({}, SIGLIP, shape.image_size)
    return Backbone(NAME, model, shape, rules, tokenizer, logit_scale=10.0, logit_bias=0.0)


def _letter_pair_tokenizer() -> Any:
    import transformers

    letters = string.ascii_lowercase
    pieces = [*letters, *string.digits, *(a + b for a in letters for b in letters)]
    tokens = ["</s>", "<unk>", *pieces, *("##" + piece for piece in pieces)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    core = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="<unk>"))
    core.normalizer = tokenizers.normalizers.Lowercase()
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="</s>", unk_token="<unk>", model_input_names=["input_ids"]
    )
