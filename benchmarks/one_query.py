"""Times the embedding of one new text and one new image, against transformers on our export.

python benchmarks/one_query.py [WORKDIR] [--rounds 30]

Each side starts from a string or a JPEG file and ends at a unit vector. No input comes twice, so
the feature cache never answers. Without a workdir, the model is the pretrained default.
"""

import argparse
import itertools
import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from timing import in_turns
from transformers import AutoModel, AutoProcessor

from comem_jax import Learner

WARM_UP = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdir", nargs="?")
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    learner = Learner.load(options.workdir) if options.workdir else Learner()
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        learner.export(exported := Path(folder) / "model")
        model, processor = (
            AutoModel.from_pretrained(exported),
            AutoProcessor.from_pretrained(exported),
        )
        texts = (f"a pair of red suede boots, size {n}" for n in itertools.count())
        files = iter(photographs(Path(folder), 2 * (WARM_UP + options.rounds)))

        def their_text() -> torch.Tensor:
            inputs = processor(text=[next(texts)], padding="max_length", return_tensors="pt")
            return torch.nn.functional.normalize(model.get_text_features(**inputs).pooler_output)

        def their_image() -> torch.Tensor:
            inputs = processor(images=[Image.open(next(files))], return_tensors="pt")
            return torch.nn.functional.normalize(model.get_image_features(**inputs).pooler_output)

        for name, ours, theirs in (
            ("text", lambda: learner.embed_texts([next(texts)]), their_text),
            ("image", lambda: learner.embed_images([next(files)]), their_image),
        ):
            seconds = in_turns({"ours": ours, "theirs": theirs}, options.rounds, WARM_UP)
            mine, other = (1e3 * statistics.median(taken) for taken in seconds.values())
            print(
                f"one {name}: {mine:.0f} ms, transformers {other:.0f} ms, ratio {mine / other:.2f}"
            )


def photographs(folder: Path, count: int) -> list[Path]:
    """Different 640 by 480 JPEGs of smooth noise."""
    rng, paths = np.random.default_rng(0), [folder / f"{n}.jpg" for n in range(count)]
    for path in paths:
        Image.fromarray(rng.integers(256, size=(48, 64, 3), dtype=np.uint8)).resize(
            (640, 480)
        ).save(path)
    return paths


if __name__ == "__main__":
    main()
