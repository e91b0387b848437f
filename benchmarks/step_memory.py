"""Counts the memory that CoMem's fully tuned step takes on each device, with no such device.

    python benchmarks/step_memory.py [paper] [notebook-t4] [notebook-v5e]

It compiles the real step for simulated devices, lets it fit itself as a run would, and prints
XLA's memory analysis as JSON. The back end is the CPU's. It has no fused attention, and often
holds bfloat16 values in 32 bits, so an accelerator's own count will differ.
"""

import argparse
import json
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from comem_jax import load_config
from comem_jax.backbones import Compute, load_backbone
from comem_jax.backbones.checkpoints.loading import FAMILIES
from comem_jax.backbones.layers import ModelShape, TowerShape
from comem_jax.data.scenes.captioned import scene_task
from comem_jax.devices.mesh import batch_layout, data_mesh, weight_layouts
from comem_jax.runs.run import Run
from comem_jax.training.fitting import room_within
from comem_jax.training.stage import Stage
from comem_jax.training.step import Trainer

WIDE, NARROW = (TowerShape(w, 12, w // 64, 4 * w, "gelu_new", 1e-6) for w in (768, 512))
B16 = {
    "clip": ModelShape(WIDE, NARROW, 224, 16, 49408, 77, 512, None),
    "siglip": ModelShape(WIDE, WIDE, 224, 16, 32000, 64, 768, None),
}


class Case(NamedTuple):
    config: str
    family: str
    devices: int
    limit: float  # the bytes that JAX takes of each: three quarters of a GPU, and most of a TPU
    compute: Compute


CASES = {
    "paper": Case("retrieval:paper", "clip", 8, 0.75 * 80e9, Compute("bfloat16", unroll=True)),
    "notebook-t4": Case("retrieval", "siglip", 1, 0.75 * 15e9, Compute()),
    "notebook-v5e": Case("retrieval", "siglip", 1, 15e9, Compute("bfloat16")),
}


def abstract_model(family: str, shape: ModelShape) -> Any:
    return nnx.eval_shape(lambda: FAMILIES[family].build(shape, nnx.Rngs(0)))


def shallow_stage(case: Case) -> Stage:
    """One block deep and with random weights, which is enough to give a real batch."""
    shape, rng = B16[case.family], np.random.default_rng(0)
    shape = replace(shape, image=replace(shape.image, depth=1), text=replace(shape.text, depth=1))
    model = jax.tree.map(
        lambda x: 0.02 * rng.standard_normal(x.shape, x.dtype), abstract_model(case.family, shape)
    )
    parts = {"family": FAMILIES[case.family], "shape": shape, "model": model, "image_settings": {}}
    backbone = replace(load_backbone("tiny"), **parts)
    config = load_config(case.config, {"tune": "full", "cache_gb": 0})
    run, task = Run(config, backbone, workdir=None), scene_task("studio", train=16, val=0, test=0)
    trainer = Trainer(run.method, data_mesh(jax.devices()[:1]))
    return Stage(trainer, run.model, run.networks, [task], 0)


def measured(case: Case) -> dict[str, Any]:
    stage, mesh = shallow_stage(case), data_mesh(jax.devices()[: case.devices])
    trainer, model = stage.trainer, abstract_model(case.family, B16[case.family])
    tunable, trunks = (
        trainer.encoder.tunable,
        {"image": model.image_trunk, "text": model.text_trunk},
    )
    assert tunable
    state = trainer.initial_state(stage.state.params | {"trunks": trunks}, stage.state.teacher)
    state = jax.tree.map(described, state, weight_layouts(state, mesh))

    def by_rows(x: jax.Array) -> jax.ShapeDtypeStruct:
        return described(x, batch_layout(mesh) if x.ndim and not len(x) % mesh.size else None)

    batch = jax.tree.map(by_rows, next(stage._batches())[0])
    tunable.tuning = replace(tunable.tuning, compute=case.compute)
    step, room = Trainer(trainer.method, mesh).step, room_within(case.limit)
    tuning, need = step.fit(state, tunable.frozen_in_step, batch, "retrieval", room=room)
    sizes = {"kept_gb": need.kept, "passing_gb": need.passing, "room_gb": room}
    return {
        "back_end": jax.default_backend(),
        "batch": trainer.config.train.batch_size,
        "remat": tuning.compute.remat,
        "micro_batch": tuning.micro_batch,
        **{name: round(size / 1e9, 2) for name, size in sizes.items()},
        "fits": sum(need) <= room,
    }


def described(array: Any, layout: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=layout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"by default all: {', '.join(CASES)}")
    names = parser.parse_args().cases or list(CASES)
    if unknown := set(names) - CASES.keys():
        parser.error(f"there is no case {min(unknown)}")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    for name in names:
        print(json.dumps({"case": name} | measured(CASES[name])), flush=True)


if __name__ == "__main__":
    main()
