"""Random checkpoints and synthetic photographs, so that nothing is downloaded."""

import io
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from flax import nnx
from PIL import Image

from comem_jax import Learner, load_config
from comem_jax.backbones.checkpoints import tiny
from comem_jax.backbones.checkpoints.library import quiet_transformers
from comem_jax.backbones.checkpoints.loading import FAMILIES, model_shape
from comem_jax.backbones.checkpoints.weights import tensor_shapes
from comem_jax.data.examples import Example, Task
from comem_jax.data.scenes.captioned import scene_images
from comem_jax.runs.run import Run
from comem_jax.training.stage import Stage

PHOTO_SIZE = (640, 480)
_TINY_TOWER = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}


def write_model(
    folder: Path, kind: str, size: str, shallow: bool = False, changes: dict[str, int] | None = None
) -> Path:
    """Writes a "siglip" or "clip" with random weights, which transformers loads too.

    Args:
        size: "full" for B/16, or "tiny".
        shallow: two blocks a tower and a small vocabulary. That compiles and saves far sooner, and
            runs the same kernels, since each block has the shapes of any other.
        changes: to both towers' configs.
    """
    tokenizer, family = tiny.letter_pair_tokenizer(), FAMILIES[kind]
    vision: dict[str, Any] = {"patch_size": 16}
    text: dict[str, Any] = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    if size == "tiny":
        vision, text = vision | _TINY_TOWER | {"image_size": 32}, text | _TINY_TOWER
    if shallow or size == "tiny":
        vision |= {"num_hidden_layers": 2}
        text |= {"num_hidden_layers": 2, "vocab_size": len(tokenizer)}
    vision, text = vision | (changes or {}), text | (changes or {})
    with quiet_transformers() as transformers:
        config = transformers.AutoConfig.for_model(kind, vision_config=vision, text_config=text)
        config.projection_dim = vision.get("projection_dim", 512)
        config.save_pretrained(folder)
        tiny.letter_pair_tokenizer(config.text_config.vocab_size).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text("{}")  # the family's own rules

    shape, rng = model_shape(config, family, kind), np.random.default_rng(0)
    model = nnx.eval_shape(lambda: family.build(shape, nnx.Rngs(0)))
    shapes = tensor_shapes(model, family.prefixes)
    tensors = {name: _random_tensor(name, shapes[name], rng) for name in sorted(shapes)}
    # With silent padding and faint positions, a caption's words decide its feature.
    tensors["text_model.embeddings.token_embedding.weight"][0] = 0
    tensors["text_model.embeddings.position_embedding.weight"] *= 0.1
    scalars = ("logit_scale", "logit_bias") if family.has_bias else ("logit_scale",)
    tensors |= {name: np.zeros(1 if family.has_bias else (), np.float32) for name in scalars}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _random_tensor(name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    values = rng.standard_normal(shape, np.float32)
    if "token_embedding" in name:
        return values
    if len(shape) == 1:  # a bias, or a norm's gain
        return 0.02 * values + name.endswith("weight")
    # With stronger blocks, a deep random tower would give nearly one feature for every input.
    gain = 0.3 if name.endswith(("out_proj.weight", "fc2.weight")) and "layers" in name else 1
    return values * (gain / math.sqrt(math.prod(shape[1:])))


def write_photos(folder: Path, count: int) -> None:
    """Scenes as grainy JPEGs of a photograph's size, each with a caption of its own beside it."""
    folder.mkdir()
    scenes = scene_images("studio", "train", count)
    grain = np.random.default_rng(0).integers(-12, 13, (*PHOTO_SIZE[::-1], 1), np.int16)

    def write(index: int) -> None:
        image = Image.open(io.BytesIO(scenes[index].read_bytes())).resize(PHOTO_SIZE)
        pixels = np.clip(np.asarray(image) + np.roll(grain, index), 0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"{index}.jpg", quality=90)
        (folder / f"{index}.txt").write_text(scenes[index].scene.captions[0])

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(count)))


def photo_task(folder: Path, count: int) -> Task:
    """The first `count` of `write_photos`, to train on."""
    examples = [
        Example(folder / f"{index}.jpg", ((folder / f"{index}.txt").read_text(),))
        for index in range(count)
    ]
    return Task("photos", examples, (), ())


def tuned_run(model: Path | str, batch: int, settings: dict[str, Any]) -> Run:
    """Opens the run that a user's plain fine-tuning of the whole model would."""
    plain = {"backbone": model, "method": "finetune", "tune": "full", "train.batch_size": batch}
    return Learner(load_config(overrides=plain | settings))._run


def next_stage(run: Run, task: Task) -> Stage:
    """Begins the stage in which `run` would learn `task`. Nothing is scored or saved."""
    return Stage(run.trainer, run.model, run.networks, [task], len(run.stages))
