"""Times the main job from start to end: warm beside another checkout, or cold beside bare trunks.

    python benchmarks/whole_run.py --against CHECKOUT CACHE [--config.KEY=VALUE ...]
    python benchmarks/whole_run.py --cold [--config.KEY=VALUE ...]

A warm run needs its features in the feature cache, and the other checkout's in CACHE. Give all
paths in full. "Bare" is the trunks' pooled pass on a batch that is already on the device, for as
many images and texts.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from timing import in_turns

from comem_jax.features.cache import cache_root


def main_job(checkout: Path, cache: str, flags: list[str]) -> float:
    with tempfile.TemporaryDirectory() as workdir:
        command = [sys.executable, "-m", "comem_jax.main", "--config=configs/retrieval.py"]
        environment = os.environ | {"COMEM_CACHE": cache, "PYTHONPATH": str(checkout)}
        start = time.perf_counter()
        subprocess.run(
            [*command, f"--workdir={workdir}", *flags], cwd=checkout, env=environment, check=True
        )
        seconds = time.perf_counter() - start
        results = json.loads(Path(workdir, "results.json").read_text())
    print(f"{checkout}: {seconds:.1f} s, last {results['last']:.2f}", flush=True)
    return seconds


def bare_seconds(images: int, texts: int) -> float:
    import jax

    from comem_jax import load_config
    from comem_jax.backbones import Tuning, load_backbone

    backbone = load_backbone(load_config().backbone)
    tuning, shape = Tuning(backbone.image_rules, backbone.compute), backbone.shape
    weights = jax.device_put(tuning.split(backbone.model, np.random.default_rng(0)))
    pixels = jax.numpy.zeros((8, shape.image_size, shape.image_size, 3), "uint8") + 99
    ids = jax.numpy.ones((16, shape.context), "int32")
    see, read = jax.jit(tuning.image_features), jax.jit(tuning.text_features)
    jobs = {
        "images": lambda: see(*weights, pixels).block_until_ready(),
        "texts": lambda: read(*weights, ids).block_until_ready(),
    }
    each = {name: statistics.mean(times) for name, times in in_turns(jobs, 10).items()}
    return images * each["images"] / len(pixels) + texts * each["texts"] / len(ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--against", nargs=2, metavar=("CHECKOUT", "CACHE"))
    mode.add_argument("--cold", action="store_true")
    (options, flags), here = parser.parse_known_args(), Path(__file__).absolute().parents[1]
    if options.against:
        theirs = main_job(Path(options.against[0]).absolute(), options.against[1], flags)
        ratio = main_job(here, str(cache_root()), flags) / theirs
        print(f"This checkout takes {ratio:.2f} of the other's time.")
        return
    with tempfile.TemporaryDirectory() as cache:
        seconds = main_job(here, cache, flags)
        images, texts = (
            sum(len(np.load(index)) for index in Path(cache).rglob(f"*.cut.{column}/*.index.npy"))
            for column in ("image", "text-*")
        )
    bare = bare_seconds(images, texts)
    print(f"{images} images and {texts} texts take {bare:.1f} s bare: {bare / seconds:.1%}.")


if __name__ == "__main__":
    main()
