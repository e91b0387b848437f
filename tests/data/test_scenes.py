import io
import itertools
import os
import pickle
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from comem_jax.common.errors import UserError
from comem_jax.data.scenes import painting
from comem_jax.data.scenes.captioned import DOMAINS, scene_task

CAPTION = re.compile(r"a (\w+ \w+ \w+ \w+) (.+) a (\w+ \w+ \w+ \w+)")
# Where the first object lies from the second, as (right, down).
DIRECTIONS = {
    "to the left of": (-1, 0),
    "to the right of": (1, 0),
    "above": (0, -1),
    "below": (0, 1),
}

every_domain = pytest.mark.parametrize("domain", DOMAINS)


@cache
def task_of(domain):
    return scene_task(domain, train=1500, val=500, test=500)


def meaning(caption):
    first, relation, second = CAPTION.fullmatch(caption).groups()
    right, down = DIRECTIONS[relation]
    return frozenset({(first, right, down), (second, -right, -down)})


def pixels_of(example):
    return np.asarray(Image.open(io.BytesIO(example.image.read_bytes())), dtype=int)


def paint_one(domain, size="large", colour="red", material="solid", shape="circle"):
    figure = painting.Figure(size, colour, material, shape, (112, 112))
    return np.asarray(DOMAINS[domain].style([figure]), dtype=int)


def coloured(pixels, colour):
    return np.linalg.norm(pixels - painting.COLOURS[colour], axis=-1) < 45


def differing(first, second):
    return np.abs(first - second).max(axis=-1) > 40


@every_domain
def test_an_image_is_a_png_that_names_its_scene(domain):
    example = task_of(domain).train[0]
    image = Image.open(io.BytesIO(example.image.read_bytes()))
    assert (image.format, image.mode, image.size) == ("PNG", "RGB", (224, 224))
    assert str(example.image) == f"{domain} scene of {example.texts[0]}"
    assert example.image.scene.captions == example.texts
    assert pickle.loads(pickle.dumps(example)) == example


@every_domain
def test_both_captions_say_the_same_from_opposite_sides(domain):
    for example in task_of(domain).test:
        forward, backward = example.texts
        assert forward != backward
        assert meaning(forward) == meaning(backward)
        assert all(len(text.split()) <= 20 and domain not in text for text in example.texts)


@every_domain
def test_no_two_scenes_of_a_task_mean_the_same(domain):
    task = task_of(domain)
    assert (task.name, len(task.train), len(task.val), len(task.test)) == (domain, 1500, 500, 500)
    examples = [*task.train, *task.val, *task.test]
    assert len({meaning(example.texts[0]) for example in examples}) == len(examples)


@every_domain
def test_a_short_training_split_uses_the_whole_vocabulary(domain):
    text = " ".join(example.texts[0] for example in task_of(domain).train[:60])
    _, shapes, colours = DOMAINS[domain]
    for phrase in (*shapes, *colours, *painting.MATERIALS, *painting.RADII, *DIRECTIONS):
        assert f" {phrase} " in text


def test_resizing_splits_keeps_their_first_scenes():
    full, short = task_of("studio"), scene_task("studio", train=3, val=0, test=7)
    assert (short.train, short.val, short.test) == (full.train[:3], (), full.test[:7])


def test_another_process_with_another_hash_seed_gives_the_same_bytes():
    script = (
        "import sys\n"
        "from comem_jax.data.scenes.captioned import DOMAINS, scene_task\n"
        "for domain in DOMAINS:\n"
        "    (example,) = scene_task(domain, train=1, val=0, test=0).train\n"
        "    sys.stdout.buffer.write(example.texts[0].encode() + example.image.read_bytes())\n"
    )
    hash_seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    output = subprocess.check_output(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": hash_seed},
    )
    examples = [task_of(domain).train[0] for domain in DOMAINS]
    assert output == b"".join(e.texts[0].encode() + e.image.read_bytes() for e in examples)


@every_domain
def test_colours_sizes_and_relations_are_true_of_the_pixels(domain):
    # Black cannot be located by colour alone, since patterns on pale objects are dark too.
    examples = [e for e in task_of(domain).test if "black" not in e.texts[0]]
    for example in examples[:16]:
        pixels = pixels_of(example)
        first, relation, second = CAPTION.fullmatch(example.texts[0]).groups()
        centroids = []
        for size, colour, _, _ in (first.split(), second.split()):
            points = np.argwhere(coloured(pixels, colour))[:, ::-1]
            centroids.append(np.median(points, axis=0))
            # Pencil over red is brown, so measure only the object's half of the image.
            side = np.sign((centroids[-1] - 112) @ DIRECTIONS[relation])
            points = points[np.sign((points - 112) @ DIRECTIONS[relation]) == side]
            extent = np.ptp(points, axis=0).max()
            assert (extent > 66) == (size == "large"), example.image
        offset = centroids[0] - centroids[1]
        assert offset @ DIRECTIONS[relation] > 0.85 * np.linalg.norm(offset), example.image


@every_domain
def test_a_solid_object_is_nearest_to_its_own_colour(domain):
    for colour in DOMAINS[domain].colours:
        seen = paint_one(domain, colour=colour)[100:124, 100:124].mean(axis=(0, 1))
        distances = {name: np.linalg.norm(seen - rgb) for name, rgb in painting.COLOURS.items()}
        assert min(distances, key=distances.get) == colour


@every_domain
def test_every_large_shape_covers_more_than_every_small_one(domain):
    def areas(size):
        shapes = DOMAINS[domain].shapes
        return [coloured(paint_one(domain, size, shape=shape), "red").sum() for shape in shapes]

    assert min(areas("large")) > max(areas("small")) > 0


@every_domain
def test_materials_differ_even_on_small_objects_of_any_colour(domain):
    for colour in DOMAINS[domain].colours:
        images = {name: paint_one(domain, "small", colour, name) for name in painting.MATERIALS}
        for first, second in itertools.combinations(images, 2):
            assert differing(images[first], images[second]).sum() > 200, (colour, first, second)


@every_domain
def test_shapes_differ_even_when_small(domain):
    images = {shape: paint_one(domain, "small", shape=shape) for shape in DOMAINS[domain].shapes}
    for first, second in itertools.combinations(images, 2):
        assert differing(images[first], images[second]).sum() > 200, (first, second)


def test_the_same_object_looks_different_in_every_domain():
    images = {domain: paint_one(domain) for domain in DOMAINS}
    for first, second in itertools.combinations(images, 2):
        assert differing(images[first], images[second]).mean() > 0.5, (first, second)


@pytest.mark.parametrize("kind", ["shapes", "colours"])
def test_each_later_domain_brings_new_words_and_reuses_old_ones(kind):
    seen, *later = (set(getattr(domain, kind)) for domain in DOMAINS.values())
    for words in later:
        assert words - seen and words & seen
        seen |= words


def test_an_unknown_domain_lists_the_known_ones():
    with pytest.raises(UserError, match=r"'oil'.*studio, sketch, neon, mosaic"):
        scene_task("oil", train=1, val=1, test=1)


@pytest.mark.parametrize(("split", "count"), [("train", 40_001), ("val", -1), ("test", 10**9)])
def test_an_impossible_count_names_the_split_and_its_range(split, count):
    counts = {"train": 1, "val": 1, "test": 1} | {split: count}
    with pytest.raises(UserError, match=f"{count} {split} scenes.*Set {split} .* 0 to 40000"):
        scene_task("neon", **counts)
