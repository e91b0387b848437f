"""The classifiers that are solved for, against naive NumPy, on synthetic features."""

import numpy as np
import pytest
from scipy import special
from sklearn import metrics
from sklearn.kernel_ridge import KernelRidge as TheirKernelRidge

from comem_jax import UserError
from comem_jax.model.classes import Classes
from comem_jax.model.classifiers import discriminant
from comem_jax.model.classifiers.base import Views
from comem_jax.model.classifiers.domains import Domain
from comem_jax.model.classifiers.kernel_ridge import KernelRidge
from comem_jax.model.classifiers.prototypes import Prototypes
from comem_jax.model.classifying import Ranking
from comem_jax.tasks.classification import classification_scores
from tests.support import unit_vectors

WIDTH, SCALE = 32, 100
NAMES = [f"{domain}{number}" for domain in "abc" for number in range(6)]


def sample(names, each, seed=0, hint=0.0, noise=0.35, look=None):
    """Images of classes such as "a3". A letter is a domain. The prompts know as much as `hint`."""
    rng, labels, points = np.random.default_rng(seed), np.repeat(names, each).tolist(), []
    for name in labels:
        domain = np.random.default_rng(ord(look or name[0]))
        centre, spread = domain.normal(size=4 * WIDTH), domain.normal(size=(3, 4 * WIDTH))
        own = 0.2 * np.random.default_rng(NAMES.index(name)).normal(size=4 * WIDTH)
        points.append(centre + own + 0.15 * rng.normal(size=3) @ spread)
    parts = (points + noise * rng.normal(size=np.shape(points))).astype("f").reshape(-1, 4, WIDTH)
    cosines = 0.01 * rng.normal(size=(len(labels), len(NAMES))) + hint * (np.c_[labels] == NAMES)
    embeddings = parts[:, 3] / np.linalg.norm(parts[:, 3], axis=1, keepdims=True)
    return Views(embeddings, parts, cosines.astype("f")), labels


def learned(*tasks, classifier=None, first=0):
    classifier = classifier or Prototypes()
    for position, (views, labels) in enumerate(tasks, first):
        classifier = classifier.with_task(position, f"task {position}", views, labels, NAMES, SCALE)
    return classifier


def accuracy(classifier, views, labels, among=NAMES):
    logits = classifier.predict(views, NAMES, SCALE)[0][:, [NAMES.index(name) for name in among]]
    return np.mean(np.array(among)[logits.argmax(axis=1)] == labels)


def points_of(views):
    return discriminant.descriptors(views.embeddings, views.middle)


@pytest.fixture(scope="module")
def two():
    return learned(sample(NAMES[:6], 12), sample(NAMES[6:12], 12))


def test_a_descriptor_is_the_embedding_and_three_middle_blocks_in_a_fixed_shuffle():
    rng = np.random.default_rng(0)
    embeddings, middle = unit_vectors(rng, 2, 8), rng.normal(size=(2, 12, 8))
    units = middle / np.linalg.norm(middle, axis=2, keepdims=True)
    joined = np.hstack([embeddings, units[:, 2], units[:, 5], units[:, 8]])
    found = discriminant.descriptors(embeddings, middle)
    np.testing.assert_allclose(np.sort(found), np.sort(joined), atol=1e-6)
    # Stored prototypes have their columns in this order.
    np.testing.assert_allclose(found[:, :6], joined[:, [0, 13, 26, 5, 18, 31]], atol=1e-6)


def test_predictions_match_a_naive_oracle(two):
    views, _ = sample(NAMES, 3, seed=1, hint=0.02)
    found, unfamiliar = two.predict(views, NAMES, SCALE)

    directions = np.concatenate([domain.directions for domain in two.domains]).astype(float)
    covariance = directions.T @ directions
    floor = discriminant.FLOOR * covariance.diagonal().mean()
    precision = floor * np.linalg.inv(covariance + floor * np.eye(len(covariance)))
    for row, point in enumerate(points_of(views)):
        plain, whitened = {}, {}
        for domain in two.domains:
            for name, mean, n in zip(domain.classes, domain.prototypes, domain.counts, strict=True):
                gap = point - mean
                plain[name], whitened[name] = (
                    np.array([gap @ gap, gap @ precision @ gap]) * n / (n + 1)
                )
        edges = [d.calibration.reach * d.calibration.variance for d in two.domains]
        remote = [
            min(map(plain.get, d.classes)) / e for d, e in zip(two.domains, edges, strict=True)
        ]
        home = two.domains[np.argmin(remote)]
        own, prompts = home.calibration, SCALE * views.cosines[row].astype(float)
        distances = np.array([whitened[name] for name in NAMES[:12]]) / own.variance
        by_means = special.softmax(own.prompt_weight * prompts[:12] - own.sharpness * distances)
        evidence = np.exp(own.trust * prompts)
        at_home = evidence[[NAMES.index(name) for name in home.classes]].mean()
        is_new = evidence[12:].mean() / (evidence[12:].mean() + 4 * at_home)
        if_familiar = np.r_[(1 - is_new) * by_means, is_new * special.softmax(prompts[12:])]
        zero_shot = special.softmax(prompts)
        familiar = special.expit(12 * (1 - min(remote)) + min(-np.log(zero_shot[12:].sum()), 6))
        expected = familiar * if_familiar + (1 - familiar) * zero_shot
        np.testing.assert_allclose(np.exp(found[row]), expected, atol=2e-3)
        assert unfamiliar[row] == (min(remote) > 1)


