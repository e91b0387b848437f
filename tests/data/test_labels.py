"""Class names, prompts, and the splits and parts of a task of classes."""

import random
from collections import Counter

import pytest

from comem_jax import UserError
from comem_jax.data.examples import Example, Label
from comem_jax.data.in_memory import EncodedImage
from comem_jax.data.labels import class_sizes, prompt, read_labels, readable
from comem_jax.data.scenes.objects import CLASSES, classification_task
from comem_jax.data.splits.making import SPLITS, make_class_splits, split_by_hash
from comem_jax.data.spooled import fingerprint
from comem_jax.data.streams import sources
from comem_jax.data.streams.arranging import ArrangedStream
from tests.data.writers import put
from tests.support import quick_config

UNCHANGED = "7|007|n01440764|1_2|C++|iPhone|McIntosh|T-shirt|3.5 inch disk|Siam weed|猫|कुत्ता|_"


@pytest.mark.parametrize(
    ("raw", "name"),
    [
        ("speed_limit_30", "speed limit 30"),
        ("Apple___Black_rot", "Apple Black rot"),
        ("AnnualCrop", "Annual Crop"),
        ("001.Black_footed_Albatross", "Black footed Albatross"),
        ("n02085620-Chihuahua", "Chihuahua"),
        ("30_km", "30 km"),
        (" cafe\u0301_cre\u0300me ", "café crème"),
        ("赤い_車", "赤い 車"),
        *((name, name) for name in UNCHANGED.split("|")),
    ],
)
def test_a_name_is_spelled_as_words(raw, name):
    assert readable(raw) == name


def test_a_readable_name_is_never_blank_stays_as_it_is_and_keeps_its_letters():
    rng = random.Random(0)
    pieces = ["_", "__", " ", ".", "-", "01", "7", "ab", "Cd", "E", "é", "猫", "n01234567", "{}"]
    for _ in range(3000):
        raw = "".join(rng.choices(pieces, k=rng.randint(1, 7)))
        name = readable(raw)
        assert readable(name) == name and bool(name) == bool(raw.strip()), raw
        letters = [[c for c in text if c.isalpha() and c != "n"] for text in (raw, name)]
        assert letters[0] == letters[1], raw


def test_a_template_marks_the_place_and_other_braces_are_text():
    assert prompt("{a} {} {0} {name} {", r"x\1{}") == r"{a} x\1{} {0} x\1{} {"
    with pytest.raises(UserError, match="no place for the class's name"):
        prompt("a photo of a {label}", "cat")


def test_a_file_of_labels_has_a_class_on_each_line(tmp_path):
    text = "sea_lake\r\n\r\n  Forêt \r\nsea lake\r\n7"
    file = put(tmp_path / "labels.txt", text.encode("utf-16"))
    assert read_labels(file) == ["sea lake", "Forêt", "7"]
    with pytest.raises(UserError, match="has no labels"):
        read_labels(put(file, " \n"))


def labelled(name, number):
    return Example(EncodedImage(b"", f"{name}/{number}.jpg"), (name,), (Label(name),))


def places(examples, share):
    parts = zip(SPLITS, make_class_splits(examples, share)[:3], strict=True)
    return {example.image.name: split for split, part in parts for example in part}


@pytest.mark.parametrize("seed", range(20))
def test_made_splits_cover_each_class_and_ignore_order_and_other_classes(seed):
    rng = random.Random(seed)
    share = rng.choice([0.01, 0.1, 0.3, 0.49])
    sizes = {f"{seed}-{n}": rng.choice([1, 2, 3, 4, 9, 40]) for n in range(6)}
    examples = [labelled(name, n) for name, size in sizes.items() for n in range(size)]
    found = places(examples, share)
    assert len(found) == len(examples) == sum(map(len, make_class_splits(examples, share)[:3]))
    for name, size in sizes.items():
        own = {found[f"{name}/{n}.jpg"] for n in range(size)}
        assert own == set(["train", "test", "val"][:size])
    more = [*examples, *(labelled("other", n) for n in range(9))]
    assert found.items() <= places(rng.sample(more, len(more)), share).items()
    assert set(places(examples, 0).values()) == {"train"}


def test_in_a_large_class_the_name_alone_decides_the_split():
    found = places([labelled("cat", n) for n in range(200)], 0.1)
    assert all(split == split_by_hash(name, 0.1) for name, split in found.items())


def test_the_scenes_have_even_classes_of_which_some_come_again():
    seen = set()
    for domain in CLASSES:
        task = classification_task(domain, train=2000, val=25, test=10)
        sizes = class_sizes(task.train)
        assert Counter(sizes.values()) == {200: 10} and {*class_sizes(task.val).values()} == {2, 3}
        assert len({e.image.name for e in (*task.train, *task.val, *task.test)}) == 2035
        assert len({e.image.read_bytes() for e in (*task.val, *task.test)}) == 35
        assert len(seen & {*sizes}) == (3 if seen else 0)
        seen |= {*sizes}
    with pytest.raises(UserError, match=r"data\.scenes\.val"):
        classification_task("neon", train=1, val=10**6, test=1)


def test_a_longer_stream_divides_the_classes_and_each_part_is_found_again():
    data = quick_config().data
    data.builtin, data.length, data.template = "classification", 12, "a {name}"
    data.scenes.train, data.scenes.val, data.scenes.test = 20, 10, 10
    stream = ArrangedStream(data, {})
    parts = [stream.to_learn(name) for name in stream.names[:3]]
    assert [len(class_sizes(part.train)) for part in parts] == [4, 3, 3]
    assert len(class_sizes(e for part in parts for e in part.train)) == 10
    for part in parts:
        assert {*class_sizes(part.train)} == {*class_sizes(part.val)} == {*class_sizes(part.test)}
        assert sources.reopen(part.source).test == part.test
    assert parts[0].train[0].texts == ("a blue circle",)
    data.length = 44
    with pytest.raises(UserError, match="too few classes to be cut into 11"):
        ArrangedStream(data, {}).to_learn("studio-1")


def test_a_fingerprint_covers_the_name_and_the_prompt():
    cat = labelled("cat", 0)
    others = [cat._replace(texts=("a cat",)), cat._replace(targets=(Label("Cat"),))]
    assert len({fingerprint([example]) for example in (cat, *others)}) == 3
