"""Trains a small SigLIP from nothing on one domain of the scenes, so that a CPU can tune all of it.

    python benchmarks/small_backbone.py OUT

The model goes to OUT/model. It never sees a scene that the built-in stream trains or scores on,
unless `data.scenes.train` is over 1,000.
"""

import argparse
import json
from pathlib import Path

import tokenizers
import torch
import transformers

from comem_jax import Learner, load_config
from comem_jax.data.images import decode_bytes
from comem_jax.data.scenes.captioned import DOMAINS, scene_images

SIDE, CONTEXT, RESERVED, SCENES = 48, 16, 1000, 3000
TOWER = {
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
SETTINGS = {
    "method": "finetune",
    "tune": "full",
    "train.epochs": 40,
    "train.batch_size": 64,
    "train.learning_rate": 1e-3,
    "trunk.learning_rate": 1e-3,
    "train.logit_scale": 10.0,
    "evaluate.split": "val",
}


def word_tokenizer() -> transformers.PreTrainedTokenizerFast:
    """One token for each word of every domain."""
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    images = [image for domain in DOMAINS for image in scene_images(domain, "train", RESERVED)]
    trainer = tokenizers.trainers.WordLevelTrainer(special_tokens=["</s>", "<unk>"])
    core.train_from_iterator((text for image in images for text in image.scene.captions), trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="</s>", unk_token="<unk>", model_input_names=["input_ids"]
    )


def write_random_model(folder: Path) -> None:
    torch.manual_seed(0)
    tokenizer = word_tokenizer()
    words = {"vocab_size": len(tokenizer), "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.SiglipConfig(
        vision_config=TOWER | {"image_size": SIDE, "patch_size": 8},
        text_config=TOWER | words | {"max_position_embeddings": CONTEXT},
    )
    transformers.SiglipModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    size = {"height": SIDE, "width": SIDE}
    settings = {"image_processor_type": "SiglipImageProcessor", "size": size}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))


def rows(split: str, start: int, count: int) -> list[tuple]:
    """Shrunk once, which spares every epoch the decoding of large images."""
    return [
        (decode_bytes(image.read_bytes(), image).resize((SIDE, SIDE)), image.scene.captions)
        for image in scene_images("studio", split, start + count)[start:]
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out

    write_random_model(out / "random")
    config = load_config("retrieval", SETTINGS | {"backbone": str(out / "random")})
    learner = Learner(config, out / "run")
    learner.learn(rows("train", RESERVED, SCENES), name="studio")
    print(learner.evaluate(rows("val", 0, 200)))
    learner.export(out / "model")


if __name__ == "__main__":
    main()
