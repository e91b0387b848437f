"""The benchmarks' folders as streams."""

import json
import pickle
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from comem_jax import UserError
from comem_jax.data.examples import Answers, Example, Task, Truth
from comem_jax.data.formats import benchmark_files as vqa_format
from comem_jax.data.formats.benchmark_files import TASK_FILES
from comem_jax.data.protocols.skills import one_of_ten
from comem_jax.data.protocols.vqacl import arranged
from comem_jax.data.reading import ReadOptions
from comem_jax.data.splits.making import HELD_OUT, SPLITS, split_by_hash
from comem_jax.data.spooled import fingerprint
from comem_jax.data.streams import sources
from comem_jax.data.task_reader import read_task
from tests.data import benchmark_writers as write
from tests.data.benchmark_writers import notes_of, pairs, stream_at, tasks_at, texts
from tests.data.writers import put, put_images
from tests.support import python

FOUR = {"vqacl__skills": "four"}
BY_SKILL = {"vqacl__by_group": False, "vqacl__unseen_group": 0}
PAIRS = [(n, "Cup ON (the) table.", "cup under the table") for n in range(60)]


def names(examples):
    return {example.image.name for example in examples}


def assert_no_image_is_in_two_splits(tasks):
    train, val, test = (names(e for t in tasks.values() for e in getattr(t, s)) for s in SPLITS)
    test |= names(example for task in tasks.values() for example in task.unseen)
    assert train and test and not (train & val or train & test or val & test)


@pytest.fixture
def checklist(tmp_path):
    files = [file.removesuffix(".json") for some in TASK_FILES.values() for file in some]
    files.remove("Attribute/vaw/color")
    return write.construct_vl(tmp_path, {file: PAIRS[n:] for n, file in enumerate(files)})


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    root = tmp_path_factory.mktemp("vqa")
    write.vqa(root, "train2014", range(300))
    write.category_map(root / "more", range(294))
    return root


def test_construct_vl_is_seven_tasks_of_clean_pairs(checklist):
    write.construct_vl(checklist, {"Relation/vg/spatial": [*PAIRS, PAIRS[0], (1, "A b", "a B!")]})
    tasks = tasks_at(checklist)
    assert list(tasks) == [
        *("spatial_relation", "size", "material", "action_relation"),
        *("color", "state", "action_attribute"),
    ]
    every = [pair for split in SPLITS for pair in pairs(getattr(tasks["spatial_relation"], split))]
    assert every == 61 * [
        ("cup on the table", Truth(True, "cup under the table")),
        ("cup under the table", Truth(False)),
    ]
    assert "vaw/color.json is missing" in notes_of(tasks) and "the same: 1." in notes_of(tasks)
    assert_no_image_is_in_two_splits(tasks)
    assert stream_at(checklist, tasks="state,size").names == ["state", "size"]
    with pytest.raises(UserError, match=r"no task named shape\. Choose from: spatial_relation"):
        stream_at(checklist, tasks="shape")


@pytest.mark.parametrize(("below", "root"), [("datasets/vl-checklist/data", ""), ("data", "data")])
def test_construct_vl_is_found_in_its_repositories(tmp_path, below, root):
    write.construct_vl(tmp_path, {"Attribute/vg/size": PAIRS}, below)
    assert stream_at(tmp_path / root).to_learn("size").origin.usable == 60


def test_unseen_pairs_join_two_known_words_that_no_task_trains_together(tmp_path):
    train, val, test = (
        next(n for n in range(99) if split_by_hash(f"VG_100K/{n}.jpg", 0.1) == s) for s in SPLITS
    )
    colours = [(train, "red car", "blue car"), (train, "green bus", "pink bus"), (val, "x", "y")]
    tested = ["red bus", "blue car", "teal bus", "red yak", "red cup", "the green car"]
    colours += [(test, text, re.sub(r"\w+ (?=\w+$)", "grey ", text)) for text in tested]
    sizes = [(number, "big red cup", "small red cup") for number in (train, val, test)]
    write.construct_vl(tmp_path, {"Attribute/vg/color": colours, "Attribute/vg/size": sizes})
    stream = stream_at(tmp_path)
    unseen = texts(stream.to_learn("color").unseen)
    assert unseen == ["red bus", "grey bus", "the green car", "the grey car"]

    (tmp_path / f"VG_100K/{test}.jpg").write_bytes(b"")
    task = stream.to_score("color")
    assert not task.unseen and len(task.origin.skipped) == 1


