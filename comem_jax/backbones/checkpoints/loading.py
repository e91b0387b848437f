"""Finds a backbone by its Hugging Face name or folder, checks that we support it, and loads it."""

import json
import re
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
from flax import nnx
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

from comem_jax.backbones.backbone import Backbone
from comem_jax.backbones.checkpoints import tiny
from comem_jax.backbones.checkpoints.agreement import check_agreement
from comem_jax.backbones.checkpoints.library import quiet_transformers
from comem_jax.backbones.checkpoints.weights import assign_weights, fingerprints, read_weights
from comem_jax.backbones.clip import CLIP
from comem_jax.backbones.compute import PLAIN, Compute
from comem_jax.backbones.layers import ACTIVATIONS, ModelShape, TowerShape
from comem_jax.backbones.model import Family
from comem_jax.backbones.siglip import SIGLIP
from comem_jax.common.errors import UserError

FAMILIES: dict[str, Family] = {"siglip": SIGLIP, "clip": CLIP}  # by `model_type` in config.json

_SMALL_FILES = ["*.json", "*.txt", "*.model"]
_WEIGHT_FILES = ["model*.safetensors", "flax_model.msgpack"]  # in order of preference
_USUAL_FILES = [
    *("config.json", "model.safetensors", "flax_model.msgpack"),
    *("processor_config.json", "preprocessor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("spiece.model", "vocab.json", "merges.txt"),
]


def load_backbone(name: str, compute: Compute = PLAIN) -> Backbone:
    """Loads a CLIP or SigLIP backbone from a folder or from Hugging Face, or "tiny"."""
    # The small files come first, so an unsupported model is refused before its weights load.
    folder, config = _load_config(name)
    image_settings = _image_settings(folder, name) if folder else dict(tiny.IMAGE_SETTINGS)
    tokenizer = _load_tokenizer(folder, name)
    family = FAMILIES[config.model_type]
    shape = model_shape(config, family, name)
    model = nnx.eval_shape(lambda: family.build(shape, nnx.Rngs(0)))

    if folder is None:
        tensors = tiny.random_tensors(model)
    else:
        for pattern in _WEIGHT_FILES:
            if any(_locate(name, [pattern]).glob(pattern)):
                break
        tensors = read_weights(folder)
    assign_weights(model, tensors, family.prefixes, name)
    scale, bias = (
        np.asarray(tensors.get(key, 0), np.float32).item() for key in ("logit_scale", "logit_bias")
    )
    backbone = Backbone(
        name=name,
        family=family,
        model=model,
        shape=shape,
        config=config,
        image_settings=image_settings,
        tokenizer=tokenizer,
        logit_scale=float(np.exp(scale)),
        logit_bias=bias,
        fingerprints=fingerprints(model, tensors, family.prefixes),
        compute=compute,
    )
    if folder:
        check_agreement(backbone, tensors)
    return backbone


def load_tokenizer(name: str) -> tuple[Any, int]:
    """Loads a backbone's tokenizer and the length of its context, without the weights."""
    folder, config = _load_config(name)
    return _load_tokenizer(folder, name), config.text_config.max_position_embeddings


def _load_config(name: str) -> tuple[Path | None, Any]:
    """Returns the backbone's folder, which "tiny" lacks, and its transformers config."""
    if name == tiny.NAME:
        return None, tiny.config(tiny.letter_pair_tokenizer())
    folder = _locate(name, _SMALL_FILES)
    model_type = _read_json(folder / "config.json", name).get("model_type")
    if model_type not in FAMILIES:
        raise UserError(
            f"{name} is a model of type {model_type!r}, which is not supported. "
            f"Use a checkpoint of type {' or '.join(FAMILIES)}, with both towers."
        )
    return folder, _from_pretrained("AutoConfig", folder, f"{name}: config.json")


def _locate(name: str, patterns: list[str]) -> Path:
    """Returns the folder that holds `name`, after downloading the files that match `patterns`."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise UserError(
            f"backbone={name!r} is neither a folder nor a hub name such as owner/model."
        )
    try:
        return _download(name, patterns)
    except Exception as error:  # the hub client's errors share no base class
        raise UserError(
            f"backbone={name!r} is not a folder, and could not be downloaded "
            f"({type(error).__name__}). Check the name and the connection, or give a local folder."
        ) from error


def _download(name: str, patterns: list[str]) -> Path:
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except EntryNotFoundError as error:
        # Some mirrors serve a model's files and cannot list them.
        if not isinstance(error.__cause__, HfHubHTTPError):
            raise
        found = []
        for file in _USUAL_FILES:
            if any(fnmatch(file, pattern) for pattern in patterns):
                with suppress(EntryNotFoundError):
                    found.append(huggingface_hub.hf_hub_download(name, file))
        if not found:
            raise
        return Path(found[0]).parent


def _read_json(path: Path, name: str) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except (OSError, ValueError, TypeError) as error:
        raise UserError(
            f"{name} has no readable {path.name}. Give a folder that transformers wrote, by "
            "save_pretrained on both the model and its processor."
        ) from error


def _image_settings(folder: Path, name: str) -> dict[str, Any]:
    # transformers 5 nests these in the processor's file; earlier versions kept them apart.
    nested = folder / "processor_config.json"
    if nested.exists() and (settings := _read_json(nested, name).get("image_processor")):
        return settings
    return _read_json(folder / "preprocessor_config.json", name)


def _load_tokenizer(folder: Path | None, name: str) -> Any:
    if folder is None:
        return tiny.letter_pair_tokenizer()
    # Without these files, transformers would quietly build a tokenizer with no vocabulary.
    files = ("tokenizer.json", "spiece.model", "vocab.json", "tokenizer.model")
    if not any((folder / file).exists() for file in files):
        raise UserError(f"{name} has no tokenizer. Save it there with save_pretrained.")
    return _from_pretrained("AutoTokenizer", folder, f"The tokenizer of {name}")


def _from_pretrained(loader: str, folder: Path, subject: str) -> Any:
    with quiet_transformers() as transformers:
        try:
            return getattr(transformers, loader).from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # each file format fails in its own way
            cause = " ".join(str(error).split())[:200]
            raise UserError(
                f"{subject} cannot be read ({cause}). Fetch the model again."
            ) from error


def model_shape(config: Any, family: Family, name: str) -> ModelShape:
    """Reads the sizes in a transformers config. Errors call the backbone `name`."""
    vision, text = config.vision_config, config.text_config
    return ModelShape(
        image=_tower_shape(vision, name),
        text=_tower_shape(text, name),
        image_size=vision.image_size,
        patch_size=vision.patch_size,
        vocabulary=text.vocab_size,
        context=text.max_position_embeddings,
        embedding_width=family.embedding_width(config),
        # OpenAI's configs give 2, wrongly; their end token is the highest id.
        end_token=None if text.eos_token_id == 2 else text.eos_token_id,
    )


def _tower_shape(config: Any, name: str) -> TowerShape:
    if config.hidden_act not in ACTIVATIONS:
        raise UserError(
            f"{name} uses the activation {config.hidden_act!r}, which is not supported. "
            f"Use a checkpoint with one of: {', '.join(ACTIVATIONS)}."
        )
    return TowerShape(
        width=config.hidden_size,
        depth=config.num_hidden_layers,
        heads=config.num_attention_heads,
        mlp_width=config.intermediate_size,
        activation=config.hidden_act,
        epsilon=config.layer_norm_eps,
    )
