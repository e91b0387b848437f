"""Training without a workdir or scores, for tests of what happens inside a run."""

from types import SimpleNamespace

import jax

from comem_jax.devices.mesh import data_mesh
from comem_jax.methods import Method
from comem_jax.runs.run import Run
from comem_jax.training.solving import SolvedStage
from comem_jax.training.stage import Stage
from comem_jax.training.step import Trainer

ALL_TERMS = {f"loss__{name}": 0.1 for name in ("replay_contrast", "poe", "relation", "hull")}
ALL_TERMS["replay__relation_kernel"] = 0.5


class Training(Run):
    """A run that is stepped by hand, on that many devices.

    Attributes:
        history: the metrics of each step of the last task that `train` took it through.
    """

    def __init__(self, backbone, config, devices=1):
        super().__init__(config, backbone, workdir=None)
        self.trainer = Trainer(self.method, data_mesh(jax.devices()[:devices], config.mesh.fsdp))
        self.history = []

    @property
    def params(self):
        """All that trains, by optimizer group."""
        return self.model.params | self.networks

    def stage(self, *tasks):
        """Begins the next stage."""
        if self.method.solves(tasks[0]):
            return SolvedStage(self.method, self.model, self.networks, tasks[0], len(self.stages))
        return Stage(self.trainer, self.model, self.networks, tasks, len(self.stages))

    def finish(self, stage):
        """Ends a stage, however many of its steps were taken, and gives its outcome."""
        outcome = stage.finish()
        record = {"name": stage.name, "data": "", "statistics": outcome.statistics}
        self.finish_stage(outcome.model, outcome.networks, stage.done, record)
        return outcome


def make_trainer(backbone, config, devices=1):
    return Training(backbone, config, devices)


def bare_trainer(config, mesh, tuning=None):
    """Fine-tunes trunks that come from no checkpoint, and so have no encoder."""
    tunable = tuning and SimpleNamespace(tuning=tuning)
    encoder = SimpleNamespace(backbone=SimpleNamespace(shape=None), tunable=tunable)
    return Trainer(Method(config, SimpleNamespace(encoder=encoder)), mesh)


def resumed(run, config=None):
    """A new run in the state of `run`. It shares the compiled step, to which weights are data."""
    other = Training(run.backbone, run.config if config is None else config)
    other.restore(run.snapshot())
    other.trainer.step = run.trainer.step
    return other


def train(run, tasks):
    for task in tasks:
        stage = run.stage(task)
        run.history = list(stage.train())
        run.finish(stage)
    return run
