"""The five real streams of docs/results.md, for the benchmarks that run all of them."""

import argparse
from pathlib import Path

from comem_jax import load_config
from comem_jax.cli.terminal import parse_with_overrides
from comem_jax.common.files import read_json
from comem_jax.config.loading import settings_of, with_absolute_paths
from comem_jax.report import runs
from comem_jax.runs.sweeps import Trial, differences

SEEDS = (42, 43, 44)
# Each is a folder of that name, with its config and its tasks.
STREAMS = {
    "stream": ("retrieval", "flickr8k,rsicd,fashion,textures,emoji"),
    "classes": (
        "classification",
        "eurosat,gtsrb,plantvillage,devanagari,steel,birds,bloodcells,deepweeds",
    ),
    "slake": ("vqacl", "modality,plane,organ,abnormality,position,size,count"),
    "outfits": ("svlc", "tops,bottoms,accessories"),
    "masks": ("segmentation", "camvid,dubai_aerial,blood_cells,clothes"),
}
NO_NOISE = {"memory.noise": 0, "memory.full_pool": 0, "loss.distillation": 10}
WATCHING = ("stream", "classes")  # these also score the everyday classes in the folder `general`


def trial(data: Path, stream: str, name: str, seed: int, settings: dict, preset: str = "") -> Trial:
    """A run on one of the `STREAMS` in the folder `data`. Any other stream is a config's own."""
    config, tasks = STREAMS.get(stream, (stream, ""))
    own = {"data.root": data / stream, "data.tasks": tasks} if tasks else {}
    if stream in WATCHING and settings.get("evaluate.split") != "val":
        own["evaluate.watch"] = data / "general"
    loaded = load_config(f"{config}:{preset}", own | {"report": False, "seed": seed} | settings)
    return Trial(name, f"{stream}/{name}/seed-{seed}", with_absolute_paths(loaded))


def finished(run: Trial, out: Path) -> runs.SavedRun | None:
    """The run in `out`, if it has ended and had the trial's settings."""
    folder = out / run.folder
    if not runs.is_finished(runs.read_results(folder)):
        return None
    if differences(read_json(folder / "config.json"), run.config):
        return None
    return runs.find_runs([str(folder)], settings_of(load_config()))[0]


def command_line(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("out", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", default="", metavar="PATTERN")
    return parse_with_overrides(parser, None)
