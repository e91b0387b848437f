"""A stage that sees its training images through one noised release, and through nothing else."""

import io
import logging
import os

import numpy as np
from scipy import special

from comem_jax.common.files import write_files
from comem_jax.data.examples import Task
from comem_jax.devices import hosts
from comem_jax.methods.comem.classes import released_classes
from comem_jax.methods.comem.method import CoMem
from comem_jax.model import Model
from comem_jax.model.classifiers.releasing import Release
from comem_jax.runs.guarantee import ledger
from comem_jax.runs.guarantee.accounting import noise_for
from comem_jax.runs.guarantee.public import public_identity, public_prompts
from comem_jax.runs.run import Run
from comem_jax.training.solving import SolvedStage

logger = logging.getLogger(__name__)

_PENDING = "pending-release-{}-{}.npz"  # among the checkpoints, by position and identity


class ReleasedStage(SolvedStage):
    """Charges the ledger and saves the release before anything is made of it.

    So a task that is stopped or rejected later on takes up the same release again.
    """

    def __init__(self, run: Run, task: Task) -> None:
        super().__init__(run.method, run.model, run.networks, task, len(run.stages))
        self._owner, self._prompts = run, public_prompts(task, run.config)
        self._file = _PENDING.format(len(run.stages), public_identity(task, run.config))

    def solved(self) -> Model:
        method = self._method
        assert isinstance(method, CoMem)
        release, model = self._pending() or self._new_release(), self._owner.model
        return method.with_release(
            model, release, self._prompts, self.name, len(self._owner.stages)
        )

    @hosts.from_lead
    def _pending(self) -> Release | None:
        if not (path := self._owner.workdir.checkpoints.folder / self._file).exists():
            return None
        logger.info("%r has been released before, and that release is used again.", self.name)
        with np.load(io.BytesIO(path.read_bytes()), allow_pickle=False) as file:
            return Release(*(file[name][()] for name in Release._fields))

    def _new_release(self) -> Release:
        run, privacy, names = self._owner, self._owner.config.privacy, list(self._prompts)
        noise = noise_for(privacy.epsilon, privacy.delta)
        release = released_classes(self._task, names, self._student, noise, system_normal)
        entry = {"task": self.name, "classes": names, "epsilon": privacy.epsilon, "noise": noise}
        entry["backbone"] = run.backbone.fingerprints["trunks"]
        run.ledger = ledger.with_entry(run.ledger, entry, privacy.delta)
        run.workdir.write_json(ledger.FILE, run.ledger)
        np.savez(content := io.BytesIO(), **release._asdict())
        hosts.from_lead(write_files)(
            run.workdir.checkpoints.folder, {self._file: content.getvalue()}
        )
        if run.ledger["epsilon"] > 1.001 * privacy.epsilon:
            logger.warning(
                "Some classes have now been released more than once. For an image that was in each "
                "of those releases, epsilon is %.2f.",
                run.ledger["epsilon"],
            )
        return release


@hosts.from_lead
def drop_pending_release(run: Run) -> None:
    """Removes those of the last saved stage, as `forget` could not take a class out of them."""
    if run.ledger:
        for path in run.workdir.checkpoints.folder.glob(_PENDING.format(len(run.stages) - 1, "*")):
            path.unlink()


def system_normal(count: int) -> np.ndarray:
    """Standard normal noise from the system's secure generator, of which nothing can be kept."""
    bits = np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(12)
    return special.ndtri((bits + 0.5) / 2**52)
