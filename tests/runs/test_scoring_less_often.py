"""With `evaluate.every`, some rows have only the task just learned, and they stay that way."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from comem_jax import Learner, UserError, cli
from comem_jax.report.continual import continual_metrics
from comem_jax.report.table import score_table
from comem_jax.runs.run import Run
from tests.support import interrupt_at, last_checkpoint, quick_config

pytestmark = pytest.mark.usefixtures("quick_runs")


def learner_of(stream, workdir, every, **more):
    return Learner(quick_config(stream, method="finetune", evaluate__every=every, **more), workdir)


@pytest.fixture(scope="module")
def runs(stream, tmp_path_factory):
    """The workdirs of the same stream, scored after every task and after every second."""
    folder = tmp_path_factory.mktemp("runs")
    for every in (1, 2):
        learner_of(stream, folder / str(every), every, report=every == 2).learn_stream()
    return folder / "1", folder / "2"


def measured(results):
    return ["".join("-x"[score is not None] for score in row) for row in results["scores"]]


def test_the_scores_that_are_measured_are_those_of_a_full_run(runs):
    full, sparse = (Learner.load(run).results for run in runs)
    assert measured(sparse) == ["x--", "xxx", "xxx"]
    assert (full["partial_rows"], sparse["partial_rows"]) == ([], [0])
    assert sparse["scores"][0][0] == full["scores"][0][0]
    assert sparse["scores"][1:] == full["scores"][1:]
    assert all(sparse[key] == full[key] for key in ("zero_shot", "last", "bwt", "forgetting"))
    assert sparse["average"] is sparse["transfer"] is sparse["fwt"] is None
    first, second = (last_checkpoint(run).part("scores").arrays for run in runs)
    np.testing.assert_equal(first, second)


def test_the_table_the_report_and_a_comparison_say_so(runs, capsys, caplog):
    full, sparse = (score_table(Learner.load(run).results) for run in runs)
    assert "After 1 of the 3 tasks" in sparse and "evaluate.every" not in full
    assert "After 1 of the 3 tasks" in (runs[1] / "report.html").read_text()
    assert cli.main(["compare", *map(str, runs)]) == 0
    said = "".join(capsys.readouterr()) + caplog.text
    assert "evaluate.every=2 scored only the task just learned after 1" in said and "tie" in said


def stop():
    raise RuntimeError("stopped")


@pytest.fixture(scope="module")
def stopped(stream, tmp_path_factory):
    """Stopped in the second task, so its newest row is a partial one."""
    workdir = tmp_path_factory.mktemp("stopped")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match="stopped"):
        interrupt_at(patch, 8, stop)
        learner_of(stream, workdir, 2).learn_stream()
    return workdir


def test_a_resumed_run_measures_the_same(runs, stopped, stream, tmp_path):
    learner_of(stream, workdir := shutil.copytree(stopped, tmp_path / "run"), 2).learn_stream()
    assert (workdir / "results.json").read_text() == (runs[1] / "results.json").read_text()


@pytest.mark.parametrize(("every", "second_row"), [(1, "xxx"), (9, "-x-")])
def test_a_new_value_is_for_the_tasks_to_come(stopped, stream, tmp_path, every, second_row):
    results = learner_of(stream, shutil.copytree(stopped, tmp_path / "run"), every).learn_stream()
    assert measured(results) == ["x--", second_row, "xxx"] and results["forgetting"] is not None
    assert results["by_kind"]["retrieval"]["forgetting"] == results["forgetting"]


def test_no_checkpoint_is_loaded_for_a_skipped_row(runs, stream, tmp_path, monkeypatch):
    asked, ranker = [], Run.ranker
    monkeypatch.setattr(Run, "ranker", lambda run, at: asked.append(at) or ranker(run, at))
    workdir = shutil.copytree(runs[1], tmp_path / "run")
    learner = learner_of(stream, workdir, 1, evaluate__watch=str(stream / "a/val.jsonl"))
    [watched] = learner.learn_stream()["watched"]
    assert asked == [0, 2, 3] and [s is None for s in watched["scores"]] == [True, False, False]


def test_a_call_with_nothing_to_learn_completes_the_newest_row(stopped, stream, tmp_path):
    workdir = shutil.copytree(stopped, tmp_path / "run")
    results = learner_of(stream, workdir, 2, data__tasks="a").learn_stream()
    assert measured(results) == ["xxx"] and results["partial_rows"] == []


@given(seed=st.integers(0, 999), every=st.integers(2, 7))
def test_forgetting_is_from_the_best_measured_score(seed, every):
    full = np.random.default_rng(seed).uniform(0, 100, (7, 7))
    partial = [row for row in range(6) if (row + 1) % every]
    kept = np.eye(7, dtype=bool) | ~np.isin(np.arange(7), partial)[:, None]
    sparse = np.where(kept, full, None).tolist()
    expected = np.mean([full[j:6, j][kept[j:6, j]].max() - full[6, j] for j in range(6)])
    assert continual_metrics(sparse, full[0], None, partial)["forgetting"] == pytest.approx(
        expected
    )
    sparse[0][0] = None  # lost, and not skipped
    assert continual_metrics(sparse, full[0], None, partial)["forgetting"] is None


def test_zero_is_refused():
    with pytest.raises(UserError, match=r"evaluate\.every=0 must be above 0"):
        quick_config(evaluate__every=0)