def test_the_authors_split_is_used_once_the_user_has_converted_it(checklist, monkeypatch):
    listed = {f"VG_100K/{n}.jpg": n % 3 for n in range(58)}
    path = put(checklist / "split_file.pickle", pickle.dumps({"image_splits": listed}))
    assert "a pickle can run code" in notes_of(tasks_at(checklist))
    with pytest.raises(UserError, match="never opened") as refused:
        stream_at(checklist, svlc__splits=str(path))
    python(*shlex.split(re.search(r"python (.*) and set", str(refused.value))[1]), cwd=checklist)

    monkeypatch.chdir(checklist)
    tasks = tasks_at(checklist, svlc__splits="splits.json")
    assert names(tasks["spatial_relation"].test) >= {k for k, v in listed.items() if v == 2}
    assert "by a hash of their names: 2." in notes_of(tasks)
    monkeypatch.chdir(checklist / "data")
    assert sources.reopen(tasks["size"].source).test == tasks["size"].test

    for wrong, message in (({"1.jpg": 3}, "'1.jpg': not a split"), ({"x": 0}, "lists no image")):
        with pytest.raises(UserError, match=message):
            stream_at(checklist, svlc__splits=str(put(checklist / "wrong.json", wrong)))


def test_a_finished_task_keeps_its_place_when_its_file_has_gone(checklist):
    source = tasks_at(checklist)["spatial_relation"].source
    assert sources.reopen(source)
    (checklist / "data/Relation/vg/spatial.json").unlink()
    stream = stream_at(checklist, {"spatial_relation": source})
    assert stream.names[:2] == ["spatial_relation", "size"]
    assert stream.to_score("spatial_relation") is None and sources.reopen(source) is None


def test_the_unseen_group_stays_unseen_when_the_first_skills_files_have_gone(tmp_path):
    write.partitions(tmp_path, {"train": range(30), "test": range(30, 42)})
    write.category_map(tmp_path, range(42))
    before = tasks_at(tmp_path)
    for file in tmp_path.glob("vqa/*/*recognition.json"):
        file.unlink()
    assert list(tasks_at(tmp_path)) == [name for name in before if "recognition" not in name]


def test_a_coco_folder_that_also_has_questions_is_retrieval_unless_data_kind_says(tmp_path):
    write.vqa(tmp_path, "train2014", range(40))
    images = [{"id": 0, "file_name": "COCO_train2014_000000000000.jpg"}]
    captions = {"images": images, "annotations": [{"image_id": 0, "caption": "a cat"}]}
    put(tmp_path / "annotations/captions_train2014.json", captions)
    for kind in ("", "vqa"):
        tasks = tasks_at(tmp_path, kind=kind, **BY_SKILL)
        assert {task.kind for task in tasks.values()} == {kind or "retrieval"}


def test_vqacl_from_plain_files_accounts_for_every_question(plain):
    tasks = tasks_at(plain, held_out_share=0.2)
    skills = [name.partition("-")[0] for name in tasks]
    assert skills == ["recognition"] * 5 + ["judge"] * 4 + ["count"] * 4 + ["color"] * 4
    assert [i for i, task in enumerate(tasks.values()) if task.unseen] == [8, 12, 16]
    assert {int(name[-7:-4]) % 6 for name in names(tasks["count-G2"].train)} == {1}
    assert {int(name[-7:-4]) % 6 for task in tasks.values() for name in names(task.unseen)} == {4}
    assert_no_image_is_in_two_splits(tasks)

    kept = sum(len(texts(getattr(t, s))) for t in tasks.values() for s in (*SPLITS, "unseen"))
    dropped = [int(count) for count in re.findall(r": (\d+)[.;]", notes_of(tasks))]
    assert dropped[:2] == [6 * 4, 49 * 4] and kept + sum(dropped) == 1200