@pytest.mark.parametrize("each", [4, 40])  # fewer images than columns, and more
def test_images_in_two_lots_give_the_statistics_of_all_at_once(each):
    views, labels = sample(NAMES[:4], each)
    points, rows = points_of(views), np.random.default_rng(0).permutation(len(labels))
    domain, labels = Domain.empty("d", points.shape[1]), np.array(labels)
    for task, some in enumerate(np.array_split(rows, 2)):
        domain = domain.with_images(points[some], labels[some].tolist(), task)
    means = np.stack([points[labels == name].mean(axis=0) for name in domain.classes])
    residuals = points - means[[domain.classes.index(name) for name in labels]]
    scatter, spread = residuals.T @ residuals, domain.spread.vectors
    assert domain.counts.tolist() == [each] * 4
    np.testing.assert_allclose(domain.prototypes, means, atol=1e-3)
    assert np.linalg.norm(spread.T @ spread - scatter) < 0.02 * np.linalg.norm(scatter)


def test_it_knows_its_domains_and_leaves_the_rest_to_the_prompts(two):
    known, other = sample(NAMES[:12], 10, seed=1), sample(NAMES[12:], 10, seed=1, hint=0.02)
    assert accuracy(two, *known) > 0.9
    assert two.predict(known[0], NAMES, SCALE)[1].mean() < 0.05
    logits, unfamiliar = two.predict(other[0], NAMES, SCALE)
    assert unfamiliar.all()
    np.testing.assert_allclose(
        np.exp(logits), special.softmax(SCALE * other[0].cosines, 1), atol=1e-3
    )


def test_a_label_that_was_never_learned_wins_in_a_learned_domain_if_its_prompts_are_good():
    classifier = learned(sample(NAMES[:4], 12, hint=0.08))
    assert accuracy(classifier, *sample(NAMES[:6], 10, seed=1, hint=0.08)) > 0.9


def test_prompts_weigh_more_with_fewer_images_and_nothing_if_they_mean_nothing():
    def weight(each, hint):
        return learned(sample(NAMES[:6], each, hint=hint)).domains[0].calibration.prompt_weight

    assert weight(1, 0.05) > 1.5 * weight(16, 0.05) > 0.3
    assert weight(16, 0.0) < 0.1


def test_a_class_that_comes_again_gets_better_even_in_a_task_of_another_domain():
    first, test = learned(sample(NAMES[:6], 2, noise=0.5)), sample(NAMES[:6], 30, seed=9, noise=0.5)
    again = learned(sample(NAMES[:12], 12, seed=1, noise=0.5), classifier=first, first=1)
    assert [domain.counts.tolist() for domain in again.domains] == [[14] * 6, [12] * 6]
    assert accuracy(again, *test, NAMES[:12]) > accuracy(first, *test, NAMES[:6]) + 0.15


def test_a_class_that_comes_again_with_another_look_keeps_both():
    classifier = learned(sample(NAMES[:6], 12), sample(NAMES[:6], 12, look="z"))
    assert len(classifier.domains) == 2 and classifier.names == NAMES[:6]
    assert min(accuracy(classifier, *sample(NAMES[:6], 10, 1, look=look)) for look in "az") > 0.9


@pytest.mark.parametrize(("names", "each"), [(NAMES[:1], 1), (NAMES[:1], 5), (NAMES[:3], 1)])
def test_the_smallest_tasks_recognise_their_own_images(names, each):
    task = sample(names, each)
    assert accuracy(learned(task).within(10**6), *task, NAMES[:6]) == 1


def test_copies_of_one_image_give_finite_probabilities():
    views, labels = sample(NAMES[:2], 1)
    copies = Views(*(np.repeat(part, 4, axis=0) for part in views)), np.repeat(labels, 4).tolist()
    logits, _ = learned(copies).predict(views, NAMES, SCALE)
    assert np.isfinite(logits[:, :2].max(axis=1)).all() and logits.argmax(axis=1).tolist() == [0, 1]


