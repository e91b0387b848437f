"""The tuned step on eight devices, at the widths of real models."""

import itertools
import json
import os

import pytest

from tests.support import python, slow

GRID = [
    [f"{model},{fsdp},{micro_batch}{remat}" for micro_batch in (0, 32) for remat in ("", ",remat")]
    for model, fsdp in itertools.product(
        ("siglip,B/16", "siglip,L/14", "clip,B/16", "clip,L/14"), (1, 2, 8)
    )
]
ON_A_TPU = ["siglip,B/16,8,0,tpu", "clip,B/16,2,32,tpu,remat"]


def compiled(cases):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}
    process = python("-m", "tests.training.eight_gpus", *cases, env=environment)
    assert process.returncode == 0, process.stderr[-2000:]
    assert "Involuntary full rematerialization" not in process.stderr
    return [json.loads(line) for line in process.stdout.splitlines()]


@pytest.mark.parametrize(
    "cases", [["clip,B/16,8,32,remat"], *map(slow, [*GRID, ON_A_TPU])], ids=lambda cases: cases[-1]
)
def test_it_compiles_and_no_device_sees_anothers_activations(cases):
    for case, found in zip(cases, compiled(cases), strict=True):
        assert not found["moved"], case
        rows = [] if "tpu" in case else [3] if ",32" in case else [15]
        assert found["kernel_rows"] == rows, case


@pytest.mark.slow
def test_another_process_finds_it_in_the_compile_cache():
    [first], [second] = (compiled(["siglip,B/16,1,0"]) for _ in range(2))
    assert first["key"] and first["key"] == second["key"]