def test_four_skills_need_no_category_and_drop_nothing(plain):
    tasks = tasks_at(plain, **FOUR, **BY_SKILL)
    assert list(tasks) == ["recognition", "judge", "count", "color"]
    assert {sum(len(getattr(t, s)) for s in SPLITS) for t in tasks.values()} == {300}
    answers = Answers(("Frisbee",) * 10, "what is the", "other", "vqa")
    assert list(tasks["recognition"].train[0].pairs) == [("What is the dog holding?", answers)]
    assert names(read_task(plain).test) == names(tasks["count"].test)


def test_a_stream_is_parsed_once_and_so_are_all_its_tasks_when_reopened(plain, monkeypatch):
    parsed, read_json = [], vqa_format.read_json
    monkeypatch.setattr(vqa_format, "read_json", lambda *a: parsed.append(a) or read_json(*a))
    tasks = tasks_at(plain, held_out_share=0.25)
    assert len(parsed) == 2
    for task in tasks.values():
        again = sources.reopen(json.loads(json.dumps(task.source)))
        for split in ("val", "test", "unseen"):
            assert len({fingerprint(getattr(t, split)) for t in (task, again)}) == 1
    assert len(parsed) == 4


@pytest.mark.parametrize("tdiuc", [False, True])
def test_val2014_is_halved_and_categories_come_from_what_there_is(tmp_path, tdiuc):
    write.vqa(tmp_path, "train2014", range(10), tdiuc)
    write.vqa(tmp_path, "val2014", range(10, 40), tdiuc)
    tasks = tasks_at(tmp_path, vqacl__unseen_group=0)
    assert list(tasks) == ["recognition-G1", "judge-G1", "count-G5", "color-G5"]  # dog, bus, ...
    assert "the first of COCO's" in notes_of(tasks)
    count = tasks["count-G5"]
    assert len(count.train) == 10 and len(count.val) + len(count.test) == 30
    [answers] = count.test[0].targets
    assert (answers.answer_type, answers.scoring) == ("number", "tdiuc" if tdiuc else "vqa")
    assert_no_image_is_in_two_splits(tasks)

    objects = [
        {"image_id": n, "category_id": category, "area": area}
        for n in range(40)
        for category, area in ((9, 50.5), (1, 2))
    ]
    put(tmp_path / "coco/instances_all.json", {"annotations": objects})
    assert stream_at(tmp_path, **FOUR).names == [f"{n.partition('-')[0]}-G2" for n in tasks]


def test_partitions_win_only_where_they_have_a_training_split(tmp_path):
    write.partitions(tmp_path, {"test": range(100, 160)})
    assert_no_image_is_in_two_splits(tasks_at(tmp_path, **BY_SKILL))
    write.vqa(tmp_path, "train2014", range(200, 260))
    assert "count" in stream_at(tmp_path, **BY_SKILL).names

    shutil.rmtree(tmp_path / "train2014")
    write.partitions(tmp_path, {"train": range(9), "val": range(9, 12)})
    tasks = tasks_at(tmp_path, **BY_SKILL)
    assert list(tasks) == ["recognition", "judge", "color", "causal"]
    assert [len(getattr(tasks["causal"], split)) for split in SPLITS] == [9, 3, 60]
    assert tasks["causal"].train[0].targets[0].scoring == "vqacl"
    assert not stream_at(tmp_path, **BY_SKILL, **FOUR).to_learn("count").origin.skipped


@pytest.mark.parametrize(
    ("kind", "skill"),
    [
        ("what is the man", "action"),
        ("is there a", "judge"),
        ("what is the color of the", "color"),
        ("how many people are in", "count"),
        ("how", "recognition"),
        ("do you", "commonsense"),
        ("none of the above", "subcategory"),
        ("positional_reasoning", "location"),
        ("", "causal"),
    ],
)
def test_a_question_type_has_its_skill(kind, skill):
    assert one_of_ten("Why not?", Answers(("x",), kind)) == skill


