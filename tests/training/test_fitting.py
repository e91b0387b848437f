"""A tuned step saves as much memory as its device needs it to."""

import logging
import math
from types import SimpleNamespace

import jax
import pytest

from comem_jax import Learner, UserError
from comem_jax.backbones import Compute, Tuning
from comem_jax.devices.mesh import data_mesh
from comem_jax.training import fitting
from comem_jax.training.fitting import Fitted
from comem_jax.training.stage import Stage
from tests.backbones.models import relative_error
from tests.support import quick_config, read_stream
from tests.training.trainers import make_trainer

FULL = {"tune": "full", "method": "finetune"}
OUT_OF_MEMORY = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 GB")


def chosen(monkeypatch, room, refuses=False, **asked):
    """For a step of 120 pairs that keeps 10 bytes, and takes 10 for each pair, or 1 with remat."""
    monkeypatch.setattr(fitting, "step_room", lambda mesh: room)
    attempts = []

    class Program:
        def __init__(self, tuning):
            self.tuning = tuning
            self.trace = self.lower = lambda *_: self
            self.passing = tuning.pairs_at_once(120) * (1 if tuning.compute.remat else 10)

        def compile(self):
            attempts.append(self.tuning)
            if refuses and 10 + self.passing > room:
                raise OUT_OF_MEMORY
            sizes = {"argument": 10, "output": 8, "alias": 8, "temp": self.passing}
            sizes = SimpleNamespace(**{f"{name}_size_in_bytes": n for name, n in sizes.items()})
            return SimpleNamespace(memory_analysis=lambda: sizes)

        def __call__(self, *_):
            return self.tuning.compute.remat, self.tuning.micro_batch, len(attempts)

    step = Fitted(Program, Tuning(None, **asked), data_mesh(jax.devices()[:1]))
    batch = SimpleNamespace(
        pairs=SimpleNamespace(inputs=SimpleNamespace(tokens=range(120))), shape=()
    )
    first, second = (step(None, None, batch, "retrieval") for _ in range(2))
    assert first == second
    return first


@pytest.mark.parametrize(
    ("room", "settings", "expected"),
    [
        (1210, {}, (False, 0, 1)),
        (1209, {}, (True, 0, 2)),
        (129, {}, (True, 60, 3)),
        (27, {}, (True, 15, 3)),
        (27, {"refuses": True}, (True, 15, 5)),
        (500, {"micro_batch": 40}, (False, 40, 1)),
        (2000, {"compute": Compute(remat=True)}, (True, 0, 1)),
    ],
)
def test_it_takes_the_fastest_way_that_fits(monkeypatch, caplog, room, settings, expected):
    assert chosen(monkeypatch, room, **settings) == expected
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_where_nothing_fits_it_says_what_to_set(monkeypatch, caplog):
    assert chosen(monkeypatch, 5) == (True, 1, 3)
    assert "mesh.fsdp" in caplog.text and "tune=lora" in caplog.text


@pytest.mark.parametrize("devices", [1, 2, 8])
def test_a_micro_batch_divides_the_batch_and_is_divided_by_the_devices(devices):
    compute = Compute(batch_layout=SimpleNamespace(num_devices=devices))
    for size in range(devices, 130, devices):
        for limit in (1, 7, 32, 500):
            each = Tuning(None, compute, micro_batch=limit).pairs_at_once(size)
            assert size % each == 0 == each % devices and each <= max(limit, devices)
    assert Tuning(None, compute, micro_batch=32).pairs_at_once(120) == (24 if devices == 8 else 30)


@pytest.mark.slow
def test_a_real_step_that_is_made_to_fit_gives_the_same_gradient(tiny, stream, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "comem_jax")
    task, moments, room = read_stream(stream)[0], [], math.inf
    for _ in range(2):
        monkeypatch.setattr(fitting, "step_room", lambda mesh, room=room: room)
        run = make_trainer(tiny, quick_config(**FULL, train__batch_size=48))
        stage = run.stage(task)
        arguments = stage.state, stage._frozen(), next(stage._batches())[0], task.kind
        need = run.trainer.step.fit(*arguments, room=room)[1]
        assert sum(need) <= room
        room = need.kept + need.passing / 2
        next(stage.train())
        moments.append(jax.device_get(stage.state.optimizer))
    assert caplog.text.count("the step runs with trunk.remat=true") == 1
    assert relative_error(*(jax.tree.leaves(m["trunks"])[1:] for m in moments)) < 1e-4


def test_a_device_that_runs_out_of_memory_gives_advice(stream, monkeypatch):
    def placed(*_):
        raise OUT_OF_MEMORY

    monkeypatch.setattr(Stage, "_placed", placed)
    with pytest.raises(UserError, match=r"out of memory \(RESOURCE_EXHAUSTED.*mesh\.fsdp"):
        Learner(quick_config(**FULL)).learn(stream / "a")


def test_the_room_is_a_share_of_the_devices_limit():
    device = SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": 100})
    assert 50 < fitting.step_room(SimpleNamespace(local_devices=[device])) < 100
    assert 1e8 < fitting.step_room(data_mesh(jax.devices()[:1])) < math.inf
