import json

import numpy as np
import pytest

from comem_jax.common.snapshots import Snapshot
from comem_jax.training import metrics
from tests.support import quick_config, read_stream
from tests.training.trainers import make_trainer

NAMES = ("always", "sometimes", "never", "late")
VALUES = np.random.default_rng(0).normal(3, 1, (40, len(NAMES))).astype(np.float32)
VALUES[::3, 1] = VALUES[:, 2] = VALUES[:25, 3] = np.nan


def accumulated(means, rows):
    for row in rows:
        step = dict(zip(NAMES, row, strict=True))
        if np.isnan(step["late"]):  # as a term that only a later kind of batch has
            del step["late"]
        means = metrics.accumulated(means, step)
    return means


def test_the_means_are_numpys_over_the_steps_that_measured_them():
    sums = metrics.sums_of(accumulated({}, VALUES))
    assert sums.keys() == {"always", "sometimes", "late"}
    for name, (total, count) in sums.items():
        column = VALUES[:, NAMES.index(name)]
        assert count == np.isfinite(column).sum()
        assert total / count == pytest.approx(np.nanmean(column), rel=1e-6)


def test_a_step_that_lacks_a_metric_leaves_its_mean_alone():
    means = metrics.accumulated(metrics.accumulated({}, {"a": 1.0, "b": 2}), {"a": 4.0})
    assert metrics.sums_of(means) == {"a": (5, 2), "b": (2, 1)}


@pytest.mark.parametrize("cut", [0, 1, 20, 30])
def test_the_sums_pass_through_json_bit_for_bit(cut):
    saved = json.loads(json.dumps(metrics.sums_of(accumulated({}, VALUES[:cut]))))
    resumed = accumulated(metrics.means_of(saved), VALUES[cut:])
    assert metrics.sums_of(resumed) == metrics.sums_of(accumulated({}, VALUES))


def test_a_stages_statistics_are_the_means_of_its_steps_even_if_it_was_resumed(tiny, stream):
    run, task = make_trainer(tiny, quick_config(method="finetune")), read_stream(stream)[0]
    whole, history = run.stage(task), []
    for step in whole.train(pauses=[4]):
        history.append(step)
        if whole.done == 4:
            arrays, facts = whole.snapshot()
    found = whole.finish().statistics
    assert found.keys() == {"loss/task", "loss/total", "gradient/student"}
    assert found == pytest.approx({name: np.mean([s[name] for s in history]) for name in found})

    resumed = run.stage(task)
    resumed.restore(Snapshot(arrays, json.loads(json.dumps(facts))))
    assert len(list(resumed.train())) == 2 and resumed.finish().statistics == found


def test_a_statistic_that_was_not_measured_is_left_out_of_the_log():
    assert metrics.checked({"loss/total": np.float32(2), "gate": np.nan}, "a", 0) == {
        "loss/total": 2
    }


@pytest.mark.parametrize(
    ("broken", "named"),
    [
        (["loss/hull", "loss/total", "gradient/student"], "loss/hull"),
        (["loss/total", "gate"], "loss/total"),
        (["gradient/student"], "gradient/student"),
    ],
)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_divergence_is_blamed_on_its_first_cause(broken, named, value):
    with pytest.raises(metrics.NonFiniteLoss, match=rf"step 5 of 'a': {named}\. Lower"):
        metrics.checked({"loss/task": 1.0} | dict.fromkeys(broken, value), "a", 4)