@settings(max_examples=100)
@given(
    sizes=st.dictionaries(
        st.tuples(st.sampled_from("abc"), st.integers(1, 5)), st.tuples(*[st.integers(0, 2)] * 3)
    ),
    by_group=st.booleans(),
    unseen_group=st.integers(0, 5),
)
def test_any_cells_are_arranged_without_a_leak_or_an_uncounted_loss(sizes, by_group, unseen_group):
    cells, notes = {}, []
    for (skill, group), counts in sizes.items():
        splits = (
            [Example((skill, group, split, n), ("?",)) for n in range(count)]
            for split, count in zip(SPLITS, counts, strict=True)
        )
        cells.setdefault(skill, {})[group] = Task("", *splits)
    tasks = arranged(cells, by_group, unseen_group, notes.append)
    trained = {example.image[:2] for task in tasks for example in task.train}
    assert all(task.train for task in tasks)
    assert not trained & {example.image[:2] for task in tasks for example in task.unseen}
    assert {skill for skill, g in trained if g == unseen_group} <= {t.name[0] for t in tasks[:1]}
    kept = sum(len(getattr(task, split)) for task in tasks for split in (*SPLITS, "unseen"))
    dropped = sum(int(re.search(r": (\d+)", note)[1]) for note in notes)
    assert kept + dropped == sum(map(sum, sizes.values()))


@pytest.mark.parametrize(
    "shape",
    [
        list,
        lambda records: {"data": records, "version": 1},
        lambda records: {record["question_id"]: record for record in records},
        lambda records: [{"dataset_name": "clove"}, *records],
    ],
)
def test_clove_is_read_in_any_shape_and_order(tmp_path, shape):
    for index, stage in enumerate(("a#ShopAndDining", "f#Outdoors")):
        write.clove(tmp_path, stage, "train", range(index * 4, index * 4 + 4), shape)
        write.clove(tmp_path, stage, "val", [20 + index, 0][: 1 + index], shape)
    tasks = tasks_at(tmp_path, clove__order="fa")
    assert list(tasks) == ["outdoors", "shop_and_dining"]
    assert [len(task.train) for task in tasks.values()] == [4, 3]
    assert "another task holds their image out: 1." in notes_of(tasks)
    assert "The training texts lose 12.5%" in notes_of(tasks)
    assert [len(task.train) for task in tasks_at(tmp_path, keep_splits=True).values()] == [4, 4]
    assert all(task.val is task.test for task in tasks.values())
    assert tasks["outdoors"].test[0].targets[0].given == ("A cup",) * 10


def test_clove_finds_images_by_their_source_and_the_stream_that_is_there(tmp_path):
    for split, numbers in (("train", range(4)), ("val", range(4, 6))):
        write.clove(tmp_path, "object", split, numbers, source="vg", folder="vg")
        write.clove(tmp_path, "scenetext", split, numbers, source="textvqa", folder="textvqa")
        write.clove(tmp_path, "logical", split, [n + 9 for n in numbers], folder="gqa/images")
    stream = stream_at(tmp_path)
    found = {name: stream.to_learn(name).train[0].image for name in stream.names}
    folders = {name: Path(str(image)).parent.name for name, image in found.items()}
    assert list(folders.items()) == [
        ("object", "vg"),
        ("logical", "images"),
        ("scenetext", "textvqa"),
    ]
    with pytest.raises(UserError, match="give each of the letters oarlks at most once"):
        stream_at(tmp_path, clove__stream="function", clove__order="oo")


def test_clove_as_pickles_is_refused_with_the_way_round(tmp_path):
    path = put(tmp_path / "fcl_mmf_object_train.npy", b"\x93NUMPY")
    for read in (lambda: stream_at(tmp_path), lambda: read_task(path)):
        with pytest.raises(UserError, match=r"never opened.*CLOVE-json\.zip"):
            read()


def test_one_file_is_a_task_and_a_whole_benchmark_is_not(checklist, tmp_path_factory):
    others = write.partitions(tmp_path_factory.mktemp("vqacl"), {"test": range(30)})
    stages = tmp_path_factory.mktemp("clove")
    files = [write.clove(stages, stage, "val", range(3)) for stage in ("object", "logical")]
    for path, kind, images in (
        (checklist / "data/Relation/vg/spatial.json", "matching", 60),
        (others / "vqa/Partition_Q/karpathy_test_q_color.json", "vqa", 30),
        (files[0], "vqa", 3),
    ):
        task = sources.screened(read_task(path, ReadOptions(images=str(stages)), whole=True))
        assert (task.kind, len(task.test)) == (kind, images)
    for root in (checklist, others, stages):
        with pytest.raises(UserError, match=r"holds \d tasks .* Give it as data\.root"):
            read_task(root)


