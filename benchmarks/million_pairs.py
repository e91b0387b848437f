"""Time, memory and cache files of the main job as a task grows, with a stand-in for the trunks.

    python benchmarks/million_pairs.py FOLDER [--pairs 100000 1000000]

The data is synthetic: WebDataset shards of small JPEGs, each with one caption of its own. Features
are 768 wide, and all but the trunks is real: reading, screening, the cache, one epoch of CoMem at
a batch of 500, the memory and the scores. FOLDER needs 12 GB for a million pairs. Each job is a
process of its own, whose anonymous memory is sampled, together with that of its workers.
"""

import argparse
import io
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from PIL import Image

WIDTH = 768


def prepare(folder: Path, pairs: int) -> None:
    from accelerator_steps.inputs import write_model
    from stand_ins import write_shards

    from comem_jax.data.scenes.captioned import scene_images

    if not (folder / "model").exists():
        wide = {"hidden_size": WIDTH, "num_hidden_layers": 1, "projection_dim": WIDTH}
        write_model(folder / "model", "clip", "tiny", changes=wide)
    if not (data := folder / f"data-{pairs}/pairs").exists():
        scenes, images = scene_images("studio", "train", 500), []
        for scene in scenes:
            Image.open(io.BytesIO(scene.read_bytes())).resize((48, 36)).save(
                file := io.BytesIO(), "JPEG"
            )
            images.append(file.getvalue())
        write_shards(data, pairs, images, [scene.scene.captions[0] for scene in scenes])


def job(folder: Path, pairs: int, is_warm: bool) -> None:
    """The main job. A warm one ends with its first step."""
    from stand_ins import replace_trunks

    from comem_jax.main import main
    from comem_jax.report.logs import MetricLog

    replace_trunks()
    if is_warm:
        MetricLog.write = lambda *_: os._exit(0)
    settings = {"backbone": folder / "model", "data.root": folder / f"data-{pairs}"}
    settings |= {"train.epochs": 1, "train.batch_size": 500}
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    config = Path(__file__).parents[1] / "configs/retrieval.py"
    sys.exit(main([f"--config={config}", f"--workdir={folder / 'run'}", *flags]))


def anonymous_megabytes(process: int) -> float:
    """Of a process and its children."""
    total = 0.0
    with suppress(OSError, TypeError):
        total += (
            int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1])
            / 1e3
        )
        for children in Path(f"/proc/{process}/task").glob("*/children"):
            total += sum(anonymous_megabytes(int(child)) for child in children.read_text().split())
    return total


def measured(folder: Path, pairs: int, mode: str) -> tuple[float, float]:
    """The seconds and the peak megabytes of one job."""
    shutil.rmtree(folder / "run", ignore_errors=True)
    command = [sys.executable, __file__, str(folder), "--pairs", str(pairs), "--job", mode]
    start, peak = time.perf_counter(), 0.0
    environment = os.environ | {"COMEM_CACHE": str(folder / "cache")}
    with subprocess.Popen(command, env=environment, stdout=sys.stderr) as process:
        while process.poll() is None:
            peak = max(peak, anonymous_megabytes(process.pid))
            time.sleep(0.05)
    if process.returncode:
        sys.exit(process.returncode)
    return time.perf_counter() - start, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=lambda name: Path(name).absolute())
    parser.add_argument("--pairs", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--job", choices=["cold", "warm"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        job(options.folder, options.pairs[0], options.job == "warm")
    print("| Pairs | Cold run, s | Peak, MB | Cache files | Cache, GB | Warm, s to step 1 |")
    print("|---|---|---|---|---|---|")
    for pairs in options.pairs:
        prepare(options.folder, pairs)
        shutil.rmtree(cache := options.folder / "cache", ignore_errors=True)
        seconds, peak = measured(options.folder, pairs, "cold")
        sizes = [file.stat().st_size for file in cache.rglob("*") if file.is_file()]
        warm, _ = measured(options.folder, pairs, "warm")
        cells = f"{seconds:.0f} | {peak:,.0f} | {len(sizes)} | {sum(sizes) / 1e9:.1f} | {warm:.1f}"
        print(f"| {pairs:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
