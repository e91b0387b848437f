"""Replayed questions, asked of the images of the task in hand."""

import jax
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from comem_jax.methods.comem.objective import _ReplayedBatch
from comem_jax.tasks import KINDS
from tests.methods.rival_runs import REAL


def outputs_term(method, step, **changes):
    config, method.config = method.config, method.config.copy_and_resolve_references()
    method.config.update_from_flattened_dict(changes)
    term = float(jax.jit(lambda: method.terms(step)[0]["outputs"])())
    method.config = config
    return term


def test_each_old_question_meets_a_real_image_and_never_the_padding(second_step):
    method, step = second_step("comem", "vqa")
    settings = method.objective.for_kind(KINDS["vqa"], method.config)

    def replayed():
        batch = _ReplayedBatch(step.params, step.teacher.heads, step.drawn, settings)
        return batch.replayed, batch.finished

    rows, is_old = map(np.asarray, jax.jit(replayed)())
    heads, divergences = step.student.heads, []
    for row in np.flatnonzero(is_old):
        image = heads.embed_images(step.pairs.images[row % REAL][None])
        text = heads.embed_texts(rows[row, None, settings.image_width :])
        old, new = (
            np.asarray(model.task_heads["vqa"](image, text), float)[0]
            for model in (step.teacher, step.student)
        )
        divergences.append(softmax(old) @ (log_softmax(old) - log_softmax(new)))

    alone = outputs_term(method, step, **{"fusion.crossed": False})
    assert np.flatnonzero(is_old).max() >= REAL and np.mean(divergences) > 1e-4
    assert outputs_term(method, step) - alone == pytest.approx(np.mean(divergences), rel=2e-3)
    assert outputs_term(method, step, **{"train.noise": 1.0}) == alone
