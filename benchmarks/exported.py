"""Exports a run, and compares PyTorch's embeddings and recall on a task's test split with ours.

python benchmarks/exported.py WORKDIR TASK
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoModel, AutoProcessor

from comem_jax import Learner
from comem_jax.data.task_reader import read_task
from comem_jax.tasks.retrieval import retrieval_scores


def main(workdir: str, task: str) -> None:
    learner, examples = Learner.load(workdir), read_task(Path(task)).test
    files = [Path(example.image) for example in examples]
    texts = [caption for example in examples for caption in example.texts]
    owners = np.repeat(np.arange(len(files)), [len(example.texts) for example in examples])
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        learner.export(folder)
        model, processor = AutoModel.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
        images = [Image.open(file).convert("RGB") for file in files]
        inputs = processor(
            text=texts, images=images, padding="max_length", truncation=True, return_tensors="pt"
        )
        outputs = model(**inputs)

    theirs = outputs.image_embeds.numpy(), outputs.text_embeds.numpy()
    ours = learner.embed_images(files), learner.embed_texts(texts)
    differences = [np.abs(a - b).max() for a, b in zip(theirs, ours, strict=True)]
    print("largest difference: images {:.1e}, texts {:.1e}".format(*differences))
    print(f"mR: PyTorch {retrieval_scores(*theirs, owners)['mR']:.2f}", end=", ")
    print(f"ours {learner.evaluate(task)['mR']:.2f}")
    probabilities = outputs.logits_per_text.sigmoid().numpy()
    matched = owners[:, None] == np.arange(len(files))
    print(f"mean probability: matched pairs {probabilities[matched].mean():.3f}", end=", ")
    print(f"others {probabilities[~matched].mean():.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