@pytest.mark.parametrize("budget", [1300, 2500, 6000])
def test_it_keeps_its_budget_and_goes_on_learning(two, budget):
    cut = two.within(budget)
    assert 0.7 * budget < cut.nbytes <= budget
    more = learned(sample(NAMES[12:], 12), classifier=cut, first=2).within(budget)
    assert more.nbytes <= budget and more.names == NAMES
    assert accuracy(more, *sample(NAMES, 5, seed=1)) > (0.85 if budget > 3000 else 0.3)


def test_a_budget_with_no_room_for_the_classes_is_refused(two):
    with pytest.raises(UserError, match=r"12 classes do not fit .*memory\.budget_mb"):
        two.within(200)


def test_a_removed_class_leaves_no_trace_in_the_centre(two):
    rest = two.without(lambda name: name == "a2", ())
    assert rest.names == [name for name in NAMES[:12] if name != "a2"]
    assert rest.domains[1] is two.domains[1]
    assert len(rest.domains[0].spread.scales) == 5 * 11 // 4
    kept = np.delete(two.domains[0].prototypes, 2, axis=0)
    np.testing.assert_allclose(rest.domains[0].centre, kept.mean(axis=0), atol=2e-4)


def test_a_removed_task_takes_all_that_its_images_went_into():
    classifier = learned(sample(NAMES[:4], 12), sample(NAMES[3:6], 12, seed=1))
    [domain] = classifier.without(lambda _: False, [1]).domains
    assert domain.classes == tuple(NAMES[:3]) and not len(domain.spread.scales)
    assert not classifier.without(lambda _: False, [0, 1]).domains


def ridge_of(views, labels):
    return KernelRidge(
        views.embeddings.astype("f2"), tuple(labels), (0,) * len(labels), 0.1, 1e-3, 0.8
    )


def test_rail_matches_scikit_learn_and_defers_to_an_unlearned_prompt():
    (views, labels), (test, _) = sample(NAMES[:6], 6), sample(NAMES[:9], 4, seed=1, hint=0.02)
    targets = np.c_[labels] == NAMES
    theirs = TheirKernelRidge(alpha=1e-3, kernel="rbf", gamma=0.1)
    regressed = theirs.fit(views.embeddings.astype("f2").astype(float), targets).predict(
        test.embeddings
    )
    prompts = special.softmax(100 * test.cosines, axis=1)
    defers = prompts.argmax(axis=1) >= 6
    expected = np.where(defers[:, None], prompts, 0.2 * prompts + 0.8 * regressed)
    logits, unfamiliar = ridge_of(views, labels).predict(test, NAMES, SCALE)
    assert 0 < defers.sum() < len(defers) and (unfamiliar == defers).all()
    assert (np.argsort(-logits)[:, :3] == np.argsort(-expected)[:, :3]).all()


def test_classes_come_back_from_a_snapshot(two):
    from comem_jax.common.snapshots import Snapshot

    views, labels = sample(NAMES[:6], 3)
    for classifier in (two, ridge_of(views, labels), None):
        classes = Classes({name: f"a {name}" for name in NAMES[::-1]}, classifier, 40.0)
        back = Classes.stored_in(Snapshot.of(classes=classes.snapshot()))
        assert (list(back.prompts.items()), back.scale) == (list(classes.prompts.items()), 40)
        assert type(back.classifier) is type(classifier)
        if classifier:
            results = (c.predict(views, NAMES, SCALE)[0] for c in (classifier, back.classifier))
            np.testing.assert_array_equal(*results)


def test_scores_agree_with_scikit_learn_and_a_naive_calibration_error():
    rng = np.random.default_rng(0)
    truth = rng.choice(9, 300, p=np.arange(1, 10) / 45)
    chances = special.softmax(2 * rng.normal(size=(300, 9)) + 2 * np.eye(9)[truth], axis=1)
    scores = classification_scores(Ranking(NAMES[:9], chances, truth == 0), truth)
    given, sure, error = chances.argmax(axis=1), chances.max(axis=1), 0
    for low in np.arange(15) / 15:
        if (rows := (low <= sure) & (sure < low + 1 / 15)).any():
            error += rows.mean() * abs(sure[rows].mean() - (given == truth)[rows].mean())
    expected = {
        "accuracy": metrics.accuracy_score(truth, given),
        "top-5 accuracy": metrics.top_k_accuracy_score(truth, chances, k=5),
        "mean class accuracy": metrics.balanced_accuracy_score(truth, given),
        "calibration error": error,
        "unfamiliar": np.mean(truth == 0),
    }
    assert scores == pytest.approx({name: 100 * value for name, value in expected.items()})