def test_a_benchmarks_files_among_other_tasks_are_one_task(tmp_path):
    write.vqa(tmp_path / "asked", "train2014", range(30))
    put_images(tmp_path / "shoes", [1])
    put(tmp_path / "shoes/captions.csv", "image,caption\n1.jpg,a shoe")
    assert {name: task.kind for name, task in tasks_at(tmp_path).items()} == {
        "asked": "vqa",
        "shoes": "retrieval",
    }


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (["1.jpg", {"POS": ["a"]}], "no 'NEG'"),
        (["1.jpg"], "not an image and its texts"),
        (["1.jpg", {"POS": ["a", "b"], "NEG": ["c"]}], "has 2 true texts and 1 false"),
        ([{}, {"POS": ["a"], "NEG": ["c"]}], "an image must be a path"),
    ],
)
def test_a_malformed_pair_gets_its_file_place_and_cause(checklist, record, message):
    path = checklist / "data/Attribute/vg/size.json"
    put(path, [json.loads(path.read_text())[0], record])
    with pytest.raises(UserError, match=rf"vg/size\.json, record 2: {message}"):
        stream_at(checklist)


def test_malformed_vqa_files_get_their_file_place_and_cause(tmp_path):
    path = write.vqa(tmp_path, "train2014", range(30))
    document = json.loads(path.read_text())
    [asked] = tmp_path.glob("*questions.json")
    with pytest.raises(UserError, match="give the annotations file"):
        read_task(asked)
    put(tmp_path / "ImgId_cate_map.json", {"COCO_train2014_000000000001": "dog"})
    with pytest.raises(UserError, match=r"cate_map\.json, 'COCO.*not a whole number"):
        stream_at(tmp_path)
    del document["annotations"][2]["answers"]
    with pytest.raises(UserError, match="record 3 of 'annotations': no 'answers'"):
        read_task(put(path, document))
    asked.unlink()
    with pytest.raises(UserError, match="its questions are missing"):
        stream_at(tmp_path)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("answer"), inner),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    root = tmp_path_factory.mktemp("samples")
    write.construct_vl(root / "a", {"Attribute/vg/size": PAIRS[:2]})
    write.partitions(root / "b", {"test": range(2)})
    paths = [
        write.vqa(root / "c", "val2014", [1]),
        write.clove(root / "d", "object", "val", [1, 2]),
    ]
    paths += [*root.rglob("size.json"), *root.rglob("*q_color.json")]
    return [(path, path.read_text()) for path in paths]


@settings(max_examples=300)
@given(data=st.data(), value=JSON)
def test_any_value_in_any_field_is_read_or_refused_and_never_crashes(samples, data, value):
    path, text = data.draw(st.sampled_from(samples))
    holder = document = json.loads(text)
    while True:
        key = data.draw(
            st.sampled_from(list(holder) if type(holder) is dict else range(len(holder)))
        )
        if not isinstance(holder[key], dict | list) or not data.draw(st.integers(0, 3)):
            break
        holder = holder[key]
    holder[key] = value
    try:
        assert read_task(put(path, document), whole=True).kind in ("matching", "vqa")
    except UserError as error:
        assert path.name in str(error)


def test_a_fingerprint_covers_labels_foils_and_answers(checklist, plain):
    for task, changes in (
        (tasks_at(checklist)["size"], {"true": False, "foil": "x"}),
        (read_task(plain), {"given": ("x",), "scoring": "tdiuc"}),
    ):
        seen = {fingerprint(task.test)}
        for name, value in changes.items():
            first, *rest = task.test[0].targets
            task.test[0] = task.test[0]._replace(targets=(first._replace(**{name: value}), *rest))
            seen.add(fingerprint(task.test))
        assert len(seen) == 3


def test_unseen_images_outside_the_test_split_are_screened_too(plain, tmp_path):
    task = read_task(plain)
    lost = Example(tmp_path / "gone.jpg", task.train[0].texts)
    task = sources.screened(replace(task, unseen=[lost, task.train[0]]), HELD_OUT)
    assert task.unseen == task.train[:1] and "gone.jpg: missing" in task.origin.skipped[0]
