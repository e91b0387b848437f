import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score

from comem_jax.data.examples import Truth
from comem_jax.tasks.matching import Matching, matching_scores


# Few values, so that ties are common.
@given(st.lists(st.tuples(st.integers(-3, 3) | st.floats(-9, 9), st.booleans()), min_size=2))
def test_auroc_and_auprc_agree_with_scikit_learn(rows):
    margins, true = map(np.array, zip(*rows, strict=True))
    assume(true.any() and not true.all())
    targets = list(map(Truth, true))
    scores = matching_scores(margins, [""] * len(true), targets, np.arange(len(true)))
    assert scores["AUROC"] == pytest.approx(100 * roc_auc_score(true, margins))
    assert scores["AUPRC"] == pytest.approx(100 * average_precision_score(true, margins))


def test_accuracy_judges_each_statement_and_the_pairwise_score_each_pair():
    statements = ["red", "blue", "big", "small", "red", "blue"]
    targets = [t for foil in statements[1::2] for t in (Truth(True, foil), Truth(False))]
    margins, owners = np.array([2, 1, -1, -3, 4, 4]), np.array([0, 0, 0, 0, 1, 1])
    scores = matching_scores(margins, statements, targets, owners)
    assert scores["accuracy"] == 50
    assert scores["pairwise"] == pytest.approx(200 / 3)  # a tie is a miss


def test_a_statement_with_no_foil_must_beat_the_false_ones_of_its_own_image():
    targets = list(map(Truth, (True, False, False, True)))
    scores = matching_scores(np.array([1, 0, 2, -5]), list("abcd"), targets, np.array([0, 0, 0, 1]))
    assert scores["pairwise"] == 50


def test_scores_that_need_both_labels_are_left_out():
    assert matching_scores(np.ones(1), ["a"], [Truth(True)], np.zeros(1)) == {"accuracy": 100}


def test_the_summary_is_a_macro_average_of_what_every_task_has():
    tasks = [{"accuracy": 50, "AUROC": 70}, {"accuracy": 80}]
    assert Matching().summary(tasks) == {"accuracy": 65}


def test_a_false_statement_gives_no_concept():
    assert [Matching().claim("a cat", Truth(true)) for true in (True, False)] == ["a cat", ""]
