"""The decoder, its losses, its grid and its scores, each against a naive version."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from scipy import special

from comem_jax import load_config
from comem_jax.common.records import RULED_OUT
from comem_jax.data.images import Resizing
from comem_jax.data.masks.geometry import Grid
from comem_jax.losses import pixel_cross_entropy, pixel_distillation
from comem_jax.losses.segmentation import PLAIN_SHARE
from comem_jax.memory.anchors import pooled_tokens
from comem_jax.model.decoder import CELLS, Decoder, joined_tokens
from comem_jax.tasks import KINDS
from comem_jax.tasks.segmentation import segmentation_scores


def test_a_cells_logits_are_the_sum_of_the_windows_over_it():
    rng, side = np.random.default_rng(0), 3
    decoder = Decoder(rng.normal(size=12), 5, rng).with_labels(3, rng)
    middle, last = rng.normal(size=(2, 1, side * side, 6)).astype(np.float16)
    windows = np.asarray(decoder.windows(joined_tokens(middle, last)[0]))[..., :3]
    expected = np.zeros((CELLS * (side + 1), CELLS * (side + 1), 3))
    for window, (down, across) in zip(windows, np.ndindex(side, side), strict=True):
        expected[CELLS * down :, CELLS * across :][: 2 * CELLS, : 2 * CELLS] += window
    found = np.asarray(decoder(middle_patches=middle, patches=last))[0]
    np.testing.assert_allclose(found[..., :3], expected[2:-2, 2:-2], atol=1e-5)
    assert (found[..., 3:] < -1e6).all()

    grown = np.asarray(decoder.with_labels(20, rng)(middle_patches=middle, patches=last))[0]
    np.testing.assert_allclose(grown[..., :3], found[..., :3], atol=1e-6)
    assert (grown[..., 19] > -1).all() and (grown[..., 20] < -1e6).all()


def lenient(p, others):
    """The log-probability of the background, which is class 0."""
    return PLAIN_SHARE * np.log(p[0]) + (1 - PLAIN_SHARE) * np.log(p[0] + p[others].sum())


@pytest.mark.parametrize("has_background", [True, False])
def test_the_cross_entropy_lets_the_background_be_a_class_that_the_task_lacks(has_background):
    rng = np.random.default_rng(1)
    logits, labels = rng.normal(size=(2, 3, 3, 4)), rng.integers(-1, 3, (2, 3, 3))
    weights, unnamed = rng.random((2, 4)), np.tile(np.arange(4) == 3, (2, 1))
    total = mass = 0
    for at in zip(*np.nonzero(labels >= 0), strict=True):
        p, label = special.softmax(logits[at]), labels[at]
        log_p = lenient(p, [3]) if has_background and not label else np.log(p[label])
        total, mass = total - weights[at[0], label] * log_p, mass + weights[at[0], label]
    background = (np.arange(4) == 0) & has_background
    found = pixel_cross_entropy(logits, labels, weights, unnamed, background)
    assert found == pytest.approx(total / mass, rel=1e-5)
    assert pixel_cross_entropy(logits, np.full_like(labels, -1), weights, unnamed, background) == 0


def test_distillation_lets_the_teachers_background_be_a_new_class():
    old, new = np.random.default_rng(2).normal(size=(2, 3, 2, 2, 4))
    old[..., 3], gaps = -1e9, []
    for at in np.ndindex(2, 2, 2):
        before, now = special.softmax(old[at])[:3], special.softmax(new[at])
        gaps.append(before @ (np.log(before) - [lenient(now, [3]), *np.log(now[1:3])]))
    found = pixel_distillation(old, new, np.arange(3) < 2, np.arange(4) == 3, np.arange(4) == 0)
    assert found == pytest.approx(np.mean(gaps), rel=1e-5)


@pytest.mark.parametrize("temperature", [1, 2, 100])
def test_a_new_class_is_known_by_the_teachers_logit_at_any_temperature(temperature):
    old, new = np.random.default_rng(2).normal(size=(2, 3, 2, 2, 4))
    old[..., 3], mask, first = RULED_OUT / temperature, np.ones(3, bool), np.arange(4) == 0
    found = KINDS["segmentation"].divergence(old, new, mask, SimpleNamespace(background=first))
    assert found == pytest.approx(pixel_distillation(old, new, mask, np.arange(4) == 3, first))


@pytest.mark.parametrize("resize", [(64, 64), 64, 80])
@pytest.mark.parametrize("size", [(300, 130), (90, 211), (64, 64)])
def test_a_cell_has_the_class_of_the_pixels_that_the_backbone_sees_there(resize, size):
    rows, columns = np.indices(size[::-1])
    values = (3 * rows // size[1] * 5 + 5 * columns // size[0]).astype(np.uint8)
    resizing = Resizing(64, resize, Image.Resampling.NEAREST)
    grid = Grid(resizing, covered=60, cells=20)
    cells = grid.at_cells(values)
    assert (cells == resizing.pixels(Image.fromarray(values))[1:60:3, 1:60:3]).mean() > 0.94
    seen = tuple(axis.seen for axis in grid.axes(*values.shape))
    back = grid.likeliest(np.eye(15, dtype=np.float32)[cells], *values.shape)
    assert back.shape == values.shape and (back == values)[seen].mean() > 0.85
    assert (values[seen].shape == values.shape) == (
        resize == (64, 64) or (resize, size) == (64, (64, 64))
    )


def test_enlarging_is_pillows_linear_interpolation():
    probabilities = np.random.default_rng(3).dirichlet(np.ones(3), (8, 8)).astype(np.float32)
    planes = [
        Image.fromarray(p).resize((50, 31), Image.Resampling.BILINEAR)
        for p in probabilities.transpose(2, 0, 1)
    ]
    found = Grid(Resizing(32, (32, 32), 0), 32, 8).likeliest(probabilities, 31, 50)
    np.testing.assert_array_equal(found, np.argmax(planes, axis=0))


def test_an_images_share_is_what_leaving_it_out_would_show():
    rng = np.random.default_rng(4)
    both, missed, wrong = rng.integers(0, 50, (3, 200, 4))
    counts = np.stack([both + missed, both + wrong, both], axis=1)
    counts[:, ::2, 3] = 0  # a class that no mask shows is not in the mean
    scores, shares = segmentation_scores(counts, "abcd")
    assert list(scores) == ["mIoU", "pixel accuracy", "IoU/a", "IoU/b", "IoU/c"]
    rest = [segmentation_scores(np.delete(counts, i, 0), "abcd")[0]["mIoU"] for i in range(200)]
    np.testing.assert_allclose(shares, 200 * scores["mIoU"] - 199 * np.array(rest), atol=0.3)
    assert shares.mean() == pytest.approx(scores["mIoU"])


def test_a_token_anchor_pools_different_images_and_no_token_twice():
    tokens = np.eye(21).reshape(7, 3, 21)
    anchors = list(pooled_tokens(tokens, 10 + np.arange(7), 5))
    assert len(anchors) >= 3
    for anchor in anchors:
        assert sorted(np.flatnonzero(anchor.feature) // 3 + 10) == sorted(set(anchor.images))
        assert len(anchor.images) == 5
    assert not any(a.feature @ b.feature for a, b in itertools.combinations(anchors, 2))


@pytest.mark.parametrize("name", ["segmentation", "vqa", "matching"])
def test_a_teacher_whose_head_has_no_label_yet_teaches_nothing(name, tiny):
    kind, rng = KINDS[name], np.random.default_rng(0)
    head = kind.new_head(load_config(), np.zeros(kind.centres_shape(tiny.shape)), rng)
    teacher, student = kind.with_labels(head, 2), kind.with_labels(head, 2, rng)
    if name == "segmentation":
        tokens = rng.normal(size=(3, 2 * tiny.shape.image.width))
        outputs = teacher.windows(tokens), student.windows(tokens)
    else:
        pairs = rng.normal(size=(2, 3, tiny.shape.embedding_width))
        outputs = teacher(*pairs), student(*pairs)
    assert kind.divergence(*outputs, np.ones(3, bool), student) == 0
